"""A data set as the lab holds it, in memory or as a stream, and splitting one."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.meaning import Known, Label, Meaning
from deepgames.units.memory import size_in_bytes
from deepgames.units.trees import Batch, Inputs

SPLITS = ("train", "validation", "test")
Split = np.ndarray | range  # the numbers of its examples
Read = Callable[[np.ndarray], Batch]  # the examples with these numbers, as one batch
MOST_EVALUATED = 10_000
EVALUATED_BYTES = 200_000_000  # a certificate holds the sample in memory
_PASSES = 6


class Job:
    """One loading of data. Readers fill in the defaults of its `config`, and what is `known`.

    Columns, classes and characters are numbered and scaled as `inherited` says, where they can be.
    """

    def __init__(
        self, config: DataConfig, inherited: Meaning | None = None, for_model: bool = False
    ) -> None:
        self.config, self.inherited, self.for_model = config, inherited or Meaning(), for_model
        self.path = Path(config.path or "")
        self.notes: list[str] = []  # on what was decided
        self.reading: dict[str, Any] = {}  # how to read more rows
        self.known: Known = {"notes": self.notes, "reading": self.reading}
        self.known |= dict.fromkeys(["columns", "shape", "classes", "target", "outputs"])

    def note(self, text: str) -> None:
        self.notes.append(text)

    def default(self, **values: object) -> None:
        self.config = self.config.with_defaults(**values)

    def default_shares(self, given: Collection[str], **shares: float) -> None:
        """Each split but those that the data have `given` takes a share of the rest."""
        for split, share in ({"validation": 0.1, "test": 0.2} | shares).items():
            if split not in given:
                self.default(**{split: share})
            elif getattr(self.config, split) is not None:
                raise BadInput(
                    f"data.{split}: these data have a {split} set of their own, so remove the key. "
                    f"A run that was made with the key mixed that set in, and cannot go on."
                )

    def keep_inputs(self, x: Inputs) -> None:
        """Note that inputs like the batch `x` are used as they are."""
        self.known["shape"] = x.shape[1:] if isinstance(x, np.ndarray) else None
        self.known["inputs"] = jax.tree.map(
            lambda leaf: {"shape": leaf.shape[1:], "dtype": leaf.dtype.name}, x
        )


def hash_of(shape: tuple[int, ...], values: Sequence[np.ndarray], *indices: np.ndarray) -> str:
    digest = hashlib.sha256(repr(shape).encode())
    for array in (*values, *(numbers.astype("<i8") for numbers in indices)):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class Dataset:
    """All examples in one pair of arrays, and the rows of each split."""

    x: np.ndarray
    y: np.ndarray
    classes: list[Label] | None
    rows: dict[str, np.ndarray]  # "train", "validation" and "test"
    preprocessing: Known

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs if any example, or any split, does."""
        return hash_of(self.x.shape, [self.x, self.y], *self.rows.values())


@dataclasses.dataclass(frozen=True)
class Stream:
    """Examples that are read as they are needed."""

    read: Read
    rows: Mapping[str, Split]
    fingerprint: str
    preprocessing: Known


def stream_of(read: Read, rows: Mapping[str, Split], fingerprint: str, job: Job) -> Stream:
    """With a default for `data.evaluated`, which is lower for large examples."""
    fitting = max(EVALUATED_BYTES // size_in_bytes(read(np.arange(1))) // 100, 1) * 100
    job.default(evaluated=min(fitting, MOST_EVALUATED))
    return Stream(read, rows, fingerprint, job.known)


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


def split_sizes(count: int, config: DataConfig, least: int = 1) -> dict[str, int]:
    """`test` is a share of all, and `validation` of the rest. Each takes none, or `least`."""
    tested = max(round(config.test * count), least) if config.test else 0
    validated = max(round(config.validation * (count - tested)), least) if config.validation else 0
    return {"train": count - tested - validated, "validation": validated, "test": tested}


def numbered(sizes: Mapping[str, int]) -> dict[str, range]:
    """Splits of these sizes, one after another."""
    if sizes["train"] < 1:
        raise BadInput("data.validation and data.test leave no example for training. Lower them.")
    ends = np.cumsum(list(sizes.values())).tolist()
    return {name: range(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}


def split_rows(sets: np.ndarray, labels: np.ndarray | None, job: Job) -> dict[str, np.ndarray]:
    """`sets` has each row's split, as the data give it. One that they lack comes from "train".

    It takes evenly spaced rows of a shuffle that is sorted by `labels`, so that classes keep their
    shares. Data that are played in order give their last rows.
    """
    rows = {split: np.flatnonzero(sets == split) for split in SPLITS}
    job.default_shares([split for split in SPLITS if len(rows[split])])
    drawn = numbered(split_sizes(len(rows["train"]), job.config))
    rng = np.random.RandomState(job.config.split_seed)  # unlike Generator, its stream never changes
    for split in [split for split in ("test", "validation") if not len(rows[split])]:
        left, taken = rows["train"], np.array(drawn[split], int)
        if not job.config.in_order:
            left = rng.permutation(left)
            left = left if labels is None else left[np.argsort(labels[left], kind="stable")]
            taken = ((np.arange(len(taken)) + 0.5) * len(left) / max(len(taken), 1)).astype(int)
        rows["train"], rows[split] = np.sort(np.delete(left, taken)), np.sort(left[taken])
    return rows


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


def split_parts(parts: Mapping[str, Part], digest: "hashlib._Hash", job: Job) -> Stream:
    """A split that `parts` lacks is drawn at random from "train", or in order is its end.

    `digest` has been given the examples.
    """
    job.default_shares(parts)
    train, seed = parts["train"], job.config.split_seed
    drawn = numbered(split_sizes(train.size, job.config))
    is_shuffled = seed is not None and len(drawn["train"]) < train.size
    if is_shuffled:
        held = " and ".join(split for split in SPLITS[1:] if drawn[split])
        job.note(f"Drew the {held} examples at random, by data.split_seed.")

    def drawn_part(span: range) -> Part:
        def read(places: np.ndarray) -> Batch:
            at = span.start + places
            return train.read(shuffled(at, train.size, [seed or 0]) if is_shuffled else at)

        return Part(len(span), read)

    splits = {split: drawn_part(span) for split, span in drawn.items()}
    splits |= {split: part for split, part in parts.items() if split != "train"}
    rows = numbered({split: part.size for split, part in splits.items()})
    digest.update(f"{rows} {seed}".encode())
    return stream_of(joined(list(splits.values())).read, rows, digest.hexdigest(), job)
