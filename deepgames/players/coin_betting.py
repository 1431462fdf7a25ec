"""Coin betting: a player with no learning rate."""

from typing import NamedTuple

import jax.numpy as jnp
import optax.contrib
from jax import Array

from deepgames.units.player import Player, vector_player
from deepgames.units.sets import ActionSet, is_outside, norm
from deepgames.units.sums import inner
from deepgames.units.trees import OptState


class CoinState(NamedTuple):
    bet: Array  # which may lie outside the set
    bettor: OptState


def coin_betting(within: ActionSet | None = None) -> Player:
    """A player with no learning rate, which bets on the sign of each weight's next gradient.

    The bettor is optax's COCOB. In a set, the play is the projection of the bet, and the bettor is
    not shown the part of a gradient that would take the bet further out. The play then has no more
    regret than the bets. No bound is stated, as this form of COCOB estimates the gradients' range
    as it goes.

    Args:
        within: the action set to stay in, if any.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> import jax
    >>> player, w = coin_betting(), jnp.array([0.0])
    >>> update, _ = jax.jit(player.update)(jnp.array([5.0]), player.init(w), w)
    >>> [round(v, 3) for v in (w + update).tolist()]
    [-0.01]

    References: Orabona and Tommasi, "Training Deep Networks without Learning Rates Through Coin
    Betting", 2017; Cutkosky, "Parameter-free, Dynamic, and Strongly-Adaptive Online Learning",
    2020.
    """
    bettor = optax.contrib.cocob()

    def start(w: Array) -> CoinState:
        return CoinState(w, bettor.init(w))

    def move(g: Array, state: CoinState, w: Array) -> tuple[Array, CoinState]:
        if within is not None:
            beyond = state.bet - within.project(state.bet)
            outward = jnp.where(is_outside(within, state.bet), beyond / norm(beyond), 0)
            g = g - jnp.minimum(inner(g, outward), 0) * outward
        change, after = bettor.update(g, state.bettor, state.bet)
        bet = state.bet + change
        play = bet if within is None else within.project(bet)
        return play - w, CoinState(bet, after)

    return vector_player(start, move, within, metric="own")
