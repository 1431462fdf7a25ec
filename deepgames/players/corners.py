"""Players that mix the corners of a set: ±R e_i on the L1 ball, e_i on the simplex."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from deepgames.units.player import Player, vector_player
from deepgames.units.sets import ActionSet, L1Ball, Simplex, bring_inside
from deepgames.units.sums import inner
from deepgames.units.trees import OptState

# A number for each corner: (plus, minus) on the L1 ball, one vector on the simplex. Keeping the
# halves apart spares a concatenation in every round.
ByCorner = tuple[Array, ...]


class CornerRule(NamedTuple):
    """A learner over corners, whatever set they belong to."""

    start: Callable[[ByCorner], OptState]  # first mixture -> state
    learn: Callable[[OptState, ByCorner, Array], OptState]  # given corners' losses, and its own
    masses: Callable[[OptState], ByCorner]  # the next mixture, unnormalised; all 0 keeps it
    bound: Callable[[OptState], Array] | None


def total(values: ByCorner) -> Array:
    return jnp.sum(sum(values[1:], values[0]), axis=0)


def corner_radius(within: ActionSet, player: str) -> Any:
    if not isinstance(within, L1Ball | Simplex):
        raise ValueError(
            f"{player} mixes the corners of an L1Ball or a Simplex, but got within={within!r}. "
            f"Use one of those sets, or a player such as ogd."
        )
    return within.radius if isinstance(within, L1Ball) else 1.0


def corner_losses(within: ActionSet, g: Array) -> ByCorner:
    return (within.radius * g, -within.radius * g) if isinstance(within, L1Ball) else (g,)


def point_of(within: ActionSet, masses: ByCorner) -> Array:
    return within.radius * (masses[0] - masses[1]) if isinstance(within, L1Ball) else masses[0]


def mixture_of(within: ActionSet, w: Array) -> ByCorner:
    """A mixture of corners whose mean is `w`, with any slack spread evenly."""
    w = bring_inside(within, w)
    if not isinstance(within, L1Ball):
        return (jax.nn.relu(w),)
    slack = jax.nn.relu(1 - within.gauge(w)) / (2 * w.size)
    return jax.nn.relu(w) / within.radius + slack, jax.nn.relu(-w) / within.radius + slack


def corner_player(rule: CornerRule, within: ActionSet, **facts: Any) -> Player:
    def move(g: Array, state: OptState, w: Array) -> tuple[Array, OptState]:
        state = rule.learn(state, corner_losses(within, g), inner(g, w))
        masses = rule.masses(state)
        mass = total(masses)
        target = point_of(within, masses) / jnp.where(mass == 0, 1, mass)
        return jnp.where(mass == 0, 0, target - w), state

    bound = rule.bound
    return vector_player(
        lambda w: rule.start(mixture_of(within, w)),
        move,
        within,
        rule=rule,
        bound=None if bound is None else lambda state, _: bound(state),
        **facts,
    )
