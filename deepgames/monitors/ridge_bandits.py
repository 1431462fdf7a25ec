"""Monitors that fit each arm's reward, 1 less its scaled loss, by ridge regression.

It keeps a square root of the inverse covariance, so that rounding in float32 cannot stop that
matrix from being positive definite.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames.monitors.interface import (
    Choice,
    Context,
    Monitor,
    require_share,
    sample,
    scaling,
    with_bias,
)
from deepgames.units.checks import require, require_positive
from deepgames.units.sums import times


class Ridge(NamedTuple):
    weights: Array  # [*targets, d]
    root: Array  # S, with (ridge I + Σ x xᵀ)⁻¹ = S Sᵀ

    @staticmethod
    def start(d: int, ridge: float, targets: tuple[int, ...] = ()) -> "Ridge":
        return Ridge(jnp.zeros((*targets, d)), jnp.eye(d) / jnp.sqrt(ridge))

    @staticmethod
    def for_each_arm(arms: int, d: int, ridge: float) -> "Ridge":
        return jax.tree.map(lambda one: jnp.stack([one] * arms), Ridge.start(d, ridge))

    def predict(self, x: Array) -> Array:
        return times(self.weights, x)

    def uncertainty(self, x: Array) -> Array:
        """sqrt(xᵀ (ridge I + Σ x xᵀ)⁻¹ x), which is large in directions with little data."""
        return jnp.linalg.norm(times(x, self.root), axis=-1)

    def learn(self, x: Array, target: Array) -> "Ridge":
        u = times(x, self.root)
        pushed, c = times(self.root, u), 1 + jnp.sum(u * u)
        weights = self.weights + (target - self.predict(x))[..., None] * pushed / c
        return Ridge(weights, self.root - jnp.outer(pushed / (c + jnp.sqrt(c)), u))

    def learn_arm(self, arm: Array, x: Array, target: Array) -> "Ridge":
        learnt = Ridge(self.weights[arm], self.root[arm]).learn(x, target)
        return Ridge(self.weights.at[arm].set(learnt.weights), self.root.at[arm].set(learnt.root))


def _with_ridges(
    choose: Callable[[Ridge, Context, Array | None], Choice],
    ridge: float,
    loss_range: Sequence[float],
) -> Monitor:
    require_positive("ridge", ridge)
    scaled = scaling(loss_range)

    def learn(state: Ridge, context: Context, choice: Choice, loss: Array) -> Ridge:
        return state.learn_arm(choice.arm, with_bias(context), 1 - scaled(loss))

    return Monitor(
        lambda arms, features: Ridge.for_each_arm(arms, features + 1, ridge), choose, learn
    )


def _evenly_among_best(scores: Array) -> Array:
    # XLA may compute the scores twice and round them differently, so that none reaches the
    # maximum. Including the argmax makes sure that at least one arm counts as best.
    is_best = (scores >= jnp.max(scores)) | (jnp.arange(len(scores)) == jnp.argmax(scores))
    return is_best.astype(scores.dtype) / jnp.sum(is_best)


def epsilon_greedy(
    epsilon: float = 0.05, ridge: float = 1.0, loss_range: Sequence[float] = (0, 1)
) -> Monitor:
    """A monitor that picks the arm that looks best, or now and then any arm.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. This one predicts each arm's reward, 1 minus its scaled loss, by ridge
    regression. Ties are broken at random.

    Args:
        epsilon: The probability of picking among all arms evenly.
        ridge: The weight of the L2 penalty in the ridge regression.
        loss_range: The (low, high) losses that are mapped onto 0 and 1. Losses outside it are
            clipped, and NaN counts as the worst.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> features, losses = jnp.ones((50, 1)), jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
    >>> monitor = dg.monitors.epsilon_greedy(epsilon=0.5)
    >>> history = dg.monitors.play(monitor, jax.random.key(0), features, losses)
    >>> history.choices.probabilities[-1].tolist()  # arm 1 has the lower loss
    [0.25, 0.75]
    """
    require_share("epsilon", epsilon)

    def choose(state: Ridge, context: Context, key: Array | None) -> Choice:
        rewards = state.predict(with_bias(context))
        mixed = (1 - epsilon) * _evenly_among_best(rewards) + epsilon / len(rewards)
        return sample(mixed, key, jnp.argmax(rewards))

    return _with_ridges(choose, ridge, loss_range)


def linucb(width: float = 1.0, ridge: float = 1.0, loss_range: Sequence[float] = (0, 1)) -> Monitor:
    """LinUCB: a monitor that picks the arm with the most optimistic predicted reward.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. This one predicts each arm's reward, 1 minus its scaled loss, by ridge
    regression, and adds a bonus for the uncertainty of that prediction. The greedy choice, made at
    evaluation, has no bonus.

    Args:
        width: The bonus, as a multiple of the uncertainty. Predictions start at 0, so below a width
            of sqrt(ridge) an untried arm can look worse than a tried one for ever. That is safe
            only where wrong arms earn next to nothing.
        ridge: The weight of the L2 penalty in the ridge regression.
        loss_range: The (low, high) losses that are mapped onto 0 and 1. Losses outside it are
            clipped, and NaN counts as the worst.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> features, losses = jnp.ones((50, 1)), jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
    >>> monitor = dg.monitors.linucb()
    >>> history = dg.monitors.play(monitor, jax.random.key(0), features, losses)
    >>> history.choices.arm[-3:].tolist()  # arm 1 has the lower loss
    [1, 1, 1]

    Reference: Li, Chu, Langford and Schapire, "A Contextual-Bandit Approach to Personalized News
    Article Recommendation", 2010.
    """
    require("width", width, lambda value: 0 <= value < np.inf, "finite, and 0 or more")

    def choose(state: Ridge, context: Context, key: Array | None) -> Choice:
        x = with_bias(context)
        upper_bounds = state.predict(x) + width * state.uncertainty(x)
        return sample(_evenly_among_best(upper_bounds), key, jnp.argmax(state.predict(x)))

    return _with_ridges(choose, ridge, loss_range)


def apple_tasting(
    sleep_loss: float = 0.0,
    width: float = 1.0,
    ridge: float = 1.0,
    loss_range: Sequence[float] = (-1, 1),
) -> Monitor:
    """A monitor for the choice between sleeping, whose loss is known, and waking.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. This one has two arms. Arm 0 sleeps and teaches it nothing. Arm 1 wakes
    and shows a loss. It fits the benefit of waking by ridge regression, and wakes whenever waking
    might be better. This is apple tasting with a context.

    Args:
        sleep_loss: The known loss of arm 0, inside `loss_range`. It is 0 under a gate's
            `feedback="grad"` (PS-Grad, the linearised error).
        width: How many uncertainties are added to the predicted benefit. The greedy choice, made at
            evaluation, adds none.
        ridge: The weight of the L2 penalty in the ridge regression.
        loss_range: The (low, high) losses that are mapped onto 0 and 1. Losses outside it are
            clipped, and NaN counts as the worst.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> features, losses = jnp.ones((50, 1)), jnp.tile(jnp.array([0.0, 1.0]), (50, 1))
    >>> monitor = dg.monitors.apple_tasting()
    >>> history = dg.monitors.play(monitor, jax.random.key(0), features, losses)
    >>> history.choices.arm[0].item(), history.choices.arm[-1].item()  # it tries, then sleeps
    (1, 0)

    Reference: Helmbold, Littlestone and Long, "Apple Tasting", 2000.
    """
    require_positive("width", width)
    require_positive("ridge", ridge)
    scaled = scaling(loss_range)
    inside = f"inside loss_range, {tuple(loss_range)}"
    require("sleep_loss", sleep_loss, lambda loss: loss_range[0] <= loss <= loss_range[1], inside)

    def init(arms: int, features: int) -> Ridge:
        if arms != 2:
            raise ValueError(f"apple_tasting has two arms, sleep and wake, but was given {arms}.")
        return Ridge.start(features + 1, ridge)

    def choose(state: Ridge, context: Context, key: Array | None) -> Choice:
        x = with_bias(context)
        benefit = state.predict(x) + (0 if key is None else width * state.uncertainty(x))
        return sample(jax.nn.one_hot((benefit >= 0).astype(int), 2, dtype=x.dtype), None)

    def learn(state: Ridge, context: Context, choice: Choice, loss: Array) -> Ridge:
        learnt = state.learn(with_bias(context), scaled(jnp.asarray(sleep_loss)) - scaled(loss))
        return jax.tree.map(lambda new, old: jnp.where(choice.arm == 1, new, old), learnt, state)

    return Monitor(init, choose, learn)
