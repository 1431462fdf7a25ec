"""Gates whose zanni lets a Sleep Monitor choose its move (Balduzzi 2015, section 5.3).

Every such gate splits its units into groups of equal size, with a monitor for each group. An arm
is a set of the group's units to wake. A monitor chooses afresh at each example and position.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from deepgames.monitors.interface import Choice, Context, Monitor, by_arm, require_monitor, start
from deepgames.network.gates.pools import Maxout
from deepgames.network.zanni import Gate, Move
from deepgames.units.checks import require, require_count, unknown
from deepgames.units.memory import require_memory, size_in_bytes

# (inputs, the group's pre-activations, the group's weights [d, units]) -> features
Features = Callable[[Array, Array, Array], Array]
CONTEXTS: dict[str, Features] = {
    "both": lambda inputs, z, _: jnp.concatenate([inputs, z]),
    "inputs": lambda inputs, z, _: inputs,
    "preactivations": lambda inputs, z, _: z,
}


class Monitors(NamedTuple):
    states: Any  # stacked on a first axis


class Decision(struct.PyTreeNode):
    """One call of a gate. Arrays start with the axes [examples x positions, monitors]."""

    context: Context
    choice: Choice
    price: Array
    gate: Any = struct.field(pytree_node=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Monitored(Gate):
    monitor: Monitor
    arms: Callable[[int], np.ndarray]  # the layer's width -> bool[arms, units of a group]
    merges: bool  # a group has one output, as a maxout unit does
    price: float
    context: str | Features
    feedback: str

    def __post_init__(self) -> None:
        require_monitor(self.monitor)
        require("price", self.price, lambda price: 0 <= price < np.inf, "finite, and 0 or more")
        if not callable(self.context) and self.context not in list(CONTEXTS):
            raise ValueError(unknown("context", self.context, CONTEXTS))
        if self.feedback not in ("pred", "grad"):
            raise ValueError(unknown("feedback", self.feedback, ["pred", "grad"]))

    def grouped(self, z: Array) -> Array:
        size = self.arms(z.shape[-1]).shape[1]
        if z.shape[-1] % size:
            raise ValueError(f"groups of shape ({size},) do not divide values of shape {z.shape}")
        return z.reshape(-1, z.shape[-1] // size, size)

    def contexts(self, inputs: Array, z: Array, weights: Array) -> Context:
        groups, arms = self.grouped(z), self.arms(z.shape[-1])
        if inputs.shape[:-1] != z.shape[:-1] or weights.shape[-1] != z.shape[-1]:
            raise ValueError(
                f"a monitor needs values of shape {z.shape} to line up with the layer's inputs, "
                f"of shape {inputs.shape}. List its gate before any pool or maxout."
            )
        describe = self.context if callable(self.context) else CONTEXTS[self.context]
        by_group = jax.vmap(lambda *parts: jnp.ravel(describe(*parts)), (None, 0, 1))
        weights = weights.reshape(len(weights), *groups.shape[1:])
        features = jax.vmap(by_group, (0, 0, None))(
            inputs.reshape(len(groups), -1), groups, weights
        )
        # The rule wakes the arm with the largest total: for one unit or none, that is a rectifier.
        rule = jnp.argmax(jnp.sum(jnp.where(arms, groups[:, :, None], 0), axis=-1), axis=-1)
        return Context(features, rule.astype(jnp.int32))

    def start(self, context: Context, width: int) -> Monitors:
        def stacked() -> Any:
            one = start(self.monitor, len(self.arms(width)), context.features.shape[-1])
            return jax.vmap(lambda _: one)(jnp.arange(context.rule.shape[1]))

        advice = "Use context='preactivations', or a lighter monitor."
        require_memory("the monitors' state", size_in_bytes(jax.eval_shape(stacked)), 2, advice)
        return Monitors(stacked())

    def choose(self, monitors: Monitors, context: Context, key: Array | None) -> Choice:
        keys = None if key is None else jax.random.split(key, context.rule.shape)
        return jax.vmap(jax.vmap(self.monitor.choose), (None, 0, 0))(monitors.states, context, keys)

    def carry_out(self, context: Context, choice: Choice, z: Array) -> tuple[Move, Decision]:
        woken = by_arm(jnp.asarray(self.arms(z.shape[-1]), z.dtype), choice.arm)
        decision = Decision(context, choice, self.price * jnp.sum(woken, axis=-1), self)
        if not self.merges:
            return Move(woken.reshape(z.shape)), decision
        return Move(jnp.moveaxis(woken.reshape(*z.shape[:-1], *woken.shape[1:]), -1, 1)), decision

    def linear(self, slope: Array, z: Array) -> Array:
        return Maxout(slope.shape[1]).linear(slope, z) if self.merges else self.weigh(slope, z)

    def learn(self, monitors: Monitors, decision: Decision, losses: Array, real: Array) -> Monitors:
        """Examples teach in turn, though all of a round chose from the same state."""

        def teach(states: Any, row: Any) -> tuple[Any, None]:
            learnt = jax.vmap(self.monitor.learn)(states, *row[:3])
            return jax.tree.map(
                lambda new, old: jnp.where(row[3], new.astype(old.dtype), old), learnt, states
            ), None

        rows = decision.context, decision.choice, losses + decision.price, real
        return Monitors(jax.lax.scan(teach, monitors.states, rows)[0])


def adaptive_relu(
    monitor: Monitor, price: float = 0.0, context: str | Features = "both", feedback: str = "pred"
) -> Gate:
    """Example 3: each linear unit has a monitor, whose arm 0 lets it sleep and arm 1 wakes it.

    Args:
        price: added to a monitor's loss for each unit that it wakes.
        context: "inputs", "preactivations" (its own units'), "both", or a function of those two
            and of its units' weights [d, units], bias last.
        feedback: "pred" is the example's error. "grad" is Σ δz over its awake units, a heuristic:
            δ depends on the choice, so a perfect output scores 0, the same as sleeping.
    """
    return Monitored(
        monitor, lambda _: np.array([[False], [True]]), False, price, context, feedback
    )


def adaptive_maxout(
    monitor: Monitor, k: int = 2, context: str | Features = "both", feedback: str = "pred"
) -> Gate:
    """Example 4: a monitor wakes one of each `k` neighbouring players. See `adaptive_relu`."""
    require_count("k, the number of arms,", k, 2)
    return Monitored(monitor, lambda _: np.eye(k, dtype=bool), True, 0.0, context, feedback)


def wake_block(
    monitor: Monitor,
    blocks: int = 2,
    price: float = 0.0,
    context: str | Features = "both",
    feedback: str = "pred",
) -> Gate:
    """Setting 2: one monitor wakes one of a layer's equal `blocks`. See `adaptive_relu`."""
    require_count("blocks, the number of arms,", blocks, 2)

    def arms(width: int) -> np.ndarray:
        if width % blocks:
            raise ValueError(f"{blocks} blocks do not divide a layer of {width} units")
        return np.repeat(np.eye(blocks, dtype=bool), width // blocks, axis=1)

    return Monitored(monitor, arms, False, price, context, feedback)


def wake_subset(
    monitor: Monitor,
    subsets: Sequence[Sequence[int]],
    price: float = 0.0,
    context: str | Features = "both",
    feedback: str = "pred",
) -> Gate:
    """Setting 2: one monitor wakes one of `subsets`, each a list of units. See `adaptive_relu`."""
    if not np.iterable(subsets) or not all(map(np.iterable, subsets)):
        raise ValueError(f"subsets must be a list of lists of units, but got {subsets!r}.")
    require_count("The number of subsets, which are the arms,", len(subsets), 2)
    for unit in (unit for subset in subsets for unit in subset):
        require_count("A unit in subsets", unit, 0)

    def arms(width: int) -> np.ndarray:
        if (largest := max(max(subset, default=0) for subset in subsets)) >= width:
            raise ValueError(f"subsets names unit {largest}, but the units are 0 to {width - 1}")
        return np.array([np.isin(np.arange(width), subset) for subset in subsets])

    return Monitored(monitor, arms, False, price, context, feedback)
