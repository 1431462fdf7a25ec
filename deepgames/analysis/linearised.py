"""How a network's outputs depend on some of one layer's units, with the gates held fixed."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from deepgames._xla.compiling import quick_jit
from deepgames.reading.graph import Arrays, Node, Notes, Runner
from deepgames.reading.signals import Signals, signals_of
from deepgames.reading.trace import Trace
from deepgames.units.layout import LayerEntry, Matrix, Roster
from deepgames.units.memory import device_memory
from deepgames.units.trees import Index, Outputs, Params

Forward = Callable[[Params], Outputs]  # the model on one batch
MOST_SLOPES = 16_000_000  # that a solve keeps
MOST_FACTORED_OUTPUTS = 1000  # of an example, since each takes a backward pass


def room_for_slopes() -> int:
    """How many a solve may keep. Its working arrays take some dozens of bytes for each."""
    return min(MOST_SLOPES, device_memory() // 100)


def _einsum(spec: str, *operands: Array) -> Array:
    return jnp.einsum(spec, *operands, precision="highest")


class Factored(NamedTuple):
    """A dense layer's Jacobian, kept as two factors: inputs and onward path sums (Lemma 2)."""

    inputs: Array  # [examples, d]
    onward: Array  # [examples, outputs, units]

    def signal(self, weights: Matrix) -> Array:
        return _einsum("nd,du->nu", self.inputs, weights)

    def effect(self, signal: Array) -> Array:
        return self.onward * signal[:, None]


class Explicit(NamedTuple):
    """The whole Jacobian, for a layer that cannot be factored."""

    jacobian: Array  # [examples, outputs, d, units]

    def signal(self, weights: Matrix) -> Array:
        return jnp.sum(self.jacobian * weights, axis=2)

    def effect(self, signal: Array) -> Array:
        return signal


class Linearised(NamedTuple):
    """At `weights`, each unit alone changes `outputs` by `change(weights)`."""

    outputs: Outputs
    slopes: Factored | Explicit
    played: Array  # the signal of the weights that gave `outputs`

    def change(self, weights: Matrix) -> Array:
        """What each unit's column of `weights` adds to the outputs: [examples, outputs, units]."""
        return self.slopes.effect(self.slopes.signal(weights) - self.played)

    def of_units(self, places: np.ndarray) -> "Linearised":
        """For only some of its units, in NumPy. Units are on the last axis of the last array."""
        *shared, by_unit = self.slopes
        by_unit, played = jax.tree.map(
            lambda values: np.take(np.asarray(values), places, axis=-1), (by_unit, self.played)
        )
        slopes = jax.tree.unflatten(jax.tree.structure(self.slopes), [*shared, by_unit])
        return Linearised(self.outputs, slopes, played)


def flat_outputs(outputs: Outputs) -> Array:
    return jax.vmap(lambda one: ravel_pytree(one)[0])(outputs)


def shaped_outputs(flat: Array, like: Outputs) -> Outputs:
    return jax.vmap(ravel_pytree(jax.tree.map(lambda values: values[0], like))[1])(flat)


def with_columns(
    layers: Roster, params: Params, layer: str, units: Array | np.ndarray, columns: Matrix
) -> Params:
    weights = layers.split(params)
    return layers.join(weights | {layer: weights[layer].at[:, units].set(columns)})


class _Nudged(Runner):
    """It adds a probe to the result of one product, and keeps that product's input."""

    def __init__(self, trace: Trace, signals: Signals) -> None:
        super().__init__(trace.graph)
        self.node, self.operand = signals.use.node, signals.use.node.inputs[1 - signals.use.place]
        self.watched = frozenset([self.operand])

    def apply(
        self, node: Node, inputs: list[Array], notes: Notes, turns: Mapping[Node, Array]
    ) -> Sequence[Array]:
        results = super().apply(node, inputs, notes, turns)
        return [results[0] + notes.probes["nudge"]] if node is self.node else results

    def finish(
        self, scans: tuple[Node, ...], arrays: Arrays, notes: Notes, turns: Mapping[Node, Array]
    ) -> Notes:
        return notes if scans else notes._replace(kept={"operand": arrays[self.operand]})


