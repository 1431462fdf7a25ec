"""The weights that a run starts from: reading them, and matching them to a model's by name."""

import contextlib
import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax import Array

from deepgames.game.batches import carried_collections
from deepgames.game.game import Game
from deepgames.game.state import GameState
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.data.meaning import Meaning, meaning_of
from deepgames.network.models import Model
from deepgames.units.checks import unknown
from deepgames.units.layout import path_names
from deepgames.units.trees import Inputs, Params, Variables, is_key

KEPT_ORIGIN = re.compile(r"start-[0-9a-f]{32}\.safetensors")


class Origin(NamedTuple):
    """The arrays that a run starts from, by name, and where they first came from."""

    arrays: dict[str, np.ndarray]
    place: str
    meaning: Meaning | None = None  # of its inputs and outputs; another program's file has none

    def kept_name(self) -> str:
        """A copy is named by the hash of its arrays, which is how a change to it is noticed."""
        digest = hashlib.sha256()
        for name, values in sorted(self.arrays.items()):
            digest.update(repr((name, values.dtype.name, values.shape)).encode())
            digest.update(values.tobytes())
        if self.meaning is not None:
            digest.update(json.dumps(self.meaning).encode())
        return f"start-{digest.hexdigest()[:32]}.safetensors"


def origin_path(text: str) -> Path:
    with blame("train.start_from", RuntimeError):  # such as ~ before an unknown user
        return Path(text).expanduser().absolute()


def read_meaning(text: str) -> Meaning | None:
    """Of a run folder or a safetensors file, without reading its weights."""
    if (facts := (path := origin_path(text)) / "preprocessing.json").is_file():
        with blame(f"train.start_from: {facts}", Exception):
            return meaning_of(json.loads(facts.read_bytes()))
    if not path.is_file():
        return None
    with _opened(path) as file:
        return json.loads((file.metadata() or {}).get("meaning", "null"))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safetensors.safe_open]:
    with (
        blame(f"train.start_from: {path} cannot be read as safetensors", Exception),
        safetensors.safe_open(path, "numpy") as file,
    ):
        yield file


def read_origin(text: str) -> Origin:
    """Of a user's file, or of the copy that a run folder keeps."""
    is_kept = KEPT_ORIGIN.fullmatch((path := origin_path(text)).name)
    if not path.is_file():
        fix = "Restore it." if is_kept else "Give a run folder or a safetensors file."
        raise BadInput(f"train.start_from: there is no file {path}. {fix}")
    with _opened(path) as file:
        for name in file.keys():
            # Such weights mean nothing without scales, which each program keeps in its own way.
            if (dtype := file.get_slice(name).get_dtype()).startswith(("F8", "F6", "F4")):
                raise BadInput(
                    f"train.start_from: {path} holds {name} as float{dtype[1]} ({dtype}), which "
                    f"is not read. Save the weights as bfloat16, float16 or float32."
                )
        arrays, metadata = {n: file.get_tensor(n) for n in file.keys()}, file.metadata() or {}
    place = metadata.get("origin", str(path)) if is_kept else str(path)
    origin = Origin(arrays, place, read_meaning(text))
    if is_kept and origin.kept_name() != path.name:
        raise BadInput(f"train.start_from: {path} has been changed. Restore it.")
    return origin


MOST_NAMED = 5  # of the arrays that do not fit


def weight_names(params: Params, collections: Variables) -> list[str | None]:
    """A name for each leaf of (params, collections); or None if it is empty, or is for drawing.

    Linen's names begin with the collection, as its `variables` do. NNX's are paths in the module.
    """
    nnx = sys.modules.get("flax.nnx")
    is_nnx = isinstance(params, getattr(nnx, "State", ()))
    above = ("params",) if isinstance(params, Mapping) and not is_nnx else ()

    def is_random(node: Any) -> bool:
        return isinstance(node, getattr(nnx, "RngState", ()))

    names: list[str | None] = []
    for path, node in jax.tree.leaves_with_path((params, collections), is_leaf=is_random):
        if is_random(node) or is_key(node) or not node.size:
            names += [None] * len(jax.tree.leaves(node))
            continue
        place, *parts = path_names(path)
        names.append("/".join([*above, *parts] if place == "0" else parts[is_nnx:]))
    return names


