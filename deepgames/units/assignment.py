"""Settling who plays each layer, and what each of those players says about itself."""

import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

import jax
import optax
from jax import Array

from deepgames.units.alarm import SIGNALS
from deepgames.units.description import Description
from deepgames.units.layout import (
    EVERY_OTHER_LAYER,
    NORMALISATION,
    HasLayout,
    LayerEntry,
    Layout,
    Roster,
    by_layer,
    named_layers,
)
from deepgames.units.player import Rule, Shapes, describe
from deepgames.units.stacks import stacks_of
from deepgames.units.sums import wide
from deepgames.units.trees import Params

Players: TypeAlias = Rule | Mapping[str, Rule]


class Assignment(NamedTuple):
    players: dict[str, Rule]
    descriptions: dict[str, Description]
    is_one_whole: bool  # one player moves the whole tree, and has one state for it


def players_by_layer(player: Players, names: Collection[str]) -> dict[str, Rule]:
    players = by_layer(player, names, "player")
    if missing := [name for name, chosen in players.items() if chosen is None]:
        raise ValueError(f"No player for layers {missing}. Name each, or give '*' for the rest.")
    return players


def for_the_part(player: Players, layers: Roster, layout: Layout | None) -> Players:
    """A mapping for a model that was read, without the layers that a mask has hidden."""
    if not isinstance(player, Mapping) or not isinstance(layout, HasLayout):
        return player
    read = {layer.name: layer for layer in layout.division.layers}
    if len(read) == len(layers):
        return player
    named = named_layers(player, read, "player")
    rest = {name: rule for name, rule in player.items() if name == EVERY_OTHER_LAYER}
    return rest | {name: rule for name, rule in named.items() if name in layers}


def as_subtree(layer: LayerEntry, values: list[Array]) -> dict[str, Array]:
    """A layer as a whole player sees it: its kernel and bias by name."""
    return {leaf.role: value for leaf, value in zip(layer.leaves, values, strict=True)}


def _shapes(layer: LayerEntry, whole: Params) -> Shapes:
    dtype = wide(layer.leaves[0].dtype)
    return {
        "unit": jax.ShapeDtypeStruct((layer.size,), dtype),
        "layer": jax.ShapeDtypeStruct((layer.size, layer.units), dtype),
        "whole": whole,
    }


def _assign_players(player: Players, layers: Roster, params: Params) -> Assignment:
    players = players_by_layer(player, layers)
    if not layers:  # as in the part of an `optax.partition` that has no weights
        return Assignment({}, {}, False)
    if not isinstance(player, Mapping):
        found = describe(player, _shapes(next(iter(layers.values())), params))
        everywhere = found[EVERY_OTHER_LAYER]
        descriptions = {name: found.get(name, everywhere) for name in layers}
        return Assignment(players, descriptions, everywhere.scope == "whole")
    descriptions, groups = {}, layers.group(params)
    for stack in stacks_of(layers.values(), lambda layer: id(players[layer.name])):
        first, values = stack.layers[0], groups[stack.name]
        found = describe(players[stack.name], _shapes(first, as_subtree(first, values)))
        # A subtree is at most one layer.
        descriptions |= dict.fromkeys(stack.names, list(found.values())[-1])
    return Assignment(players, {name: descriptions[name] for name in layers}, False)


def assign_players(player: Players, layers: Roster, params: Params) -> Assignment:
    """Each layer's player and description. `layers` is the roster of `params`.

    A player that is for all layers, and has a set of its own, leaves normalisations as they are.
    """
    assignment, named = (
        _assign_players(player, layers, params),
        named_layers(player, layers, "player"),
    )
    spared = [
        name
        for name, about in assignment.descriptions.items()
        if layers[name].kind == NORMALISATION and name not in named
        if about.within is not None and about.scope != "whole"
    ]
    if spared:
        warnings.warn(
            f"The player's action set is not meant for a normalisation's scale or bias, so those "
            f"({spared[0]!r} is one) stay as they are. To train them, give them a player of their "
            f"own: {{'*': player, 'normalisation': optax.adam(1e-3)}}.",
            stacklevel=1,
        )
    players = assignment.players | dict.fromkeys(spared, optax.set_to_zero())
    descriptions = assignment.descriptions | dict.fromkeys(spared, Description("unit"))
    return Assignment(players, descriptions, assignment.is_one_whole)


def signals_of(descriptions: Collection[Description]) -> frozenset[str]:
    """Those of a layer's inputs, δ and second moments that any of the players would use."""
    return frozenset(SIGNALS) & {
        name for about in descriptions for name in about.needs | about.takes
    }


def signals_asked_for(tx: Rule, layers: Roster, params: Params) -> frozenset[str]:
    return (
        signals_of(assign_players(tx, layers, params).descriptions.values())
        if layers
        else frozenset()
    )
