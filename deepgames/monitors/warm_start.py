"""Starting any monitor from the hard-wired rule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.monitors.interface import (
    Choice,
    Context,
    Monitor,
    MonitorState,
    require_monitor,
    sample,
)
from deepgames.units.checks import require_count


class HandoverState(NamedTuple):
    monitor: MonitorState
    examples: Array


def from_rule(monitor: Monitor, examples: int) -> Monitor:
    """Wrap a monitor so that it starts as the ordinary gate, and takes over gradually.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. The hard-wired rule is the arm that the ordinary gate, such as a
    rectifier, would pick. The result follows that rule with a probability that falls linearly from
    1 to 0. Its greedy choice, made at evaluation, is the rule's until half way and the monitor's
    from then on.

    Args:
        monitor: The monitor that takes over. It learns throughout, and is told the probabilities
            with which the arms were really drawn.
        examples: The number of examples that the handover takes.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> monitor = dg.monitors.from_rule(dg.monitors.exp3(), examples=1000)
    >>> context = dg.monitors.Context(features=jnp.ones(1), rule=jnp.array(1))
    >>> choose = jax.jit(monitor.choose)
    >>> choose(monitor.init(2, 1), context, jax.random.key(0)).probabilities.tolist()
    [0.0, 1.0]
    """
    require_monitor(monitor)
    require_count("examples", examples)

    def choose(state: HandoverState, context: Context, key: Array | None) -> Choice:
        inner_key, key = (None, None) if key is None else jax.random.split(key)
        inner = monitor.choose(state.monitor, context, inner_key)
        trust = jnp.minimum(state.examples.astype(float) / float(examples), 1)
        rule = jax.nn.one_hot(context.rule, len(inner.probabilities))
        greedy = jnp.where(trust < 0.5, context.rule, inner.arm)
        return sample((1 - trust) * rule + trust * inner.probabilities, key, greedy)

    def learn(state: HandoverState, context: Context, choice: Choice, loss: Array) -> HandoverState:
        learnt = monitor.learn(state.monitor, context, choice, loss)
        return HandoverState(learnt, optax.safe_increment(state.examples))

    return Monitor(
        lambda *sizes: HandoverState(monitor.init(*sizes), jnp.zeros((), jnp.int32)), choose, learn
    )
