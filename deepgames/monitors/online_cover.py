"""Online Cover: the practical form of Agarwal et al. (2014), "Taming the Monster"."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.monitors.interface import Choice, Context, Monitor, sample, scaling, with_bias
from deepgames.monitors.ridge_bandits import Ridge
from deepgames.units.checks import require, require_count, require_positive


class CoverState(NamedTuple):
    oracles: Ridge  # a cost model for each policy and arm, sharing one `root` as they see one x
    losses: Ridge  # a model of each arm's loss, which makes the estimates doubly robust
    rounds: Array


def online_cover(
    size: int = 4,
    exploration: float = 0.05,
    diversity: float = 0.1,
    ridge: float = 1.0,
    loss_range: Sequence[float] = (0, 1),
) -> Monitor:
    """Online Cover: a monitor that explores by following one of several differing policies.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. This one follows one of `size` policies at random, and gives each of the K
    arms a probability of at least μ = exploration min(1/K, 1/sqrt(K t)) at the t-th example.

    Each policy fits the arms' costs by ridge regression and picks the cheapest. An arm's cost is
    the doubly robust estimate of its loss (a prediction, corrected by the loss seen) less a bonus.
    The bonus is `diversity` μ divided by the probability that the earlier policies give that arm.
    The first policy has no bonus, and makes the greedy choice.

    Args:
        size: The number of policies.
        exploration: The scale of μ, above 0 and at most 1.
        diversity: The size of the bonus. Arms whose scaled loss is within this of the best are
            never given up, so at 1 the monitor explores for ever.
        ridge: The weight of the L2 penalty in the ridge regression.
        loss_range: The (low, high) losses that are mapped onto 0 and 1. Losses outside it are
            clipped, and NaN counts as the worst.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> features, losses = jnp.ones((50, 1)), jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
    >>> monitor = dg.monitors.online_cover(size=2)
    >>> history = dg.monitors.play(monitor, jax.random.key(0), features, losses)
    >>> history.choices.probabilities[-1].round().tolist()  # arm 1 has the lower loss
    [0.0, 1.0]

    Reference: Agarwal, Hsu, Kale, Langford, Li and Schapire, "Taming the Monster: A Fast and Simple
    Algorithm for Contextual Bandits", 2014.
    """
    require_count("size", size)
    require("exploration", exploration, lambda share: 0 < share <= 1, "above 0 and at most 1")
    require_positive("diversity", diversity)
    require_positive("ridge", ridge)
    scaled = scaling(loss_range)

    def init(arms: int, features: int) -> CoverState:
        oracles = Ridge.start(features + 1, ridge, (size, arms))
        losses = Ridge.for_each_arm(arms, features + 1, ridge)
        return CoverState(oracles, losses, jnp.zeros((), jnp.int32))

    def votes_and_floor(state: CoverState, x: Array) -> tuple[Array, Array]:
        costs = state.oracles.predict(x)
        arms = costs.shape[1]
        floor = exploration * jnp.minimum(1 / arms, 1 / jnp.sqrt(arms * (state.rounds + 1.0)))
        return jax.nn.one_hot(jnp.argmin(costs, axis=1), arms, dtype=x.dtype), floor

    def smoothed(shares: Array, floor: Array) -> Array:
        return (1 - shares.shape[-1] * floor) * shares + floor

    def choose(state: CoverState, context: Context, key: Array | None) -> Choice:
        votes, floor = votes_and_floor(state, with_bias(context))
        return sample(smoothed(votes.mean(axis=0), floor), key, jnp.argmax(votes[0]))

    def learn(state: CoverState, context: Context, choice: Choice, loss: Array) -> CoverState:
        x, arm = with_bias(context), choice.arm
        votes, floor = votes_and_floor(state, x)
        guess = jnp.clip(state.losses.predict(x), 0, 1)
        estimates = guess.at[arm].add((scaled(loss) - guess[arm]) / choice.probabilities[arm])
        earlier = (jnp.cumsum(votes, axis=0) - votes) / jnp.maximum(jnp.arange(size), 1)[:, None]
        bonus = (diversity * floor / smoothed(earlier, floor)).at[0].set(0)
        return CoverState(
            state.oracles.learn(x, estimates - bonus),
            state.losses.learn_arm(arm, x, scaled(loss)),
            optax.safe_increment(state.rounds),
        )

    return Monitor(init, choose, learn)
