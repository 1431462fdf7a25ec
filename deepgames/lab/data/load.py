"""From the `data` section of a config to a data set."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.arrays import npy_files, npy_stream, npz_examples, role_of
from deepgames.lab.data.built_in import READERS
from deepgames.lab.data.dataset import Dataset, Examples, Stream, evaluable, split_rows
from deepgames.lab.data.encoding import covers, encode, fit_recipe, rescale_so_far, scaled_target
from deepgames.lab.data.files import (
    files_by_split,
    is_document,
    list_files,
)
from deepgames.lab.data.images import cifar_examples, read_idx_folder
from deepgames.lab.data.libsvm import is_libsvm, libsvm_examples, sparse_stream
from deepgames.lab.data.meaning import Meaning
from deepgames.lab.data.own_source import own_stream
from deepgames.lab.data.tables import read_tables, table_examples
from deepgames.lab.data.text import text_stream
from deepgames.units.checks import unknown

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

_BY_SUFFIX = {"parquet": "parquet", "pq": "parquet", "npz": "npz", "bin": "cifar10", "xlsx": "xlsx"}
_UNREAD = re.compile(r"\.(xls|ods|npy|pkl|jsonl?|feather|tar|tgz|zst)(\.gz|\.bz2|\.xz|\.zip)?$")
_FOR_ANY_DATA = {"name", "validation", "test", "split_seed", "pool", "drift", "task", "evaluated"}


def data_files(path: Path, kind: str, notes: list[str]) -> list[Path]:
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
    others = {file for file in files if suffixes.isdisjoint(map(str.lower, file.suffixes))}
    if not 0 < len(others) < len(files):
        return files
    notes.append(
        f"Left out {len(others):,} file(s) that are not {kind}, such as {min(others).name}."
    )
    return [file for file in files if file not in others]


def _folder_format(folder: Path) -> str:
    if any(role_of(name) == "x" for name in npy_files(folder)):
        return "npy"
    if any(folder.glob("*_batch*.bin")):
        return "cifar10"
    if any(folder.glob("*idx3-*")):
        return "idx"
    if any(file.suffix in (".parquet", ".pq") for file in list_files(folder)):
        return "parquet"
    kinds = {format_of(file) for file in data_files(folder, "csv", [])}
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
    return named or ("libsvm" if is_libsvm(path) else "csv")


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
            found = read_idx_folder(path) if kind == "idx" else cifar_examples(path)
        else:
            splits = files_by_split(path, data_files(path, kind, notes), config, notes)
            files = {file: split for split, its in splits.items() for file in its}
            if kind in KEYS:
                found = table_examples(
                    *read_tables(path, files, kind, config, notes), config, notes
                )
            elif kind == "npz":
                found = npz_examples(files, config, for_model, notes)
            else:
                found = libsvm_examples(files, config, notes)
    return dataclasses.replace(found, reading=found.reading | {"format": kind})


def _read_named(config: DataConfig) -> Examples:
    if config.name not in READERS:
        raise BadInput(f"data.name: {unknown('data set', str(config.name), READERS)}")
    reader = READERS[config.name]
    given = config.model_dump(exclude_none=True, exclude=_FOR_ANY_DATA)
    if unfit := sorted(given.keys() - inspect.signature(reader).parameters):
        raise BadInput(
            f"data.{unfit[0]} does not apply to {config.name}. Set data.{unfit[0]}=null."
        )
    with blame("data", ValueError, OSError):
        return reader(**given)


def pooled(x: np.ndarray, factor: int | None) -> np.ndarray:
    """Images shrunk by averaging blocks of `factor` x `factor` pixels."""
    if factor is None:
        return x
    if x.ndim != 4 or x.shape[1] % factor or x.shape[2] % factor:
        raise BadInput(f"data.pool: {factor} does not divide images of shape {x.shape[1:]}.")
    count, height, width, channels = x.shape
    return x.reshape(count, height // factor, factor, width // factor, factor, channels).mean(
        (2, 4)
    )


def _prepared(
    examples: Examples, rows: dict[str, np.ndarray], config: DataConfig, inherited: Meaning
) -> Dataset:
    x, y, classes, notes = examples.x, examples.y, examples.classes, list(examples.notes)
    recipe, target, scale = None, None, config.scale is not False
    if isinstance(x, pd.DataFrame):
        recipe = fit_recipe(x.iloc[rows["train"]], scale)
        if covers(inherited.get("columns", []), recipe):
            recipe = inherited["columns"]
            x = x[[step["name"] for step in recipe]]
        with blame(config.path):
            table, (x, filled) = x, encode(x, recipe)
        if config.in_order and recipe is not inherited.get("columns"):
            rescale_so_far(x, table, recipe, rows["train"], scale)
        texts = sum("categories" in step for step in recipe)
        notes.append(
            f"{len(x):,} rows. {len(recipe) - texts} number column(s){', standardised,' * scale} "
            f"and {texts} of categories, one-hot, make {x.shape[1]} inputs."
        )
        notes += filled
    x = pooled(x, config.pool)
    task = "regression" if classes is None else "classification"
    task = "sequence" if examples.facts.get("labels") == "tokens" else task
    if config.task == "autoencoding":
        y, classes = x.reshape(len(x), -1), None
    elif config.task not in (None, task):
        raise BadInput(f"data.task: these data are not for {config.task}. Remove the key.")
    elif task == "regression" and config.name is None:
        y, target = scaled_target(y, rows["train"], config, inherited.get("target"), notes)
    preprocessing = {
        "notes": notes,
        "reading": examples.reading,
        "columns": recipe,
        "shape": x.shape[1:],
        "classes": classes,
        "target": target,
        "outputs": y[0].size,
        **examples.facts,
    }
    return Dataset(x, y, classes, rows, preprocessing)


def _located(config: DataConfig) -> DataConfig:
    if config.path is None:
        return config
    with blame("data.path", RuntimeError, OSError):  # such as ~ before an unknown user
        path = Path(config.path).expanduser().absolute()
        is_a_name = config.is_own_source and not path.exists()  # which only the source can read
    return config if is_a_name else config.model_copy(update={"path": str(path)})


def _renumbered(examples: Examples, classes: list[Any]) -> Examples:
    """With these classes, if its own are among them."""
    numbers = {label: number for number, label in enumerate(classes)}
    if not examples.classes or not numbers.keys() >= set(examples.classes):
        return examples
    y = np.array([numbers[label] for label in examples.classes], np.int32)[examples.y]
    return dataclasses.replace(examples, y=y, classes=classes)


def _split(
    examples: Examples, config: DataConfig, inherited: Meaning
) -> tuple[Dataset | Stream, DataConfig]:
    if not len(examples.rows_of("validation")):
        config = config.with_defaults(validation=examples.validation_share)
    if not len(examples.rows_of("test")):
        config = config.with_defaults(test=0.2)
    rows = split_rows(examples, config.validation, config.test, config.split_seed)
    examples = _renumbered(examples, inherited.get("classes", []))
    if not scipy.sparse.issparse(examples.x):
        return _prepared(examples, rows, config, inherited), config
    if config.task == "autoencoding":
        raise BadInput("data.task: autoencoding needs dense data. Set data.sparse=false.")
    with blame(config.path):
        stream = sparse_stream(examples, rows, config, inherited)
    return stream, evaluable(config.with_defaults(sparse=True), stream.read(np.arange(1)))


def load_data(
    config: DataConfig,
    catalogue: Catalogue | None = None,
    inherited: Meaning | None = None,
    *,
    for_model: bool = False,
    has_own_error: bool = False,
) -> tuple[Dataset | Stream, DataConfig]:
    """The data, and the section with its defaults filled in.

    Columns, classes and characters are numbered and scaled as `inherited` says, where they can be.
    """
    config, inherited = _located(config), inherited or Meaning()
    if config.is_own_source:
        return own_stream(config, catalogue or Catalogue(), has_own_error)
    if config.name is not None:
        return _split(_read_named(config), config, inherited)
    kind = checked_format(config)
    with blame(path := Path(str(config.path)), ValueError, OSError):
        if kind == "text":
            return text_stream(path, config, inherited)
        if kind == "npy":
            return npy_stream(path, config)
    return _split(read_file(config, kind, for_model), config, inherited)


def open_data(**keys: Any) -> Any:
    """Read and prepare data just as a run would.

    Args:
        **keys: those of a config's `data` section, such as `name`, or `path` and `target`.

    Returns:
        A data set with the arrays `x` and `y` of all examples, the labels of any `classes`, and in
        `rows` the numbers of the examples for "train", "validation" and "test". Data that are
        streamed have no `x` or `y`: there, `read(numbers)` gives those examples as a pair.

    >>> data = open_data(name="parity", bits=4)
    >>> data.x.shape, len(data.rows["train"])
    ((16, 4), 12)
    """
    with blame("data"):
        return load_data(DataConfig.model_validate(keys))[0]
