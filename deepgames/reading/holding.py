"""Running a trace with every nonlinearity held at its tangent, as it was at other weights.

Each value is a pair: what it was there, and what it is now. Products with weights are exact. So the
results are affine in the weights of any one layer that a path meets only once.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from deepgames._xla.jaxprs import bind
from deepgames.reading import operations as ops
from deepgames.reading.counting import unit_numbers
from deepgames.reading.gates import Paths
from deepgames.reading.graph import Arrays, Node, Notes, Runner
from deepgames.reading.layers import ReadLayer
from deepgames.reading.trace import Trace
from deepgames.reading.uses import Use
from deepgames.units.trees import Inputs, Outputs, Params

Point = tuple[Params, Inputs]


class Pair(NamedTuple):
    then: Array
    now: Array


def _along_tangent(node: Node, inputs: list[Pair], results: list[Array]) -> list[Array]:
    places = [at for at, value in enumerate(node.inputs) if value.is_float]
    floats = [at for at, value in enumerate(node.outputs) if value.is_float]

    def operation(*given: Array) -> list[Array]:
        varied = dict(zip(places, given, strict=True))
        made = bind(node.eqn, [varied.get(at, pair.then) for at, pair in enumerate(inputs)])
        return [made[at] for at in floats]

    typed = [Pair(*(jnp.asarray(x, node.inputs[at].dtype) for x in inputs[at])) for at in places]
    points = [pair.then for pair in typed]
    moves = tuple(jnp.where(jnp.isfinite(then), now - then, 0) for then, now in typed)  # as masks
    if node.name == "custom_vjp_call":  # it has no forward derivative
        values, pull = jax.vjp(operation, *points)
        changes = jax.vjp(pull, values)[1](moves)[0]
    else:
        changes = jax.jvp(operation, points, list(moves))[1]
    moved = {at: results[at] + change for at, change in zip(floats, changes, strict=True)}
    return [moved.get(at, result) for at, result in enumerate(results)]


class Held(Runner):
    """A traced network at the point `now`, with its nonlinearities as they were `then`."""

    def __init__(self, trace: Trace, then: Point, now: Point) -> None:
        super().__init__(trace.graph)
        self.trace = trace
        leaves = zip(jax.tree.leaves(then), jax.tree.leaves(now), strict=True)
        self._inputs = [Pair(jax.lax.stop_gradient(old), new) for old, new in leaves]
        uses = [use.node for layer in trace.layers.values() for use in layer.uses]
        self._exact = {node for node in uses if node.name in ops.PRODUCTS | {"mul", "gather"}}

    def constant(self, known: Array) -> Pair:
        return Pair(known, known)

    def apply(
        self, node: Node, inputs: list[Pair], notes: Notes, turns: Mapping[Node, Array]
    ) -> Sequence[Pair]:
        then = now = bind(node.eqn, [pair.then for pair in inputs])
        if any(pair.then is not pair.now for pair in inputs):
            if node in self._exact or not any(value.is_float for value in node.inputs):
                now = bind(node.eqn, [pair.now for pair in inputs])
            elif any(value.is_float for value in node.outputs):
                now = _along_tangent(node, inputs, then)
        return [Pair(*pair) for pair in zip(then, now, strict=True)]

    def outputs(self, probes: dict[str, Array] | None = None) -> Outputs:
        results, _ = self.run(self._inputs, Notes({}, {}, probes or {}))
        return self.trace.results([pair.now for pair in results])[0]


class HeldLayer(Held):
    """It also shows, and can change, one layer's pre-activations, as [batch, positions, units].

    A pre-activation is a unit's weights times its inputs, with its bias.
    """

    def __init__(self, trace: Trace, then: Point, now: Point, layer: ReadLayer, name: str) -> None:
        super().__init__(trace, then, now)
        self.layer, self.uses = layer, {f"{n}": use for n, use in enumerate(layer.uses)}
        self._name = name
        if layer.kind not in ("dense", "convolution") or any(u.result.picks for u in layer.uses):
            self._refuse("is not a product with weights that are the same for every example")
        if layer.is_tied or any(not use.weights.is_exact for use in layer.uses):
            self._refuse("has weights that are changed before use, or used in several ways")
        self.watched = frozenset(
            value
            for use in layer.uses
            for value in {use.output} | trace.gates.watched(use.output, Paths.ALL)
        )

    def _refuse(self, why: str) -> None:
        raise ValueError(
            f"Layer {self._name!r} {why}, so it has no path sums. dg.unit_loss works on any layer."
        )

    def _shape(self, use: Use) -> tuple[int, ...]:
        return (*(scan.params["length"] for scan in use.node.scans), *use.output.shape)

    def _owners(self, use: Use) -> np.ndarray:
        """For each entry of a use's results in all turns: example * units + unit, or else -1."""
        view, strides, shape = use.result, self.layer.unit_strides, use.output.shape
        count, axis = self.trace.origins.examples, self.trace.origins.example_axis.get(use.output)
        if axis is None and count > 1:  # a reshape loses the axis of a lone example, harmlessly
            self._refuse("does not keep examples apart along one axis")
        examples = np.indices(shape, sparse=True)[axis or 0] * count
        owners, tables = np.full(self._shape(use), -1), dict(view.turns)
        numbers = np.broadcast_to(examples // shape[axis or 0] * self.layer.units, shape)
        numbers = numbers[view.window] + unit_numbers(view, strides)
        for scan in reversed(use.node.scans):
            steps = tables[scan] @ strides if scan in tables else np.zeros(scan.params["length"])
            numbers = np.add.outer(steps.astype(int), numbers)
        owners[(slice(None),) * len(use.node.scans) + view.window] = numbers
        return owners.ravel()

    @functools.cached_property
    def _places(self) -> np.ndarray:
        """Where each component is, in all uses' results laid end to end."""
        owners = np.concatenate([self._owners(use) for use in self.uses.values()])
        examples, units = self.trace.origins.examples, self.layer.units
        if np.ptp(np.bincount(owners[owners >= 0], minlength=examples * units)):
            self._refuse("has units that are used different numbers of times")
        places = np.argsort(owners, kind="stable")[np.sum(owners < 0) :]
        return places.reshape(examples, units, -1).swapaxes(1, 2)

    def _gathered(self, parts: Sequence[Array]) -> Array:
        return jnp.concatenate([jnp.ravel(part) for part in parts])[self._places]

    def _spread(self, values: Array, otherwise: float) -> list[Array]:
        shapes = [self._shape(use) for use in self.uses.values()]
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
        flat = jnp.full(ends[-1], otherwise, values.dtype).at[self._places].set(values)
        return [p.reshape(s) for p, s in zip(jnp.split(flat, ends[:-1]), shapes, strict=True)]

    def _bias_to_come(self) -> Array | float:
        """The bias of each component whose product does not hold it already."""
        if self.layer.bias is None:
            return 0.0
        flags = [
            jnp.full(self._shape(use), use.biased not in (None, use.output))
            for use in self.uses.values()
        ]
        return self._gathered(flags) * jnp.ravel(self._inputs[self.layer.bias].now)

    def inside(self, scan: Node, key: str) -> bool:
        return scan in self.uses[key.split()[1]].node.scans

    def apply(
        self, node: Node, inputs: list[Pair], notes: Notes, turns: Mapping[Node, Array]
    ) -> Sequence[Pair]:
        results = list(super().apply(node, inputs, notes, turns))
        for key, use in self.uses.items():
            if use.node is node and notes.probes:
                now = results[0].now * notes.probes[f"keep {key}"] + notes.probes[f"nudge {key}"]
                results[0] = Pair(results[0].then, now.astype(use.output.dtype))
        return results

    def finish(
        self, scans: tuple[Node, ...], arrays: Arrays, notes: Notes, turns: Mapping[Node, Array]
    ) -> Notes:
        kept = dict(notes.kept)
        for key, use in self.uses.items():
            if use.node.scans == scans and not notes.probes:
                kept[f"z {key}"] = arrays[use.output].now
                gates = self.trace.gates
                then = {v: arrays[v].then for v in gates.watched(use.output, Paths.ALL)}
                kept[f"awake {key}"] = gates.passing(use.output, Paths.ALL, then, {})
        return notes._replace(kept=kept)

    def zeros(self) -> Array:
        """A zero for each pre-activation."""
        return jnp.zeros(self._places.shape, self.layer.uses[0].output.dtype)

    def components(self) -> tuple[Array, Array]:
        """The pre-activations, and a flag for each that has an open path onward."""
        kept = self.run(self._inputs, Notes({}, {}, {}))[1].kept
        z, awake = (self._gathered([kept[f"{k} {n}"] for n in self.uses]) for k in ("z", "awake"))
        return z + self._bias_to_come(), awake

    def outputs_with(self, keep: ArrayLike = 1, nudge: ArrayLike = 0) -> Outputs:
        """The outputs when each pre-activation z becomes keep * z + nudge."""
        keep = self.zeros() + keep
        nudge = (keep - 1) * self._bias_to_come() + nudge
        probes = {
            f"{name} {key}": part
            for name, parts in [("keep", self._spread(keep, 1)), ("nudge", self._spread(nudge, 0))]
            for key, part in zip(self.uses, parts, strict=True)
        }
        return self.outputs(probes)
