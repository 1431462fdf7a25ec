"""Links to chain with any player: projection, clipping, and the average of its plays."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from deepgames.players.ogd import projected_step
from deepgames.units.checks import require_positive
from deepgames.units.description import Description, Figure, Guarantee, combine
from deepgames.units.layout import Layout
from deepgames.units.player import Player, Rule, describe_early, vector_player
from deepgames.units.sets import ActionSet, require_set
from deepgames.units.stand_ins import read_weights
from deepgames.units.sums import Sum
from deepgames.units.trees import Params, Tracked, Updates, find_states


def project(within: ActionSet) -> Player:
    """A link to put after a rule, which keeps its move in a set by Euclidean projection.

    Args:
        within: the action set.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> import deepgames as dg
    >>> player, w = chain(optax.sgd(1.0), project(dg.Box(1.0))), jnp.array([0.0, 0.0])
    >>> update, _ = jax.jit(player.update)(jnp.array([5.0, 0.5]), player.init(w), w)
    >>> [round(v, 3) for v in (w + update).tolist()]
    [-1.0, -0.5]
    """
    require_set(within)
    return vector_player(
        lambda _: optax.EmptyState(),
        lambda step, state, w: (projected_step(within, w, step), state),
        within,
        role="projects",
    )


def clip(max_norm: float) -> optax.GradientTransformation:
    """A link to put before a rule, which shrinks a gradient that is too long.

    Args:
        max_norm: the largest Euclidean norm to let through. It applies to all that the rule is
            given, which is one unit's gradient unless the chain has a wider scope.

    Returns:
        An optax transformation.

    >>> player, w = chain(clip(1.0), optax.sgd(1.0)), jnp.array([0.0, 0.0])
    >>> update, _ = jax.jit(player.update)(jnp.array([3.0, 4.0]), player.init(w), w)
    >>> [round(v, 3) for v in (w + update).tolist()]
    [-0.6, -0.8]
    """
    require_positive("max_norm", max_norm)
    return optax.clip_by_global_norm(max_norm)


class AverageState(NamedTuple):
    rounds: Array
    plays: PyTree[Sum]


def average() -> Player:
    """A link for anywhere in a chain, which sums a unit's plays for `average_play`.

    For a convex loss, the average of the plays of a player with low regret has a low loss.

    Returns:
        An optax transformation that passes gradients on unchanged.

    >>> link, w = average(), jnp.array([4.0])
    >>> link.update(w, link.init(w), w)[1].plays.value.tolist()
    [4.0]
    """

    def init(params: Params) -> AverageState:
        sums = jax.tree.map(lambda w: Sum.zeros(w.shape, w.dtype), params)
        return AverageState(jnp.zeros((), jnp.int32), sums)

    def update(
        updates: Updates, state: AverageState, params: Params | None = None, **_: Any
    ) -> tuple[Updates, AverageState]:
        if params is None:
            raise ValueError("average needs the weights: call update(grads, state, params).")
        plays = jax.tree.map(lambda w, total: total.add(w), params, state.plays)
        return updates, AverageState(optax.safe_increment(state.rounds), plays)

    return Player.of(init, update, Description(role="watches"))


def _mean(kept: AverageState, current: Params) -> Params:
    rounds, plays = kept

    def mean(w: Array, total: Sum) -> Array:
        if isinstance(total, optax.MaskedNode):
            return w
        return jnp.where(rounds > 0, total.value / rounds, w).astype(w.dtype)

    return jax.tree.map(mean, current, plays)


def average_play(state: Tracked, params: Params, *, layout: Layout | None = None) -> Params:
    """The weights with each unit at the mean of what it played in its waking rounds.

    Args:
        state: a game's state, or an optax state, in which players chain `average()`.
        params: the present weights. A unit that keeps no average, or never woke, stays at these.
        layout: how weights divide into units, as for `roster`.

    Returns:
        A tree like `params`.

    >>> tx, w = optax.chain(optax.sgd(1.0), average()), jnp.array([4.0])
    >>> _, state = tx.update(w, tx.init(w), w)
    >>> _, state = tx.update(w, state, 0 * w)
    >>> average_play(state, w).tolist()
    [2.0]
    """
    if not find_states(state, AverageState):
        raise ValueError("No player keeps an average. Chain dg.players.average() with it.")
    return read_weights(
        state, params, layout, AverageState, _mean, lambda kept: not isinstance(kept.plays, Sum)
    )


def chain(*links: Rule) -> Rule:
    """`optax.chain`, for a result that still has attributes such as `within` and `bound`.

    A game reads the set and the scope of either kind of chain. Only this kind keeps a bound, and
    then only beside `average`: a bound says nothing of, say, the gradients before they were
    clipped.

    Args:
        *links: optax transformations, applied in order.

    Returns:
        The composed player.

    >>> import deepgames as dg
    >>> clipped = chain(clip(1.0), dg.players.ogd(0.1, dg.Box(1.0)))
    >>> clipped.within, clipped.bound
    (Box(bound=1.0), None)
    """
    if len(links) == 1:
        return links[0]
    described = [describe_early(link) for link in links]
    acting = [place for place, about in enumerate(described) if about.role != "watches"]
    description = dataclasses.replace(
        combine(described), stays_within=bool(acting) and described[acting[-1]].stays_within
    )
    if len(acting) == 1 and (promise := described[acting[0]].guarantee) is not None:

        def of_link(figure: Figure) -> Figure:
            return lambda state, w: figure(state[acting[0]], w)

        measured = None if promise.measured is None else of_link(promise.measured)
        guarantee = Guarantee(of_link(promise.bound), promise.kind, measured)
        description = dataclasses.replace(description, guarantee=guarantee)
    init, update = optax.chain(*links)
    return Player.of(init, update, description)
