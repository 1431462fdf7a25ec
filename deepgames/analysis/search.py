"""The search for each unit's best fixed weights, whatever computes their cost.

The answer is a bracket, a lower and an upper bound, which holds wherever the search stops. Any
point in the set gives a lower bound. The loss is convex, so its tangent at that point gives an
upper bound (the Frank-Wolfe gap). At a kink the bound from a single tangent stops improving, so it
is taken from a running blend of tangents.

The search is spectral projected gradient (Birgin, Martínez and Raydan 2000). It runs for many units
at once, with a step size and a stopping test for each.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.convexity import doubt_about_penalty
from deepgames.units.checks import is_known_convex, require_count, require_positive
from deepgames.units.layout import Matrix
from deepgames.units.ledger import ByIdentity, support_by_unit
from deepgames.units.sets import ActionSet, norm
from deepgames.units.trees import Error, Outputs, Penalty, Targets

PROVED, IF_CONVEX, LOWER_ONLY = "proved", "if convex", "lower end only"


class Bracket(struct.PyTreeNode):
    """For each of `units`, the true figure is from `lower` to `upper`.

    `weights` attain the lower end, a column a unit. `closed` says that the ends agree to the
    tolerance. For a layer as one player, the three arrays of figures have one entry.

    The upper end needs a convex loss. `holds` is "proved" if the loss is known to be one, and "if
    convex" if nothing was seen against that. It is "lower end only" if something was: `reason` then
    says what, and `upper` is infinite.
    """

    units: Array | np.ndarray
    lower: Array
    upper: Array
    closed: Array
    weights: Matrix
    holds: str = struct.field(pytree_node=False, default=IF_CONVEX)
    reason: str | None = struct.field(pytree_node=False, default=None)


def weakest(brackets: Iterable[Bracket]) -> tuple[str, str | None]:
    """The label that all of `brackets` can share, with its reason."""
    labels = [(PROVED, None), *((bracket.holds, bracket.reason) for bracket in brackets)]
    return max(labels, key=lambda label: (PROVED, IF_CONVEX, LOWER_ONLY).index(label[0]))


def joined(brackets: Sequence[Bracket]) -> Bracket:
    """Those of different units of one layer as one, in NumPy."""
    holds, reason = weakest(brackets)
    alike = [bracket.replace(holds=holds, reason=reason) for bracket in brackets]
    found = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *alike)
    if holds != LOWER_ONLY:
        return found
    upper = np.where(np.isnan(found.upper), found.upper, np.inf)
    return found.replace(upper=upper, closed=np.zeros_like(found.closed))


def warn_if_not_convex(brackets: Mapping[str, Bracket]) -> None:
    holds, reason = weakest(brackets.values())
    if holds == LOWER_ONLY:
        warnings.warn(f"There is no upper end, since {reason}.", stacklevel=3)


BLENDS = (0.0, *(3.0**-k for k in range(8)))  # shares of the newest tangent that are tried
GOLDEN = (5**0.5 - 1) / 2
MEMORY = 10  # a step is kept if it beats the worst of this many recent points
CROSSED = "the loss is not convex: during the search it fell below one of its own tangents"

_Tangent = tuple[Array, Matrix]  # the offset and slope of an affine function below the cost


class Goal(NamedTuple):
    """A search stops after so many `iterations`, or once each bracket is closed to `tolerance`."""

    iterations: int
    tolerance: float


class Room(NamedTuple):
    """What each unit may play, besides staying in its set, and what it paid for what it did."""

    start: Matrix | np.ndarray
    reach: Array | np.ndarray  # [units]: with no set, the squared radius of each unit's ball
    paid: Array | np.ndarray  # [players]: the penalty of the weights actually played
    woke: Array | np.ndarray  # [players]: one that never did has no penalty


class Cost(NamedTuple):
    """What some weights add to the error, by player: minus their gain, before the penalty."""

    gradient: Matrix  # of the sum of `smoothed`
    smoothed: Array  # below `true` only for an error with a kink that offers a smooth form
    true: Array
    rounding: Array


def added_error(
    error: Error, outputs: Outputs, moved: Outputs, y: Targets, shares: Array, smoothing: Array
) -> Array:
    """One player's `smoothed`, `true` and `rounding`, if it changes `outputs` to `moved`."""
    before, true, smooth = error(outputs, y), error(moved, y), getattr(error, "smoothed", None)
    smoothed = true if smooth is None else smooth(moved, y, smoothing)
    rounding = 8 * jnp.finfo(smoothing.dtype).eps * jnp.abs(before)
    figures = jnp.stack([smoothed - before, true - before, rounding])
    return jnp.sum(jnp.where(shares > 0, shares * figures, 0), axis=1)


