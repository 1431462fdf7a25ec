"""A layer's inputs and its δ, the loss's slope in its outputs, as matrices with a row a component.

A layer's units may fall into groups that each have inputs of their own, as stacked layers and
experts do. Every matrix here has a first axis for the groups that one use of the layer touches.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from deepgames.reading import operations as ops
from deepgames.reading.counting import first_unit, picked_units, unit_numbers
from deepgames.reading.graph import Arrays, Node
from deepgames.reading.layers import ReadLayer, strides
from deepgames.reading.uses import Use
from deepgames.units.alarm import Seen
from deepgames.units.sums import wide

SAMPLE_ROWS = 512  # the most in a layer's sample of its inputs, for each group of units
_GOLDEN = (5**0.5 - 1) / 2


def spread(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` rows, one from each run of neighbours.

    Its place in the run varies, or a sample would only ever hold some of the positions.
    """
    run = max(-(-count // max(most, 1)), 1)
    runs = np.arange(count // run)
    return runs * run + (runs * _GOLDEN % 1 * run).astype(int)


def _flat(tables: list[np.ndarray]) -> np.ndarray:
    return np.asarray(sum(np.ix_(*tables))).ravel()


def _reordered(values: Array, order: np.ndarray) -> Array:
    return values if np.array_equal(order, np.arange(len(order))) else values[..., order]


def _patches(node: Node, operand: Array) -> Array:
    """What a convolution's window covers at each place, on a last axis of channels by window."""
    params, numbers = node.params, node.params["dimension_numbers"]
    patches = jax.lax.conv_general_dilated_patches(
        operand,
        [node.inputs[1].shape[axis] for axis in numbers.rhs_spec[2:]],
        **{k: params[k] for k in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")},
        dimension_numbers=numbers,
        precision=jax.lax.Precision.HIGHEST,
    )
    return jnp.moveaxis(patches, numbers.out_spec[1], -1)


def _some_patches(node: Node, operand: Array, chosen: np.ndarray) -> Array:
    """The `chosen` rows of `_patches`, at no cost for the others."""
    params, (inward, kernel, outward) = node.params, node.params["dimension_numbers"]
    axes = sorted([outward[0], *outward[2:]])
    places = np.unravel_index(chosen, [node.outputs[0].shape[axis] for axis in axes])
    example, *corners = (places[axes.index(axis)][:, None] for axis in [outward[0], *outward[2:]])
    window = np.indices([node.inputs[1].shape[axis] for axis in kernel[2:]])
    index, is_inside = [example], np.ones((1, 1), bool)
    for n, corner in enumerate(corners):
        first = corner * params["window_strides"][n] - params["padding"][n][0]
        at, between = divmod(
            first + window[n].ravel() * params["rhs_dilation"][n], params["lhs_dilation"][n]
        )
        index.append(np.clip(at, 0, operand.shape[inward[2 + n]] - 1))
        is_inside = is_inside & (between == 0) & (index[-1] == at)
    values = jnp.transpose(operand, [inward[0], *inward[2:], inward[1]])[tuple(index)]
    return jnp.where(is_inside[..., None], values, 0).mT


@dataclasses.dataclass(frozen=True, eq=False)
class Signals:
    """How to arrange one use's inputs and δ."""

    layer: ReadLayer
    use: Use
    output_axes: tuple[list[int], list[int], list[int]]  # of groups, components and units
    rows: np.ndarray  # the order that puts inputs as a unit's weights are
    columns: np.ndarray  # the order that puts δ as units are
    groups: np.ndarray  # their numbers, at the first turn

    @staticmethod
    def of(layer: ReadLayer, use: Use) -> "Signals | None":
        """None unless each group of the layer's units has one vector of inputs a component."""
        node, weights, result = use.node, use.weights, use.result
        if use.kind not in ("dense", "convolution"):
            return None
        rank = len(result.tables)
        groups: list[int]
        if node.name == "ragged_dot_general":
            groups, units, summed = [], [1], [1]
        elif use.kind == "dense":
            batch, free, summed = ops.dot_axes(node, use.place)
            groups = list(range(len(batch)))
            units = [ops.axes_after(node, use.place, axis)[0] for axis in free]
            if result.picks:  # any component may be any expert's
                groups, units = [], [axis for axis in units if result.leaf_axes([axis])]
        elif result.picks:
            return None
        elif node.params["feature_group_count"] == node.params["batch_group_count"] == 1:
            numbers = node.params["dimension_numbers"]
            groups, units, summed = [], [numbers.out_spec[1]], list(numbers.rhs_spec[1:])
        else:
            return None
        by_row = strides(
            layer.shape, [a for a in range(len(layer.shape)) if a not in layer.unit_axes]
        )
        rows = _flat([weights.tables[axis] @ by_row for axis in summed])
        along = [table @ layer.unit_strides for table in result.tables]
        columns = _flat([along[axis] for axis in units])
        starts = _flat([along[axis] for axis in groups]) + result.base @ layer.unit_strides
        if result.picks:
            others = [np.unique(along[axis]) for axis in range(rank) if axis not in units]
            picked = [pick.table @ layer.unit_strides for pick in result.picks]
            starts = np.unique(_flat([starts, *others, *picked]))
        starts, size = starts + columns.min(), len(columns)
        offsets = np.concatenate(
            [starts, *(table @ layer.unit_strides for _, table in result.turns)]
        )
        is_regular = (
            np.array_equal(np.sort(rows), range(math.prod(layer.shape) // layer.units))
            and np.array_equal(np.sort(columns) - columns.min(), range(size))
            and not (offsets % size).any()
            and all(weights.shape[axis] == node.inputs[use.place].shape[axis] for axis in summed)
        )
        axes = groups, [axis for axis in range(rank) if axis not in groups + units], units
        found = (Routed if result.picks else Signals)(
            layer, use, axes, np.argsort(rows), np.argsort(columns), starts // size
        )
        return found if is_regular else None

    def group_numbers(self, turns: Mapping[Node, Array]) -> Any:
        first = first_unit(self.use.result, self.layer.unit_strides, turns)
        return self.groups + first // len(self.columns)

    def every_group_number(self) -> np.ndarray:
        """For each turn of each scan that the use is in, and each group, flattened."""
        tables = dict(self.use.result.turns)
        turns = [
            tables[scan] @ self.layer.unit_strides // len(self.columns)
            if scan in tables
            else np.zeros(scan.params["length"], np.int64)
            for scan in self.use.node.scans
        ]
        return _flat([*turns, self.groups])

    def by_component(self, values: Array) -> Array:
        """Values in the shape of the use's result, as [groups, components, units]."""
        groups, components, units = self.output_axes
        values = jnp.transpose(values[self.use.result.window], groups + components + units)
        values = values.reshape(len(self.groups), -1, len(self.columns))
        return _reordered(values.astype(wide(values.dtype)), self.columns)

    def sampled_components(self, most: int) -> np.ndarray:
        """Those of one turn that are in a sample of at most `most` rows for each group."""
        count = math.prod(self.use.output.shape[axis] for axis in self.output_axes[1])
        return spread(count, most // np.bincount(self.every_group_number()).max())

    def inputs(self, operand: Array, chosen: np.ndarray | None = None) -> Array:
        """[groups, components or those `chosen`, d], with a last column of ones for a bias."""
        node = self.use.node
        if self.use.kind == "dense":
            batch, free, summed = ops.dot_axes(node, 1 - self.use.place)
            values = jnp.transpose(operand, batch + free + summed)
            values = values.reshape(len(self.groups), -1, len(self.rows))
            if chosen is not None:  # all are in range, so no operations need be spent on checks
                values = values.at[:, chosen].get(
                    mode="promise_in_bounds", wrap_negative_indices=False
                )
        else:
            values = (
                _patches(node, operand) if chosen is None else _some_patches(node, operand, chosen)
            )
        return self._as_weights_are(values.reshape(len(self.groups), -1, len(self.rows)))

    def _as_weights_are(self, values: Array) -> Array:
        values = _reordered(values.astype(wide(values.dtype)), self.rows)
        if self.layer.bias is None:
            return values
        ones = float(self.use.biased is not None)
        return jnp.pad(values, [(0, 0), (0, 0), (0, 1)], constant_values=ones)


class Routed(Signals):
    """Those of experts, whose weights are gathered or are those of a `ragged_dot`.

    Every expert has every component, with an input of zero wherever it was not chosen.
    """

    def _per_component(self, values: Array | np.ndarray) -> Array:
        """Values that broadcast to the use's result, at each component's first unit."""
        shape, units = self.use.result.shape, self.output_axes[2]
        first = tuple(0 if axis in units else slice(None) for axis in range(len(shape)))
        return jnp.broadcast_to(values, shape)[first].ravel()

    def routes(self, arrays: Arrays, real: Array) -> tuple[Array, Array]:
        """Flags [groups, components] for each expert's own, and flags for all but padding."""
        view = self.use.result
        units = unit_numbers(view, self.layer.unit_strides) + picked_units(self.layer, view, arrays)
        counts = self._per_component(jnp.broadcast_to(real, self.use.output.shape)[view.window]) > 0
        return counts & (
            self._per_component(units) // len(self.columns) == self.groups[:, None]
        ), counts

    def routed_inputs(self, operand: Array, routes: Array, most: int | None = None) -> Array:
        """[groups, components, d]; or a sample, spread over each expert's own, and then zeros."""
        node, shape = self.use.node, self.use.output.shape
        kept, summed = [0], [1]
        if node.name == "dot_general":
            batch, free, summed = ops.dot_axes(node, 1 - self.use.place)
            kept = batch + free
        after = [ops.axes_after(node, 1 - self.use.place, axis)[0] for axis in kept]
        sizes = [size if axis in after else 1 for axis, size in enumerate(shape)]
        rows = self._per_component(np.arange(math.prod(sizes)).reshape(sizes))[None]
        if most is not None:
            count = min(most // np.bincount(self.every_group_number()).max(), rows.size)
            so_far = jnp.cumsum(routes, axis=1)
            routed, runs = so_far[:, -1:], np.arange(max(count, 1))
            # As in `spread`, but a run's length is known only now, and may be a fraction.
            length = jnp.maximum(routed / len(runs), 1)
            start, stop = ((edge * length).astype(int) for edge in (runs, runs + 1))
            ranks = start + (runs * _GOLDEN % 1 * (stop - start)).astype(int)
            chosen = jax.vmap(jnp.searchsorted)(so_far, ranks + 1)
            rows, routes = rows[0].at[chosen].get(mode="clip"), ranks < routed
        values = jnp.transpose(operand, kept + summed).reshape(-1, len(self.rows))
        return jnp.where(routes[..., None], self._as_weights_are(values[rows]), 0)


def signals_of(layer: ReadLayer) -> list[Signals]:
    """For each of the layer's products; or for none, unless all divide its units alike."""
    found = [Signals.of(layer, use) for use in layer.counted]
    regular = [each for each in found if each is not None]
    is_alike = len({len(each.columns) for each in regular}) == 1
    return regular if is_alike and len(regular) == len(found) else []


def by_group(signals: list[Signals], parts: list[Array]) -> Array | None:
    """All uses and turns together, as [groups, components, ...]; or None if they are ragged."""
    count = signals[0].layer.units // len(signals[0].columns)
    if len(parts) == 1 and np.array_equal(signals[0].every_group_number(), range(count)):
        return parts[0].reshape(count, *parts[0].shape[-2:])
    pieces: list[list[Array]] = [[] for _ in range(count)]
    for of_use, part in zip(signals, parts, strict=True):
        numbers = of_use.every_group_number()
        part = part.reshape(len(numbers), *part.shape[-2:])
        for group in np.unique(numbers):
            chosen = part if count == 1 else part[np.flatnonzero(numbers == group)]
            pieces[group].append(chosen.reshape(-1, part.shape[-1]))
    if len({sum(map(len, of_group)) for of_group in pieces}) > 1:
        return None
    return jnp.stack([jnp.concatenate(of_group) for of_group in pieces])


def rows_together(values: Array) -> Array:
    """[parts, ..., components, columns] as [..., all components, columns]."""
    return jnp.moveaxis(values, 0, -3).reshape(*values.shape[1:-2], -1, values.shape[-1])


def sampled(so_far: ArrayLike, rows: Array, part: ArrayLike, parts: int) -> Array:
    """A sample of the `rows` of all the parts, with those of one `part` put in."""
    owners, places = np.divmod(spread(parts * rows.shape[-2], SAMPLE_ROWS), rows.shape[-2])
    return jnp.where(jnp.equal(owners[:, None], part), rows[..., places, :], so_far)


def merge_seen(parts: Seen, weights: ArrayLike | None = None) -> Seen:
    """What one pass over several micro-batches would have shown, from what each of them did.

    A unit is awake if it woke in any of them. Pass the result as `seen=`, with the mean of their
    gradients.

    Args:
        parts: a `Seen` with the micro-batches on the first axis of each array, as `lax.scan` or
            `vmap` of `reading.observe` gives it.
        weights: each one's weight in the mean of the gradients, such as its count of real tokens.
            By default they are equal.

    Returns:
        A `Seen`.

    >>> import deepgames as dg
    >>> table, ids = jnp.ones((4, 2)), jnp.array([[0], [2]])  # two micro-batches of one token
    >>> reading = dg.read(lambda table, ids: table[ids].mean(), table, ids[0])
    >>> _, grads, parts = jax.lax.map(lambda own: reading.observe(table, own), ids)
    >>> merge_seen(parts).awake[""].tolist()
    [True, False, True, False]
    """
    if not isinstance(parts, Seen) or any(flags.ndim != 2 for flags in parts.awake.values()):
        raise ValueError("merge_seen needs micro-batches on a first axis, as lax.scan stacks them.")
    count = len(jax.tree.leaves(parts)[0])
    weights = jnp.ones(count) if weights is None else jnp.asarray(weights, float)
    if weights.shape != (count,):
        raise ValueError(f"weights needs one number for each of {count} micro-batches.")

    def scaled(values: Array, power: int) -> Array:
        """A part's δ is the slope of its own loss, which has only a share in the mean."""
        share = (weights / weights.sum()).reshape(-1, *[1] * (values.ndim - 1))
        return jnp.where(share > 0, share**power * values, 0).astype(values.dtype)

    def sample(rows: Array) -> Array:
        return rows[..., spread(rows.shape[-2], SAMPLE_ROWS), :]

    return Seen(
        {name: by_part.any(axis=0) for name, by_part in parts.awake.items()},
        {name: by_part.mean(axis=0) for name, by_part in parts.shares.items()},
        {name: by_part.mean(axis=0) for name, by_part in parts.input_moments.items()},
        {name: rows_together(by_part) for name, by_part in parts.inputs.items()},
        {name: rows_together(scaled(by_part, 1)) for name, by_part in parts.deltas.items()},
        {name: scaled(by_part, 2).mean(axis=0) for name, by_part in parts.delta_moments.items()},
        {name: sample(rows_together(by_part)) for name, by_part in parts.input_sample.items()},
    )
