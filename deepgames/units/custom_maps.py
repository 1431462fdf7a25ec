"""Exact PS-Grad regret against a user's own finite set of maps (Balduzzi 2015, equation 1)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames._xla.products import inner
from deepgames.units.alarm import Awake
from deepgames.units.layout import Layout, Roster
from deepgames.units.ledger import Matrices, accounts, beside_the_ledger, per_waking_round
from deepgames.units.sums import Sum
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
