"""A user's own source: anything with a length that gives an example (x, y) by its number."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from deepgames.lab.config.bad_input import BadInput, blame, place_of
from deepgames.lab.config.catalogue import ALL_ROUNDS, Catalogue
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.dataset import SPLITS, Job, Part, Stream, split_parts
from deepgames.lab.data.tasks import are_tokens, is_integers, streamed_labels
from deepgames.units.checks import unknown
from deepgames.units.trees import Batch, Targets

PROBED = 64  # examples of each set that are checked, and hashed, before training
_OURS = {"name", "validation", "test", "split_seed", "task", "evaluated"}


def _as_arrays(node: PyTree) -> PyTree[np.ndarray]:
    """Dicts and tuples of arrays. A list of numbers is an array."""
    if isinstance(node, Mapping):
        return {str(key): _as_arrays(child) for key, child in node.items()}
    has_arrays = type(node) is list and any(getattr(child, "ndim", 0) for child in node)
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
    return str(jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", example)).replace("'", "")


def _label_ids(y: Targets) -> Targets:
    """The labels, with 0 wherever their mask, if they come with one, is off."""
    is_masked = isinstance(y, tuple) and len(y) == 2 and is_integers(y[0], 2)
    if is_masked and getattr(y[1], "shape", None) == y[0].shape and y[1].dtype == bool:
        return np.where(y[1], y[0], 0)
    return y


def _fits(leaf: np.ndarray, like: np.ndarray) -> bool:
    return leaf.shape == like.shape and (like.dtype.kind == "f" or leaf.dtype.kind != "f")


class OwnExamples:
    """One set of the user's. `where` stands before a message if its code has no place."""

    def __init__(self, examples: Any, name: str, where: str) -> None:
        if not (hasattr(examples, "__len__") and hasattr(examples, "__getitem__")):
            raise BadInput(
                f"data: {where}a source needs __len__ and __getitem__, or is a mapping of train, "
                f"validation and test to such objects. Got a {type(examples).__name__}. An "
                f"iterator cannot be resumed exactly, so give examples by number."
            )
        self._examples, self._name, self._where = examples, name, where
        with blame("data", Exception):
            self.size = len(examples)

    def _refusal(self, index: int, fault: str) -> BadInput:
        place = place_of(self._examples.__getitem__) or self._where
        return BadInput(f"data: {place}example {index:,} of {self._name} {fault}")

    def example(self, index: int) -> Batch:
        with blame(f"data: example {index:,} of {self._name}", Exception):
            example = self._examples[index]
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise self._refusal(index, f"is a {type(example).__name__}, but must be a pair (x, y).")
        try:
            return _as_arrays(example[0]), _as_arrays(example[1])
        except (ValueError, TypeError) as error:
            raise self._refusal(index, f"cannot be used: {error}") from error

    def read(self, rows: np.ndarray, like: Batch) -> Batch:
        """Each example must have the form of `like`."""
        structure: Any
        likes, structure = jax.tree.flatten(like)
        narrowed = jax.dtypes.canonicalize_dtype
        batch = [np.empty((len(rows), *leaf.shape), narrowed(leaf.dtype)) for leaf in likes]
        for place, index in enumerate(rows.tolist()):
            leaves, its_structure = jax.tree.flatten(example := self.example(index))
            if structure != its_structure or not all(map(_fits, leaves, likes)):
                raise self._refusal(
                    index,
                    f"is {_in_words(example)}, but the first was {_in_words(like)}. Pad or crop "
                    f"the examples to one shape, and give them one type.",
                )
            for values, leaf in zip(batch, leaves, strict=True):
                values[place] = leaf
                if values.dtype.kind != "f" and not np.array_equal(values[place], leaf):
                    raise self._refusal(index, f"has an integer that {values.dtype} cannot hold.")
        return jax.tree.unflatten(structure, batch)

    def checked(self, like: Batch, job: Job) -> Part:
        """Its labels must be among the classes, and so must inputs that are tokens."""
        classes, has_labels = job.known["outputs"], job.known["labels"] in ("class", "tokens")

        def read(rows: np.ndarray) -> Batch:
            x, y = self.read(rows, like)
            labels = [_label_ids(y)] if has_labels else []
            for ids in [*labels, x] if "vocabulary" in job.known else labels:
                if (is_outside := (ids < 0) | (ids >= (classes or np.inf))).any():
                    at = tuple(np.argwhere(is_outside)[0])
                    to = f" to {classes - 1:,}" if classes else ""
                    raise self._refusal(rows[at[0]], f"holds {ids[at]}, but labels run from 0{to}.")
            return x, y

        return Part(self.size, read)


