"""Where a run's batches come from. Training and certificates see data only through a `Source`."""

import functools
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.dataset import Dataset, Split, Stream, shuffled
from deepgames.units.trees import Batch

PADDING = -1  # in a table of rows: no example
Rows = np.ndarray | Array  # the numbers of some examples
_READING = threading.Lock()  # a user's source need not be safe to read from two threads at once


@functools.lru_cache(maxsize=256)
def _permutation(seed: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(examples).astype(np.int32)


def rows_at(split: Split, places: np.ndarray) -> np.ndarray:
    return split.start + places if isinstance(split, range) else split[places]


def fixed_sample(split: Split, most: int | None) -> np.ndarray:
    """All its rows, or else one at random from each of `most` equal stretches, the same always."""
    if most is None or len(split) <= most:
        return np.asarray(split, np.int64)
    edges = np.arange(most + 1) * len(split) // most
    return rows_at(split, np.random.RandomState(0).randint(edges[:-1], edges[1:], dtype=np.int64))


class Source:
    """Examples by number. Those of a round depend on the seed and the round alone, which is what
    makes a resumed run exact.

    Each epoch goes once through the training rows, shuffled afresh unless they are `in_order`, and
    its last round may be short.

    Attributes:
        splits: the rows of "train", "validation" and "test".
        evaluated: those on which each split is scored: all, or a fixed sample.
        resident: what `batch` reads, which is put on the devices once; None for a stream.
        changes: the rounds after which examples are labelled differently.
    """

    def __init__(self, data: Dataset | Stream, config: DataConfig, batch_size: int) -> None:
        self._data, self.splits, self.preprocessing = data, data.rows, data.preprocessing
        self.resident: PyTree[np.ndarray] = (data.x, data.y) if isinstance(data, Dataset) else None
        self._train, self.in_order = data.rows["train"], config.in_order
        self._played = len(self._train)  # examples in an epoch
        self.batch_size = min(batch_size, self._played)
        self.rounds_per_epoch = math.ceil(self._played / self.batch_size)
        self.changes, self._drift_seed = config.drift or [], config.split_seed or 0
        self._classes = len(data.classes or ()) if isinstance(data, Dataset) else 0
        if self.changes and (self._classes < 2 or self.changes != sorted(set(self.changes))):
            raise BadInput(
                "data.drift permutes the class labels of dense data in memory, after rounds given "
                "in rising order."
            )
        most = config.evaluated
        self.evaluated = {name: fixed_sample(rows, most) for name, rows in data.rows.items()}
        if cut := [f"{len(r):,} {name}" for name, r in data.rows.items() if most and len(r) > most]:
            each = " each" if len(cut) > 1 else ""
            self._note(
                f"Figures for the {', '.join(cut)} examples are of a fixed sample of "
                f"{most:,}{each}. data.evaluated sets its size."
            )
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

    def _order(self, places: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        """The training rows at these places of an epoch. A stream's shuffle takes no memory."""
        count = len(self._train)
        if self.in_order:
            return rows_at(self._train, places)
        if self.resident is None:
            return rows_at(self._train, shuffled(places, count, [seed, epoch]))
        return rows_at(self._train, _permutation(seed, epoch, count)[places])

    def rows(self, seed: int, first: int, stop: int) -> np.ndarray:
        """The examples of rounds [first, stop), a row a round. A short round is padded."""
        per_epoch, size, pieces = self.rounds_per_epoch, self.batch_size, []
        for epoch in range(first // per_epoch, math.ceil(stop / per_epoch)):
            begins = epoch * per_epoch
            places = np.arange(max(first - begins, 0) * size, min(stop - begins, per_epoch) * size)
            order = self._order(places % len(self._train), seed, epoch)
            pieces.append(np.where(places < self._played, order, PADDING))
        dtype = np.int64 if self.resident is None else np.int32
        return np.concatenate(pieces, dtype=dtype).reshape(-1, size)

    def batch(self, resident: PyTree[Rows], rows: Rows, played: int | Array) -> Batch:
        """The examples `rows`, as they are labelled after `played` rounds. It can be traced.

        For a stream, `resident` is a block of whole batches, and `rows` number the places of one.
        """
        at = rows[0] // len(rows) if self.resident is None else rows
        x, y = jax.tree.map(lambda values: values[at], resident)
        if not self.changes:
            return x, y
        rng, orders = np.random.RandomState(self._drift_seed), [np.arange(self._classes)]
        while len(orders) <= len(self.changes):
            if not np.array_equal(order := rng.permutation(self._classes), orders[-1]):
                orders.append(order)
        return x, jnp.asarray(orders, y.dtype)[jnp.sum(played >= np.array(self.changes)), y]

    def on_host(self, rows: np.ndarray, played: int = 0) -> Batch:
        """The same, read from the data themselves."""
        if isinstance(self._data, Dataset):
            return self.batch(self.resident, rows, played)
        with _READING:
            return self._data.read(np.where(rows == PADDING, self._train[0], rows))

    def _note(self, note: str) -> None:
        notes = [*self.preprocessing.get("notes", ()), note]
        self.preprocessing = self.preprocessing | {"notes": notes}

    def fill_last_rounds(self) -> None:
        """From now on, fill an epoch's short round with its first examples, and never pad."""
        if short := -self._played % self.batch_size:
            self._played += short
            self._note(
                f"The model needs whole batches, so each epoch ends by playing "
                f"its first {short} example(s) again."
            )

    def round_sizes(self, first: int, stop: int) -> np.ndarray:
        """How many examples each of the rounds [first, stop) has."""
        before = np.arange(first, stop) % self.rounds_per_epoch * self.batch_size
        return np.minimum(self._played - before, self.batch_size)

    def mask(self, rows: Rows) -> PyTree[Rows]:
        """Which of a round's rows are examples; or None, if no round is ever padded."""
        return rows != PADDING if self._played % self.batch_size else None
