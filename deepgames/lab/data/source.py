"""Where a run's batches come from. Training and certificates see data only through a `Source`."""

import abc
import functools
import math
import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.dataset import Dataset, Split, Stream, fixed_sample, rows_at, shuffled
from deepgames.units.trees import Batch

PADDING = -1  # in a table of rows: no example
Rows = np.ndarray | Array  # the numbers of some examples
_READING = threading.Lock()  # a user's source need not be safe to read from two threads at once


@functools.lru_cache(maxsize=256)
def _shuffle(seed: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(examples).astype(np.int32)


class Source(abc.ABC):
    """Examples by number. Those of a round depend on the seed and the round alone, which is what
    makes a resumed run exact.

    Each epoch goes once through the training rows, shuffled afresh unless they are `in_order`, and
    its last round may be short.
    """

    splits: Mapping[str, Split]  # the rows of "train", "validation" and "test"
    evaluated: dict[str, np.ndarray]  # those on which each is scored: all, or a fixed sample
    # What `batch` reads, which is put on the devices once; None if the examples are streamed.
    resident: PyTree[np.ndarray] | None = None
    changes: list[int]  # the rounds after which examples are labelled differently

    def __init__(self, data: Dataset | Stream, config: DataConfig, batch_size: int) -> None:
        self._data, self.splits = data, data.rows
        self._train, self.changes = data.rows["train"], config.drift or []
        self.batch_size = min(batch_size, len(self._train))
        self.rounds_per_epoch = math.ceil(len(self._train) / self.batch_size)
        self._played = len(self._train)  # examples in an epoch
        most = config.evaluated
        self.evaluated = {name: fixed_sample(rows, most) for name, rows in data.rows.items()}
        self.preprocessing = data.preprocessing
        if cut := [
            f"{len(rows):,} {name}" for name, rows in data.rows.items() if most and len(rows) > most
        ]:
            self._note(
                f"Figures for the {', '.join(cut)} examples are of a fixed sample of "
                f"{most:,}{' each' * (len(cut) > 1)}. data.evaluated sets its size."
            )
        self.in_order = config.in_order
        if self.in_order:
            self._note(
                "Examples are played in their order, and those held out come last. No example is "
                "scaled or filled in from later ones. In the first epoch, each round is scored on "
                "examples that are new to the network."
            )

    @property
    def fingerprint(self) -> str:
        """Differs if any example, or any split, does."""
        return self._data.fingerprint

    @abc.abstractmethod
    def rows(self, seed: int, first: int, stop: int) -> np.ndarray:
        """The examples of rounds [first, stop), a row a round. A short round is padded."""

    @abc.abstractmethod
    def batch(self, resident: PyTree[Rows], rows: Rows, played: int | Array) -> Batch:
        """The examples `rows`, as they are labelled after `played` rounds. It can be traced."""

    @abc.abstractmethod
    def on_host(self, rows: np.ndarray, played: int = 0) -> Batch:
        """The same, read from the data themselves."""

    def _note(self, note: str) -> None:
        notes = [*self.preprocessing.get("notes", ()), note]
        self.preprocessing = self.preprocessing | {"notes": notes}

    def fill_last_rounds(self) -> None:
        """From now on, fill an epoch's short round with its first examples, and never pad."""
        if short := -self._played % self.batch_size:
            self._played += short
            self._note(
                f"The model's batch statistics need whole batches, so each epoch ends by playing "
                f"its first {short} example(s) again."
            )

    def round_sizes(self, first: int, stop: int) -> np.ndarray:
        """How many examples each of the rounds [first, stop) has."""
        before = np.arange(first, stop) % self.rounds_per_epoch * self.batch_size
        return np.minimum(self._played - before, self.batch_size)

    def mask(self, rows: Rows) -> Any:
        """Which of a round's rows are examples; or None, if no round is ever padded."""
        return rows != PADDING if self._played % self.batch_size else None


class ArraySource(Source):
    """A data set that fits on a device."""

    def __init__(self, data: Dataset, config: DataConfig, batch_size: int) -> None:
        super().__init__(data, config, batch_size)
        self._classes, self._split_seed = len(data.classes or ()), config.split_seed or 0
        self.resident: PyTree[np.ndarray] = data.x, data.y
        is_rising = self.changes == sorted(set(self.changes))
        if self.changes and (self._classes < 2 or not is_rising):
            raise BadInput("data.drift permutes class labels, after rounds given in rising order.")

    def rows(self, seed: int, first: int, stop: int) -> np.ndarray:
        train, per_epoch = self._train, self.rounds_per_epoch
        pieces = []
        for epoch in range(first // per_epoch, math.ceil(stop / per_epoch)):
            order = np.full(per_epoch * self.batch_size, PADDING, np.int32)
            places = np.arange(len(train)) if self.in_order else _shuffle(seed, epoch, len(train))
            order[: self._played] = rows_at(train, np.resize(places, self._played))
            begins = epoch * per_epoch
            pieces.append(order.reshape(per_epoch, -1)[max(first - begins, 0) : stop - begins])
        return np.concatenate(pieces)

    def on_host(self, rows: np.ndarray, played: int = 0) -> Batch:
        return self.batch(self.resident, rows, played)

    def batch(self, resident: PyTree[Rows], rows: Rows, played: int | Array) -> Batch:
        x, y = jax.tree.map(lambda values: values[rows], resident)
        if not self.changes:
            return x, y
        rng, orders = np.random.RandomState(self._split_seed), [np.arange(self._classes)]
        while len(orders) <= len(self.changes):
            if not np.array_equal(order := rng.permutation(self._classes), orders[-1]):
                orders.append(order)
        return x, jnp.asarray(orders, y.dtype)[jnp.sum(played >= np.array(self.changes)), y]


class StreamedSource(Source):
    """A stream. Its memory does not grow with the data."""

    _data: Stream

    def rows(self, seed: int, first: int, stop: int) -> np.ndarray:
        epochs, rounds = np.divmod(np.arange(first, stop), self.rounds_per_epoch)
        places = rounds[:, None] * self.batch_size + np.arange(self.batch_size)
        rows, count = np.full(places.shape, PADDING), len(self._train)
        for epoch in np.unique(epochs):
            own = (epochs == epoch)[:, None] & (places < self._played)
            at = places[own] % count
            at = at if self.in_order else shuffled(at, count, [seed, epoch])
            rows[own] = rows_at(self._train, at)
        return rows

    def on_host(self, rows: np.ndarray, played: int = 0) -> Batch:
        with _READING:
            return self._data.read(np.where(rows == PADDING, self._train[0], rows))

    def batch(self, resident: PyTree[Rows], rows: Rows, played: int | Array) -> Batch:
        """Here `resident` is a block of whole batches, and `rows` number the places of one."""
        return jax.tree.map(lambda values: values[rows[0] // len(rows)], resident)


def source_of(data: Dataset | Stream, config: DataConfig, batch_size: int) -> Source:
    if isinstance(data, Stream):
        return StreamedSource(data, config, batch_size)
    return ArraySource(data, config, batch_size)