def _made(config: DataConfig, catalogue: Catalogue) -> object:
    """The function gets every key but ours."""
    if shared := sorted(_OURS & catalogue.parameters("source", str(config.name), "data").keys()):
        raise BadInput(
            f"data.{shared[0]} is a key of every data section, so {config.name} cannot have an "
            f"argument of that name. Rename the argument."
        )
    given = {key: value for key, value in config if value is not None} | (config.model_extra or {})
    arguments = {key: value for key, value in given.items() if key not in _OURS}
    return catalogue.call("source", config.name, arguments, "data", rounds=ALL_ROUNDS)


def _describe_targets(first: Batch, classes: object, has_own_error: bool, job: Job) -> None:
    x, y, task = first[0], _label_ids(first[1]), job.config.task
    is_usual = is_integers(y, 1) or are_tokens(x, y)
    is_numbers = isinstance(y, np.ndarray) and not has_own_error
    labels = streamed_labels(x, y, job) if task or is_usual or is_numbers else "other"
    labels = labels if labels == "tokens" or isinstance(first[1], np.ndarray) else "other"
    job.known["labels"], found = labels, np.asarray(classes)
    if labels == "numbers":
        job.known["outputs"] = first[1].size
    elif found.ndim == 0 and found.dtype.kind in "iu" and found >= 2:
        job.known["outputs"] = int(found)
    elif found.ndim == 1 and found.dtype.kind in "biufU" and len(set(found)) == len(found) >= 2:
        job.known.update(outputs=len(found), classes=found.tolist())
    elif classes is not None:
        raise BadInput("data: a source's `classes` must be a number, or two or more names.")
    if labels == "tokens" and task is None:
        job.known["vocabulary"] = job.known["outputs"]


def _sample_hash(parts: Mapping[str, Part]) -> str:
    """Of examples from end to end of each set. Reading them checks them."""
    digest = hashlib.sha256()
    for part in parts.values():
        for row in np.linspace(0, part.size - 1, min(PROBED, part.size)).astype(int):
            for values in jax.tree.leaves(part.read(row[None])):
                digest.update(values.tobytes())
    return digest.hexdigest()


def own_stream(job: Job, catalogue: Catalogue, has_own_error: bool) -> Stream:
    where, made = catalogue.place_of(str(job.config.name)), _made(job.config, catalogue)
    given = {"train": None, **made} if isinstance(made, Mapping) else {"train": made}
    with blame("data", Exception):
        classes = given.pop("classes", getattr(given["train"], "classes", None))
    if unfit := [split for split in given if split not in SPLITS]:
        raise BadInput(f"data: {where}{unknown('split', str(unfit[0]), SPLITS)}")
    name = "the {} set" if isinstance(made, Mapping) else "the source"
    sets = {s: OwnExamples(given[s], name.format(s), where) for s in SPLITS if s in given}
    if not sets["train"].size:
        raise BadInput(f"data: {where}the source has no training examples.")
    first = sets["train"].read(np.arange(1), like := sets["train"].example(0))
    job.keep_inputs(first[0])
    _describe_targets(first, classes, has_own_error, job)
    parts = {split: examples.checked(like, job) for split, examples in sets.items()}
    if (sampled := _sample_hash(parts)) == _sample_hash(parts):
        job.note(f"A change to the source is noticed only in its length, or in {PROBED} examples.")
    else:
        sampled = "random"
        job.note(
            "The source gives other values when an example is read again, so a resumed or "
            "replayed run will differ, and a change to the data cannot be noticed."
        )
    return split_parts(parts, hashlib.sha256(f"{sampled} ".encode()), job)
