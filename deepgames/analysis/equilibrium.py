"""Which correlated equilibria the play so far is close to (Balduzzi 2015, Theorem 1)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from deepgames.units.ledger import find_states, waking_regret
from deepgames.units.linear_maps import MomentsState, linear_regret
from deepgames.units.referee import Sets


class Equilibrium(NamedTuple):
    coarse: Array
    linear: Array | None


def equilibrium(state: Any, within: Sets = None) -> Equilibrium:
    """The ε for which the play is a coarse correlated equilibrium, and one against linear maps.

    `linear` counts constant maps too, and is None unless `track_linear_regret` tracks every
    layer. Both are exact for PS-Grad and for finite games, and upper bounds for PS-Pred and other
    convex losses. A dead network is in equilibrium, so read them beside the loss.
    """
    external = waking_regret(state, within)
    is_tracked = any(link.moments for link in find_states(state, MomentsState))
    linear = linear_regret(state, within) if is_tracked else {}
    coarse = jnp.concatenate(list(external.values()), axis=-1).max(axis=-1)
    if linear.keys() != external.keys():
        return Equilibrium(coarse, None)
    largest = jnp.concatenate(list(linear.values()), axis=-1).max(axis=-1)
    return Equilibrium(coarse, jnp.maximum(coarse, largest))
