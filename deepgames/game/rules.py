"""Settling, for each layer of a game, who plays it and in which set."""

from collections.abc import Mapping
from typing import Any

import jax

from deepgames.units.player import is_unconfined, is_whole
from deepgames.units.population import Players, players_by_layer
from deepgames.units.referee import Sets, sets_by_layer
from deepgames.units.sets import ActionSet, same_set


def agreed_set(player: Any, within: ActionSet | None, where: str) -> ActionSet | None:
    """The set that both the player and the game mean. Either may leave it to the other."""
    own = getattr(player, "within", None)
    if within is not None and own is None and is_unconfined(player):
        raise ValueError(
            f"The player{where} projects in its own metric but was given no set, so the game "
            f"would project it onto {within} in the wrong norm. Pass within= to the player."
        )
    if within is not None and own is not None and not same_set(own, within):
        raise ValueError(
            f"The player{where} keeps to {own} but the game says {within}. Give the set once, "
            f"or the same to both."
        )
    return own if within is None else within


def agreed_sets(player: Players, within: Sets, names: Any) -> dict[str, ActionSet | None]:
    players, sets = players_by_layer(player, names), sets_by_layer(within, names)
    return {name: agreed_set(players[name], sets[name], f" of layer {name!r}") for name in names}


def check_early(player: Players, within: Sets, in_turn: bool) -> None:
    """Refuse what can be seen to disagree before the layers are known."""
    if in_turn and is_whole(player):
        raise ValueError(
            "Layers cannot move in turn under one optimiser for the whole network. "
            "Give each its own: player={'*': dg.whole(tx)}."
        )
    if not isinstance(player, Mapping) and not isinstance(within, Mapping):
        agreed_set(player, sets_by_layer(within, [""])[""], "")


def any_whole(player: Players) -> bool:
    return any(map(is_whole, player.values() if isinstance(player, Mapping) else [player]))


def only_layer(name: str, after: Any, before: Any) -> Any:
    """The links' state with one layer's part advanced. Each link keeps a dict by layer."""
    return jax.tree.map(
        lambda new, old: old | {name: new[name]} if name in old else old,
        after,
        before,
        is_leaf=lambda node: isinstance(node, dict),
    )
