"""Optimistic gradient descent (Chiang et al. 2012; Rakhlin and Sridharan 2013)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from deepgames.players.ogd import projected_step
from deepgames.units.checks import require_positive
from deepgames.units.player import Player, vector_player
from deepgames.units.sets import ActionSet
from deepgames.units.sums import Sum, inner


class OptimisticState(NamedTuple):
    anchor: Array
    last_gradient: Array
    surprises: Sum


def optimistic_ogd(learning_rate: float, within: ActionSet | None = None) -> Player:
    """Gradient descent that steps twice, as if the same gradient would come again.

    An anchor z takes the ordinary projected step, and the play is one more such step from z. In a
    set of diameter D, total regret is at most D²/(2η) + (η/2) Σ ‖g_t - g_{t-1}‖², with g_0 = 0,
    which is small if gradients change slowly. optax's optimistic descent has no projected anchor,
    and the bound needs one.

    Args:
        learning_rate: the rate η.
        within: the action set to stay in. With none, it does not project and has no bound.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> import jax
    >>> player, w = optimistic_ogd(0.5), jnp.array([3.0])
    >>> update, _ = jax.jit(player.update)(jnp.array([1.0]), player.init(w), w)
    >>> [round(v, 3) for v in (w + update).tolist()]
    [2.0]

    Reference: Rakhlin and Sridharan, "Online Learning with Predictable Sequences", 2013.
    """
    require_positive("learning_rate", learning_rate)

    def start(w: Array) -> OptimisticState:
        return OptimisticState(w, jnp.zeros_like(w), Sum.zeros((), w.dtype))

    def move(g: Array, state: OptimisticState, w: Array) -> tuple[Array, OptimisticState]:
        anchor = state.anchor + projected_step(within, state.anchor, -learning_rate * g)
        play = anchor - learning_rate * g
        surprise = g - state.last_gradient
        after = OptimisticState(anchor, g, state.surprises.add(inner(surprise, surprise)))
        return (play if within is None else within.project(play)) - w, after

    def bound(state: OptimisticState, w: Array) -> Array:
        assert within is not None
        distance = within.diameter(w.size) ** 2 / learning_rate
        return (distance + learning_rate * state.surprises.value) / 2

    return vector_player(start, move, within, bound=None if within is None else bound)
