"""Weights that a player keeps in its state, to stand in for those that it plays."""

from collections.abc import Callable

import jax
import optax.contrib
from jax import Array

from deepgames.units.assignment import as_subtree
from deepgames.units.layout import Layout, layout_of, roster
from deepgames.units.population import PopulationState
from deepgames.units.trees import OptState, Params, Tracked, find_states


def read_weights(
    state: Tracked,
    params: Params,
    layout: Layout | None,
    kind: type,
    read: Callable[[OptState, Params], Params],
    sees_a_tree: Callable[[OptState], bool],
) -> Params:
    """`params`, with `read(kept, weights)` for the weights of each player that keeps a `kind`.

    `sees_a_tree(kept)` tells a whole player from those of a layer's units or matrix.
    """
    populations = find_states(state, PopulationState)
    # Teams, and the parts of an `optax.partition`, each have a state, and may differ in scope.
    for kept in find_states(state, (PopulationState, kind)):
        params = params if isinstance(kept, PopulationState) else read(kept, params)
    if not find_states(populations, kind):
        return params
    layers = roster(params, layout=layout_of(state, layout))
    groups = layers.group(params)
    for name, of_layer in (item for each in populations for item in each.by_layer().items()):
        layer = layers.layer(name)
        for kept in find_states(of_layer, kind)[:1]:
            if sees_a_tree(kept):
                subtree = read(kept, as_subtree(layer, groups[name]))
                groups[name] = [subtree[leaf.role] for leaf in layer.leaves]
            else:
                groups[name] = layer.from_matrix(read(kept, layer.to_matrix(groups[name])))
    return layers.ungroup(groups)


def has_evaluation_weights(state: Tracked) -> bool:
    return bool(find_states(state, optax.contrib.ScheduleFreeState))


def evaluation_weights(state: Tracked, params: Params, layout: Layout | None) -> Params:
    """The weights to judge a network by. Schedule-free optimisers train at others than these."""

    def read(kept: optax.contrib.ScheduleFreeState, weights: Params) -> Params:
        def of_leaf(w: Array, z: Array) -> Array:
            if isinstance(z, optax.MaskedNode):
                return w
            return optax.contrib.schedule_free_eval_params(kept._replace(z=z), w).astype(w.dtype)

        return jax.tree.map(of_leaf, weights, kept.z)

    kind = optax.contrib.ScheduleFreeState
    return read_weights(state, params, layout, kind, read, lambda kept: isinstance(kept.z, dict))
