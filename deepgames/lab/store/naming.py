"""The names under which a state's arrays are stored, in this format and in older ones."""

import collections
import re
from collections.abc import Iterable, Mapping

import jax
import numpy as np
from jaxtyping import PyTree

from deepgames.game.state import GameState
from deepgames.lab.build.origin import weight_names
from deepgames.units.stacks import Stacked, unstacked


def _without_positions(paths: Iterable[str]) -> list[str]:
    """Places in a chain are left out, so that a new link renames nothing else.

    Arrays that would then share a name are numbered in order, from the second on.
    """
    names, seen = [], collections.Counter[str]()
    for path in paths:
        # A player that is given one layer as a tree finds in it a layer with no name.
        parts = path.replace("layers::", "").split(":")
        name = ":".join(part for part in parts if parts[0] == "params" or not part.isdecimal())
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}:{seen[name]}")
    return names


def names_of(state: PyTree) -> list[str | None]:
    """A name for each leaf, in order; or None for an empty array, which orbax refuses."""
    leaves = jax.tree.leaves_with_path(state)
    paths = (jax.tree_util.keystr(p, simple=True, separator=":") for p, v in leaves if v.size)
    names = iter(_without_positions(paths))
    return [next(names) if leaf.size else None for _, leaf in leaves]


def stored_weight_names(state: GameState) -> dict[str, str]:
    """For each of the model's arrays, by the name that plain Flax gives it, its stored name."""
    plain = weight_names(state.params, state.collections)
    stored = names_of({"params": state.params}) + names_of({"collections": state.collections})
    return {
        name: stored_name
        for name, stored_name in zip(plain, stored, strict=True)
        if name and stored_name
    }


def _pack(arrays: dict[str, np.ndarray]) -> None:
    """Format 1 kept each figure by layer. Those by unit are now one vector for all layers."""
    ledger = "links:ledger"
    layers = sorted(path.split(":")[3] for path in arrays if re.match(f"{ledger}:.*:clock$", path))

    def taken(pattern: str) -> list[np.ndarray]:
        return [arrays.pop(pattern.format(layer)) for layer in layers]

    for figure in ("rounds", "played:total", "played:excess", "reach"):
        arrays[f"{ledger}:{figure}"] = np.concatenate(taken(f"{ledger}:accounts:{{}}:{figure}"))
    for part in ("total", "excess"):
        arrays[f"awake_examples:{part}"] = np.concatenate(taken(f"awake_examples:{{}}:{part}"))
    arrays[f"{ledger}:clock"] = np.max(taken(f"{ledger}:accounts:{{}}:clock"))
    # It neither summed squared gradients nor counted the rounds that it left out.
    for part in ("total", "excess"):
        arrays[f"{ledger}:squares:{part}"] = np.full_like(arrays[f"{ledger}:reach"], np.nan)
    arrays[f"{ledger}:skipped"] = np.array(np.nan, np.float32)
    for path in [path for path in arrays if path.startswith(f"{ledger}:accounts:")]:
        arrays[path.replace(":accounts:", ":pages:", 1)] = arrays.pop(path)


def from_format_1(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Format 1 named arrays by their place in the game's chain, and in each player's."""
    arrays = {
        path.replace("links:0:", "links:ledger:", 1).replace("links:1:", "links:players:", 1): value
        for path, value in stored.items()
    }
    clocks = set()
    for path in list(arrays):
        # Shared NProp had one clock for all its layers.
        if shared := re.fullmatch(r"(.*):layers:([^:]*):pending", path):
            if (clock := f"{shared[1]}:rounds") in arrays:
                arrays[f"{shared[1]}:layers:{shared[2]}:rounds"] = arrays[clock]
                clocks.add(clock)
    _pack(arrays)

    def places(path: str) -> list[int]:
        return [int(part) for part in path.split(":") if part.isdecimal()]

    paths = sorted(arrays.keys() - clocks, key=places)
    return {name: arrays[path] for name, path in zip(_without_positions(paths), paths, strict=True)}


def from_format_2(stored: Mapping[str, np.ndarray], like: PyTree) -> dict[str, np.ndarray]:
    """Until format 3, each layer had arrays of its own where `like` now has one for a stack.

    An array that is missing is left out, for the reader to name.
    """
    leaves, structure = jax.tree.flatten(like)
    names = names_of(like)

    def holds_stacks(node: object) -> bool:
        return isinstance(node, dict) and any(isinstance(child, Stacked) for child in node.values())

    def by_layer(node: PyTree) -> PyTree:
        if not holds_stacks(node):
            return node
        # A player may keep stacks of its own in its state.
        return jax.tree.map(by_layer, unstacked(node), is_leaf=holds_stacks)

    # Arrays that take no memory, each filled with its own number, show which came from which.
    marked = [np.broadcast_to(number, leaf.shape) for number, leaf in enumerate(leaves)]
    old = jax.tree.map(by_layer, jax.tree.unflatten(structure, marked), is_leaf=holds_stacks)
    parts = collections.defaultdict[int, list[str]](list)
    for name, marks in zip(names_of(old), jax.tree.leaves(old), strict=True):
        if name is not None:
            parts[marks.flat[0]].append(name)
    arrays, found = dict(stored), {}
    for number, old_names in parts.items():
        if all(name in arrays for name in old_names):
            each = [arrays.pop(name) for name in old_names]
            found[str(names[number])] = np.stack(each) if len(each) > 1 else each[0]
    return arrays | found
