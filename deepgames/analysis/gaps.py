"""How far weights are from equilibrium: KKT gaps, Nash gaps and the zannis' gap."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from deepgames._xla.compiling import is_brief, quick_jit
from deepgames.analysis.products import (
    chunk_size,
    chunk_table,
    chunks,
    count_examples,
    count_outputs,
    example_losses,
)
from deepgames.analysis.responses import Radii, Responses, outside, squared_reach
from deepgames.analysis.search import Bracket, Goal, check_effort, warn_if_not_convex
from deepgames.game.zannis import zanni_utilities
from deepgames.network.frozen import Frozen
from deepgames.units.checks import is_traced, unknown
from deepgames.units.layout import Layout, Roster, by_layer, check_unit, roster
from deepgames.units.ledger import support_by_unit
from deepgames.units.referee import Sets, sets_by_layer
from deepgames.units.sums import inner, wide
from deepgames.units.trees import Apply, Batch, Error, Params, Penalty, Updates, batch_size

TOGETHER = "layer"  # in place of a list of units: the layer as one player
Units = str | Sequence[int] | ArrayLike | None  # of one layer: "all", "layer" or indices


def kkt_gap(
    grads: Updates,
    params: Params,
    within: Sets,
    *,
    radii: Radii = None,
    layout: Layout | None = None,
) -> dict[str, Array]:
    """How far each unit is from the first-order (KKT) conditions for a minimum in its set.

    The gap is the largest <g, w - u> over u in the unit's action set, where w is its weights and g
    its gradient. It is 0 exactly when no direction within the set goes downhill. With the gradient
    over all the data, it is an upper bound on `nash_gap`.

    Args:
        grads: The gradient of the mean error over all the data, as from `full_gradient`.
        params: The model's weights.
        within: The action set, which holds the weights that a unit may choose, or {layer: set}, or
            None.
        radii: {layer: a radius for each unit}, for layers with no action set. Such a unit is
            compared with the L2 ball through its weights, or with the ball of this radius if that
            is larger.
        layout: Which axes of each layer count its units, as for `dg.roster`.

    Returns:
        {layer: a gap for each unit}. It is NaN for a unit outside its set.

    >>> import deepgames as dg
    >>> grads, params = {"w": jnp.array([1.0, 0.0])}, {"w": jnp.array([0.5, 0.0])}
    >>> jax.jit(dg.kkt_gap)(grads, params, dg.Box(1.0))["w"].item()
    1.5

    Reference: Zinkevich and Schuurmans, "Formalizing Anthropomorphism: A Study in Deep Neural
    Networks", 2017.
    """
    layers = roster(params, layout=layout)
    gradients, weights, gaps = layers.split(grads), layers.split(params), {}
    for name, chosen in sets_by_layer(within, layers).items():
        g, w = gradients[name], weights[name]
        gap = inner(g, w) + support_by_unit(chosen, -g, squared_reach(w, radii, name))
        gaps[name] = jnp.where(outside(chosen, w), jnp.nan, jnp.maximum(gap, 0))
    return gaps


def full_gradient(
    apply: Apply, error: Error, params: Params, data: Batch, *, chunk: int = 1000
) -> Updates:
    """The gradient of the mean error over a whole data set, in one pass.

    It may be called under `jit`, `vmap` or `grad`. Outside them, only a chunk of the data at a time
    is put on the device.

    Args:
        apply: The model, as a function (params, x) -> outputs.
        error: A function (outputs, y) -> one loss for each example, convex in the outputs.
        params: The model's weights.
        data: The pair (x, y) of all inputs and targets.
        chunk: The largest number of examples in one pass through the model.

    Returns:
        A tree shaped like `params`.

    >>> import deepgames as dg
    >>> apply, params = lambda params, x: x * params["w"], {"w": jnp.ones(1)}
    >>> data = jnp.array([[1.0], [2.0]]), jnp.zeros(2)
    >>> dg.full_gradient(apply, dg.errors.squared, params, data)["w"].tolist()
    [5.0]
    """
    outputs = count_outputs(apply, params, data)
    chunk, examples = chunk_size(chunk, outputs), count_examples(data)

    @jax.grad
    def gradient(params: Params, batch: Batch, shares: Array) -> Array:
        return jnp.sum(shares * example_losses(apply, error, params, batch))

    def add_chunk(total: Updates, part: PyTree[Array]) -> tuple[Updates, None]:
        rows, shares = part
        batch = jax.tree.map(lambda values: jnp.asarray(values)[rows], data)
        return jax.tree.map(lambda a, b: a + b, total, gradient(params, batch, shares)), None

    with jax.default_matmul_precision("highest"):
        # Under `jit`, even constants are traced.
        if is_traced((params, data, jax.device_put(0))):
            total = jax.tree.map(lambda w: jnp.zeros(w.shape, wide(w.dtype)), params)
            total = jax.lax.scan(add_chunk, total, chunk_table(examples, chunk))[0]
            return jax.tree.map(lambda g, w: g.astype(w.dtype), total, params)
        compiled = quick_jit(gradient, brief=is_brief(data, examples * outputs))
        total = jax.tree.map(lambda w: np.zeros(w.shape), params)
        for batch, shares in chunks(data, chunk):
            total = jax.tree.map(np.add, total, jax.device_get(compiled(params, batch, shares)))
    return jax.tree.map(lambda g, w: jax.device_put(np.asarray(g, w.dtype)), total, params)


def chosen_units(
    units: Units | Mapping[str, Units], layers: Roster
) -> dict[str, tuple[np.ndarray, bool]]:
    """{layer: (unit indices, as one player)} from None or {layer: "all", "layer" or indices}."""
    chosen = {}
    for name, choice in by_layer("all" if units is None else units, layers, "units").items():
        if isinstance(choice, str):
            if choice not in ("all", TOGETHER):
                raise ValueError(unknown("choice of units", choice, ["all", TOGETHER]))
            chosen[name] = np.arange(layers[name].units), choice == TOGETHER
        elif choice is not None and np.size(choice):
            indices = np.atleast_1d(choice)
            for unit in indices.tolist():
                check_unit(name, unit, layers[name].units)
            if len(set(indices.tolist())) < len(indices):
                raise ValueError(f"units: layer {name!r} lists a unit twice, in {choice}.")
            chosen[name] = indices, False
    return chosen


def nash_gap(
    apply: Apply,
    error: Error,
    params: Params,
    data: Batch,
    within: Sets,
    *,
    units: Units | Mapping[str, Units] = None,
    penalty: Penalty | Mapping[str, Penalty | None] | None = None,
    radii: Radii = None,
    layout: Layout | None = None,
    iterations: int = 1000,
    tolerance: float = 1e-3,
    chunk: int = 1000,
) -> dict[str, Bracket]:
    """How much each unit could lower the mean error by changing only its own weights.

    The other units and all gates are held fixed, which makes the error convex in the unit's
    weights. That loss is called PS-Pred, and its minimiser is the unit's best response. If every
    gap is 0, the weights are a Nash equilibrium. A solver finds each gap as a bracket: a lower and
    an upper bound, which hold wherever it stops. A dense layer's units are solved many at once.
    Any other takes Jacobian-vector products, so each step is a pass over the data for one unit.

    Args:
        apply: The model, as a function (params, x) -> outputs. No example may affect another's
            outputs, as is so for a model in evaluation mode.
        error: A function (outputs, y) -> one loss for each example, convex in the outputs.
        params: The model's weights.
        data: The pair (x, y) of all inputs and targets.
        within: The action set, which holds the weights that a unit may choose, or {layer: set}, or
            None.
        units: Which units to solve for: {layer: indices, "all", or "layer" for the layer as one
            player}. It defaults to all units.
        penalty: A convex function of a unit's weights that is added to its loss, or {layer:
            function}.
        radii: {layer: a radius for each unit}, for layers with no action set. Such a unit is
            compared with the L2 ball through its weights, or with the ball of this radius if that
            is larger.
        layout: Which axes of each layer count its units, as for `dg.roster`.
        iterations: The limit on the solver's steps in each solve.
        tolerance: The relative width at which a bracket counts as closed.
        chunk: The largest number of examples in one pass through the model.

    Returns:
        {layer: `Bracket`}. For each of its `units`, the gap is from `lower` to `upper`, which are
        NaN for a unit outside its set. `closed` says that they agree to the tolerance, or to
        rounding. `weights` has a column for each unit, which attains the lower end. `holds` is
        "proved" for a built-in error with no penalty, and otherwise "if convex". If the loss is
        seen not to be convex, it is "lower end only", `reason` says why, and `upper` is infinite.

    >>> import deepgames as dg
    >>> apply = lambda params, x: jax.nn.relu(x @ params["a"]["kernel"])
    >>> params = {"a": {"kernel": jnp.ones((1, 1))}}
    >>> data = jnp.ones((1, 1)), jnp.array([-1.0])
    >>> gap = dg.nash_gap(apply, dg.errors.squared, params, data, None)["a"]
    >>> round(gap.lower.item(), 2), round(gap.upper.item(), 2), gap.weights.tolist()
    (4.0, 4.0, [[-1.0]])

    Reference: Zinkevich and Schuurmans, "Formalizing Anthropomorphism: A Study in Deep Neural
    Networks", 2017.
    """
    check_effort(iterations, tolerance)
    responses = Responses(
        apply, error, params, data, within, penalty=penalty, radii=radii, layout=layout, chunk=chunk
    )
    gaps = {
        name: responses.solve(name, indices, Goal(iterations, tolerance), together=together)
        for name, (indices, together) in chosen_units(units, responses.layers).items()
    }
    warn_if_not_convex(gaps)
    return jax.device_put(gaps)


def true_gain(
    apply: Apply,
    error: Error,
    params: Params,
    data: Batch,
    responses: Mapping[str, Bracket],
    *,
    layout: Layout | None = None,
    chunk: int = 1000,
) -> dict[str, Array]:
    """How far the network's real mean error falls if a unit plays its best response.

    `nash_gap` finds each unit's best weights with the gates held fixed. This tries them, one
    response at a time, in the real network, where gates open and shut. It costs a pass over the
    data for each response, and counts no penalty.

    Args:
        apply: The model, as a function (params, x) -> outputs.
        error: A function (outputs, y) -> one loss for each example, convex in the outputs.
        params: The model's weights.
        data: The pair (x, y) of all inputs and targets.
        responses: The result of `nash_gap`.
        layout: Which axes of each layer count its units, as for `dg.roster`.
        chunk: The largest number of examples in one pass through the model.

    Returns:
        {layer: the fall in error for each response}. A fall can be negative.

    Here the best response shuts the rectifier, so it gains less than the Nash gap of 4:

    >>> import deepgames as dg
    >>> apply = lambda params, x: jax.nn.relu(x @ params["a"]["kernel"])
    >>> params = {"a": {"kernel": jnp.ones((1, 1))}}
    >>> problem = apply, dg.errors.squared, params, (jnp.ones((1, 1)), jnp.array([-1.0]))
    >>> dg.true_gain(*problem, dg.nash_gap(*problem, None))["a"].tolist()
    [3.0]
    """
    tried = Responses(apply, error, params, data, layout=layout, chunk=chunk)
    return {name: jax.device_put(tried.true_falls(name, best)) for name, best in responses.items()}


def zanni_gap(frozen: Frozen) -> dict[str, Array]:
    """How far the moves recorded for each layer's gates are from their best responses.

    A zanni is a gate seen as a player. It plays a slope and an offset for each example, and its
    best response is the tangent of its nonlinearity. The gap is the squared distance between the
    two. It is 0 just after `dg.freeze`, and grows if the moves or the weights are then replaced.

    Args:
        frozen: A network with its gates' moves recorded, from `dg.freeze`.

    Returns:
        {layer: the gap}, summed over the layer's gates and averaged over the examples.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): -1.0}, rectifiers=["a"])
    >>> woken = graph.replace(params={"a": {"kernel": jnp.ones((1, 1))}})
    >>> jax.jit(dg.zanni_gap)(woken)["a"].item()  # it plays slope 0, and the tangent's is 1
    1.0

    Reference: Zinkevich and Schuurmans, "Formalizing Anthropomorphism: A Study in Deep Neural
    Networks", 2017.
    """
    examples = batch_size(frozen.x)
    return {
        name: -sum(jax.tree.leaves(utilities), jnp.zeros(())) / examples + 0.0
        for name, utilities in zanni_utilities(frozen).items()
    }
