"""A parameter tree seen as layers of units, each unit one flat vector."""

import dataclasses
import fnmatch
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike
from jaxtyping import Float

from deepgames.units.checks import unknown
from deepgames.units.trees import Index, Params

# For a layer, the axes that count its units; or for a new name, the layers to join under it.
Overrides: TypeAlias = Mapping[str, Sequence[int] | int | Sequence[str]]
Matrix = Float[Array, "d units"]
EVERY_OTHER_LAYER = "*"
NORMALISATION = "normalisation"
KINDS = ("dense", "convolution", "embedding", NORMALISATION, "elementwise", "unread")
Role: TypeAlias = Literal["hidden", "output", "embedding", "other"]
Roles: TypeAlias = Mapping[str, Role]  # by layers' names or kinds


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of a layer, and which of its axes count the units."""

    role: str
    index: int
    path: str
    shape: tuple[int, ...]
    dtype: DTypeLike = dataclasses.field(compare=False)
    unit_axes: tuple[int, ...]

    @staticmethod
    def of(role: str, index: int, path: str, value: Array, unit_axes: tuple[int, ...]) -> "Leaf":
        return Leaf(role, index, path, tuple(np.shape(value)), jnp.result_type(value), unit_axes)

    @property
    def units(self) -> int:
        return math.prod(self.shape[axis] for axis in self.unit_axes)

    @property
    def order(self) -> list[int]:
        return [a for a in range(len(self.shape)) if a not in self.unit_axes] + [*self.unit_axes]

    @property
    def rows(self) -> int:
        return math.prod(n for a, n in enumerate(self.shape) if a not in self.unit_axes)

    def as_rows(self, value: Array) -> Matrix:
        return jnp.transpose(jnp.asarray(value), self.order).reshape(self.rows, self.units)

    def from_rows(self, rows: Array) -> Array:
        value = rows.reshape([self.shape[axis] for axis in self.order])
        return jnp.transpose(value, np.argsort(self.order).tolist()).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class LayerEntry:
    """A layer of `units` players, each owning `size` numbers: incoming weights, bias last."""

    name: str
    leaves: tuple[Leaf, ...]
    kind: str | None = None  # one of `KINDS`, if it was read from a computation
    why_awake: str | None = None  # if it is known that its units can never sleep
    groups: tuple[int, ...] = ()  # its kernel's axes that count stacked layers, or experts
    role: Role | None = None  # its place in the model, if it was read from a computation
    depth_axes: tuple[int, ...] = ()  # its kernel's axes that a loop over layers runs along

    @property
    def units(self) -> int:
        return self.leaves[0].units

    @property
    def size(self) -> int:
        return sum(leaf.rows for leaf in self.leaves)

    @property
    def dtype(self) -> DTypeLike:
        return jnp.result_type(*(leaf.dtype for leaf in self.leaves))

    @property
    def depths(self) -> np.ndarray:
        """Each unit's layer in a scanned stack, counted from 0; or NaN if it has no one layer."""
        shape, axes = self.leaves[0].shape, self.leaves[0].unit_axes
        if not self.depth_axes or not set(self.depth_axes) <= set(axes):
            return np.full(self.units, np.nan)
        sizes = [shape[axis] if axis in self.depth_axes else 1 for axis in axes]
        numbers = np.arange(math.prod(sizes), dtype=float).reshape(sizes)
        return np.broadcast_to(numbers, [shape[axis] for axis in axes]).ravel()

    def to_matrix(self, values: Sequence[Array]) -> Matrix:
        pairs = zip(self.leaves, values, strict=True)
        return jnp.concatenate([leaf.as_rows(value) for leaf, value in pairs])

    @property
    def cuts(self) -> list[slice]:
        """Each leaf's rows of the matrix."""
        ends = np.cumsum([0, *(leaf.rows for leaf in self.leaves)]).tolist()
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def from_blocks(self, blocks: Sequence[Matrix]) -> list[Array]:
        return [leaf.from_rows(block) for leaf, block in zip(self.leaves, blocks, strict=True)]

    def from_matrix(self, matrix: Matrix) -> list[Array]:
        return self.from_blocks([matrix[cut] for cut in self.cuts])


