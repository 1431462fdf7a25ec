"""Blum and Mansour's (2007) reduction from swap regret to external regret."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames.players.corners import corner_losses, mixture_of, point_of
from deepgames.units.player import Player, vector_player
from deepgames.units.sums import Sum, inner, times
from deepgames.units.trees import OptState


class SwapState(NamedTuple):
    learners: OptState  # one for each corner
    advice: Array  # row i is learner i's mixture
    mixture: Array
    swaps: Sum  # entry (i, j) is Σ p_i (loss_i - loss_j)
    drift: Sum  # what the mixture lost by being stationary only to rounding


def _stationary(chain: Array, guess: Array) -> Array:
    """By powers of the lazy chain: no LAPACK, and no trouble with periodic or reducible chains."""
    tolerance = 8 * jnp.finfo(guess.dtype).eps

    def moving(p: Array) -> Array:
        return jnp.sum(jnp.abs(times(p, chain) - p)) > tolerance

    def normalised(values: Array) -> Array:
        return values / jnp.sum(values, axis=-1, keepdims=True)

    def creep(carry: PyTree[Array]) -> PyTree[Array]:
        return normalised(times(carry[0], lazy)), carry[1] + 1

    def leap(carry: PyTree[Array]) -> PyTree[Array]:
        power = normalised(times(carry[2], carry[2]))
        return normalised(times(carry[0], power)), carry[1] + 1, power

    lazy = (chain + jnp.eye(len(chain), dtype=chain.dtype)) / 2
    # Stepping k times costs as much as squaring once, and is usually enough.
    p, _ = jax.lax.while_loop(lambda c: moving(c[0]) & (c[1] < len(chain)), creep, (guess, 0))
    return jax.lax.while_loop(lambda c: moving(c[0]) & (c[1] < 60), leap, (p, 0, lazy))[0]


def blum_mansour(player: Player) -> Player:
    """Turn a player over corners into one with no swap regret.

    Swap regret asks what would have been gained by replacing each corner with another. One copy of
    the player runs for each corner, and is shown the losses times that corner's weight. The play is
    the stationary mixture of the copies' advice. Swap regret is at most the sum of the copies'
    bounds. With k corners, which is 2d on the L1 ball, it holds about 4k² numbers.

    Args:
        player: a kind of `regret_matching`, or `exponential_weights`, already given its set.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> import deepgames as dg
    >>> blum_mansour(dg.players.regret_matching(dg.Simplex())).bound_on
    'swap'

    Reference: Blum and Mansour, "From External to Internal Regret", 2007.
    """
    rule: Any = getattr(player, "rule", None)
    if rule is None or player.within is None:
        raise ValueError(
            "blum_mansour takes a player over corners: a regret_matching variant or "
            "exponential_weights, already given its set."
        )
    within = player.within

    def start(w: Array) -> SwapState:
        mixture = jnp.concatenate(mixture_of(within, w))
        advice = jnp.tile(mixture, (len(mixture), 1))
        sums = Sum.zeros(advice.shape, w.dtype), Sum.zeros((), w.dtype)
        return SwapState(jax.vmap(rule.start)((advice,)), advice, mixture, *sums)

    def move(g: Array, state: SwapState, w: Array) -> tuple[Array, SwapState]:
        parts = corner_losses(within, g)
        losses = jnp.concatenate(parts)
        shown = jnp.outer(state.mixture, losses)
        expected = jnp.sum(shown * state.advice, axis=1)
        learners = jax.vmap(rule.learn)(state.learners, (shown,), expected)
        (masses,) = jax.vmap(rule.masses)(learners)
        mass = jnp.sum(masses, axis=1, keepdims=True)
        advice = jnp.where(mass == 0, state.advice, masses / jnp.where(mass == 0, 1, mass))
        mixture = _stationary(advice, state.mixture)
        swaps = state.swaps.add(jnp.diagonal(shown)[:, None] - shown)
        drift = state.drift.add(inner(state.mixture, losses) - jnp.sum(expected))
        play = point_of(within, tuple(jnp.split(mixture, len(parts))))
        return play - w, SwapState(learners, advice, mixture, swaps, drift)

    def bound(state: SwapState, _: Array) -> Array:
        return jnp.sum(jax.vmap(rule.bound)(state.learners)) + state.drift.value

    return vector_player(
        start,
        move,
        within,
        bound=None if rule.bound is None else bound,
        bound_on="swap",
        measured=lambda state, _: jnp.sum(jnp.max(state.swaps.value, axis=1)),
    )
