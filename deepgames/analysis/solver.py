"""Solving for many units at once, from slopes that were kept for every example."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.convexity import doubt_about_error, doubt_about_penalty
from deepgames.analysis.linearised import Linearised, flat_outputs, shaped_outputs
from deepgames.analysis.search import Bracket, Cost, Goal, Room, Search, SearchState, as_bracket
from deepgames.units.layout import Matrix
from deepgames.units.ledger import ByIdentity
from deepgames.units.sets import ActionSet
from deepgames.units.trees import Error, Penalty, Targets


class Problem(NamedTuple):
    """Maximise Σ_n shares[n] (E(outputs_n) - E(outputs_n + change)) - penalty(w) + paid."""

    examples: Linearised
    y: Targets
    shares: Array | np.ndarray  # [examples, players], summing to 1 for a player that ever woke
    room: Room


def solve(
    problem: Problem,
    units: Array | np.ndarray,
    error: Error,
    within: ActionSet | None,
    penalty: Penalty | None,
    goal: Goal,
    *,
    together: bool = False,
    outputs_within: ActionSet | None = None,
) -> Bracket:
    """Bracket the largest gain in `problem` for each of `units`, or for them `together`.

    The error need be convex only `outputs_within` a set, if one is given.
    """
    rules = ByIdentity(error), ByIdentity(within), ByIdentity(penalty)
    worth = np.broadcast_to(
        np.asarray(goal.worth, problem.room.start.dtype), problem.room.paid.shape
    )
    ends = _compiled()(rules, together, goal._replace(worth=worth), problem)
    doubt = doubt_about_error(error, problem.examples.outputs, problem.y, outputs_within)
    doubt = doubt or doubt_about_penalty(penalty, problem.room.start, within)
    return as_bracket(units, ends, error, penalty, doubt)


@functools.cache
def _compiled() -> Callable[..., tuple[Array, ...]]:
    return quick_jit(_solve, brief=False, static_argnames="together")


def _solve(
    rules: tuple[ByIdentity, ...], together: bool, goal: Goal, problem: Problem
) -> tuple[Array, ...]:
    error, within, penalty = (rule.value for rule in rules)
    examples, y, shares = problem.examples, problem.y, jnp.asarray(problem.shares)
    before, smoothed = error(examples.outputs, y), getattr(error, "smoothed", None)
    eps = jnp.finfo(problem.room.start.dtype).eps
    rounding = 8 * eps * jnp.sum(shares * jnp.abs(before)[:, None], axis=0)
    search = Search(within, penalty, together, problem.room, goal)

    def costs(w: Matrix, smoothing: Array) -> tuple[Array, Array]:
        change = examples.change(w)
        change = jnp.sum(change, axis=-1, keepdims=True) if together else change
        flat = flat_outputs(examples.outputs)

        def one_player(change: Array, share: Array, smoothing: Array) -> Array:
            outputs = shaped_outputs(flat + change, examples.outputs)
            true = error(outputs, y)
            both = jnp.stack([true if smoothed is None else smoothed(outputs, y, smoothing), true])
            return jnp.sum(jnp.where(share > 0, share * (both - before), 0), axis=1)

        both = jax.vmap(one_player, (2, 1, 0), 1)(change, shares, smoothing)
        return jnp.sum(both[0]), both

    def advance(s: SearchState) -> SearchState:
        w = search.propose(s)
        gradient, both = jax.grad(costs, has_aux=True)(w, s.smoothing)
        return search.absorb(s, w, Cost(gradient, both[0], both[1], rounding.astype(w.dtype)))

    return search.ends(jax.lax.while_loop(search.is_open, advance, search.first()))
