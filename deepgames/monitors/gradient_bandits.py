"""Monitors whose linear model is trained by any optax player."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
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
from deepgames.units.description import without_descriptions
from deepgames.units.fitness import require_fit
from deepgames.units.sums import times
from deepgames.units.trees import OptState


class ModelState(NamedTuple):
    weights: Array  # [arms, features + 1]
    players: OptState  # the optimiser's state for each arm, stacked
    rounds: Array
    baseline: Array  # a running mean of the scaled loss; only `softmax_policy` uses it


def _start(player: optax.GradientTransformation, arms: int, features: int) -> ModelState:
    weights = jnp.zeros((arms, features + 1))
    players = without_descriptions(jax.vmap(player.init)(weights))
    return ModelState(weights, players, jnp.zeros((), jnp.int32), jnp.zeros(()))


def _descend(
    player: optax.GradientTransformation, state: ModelState, grads: Array, awake: Array
) -> ModelState:
    """Update the weights and optimiser state of the arms in `awake`, and leave the others alone."""

    def move(g: Array, learner: OptState, w: Array, is_awake: Array) -> tuple[Array, OptState]:
        update, after = player.update(g, learner, w)
        return jax.tree.map(
            lambda a, b: jnp.where(is_awake, a, b), (w + update, after), (w, learner)
        )

    weights, players = jax.vmap(move)(grads, state.players, state.weights, awake)
    return ModelState(weights, players, optax.safe_increment(state.rounds), state.baseline)


def square_cb(
    regressor: optax.GradientTransformation | None = None,
    gamma: float = 10.0,
    loss_range: Sequence[float] = (0, 1),
) -> Monitor:
    """SquareCB: a monitor that explores an arm less often the worse it is predicted to be.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. This one fits a linear model of each arm's loss under squared error. At
    the t-th example, with K arms, an arm that looks worse than the best by Δ has probability 1/(K +
    gamma √t Δ). The best arm has the rest.

    Args:
        regressor: The optax transformation that trains each arm's model. It defaults to
            `optax.adagrad(0.1)`.
        gamma: How greedy the monitor is. A larger value explores less.
        loss_range: The (low, high) losses that are mapped onto 0 and 1. Losses outside it are
            clipped, and NaN counts as the worst.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> features, losses = jnp.ones((50, 1)), jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
    >>> monitor = dg.monitors.square_cb()
    >>> history = dg.monitors.play(monitor, jax.random.key(0), features, losses)
    >>> history.choices.probabilities[-1].round().tolist()  # arm 1 has the lower loss
    [0.0, 1.0]

    Reference: Foster and Rakhlin, "Beyond UCB: Optimal and Efficient Contextual Bandits with
    Regression Oracles", 2020.
    """
    regressor = optax.adagrad(0.1) if regressor is None else regressor
    require_fit(regressor, "unit")
    require_positive("gamma", gamma)
    scaled = scaling(loss_range)

    def choose(state: ModelState, context: Context, key: Array | None) -> Choice:
        losses = times(state.weights, with_bias(context))
        best, confidence = jnp.argmin(losses), gamma * jnp.sqrt(state.rounds + 1.0)
        others = (1 / (len(losses) + confidence * (losses - losses[best]))).at[best].set(0)
        return sample(others.at[best].set(1 - jnp.sum(others)), key, best)

    def learn(state: ModelState, context: Context, choice: Choice, loss: Array) -> ModelState:
        x = with_bias(context)
        grads = 2 * jnp.outer(times(state.weights, x) - scaled(loss), x)
        return _descend(regressor, state, grads, jnp.arange(len(grads)) == choice.arm)

    return Monitor(lambda arms, features: _start(regressor, arms, features), choose, learn)


def softmax_policy(
    player: optax.GradientTransformation | None = None,
    prior: float = 0.0,
    exploration: float = 0.0,
    loss_range: Sequence[float] = (0, 1),
) -> Monitor:
    """A monitor that picks by a softmax of linear scores, trained by REINFORCE.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. This one makes an arm likelier when its loss was below the running mean of
    the losses. The objective is not convex, so it has no regret bound.

    Args:
        player: The optax transformation that trains each arm's weights. It defaults to
            `optax.adam(0.01)`.
        prior: What is added to the score of the arm that the ordinary, hard-wired gate would
            choose. A positive value starts the monitor near that gate.
        exploration: The share of the probability that is spread evenly over the arms.
        loss_range: The (low, high) losses that are mapped onto 0 and 1. Losses outside it are
            clipped, and NaN counts as the worst.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> monitor = dg.monitors.softmax_policy(prior=2.0)
    >>> context = dg.monitors.Context(features=jnp.ones(1), rule=jnp.array(1))
    >>> monitor.choose(monitor.init(2, 1), context, None).arm.item()  # it starts with the rule
    1

    Reference: Williams, "Simple Statistical Gradient-Following Algorithms for Connectionist
    Reinforcement Learning", 1992.
    """
    player = optax.adam(0.01) if player is None else player
    require_fit(player, "unit")
    require("prior", prior, np.isfinite, "a finite number")
    require_share("exploration", exploration)
    scaled = scaling(loss_range)

    def policy(state: ModelState, context: Context) -> Array:
        scores = times(state.weights, with_bias(context))
        return jax.nn.softmax(scores + prior * (jnp.arange(len(scores)) == context.rule))

    def choose(state: ModelState, context: Context, key: Array | None) -> Choice:
        chances = policy(state, context)
        return sample(
            (1 - exploration) * chances + exploration / len(chances), key, jnp.argmax(chances)
        )

    def learn(state: ModelState, context: Context, choice: Choice, loss: Array) -> ModelState:
        chances, surprise = policy(state, context), scaled(loss) - state.baseline
        importance = chances[choice.arm] / choice.probabilities[choice.arm]
        direction = jax.nn.one_hot(choice.arm, len(chances)) - chances
        grads = importance * surprise * jnp.outer(direction, with_bias(context))
        state = _descend(player, state, grads, jnp.ones(len(chances), bool))
        return state._replace(baseline=state.baseline + surprise / jnp.minimum(state.rounds, 100))

    return Monitor(lambda arms, features: _start(player, arms, features), choose, learn)
