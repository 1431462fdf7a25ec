"""From the `data` section of a config to a data set."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data import built_in
from deepgames.lab.data.arrays import npy_files, npy_stream, npz_examples, role_of
from deepgames.lab.data.dataset import Dataset, Job, Stream
from deepgames.lab.data.files import data_files, list_files
from deepgames.lab.data.libsvm import is_libsvm, libsvm_examples
from deepgames.lab.data.meaning import Meaning
from deepgames.lab.data.own_source import own_stream
from deepgames.lab.data.preparing import Examples, prepared
from deepgames.lab.data.tables import table_examples
from deepgames.lab.data.text import text_stream
from deepgames.units.checks import unknown


class Reader(NamedTuple):
    read: Callable[[Job], Examples | Stream]
    keys: set[str]  # of the `data` section, besides those that apply to any data


_ANY_DATA = {"name", "validation", "test", "split_seed", "evaluated"}
_IN_MEMORY = {"task", "pool", "drift"}
_FILES = {"path", "format", "named_splits"}
_WHOLE_FILES = _FILES | _IN_MEMORY | {"scale"}
_COLUMNS = {"target", "decimal", "missing", "literal", "categorical", "numeric", "ignore"}
_CELLS = _WHOLE_FILES | _COLUMNS | {"header", "skip"}
FORMATS = {
    "csv": Reader(table_examples, _CELLS | {"separator", "quotes", "encoding"}),
    "xlsx": Reader(table_examples, _CELLS | {"sheet"}),
    "parquet": Reader(table_examples, _WHOLE_FILES | _COLUMNS),
    # LIBSVM marks its own labels, so a target is harmless.
    "libsvm": Reader(libsvm_examples, _WHOLE_FILES | {"target", "sparse"}),
    "npz": Reader(npz_examples, _WHOLE_FILES | {"tokens", "vocabulary"}),
    "npy": Reader(npy_stream, _FILES | {"task", "tokens", "vocabulary"}),
    "text": Reader(text_stream, _FILES | {"context", "tokens", "vocabulary", "dtype", "encoding"}),
    "idx": Reader(built_in.idx_examples, _WHOLE_FILES),
    "cifar10": Reader(built_in.cifar_examples, _WHOLE_FILES),
}
READERS = {
    "digits": Reader(built_in.digits, _IN_MEMORY),
    "parity": Reader(built_in.parity, _IN_MEMORY | {"bits"}),
    "regimes": Reader(built_in.regimes, _IN_MEMORY | {"examples"}),
    **dict.fromkeys(built_in.DOWNLOADS, Reader(built_in.idx_examples, _IN_MEMORY | {"path"})),
}
_BY_SUFFIX = {"parquet": "parquet", "pq": "parquet", "npz": "npz", "bin": "cifar10", "xlsx": "xlsx"}
_UNREAD = re.compile(r"\.(xls|ods|npy|pkl|jsonl?|feather|tar|tgz|zst)(\.gz|\.bz2|\.xz|\.zip)?$")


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
    if _UNREAD.search(path.name.lower()):
        raise ValueError(
            "this kind of file is not read. Save it as CSV, XLSX, Parquet or NPZ. For .npy files, "
            "give a folder with x.npy and y.npy; or, for token ids, set data.format=text."
        )
    return _BY_SUFFIX.get(path.suffix.lower()[1:]) or ("libsvm" if is_libsvm(path) else "csv")


def _reader(job: Job) -> Reader:
    """That of `data.name` or `data.path`, once it is known that every key applies to it."""
    config, advice = job.config, "Set"
    if (kind := config.name) is not None:
        if kind not in READERS:
            raise BadInput(f"data.name: {unknown('data set', kind, READERS)}")
    elif config.path is None:
        need = "text file or folder" if config.format == "text" else "file, and data.target"
        raise BadInput(f"data.path: give your {need}; or else a data.name.")
    elif not job.path.exists():
        raise BadInput(f"data.path: {job.path} does not exist.")
    else:
        kind = config.format or ("text" if config.context else format_of(job.path))
        advice = f"If {job.path.name} is not {kind}, set data.format. If it is, set"
        job.reading["format"] = kind
    reader = (FORMATS | READERS)[kind]
    if unfit := sorted(config.model_dump(exclude_none=True).keys() - _ANY_DATA - reader.keys):
        key = f"data.{unfit[0]}"
        raise BadInput(f"{key} does not apply to {kind} data. {advice} {key}=null.")
    if config.task == "sequence" and kind not in ("npz", "npy"):
        raise BadInput(f"data.task: {kind} data have no sequences. Save x and y as NPZ.")
    return reader


def _located(config: DataConfig) -> DataConfig:
    if config.path is None:
        return config
    with blame("data.path", RuntimeError, OSError):  # such as ~ before an unknown user
        path = Path(config.path).expanduser().absolute()
        is_a_name = config.is_own_source and not path.exists()  # which only the source can read
    return config if is_a_name else config.model_copy(update={"path": str(path)})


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
    job = Job(_located(config), inherited, for_model)
    if config.is_own_source:
        return own_stream(job, catalogue or Catalogue(), has_own_error), job.config
    with blame(job.config.path or "data", ValueError, OSError):
        found = _reader(job).read(job)
        return prepared(found, job) if isinstance(found, Examples) else found, job.config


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
