"""Getting examples to the devices: all of them once, or a block of rounds at a time."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from deepgames.lab.build.experiment import Experiment
from deepgames.lab.data.source import PADDING
from deepgames.lab.train.placement import Placement
from deepgames.units.memory import size_in_bytes

CHUNK_ROUNDS = 256
BLOCK_BYTES = 32_000_000  # a block holds no more, unless one round does
BLOCK_EXAMPLES = 2048  # so that a slow source gives its first block soon
AHEAD = 2  # blocks that are read while one is played
Item = TypeVar("Item")
Read = TypeVar("Read")


class Piece(NamedTuple):
    """Rounds for one call of the compiled scan."""

    arrays: PyTree  # what the source's `batch` reads
    tables: list[np.ndarray]  # for each member, its rows in those arrays, padded to one length
    rounds: np.int32


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    return np.pad(rows, [(0, length - len(rows)), (0, 0)], constant_values=PADDING)


def _prefetched(read: Callable[[Item], Read], items: Iterable[Item]) -> Iterator[Read]:
    """`map`, with the next few results read in a thread while the caller uses the last."""
    reader, pending = ThreadPoolExecutor(1), collections.deque[Future[Read]]()
    try:
        for item in items:
            pending.append(reader.submit(read, item))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


class ResidentFeed:
    """The whole data set lies on each device."""

    def __init__(self, members: Sequence[Experiment], placement: Placement) -> None:
        self.source, self.placement = members[0].source, placement
        self.table_rounds, self.host_bytes = CHUNK_ROUNDS, size_in_bytes(self.source.resident)
        self.take_up(members)

    def take_up(self, members: Sequence[Experiment]) -> None:
        self.seeds = [one.config.seed for one in members]

    @functools.cached_property
    def _arrays(self) -> PyTree:
        return self.placement.put_everywhere(self.source.resident)

    def stand_in(self, evaluated: int | None = None) -> PyTree:
        """The shapes of the arrays of a piece, or of a batch of `evaluated` examples."""
        shapes = jax.eval_shape(lambda arrays: arrays, self.source.resident)
        return self.placement.placed(shapes, self.placement.along())

    def piece(self, first: int, stop: int) -> Piece:
        """As many of the rounds [first, stop) as one call can play."""
        stop = min(first + CHUNK_ROUNDS, stop)
        tables = [_padded(self.source.rows(seed, first, stop), CHUNK_ROUNDS) for seed in self.seeds]
        return Piece(self._arrays, tables, np.int32(stop - first))

    def batches(self, table: np.ndarray) -> Iterator[tuple[PyTree, np.ndarray]]:
        """For each row of the table, arrays and the rows in them."""
        return ((self._arrays, rows) for rows in table.astype(np.int32))


class StreamedFeed:
    """A block holds some rounds of every member, as arrays [members x rounds, batch, ...].

    Blocks begin at fixed rounds, so they are read ahead however the rounds are asked for. Where a
    batch is divided among devices, each host reads only its own devices' columns.
    """

    def __init__(self, members: Sequence[Experiment], placement: Placement) -> None:
        self.source, self.placement = members[0].source, placement
        self._example = members[0].sample(1)
        round_bytes = len(members) * self.source.batch_size * size_in_bytes(self._example)
        most = min(BLOCK_BYTES // round_bytes, BLOCK_EXAMPLES // self.source.batch_size)
        self.table_rounds = int(np.clip(most, 1, CHUNK_ROUNDS))
        self.host_bytes = (AHEAD + 2) * self.table_rounds * round_bytes
        self.take_up(members)

    def take_up(self, members: Sequence[Experiment]) -> None:
        self.seeds, self._rounds = [one.config.seed for one in members], members[0].rounds
        self._ahead: Iterator[PyTree] | None = None
        self._number, self._block = -1, ((), list[np.ndarray]())

    def stand_in(self, evaluated: int | None = None) -> PyTree:
        width = evaluated or self.source.batch_size
        first = (1 if evaluated else len(self.seeds) * self.table_rounds, width)
        one = jax.tree.map(lambda leaf: leaf[0, ...], self._example)
        return self.placement.placed(one, self.placement.of_columns(width), first)

    def _read(self, table: np.ndarray) -> PyTree:
        columns = table[:, self.placement.own_columns(table.shape[1])]
        examples = self.source.on_host(columns.ravel())
        return jax.tree.map(
            lambda values: values.reshape(*columns.shape, *values.shape[1:]), examples
        )

    def _read_block(self, seeds: list[int], number: int) -> tuple[PyTree, list[np.ndarray]]:
        length = self.table_rounds
        first, stop = number * length, min((number + 1) * length, self._rounds)
        rows = {seed: self.source.rows(seed, first, stop) for seed in dict.fromkeys(seeds)}
        read = {seed: self._read(table) for seed, table in rows.items()}

        def joined(*each: np.ndarray) -> np.ndarray:
            if len(each) == 1 and len(each[0]) == length:
                return each[0]
            return np.concatenate([np.resize(part, (length, *part.shape[1:])) for part in each])

        places = np.arange(len(seeds) * length * self.source.batch_size, dtype=np.int32)
        tables = [
            np.where(rows[seed] == PADDING, PADDING, member_places[: stop - first])
            for seed, member_places in zip(
                seeds, places.reshape(len(seeds), length, -1), strict=True
            )
        ]
        return jax.tree.map(joined, *(read[seed] for seed in seeds)), tables

    def _fetch(self, number: int) -> tuple[PyTree, list[np.ndarray]]:
        if number != self._number:
            if self._ahead is None or number != self._number + 1:
                numbers = range(number, math.ceil(self._rounds / self.table_rounds))
                self._ahead = _prefetched(functools.partial(self._read_block, self.seeds), numbers)
            arrays, tables = next(self._ahead)
            self._block = self.placement.put_columns(arrays, self.source.batch_size), tables
            self._number = number
        return self._block

    def piece(self, first: int, stop: int) -> Piece:
        length = self.table_rounds
        number, into = divmod(first, length)
        (arrays, tables), count = self._fetch(number), min(length - into, stop - first)
        tables = [_padded(table[into : into + count], length) for table in tables]
        return Piece(arrays, tables, np.int32(count))

    def batches(self, table: np.ndarray) -> Iterator[tuple[PyTree, np.ndarray]]:
        rows = np.arange(table.shape[1], dtype=np.int32)
        for arrays in _prefetched(self._read, table[:, None]):
            yield self.placement.put_columns(arrays, len(rows)), rows


def feed_for(members: Sequence[Experiment], placement: Placement) -> ResidentFeed | StreamedFeed:
    is_streamed = members[0].source.resident is None
    return (StreamedFeed if is_streamed else ResidentFeed)(members, placement)