@dataclasses.dataclass(frozen=True)
class UnitLayout:
    """Layers as they were read from a computation, and the reason for each leaf that was not."""

    layers: tuple[LayerEntry, ...]
    unread: tuple[tuple[str, str], ...]
    order: tuple[str, ...]  # the layers' names, from input to output

    @property
    def division(self) -> "UnitLayout":
        return self


@runtime_checkable
class HasLayout(Protocol):
    """A `Reading`, or a game's state."""

    @property
    def division(self) -> UnitLayout: ...


Layout: TypeAlias = Overrides | HasLayout


class Roster(Mapping[str, LayerEntry]):
    """A parameter tree's layers, by name. It converts trees to [d, units] matrices and back."""

    def __init__(self, layers: dict[str, LayerEntry], structure: PyTreeDef) -> None:
        self._layers, self._structure = layers, structure

    def __getitem__(self, name: str) -> LayerEntry:
        return self._layers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        if any(layer.kind for layer in self.values()):
            return self._table()
        return "\n".join(
            f"{name or '(root)'}: {layer.units} x {layer.size} "
            f"({' + '.join(f'{leaf.role} {leaf.shape}' for leaf in layer.leaves)})"
            for name, layer in self.items()
        )

    def _table(self) -> str:
        rows = [("layer", "kind", "role", "units", "size", "can its units sleep?")]
        for name, layer in self.items():
            sleep = f"no: {layer.why_awake}" if layer.why_awake else "yes"
            sleep = "only when a gradient is all zero" if layer.kind == "unread" else sleep
            units, size = str(layer.units), str(layer.size)
            rows.append((name or "(root)", str(layer.kind), str(layer.role), units, size, sleep))
        a, b, c, d, e, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            f"{name:{a}}  {kind:{b}}  {role:{c}}  {units:>{d}}  {size:>{e}}  {sleep}"
            for name, kind, role, units, size, sleep in rows
        )

    def layer(self, name: str) -> LayerEntry:
        return self[_owner(name, self, "")]

    def group(self, tree: Params) -> dict[str, list[Array]]:
        """Each layer's leaves, as they are."""
        values = jax.tree.leaves(tree)
        if len(values) != self._structure.num_leaves:
            raise ValueError(
                f"Expected a tree like {self._structure}, but got {jax.tree.structure(tree)}."
            )
        return {name: [values[leaf.index] for leaf in self[name].leaves] for name in self}

    def ungroup(self, groups: Mapping[str, Sequence[Array]]) -> Params:
        values = {
            leaf.index: value
            for name, layer in self.items()
            for leaf, value in zip(layer.leaves, groups[name], strict=True)
        }
        return self._structure.unflatten([values[index] for index in sorted(values)])

    def split(self, tree: Params) -> dict[str, Matrix]:
        """Each layer as a matrix with a column for each unit."""
        return {name: self[name].to_matrix(values) for name, values in self.group(tree).items()}

    def join(self, matrices: Mapping[str, Matrix]) -> Params:
        """The inverse of `split`."""
        return self.ungroup({name: self[name].from_matrix(matrices[name]) for name in self})


def _owner(name: str, layers: Collection[str], what: str) -> str:
    """The layer of that name, or else that which has taken in the leaves that had it."""
    if name in layers:
        return name
    for layer, entry in layers.items() if isinstance(layers, Mapping) else ():
        paths = [leaf.path for leaf in getattr(entry, "leaves", ())]
        if name in paths or f"{name}/kernel" in paths:
            return layer
    raise ValueError(what + unknown("layer", name, layers))


