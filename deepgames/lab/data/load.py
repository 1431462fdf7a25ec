"""From the `data` section of a config to a data set."""

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data import built_in
from deepgames.lab.data.dataset import Dataset, Examples, split_rows
from deepgames.lab.data.download import SOURCES, download
from deepgames.lab.data.encoding import covers, encode, fit_recipe, scaled_target
from deepgames.lab.data.files import checked_format, read_file
from deepgames.lab.data.idx import read_idx_folder
from deepgames.lab.data.meaning import Meaning
from deepgames.lab.data.npy_folder import npy_stream
from deepgames.lab.data.own_source import own_stream
from deepgames.lab.data.sparse import sparse_stream
from deepgames.lab.data.stream import Stream, evaluable
from deepgames.lab.data.text import text_stream
from deepgames.units.checks import unknown

_FOR_ANY_DATA = {"name", "validation", "test", "split_seed", "pool", "drift", "task", "evaluated"}


def _named_idx(name: str) -> Callable[..., Examples]:
    def read(path: str | None = None) -> Examples:
        return read_idx_folder(download(name) if path is None else Path(path), classes=10)

    return read


READERS: dict[str, Callable[..., Examples]] = {
    "digits": built_in.digits,
    "parity": built_in.parity,
    "regimes": built_in.regimes,
    **{name: _named_idx(name) for name in SOURCES},
}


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
            x, filled = encode(x, recipe)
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
        y, target = scaled_target(y, rows["train"], scale, inherited.get("target"), notes)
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
