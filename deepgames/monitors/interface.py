"""What a monitor is: three pure functions, each about one example."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames.units.checks import is_traced, require, require_count

LARGEST_FEATURE = 1e9  # its fourth power, a squared gradient, is still finite in float32


class Context(NamedTuple):
    features: Array
    rule: Array  # the arm that the hard-wired gate would choose


class Choice(NamedTuple):
    arm: Array
    probabilities: Array  # of every arm


class Monitor(NamedTuple):
    """Any contextual bandit in this form can wake units (Balduzzi 2015, Metatheorem 2).

    init(arms, features) -> state, given the number of each.
    choose(state, context, key) -> Choice. With a key of None, it is the greedy choice.
    learn(state, context, choice, loss) -> state, given only the loss of the arm chosen.
    """

    init: Callable[[int, int], Any]
    choose: Callable[[Any, Context, Array | None], Choice]
    learn: Callable[[Any, Context, Choice, Array], Any]


def start(monitor: Monitor, arms: int, features: int) -> Any:
    require_monitor(monitor)
    require_count("The number of arms", arms, 2)
    # A weak type would change in the first round, and recompile.
    return jax.tree.map(
        lambda v: jnp.asarray(v).astype(jnp.asarray(v).dtype), monitor.init(arms, features)
    )


def require_monitor(monitor: Any) -> None:
    if not all(hasattr(monitor, name) for name in Monitor._fields):
        raise ValueError(
            f"A monitor has init, choose and learn, like dg.monitors.linucb(), but got {monitor!r}."
        )


def sample(probabilities: Array, key: Array | None, greedy: Array | None = None) -> Choice:
    """Draw an arm. With no key, take `greedy`, by default the likeliest arm, for certain."""
    if key is None:
        arm = (jnp.argmax(probabilities) if greedy is None else greedy).astype(jnp.int32)
        return Choice(arm, jax.nn.one_hot(arm, len(probabilities), dtype=probabilities.dtype))
    ends = jnp.cumsum(probabilities)
    # A point in (0, total] can land in no arm of probability 0.
    point = (1 - jax.random.uniform(key, dtype=ends.dtype)) * ends[-1]
    return Choice(jnp.sum(ends[:-1] < point, dtype=jnp.int32), probabilities)


def scaling(loss_range: Sequence[float]) -> Callable[[Array], Array]:
    if not isinstance(loss_range, Sequence) or len(loss_range) != 2:
        raise ValueError(f"loss_range must be (low, high), but got {loss_range!r}.")
    low, high = loss_range
    require("loss_range's low end", low, np.isfinite, "a finite number")
    require("loss_range's high end", high, np.isfinite, "a finite number")
    require("loss_range's width", high - low, lambda width: width > 0, "above 0")
    return lambda loss: jnp.clip(jnp.nan_to_num((loss - low) / (high - low), nan=1.0), 0, 1)


def require_share(name: str, value: Any) -> None:
    require(name, value, lambda share: 0 <= share <= 1, "a probability, from 0 to 1")


def with_bias(context: Context) -> Array:
    """One infinite or missing feature would otherwise turn a model into NaN for good."""
    features = jnp.nan_to_num(context.features.astype(float))
    return jnp.append(jnp.clip(features, -LARGEST_FEATURE, LARGEST_FEATURE), 1.0)


def by_arm(table: Array, arm: Array) -> Array:
    """`table[arm]`, but NaN for an arm that does not exist, where JAX would take another."""
    return table.at[arm].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)


def require_arm(name: str, arm: Any, arms: int) -> None:
    """Only a constant can be checked; one that depends on the context is left to `by_arm`."""
    if not is_traced(arm) and not 0 <= np.asarray(arm) < arms:
        raise ValueError(f"{name} gives arm {arm}, but the arms are 0 to {arms - 1}.")
