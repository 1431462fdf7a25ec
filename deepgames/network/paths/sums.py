"""The path sums of Lemma 2, each for one pass of the frozen network.

A unit has a component at each example and position, so results have shape [batch, positions]:
1 position for a dense unit, and a filter's in row-major order, one call of its layer after another.
"""

import jax
import jax.numpy as jnp
from jax import Array

from deepgames.network.frozen import Frozen, held_layer
from deepgames.reading.holding import HeldLayer
from deepgames.units.layout import check_unit
from deepgames.units.trees import Error, Index, Outputs, Targets


def _hold(frozen: Frozen, layer: str, unit: Index | None) -> HeldLayer:
    held = held_layer(frozen, layer)
    if unit is not None:
        check_unit(layer, unit, held.layer.units)
    return held


def _of_unit(values: Array, unit: Index | None) -> Array:
    return values if unit is None else values[..., unit]


def forward(frozen: Frozen) -> Outputs:
    """The sum of the weights of all awake paths that end at each output.

    A path is awake if every gate on it is open. The sum equals the frozen network's output. The
    paper writes it ς_out.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.

    Returns:
        The sums, in the shape of the outputs.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): 3.0, ("a", "y"): 5.0, ("x", "y"): 1.0})
    >>> dg.paths.forward(graph).item()  # 2 * 3 * 5 + 2 * 1
    32.0

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definition 3.
    """
    return frozen.outputs()


def awake(frozen: Frozen, layer: str, unit: Index | None = None) -> Array:
    """Which of a unit's components are awake, that is, pass all the gates that follow them.

    A component is one unit at one example and position. A dense unit has one position, and a filter
    has many.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.
        layer: The layer's name.
        unit: The unit's index in that layer. With None, all units are given, on a further last
            axis.

    Returns:
        Flags of shape [batch, positions].

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): -1.0}, rectifiers=["a"])
    >>> dg.paths.awake(graph, "a", 0).tolist()
    [[False]]

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definitions 4 and 6.
    """
    _, flags = _hold(frozen, layer, unit).components()
    return _of_unit(flags, unit)


def path_sum(frozen: Frozen, layer: str, unit: Index | None = None) -> Array:
    """The sum of the weights of the awake paths into a unit, at each example and position.

    A path is awake if every gate on it is open. The sum is the unit's pre-activation, or 0 where
    the unit is asleep. What a skip connection adds is no part of it. The paper writes it ς_j.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.
        layer: The layer's name.
        unit: The unit's index in that layer. With None, all units are given, on a further last
            axis.

    Returns:
        Sums of shape [batch, positions]. A dense unit has one position.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): 3.0, ("a", "y"): 5.0, ("x", "y"): 1.0})
    >>> dg.paths.path_sum(graph, "a", 0).tolist()  # 2 * 3
    [[6.0]]

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Lemma 2.
    """
    z, flags = _hold(frozen, layer, unit).components()
    return _of_unit(jnp.where(flags, z, 0), unit)


def onward(frozen: Frozen, layer: str, unit: Index) -> Outputs:
    """The sum of the weights of the awake paths from a unit to each output.

    A path is awake if every gate on it is open. The sum is the output's derivative in the unit's
    pre-activation, and the paper writes it ς_{j⇝out}. It costs a pass for each position or for each
    output, whichever are fewer.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.
        layer: The layer's name.
        unit: The unit's index in that layer.

    Returns:
        Sums of shape [batch, positions, *outputs]. A dense unit has one position.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): 3.0, ("a", "y"): 5.0, ("x", "y"): 1.0})
    >>> jax.jit(lambda graph: dg.paths.onward(graph, "a", 0))(graph).tolist()
    [[[5.0]]]

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Lemma 2.
    """
    held = _hold(frozen, layer, unit)
    nothing = held.zeros()[..., 0]
    positions = nothing.shape[1]

    def nudged(nudge: Array) -> Outputs:
        return held.outputs_with(nudge=nudge[..., None] * (jnp.arange(held.layer.units) == unit))

    # No example affects another, so one pass can find the derivatives of all examples at once.
    outputs, push = jax.linearize(nudged, nothing)
    if positions <= sum(leaf[0].size for leaf in jax.tree.leaves(outputs)):
        return jax.vmap(lambda e: push(nothing + e), 0, 1)(jnp.eye(positions, dtype=nothing.dtype))
    slopes = jax.jacrev(lambda nudge: jax.tree.map(lambda o: o.sum(0), push(nudge)))(nothing)
    return jax.tree.map(lambda s: jnp.moveaxis(s, (-2, -1), (0, 1)), slopes)


