"""No regret against linear and constant maps of a ball (after Gordon, Greenwald, Marks 2008)."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.batching import one_at_a_time
from deepgames.players.ogd import ogd_adaptive
from deepgames.units.checks import require_positive
from deepgames.units.maps import total_linear_regret
from deepgames.units.player import Player, vector_player
from deepgames.units.sets import ActionSet, L2Ball, norm
from deepgames.units.sums import Sum, inner, times
from deepgames.units.trees import OptState

_svd = one_at_a_time(lambda matrix: tuple(jnp.linalg.svd(matrix)))
_solve = one_at_a_time(lambda matrix, b: jnp.linalg.solve(matrix, b))


@dataclasses.dataclass(frozen=True)
class _Maps:
    """Pairs (A, c) with ‖A‖op + ‖c‖ <= 1, flattened. They stand for w -> Aw + Rc."""

    d: int

    def parts(self, flat: Array) -> tuple[Array, Array]:
        return flat[: -self.d].reshape(self.d, self.d), flat[-self.d :]

    def project(self, flat: Array) -> Array:
        matrix, shift = self.parts(flat)
        (left, values, right), length = _svd(matrix), norm(shift)

        def halve(_: Array, ends: PyTree) -> PyTree:  # for A's share of the budget
            share = (ends[0] + ends[1]) / 2
            wants_more = jnp.sum(jax.nn.relu(values - share)) > jax.nn.relu(length - 1 + share)
            return jnp.where(wants_more, share, ends[0]), jnp.where(wants_more, ends[1], share)

        ends = jnp.zeros((), flat.dtype), jnp.ones((), flat.dtype)
        share = jax.lax.fori_loop(0, jnp.finfo(flat.dtype).nmant + 1, halve, ends)[1]
        matrix = matrix - times(left * jax.nn.relu(values - share), right)
        shift = jnp.where(length > 1 - share, shift * (1 - share) / length, shift)
        return jnp.concatenate([matrix.ravel(), shift])

    def support(self, flat: Array) -> Array:
        matrix, shift = self.parts(flat)
        return jnp.maximum(jnp.sum(_svd(matrix)[1]), norm(shift))

    def diameter(self, _: int) -> float:
        return 2 * self.d**0.5


class AffineMapsState(NamedTuple):
    map: Array
    learner: OptState
    moment: Sum  # Σ g wᵀ
    gradients: Sum
    drift: Sum  # what the plays lost by being fixed points only nearly


def affine_maps(within: ActionSet, learning_rate: float = 1.0) -> Player:
    """A player with no regret against linear and constant maps of an L2 ball into itself.

    It runs `ogd_adaptive` over the maps w -> Aw + b with ‖A‖op + ‖b‖/R <= 1, where R is the radius,
    and plays a fixed point of the map that it holds. Its regret is at most that inner learner's. It
    holds 3d² numbers, and takes a singular value decomposition in each round.

    Args:
        within: an `L2Ball`.
        learning_rate: the inner learner's rate.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> affine_maps(L2Ball(1.0)).bound_on
    'affine'

    Reference: Gordon, Greenwald and Marks, "No-Regret Learning in Convex Games", 2008.
    """
    if not isinstance(within, L2Ball):
        raise ValueError(f"affine_maps plays on an L2Ball, but got within={within!r}.")
    require_positive("learning_rate", learning_rate)
    radius = within.radius

    def learner(d: int) -> Any:
        return ogd_adaptive(learning_rate, _Maps(d))

    def start(w: Array) -> AffineMapsState:
        constant = jnp.concatenate([jnp.zeros(w.size**2, w.dtype), within.project(w) / radius])
        sums = [Sum.zeros(shape, w.dtype) for shape in [(w.size, w.size), w.shape, ()]]
        return AffineMapsState(constant, learner(w.size).init(constant), *sums)

    def move(g: Array, state: AffineMapsState, w: Array) -> tuple[Array, AffineMapsState]:
        moment = jnp.outer(g, w)
        gradient = jnp.concatenate([moment.ravel(), radius * g])
        drift = state.drift.add(inner(g, w) - inner(gradient, state.map))
        change, learnt = learner(w.size).update(gradient, state.learner, state.map)
        matrix, shift = _Maps(w.size).parts(state.map + change)
        # Leaning slightly on the last play makes the fixed point unique even where ‖A‖ = 1.
        lean = float(jnp.finfo(w.dtype).eps) ** 0.5
        system = jnp.eye(w.size, dtype=w.dtype) - (1 - lean) * matrix
        play = within.project(_solve(system, (1 - lean) * radius * shift + lean * w))
        sums = state.moment.add(moment), state.gradients.add(g), drift
        return play - w, AffineMapsState(state.map + change, learnt, *sums)

    def bound(state: AffineMapsState, w: Array) -> Array:
        return learner(w.size).bound(state.learner, state.map) + state.drift.value

    def measured(state: AffineMapsState, _: Array) -> Array:
        external = jnp.trace(state.moment.value) + within.support(-state.gradients.value)
        return jnp.maximum(external, total_linear_regret(state.moment.value, within))

    return vector_player(start, move, within, bound=bound, bound_on="affine", measured=measured)