class SearchState(NamedTuple):
    w: Matrix
    gradient: Matrix
    recent: Array  # [MEMORY, players]: smoothed costs of the points kept
    step: Array
    smoothing: Array
    blend: _Tangent  # a weighted mean of the tangents so far
    best: Matrix
    lower: Array
    upper: Array
    rounding: Array
    has_crossed: Array  # whether the cost was ever below a tangent
    turn: Array


def check_effort(iterations: int, tolerance: float) -> None:
    require_count("iterations", iterations)
    require_positive("tolerance", tolerance)


class Search(NamedTuple):
    """From `first()` until it is `closed`, `absorb` the cost of the weights that it `propose`s.

    If the room has one player for several units, its set is the product of their sets.
    """

    within: ActionSet | None
    penalty: Penalty | None
    room: Room
    tolerance: float

    def _by_player(self, values: Array) -> Array:
        return jnp.sum(values, keepdims=True) if len(self.room.paid) == 1 else values

    def _dot(self, a: Matrix, b: Matrix) -> Array:
        return self._by_player(jnp.sum(a * b, axis=0))

    def _project(self, w: Matrix) -> Matrix:
        if self.within is not None:
            return jax.vmap(self.within.project, 1, 1)(w)
        length, radius = jax.vmap(norm, 1)(w), jnp.sqrt(self.room.reach)
        return w * jnp.where(length > radius, radius / length, 1)

    def _with_penalty(self, w: Matrix, cost: Cost) -> Cost:
        if self.penalty is None:
            return cost
        charge, pull = jax.vmap(jax.value_and_grad(self.penalty), 1, (0, 1))(w)
        more = jnp.where(self.room.woke, self._by_player(charge) - self.room.paid, 0)
        gradient = cost.gradient + jnp.where(self.room.woke, pull, 0)
        return Cost(gradient, cost.smoothed + more, cost.true + more, cost.rounding)

    def _blended(self, old: _Tangent, new: _Tangent, is_first: Array) -> tuple[_Tangent, Array]:
        """The mix of two tangents that bounds the gain most tightly, and that bound."""
        old = jax.tree.map(functools.partial(jnp.where, is_first), new, old)

        def mix(share: Array) -> _Tangent:
            return jax.tree.map(lambda a, b: jnp.where(share > 0, a + share * (b - a), a), old, new)

        def bound(share: Array) -> Array:
            offset, slope = mix(share)
            support = support_by_unit(self.within, -slope, jnp.asarray(self.room.reach))
            most = self._by_player(support) - offset
            return jnp.where(jnp.isfinite(most), most, jnp.inf)

        tried = jnp.array(BLENDS, self.room.start.dtype)
        bounds = jax.vmap(bound)(tried)
        return mix(tried[jnp.argmin(bounds, axis=0)]), jnp.min(bounds, axis=0)

    def _is_below(self, tangent: _Tangent, w: Matrix, cost: Array, rounding: Array) -> Array:
        """By more than a network in half precision could account for."""
        offset, slope = tangent
        there = offset + self._dot(slope, w)
        noise = 64 * (rounding + jnp.finfo(w.dtype).eps * (1 + self._dot(abs(slope), abs(w))))
        return cost < there - noise - 0.02 * (abs(cost) + abs(there))

    def first(self) -> SearchState:
        start = jnp.asarray(self.room.start)
        ones = jnp.ones(len(self.room.paid), start.dtype)
        return SearchState(
            w=start,
            gradient=0 * start,
            recent=jnp.tile(jnp.inf * ones, (MEMORY, 1)),
            step=ones,
            smoothing=ones,
            blend=(0 * ones, 0 * start),
            best=start,
            lower=-jnp.inf * ones,
            upper=jnp.inf * ones,
            rounding=0 * ones,
            has_crossed=ones < 0,
            turn=jnp.array(0, jnp.int32),
        )

    def propose(self, s: SearchState) -> Matrix:
        return self._project(s.w - s.step * s.gradient)

    def absorb(self, s: SearchState, w: Matrix, found: Cost) -> SearchState:
        (gradient, cost, true_cost, rounding), dot = self._with_penalty(w, found), self._dot
        tangent = cost - dot(gradient, w), gradient
        rounding += 2 * jnp.finfo(w.dtype).eps * dot(abs(gradient), abs(w))  # of its offset
        blend, upper = self._blended(s.blend, tangent, s.turn == 0)
        crosses = self._is_below(s.blend, w, true_cost, rounding)
        crosses |= self._is_below(tangent, s.best, -s.lower, rounding)
        moved, turned = w - s.w, gradient - s.gradient
        curvature, is_first = dot(moved, turned), jnp.isinf(s.recent[0])
        kept = cost <= jnp.max(s.recent, axis=0) + rounding
        # Mixing Barzilai and Borwein's long and short steps damps the swings of either. Strict
        # alternation can lock into a cycle, so the order has no period.
        spectral = jnp.where(
            s.turn * GOLDEN % 1 < 0.5,
            dot(moved, moved) / curvature,
            curvature / dot(turned, turned),
        )
        step = jnp.where(is_first, s.step, jnp.where(curvature > 0, spectral, 4 * s.step))
        longest = 1e3 * jnp.sqrt((1 + dot(w, w)) / (dot(gradient, gradient) + 1e-30))
        step = jnp.where(kept, jnp.minimum(step, longest), s.step / 4)
        recent = jnp.where(is_first, cost, jnp.concatenate([cost[None], s.recent[:-1]]))
        # When smoothing changes the cost by more than the search can still gain, halve the
        # smoothing and forget the recent costs, which belong to the old function.
        left = jnp.maximum(upper + cost, 0)
        sharpen = kept & (left < true_cost - cost) & (s.smoothing > 100 * jnp.finfo(w.dtype).eps)
        return SearchState(
            w=jnp.where(kept, w, s.w),
            gradient=jnp.where(kept, gradient, s.gradient),
            recent=jnp.where(sharpen, jnp.inf, jnp.where(kept, recent, s.recent)),
            step=step,
            smoothing=jnp.where(sharpen, s.smoothing / 2, s.smoothing),
            blend=blend,
            best=jnp.where(-true_cost > s.lower, w, s.best),
            lower=jnp.fmax(s.lower, -true_cost),
            upper=upper,
            rounding=rounding,
            has_crossed=s.has_crossed | (crosses & (s.turn > 0)),
            turn=s.turn + 1,
        )

    def closed(self, s: SearchState) -> Array:
        floor = 8 * s.rounding + 100 * jnp.finfo(s.w.dtype).eps
        width = self.tolerance * jnp.abs(s.lower) + floor
        return (s.upper - s.lower <= width) & jnp.isfinite(s.lower)


