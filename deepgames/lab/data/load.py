"""From the `data` section of a config to a data set."""

import inspect
from collections.abc import Callable
from pathlib import Path

import numpy as np

from deepgames.lab.data import built_in
from deepgames.lab.data.dataset import Dataset, Examples, split_rows
from deepgames.lab.data.download import SOURCES, download
from deepgames.lab.data.idx import read_idx_folder
from deepgames.lab.problems import BadInput
from deepgames.lab.schema import DataConfig
from deepgames.units.checks import unknown

_FOR_ANY_DATA = {"name", "validation", "test", "split_seed", "pool", "drift"}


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


def _read(config: DataConfig) -> Examples:
    if config.name not in READERS:
        raise BadInput(f"data.name: {unknown('data set', config.name, READERS)}")
    reader = READERS[config.name]
    given = config.model_dump(exclude_none=True, exclude=_FOR_ANY_DATA)
    for key in given.keys() - inspect.signature(reader).parameters:
        raise BadInput(f"data.{key} does not apply to {config.name}. Set data.{key}=null.")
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


def load_data(config: DataConfig) -> tuple[Dataset, DataConfig]:
    """The data, and the section with its defaults filled in."""
    if config.path is not None:
        config = config.model_copy(update={"path": str(Path(config.path).expanduser().absolute())})
    examples = _read(config)
    validation = examples.validation_share if config.validation is None else config.validation
    test = 0.2 if config.test is None and examples.test is None else config.test
    rows = split_rows(examples, validation, test, config.split_seed)
    data = Dataset(pooled(examples.x, config.pool), examples.y, examples.classes, rows)
    return data, config.model_copy(update={"validation": validation, "test": test})
