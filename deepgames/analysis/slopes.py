"""The fast path: a dense layer's slopes are kept for every example, and many units solved at once.

With the gates held fixed, a unit moves the outputs by its input times its onward path sum (Balduzzi
2015, Lemma 2). The reading of the model says where to find those two factors.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.search import Cost, added_error
from deepgames.reading.graph import Arrays, Node, Notes, Runner
from deepgames.reading.signals import Signals, signals_of
from deepgames.reading.trace import Trace
from deepgames.units.layout import LayerEntry, Matrix, Roster, matrix_of
from deepgames.units.ledger import ByIdentity
from deepgames.units.trees import (
    Error,
    Outputs,
    Params,
    Targets,
    batch_size,
    flat_outputs,
    shaped_outputs,
)

Forward = Callable[[Params], Outputs]  # the model on one batch
MOST_OUTPUTS = 1000  # of an example, since each takes a backward pass


class Affine(Protocol):
    """Outputs that are affine in some units' weights."""

    @property
    def outputs(self) -> Outputs: ...

    def change(self, weights: Matrix) -> Array:
        """What each unit's column of `weights` adds to the outputs: [examples, outputs, units]."""


class Slopes(NamedTuple):
    outputs: Outputs
    inputs: Array  # [examples, d]
    onward: Array  # [examples, outputs, units]
    played: Array  # [examples, units]: the inputs times the weights that gave `outputs`

    def change(self, weights: Matrix) -> Array:
        signal = jnp.matmul(self.inputs, weights, precision="highest")
        return self.onward * (signal - self.played)[:, None]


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


def slopes_of(
    forward: Forward, params: Params, layers: Roster, layer: str, units: Array | np.ndarray
) -> Slopes | None:
    """None unless the layer is one dense product. `has_slopes` says whether they are right."""
    trace = Trace(lambda params, _: (flat_outputs(forward(params)), None), params, (), False)
    if (signals := _sole_product(trace, layers[layer])) is None:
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
    inputs = signals.inputs(operand)[0].astype(outputs.dtype)
    played = jnp.matmul(inputs, layers.split(params)[layer][:, units], precision="highest")
    return Slopes(forward(params), inputs, onward.astype(outputs.dtype), played)


def has_slopes(forward: Forward, params: Params, layers: Roster, layer: str) -> bool:
    """Whether the layer's slopes can be kept, and agree with a plain forward-mode derivative.

    They do not if examples are mixed, which a trace need not show. The test uses random weights,
    since zero weights or dead units downstream would hide that.
    """
    outputs = jax.eval_shape(forward, params)
    if sum(leaf.size for leaf in jax.tree.leaves(outputs)) > MOST_OUTPUTS * batch_size(outputs):
        return False
    rng, units = np.random.default_rng(0), np.arange(layers[layer].units)

    def random(like: Array | np.ndarray) -> np.ndarray:
        fan_in = np.prod(np.shape(like)[:-1])
        return np.asarray(rng.normal(size=np.shape(like)) / np.sqrt(fan_in), like.dtype)

    @quick_jit
    def miss(params: Params, direction: Matrix) -> Array | float:
        if (slopes := slopes_of(forward, params, layers, layer, units)) is None:
            return np.inf
        weights = layers.split(params)

        def outputs(w: Matrix) -> Array:
            return flat_outputs(forward(layers.join(weights | {layer: w})))

        truth = jax.jvp(outputs, (weights[layer],), (direction,))[1]
        claim = slopes.change(weights[layer] + direction).sum(axis=-1)
        return jnp.max(jnp.abs(truth - claim)) / jnp.max(jnp.abs(truth))

    like = params, matrix_of(layers[layer], params)
    with jax.default_matmul_precision("highest"):
        misses = (float(miss(*jax.tree.map(random, like))) for _ in range(8))
        # A draw that wakes no unit gives 0/0, and shows nothing.
        return next((found < 1e-4 for found in misses if not np.isnan(found)), False)


def _cost(
    error: ByIdentity, examples: Affine, y: Targets, shares: Array, w: Matrix, smoothing: Array
) -> Cost:
    def one_player(change: Array, shares: Array, smoothing: Array) -> Array:
        moved = shaped_outputs(flat_outputs(examples.outputs) + change, examples.outputs)
        return added_error(error.value, examples.outputs, moved, y, shares, smoothing)

    def costs(w: Matrix) -> tuple[Array, Array]:
        change = examples.change(w)
        change = jnp.sum(change, axis=-1, keepdims=True) if shares.shape[1] == 1 else change
        figures = jax.vmap(one_player, (2, 1, 0), 1)(change, shares, smoothing)
        return jnp.sum(figures[0]), figures

    gradient, figures = jax.grad(costs, has_aux=True)(w)
    return Cost(gradient, *figures.astype(w.dtype))


@functools.cache
def _compiled() -> Callable[..., Cost]:
    return quick_jit(_cost, brief=False)


def cost_by_slopes(
    error: Error, examples: Affine, y: Targets, shares: Array | np.ndarray
) -> Callable[[Matrix, Array], Cost]:
    """`shares`, [examples, players], sum to 1 for each player that ever woke."""
    return functools.partial(_compiled(), ByIdentity(error), *jax.device_put((examples, y, shares)))
