"""A user's own source: anything with a length that gives an example (x, y) by its number."""

import contextlib
import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import ALL_ROUNDS, Catalogue
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.dataset import Part, Stream, described, evaluable, split_parts
from deepgames.lab.data.files import SPLITS
from deepgames.lab.data.tasks import LABELS, are_tokens, find_task, is_integers
from deepgames.units.checks import unknown
from deepgames.units.trees import Batch, Targets

PROBED = 64  # examples of each set that are checked, and hashed, before training
_OURS = {"name", "validation", "test", "split_seed", "task", "evaluated"}


def _as_arrays(node: PyTree) -> PyTree[np.ndarray]:
    """Dicts and tuples of arrays. A list of numbers is an array."""
    if isinstance(node, Mapping):
        return {str(key): _as_arrays(own) for key, own in node.items()}
    has_arrays = type(node) is list and any(getattr(own, "ndim", 0) for own in node)
    if type(node) is tuple or has_arrays:
        return tuple(map(_as_arrays, node))
    array = np.asarray(None if isinstance(node, tuple) else node)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"it holds a {type(node).__name__}. Give numbers or arrays, alone or in dicts and "
            f"plain tuples."
        )
    return array


def _in_words(example: Batch) -> str:
    return str(jax.tree.map(lambda own: f"{own.dtype}{list(own.shape)}", example)).replace("'", "")


def _place(examples: Any) -> str:
    """The file and line of the method that gives an example, if it is written in Python."""
    with contextlib.suppress(OSError, TypeError):
        method = type(examples).__getitem__
        return f"{inspect.getfile(method)}, line {inspect.getsourcelines(method)[1]}: "
    return ""


class OwnExamples:
    """Each example must have the form of `like`, which by default is the first."""

    def __init__(self, examples: Any, name: str, where: str, like: Batch | None = None) -> None:
        self._examples, self._name, self._where = examples, name, where
        with blame("data", Exception):
            self.size = len(examples)
        if not self.size and like is None:
            raise BadInput(f"data: {where}the source has no training examples.")
        self.like = self._example(0) if like is None else like

    def refusal(self, index: int, fault: str) -> BadInput:
        place = _place(self._examples) or self._where
        return BadInput(f"data: {place}example {index:,} of {self._name} {fault}")

    def _example(self, index: int) -> Batch:
        with blame(f"data: example {index:,} of {self._name}", Exception):
            example = self._examples[index]
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise self.refusal(index, f"is a {type(example).__name__}, but must be a pair (x, y).")
        try:
            return _as_arrays(example[0]), _as_arrays(example[1])
        except (ValueError, TypeError) as error:
            raise self.refusal(index, f"cannot be used: {error}") from error

    def read(self, rows: np.ndarray) -> Batch:
        structure: Any
        likes, structure = jax.tree.flatten(self.like)
        batch = [
            np.empty((len(rows), *own.shape), jax.dtypes.canonicalize_dtype(own.dtype))
            for own in likes
        ]
        for place, index in enumerate(rows.tolist()):
            leaves, own = jax.tree.flatten(example := self._example(index))
            if len({structure, own}) > 1 or not all(map(_fits, leaves, likes)):
                raise self.refusal(
                    index,
                    f"is {_in_words(example)}, but the first was {_in_words(self.like)}. Pad or "
                    f"crop the examples to one shape, and give them one type.",
                )
            for values, leaf in zip(batch, leaves, strict=True):
                values[place] = leaf
                if values.dtype.kind != "f" and not np.array_equal(values[place], leaf):
                    raise self.refusal(index, f"has an integer that {values.dtype} cannot hold.")
        return jax.tree.unflatten(structure, batch)


def _fits(leaf: np.ndarray, like: np.ndarray) -> bool:
    return leaf.shape == like.shape and (like.dtype.kind == "f" or leaf.dtype.kind != "f")


def _made(config: DataConfig, catalogue: Catalogue) -> object:
    """The function gets every key but ours, and those of ours that it names."""
    takes = catalogue.parameters("source", str(config.name), "data")
    given = {key: own for key, own in config if own is not None} | (config.model_extra or {})
    if shared := sorted(_OURS & takes.keys()):
        raise BadInput(
            f"data.{shared[0]} is a key of every data section, so {config.name} cannot have an "
            f"argument of that name. Rename the argument."
        )
    arguments = {key: own for key, own in given.items() if key not in _OURS}
    return catalogue.call("source", config.name, arguments, "data", rounds=ALL_ROUNDS)


