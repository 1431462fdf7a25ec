"""A data set as the lab holds it, and splitting one."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from deepgames.lab.config.bad_input import BadInput


@dataclasses.dataclass(frozen=True)
class Examples:
    """What a reader returns."""

    x: Any  # an array, a sparse matrix, or a frame of columns that is still to be encoded
    y: np.ndarray
    classes: list[Any] | None  # None for regression
    sets: np.ndarray | None = None  # each row's split, if the data say
    validation_share: float = 0.1
    notes: list[str] = dataclasses.field(default_factory=list)  # on what the reader decided
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)  # how to read more rows
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # on ids and sequences

    def rows_of(self, split: str) -> np.ndarray:
        """Those that the data themselves put in `split`."""
        return np.flatnonzero([] if self.sets is None else self.sets == split)


def sets_of(sizes: Iterable[tuple[str, int]]) -> np.ndarray:
    """Each row's split, for pieces with these splits and sizes that are joined end to end."""
    splits, counts = zip(*sizes, strict=True)
    return np.repeat(np.array(splits, object), counts)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """All examples in one pair of arrays, and the rows of each split."""

    x: np.ndarray
    y: np.ndarray
    classes: list[Any] | None
    rows: dict[str, np.ndarray]  # "train", "validation" and "test"
    # How inputs and targets were prepared: the run folder's preprocessing.json.
    preprocessing: dict[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs if any example, or any split, does."""
        digest = hashlib.sha256(repr(self.x.shape).encode())
        for values in (self.x, self.y, *(rows.astype("<i8") for rows in self.rows.values())):
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()


def _hold_out(
    rows: np.ndarray, labels: np.ndarray | None, share: float, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Take evenly spaced rows from a shuffle sorted by class, so that classes keep their shares."""
    rows = rng.permutation(rows)
    rows = rows if labels is None else rows[np.argsort(labels[rows], kind="stable")]
    count = max(round(share * len(rows)), 1) if share and len(rows) else 0
    taken = ((np.arange(count) + 0.5) * len(rows) / max(count, 1)).astype(int)
    return np.sort(np.delete(rows, taken)), np.sort(rows[taken])


def split_rows(
    examples: Examples, validation: float | None, test: float | None, seed: int
) -> dict[str, np.ndarray]:
    """`test` is a share of all rows, and `validation` a share of those that are left."""
    rng = np.random.RandomState(seed)  # unlike Generator, its stream never changes
    labels = None if examples.classes is None else examples.y
    validated, tested = examples.rows_of("validation"), examples.rows_of("test")
    trained = np.delete(np.arange(len(examples.y)), np.r_[validated, tested])
    # Public test sets often hide their labels behind the mark -1.
    if len(tested) and -1 in (classes := examples.classes or []):
        is_hidden = examples.y == classes.index(-1)
        if is_hidden[tested].all() and not is_hidden[trained].any():
            raise BadInput(
                "data.path: every test label is -1, so it is hidden. Leave that set out."
            )
    if not len(tested):
        trained, tested = _hold_out(trained, labels, test or 0, rng)
    elif test is not None:
        raise BadInput("data.test: these data have a test set of their own. Remove the key.")
    if not len(validated):
        trained, validated = _hold_out(trained, labels, validation or 0, rng)
    if not len(trained):
        raise BadInput(
            f"data.validation and data.test leave none of the {len(examples.y)} examples for "
            f"training. Lower them."
        )
    return {"train": trained, "validation": validated, "test": tested}
