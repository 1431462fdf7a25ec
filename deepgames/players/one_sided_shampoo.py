"""One-sided Shampoo, also called ASGO: the relative of NProp that has a bound for a whole layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.players.curvature import eigh
from deepgames.players.metric_projection import project_in_metric
from deepgames.units.checks import require_positive
from deepgames.units.description import Description
from deepgames.units.layout import Matrix
from deepgames.units.player import Player
from deepgames.units.scopes import layer_player
from deepgames.units.sets import ActionSet, require_set
from deepgames.units.sums import Sum, times, wide


class ShampooState(NamedTuple):
    moment: Sum  # Σ G Gᵀ
    trace: Array  # of H


def one_sided_shampoo(
    learning_rate: float, epsilon: float = 1e-8, within: ActionSet | None = None
) -> Player:
    """A layer's matrix W steps by -η H⁻¹G, where G is its gradient and H = (εI + Σ G Gᵀ)^½.

    Take any fixed matrix U whose columns are in the set, and let D be the largest spectral norm of
    W - U in any round. Then the total regret of the layer's units together, against U, is at most
    (D²/(2η) + η) tr H. One unit's regret has the same bound, with the set's diameter as D. The
    state's `trace` is tr H. Finding H takes an eigendecomposition in every round, so this is for
    small layers and for studying the bound. `nprop_spectral` is its fast relative, with no bound.

    Args:
        learning_rate: the rate η.
        epsilon: the starting curvature ε.
        within: the action set of each unit, if any. It projects in the norm of H.

    Returns:
        A player with the scope of `per_layer`. It also takes a tree of parameters directly.

    >>> player, params = one_sided_shampoo(1.0, epsilon=7.0), {"kernel": jnp.ones((1, 2))}
    >>> updates, _ = jax.jit(lambda: player.update(params, player.init(params), params))()
    >>> [round(v, 3) for v in updates["kernel"][0].tolist()]
    [-0.333, -0.333]

    References: Xie et al., "Structured Preconditioners in Adaptive Optimization: A Unified
    Analysis", 2025; An et al., "ASGO: Adaptive Structured Gradient Optimization", 2025.
    """
    require_positive("learning_rate", learning_rate)
    require_positive("epsilon", epsilon)
    if within is not None:
        require_set(within)

    def init(w: Matrix) -> ShampooState:
        d, dtype = len(w), wide(w.dtype)
        return ShampooState(Sum.zeros((d, d), dtype), jnp.asarray(d * epsilon**0.5, dtype))

    def update(
        g: Matrix, state: ShampooState, w: Matrix | None = None, *, awake: Array
    ) -> tuple[Matrix, ShampooState]:
        if w is None:
            raise ValueError("This player needs its weights: call update(grads, state, params).")
        g = jnp.where(awake, g, 0).astype(state.trace.dtype)
        moment = state.moment.add(times(g, g.T))
        values, vectors = eigh(moment.value)
        # Rounding must never outweigh ε. This floor only grows, so the bound's proof still holds.
        floor = jnp.maximum(epsilon, 4 * jnp.finfo(g.dtype).eps * jnp.trace(moment.value))
        roots = jnp.sqrt(jnp.maximum(values, 0) + floor)
        half = vectors / jnp.sqrt(roots)  # its product with its transpose is H⁻¹
        step = -learning_rate * times(half, times(half.T, g))
        if within is not None:
            products = (lambda v: times(half, v)), (lambda v: times(half.T, v))
            project = jax.vmap(lambda v: project_in_metric(within, v, lambda _: products), 1, 1)
            step = project(w + step) - w
        return step, ShampooState(moment, jnp.sum(roots))

    about = Description(within=within, metric="own", ignores_sleepers=True)
    return layer_player(optax.GradientTransformation(init, update), about)