def kind_of(name: str, layers: Collection[str]) -> str | None:
    return getattr(layers[name], "kind", None) if isinstance(layers, Mapping) else None


def named_layers(choice: Any, layers: Collection[str], what: str) -> dict[str, Any]:
    """The layers for which a mapping makes a choice: by name, else by pattern, else by kind."""
    if not isinstance(choice, Mapping):
        return {}
    kinds = {name: kind_of(name, layers) for name in layers}
    by_kind = {name: choice[kind] for name, kind in kinds.items() if kind and kind in choice}
    by_name, by_pattern = dict[str, str](), dict[str, str]()
    for key, chosen in choice.items():
        is_kind = key not in layers and key in KINDS and any(kinds.values())
        if key == EVERY_OTHER_LAYER or is_kind:
            continue
        if key not in layers and set(str(key)) & set("*?"):
            claimed, owners = by_pattern, [n for n in layers if fnmatch.fnmatchcase(n, key)]
            if not owners:
                raise ValueError(f"{what}: the pattern {key!r} matches none of {list(layers)}.")
            owners = [name for name in owners if name not in choice]
        else:
            claimed, owners = by_name, [_owner(key, layers, f"{what}: ")]
        for owner in owners:
            if choice[other := claimed.setdefault(owner, key)] not in [chosen]:
                raise ValueError(
                    f"{what}: {key!r} is part of layer {owner!r}, which has another choice."
                    if claimed is by_name
                    else f"{what}: both {other!r} and {key!r} match layer {owner!r}, with "
                    f"different choices. Narrow one, or give that layer a choice by its name."
                )
    return by_kind | {name: choice[key] for name, key in (by_pattern | by_name).items()}


def by_layer(choice: Any, layers: Collection[str], what: str) -> dict[str, Any]:
    """Expand a choice into {layer: choice or None}.

    It is either one choice for all layers, or a mapping in which "*" stands for those not named.
    """
    rest = choice.get(EVERY_OTHER_LAYER) if isinstance(choice, Mapping) else choice
    return dict.fromkeys(layers, rest) | named_layers(choice, layers, what)


def check_unit(layer: str, unit: Index, units: int) -> None:
    if isinstance(unit, jax.core.Tracer):
        return
    if np.asarray(unit).dtype.kind not in "iu" or not 0 <= unit < units:
        raise ValueError(f"Layer {layer!r} has units 0 to {units - 1}, but got unit {unit!r}.")


def path_names(path: Sequence[object]) -> tuple[str, ...]:
    # NNX variables and Linen's partitioned parameters box an array as `.value`.
    if path and isinstance(path[-1], jax.tree_util.GetAttrKey) and path[-1].name == "value":
        path = path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def leaf_paths(params: Params) -> list[str]:
    return ["/".join(path_names(path)) for path, _ in jax.tree.leaves_with_path(params)]


def layer_names(params: Params) -> list[tuple[str, str]]:
    """Each leaf's layer and its role there, going by names alone."""
    paths = [path_names(path) for path, _ in jax.tree.leaves_with_path(params)]
    owners = {path[:-1] for path in paths if path[-1:] == ("kernel",)}
    names, roles = [], dict[str, set[str]]()
    for path in paths:
        in_layer = path[:-1] in owners and path[-1:] in [("kernel",), ("bias",)]
        name, role = ("/".join(path[:-1]), path[-1]) if in_layer else ("/".join(path), "leaf")
        if name in roles and (role in roles[name] or "leaf" in {role, *roles[name]}):
            raise ValueError(f"Two parameters are both named {name!r}. Rename one.")
        roles.setdefault(name, set()).add(role)
        names.append((name, role))
    return names


