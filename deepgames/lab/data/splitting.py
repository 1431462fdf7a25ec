"""Splitting examples that are read by number, with no list of their numbers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data.shuffling import shuffled
from deepgames.lab.data.stream import Read, numbered, split_sizes
from deepgames.units.trees import Batch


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
    """A split that `parts` lacks is drawn at random from "train".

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
    if held := [name for name in ("validation", "test") if sizes[name]]:
        notes.append(f"Drew the {' and '.join(held)} examples at random, by data.split_seed.")

    def reader(name: str) -> Read:
        if name in parts and (name != "train" or not held):
            return parts[name].read
        start, seeds = drawn[name].start, [config.split_seed]
        return lambda places: train.read(shuffled(start + places, train.size, seeds))

    rows = numbered(sizes | {name: own.size for name, own in parts.items() if name != "train"})
    return joined([Part(len(rows[name]), reader(name)) for name in rows]).read, rows, config
