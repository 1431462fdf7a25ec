"""NProp with one curvature matrix for a layer, and a scale for each of its units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.custom_batching import sequential_vmap

from deepgames.players.gradient_descent import rate_at
from deepgames.players.metric_projection import project_in_metric
from deepgames.units.checks import require, require_count, require_positive, require_rate
from deepgames.units.layout import Matrix, roster
from deepgames.units.memory import require_memory
from deepgames.units.player import Described, Unconfined, describe
from deepgames.units.sets import ActionSet, require_set
from deepgames.units.sums import inner, times, wide

SKETCH = 8  # random combinations of the units' gradients that stand for them in each round


class Curvature(NamedTuple):
    moment: Array  # Σ g gᵀ of the mean unit, as of the last refresh
    inverse: Array  # of C = εI + moment
    root: Array | None  # S with S Sᵀ = C⁻¹, kept only for projecting
    pending: Array  # [refresh, SKETCH, d]: the sketches since the last refresh
    squares: Array  # Σ ‖g‖² of each unit


class SharedState(NamedTuple):
    rounds: Array
    layers: dict[str, Curvature]
    unconfined: Unconfined | None


@sequential_vmap  # batched LAPACK calls in several layers deadlock XLA on the CPU
def _inverse_root(matrix: Array) -> Array:
    lower = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True).T


def nprop_shared(
    learning_rate: optax.ScalarOrSchedule,
    epsilon: float,
    within: ActionSet | None = None,
    refresh: int = 32,
    discount: float = 1.0,
) -> Described:
    """NProp in which unit j's matrix is s_j C + g gᵀ, for 2d² numbers a layer, not d² a unit.

    C = εI + Σ g gᵀ averaged over the layer's units, and s_j matches its trace to the unit's own.
    C is estimated from a random sketch of each round, and inverted every `refresh` rounds; the
    round's own g gᵀ keeps a step bounded where that inverse is stale. `discount` shrinks the sums
    in each round. It plays whole, on the game's clock, though a unit with no gradient stays put.
    Theorem 6 does not cover it: it has no regret bound.
    """
    require_rate("learning_rate", learning_rate)
    require_positive("epsilon", epsilon)
    require_count("refresh", refresh)
    require("discount", discount, lambda value: 0 < value <= 1, "above 0 and at most 1")
    if within is not None:
        require_set(within)

    def start(w: Matrix) -> Curvature:
        (d, units), dtype = w.shape, wide(w.dtype)
        inverse = jnp.eye(d, dtype=dtype) / jnp.asarray(epsilon, dtype)
        root = None if within is None else jnp.sqrt(inverse)
        pending, squares = jnp.zeros((refresh, SKETCH, d), dtype), jnp.zeros(units, dtype)
        return Curvature(jnp.zeros((d, d), dtype), inverse, root, pending, squares)

    def init(params: Any) -> SharedState:
        layers = roster(params)
        size = sum(8 * layer.size**2 for layer in layers.values())
        require_memory("The players' state", size, 3, "Narrow the layers' inputs.")
        curvatures = {name: start(w) for name, w in layers.split(params).items()}
        return SharedState(jnp.zeros((), jnp.int32), curvatures, None if within else Unconfined())

    def refreshed(own: Curvature, rounds: Array) -> Curvature:
        def invert(carry: Any) -> Any:
            rows = own.pending.reshape(-1, len(own.moment))
            moment = discount**refresh * carry[0] + times(rows.T, rows)
            # Rounding in the moment must never outweigh ε, or the matrix is not positive definite.
            ridge = jnp.maximum(epsilon, 4 * jnp.finfo(moment.dtype).eps * jnp.trace(moment))
            root = _inverse_root(moment + ridge * jnp.eye(len(moment), dtype=moment.dtype))
            return moment, times(root, root.T), None if within is None else root, jnp.array(False)

        is_due = (rounds + 1) % refresh == 0
        found = jax.lax.while_loop(lambda carry: carry[-1], invert, (*own[:3], is_due))
        return Curvature(*found[:3], own.pending, own.squares)

    def move(g: Matrix, own: Curvature, w: Matrix, rounds: Array) -> tuple[Matrix, Curvature]:
        (d, units), g = g.shape, g.astype(own.moment.dtype)
        signs = jax.random.rademacher(jax.random.key(rounds), (units, SKETCH), g.dtype)
        sketch = times(g, signs).T / (units * SKETCH) ** 0.5
        squares, square = discount * own.squares, inner(g, g)
        scales = (epsilon * d + squares) / (epsilon * d + jnp.mean(squares))
        pushed = times(own.inverse, g)
        rate = jnp.asarray(rate_at(learning_rate, rounds), g.dtype)
        step = -rate * pushed / (scales + jnp.maximum(inner(g, pushed), 0))
        if within is not None:
            root: Any = own.root
            products = (lambda v: times(root, v)), (lambda v: times(root.T, v))
            project = jax.vmap(lambda v: project_in_metric(within, v, *products), 1, 1)
            step = jnp.where(square > 0, project(w + step) - w, step)
        own = own._replace(
            pending=own.pending.at[rounds % refresh].set(sketch), squares=squares + square
        )
        return step, refreshed(own, rounds)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, SharedState]:
        if params is None:
            raise ValueError("This player needs its weights: call update(grads, state, params).")
        layers = roster(updates)
        grads, weights, steps, after = layers.split(updates), layers.split(params), {}, {}
        for name, own in state.layers.items():
            steps[name], after[name] = move(grads[name], own, weights[name], state.rounds)
        return layers.join(steps), SharedState(
            optax.safe_increment(state.rounds), after, state.unconfined
        )

    return describe(init, update, within=within, is_whole=True)
