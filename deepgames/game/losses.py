"""Players' losses in the two path-sum games (Balduzzi 2015, Definition 5), on any model.

With the gates held fixed, the outputs are affine in one player's weights, so they equal their own
linearisation. PS-Pred is the error of those outputs, and PS-Grad is that error's tangent.
`apply(params, x)` must be deterministic and forward-differentiable.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from deepgames.game.batches import one_loss_an_example
from deepgames.units.layout import Layout, Matrix, check_unit, roster
from deepgames.units.sums import inner
from deepgames.units.trees import Apply, Batch, Error, Index, Params, batch_size

Which = Literal["pred", "grad"]


class _Losses:
    def __init__(
        self,
        apply: Apply,
        error: Error,
        params: Params,
        batch: Batch,
        game: Which,
        layout: Layout | None,
    ) -> None:
        if game not in ("pred", "grad"):
            raise ValueError(f"game must be 'pred' or 'grad', but got {game!r}.")
        x, y = batch
        self.game, self.layers = game, roster(params, layout=layout)
        self.weights = self.layers.split(params)
        self.outputs = lambda changed: apply(self.layers.join(self.weights | changed), x)
        examples = batch_size(x)
        self.mean = lambda outputs: jnp.mean(one_loss_an_example(error, outputs, y, examples))

    def layer_loss(self, layer: str) -> Callable[[Matrix], Array]:
        played = self.weights[self.layers.layer(layer).name]
        if self.game == "grad":
            g = jax.grad(lambda w: self.mean(self.outputs({layer: w})))(played)
            return lambda w: jnp.sum(g * _shaped(w, played.shape, layer))
        outputs, push = jax.linearize(lambda w: self.outputs({layer: w}), played)

        def loss(w: Matrix) -> Array:
            change = push(_shaped(w, played.shape, layer).astype(played.dtype) - played)
            return self.mean(jax.tree.map(jnp.add, outputs, change))

        return loss

    def unit_loss(self, layer: str) -> Callable[[Index, Array], Array]:
        loss, played = self.layer_loss(layer), self.weights[layer]
        others = played if self.game == "pred" else jnp.zeros_like(played)
        return lambda unit, w: loss(others.at[:, unit].set(_shaped(w, played.shape[:1], layer)))


def _shaped(w: ArrayLike, shape: tuple[int, ...], layer: str) -> Array:
    w = jnp.asarray(w)
    if w.shape != shape:
        raise ValueError(
            f"Layer {layer!r} needs weights of shape {shape}, bias last, but got shape {w.shape}."
        )
    return w


def unit_loss(
    apply: Apply,
    error: Error,
    params: Params,
    batch: Batch,
    layer: str,
    unit: Index,
    *,
    game: Which = "pred",
    layout: Layout | None = None,
) -> Callable[[Array], Array]:
    """One unit's loss on a batch, as a convex function of its own weights.

    All other units and all gates are held as they are at `params`, so no unit wakes or falls asleep
    when the weights change.

    Args:
        apply: The model, as a deterministic, forward-differentiable function (params, x) ->
            outputs.
        error: A function (outputs, y) -> one loss for each example, convex in the outputs.
        params: The model's weights.
        batch: The pair (x, y) of inputs and targets.
        layer: The layer's name.
        unit: The unit's index in that layer.
        game: "pred" for PS-Pred, the mean error with the gates held fixed. "grad" for PS-Grad, its
            linearisation <g, w>, where g is the gradient at `params`.
        layout: Which axes of each layer count its units, as for `dg.roster`.

    Returns:
        A function from the unit's flat vector of weights, bias last, to its loss.

    >>> import deepgames as dg
    >>> apply = lambda params, x: jax.nn.relu(x @ params["a"]["kernel"])
    >>> params = {"a": {"kernel": jnp.ones((1, 1))}}
    >>> batch = jnp.ones((1, 1)), jnp.zeros(1)
    >>> loss = dg.unit_loss(apply, dg.errors.squared, params, batch, "a", 0)
    >>> loss(jnp.array([-3.0])).item()  # the rectifier stays open, so the output is -3
    9.0

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definition 5.
    """
    losses = _Losses(apply, error, params, batch, game, layout)
    check_unit(layer, unit, losses.layers.layer(layer).units)
    loss = losses.unit_loss(layer)
    return lambda w: loss(unit, w)


def layer_loss(
    apply: Apply,
    error: Error,
    params: Params,
    batch: Batch,
    layer: str,
    *,
    game: Which = "pred",
    layout: Layout | None = None,
) -> Callable[[Matrix], Array]:
    """A whole layer's loss on a batch, as a convex function of its matrix of weights.

    The layer counts as one player. The other layers and all gates are held as they are at `params`.

    Args:
        apply: The model, as a deterministic, forward-differentiable function (params, x) ->
            outputs.
        error: A function (outputs, y) -> one loss for each example, convex in the outputs.
        params: The model's weights.
        batch: The pair (x, y) of inputs and targets.
        layer: The layer's name.
        game: "pred" for PS-Pred, the mean error with the gates held fixed. "grad" for PS-Grad, its
            linearisation <g, w>, where g is the gradient at `params`.
        layout: Which axes of each layer count its units, as for `dg.roster`.

    Returns:
        A function from a matrix [d, units], with a column for each unit and biases last, to the
        loss.

    >>> import deepgames as dg
    >>> apply = lambda params, x: jax.nn.relu(x @ params["a"]["kernel"])
    >>> params = {"a": {"kernel": jnp.ones((1, 1))}}
    >>> batch = jnp.ones((1, 1)), jnp.zeros(1)
    >>> loss = dg.layer_loss(apply, dg.errors.squared, params, batch, "a")
    >>> loss(jnp.array([[-3.0]])).item()
    9.0

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definition 5.
    """
    return _Losses(apply, error, params, batch, game, layout).layer_loss(layer)


def unit_losses(
    apply: Apply,
    error: Error,
    params: Params,
    batch: Batch,
    deviations: Params,
    *,
    game: Which = "pred",
    layout: Layout | None = None,
) -> dict[str, Array]:
    """Each unit's loss if it alone changed to other weights, with all gates held fixed.

    PS-Grad costs one backward pass in all, and PS-Pred a linearised pass for each unit.

    Args:
        apply: The model, as a deterministic, forward-differentiable function (params, x) ->
            outputs.
        error: A function (outputs, y) -> one loss for each example, convex in the outputs.
        params: The model's weights.
        batch: The pair (x, y) of inputs and targets.
        deviations: A tree like `params`, with the weights that each unit changes to.
        game: "pred" for PS-Pred, the mean error with the gates held fixed. "grad" for PS-Grad, its
            linearisation <g, w>, where g is the gradient at `params`.
        layout: Which axes of each layer count its units, as for `dg.roster`.

    Returns:
        {layer: a loss for each unit}.

    >>> import deepgames as dg
    >>> apply = lambda params, x: jax.nn.relu(x @ params["a"]["kernel"])
    >>> params = {"a": {"kernel": jnp.ones((1, 1))}}
    >>> batch, other = (jnp.ones((1, 1)), jnp.zeros(1)), {"a": {"kernel": jnp.array([[-3.0]])}}
    >>> losses = jax.jit(lambda w: dg.unit_losses(apply, dg.errors.squared, params, batch, w))
    >>> losses(other)["a"].tolist()
    [9.0]

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definition 5.
    """
    losses = _Losses(apply, error, params, batch, game, layout)
    tried = losses.layers.split(deviations)
    if game == "grad":
        grads = jax.grad(lambda weights: losses.mean(losses.outputs(weights)))(losses.weights)
        return {name: inner(grads[name], tried[name]) for name in tried}

    def by_unit(layer: str) -> Array:
        loss, columns = losses.unit_loss(layer), tried[layer].T
        return jax.lax.map(lambda a: loss(*a), (jnp.arange(len(columns)), columns), batch_size=8)

    return {name: by_unit(name) for name in tried}
