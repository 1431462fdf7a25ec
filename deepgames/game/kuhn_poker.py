"""Kuhn poker between two small policy networks, with its exploitability computed exactly.

Each player stakes 1 and is dealt one of three cards. The first checks or bets 1. The second answers
a bet by calling or folding, and a check by checking or betting, after which the first calls or
folds. If nobody folds, the higher card wins. At equilibrium the first player loses 1/18 a hand.

Reference: Kuhn, "A Simplified Two-Person Poker", 1950.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames.units.checks import require_count, unknown
from deepgames.units.trees import Params

# For each player, an array [2, cards] of probabilities: that it bets, and that it calls. For the
# first, the latter is the probability of checking and then calling. The payoff is linear in each
# player's array (the "sequence form"), so the mean of past plans is the policy that theory means.
Plans = dict[str, Array]
# What a network is shown in each of its six situations: its card, and whether it faces a bet.
SITUATIONS = np.array([[*np.eye(3)[card], bet] for bet in (-1, 1) for card in range(3)], np.float32)
# From a network's output to a probability. Near 0 or 1 a sigmoid is so flat that a player hardly
# ever takes a move up again. Descent through a sine follows the replicator dynamics, which do.
LINKS = {"sine": lambda x: (1 + jnp.sin(x / 2)) / 2, "sigmoid": nn.sigmoid}


def plans_of(first: Array, second: Array) -> Plans:
    """From each player's probabilities [2, cards] of betting, and of calling if it faces a bet."""
    return {"first": jnp.stack([first[0], (1 - first[0]) * first[1]]), "second": second}


def value(plans: Plans) -> Array:
    """What the first player expects to win in a hand. A row is its card, a column the other's."""
    (bets, calls), (other_bets, other_calls) = plans["first"][..., None], plans["second"]
    showdown = np.sign(np.arange(3)[:, None] - np.arange(3))
    wins = (
        bets * (other_calls * 2 * showdown + (1 - other_calls))
        + (1 - bets) * (1 - other_bets) * showdown
        + other_bets * (calls * 2 * showdown - (1 - bets - calls))
    )
    return jnp.sum(wins * abs(showdown)) / 6  # the six deals of different cards


def nash_conv(plans: Plans) -> Array:
    """The sum of what each player would gain by its best response. It is 0 only at equilibrium."""
    slopes = jax.grad(value)(plans)
    first, second = slopes["first"], -slopes["second"]
    # With each card, the first bets, or calls, or does neither. The second's choices are separate.
    best = jnp.sum(jnp.maximum(first.max(axis=0), 0)) + jnp.sum(jnp.maximum(second, 0))
    return best - jnp.sum(first * plans["first"]) - jnp.sum(second * plans["second"])


class Policy(nn.Module):
    width: int
    link: str

    @nn.compact
    def __call__(self, situations: Array) -> Array:
        hidden = nn.relu(nn.Dense(self.width, name="hidden")(situations))
        return LINKS[self.link](nn.Dense(1, name="out")(hidden)).reshape(2, 3)


def kuhn_poker(width: int = 16, link: str = "sine") -> dict[str, Any]:
    """The teams of the preset. A round's losses are the exact means over all deals and moves."""
    require_count("width", width)
    if link not in LINKS:
        raise ValueError(unknown("link", link, LINKS))
    network, teams = Policy(width, link), ("first", "second")

    def init(key: Array) -> Params:
        keys = zip(teams, jax.random.split(key), strict=True)
        return {team: network.init(its_key, SITUATIONS)["params"] for team, its_key in keys}

    def policy(params: Params) -> Plans:
        chances: Any = (network.apply({"params": params[team]}, SITUATIONS) for team in teams)
        return plans_of(*chances)

    def losses(params: Params, batch: None, key: Array) -> dict[str, Array]:
        won = value(policy(params))
        return {"first": -won, "second": won}

    def metrics(plans: Plans, batch: None, key: Array) -> dict[str, Array]:
        return {"nash_conv": nash_conv(plans), "value": value(plans)}

    return {"init": init, "losses": losses, "policy": policy, "metrics": metrics}