def is_under(name: str, part: str) -> bool:
    """`Dense_0` covers `params/Dense_0/kernel`, and so do `params` and the pattern `Dense_*`."""
    paths = f"{name}/", f"{name.partition('/')[2]}/"
    return any(path.startswith(f"{part}/") or fnmatchcase(path, f"{part}/*") for path in paths)


def _as_the_model_names_them(
    arrays: Mapping[str, np.ndarray], wanted: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Other programs join names with dots, and may save Linen's `params` alone."""

    def known_as(name: str) -> str:
        slashed = name.replace(".", "/")
        return next((n for n in (name, slashed, f"params/{slashed}") if n in wanted), slashed)

    renamed = {known_as(name): value for name, value in arrays.items()}
    return renamed if len(renamed) == len(arrays) else dict(arrays)


def _misfit(name: str, given: np.ndarray | None, wanted: Any) -> str | None:
    if given is None or wanted is None:
        return f"{name} is {'not there' if given is None else 'there, but not in the model'}"
    if given.shape != wanted.shape:
        return f"{name} has shape {given.shape} there, and {wanted.shape} in the model"
    if len({jnp.issubdtype(array.dtype, jnp.floating) for array in (given, wanted)}) > 1:
        return f"{name} is {given.dtype} there, and {wanted.dtype} in the model"
    is_weight = not name.startswith("monitors/")  # which may hold an infinite bound
    return f"{name} is not finite" if is_weight and not np.isfinite(given).all() else None


def matched(
    origin: Origin, params: Params, collections: Variables, afresh: Sequence[str]
) -> list[np.ndarray | None]:
    """The origin's array for each leaf of (params, collections), or None where it starts afresh."""
    names = weight_names(params, collections)
    leaves = zip(names, jax.tree.leaves((params, collections)), strict=True)
    wanted = {name: leaf for name, leaf in leaves if name is not None}
    given = _as_the_model_names_them(origin.arrays, wanted)
    every = list(wanted | given)
    for part in afresh:
        if not any(is_under(name, part) for name in every):
            layers = dict.fromkeys(n.removeprefix("params/").rpartition("/")[0] or n for n in every)
            raise BadInput(f"train.start_afresh: {unknown('name', part, layers)}")
    taken = [name for name in every if not any(is_under(name, part) for part in afresh)]
    if not taken:
        raise BadInput("train.start_afresh covers every array, so unset train.start_from instead.")
    if faults := [f for name in taken if (f := _misfit(name, given.get(name), wanted.get(name)))]:
        more = f"; and {len(faults) - MOST_NAMED} more" if len(faults) > MOST_NAMED else ""
        raise BadInput(
            f"train.start_from: {origin.place} does not fit the model: "
            f"{'; '.join(faults[:MOST_NAMED])}{more}. To leave out some arrays or layers, and "
            f"start them afresh, list their names in train.start_afresh."
        )
    chosen: dict[str | None, np.ndarray] = {name: given[name] for name in taken}
    return [chosen.get(name) for name in names]


def start_from(
    origin: Origin, afresh: Sequence[str], game: Game, model: Model, key: Array, x: Inputs
) -> GameState:
    """`game.init`, with the origin's arrays in place of those that `model` would start with."""
    params, variables = model.start(jax.random.split(key)[0], x)  # the key that `init` gives it
    fresh = params, carried_collections(variables, game.sown_losses)
    leaves, structure = jax.tree.flatten(fresh)
    pairs = zip(matched(origin, *fresh, afresh), leaves, strict=True)
    chosen = [leaf if given is None else jnp.asarray(given, leaf.dtype) for given, leaf in pairs]
    params, collections = jax.tree.unflatten(structure, chosen)
    return game.init(key, x, params, collections=collections)