def _sets(made: object, where: str) -> tuple[dict[str, OwnExamples], object]:
    """The examples of each split that the source has, and its `classes`, if it has any."""
    given: dict[str, Any] = dict(made) if isinstance(made, Mapping) else {"train": made}
    with blame("data", Exception):
        classes = given.pop("classes", getattr(given.get("train"), "classes", None))
    if unfit := [name for name in given if name not in SPLITS]:
        raise BadInput(f"data: {where}{unknown('split', str(unfit[0]), SPLITS)}")
    for examples in [given.get("train"), *given.values()]:
        if not (hasattr(examples, "__len__") and hasattr(examples, "__getitem__")):
            raise BadInput(
                f"data: {where}a source needs __len__ and __getitem__, or is a mapping of train, "
                f"validation and test to such objects. Got a {type(examples).__name__}. An "
                f"iterator cannot be resumed exactly, so give examples by number."
            )
    name = "the {} set" if isinstance(made, Mapping) else "the source"
    train = OwnExamples(given["train"], name.format("train"), where)
    others = [split for split in SPLITS[1:] if split in given]
    found = {s: OwnExamples(given[s], name.format(s), where, train.like) for s in others}
    return {"train": train, **found}, classes


def _class_facts(classes: object, where: str) -> dict[str, Any]:
    if classes is None:
        return {}
    found = np.asarray(classes)
    if found.ndim == 0 and found.dtype.kind in "iu" and found >= 2:
        return {"outputs": int(found)}
    if found.ndim == 1 and found.dtype.kind in "biufU" and len(set(found)) == len(found) >= 2:
        return {"outputs": len(found), "classes": found.tolist()}
    raise BadInput(f"data: {where}`classes` must be a number, or a list of two or more names.")


def _label_ids(y: Targets) -> Targets:
    """The labels, with 0 wherever their mask, if they come with one, is off."""
    is_masked = isinstance(y, tuple) and len(y) == 2 and is_integers(y[0], 2)
    if is_masked and getattr(y[1], "shape", None) == y[0].shape and y[1].dtype == bool:
        return np.where(y[1], y[0], 0)
    return y


def _labels(batch: Batch, task: str | None, has_own_error: bool, notes: list[str]) -> str:
    x, y = batch[0], _label_ids(batch[1])
    is_usual = is_integers(y, 1) or are_tokens(x, y)
    if task is None and not is_usual and (has_own_error or not isinstance(y, np.ndarray)):
        return "other"
    task = find_task(x, y, task, notes, is_streamed=True)
    return LABELS[task] if task == "sequence" or isinstance(batch[1], np.ndarray) else "other"


def _checked(examples: OwnExamples, classes: int | None, has_tokens: bool) -> Part:
    """Its labels must be among the classes, and so must inputs that are tokens."""

    def read(rows: np.ndarray) -> Batch:
        x, y = examples.read(rows)
        for ids in [_label_ids(y), x] if has_tokens else [_label_ids(y)]:
            is_outside = (ids < 0) | (ids >= (classes or np.inf))
            if is_outside.any():
                at = tuple(np.argwhere(is_outside)[0])
                to = f" to {classes - 1:,}" if classes else ""
                raise examples.refusal(rows[at[0]], f"holds {ids[at]}, but labels run from 0{to}.")
        return x, y

    return Part(examples.size, read)


def _probe(parts: Mapping[str, Part], notes: list[str]) -> str:
    """Read examples from end to end of each set, which checks them. Returns their hash."""
    hashes = [hashlib.sha256(), hashlib.sha256()]
    for digest in hashes:
        for part in parts.values():
            for row in np.linspace(0, part.size - 1, min(PROBED, part.size)).astype(int):
                for values in jax.tree.leaves(part.read(row[None])):
                    digest.update(values.tobytes())
    if hashes[0].digest() != hashes[1].digest():
        notes.append(
            "The source gives other values when an example is read again, so a resumed or "
            "replayed run will differ, and a change to the data cannot be noticed."
        )
        return "random"
    notes.append(f"A change to the source is noticed only in its length, or in {PROBED} examples.")
    return hashes[0].hexdigest()


def own_stream(
    config: DataConfig, catalogue: Catalogue, has_own_error: bool
) -> tuple[Stream, DataConfig]:
    """The data, and the section with its defaults filled in."""
    where, notes = catalogue.place_of(str(config.name)), list[str]()
    sets, classes = _sets(_made(config, catalogue), where)
    first = sets["train"].read(np.arange(1))
    labels = _labels(first, config.task, has_own_error, notes)
    facts = _class_facts(classes, where)
    parts = {name: Part(own.size, own.read) for name, own in sets.items()}
    if labels == "numbers":
        facts = {"outputs": first[1].size}
    elif labels != "other":
        has_tokens = labels == "tokens" and config.task is None
        parts = {n: _checked(own, facts.get("outputs"), has_tokens) for n, own in sets.items()}
        facts |= {"vocabulary": facts.get("outputs")} if has_tokens else {}
    sampled = _probe(parts, notes)
    read, rows, config = split_parts(parts, config, notes)
    fingerprint = hashlib.sha256(f"{sampled} {rows} {config.split_seed}".encode()).hexdigest()
    known = described(first[0], notes, labels=labels, **facts)
    return Stream(read, rows, fingerprint, known), evaluable(config, first)
