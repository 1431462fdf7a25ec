"""A data set as the lab holds it, in memory or as a stream, and splitting one."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import DataConfig
from deepgames.units.memory import size_in_bytes
from deepgames.units.trees import Batch, Inputs

Split = np.ndarray | range  # the numbers of its examples
_PASSES = 6


def _mixed(values: np.ndarray) -> np.ndarray:
    """The last step of SplitMix64, after which each bit depends on every bit of the input."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def shuffled(places: np.ndarray, count: int, seeds: Sequence[int]) -> np.ndarray:
    """What stands at `places` in a shuffle of range(count), without making the shuffle.

    A Feistel network permutes numbers of an even number of bits, and is applied again to those
    that land outside the range (Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002).
    Grain's `index_shuffle` is not used, since it repeats an index when `count` is 65,537.
    """
    half = max(((count - 1).bit_length() + 1) // 2, 2)
    keys = np.random.RandomState(seeds).randint(2**63, size=_PASSES, dtype=np.uint64)
    found, low = np.array(places, np.uint64), 2**half - 1
    outside = np.ones(found.shape, bool)
    while outside.any():
        left, right = found[outside] >> half, found[outside] & low
        for key in keys:
            left, right = right, left ^ (_mixed(right + key) & low)
        found[outside] = left << half | right
        outside = found >= count
    return found.astype(np.int64)


def rows_at(split: Split, places: np.ndarray) -> np.ndarray:
    return split.start + places if isinstance(split, range) else split[places]


def fixed_sample(split: Split, most: int | None) -> np.ndarray:
    """All its rows, or else one at random from each of `most` equal stretches, the same always."""
    if most is None or len(split) <= most:
        return np.asarray(split, np.int64)
    edges = np.arange(most + 1) * len(split) // most
    return rows_at(split, np.random.RandomState(0).randint(edges[:-1], edges[1:], dtype=np.int64))


Known = dict[str, Any]  # how the data were prepared: the run folder's preprocessing.json
Read = Callable[[np.ndarray], Batch]  # the examples with these numbers, as one batch
MOST_EVALUATED = 10_000
EVALUATED_BYTES = 200_000_000  # a certificate holds the sample in memory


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
    preprocessing: Known = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs if any example, or any split, does."""
        digest = hashlib.sha256(repr(self.x.shape).encode())
        for values in (self.x, self.y, *(rows.astype("<i8") for rows in self.rows.values())):
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()


def _hold_out(
    rows: np.ndarray, labels: np.ndarray | None, share: float, rng: np.random.RandomState | None
) -> tuple[np.ndarray, np.ndarray]:
    """Take evenly spaced rows from a shuffle sorted by class, so that classes keep their shares.

    With no `rng`, take the last rows.
    """
    count = max(round(share * len(rows)), 1) if share and len(rows) else 0
    if rng is None:
        return rows[: len(rows) - count], rows[len(rows) - count :]
    rows = rng.permutation(rows)
    rows = rows if labels is None else rows[np.argsort(labels[rows], kind="stable")]
    taken = ((np.arange(count) + 0.5) * len(rows) / max(count, 1)).astype(int)
    return np.sort(np.delete(rows, taken)), np.sort(rows[taken])


def split_rows(
    examples: Examples, validation: float | None, test: float | None, seed: int | None
) -> dict[str, np.ndarray]:
    """`test` is a share of all rows, and `validation` a share of those that are left."""
    # Unlike Generator's, the stream of RandomState never changes.
    rng = None if seed is None else np.random.RandomState(seed)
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


@dataclasses.dataclass(frozen=True)
class Stream:
    read: Read
    rows: Mapping[str, Split]  # "train", "validation" and "test"
    fingerprint: str
    preprocessing: Known


def described(x: Inputs, notes: list[str], **facts: object) -> Known:
    """The preprocessing.json of data that are used as they are. `x` is a batch of inputs."""
    unknown = dict.fromkeys(["columns", "classes", "target", "outputs"])
    return {
        "notes": notes,
        "reading": {},
        **unknown,
        "shape": x.shape[1:] if isinstance(x, np.ndarray) else None,
        "inputs": jax.tree.map(lambda own: {"shape": own.shape[1:], "dtype": own.dtype.name}, x),
        **facts,
    }


def evaluable(config: DataConfig, example: Batch) -> DataConfig:
    """The section with a default for `evaluated`, which is lower for large examples."""
    fitting = max(EVALUATED_BYTES // size_in_bytes(example) // 100, 1) * 100
    return config.with_defaults(evaluated=min(fitting, MOST_EVALUATED))


def split_sizes(count: int, validation: float, test: float, least: int = 1) -> dict[str, int]:
    """`test` is a share of all, and `validation` of the rest. Each takes none, or `least`."""
    tested = max(round(test * count), least) if test else 0
    validated = max(round(validation * (count - tested)), least) if validation else 0
    return {"train": count - tested - validated, "validation": validated, "test": tested}


def numbered(sizes: Mapping[str, int]) -> dict[str, range]:
    """Splits of these sizes, one after another."""
    if sizes["train"] < 1:
        raise BadInput("data.validation and data.test leave no example for training. Lower them.")
    ends = np.cumsum(list(sizes.values())).tolist()
    return {name: range(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}


class Part(NamedTuple):
    """The examples that came as one set."""

    size: int
    read: Read


def joined(parts: Sequence[Part]) -> Part:
    """Their examples end to end."""
    *firsts, size = np.cumsum([0, *(part.size for part in parts)]).tolist()

    def read(numbers: np.ndarray) -> Batch:
        owners = np.searchsorted(firsts, numbers, side="right") - 1
        found = [parts[i].read(numbers[owners == i] - firsts[i]) for i in np.unique(owners)]
        if len(found) == 1:
            return found[0]
        back = np.argsort(np.argsort(owners, kind="stable"))
        return jax.tree.map(lambda *each: np.concatenate(each)[back], *found)

    return Part(size, read)


def split_parts(
    parts: Mapping[str, Part], config: DataConfig, notes: list[str]
) -> tuple[Read, dict[str, range], DataConfig]:
    """A split that `parts` lacks is drawn at random from "train", or in order is its end.

    Returns a reader of all examples, each split's numbers, and the section with its shares.
    """
    for name, share in {"validation": 0.1, "test": 0.2}.items():
        if name not in parts:
            config = config.with_defaults(**{name: share})
        elif getattr(config, name) is not None:
            raise BadInput(
                f"data.{name}: these data have a {name} set of their own. Remove the key."
            )
    train = parts["train"]
    sizes = split_sizes(train.size, config.validation or 0, config.test or 0)
    drawn = numbered(sizes)
    if (held := [name for name in ("validation", "test") if sizes[name]]) and not config.in_order:
        notes.append(f"Drew the {' and '.join(held)} examples at random, by data.split_seed.")

    def reader(name: str) -> Read:
        if name in parts and (name != "train" or not held):
            return parts[name].read
        start, seed = drawn[name].start, config.split_seed
        if seed is None:
            return lambda places: train.read(start + places)
        return lambda places: train.read(shuffled(start + places, train.size, [seed]))

    rows = numbered(sizes | {name: own.size for name, own in parts.items() if name != "train"})
    return joined([Part(len(rows[name]), reader(name)) for name in rows]).read, rows, config
