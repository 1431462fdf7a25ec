"""EXP3 and EXP4 (Auer, Cesa-Bianchi, Freund and Schapire 2002), in their forms for losses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from deepgames.monitors.interface import (
    Choice,
    Context,
    Monitor,
    by_arm,
    require_arm,
    require_share,
    sample,
    scaling,
)
from deepgames.units.checks import require_positive
from deepgames.units.sums import times

Policy = Callable[[Context], ArrayLike]  # gives an arm, or a probability for each arm


class WeightsState(NamedTuple):
    estimates: Array  # each expert's importance-weighted total loss, less the smallest
    rounds: Array
    constant_advice: Array  # the identity matrix: row k is the expert that always picks arm k


def _advice_of(policy: Policy, context: Context, identity: Array) -> Array:
    advice = jnp.asarray(given := policy(context))
    if advice.shape not in ((), identity.shape[:1]):
        raise ValueError(
            f"A policy gives an arm, or {len(identity)} probabilities, not shape {advice.shape}."
        )
    if advice.ndim:
        return advice.astype(identity.dtype)
    require_arm("A policy", given, len(identity))
    return by_arm(identity, advice.astype(int))


def _exponential(
    policies: Sequence[Policy],
    with_constants: bool,
    learning_rate: float | None,
    exploration: float,
    loss_range: Sequence[float],
) -> Monitor:
    """Exponential weights over experts: `policies`, and the constant arms if `with_constants`."""
    if learning_rate is not None:
        require_positive("learning_rate", learning_rate)
    require_share("exploration", exploration)
    scaled = scaling(loss_range)

    def init(arms: int, _: int) -> WeightsState:
        experts = len(policies) + (arms if with_constants else 0)
        return WeightsState(jnp.zeros(experts), jnp.zeros((), jnp.int32), jnp.eye(arms))

    def advice(state: WeightsState, context: Context) -> Array:
        rows = [_advice_of(policy, context, state.constant_advice)[None] for policy in policies]
        return jnp.concatenate([*rows, state.constant_advice] if with_constants else rows)

    def choose(state: WeightsState, context: Context, key: Array | None) -> Choice:
        experts, arms = len(state.estimates), len(state.constant_advice)
        anytime = jnp.sqrt(jnp.log(experts) / (arms * (state.rounds + 1.0)))
        rate = anytime if learning_rate is None else learning_rate
        trusted = times(jax.nn.softmax(-rate * state.estimates), advice(state, context))
        return sample((1 - exploration) * trusted + exploration / arms, key, jnp.argmax(trusted))

    def learn(state: WeightsState, context: Context, choice: Choice, loss: Array) -> WeightsState:
        estimate = scaled(loss) / choice.probabilities[choice.arm]
        estimates = state.estimates + estimate * advice(state, context)[:, choice.arm]
        rounds = optax.safe_increment(state.rounds)
        return WeightsState(estimates - jnp.min(estimates), rounds, state.constant_advice)

    return Monitor(init, choose, learn)


def exp3(
    learning_rate: float | None = None,
    exploration: float = 0.0,
    loss_range: Sequence[float] = (0, 1),
) -> Monitor:
    """EXP3: a monitor that keeps exponential weights over the arms, and ignores the context.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. This one picks an arm with a probability that falls exponentially with the
    arm's estimated total loss.

    Args:
        learning_rate: The factor on the estimated losses. It defaults to sqrt(ln K / (K t)), with K
            arms, at the t-th example.
        exploration: The share of the probability that is spread evenly over the arms.
        loss_range: The (low, high) losses that are mapped onto 0 and 1. Losses outside it are
            clipped, and NaN counts as the worst.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> features, losses = jnp.ones((50, 1)), jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
    >>> monitor = dg.monitors.exp3()
    >>> history = dg.monitors.play(monitor, jax.random.key(0), features, losses)
    >>> history.choices.probabilities[-1].round().tolist()  # arm 1 has the lower loss
    [0.0, 1.0]

    Reference: Auer, Cesa-Bianchi, Freund and Schapire, "The Nonstochastic Multiarmed Bandit
    Problem", 2002.
    """
    return _exponential((), True, learning_rate, exploration, loss_range)


def exp4(
    policies: Sequence[Policy] | None = None,
    learning_rate: float | None = None,
    exploration: float = 0.0,
    loss_range: Sequence[float] = (0, 1),
) -> Monitor:
    """EXP4: a monitor that keeps exponential weights over a list of policies.

    A monitor is a contextual bandit: it picks one of several options, called arms, and learns only
    the loss of that arm. This one learns which of the `policies` to trust.

    Args:
        policies: Functions from a `Context` to an arm, or to a probability for each arm. They
            default to the hard-wired rule (`context.rule`, the choice of the ordinary gate) and one
            constant policy for each arm.
        learning_rate: The factor on the estimated losses. It defaults to sqrt(ln N / (K t)), with N
            policies and K arms, at the t-th example.
        exploration: The share of the probability that is spread evenly over the arms.
        loss_range: The (low, high) losses that are mapped onto 0 and 1. Losses outside it are
            clipped, and NaN counts as the worst.

    Returns:
        A `Monitor`.

    >>> import deepgames as dg
    >>> features, losses = jnp.ones((50, 1)), jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
    >>> monitor = dg.monitors.exp4([lambda context: 0, lambda context: 1])
    >>> history = dg.monitors.play(monitor, jax.random.key(0), features, losses)
    >>> history.choices.probabilities[-1].round().tolist()  # the second policy loses less
    [0.0, 1.0]

    Reference: Auer, Cesa-Bianchi, Freund and Schapire, "The Nonstochastic Multiarmed Bandit
    Problem", 2002.
    """
    is_list = isinstance(policies, Sequence) and len(policies) and all(map(callable, policies))
    if policies is not None and not is_list:
        raise ValueError(f"policies must be a list of one or more functions, but got {policies!r}.")
    chosen = [lambda context: context.rule] if policies is None else list(policies)
    return _exponential(chosen, policies is None, learning_rate, exploration, loss_range)
