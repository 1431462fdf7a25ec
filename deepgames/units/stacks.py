"""Layers of one shape as one array, so that a program grows with shapes and not with depth.

The ledger, the referee and every player work on stacks. A stack of one layer has no axis for its
layers, so a network whose layers all differ pays nothing for this.

Figures with one number a unit are `packed` into one vector for all layers. XLA compiles a kernel
for each array that a round changes, and a few a layer would take longer than a whole transformer.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, PyTree

from deepgames.units.layout import LayerEntry, Leaf, Roster

T = TypeVar("T")
Matrices = Float[Array, "matrices rows columns"]
Leaves = Mapping[str, Sequence[Array]]  # each layer's, as `Roster.group` gives them


class Stacked(struct.PyTreeNode):
    """The states of several layers as one, with the layers on the first axis of each array."""

    inner: PyTree[Array]
    names: tuple[str, ...] = struct.field(pytree_node=False)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that share a key, in the order in which they came."""
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def _stacked(*arrays: Array) -> Array:
    """As `jnp.stack`, which takes an operation for each array."""
    joined = jax.lax.concatenate([jnp.atleast_1d(array) for array in arrays], 0)
    return joined.reshape(len(arrays), *jnp.shape(arrays[0]))


def as_matrices(leaves: Sequence[Leaf], values: Sequence[Array], groups: Sequence[int]) -> Matrices:
    """Leaves one after another. Each is cut into its number of `groups` of neighbouring units."""
    parts = []
    for leaf, value, count in zip(leaves, values, groups, strict=True):
        value = jnp.transpose(jnp.asarray(value), leaf.order)
        if count == 1:  # the usual case, in one operation for each layer
            parts.append(value.reshape(1, leaf.rows, leaf.units))
        else:
            parts.append(value.reshape(leaf.rows, count, -1).swapaxes(0, 1))
    return jax.lax.concatenate([part.astype(jnp.result_type(*parts)) for part in parts], 0)


def from_matrices(leaves: Sequence[Leaf], stack: Matrices, groups: Sequence[int]) -> list[Array]:
    """The inverse of `as_matrices`."""
    parts = jax.lax.split(stack, groups)
    return [
        leaf.from_rows(part if count == 1 else part.swapaxes(0, 1))
        for leaf, part, count in zip(leaves, parts, groups, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers whose matrices have one shape and one type, leaf by leaf."""

    layers: tuple[LayerEntry, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers)

    @property
    def name(self) -> str:
        """The key under which a state keeps it."""
        return self.layers[0].name

    @property
    def axes(self) -> tuple[int, ...]:
        """What comes first in the shape of each of its arrays."""
        return (len(self.layers),) if len(self.layers) > 1 else ()

    def join(self, by_layer: Mapping[str, PyTree[Array]]) -> PyTree[Array]:
        each = [by_layer[name] for name in self.names]
        return jax.tree.map(_stacked, *each) if self.axes else each[0]

    def matrices(self, leaves: Leaves) -> Array:
        """[layers, d, units], with the biases as the last row."""
        if not self.axes:
            return self.layers[0].to_matrix(leaves[self.name])

        def of_one(layer: LayerEntry) -> Array:
            pairs = zip(layer.leaves, leaves[layer.name], strict=True)
            return jnp.concatenate([as_matrices([leaf], [v], [1]) for leaf, v in pairs], axis=1)

        return jnp.concatenate([of_one(layer) for layer in self.layers])

    def leaves(self, blocks: Sequence[Array]) -> dict[str, list[Array]]:
        """Each layer's leaves, from the rows of `matrices` that are cut out for each."""
        count, by_role = len(self.layers), []
        for at, block in enumerate(blocks):
            leaves = [layer.leaves[at] for layer in self.layers]
            block = block.reshape(count, leaves[0].rows, leaves[0].units)
            by_role.append(from_matrices(leaves, block, [1] * count))
        return {name: [each[at] for each in by_role] for at, name in enumerate(self.names)}

    def map(self, function: Callable[..., T]) -> Callable[..., T]:
        return jax.vmap(function) if self.axes else function

    def kept(self, state: PyTree[Array]) -> PyTree[Array]:
        """Its state, marked with the layers that it holds."""
        return Stacked(state, self.names) if self.axes else state


def stacks_of(layers: Iterable[LayerEntry], alike: Callable[[LayerEntry], Hashable]) -> list[Stack]:
    """Layers share a stack if they have one shape, and `alike` gives the same for them."""

    def key(layer: LayerEntry) -> Hashable:
        blocks = tuple((leaf.rows, jnp.dtype(leaf.dtype)) for leaf in layer.leaves)
        return layer.units, blocks, alike(layer)

    # By name, so that a stored state does not depend on the order in which layers were found.
    in_order = sorted(layers, key=lambda layer: layer.name)
    return [Stack(tuple(group)) for group in grouped(in_order, key)]


def opened(
    states: Mapping[str, PyTree[Array]], layers: Roster
) -> list[tuple[Stack, PyTree[Array]]]:
    """The stacks that a link's first state settled, each with its state."""
    found = []
    for name, state in states.items():
        names, state = (state.names, state.inner) if isinstance(state, Stacked) else ([name], state)
        found.append((Stack(tuple(layers.layer(layer) for layer in names)), state))
    return found


def unstacked(states: Mapping[str, PyTree[Array]], axis: int = 0) -> dict[str, PyTree[Array]]:
    """A state for each layer, by name. `axis` counts the axes that a `vmap` has put first."""
    found = {}
    for name, state in states.items():
        if not isinstance(state, Stacked):
            found[name] = state
            continue
        for at, layer in enumerate(state.names):
            index = (slice(None),) * axis + (at,)
            found[layer] = jax.tree.map(lambda values, index=index: values[index], state.inner)
    return dict(sorted(found.items()))


def packed(by_layer: Mapping[str, Array], empty: type = float) -> Array:
    """Layers go in the order of their names. Any axes before the last are a `vmap`'s."""
    parts = [by_layer[name] for name in sorted(by_layer)]
    return jnp.concatenate(parts, axis=-1) if parts else jnp.zeros(0, empty)


def unpacked(values: Array, units: Mapping[str, int]) -> dict[str, Array]:
    names = sorted(units)
    parts = jax.lax.split(values, [units[n] for n in names], values.ndim - 1) if names else []
    found = dict(zip(names, parts, strict=True))
    return {name: found[name] for name in units}
