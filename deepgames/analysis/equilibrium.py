"""Which correlated equilibria the play so far is close to (Balduzzi 2015, Theorem 1)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from deepgames.units.ledger import waking_regret
from deepgames.units.maps import MomentsState, linear_regret
from deepgames.units.referee import Sets
from deepgames.units.trees import Tracked, find_states


class Equilibrium(NamedTuple):
    coarse: Array
    linear: Array | None


def equilibrium(state: Tracked, within: Sets = None) -> Equilibrium:
    """How close the whole history of play is to a correlated equilibrium.

    Play is within ε of a coarse correlated equilibrium if no player could have lowered its mean
    loss, over the rounds in which it was awake, by more than ε with one fixed action. So ε is the
    largest regret of any player. A stricter ε also lets a player pass each of its actions through
    one linear map.

    Both are exact for linear losses: PS-Grad, which is a unit's linearised error <g, w>, and finite
    games. They are upper bounds for the error itself with gates held fixed (PS-Pred), and for other
    convex losses. A network whose units never wake is in equilibrium, so read them beside the loss.
    Where players sleep or take turns, each regret is about the play that its player met, so the ε
    need not hold for any one distribution of play.

    Args:
        state: A game's state, or an optax state that holds `dg.track_regret()`.
        within: The action set from which a player's other actions come, or {layer: set}. It
            defaults to the sets that the state tracks, as for `dg.waking_regret`.

    Returns:
        A named pair. `coarse` is the ε against fixed actions. `linear` is the ε against both those
        and linear maps, and is None unless `dg.track_linear_regret()` tracks every layer.

    >>> import jax
    >>> import deepgames as dg
    >>> tracker, params = dg.track_regret(within=dg.Box(1.0)), {"w": jnp.zeros(1)}
    >>> _, state = jax.jit(tracker.update)({"w": jnp.array([2.0])}, tracker.init(params), params)
    >>> jax.jit(dg.equilibrium)(state).coarse.item()  # playing -1 would have lost 2 less
    2.0

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Theorem 1.
    """
    external = waking_regret(state, within)
    is_tracked = any(link.moments for link in find_states(state, MomentsState))
    linear = linear_regret(state, within) if is_tracked else {}
    coarse = jnp.concatenate(list(external.values()), axis=-1).max(axis=-1)
    if linear.keys() != external.keys():
        return Equilibrium(coarse, None)
    largest = jnp.concatenate(list(linear.values()), axis=-1).max(axis=-1)
    return Equilibrium(coarse, jnp.maximum(coarse, largest))
