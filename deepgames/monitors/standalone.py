"""Monitors with no network, and their regret over seeds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames.monitors.interface import Choice, Context, Monitor, MonitorState, by_arm, start


class History(NamedTuple):
    """What `play` returns: the monitor's last state, and what happened in each round."""

    state: MonitorState
    choices: Choice
    losses: Array  # of the arms chosen
    outcomes: Array  # [rounds, arms]: every arm's loss, of which the monitor saw only one a round

    def advantages(self, policies: Array) -> Array:
        """How much lower each policy's mean loss would have been than the monitor's.

        `policies[p, t]` is the arm that policy p picks in round t.
        """
        theirs = jax.vmap(by_arm, (0, -1), -1)(self.outcomes, jnp.asarray(policies, int))
        return jnp.mean(self.losses - theirs, axis=-1)


def play(
    monitor: Monitor, key: Array, features: Array, outcomes: Array, rules: Array | None = None
) -> History:
    """Run a monitor on a table of losses, with no network.

    In round t the monitor sees `features[t]`, picks one of its options, or arms, and is shown only
    `outcomes[t, arm]`.

    Args:
        monitor: The contextual bandit to run.
        key: The random key for its choices.
        features: What it sees before it chooses, of shape [rounds, features].
        outcomes: Every arm's loss, of shape [rounds, arms].
        rules: The arm to offer as `context.rule` in each round. It defaults to arm 0.

    Returns:
        A `History` with the monitor's last `state`, its `choices` and `losses` in each round, and
        the `outcomes`. Its `advantages(policies)` takes arms of shape [policies, rounds], and gives
        how much lower each policy's mean loss would have been.

    >>> import deepgames as dg
    >>> outcomes = jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
    >>> monitor = dg.monitors.linucb()
    >>> history = dg.monitors.play(monitor, jax.random.key(0), jnp.ones((50, 1)), outcomes)
    >>> history.choices.arm[-1].item(), history.losses[-1].item()
    (1, 0.0)
    """
    features, outcomes = jnp.asarray(features, float), jnp.asarray(outcomes, float)
    if features.ndim != 2 or outcomes.ndim != 2 or len(features) != len(outcomes):
        raise ValueError(
            f"features needs shape [rounds, features] and outcomes [rounds, arms], but they have "
            f"{features.shape} and {outcomes.shape}."
        )
    rules = jnp.zeros(len(features), jnp.int32) if rules is None else jnp.asarray(rules)

    def one_round(
        state: MonitorState, seen: tuple[Context, Array, Array]
    ) -> tuple[MonitorState, PyTree[Array]]:
        context, losses, key = seen
        choice = monitor.choose(state, context, key)
        loss = by_arm(losses, choice.arm)
        return monitor.learn(state, context, choice, loss), (choice, loss)

    rounds = Context(features, rules), outcomes, jax.random.split(key, len(features))
    first = start(monitor, outcomes.shape[1], features.shape[1])
    state, (choices, losses) = jax.lax.scan(one_round, first, rounds)
    return History(state, choices, losses, outcomes)


class OverSeeds(NamedTuple):
    expected_regret: Array
    pseudo_regret: Array


def over_seeds(advantages: Array) -> OverSeeds:
    """Combine the results of several seeds into a monitor's expected regret and pseudo-regret.

    Args:
        advantages: How much lower each policy's mean loss was than the monitor's, of shape
            [seeds, ..., policies]. Stack them from `History.advantages` or `dg.monitor_regret`.

    Returns:
        A named pair. `expected_regret` is the mean over seeds of each seed's best advantage.
        `pseudo_regret` is the best of the policies' mean advantages, which is never larger.

    >>> import deepgames as dg
    >>> regret = dg.monitors.over_seeds(jnp.array([[1.0, 0.0], [0.0, 1.0]]))
    >>> regret.expected_regret.item(), regret.pseudo_regret.item()
    (1.0, 0.5)
    """
    advantages = jnp.asarray(advantages)
    return OverSeeds(advantages.max(axis=-1).mean(axis=0), advantages.mean(axis=0).max(axis=-1))