def avoiding(frozen: Frozen, layer: str, unit: Index) -> Outputs:
    """The sum of the weights of the awake paths to each output that miss a unit.

    A path is awake if every gate on it is open. The sum is what the frozen network would output if
    the unit's pre-activation were 0. The paper writes it σ_out^{W∖j}.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.
        layer: The layer's name.
        unit: The unit's index in that layer.

    Returns:
        The sums, in the shape of the outputs.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): 3.0, ("a", "y"): 5.0, ("x", "y"): 1.0})
    >>> dg.paths.avoiding(graph, "a", 0).item()  # only the edge from x to y is left
    2.0

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Lemma 2.
    """
    held = _hold(frozen, layer, unit)
    return held.outputs_with(keep=jnp.arange(held.layer.units) != unit)


def backpropagated_error(
    frozen: Frozen, error: Error, y: Targets, layer: str, unit: Index | None = None
) -> Array:
    """The derivative δ of each example's own error in a unit's pre-activation.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.
        error: A function (outputs, y) -> one loss for each example, convex in the outputs.
        y: The targets for the frozen batch.
        layer: The layer's name.
        unit: The unit's index in that layer. With None, all units are given, on a further last
            axis.

    Returns:
        Derivatives of shape [batch, positions]. A dense unit has one position.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): 3.0, ("a", "y"): 5.0, ("x", "y"): 1.0})
    >>> delta = lambda y: dg.paths.backpropagated_error(graph, dg.errors.squared, y, "a", 0)
    >>> jax.jit(delta)(jnp.array([31.0])).tolist()  # 2 * (32 - 31) * 5
    [[10.0]]

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Lemma 2.
    """
    held = _hold(frozen, layer, unit)
    deltas = jax.grad(lambda nudge: jnp.sum(error(held.outputs_with(nudge=nudge), y)))
    return _of_unit(deltas(held.zeros()), unit)


def influence_and_residue(frozen: Frozen, y: Array, layer: str, unit: Index) -> tuple[Array, Array]:
    """Write the squared error as a regression problem for one dense unit.

    With the gates held fixed, the error is influence (z - residue)², where z is the unit's
    pre-activation. So the residue is the unit's own target, and the influence is how much that
    target matters. With several outputs this holds up to a constant.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.
        y: One target for each output.
        layer: The layer's name.
        unit: The unit's index in that layer.

    Returns:
        (influence, residue), each of shape [batch]. Where the influence is 0, as it is for a
        sleeping unit, the residue is given as 0.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): 3.0, ("a", "y"): 5.0, ("x", "y"): 1.0})
    >>> regression = jax.jit(lambda y: dg.paths.influence_and_residue(graph, y, "a", 0))
    >>> influence, residue = regression(jnp.array([22.0]))  # the error is (5 z + 2 - 22)²
    >>> influence.item(), round(residue.item(), 3)
    (25.0, 4.0)

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Example 2.
    """
    reach, rest = onward(frozen, layer, unit), avoiding(frozen, layer, unit)
    if not hasattr(reach, "shape") or reach.shape[1] != 1 or jnp.size(y) != rest.size:
        raise ValueError(
            f"Influence and residue need a unit with one component an example, one array of "
            f"outputs and a target for each, but layer {layer!r} has onward sums of shape "
            f"{jax.tree.map(jnp.shape, reach)} and the targets have shape {jnp.shape(y)}."
        )
    reach, missing = reach.reshape(len(rest), -1), jnp.reshape(y, rest.shape) - rest
    influence = jnp.sum(reach**2, axis=1)
    pull = jnp.sum(reach * missing.reshape(reach.shape), axis=1)
    return influence, pull / jnp.where(influence > 0, influence, 1)
