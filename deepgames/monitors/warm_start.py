"""Starting any monitor from the hard-wired rule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.monitors.interface import Choice, Context, Monitor, require_monitor, sample
from deepgames.units.checks import require_count


class HandoverState(NamedTuple):
    monitor: Any
    examples: Array


def from_rule(monitor: Monitor, examples: int) -> Monitor:
    """Follow the hard-wired rule, with a probability that falls from 1 to 0 over `examples`.

    `monitor` learns throughout, and is told the true probabilities. The greedy choice is the
    rule's until half way, and the monitor's from then on.
    """
    require_monitor(monitor)
    require_count("examples", examples)

    def choose(state: HandoverState, context: Context, key: Array | None) -> Choice:
        own_key, key = (None, None) if key is None else jax.random.split(key)
        own = monitor.choose(state.monitor, context, own_key)
        trust = jnp.minimum(state.examples.astype(float) / float(examples), 1)
        rule = jax.nn.one_hot(context.rule, len(own.probabilities))
        greedy = jnp.where(trust < 0.5, context.rule, own.arm)
        return sample((1 - trust) * rule + trust * own.probabilities, key, greedy)

    def learn(state: HandoverState, context: Context, choice: Choice, loss: Array) -> HandoverState:
        learnt = monitor.learn(state.monitor, context, choice, loss)
        return HandoverState(learnt, optax.safe_increment(state.examples))

    return Monitor(
        lambda *sizes: HandoverState(monitor.init(*sizes), jnp.zeros((), jnp.int32)), choose, learn
    )
