"""NProp with one curvature matrix for a layer, and a scale for each of its units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from deepgames._xla.batching import only_if
from deepgames.players.curvature import Full, LowRank
from deepgames.players.metric_projection import project_in_metric
from deepgames.players.ogd import rate_at
from deepgames.units.checks import require, require_count, require_positive, require_rate
from deepgames.units.description import Description
from deepgames.units.layout import Matrix
from deepgames.units.memory import require_device_memory, size_in_bytes
from deepgames.units.player import Player
from deepgames.units.scopes import layer_player
from deepgames.units.sets import ActionSet, require_set
from deepgames.units.sums import inner, times, wide

SKETCH = 8  # random combinations of the units' gradients that stand for them in each round
LOW_RANK_SKETCH = 2  # fewer, as a refresh then takes time cubic in their number


class SharedLayer(NamedTuple):
    rounds: Array
    curvature: Full | LowRank  # of the mean unit, as of the last refresh
    signs: Array  # [refresh, units, sketches a round], drawn at the last refresh
    pending: Array  # [refresh, d, sketches a round]: the sketches since then
    squares: Array  # Σ ‖g‖² of each unit


def _signs(rounds: int | Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return jax.random.rademacher(jax.random.key(rounds), shape, dtype)


def nprop_shared(
    learning_rate: optax.ScalarOrSchedule,
    epsilon: float,
    within: ActionSet | None = None,
    refresh: int = 32,
    discount: float = 1.0,
    rank: int | None = None,
) -> Player:
    """NProp with one curvature matrix for a layer, which holds 2d² numbers a layer, not d² a unit.

    Unit j's matrix is s_j C + g gᵀ. C is εI + Σ g gᵀ, averaged over the layer's units, and the
    scale s_j matches its trace to the unit's own. C is estimated from a random sketch of each
    round. The round's own g gᵀ keeps a step bounded where the inverse of C is stale. It has no
    regret bound.

    On the CPU, set OPENBLAS_NUM_THREADS=1, or each refresh slows the rounds after it. The runner
    sees to that itself.

    Args:
        learning_rate: a number, or an optax schedule over all rounds, whoever is awake in them.
        epsilon: the starting curvature ε.
        within: the action set to stay in, if any. It projects in the norm of C.
        refresh: the number of rounds between inversions of C.
        discount: the share of the sums that is kept from one round to the next.
        rank: if given, C keeps only this many of its largest directions, and the trace of the
            others is spread evenly over all. Time and memory are then linear in d.

    Returns:
        A player with the scope of `per_layer`. It also takes a tree of parameters directly.

    >>> player, params = nprop_shared(1.0, epsilon=3.0), {"kernel": jnp.ones((1, 2))}
    >>> updates, _ = jax.jit(lambda: player.update(params, player.init(params), params))()
    >>> [round(v, 3) for v in updates["kernel"][0].tolist()]
    [-0.25, -0.25]
    """
    require_rate("learning_rate", learning_rate)
    require_positive("epsilon", epsilon)
    require_count("refresh", refresh)
    require("discount", discount, lambda value: 0 < value <= 1, "above 0 and at most 1")
    if rank is not None:
        require_count("rank", rank)
    if within is not None:
        require_set(within)

    def start(w: Matrix) -> SharedLayer:
        (d, units), first = w.shape, jnp.array(epsilon, wide(w.dtype))
        curvature: Full | LowRank
        if rank is None or rank >= d:
            curvature, sketches = Full.start(d, first, within is not None), SKETCH
        else:
            curvature, sketches = LowRank.start(d, first, rank), LOW_RANK_SKETCH
        signs = _signs(0, (refresh, units, sketches), first.dtype)
        pending = jnp.zeros((refresh, d, sketches), first.dtype)
        return SharedLayer(
            jnp.zeros((), jnp.int32), curvature, signs, pending, jnp.zeros(units, first.dtype)
        )

    def init(w: Matrix) -> SharedLayer:
        size = size_in_bytes(jax.eval_shape(start, w))
        require_device_memory(
            "The players' state",
            size,
            3,
            "Narrow the layers' inputs, or set a rank.",
            may_be_sharded=True,
        )
        return start(w)

    def update(
        g: Matrix, state: SharedLayer, w: Matrix | None = None, *, awake: Array
    ) -> tuple[Matrix, SharedLayer]:
        if w is None:
            raise ValueError("This player needs its weights: call update(grads, state, params).")
        d, g, rounds = len(g), g.astype(state.squares.dtype), state.rounds
        turn = rounds % refresh
        squares, square = discount * state.squares, jnp.where(awake, inner(g, g), 0)
        scales = (epsilon * d + squares) / (epsilon * d + jnp.mean(squares))
        pushed, stretch = state.curvature.solve(g, square)
        rate = jnp.asarray(rate_at(learning_rate, rounds), g.dtype)
        step = pushed * (-rate / (scales + jnp.maximum(stretch, 0)))
        if within is not None:
            products = state.curvature.root_products()
            project = jax.vmap(lambda v: project_in_metric(within, v, lambda _: products), 1, 1)
            step = jnp.where(square > 0, project(w + step) - w, step)
        signs = (
            state.signs[turn] * awake[:, None]
        )  # which spares a pass over g to zero the sleepers
        pending = state.pending.at[turn].set(times(g, signs) / signs.size**0.5)

        def refreshed(old: tuple[Full | LowRank, Array]) -> tuple[Full | LowRank, Array]:
            curvature = old[0].learn(pending.mT.reshape(-1, d), discount**refresh, epsilon)
            return curvature, _signs(rounds + 1, state.signs.shape, g.dtype)

        curvature, signs = only_if(turn == refresh - 1, refreshed, (state.curvature, state.signs))
        rounds = optax.safe_increment(rounds)
        return step, SharedLayer(rounds, curvature, signs, pending, squares + square)

    about = Description(within=within, metric="own", ignores_sleepers=True)
    return layer_player(optax.GradientTransformation(init, update), about)