def _turn(
    rules: tuple[ByIdentity, ByIdentity],
    room: Room,
    tolerance: float,
    last: tuple[SearchState, Matrix, Cost] | None,
) -> tuple[SearchState, Matrix, Array]:
    search = Search(rules[0].value, rules[1].value, room, tolerance)
    s = search.first() if last is None else search.absorb(*last)
    return s, search.propose(s), search.closed(s)


@functools.cache
def _compiled() -> Callable[..., tuple[SearchState, Matrix, Array]]:
    return quick_jit(_turn)


def solve(
    cost: Callable[[Matrix, Array], Cost],
    units: Array | np.ndarray,
    error: Error,
    within: ActionSet | None,
    penalty: Penalty | None,
    room: Room,
    goal: Goal,
    doubt: str | None,
) -> Bracket:
    """Bracket each player's largest gain, in NumPy, given the `cost` of weights at a smoothing.

    `doubt` is what a probe saw against the error's convexity, if anything.
    """
    turn = functools.partial(_compiled(), (ByIdentity(within), ByIdentity(penalty)), room)
    s, w, closed = turn(goal.tolerance, None)
    for _ in range(1 + goal.iterations):  # the first cost is that of the start
        with jax.default_matmul_precision("highest"):
            found = cost(w, s.smoothing)
        s, w, closed = turn(goal.tolerance, (s, w, found))
        if np.asarray(closed).all():
            break
    s, closed = jax.device_get((s, closed))
    ends = s.lower - s.rounding, np.maximum(s.upper, s.lower) + s.rounding
    bracket = Bracket(np.asarray(units), *ends, closed, s.best, PROVED)
    if is_known_convex(error) and is_known_convex(penalty):
        return bracket
    doubt = doubt or doubt_about_penalty(penalty, room.start, within)
    if doubt or s.has_crossed.any():
        return joined([bracket.replace(holds=LOWER_ONLY, reason=doubt or CROSSED)])
    return bracket.replace(holds=IF_CONVEX)