def with_unit_axes(entry: LayerEntry, chosen: Sequence[int] | int) -> LayerEntry:
    """The layer with its units counted along the `chosen` axes of its kernel."""
    (kernel, *biases), listed, name = entry.leaves, np.atleast_1d(chosen).tolist(), entry.name
    rank = len(kernel.shape)
    axes = tuple(axis % rank for axis in listed if -rank <= axis < rank)
    if len(set(axes)) != len(listed):
        raise ValueError(f"layout: {listed} are not distinct axes of {name!r}, {kernel.shape}.")
    leaves = [dataclasses.replace(kernel, unit_axes=axes)]
    for bias in biases:
        if axes and [n for n in bias.shape if n > 1] != [
            kernel.shape[a] for a in axes if kernel.shape[a] > 1
        ]:
            raise ValueError(
                f"Layer {name!r} has a kernel of shape {kernel.shape} and a bias of shape "
                f"{bias.shape}, which does not match its unit axes {axes}. Say which of the "
                f"kernel's axes count units: layout={{{name!r}: (0, -1)}} suits stacked layers."
            )
        leaves.append(
            dataclasses.replace(bias, unit_axes=tuple(range(len(bias.shape) * bool(axes))))
        )
    return dataclasses.replace(entry, leaves=tuple(leaves))


def entry_by_names(
    name: str, leaves: Mapping[str, Leaf], chosen: Sequence[int] | int | None
) -> LayerEntry:
    """Unless they are `chosen`, units are the kernel's trailing axes that match the bias."""
    entry = LayerEntry(name, tuple(leaves[r] for r in ("kernel", "leaf", "bias") if r in leaves))
    if chosen is None:
        trailing = 0 if "leaf" in leaves else len(leaves["bias"].shape) if "bias" in leaves else 1
        rank = len(entry.leaves[0].shape)
        chosen = list(range(rank))[max(rank - trailing, 0) :]
    return with_unit_axes(entry, chosen)


def split_overrides(layout: Overrides | None) -> tuple[Any, dict[str, Any]]:
    """Those that choose unit axes, and those that join layers."""
    if not isinstance(layout, Mapping):
        return {} if layout is None else {EVERY_OTHER_LAYER: layout}, {}
    joins = {n: given for n, given in layout.items() if np.asarray(given).dtype.kind == "U"}
    return {name: given for name, given in layout.items() if name not in joins}, joins


def joined(entries: dict[str, LayerEntry], joins: Mapping[str, Any]) -> dict[str, LayerEntry]:
    """Unit j of a joined layer has the weights of unit j of each of its parts, biases last."""
    for name, names in joins.items():
        owners = dict.fromkeys(
            _owner(n, entries, "layout: ") for n in np.atleast_1d(names).tolist()
        )
        parts = [entries[owner] for owner in owners]
        entries = {other: entry for other, entry in entries.items() if other not in owners}
        if name in entries or len({part.units for part in parts}) > 1:
            raise ValueError(
                f"layout: to be joined as {name!r}, layers need a free name and equally many "
                f"units, but these have { ({part.name: part.units for part in parts}) }."
            )
        leaves = sorted(
            (leaf for part in parts for leaf in part.leaves), key=lambda v: v.role == "bias"
        )
        renamed = tuple(dataclasses.replace(leaf, role=leaf.path) for leaf in leaves)
        why_awake = next((part.why_awake for part in parts if part.why_awake), None)
        entries[name] = dataclasses.replace(
            parts[0], name=name, leaves=renamed, why_awake=why_awake
        )
    return entries


def _found_again(division: UnitLayout, params: Params) -> dict[str, LayerEntry]:
    """The division's layers in a tree, which may be only part of the one that was read."""
    places = {path: index for index, path in enumerate(leaf_paths(params))}
    values, entries = jax.tree.leaves(params), {}
    shapes = {leaf.path: leaf.shape for entry in division.layers for leaf in entry.leaves}
    for path, index in places.items():
        if shapes.get(path) != np.shape(values[index]):
            raise ValueError(
                f"These are not the weights that were read: {path!r} has shape "
                f"{np.shape(values[index])} here, and {shapes.get(path, 'none')} there."
            )
    for entry in division.layers:
        leaves = tuple(
            Leaf.of(
                leaf.role, places[leaf.path], leaf.path, values[places[leaf.path]], leaf.unit_axes
            )
            for leaf in entry.leaves
            if leaf.path in places
        )
        if leaves:
            entries[entry.name] = dataclasses.replace(entry, leaves=leaves)
    return entries


