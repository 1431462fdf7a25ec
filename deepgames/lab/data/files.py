"""Which format a user's file is in, and reading it."""

import dataclasses
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.dataset

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data import arrays
from deepgames.lab.data.compressed import read_text, unpacked_size
from deepgames.lab.data.dataset import Examples, sets_of
from deepgames.lab.data.delimited import Rows, split_text
from deepgames.lab.data.folders import (
    SPLIT_WORDS,
    files_by_split,
    is_document,
    list_files,
)
from deepgames.lab.data.header import find_table
from deepgames.lab.data.idx import read_idx_folder
from deepgames.lab.data.tables import table_examples, tidy
from deepgames.units.memory import require_memory

_TABLE_KEYS = {"target", "decimal", "missing", "literal", "categorical", "numeric", "ignore"}
KEYS = {
    "csv": _TABLE_KEYS | {"header", "skip", "separator", "quotes", "encoding"},
    "xlsx": _TABLE_KEYS | {"header", "skip", "sheet"},
    "parquet": _TABLE_KEYS,
}
_OTHER_KEYS = {
    "libsvm": {"target", "sparse"},  # it marks its own labels, so a target is harmless
    "npz": {"tokens", "vocabulary"},
    "npy": {"tokens", "vocabulary"},
    "text": {"context", "tokens", "vocabulary", "dtype", "encoding"},
}
_ANY_FILES_KEYS = {
    "path",
    "format",
    "validation",
    "test",
    "split_seed",
    "named_splits",
    "evaluated",
}
_IN_MEMORY_KEYS = {"task", "scale", "pool", "drift"}
CELL_BYTES = 30  # of memory for each byte of a text table, at the most, while it is read

_BY_SUFFIX = {"parquet": "parquet", "pq": "parquet", "npz": "npz", "bin": "cifar10", "xlsx": "xlsx"}
_UNREAD = re.compile(r"\.(xls|ods|npy|pkl|jsonl?|feather|tar|tgz|zst)(\.gz|\.bz2|\.xz|\.zip)?$")
_SMALLER = "Use a part of it, or save its numbers as NPZ."


def data_files(path: Path, kind: str) -> list[Path]:
    """A file; or a folder's files with the format's suffix, or else all but its documents."""
    files = [
        file
        for file in list_files(path)
        # Spark leaves _SUCCESS and _temporary beside its parts.
        if file == path
        or not (is_document(file) or "/_" in f"/{file.relative_to(path).as_posix()}")
    ]
    if not files:
        raise ValueError("it has no files of data.")
    suffixes = {"csv": {".csv", ".tsv"}, "parquet": {".parquet", ".pq"}}.get(kind, {f".{kind}"})
    return [file for file in files if suffixes & set(map(str.lower, file.suffixes))] or files


def _folder_format(folder: Path) -> str:
    if any(arrays.role_of(name) == "x" for name in arrays.npy_files(folder)):
        return "npy"
    if any(folder.glob("*_batch*.bin")):
        return "cifar10"
    if any(folder.glob("*idx3-*")):
        return "idx"
    if any(file.suffix in (".parquet", ".pq") for file in list_files(folder)):
        return "parquet"
    kinds = {format_of(file) for file in data_files(folder, "csv")}
    if len(kinds) > 1 or kinds == {"cifar10"}:
        raise ValueError("say what its files are in data.format, which for token ids is text.")
    return kinds.pop()


def format_of(path: Path) -> str:
    if path.is_dir():
        return _folder_format(path)
    if re.search(r"idx\d-\w+(\.gz)?$", path.name):
        return "idx"
    if path.suffix.lower() == ".npy":
        raise ValueError(
            "this kind of file is not read alone. Give a folder with x.npy and y.npy; or, for "
            "token ids, set data.format=text."
        )
    if _UNREAD.search(path.name.lower()):
        raise ValueError("this kind of file is not read. Save it as CSV, XLSX, Parquet or NPZ.")
    named = _BY_SUFFIX.get(path.suffix.lower()[1:])
    return named or ("libsvm" if arrays.is_libsvm(path) else "csv")


def _read_sheet(path: Path, config: DataConfig) -> Rows:
    with blame(f"{path} could not be read as XLSX", Exception), zipfile.ZipFile(path) as archive:
        size = sum(part.file_size for part in archive.filelist)
        require_memory("Reading this table", CELL_BYTES * size, 1, _SMALLER)
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    names = [name for name, sheet in sheets.items() if sheet.size]
    chosen = [name for name in names if config.sheet in (None, name)]
    if len(chosen) != 1:
        raise ValueError(f"the sheets with cells are {names}. Set data.sheet to one of them.")
    decimal = config.decimal or "."

    def text(cell: Any) -> str:
        return str(cell).replace(".", decimal) if isinstance(cell, float) else str(cell)

    rows = enumerate(sheets[chosen[0]].to_numpy(), start=1)
    return {n: [text(cell).strip() for cell in row] for n, row in rows if n > (config.skip or 0)}


