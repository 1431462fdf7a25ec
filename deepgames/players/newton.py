"""NProp (Balduzzi 2015, Algorithm 2): the Online Newton Step as a unit's rule."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from deepgames.players.gradient_descent import rate_at
from deepgames.players.metric_projection import project_in_metric
from deepgames.units.checks import require_positive, require_rate
from deepgames.units.player import Described, vector_player
from deepgames.units.sets import ActionSet
from deepgames.units.sums import inner


class NPropState(NamedTuple):
    rounds: Array
    # S, with A⁻¹ = S Sᵀ. Updating A⁻¹ itself loses definiteness in float32; this cannot.
    root: Array


def times(matrix: Array, vector: Array) -> Array:
    return jnp.matmul(matrix, vector, precision="highest")


def nprop(
    learning_rate: optax.ScalarOrSchedule, epsilon: float, within: ActionSet | None = None
) -> Described:
    """A += g gᵀ; w <- Proj_A(w - learning_rate A⁻¹ g), from A = epsilon I. It holds d² numbers.

    >>> player, w = nprop(1.0, epsilon=3.0), jnp.zeros(1)
    >>> round(player.update(jnp.ones(1), player.init(w), w)[0].item(), 6)
    -0.25
    """
    require_rate("learning_rate", learning_rate)
    require_positive("epsilon", epsilon)

    def start(w: Array) -> NPropState:
        root = jnp.eye(w.size, dtype=w.dtype) / jnp.sqrt(jnp.asarray(epsilon, w.dtype))
        return NPropState(jnp.zeros((), jnp.int32), root)

    def move(g: Array, state: NPropState, w: Array) -> tuple[Array, NPropState]:
        u = times(state.root.T, g)
        pushed, c = times(state.root, u), 1 + inner(u, u)
        root = state.root - jnp.outer(pushed / (c + jnp.sqrt(c)), u)
        step = -jnp.asarray(rate_at(learning_rate, state.rounds), w.dtype) * pushed / c
        if within is not None:
            products = (lambda v: times(root, v)), (lambda v: times(root.T, v))
            step = project_in_metric(within, w + step, *products) - w
        return step, NPropState(optax.safe_increment(state.rounds), root)

    return vector_player(start, move, within, own_metric=True)
