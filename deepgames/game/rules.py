"""The rules of a game: who plays in which set, and how a round's moves are made."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import optax
from jax import Array

from deepgames._xla.in_place import not_before
from deepgames.game.state import GameState, Observation, round_keys
from deepgames.reading.reading import Found
from deepgames.units.alarm import Seen
from deepgames.units.assignment import Assignment, Players, assign_players
from deepgames.units.description import Description
from deepgames.units.fitness import require_fit
from deepgames.units.layout import Roster, roster
from deepgames.units.ledger import track_regret
from deepgames.units.player import Rule, describe_early, require_transformation
from deepgames.units.population import population
from deepgames.units.referee import Sets, referee, sets_by_layer
from deepgames.units.sets import ActionSet, same_set
from deepgames.units.trees import Updates

NOT_IN_TURN = (
    "Layers cannot move in turn under one optimiser for the whole network. "
    "Give each its own: player={'*': dg.whole(tx)}."
)


def agreed_set(player: Description, within: ActionSet | None, where: str = "") -> ActionSet | None:
    """The set that both the player and the game mean. Either may leave it to the other."""
    if within is not None and player.cannot_be_projected:
        raise ValueError(
            f"The player{where} projects in its own metric but was given no set, so the game "
            f"would project it onto {within} in the wrong norm. Pass within= to the player."
        )
    if within is not None and player.within is not None and not same_set(player.within, within):
        raise ValueError(
            f"The player{where} keeps to {player.within} but the game says {within}. Give the set "
            f"once, or the same to both."
        )
    return player.within if within is None else within


def agreed_sets(
    assignment: Assignment, within: Sets, layers: Roster
) -> dict[str, ActionSet | None]:
    return {
        name: agreed_set(assignment.descriptions[name], chosen, f" of layer {name!r}")
        for name, chosen in sets_by_layer(within, layers).items()
    }


def players_in(game: Any, state: Any) -> Players:
    """A game's players, once any that is a function of the reading has been given it."""
    return (
        game.player(Found(state.division, state.params))
        if needs_reading(game.player)
        else game.player
    )


def needs_reading(player: object) -> bool:
    """A function that needs more than a reading, such as `optax.sgd` itself, is no player."""
    if not callable(player) or hasattr(player, "update"):
        return False
    return next(iter(inspect.signature(player).parameters), None) not in (None, "learning_rate")


def check_early(player: Any, within: Sets, in_turn: bool = False) -> None:
    """Refuse what can be seen to disagree before the layers are known."""
    if needs_reading(player):
        return
    if isinstance(player, Mapping):
        for rule in player.values():
            require_fit(rule)
        return
    require_transformation(player)
    description = describe_early(player)
    if in_turn and description.scope == "whole":
        raise ValueError(NOT_IN_TURN)
    if not isinstance(within, Mapping):
        agreed_set(description, sets_by_layer(within, [""])[""])
    require_fit(player)


Links: TypeAlias = optax.GradientTransformationExtraArgs
Turns = dict[str, tuple[GameState, Observation]]  # on which each layer moves


def chain_of_links(
    players: Players, within: Sets, trackers: Sequence[Rule], state: GameState
) -> Links:
    """The ledger, any other trackers, the players and the referee, for the layers of `state`."""
    layers = roster(state.params, layout=state)
    assignment = assign_players(players, layers, state.params)
    sets = agreed_sets(assignment, within, layers)
    watched = {n: own for n, own in sets.items() if not assignment.descriptions[n].stays_within}
    return optax.named_chain(
        ("ledger", track_regret(within=sets, layout=state.division)),
        *((f"tracker{place}", link) for place, link in enumerate(trackers)),
        ("players", population(players, state.division)),
        ("referee", referee(watched, layout=state.division)),
    )


def move_at_once(chain: Links, state: GameState, observed: Observation) -> GameState:
    updates, links = chain.update(
        observed.grads,
        state.links,
        state.params,
        awake=observed.awake,
        seen=observed.seen,
        key=round_keys(state)[1],
    )
    readers = links["ledger"].played.total, links["ledger"].reach
    params = optax.apply_updates(state.params, not_before(readers, updates))
    return state.replace(params=params, links=links)


def move_in_turn(
    chain: Links, observe: Callable[..., Observation], state: GameState, observed: Observation
) -> tuple[GameState, Turns]:
    """The state after the round; and the state and the observation at each layer's turn.

    Each turn plays the round again from its start, with what is known so far. So every player and
    every sum advances once, and the last turn gives the whole round.
    """
    layers, now, moved = roster(state.params, layout=state), state, state
    turns = dict.fromkeys(state.division.order, (state, observed))
    for name in state.division.order:
        if now is not state:
            turns[name] = (
                now,
                observe(now, observed.batch, observed.mask, moves=observed.moves),
            )
        grads, awake = as_one_round(layers, turns)
        by_field = {field: getattr(observed.seen, field) for field in Seen._fields}
        seen = {f: {n: getattr(turns[n][1].seen, f)[n] for n in own} for f, own in by_field.items()}
        so_far = observed.replace(grads=grads, awake=awake, seen=Seen(**seen))
        moved = move_at_once(chain, state, so_far)
        groups = layers.group(now.params) | {name: layers.group(moved.params)[name]}
        now = state.replace(params=layers.ungroup(groups))
    return now.replace(links=moved.links), turns


def as_one_round(layers: Roster, turns: Turns) -> tuple[Updates, dict[str, Array]]:
    """Each layer's gradients and flags, as they were at its own turn."""
    grads = layers.ungroup({n: layers.group(seen.grads)[n] for n, (_, seen) in turns.items()})
    return grads, {name: seen.awake[name] for name, (_, seen) in turns.items()}
