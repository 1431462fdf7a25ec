"""Exact PS-Grad regret against passing every play through a map (Balduzzi 2015, equation 1).

The maps are a user's own finite set, or all the linear maps of the action set into itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames._xla.batching import one_at_a_time
from deepgames.units.alarm import Awake
from deepgames.units.checks import unknown
from deepgames.units.layout import Layout, Roster
from deepgames.units.ledger import Matrices, accounts, beside_the_ledger, per_waking_round
from deepgames.units.memory import require_device_memory
from deepgames.units.referee import Sets, sets_by_layer
from deepgames.units.sets import ActionSet, Box, L1Ball, L2Ball, Simplex
from deepgames.units.sums import Sum, inner
from deepgames.units.trees import Tracked, find_states


class MapsState(NamedTuple):
    advantages: dict[str, Sum]  # [maps, units]: Σ <g, w - φ(w)>


def track_maps(
    maps: Sequence[Callable[[Array], Array]], *, layout: Layout | None = None
) -> optax.GradientTransformationExtraArgs:
    """An optax link to put beside `track_regret`, which keeps the sums for `map_regret`.

    Args:
        maps: functions from one unit's weight vector to the vector that it might have played.
        layout: how weights divide into units, as for `roster`.

    Returns:
        An optax transformation that passes gradients on unchanged. A game takes it in `track`.

    >>> state = track_maps([jnp.negative, jnp.flip]).init({"w": jnp.zeros(3)})
    >>> state.advantages["w"].total.shape  # a sum for each map and unit
    (2, 1)
    """
    if not maps or not all(map(callable, maps)):
        raise ValueError(f"maps must be a list of one or more functions, but got {maps!r}.")

    def start(layers: Roster) -> MapsState:
        return MapsState(
            {n: Sum.zeros((len(maps), layer.units), layer.dtype) for n, layer in layers.items()}
        )

    def enter(state: MapsState, grads: Matrices, weights: Matrices, counted: Awake) -> MapsState:
        advantages = {}
        for name, w in weights.items():
            images = [jax.vmap(one, 1, 1)(w) for one in maps]
            if any(image.shape != w.shape for image in images):
                raise ValueError(f"Each map must keep a unit's shape, {w.shape[:1]} in {name!r}.")
            terms = jnp.stack([inner(grads[name], w - image) for image in images])
            advantages[name] = state.advantages[name].add(jnp.where(counted[name], terms, 0))
        return MapsState(advantages)

    return beside_the_ledger(start, enter, layout)


def map_regret(state: Tracked) -> dict[str, Array]:
    """Each unit's regret against passing all its plays through the best of the tracked maps.

    The figure is exact for the losses <g, w>, and is averaged over the unit's waking rounds.

    Args:
        state: a game's or an optax state that holds `track_regret` and `track_maps`.

    Returns:
        A mapping from each layer's name to an array with one figure for each unit.

    >>> import deepgames as dg
    >>> tx, w = optax.chain(dg.track_regret(), track_maps([jnp.negative])), {"w": jnp.ones(1)}
    >>> map_regret(tx.update(w, tx.init(w), w)[1])["w"].tolist()  # it lost 1, and -w would lose -1
    [2.0]
    """
    links, ledger = find_states(state, MapsState), accounts(state)
    regrets: dict[str, Array] = {}
    if not links:
        raise ValueError("This state tracks no maps. Chain dg.track_maps(maps), or pass track=.")
    for name, sums in (item for link in links for item in link.advantages.items()):
        regret = per_waking_round(jnp.max(sums.value, axis=-2), ledger[name].rounds)
        regrets[name] = jnp.maximum(regret, regrets.get(name, -jnp.inf))
    return regrets


@one_at_a_time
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
    moments: dict[str, Sum]  # [units, d, d]: Σ g wᵀ


def track_linear_regret(
    layers: str | Sequence[str] | None = None, *, layout: Layout | None = None
) -> optax.GradientTransformationExtraArgs:
    """An optax link to put beside `track_regret`, which keeps the sums for `linear_regret`.

    Args:
        layers: the names of the layers to track; by default all. A unit of d weights costs 2d²
            numbers.
        layout: how weights divide into units, as for `roster`.

    Returns:
        An optax transformation that passes gradients on unchanged. A game takes it in `track`.

    >>> state = track_linear_regret().init({"w": jnp.zeros(3)})
    >>> state.moments["w"].total.shape
    (1, 3, 3)
    """

    def start(found: Roster) -> MomentsState:
        chosen = list(found) if layers is None else [layers] if isinstance(layers, str) else layers
        if absent := [name for name in chosen if name not in found]:
            raise ValueError(unknown("layer", absent[0], found))
        shapes = {n: (found[n].units, found[n].size, found[n].size) for n in chosen}
        size = sum(8 * units * d * d for units, d, _ in shapes.values())
        require_device_memory(
            "Regret against linear maps", size, 2, "Track fewer or narrower layers."
        )
        return MomentsState({name: Sum.zeros(shapes[name], found[name].dtype) for name in chosen})

    def enter(
        state: MomentsState, grads: Matrices, weights: Matrices, counted: Awake
    ) -> MomentsState:
        moments = {}
        for name, moment in state.moments.items():
            g, w = (jnp.where(counted[name], each[name], 0).T for each in (grads, weights))
            moments[name] = moment.add(g[:, :, None].astype(moment.total.dtype) * w[:, None, :])
        return MomentsState(moments)

    return beside_the_ledger(start, enter, layout)


def linear_regret(state: Tracked, within: Sets = None) -> dict[str, Array]:
    """Each unit's regret against replacing every play w by Aw, for the best matrix A.

    A must map the action set into itself. The figure is exact for the losses <g, w>, and is
    averaged over the rounds in which the unit was awake. On the simplex it is swap regret, and
    elsewhere a lower bound on that. Constant maps are not linear on a ball or a box, so there take
    the larger of this and `waking_regret`.

    Args:
        state: a game's or an optax state that holds `track_regret` and `track_linear_regret`.
        within: a built-in set, or a mapping from layers' names to sets. By default it is the
            ledger's own, and with none an L2 ball.

    Returns:
        A mapping from each tracked layer's name to an array with one figure for each unit.

    >>> import deepgames as dg
    >>> tx, w = optax.chain(dg.track_regret(), track_linear_regret()), {"w": jnp.array([1.0, 0.0])}
    >>> _, state = tx.update({"w": jnp.array([3.0, 1.0])}, tx.init(w), w)
    >>> linear_regret(state, dg.Simplex())["w"].tolist()
    [2.0]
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