def _read_parquet(path: Path, files: Mapping[Path, str]) -> tuple[pd.DataFrame, np.ndarray]:
    with blame(path, pyarrow.ArrowException):
        names = sorted(map(str, files))
        hive = pyarrow.dataset.HivePartitioning.discover(infer_dictionary=True)
        whole = pyarrow.dataset.dataset(names, partitioning=hive, partition_base_dir=str(path))
        parts = list(whole.get_fragments())
        if len({frozenset(part.physical_schema.names) for part in parts}) > 1:
            raise ValueError("its parts have different columns. Save them with the same ones.")
        sizes = [(files[Path(part.path)], part.count_rows()) for part in parts]
        cells = sum(rows for _, rows in sizes) * len(whole.schema)
        require_memory("Reading this table", 8 * cells, 4, _SMALLER)
        table = whole.to_table().to_pandas()
    if len(set(files.values())) > 1:  # a folder such as split=train makes a column, but no input
        made = set(whole.schema.names) - set(parts[0].physical_schema.names)
        table = table.drop(columns=[n for n in made if table[n].isin(list(SPLIT_WORDS)).all()])
    # Parquet gives categories of numbers back as numbers.
    about = (whole.schema.pandas_metadata or {}).get("columns", ())
    marked = {column["name"] for column in about if column["pandas_type"] == "categorical"}
    for name in [name for name in table if str(name) in marked]:
        table[name] = table[name].astype("category")
    return table, sets_of(sizes)


def _read_cells(
    path: Path, kind: str, config: DataConfig, notes: list[str], known: Any
) -> pd.DataFrame:
    if kind == "xlsx":
        return find_table(_read_sheet(path, config), config, notes, known)
    rows, separator = split_text(read_text(path, config.encoding), config, notes)
    table = find_table(rows, config, notes, known)
    table.attrs["separator"] = separator
    return table


def read_tables(
    path: Path,
    files: Mapping[Path, str],
    kind: str,
    config: DataConfig,
    notes: list[str],
    known: Any = None,
) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows of all `files`, which gives each file's split; and each row's split."""
    if kind == "parquet":
        return _read_parquet(path, files)
    require_memory("Reading this table", CELL_BYTES * unpacked_size(list(files)), 1, _SMALLER)
    tables = list[pd.DataFrame]()
    for file in files:
        with blame(file):
            table = tidy(_read_cells(file, kind, config, notes, known), [], notes)
            if tables and (odd := sorted(set(table) ^ set(tables[0]))):
                raise ValueError(f"only one of it and {next(iter(files)).name} has {odd[:5]}.")
        if len(files) > 1:
            table = table.set_axis(table.index.astype(str) + f" of {file.relative_to(path)}")
        tables.append(table)
    notes[:] = dict.fromkeys(notes)
    whole = pd.concat(tables)
    whole.attrs = tables[0].attrs
    return whole, sets_of(zip(files.values(), map(len, tables), strict=True))


def checked_format(config: DataConfig) -> str:
    """The format of `data.path`, once it is known that every key applies to it."""
    if config.path is None:
        need = "text file or folder" if config.format == "text" else "file, and data.target"
        raise BadInput(f"data.path: give your {need}; or else a data.name.")
    with blame(path := Path(config.path), ValueError, OSError):
        if not path.exists():
            raise BadInput(f"data.path: {path} does not exist.")
        kind = config.format or ("text" if config.context else format_of(path))
    takes = _ANY_FILES_KEYS | (KEYS | _OTHER_KEYS).get(kind, set())
    takes |= {"text": set(), "npy": {"task"}}.get(kind, _IN_MEMORY_KEYS)
    if unfit := sorted(config.model_dump(exclude_none=True).keys() - takes):
        raise BadInput(
            f"data.{unfit[0]} does not apply to {kind} data. If {path.name} is not {kind}, set "
            f"data.format. If it is, set data.{unfit[0]}=null."
        )
    if config.task == "sequence" and kind not in ("npz", "npy"):
        raise BadInput(f"data.task: {kind} data have no sequences. Save x and y as NPZ.")
    return kind


def read_file(config: DataConfig, kind: str, for_model: bool) -> Examples:
    path, notes = Path(str(config.path)), list[str]()
    with blame(path, ValueError, OSError):
        if kind in ("idx", "cifar10"):
            found = read_idx_folder(path) if kind == "idx" else arrays.cifar_examples(path)
        else:
            splits = files_by_split(path, data_files(path, kind), config, notes)
            files = {file: split for split, its in splits.items() for file in its}
            if kind in KEYS:
                found = table_examples(
                    *read_tables(path, files, kind, config, notes), config, notes
                )
            elif kind == "npz":
                found = arrays.npz_examples(files, config, for_model, notes)
            else:
                found = arrays.libsvm_examples(files, config, notes)
    return dataclasses.replace(found, reading=found.reading | {"format": kind})
