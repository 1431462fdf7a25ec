"""From files of tables to typed columns and a target."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.dataset

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data import cells
from deepgames.lab.data.dataset import Job
from deepgames.lab.data.delimited import Rows, find_table, split_text
from deepgames.lab.data.files import (
    SPLIT_WORDS,
    Files,
    by_split,
    data_files,
    read_text,
    require_room,
)
from deepgames.lab.data.meaning import Known, Label
from deepgames.lab.data.preparing import Examples, sets_of
from deepgames.lab.data.tasks import targets
from deepgames.units.checks import unknown
from deepgames.units.memory import require_memory

CELL_BYTES = 30  # of memory for each byte of a text table, at the most, while it is read
_SMALLER = "Use a part of it, or save its numbers as NPZ."
_PADDED = re.compile(r"0\d+|\d+\.\d*[1-9]0+")  # labels such as 007 and 3.10


def _read_sheet(path: Path, config: DataConfig) -> Rows:
    with blame(f"{path} could not be read as XLSX", Exception):
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    names = [name for name, sheet in sheets.items() if sheet.size]
    chosen = [name for name in names if config.sheet in (None, name)]
    if len(chosen) != 1:
        raise ValueError(f"the sheets with cells are {names}. Set data.sheet to one of them.")
    decimal = config.decimal or "."

    def text(cell: object) -> str:
        return str(cell).replace(".", decimal) if isinstance(cell, float) else str(cell)

    rows = enumerate(sheets[chosen[0]].to_numpy(), start=1)
    return {n: [text(cell).strip() for cell in row] for n, row in rows if n > (config.skip or 0)}


def _read_parquet(path: Path, files: Files) -> tuple[pd.DataFrame, np.ndarray]:
    with blame(path, pyarrow.ArrowException):
        names = sorted(map(str, files))
        hive = pyarrow.dataset.HivePartitioning.discover(infer_dictionary=True)
        whole = pyarrow.dataset.dataset(names, partitioning=hive, partition_base_dir=str(path))
        parts = list(whole.get_fragments())
        if len({frozenset(part.physical_schema.names) for part in parts}) > 1:
            raise ValueError("its parts have different columns. Save them with the same ones.")
        sizes = [part.count_rows() for part in parts]
        require_memory("Reading this table", 8 * sum(sizes) * len(whole.schema), 4, _SMALLER)
        table = whole.to_table().to_pandas()
    if len(set(files.values())) > 1:  # a folder such as split=train makes a column, but no input
        made = set(whole.schema.names) - set(parts[0].physical_schema.names)
        table = table.drop(columns=[n for n in made if table[n].isin(list(SPLIT_WORDS)).all()])
    # Parquet gives categories of numbers back as numbers.
    about = (whole.schema.pandas_metadata or {}).get("columns", ())
    marked = {column["name"] for column in about if column["pandas_type"] == "categorical"}
    for name in [name for name in table if str(name) in marked]:
        table[name] = table[name].astype("category")
    return table, sets_of((files[Path(part.path)] for part in parts), sizes)


def read_tables(
    files: Files, wanted: Collection[object], job: Job, known: Known | None = None
) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows of all `files`, and each row's split. `wanted` is as for `tidy_frame`."""
    if (kind := job.reading["format"]) == "parquet":
        table, sets = _read_parquet(job.path, files)
        return tidy_frame(table, wanted, job), sets
    require_room(files, "this table", CELL_BYTES, _SMALLER)
    tables = list[pd.DataFrame]()
    for file in files:
        with blame(file):
            if kind == "xlsx":
                rows = _read_sheet(file, job.config)
            else:
                rows = split_text(read_text(file, job.config.encoding), job)
            table = _named_once(find_table(rows, job, known), job)
            if tables and (odd := sorted(set(table) ^ set(tables[0]))):
                raise ValueError(f"only one of it and {next(iter(files)).name} has {odd[:5]}.")
        if len(files) > 1:
            table = table.set_axis(table.index.astype(str) + f" of {file.relative_to(job.path)}")
        tables.append(table)
    job.notes[:] = dict.fromkeys(job.notes)
    return pd.concat(tables), sets_of(files.values(), map(len, tables))


def find_column(table: pd.DataFrame, wanted: str | int, key: str) -> str:
    """By name, or else by position from 0; -1 is the last."""
    names, text = table.columns, str(wanted)
    if text in names:
        return text
    if re.fullmatch(r"[-+]?\d+", text) and -len(names) <= int(text) < len(names):
        return names[int(text)]
    raise BadInput(f"data.{key}: {unknown('column', text, names)}")


def tidy_frame(table: pd.DataFrame, wanted: Collection[object], job: Job) -> pd.DataFrame:
    """A level of its index becomes a column if it is `wanted`."""
    levels = [name for name in table.index.names if name is not None and name not in table]
    if unused := [name for name in levels if name not in wanted]:
        job.note(f"Left out the index {unused}, as no key names it.")
    table = table.reset_index([name for name in levels if name in wanted])
    return _named_once(table.reset_index(drop=True), job)


