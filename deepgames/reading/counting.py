"""Counting, for each unit, its components and those of them that pass their gates."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode

from deepgames.reading.graph import Arrays, Node
from deepgames.reading.layers import ReadLayer, index_source
from deepgames.reading.operations import PRODUCTS
from deepgames.reading.views import Pick, View


def first_unit(view: View, strides: np.ndarray, turns: Mapping[Node, Array]) -> Any:
    """What the turns of the scans that slice a leaf add to its units' numbers."""
    return sum(jnp.asarray(table @ strides)[turns[scan]] for scan, table in view.turns)


def unit_numbers(view: View, strides: np.ndarray) -> np.ndarray:
    """At the first turn and the first pick. Axes along which they stay the same have length 1."""
    along = [table @ strides for table in view.tables]
    along = [numbers if np.ptp(numbers) else numbers[:1] for numbers in along]
    return np.asarray(view.base @ strides + sum(np.ix_(*along)))


def _picked(pick: Pick, view: View, arrays: Arrays, steps: np.ndarray, units: int) -> Array:
    """What a lookup adds to units' numbers. An index that it drops is sent out of range."""
    indices = jnp.asarray(arrays[pick.indices])
    indices = indices if pick.column is None else indices[..., pick.column]
    if pick.lookup.name == "ragged_dot_general":  # its indices are the sizes of its groups
        indices = jnp.searchsorted(jnp.cumsum(indices), jnp.arange(view.shape[0]), side="right")
    elif pick.lookup.name == "dot_general":  # they are one-hot, or all zero
        flags, axis = indices != 0, pick.axes.index(-1)
        first = jnp.argmax(flags, axis, keepdims=True)
        indices = jnp.where(flags.any(axis, keepdims=True), first, -1)
    numbers = jnp.asarray(steps)[jnp.clip(indices.astype(jnp.int32), 0, len(steps) - 1)]
    mode = pick.lookup.params.get("mode")
    if mode == GatherScatterMode.FILL_OR_DROP or pick.lookup.name in PRODUCTS:
        numbers = jnp.where(
            (indices >= 0) & (indices.astype(jnp.int32) < len(steps)), numbers, units
        )
    kept = sorted((place, axis) for axis, place in enumerate(pick.axes) if place >= 0)
    gone = [axis for axis, place in enumerate(pick.axes) if place < 0]
    numbers = jnp.transpose(numbers, [axis for _, axis in kept] + gone)
    sizes = {place: numbers.shape[at] for at, (place, _) in enumerate(kept)}
    return numbers.reshape([sizes.get(axis, 1) for axis in range(len(view.shape))])


def picked_units(layer: ReadLayer, view: View, arrays: Arrays) -> Any:
    """What all of a view's lookups add to units' numbers."""
    strides = layer.unit_strides
    return sum(
        _picked(pick, view, arrays, pick.table @ strides, layer.units) for pick in view.picks
    )


def _sum_to(values: Array, shape: tuple[int, ...]) -> Array:
    axes = [axis for axis, size in enumerate(shape) if size < values.shape[axis]]
    return jnp.sum(values, axis=axes, keepdims=True)


def _add_by_unit(totals: Array, numbers: Any, values: Array) -> Array:
    if isinstance(numbers, np.ndarray) and np.array_equal(numbers.ravel(), range(len(totals))):
        return totals + jnp.broadcast_to(values, numbers.shape).ravel()
    return totals.at[numbers].add(values, mode="drop")


def count_passing(
    totals: Array,
    layer: ReadLayer,
    view: View,
    passing: Array,
    arrays: Arrays,
    turns: Mapping[Node, Array],
) -> Array:
    """Add `passing`, which has a weight for each of the view's components or 0, by unit."""
    strides = layer.unit_strides
    numbers = np.asarray(unit_numbers(view, strides)) + first_unit(view, strides, turns)
    if view.picks:
        numbers += picked_units(layer, view, arrays)
    numbers = np.asarray(numbers) if isinstance(numbers, np.generic) else numbers
    return _add_by_unit(totals, numbers, _sum_to(passing, jnp.shape(numbers)))


def count_components(
    totals: Array, layer: ReadLayer, view: View, weight: Array, turns: Mapping[Node, Array]
) -> Array:
    """A unit that is looked up has a component wherever it might have been."""
    strides = layer.unit_strides
    numbers = unit_numbers(view, strides)
    each = math.prod(view.shape) / numbers.size
    for pick in view.picks:
        numbers = numbers[..., None] + pick.table @ strides
        maker = index_source(pick).maker
        each /= maker.params["k"] if maker and maker.name == "top_k" else 1  # an input picks k
    numbers = numbers + first_unit(view, strides, turns) if view.turns else numbers
    return _add_by_unit(totals, numbers, jax.lax.stop_gradient(weight) * each)
