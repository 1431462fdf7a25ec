"""Telling a game's Sleep Monitors how their choices went."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from deepgames.monitors.interface import Choice
from deepgames.network.layer import MONITORS, Calls, Cue, Pass, Script, monitor_slot
from deepgames.units.trees import Variables


def choices(calls: Calls) -> dict[str, list[Choice]]:
    """Each layer's `Choice`s, one for each monitored gate and call."""
    found = {n: [d.choice for c in made for d in c.decisions.values()] for n, made in calls.items()}
    return {name: made for name, made in found.items() if made}


def _deltas(calls: Calls, total_loss: Callable[[Script], Array]) -> dict[str, list[Array]]:
    nudges = {
        name: [jnp.zeros_like(call.preactivations) for call in made]
        for name, made in calls.items()
        if any(d.gate.feedback == "grad" for call in made for d in call.decisions.values())
    }
    if not nudges:
        return {}
    return jax.grad(
        lambda nudges: total_loss({n: [Cue(nudge=v) for v in each] for n, each in nudges.items()})
    )(nudges)


def teach_monitors(
    forward: Pass, losses: Array, mask: Array | None, total_loss: Callable[[Script], Array]
) -> Variables:
    """The model's collections, after each monitor has learnt from each example's outcome."""
    if not choices(forward.calls):
        return forward.collections
    real = jnp.ones(len(losses), bool) if mask is None else mask
    states = traverse_util.flatten_dict(forward.collections[MONITORS])
    deltas = _deltas(forward.calls, total_loss)
    for name, made in forward.calls.items():
        for index, call in enumerate(made):
            for place, decision in call.decisions.items():
                gate, positions = decision.gate, len(decision.price) // len(losses)
                if gate.feedback == "grad":
                    outcomes = gate.grouped(deltas[name][index] * call.preactivations).sum(axis=-1)
                else:
                    outcomes = jnp.repeat(losses, positions)[:, None]
                path = (*filter(None, name.split("/")), monitor_slot(place))
                states[path] = gate.learn(
                    states[path], decision, outcomes, jnp.repeat(real, positions)
                )
    return forward.collections | {MONITORS: traverse_util.unflatten_dict(states)}
