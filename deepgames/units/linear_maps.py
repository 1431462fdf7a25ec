"""Exact PS-Grad regret against the linear maps of a set into itself, from M = Σ g wᵀ."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.custom_batching import sequential_vmap

from deepgames.units.alarm import Awake, own_share, who_is_awake
from deepgames.units.checks import unknown
from deepgames.units.layout import Layout, roster
from deepgames.units.ledger import accounts, find_states, per_waking_round
from deepgames.units.memory import require_memory
from deepgames.units.referee import Sets, sets_by_layer
from deepgames.units.sets import ActionSet, Box, L1Ball, L2Ball, Simplex
from deepgames.units.sums import Sum


@sequential_vmap  # batched LAPACK calls in several layers deadlock XLA on the CPU
def _nuclear_norm(matrix: Array) -> Array:
    return jnp.sum(jnp.linalg.svd(matrix, compute_uv=False))


def total_linear_regret(moment: Array, within: ActionSet | None) -> Array:
    """The largest Σ<g, w - Aw> over matrices A that map the set into itself."""
    if within is None or isinstance(within, L2Ball):
        return jnp.trace(moment) + _nuclear_norm(moment)
    if isinstance(within, L1Ball | Box):
        axis = 0 if isinstance(within, L1Ball) else 1
        return jnp.trace(moment) + jnp.sum(jnp.max(jnp.abs(moment), axis=axis))
    if isinstance(within, Simplex):
        return jnp.sum(jnp.diagonal(moment) - jnp.min(moment, axis=0))
    raise ValueError(f"Regret against linear maps needs a built-in set, but got {within!r}.")


class MomentsState(NamedTuple):
    moments: dict[str, Sum]  # [units, d, d]


def track_linear_regret(
    layers: Any = None, *, layout: Layout | None = None
) -> optax.GradientTransformationExtraArgs:
    """A link to put beside `track_regret`, for `linear_regret`. It holds 2d² numbers a unit."""

    def init(params: Any) -> MomentsState:
        found = roster(params, layout=layout)
        chosen = list(found) if layers is None else [layers] if isinstance(layers, str) else layers
        for name in set(chosen) - set(found):
            raise ValueError(unknown("layer", name, found))
        shapes = {n: (found[n].units, found[n].size, found[n].size) for n in chosen}
        size = sum(8 * units * d * d for units, d, _ in shapes.values())
        require_memory("Regret against linear maps", size, 2, "Track fewer or narrower layers.")
        dtypes = {name: found[name].leaves[0].dtype for name in chosen}
        return MomentsState({name: Sum.zeros(shapes[name], dtypes[name]) for name in chosen})

    def update(
        updates: Any, state: Any, params: Any = None, *, awake: Awake | None = None, **_: Any
    ) -> tuple[Any, MomentsState]:
        found = roster(updates, layout=layout)
        grads, weights = found.split(updates), found.split(params)
        alarm, moments = who_is_awake(grads, own_share(awake, updates)), {}
        for name, moment in state.moments.items():
            g = jnp.where(alarm[name], grads[name], 0).astype(moment.total.dtype)
            moments[name] = moment.add(g.T[:, :, None] * weights[name].T[:, None, :])
        return updates, MomentsState(moments)

    return optax.GradientTransformationExtraArgs(init, update)


def linear_regret(state: Any, within: Sets = None) -> dict[str, Array]:
    """Each tracked unit's exact PS-Grad waking regret against linear maps: {layer: [units]}.

    On the simplex it is swap regret; elsewhere it is a lower bound on that. Constant maps are not
    linear on a ball or a box, so there take the larger of this and `waking_regret`.
    """
    moments = {n: m for link in find_states(state, MomentsState) for n, m in link.moments.items()}
    if not moments:
        raise ValueError(
            "This state tracks no linear maps. Chain dg.track_linear_regret(), or give the game "
            "track=[dg.track_linear_regret()]."
        )
    found = accounts(state)
    sets = sets_by_layer(within, found)

    def regret(name: str) -> Array:
        chosen = found[name].action_set if sets[name] is None else sets[name]
        total = jnp.vectorize(lambda m: total_linear_regret(m, chosen), signature="(d,d)->()")
        return per_waking_round(total(moments[name].value), found[name].rounds)

    return jax.tree.map(regret, {name: name for name in moments})