def _sole_product(trace: Trace, entry: LayerEntry) -> Signals | None:
    """None unless the layer's weights go, unchanged, into one product with one row an example."""
    kernel, *bias = entry.leaves
    layer = trace.layers.get(kernel.index)
    if layer is None or layer.is_tied or len(trace.uses.of[kernel.index]) != 1:
        return None
    is_as_read = [leaf.index for leaf in bias] == ([] if layer.bias is None else [layer.bias])
    is_as_read &= layer.unit_axes == tuple(a for a in kernel.unit_axes if layer.shape[a] > 1)
    (use,), examples = layer.uses, trace.graph.top.outputs[0].shape[0]
    is_plain = use.weights.is_exact and not use.node.scans and not use.result.picks
    if not (is_as_read and is_plain and use.output.size == examples * layer.units):
        return None
    return next((each for each in signals_of(layer) if len(each.columns) == layer.units), None)


def _factor(
    forward: Forward, params: Params, entry: LayerEntry, units: Array | np.ndarray
) -> Factored | None:
    trace = Trace(lambda params, _: (flat_outputs(forward(params)), None), params, (), False)
    if (signals := _sole_product(trace, entry)) is None:
        return None
    runner, product = _Nudged(trace, signals), signals.use.output

    def nudged(nudge: Array) -> tuple[Array, Array]:
        (outputs,), notes = runner.run(jax.tree.leaves(params), Notes({}, {}, {"nudge": nudge}))
        return outputs, notes.kept["operand"]

    outputs, pull, operand = jax.vjp(nudged, jnp.zeros(product.shape, product.dtype), has_aux=True)

    def onward_to(output: Array) -> Array:
        # No example affects another, so one backward pass serves all of them.
        return signals.by_component(*pull(jnp.broadcast_to(output, outputs.shape)))[0][:, units]

    onward = jax.vmap(onward_to, out_axes=1)(jnp.eye(outputs.shape[1], dtype=outputs.dtype))
    return Factored(signals.inputs(operand)[0].astype(outputs.dtype), onward.astype(outputs.dtype))


def can_factor(forward: Forward, params: Params, layers: Roster, layer: str) -> bool:
    """Whether the factored Jacobian agrees with a plain forward-mode derivative.

    It does not if examples are mixed, which a trace need not show. The test uses random weights,
    since zero weights or dead units downstream would hide that.
    """
    rng, units = np.random.default_rng(0), np.arange(layers[layer].units)

    def random(like: Array | jax.ShapeDtypeStruct) -> np.ndarray:
        fan_in = np.prod(np.shape(like)[:-1])
        return np.asarray(rng.normal(size=np.shape(like)) / np.sqrt(fan_in), like.dtype)

    def agrees(params: Params, direction: Matrix) -> Array | bool:
        if (slopes := _factor(forward, params, layers[layer], units)) is None:
            return False

        def outputs(w: Matrix) -> Array:
            return flat_outputs(forward(with_columns(layers, params, layer, units, w)))

        truth = jax.jvp(outputs, (layers.split(params)[layer],), (direction,))[1]
        claim = slopes.effect(slopes.signal(direction)).sum(axis=-1)
        return jnp.max(jnp.abs(truth - claim)) < 1e-4 * jnp.max(jnp.abs(truth))

    with jax.default_matmul_precision("highest"):
        matrix = jax.eval_shape(layers.split, params)[layer]
        return bool(quick_jit(agrees)(jax.tree.map(random, params), random(matrix)))


def linearise(
    forward: Forward,
    params: Params,
    layers: Roster,
    layer: str,
    units: Array | np.ndarray,
    factored: bool,
) -> Linearised:
    played, outputs = layers.split(params)[layer][:, units], forward(params)
    slopes: Factored | Explicit | None
    slopes = _factor(forward, params, layers[layer], units) if factored else None
    if slopes is None:
        differentiate = jax.jacfwd if played.size < flat_outputs(outputs).size else jax.jacrev
        slopes = Explicit(
            differentiate(
                lambda w: flat_outputs(forward(with_columns(layers, params, layer, units, w)))
            )(played)
        )
    return Linearised(outputs, slopes, slopes.signal(played))


def write_rows(whole: PyTree[Array], rows: PyTree[Array], at: Index) -> PyTree[Array]:
    return jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, at, 0), whole, rows)