def roster(params: Params, *, layout: Layout | None = None) -> Roster:
    """List the layers of a parameter tree, and the units in each.

    A `kernel` with its sibling `bias`, if any, is a layer. Its units are the kernel's trailing axes
    that match the bias, or with no bias the last axis. Each unit is a player, whose vector is its
    incoming weights with the bias last. Any other leaf is a layer of one player.

    Args:
        params: The model's weights. A layer's name is its path in this tree, joined with "/".
        layout: {layer: the axes of its kernel that count units}, to override the rule above.
            `(0, -1)` suits stacked layers, and `()` makes the whole layer one player. "*" stands
            for the layers not named. {new name: [layer, layer]} joins layers of equally many
            units. Or a `Reading` or a game's state, whose layers come from the computation.

    Returns:
        A `Roster`, which maps each layer's name to its number of `units` and their `size`. Its
        `split(tree)` gives {layer: matrix [size, units]}, and `join(matrices)` gives the tree back.

    >>> import deepgames as dg
    >>> hidden = {"kernel": jnp.ones((4, 3)), "bias": jnp.ones(3)}
    >>> dg.roster({"hidden": hidden, "gain": jnp.ones(2)})
    gain: 1 x 2 (leaf (2,))
    hidden: 3 x 5 (kernel (4, 3) + bias (3,))
    """
    structure = jax.tree.structure(params)
    if layout is not None and hasattr(layout, "division"):
        return Roster(_found_again(layout.division, params), structure)
    found: dict[str, dict[str, Leaf]] = {}
    leaves = zip(layer_names(params), leaf_paths(params), jax.tree.leaves(params), strict=True)
    for index, ((name, role), path, value) in enumerate(leaves):
        found.setdefault(name, {})[role] = Leaf.of(role, index, path, value, ())
    axes, joins = split_overrides(layout)
    chosen = by_layer(axes, found, "layout")
    entries = {
        name: entry_by_names(name, of_layer, chosen[name]) for name, of_layer in found.items()
    }
    return Roster(joined(entries, joins), structure)


def layout_of(state: object, layout: Layout | None) -> Layout | None:
    """`layout` if it is given, and otherwise a game's own, if `state` is a game's."""
    return getattr(state, "division", None) if layout is None else layout


def matrix_of(layer: LayerEntry, tree: Params, units: np.ndarray | slice = np.s_[:]) -> np.ndarray:
    """Those columns of `layer.to_matrix`, from the whole `tree` and in NumPy."""
    values, blocks = jax.tree.leaves(tree), []
    for leaf in layer.leaves:
        block = np.asarray(values[leaf.index]).transpose(leaf.order)
        blocks.append(block.reshape(leaf.rows, leaf.units)[:, units])
    return np.concatenate(blocks)


def with_units(
    layer: LayerEntry, tree: Params, units: Sequence[int] | np.ndarray, columns: np.ndarray
) -> Params:
    """`tree`, with `columns` for the weights of some of the layer's `units`."""
    (values, structure), matrix = jax.tree.flatten(tree), matrix_of(layer, tree)
    matrix[:, units] = columns
    for leaf, cut in zip(layer.leaves, layer.cuts, strict=True):
        block = matrix[cut].reshape([leaf.shape[axis] for axis in leaf.order])
        values[leaf.index] = block.transpose(np.argsort(leaf.order)).astype(leaf.dtype)
    return jax.tree.unflatten(structure, values)