def _named_once(table: pd.DataFrame, job: Job) -> pd.DataFrame:
    table = table.rename(columns=lambda name: str(name).strip())
    for place in np.flatnonzero(table.columns == ""):
        values = table.iloc[:, place]
        if (values != "").any():
            if place or not values.is_unique:
                raise ValueError(f"column {place} has values but no name. Name it in the header.")
            job.note("Left out the first column, which has no name and labels the rows.")
    table = table.loc[:, table.columns != ""]
    if twins := list(table.columns[table.columns.duplicated()]):
        raise ValueError(f"two columns are named {twins[0]!r}. Rename one, or set data.header.")
    return table


def _labelled_rows(column: pd.Series, labels: np.ndarray, job: Job) -> np.ndarray:
    """Which rows have a target. `labels` is `column` as it was read."""
    absent = pd.isna(labels) | (labels == "")
    if absent.all():
        raise ValueError(f"column {column.name!r} is empty.")
    if absent.any():
        example = cells.where(column, absent)
        job.note(f"Left out {absent.sum():,} row(s) with no {column.name}: {example}.")
        job.note("To keep such a mark as a class, set data.literal and data.categorical.")
    return ~absent


def _padded_classes(column: pd.Series, numbers: np.ndarray, job: Job) -> list[Label]:
    """The classes of a target that was read as numbers, if that lost some of their digits."""
    text, spellings = cells.as_text(column, job.config), dict[float, str]()
    for number, cell in zip(numbers, text, strict=True):
        if not np.isnan(number) and spellings.setdefault(number, cell) != cell:
            raise ValueError(
                f"{cells.where(column, text == cell)}, the same number as {spellings[number]!r}. "
                f"List the column in data.categorical for two classes, or data.numeric for one."
            )
    labels = [spellings[number] for number in sorted(spellings)]
    return [*labels] if any(map(_PADDED.fullmatch, labels)) else []


def table_examples(job: Job) -> Examples:
    config, files = job.config, data_files(job.path, job.reading["format"], job.notes)
    categorical, numeric = config.categorical or [], config.numeric or []
    table, sets = read_tables(by_split(files, job), [config.target, *categorical, *numeric], job)
    if config.target is None and config.task != "autoencoding":
        raise BadInput(f"data.target: name the column to predict, from {list(table.columns)[:24]}.")
    target = None if config.target is None else find_column(table, config.target, "target")
    texts = {find_column(table, name, "categorical") for name in categorical}
    numbers = {find_column(table, name, "numeric") for name in numeric}
    ignored = {find_column(table, name, "ignore") for name in config.ignore or ()}
    if both := sorted(texts & numbers):
        raise BadInput(f"data.numeric: {both[0]!r} is in data.categorical too. Keep one.")
    literal = list(cells.MISSING) if config.missing == [] else list(map(str, config.literal or ()))
    job.reading.update(columns=list(table.columns), literal=literal)
    table, task = table.drop(columns=list(ignored - {target})), config.task
    # A text file's columns hold Python objects, so only a typed file has these types.
    typed = set(table.select_dtypes(["category", pd.StringDtype]).columns) - numbers
    is_coded = target in typed and table[target].dropna().to_numpy().dtype.kind in "iuf"
    if is_coded or task == "regression":
        typed, task = typed - {target}, task or "classification"
    decimal = cells.find_decimal(table, (texts - ignored) | typed, job)
    columns = {}
    for name, column in table.items():
        found = None
        if name not in texts and name not in typed:
            found = cells.as_numbers(column, config, decimal, must=name in numbers)
        if found is None:
            is_typed_label = name == target and name in typed  # it has nulls, so NA is a class
            found = cells.as_text(column, config, cells.MISSING if is_typed_label else literal)
            if name not in texts and column.dtype != "category":
                cells.require_categories(column, found, None if name == target else job.notes)
        columns[name] = found
    labels = None if target is None else columns.pop(target)
    if not columns:
        raise ValueError("there is no column besides the target. Is data.separator right?")
    x = pd.DataFrame(columns)
    if labels is None or task == "autoencoding":
        return Examples(x, np.zeros(len(x)), None, sets)
    kept = _labelled_rows(table[target], labels, job)
    if unlabelled := set(sets) - set(sets[kept]):
        raise ValueError(f"no row of the {min(unlabelled)} set has a {target}. Leave that set out.")
    y, classes = targets(labels[kept].tolist(), task, job)
    if classes and labels.dtype == float and target not in numbers:
        classes = _padded_classes(table[target], labels, job) or classes
    return Examples(x[kept], y, classes, sets[kept])
