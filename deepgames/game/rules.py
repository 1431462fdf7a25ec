"""The rules that every game shares: who plays in which set, and how a round's moves are made."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import jax.numpy as jnp
import optax
from jax import Array

from deepgames._xla.in_place import not_before
from deepgames.game.state import GameState, Observation, round_keys
from deepgames.reading.reading import Found
from deepgames.units.alarm import Seen
from deepgames.units.assignment import Assignment, Players, assign_players
from deepgames.units.description import Description, without_descriptions
from deepgames.units.fitness import require_fit
from deepgames.units.layout import Roster, UnitLayout, roster
from deepgames.units.ledger import track_regret
from deepgames.units.player import Rule, describe_early, require_transformation
from deepgames.units.population import population, require_fit_for
from deepgames.units.referee import Sets, referee, sets_by_layer, start_within
from deepgames.units.sets import ActionSet, same_set
from deepgames.units.stacks import packed
from deepgames.units.sums import Sum
from deepgames.units.trees import Params, Updates, Variables

NOT_IN_TURN = (
    "Layers cannot move in turn under one optimiser for the whole network. "
    "Give each its own: player={'*': dg.whole(tx)}."
)


class Rules(Protocol):
    """What a `Game` and a `CircadianGame` both say."""

    player: Any  # players, or a function of the reading that gives them
    within: Sets
    in_turn: Any
    track: tuple[Rule, ...]


def require_order(in_turn: object) -> None:
    if not isinstance(in_turn, bool | list | tuple):
        raise ValueError(f"in_turn must be True, False or a list of names, but got {in_turn!r}.")


def turns(in_turn: bool | Sequence[str], names: Collection[str]) -> list[list[str]]:
    """The groups of players, or of teams, that move together, in their order within a round."""
    if not in_turn:
        return [list(names)]
    if not isinstance(in_turn, Sequence):  # JAX sorts a dict's keys, so their own order is lost
        return [[n] for n in sorted(names, key=lambda n: (len(n) if n.isdigit() else math.inf, n))]
    if sorted(in_turn) != sorted(names):
        raise ValueError(f"in_turn must list each of {list(names)} once, but got {list(in_turn)}.")
    return [[name] for name in in_turn]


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


def players_in(game: Rules, state: GameState) -> Players:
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


def assignment_of(game: Rules, state: GameState) -> Assignment:
    return assign_players(players_in(game, state), roster(state.params, layout=state), state.params)


def sets_of(game: Rules, state: GameState) -> dict[str, ActionSet | None]:
    return agreed_sets(assignment_of(game, state), game.within, roster(state.params, layout=state))


def links_of(game: Rules, state: GameState) -> Links:
    """The ledger, any other trackers, the players and the referee, for the layers of `state`."""
    layers, players = roster(state.params, layout=state), players_in(game, state)
    assignment = assign_players(players, layers, state.params)
    if game.in_turn and assignment.is_one_whole:
        raise ValueError(NOT_IN_TURN)
    sets = agreed_sets(assignment, game.within, layers)
    watched = {
        n: chosen for n, chosen in sets.items() if not assignment.descriptions[n].stays_within
    }
    return optax.named_chain(
        ("ledger", track_regret(within=sets, layout=state.division)),
        *((f"tracker{place}", link) for place, link in enumerate(game.track)),
        ("players", population(players, state.division)),
        ("referee", referee(watched, layout=state.division)),
    )


def first_state(
    game: Rules, params: Params, collections: Variables, key: Array, division: UnitLayout
) -> GameState:
    """The state before the first round, with each unit's weights brought inside its set."""
    state = GameState(
        params=params,
        collections=collections,
        links={},
        key=key,
        rounds=jnp.zeros((), jnp.int32),
        examples=Sum.zeros((), jnp.float32),
        awake_examples=Sum.zeros((sum(layer.units for layer in division.layers),), jnp.float32),
        division=division,
    )
    if needs_reading(game.player):
        check_early(players_in(game, state), game.within, bool(game.in_turn))
    require_fit_for(assignment_of(game, state), params)
    params = start_within(params, sets_of(game, state), layout=division)
    links = without_descriptions(links_of(game, state).init(params))
    return state.replace(params=params, links=links)


def counted(state: GameState, examples: Array, shares: Mapping[str, Array]) -> GameState:
    """With one more round, of so many `examples`, of which each unit woke for its share."""
    woke = jnp.where(examples > 0, examples * packed(shares, jnp.float32), 0)
    return state.replace(
        rounds=optax.safe_increment(state.rounds),
        examples=state.examples.add(examples),
        awake_examples=state.awake_examples.add(woke),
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
    chain: Links,
    look: Callable[[GameState, str], Observation],
    state: GameState,
    observed: Observation,
) -> tuple[GameState, Turns]:
    """The state after the round; and the state and the observation at each layer's turn.

    The first layer moves on what was `observed`, and each later one takes a new `look`.
    Each turn plays the round again from its start, with what is known so far. So every player and
    every sum advances once, and the last turn gives the whole round.
    """
    layers, now, moved = roster(state.params, layout=state), state, state
    views = dict.fromkeys(state.division.order, (state, observed))
    for name in state.division.order:
        if now is not state:
            views[name] = now, look(now, name)
        grads, awake = as_one_round(layers, views)
        by_field = {field: getattr(observed.seen, field) for field in Seen._fields}
        seen = {
            f: {n: getattr(views[n][1].seen, f)[n] for n in names} for f, names in by_field.items()
        }
        so_far = observed.replace(grads=grads, awake=awake, seen=Seen(**seen))
        moved = move_at_once(chain, state, so_far)
        groups = layers.group(now.params) | {name: layers.group(moved.params)[name]}
        now = state.replace(params=layers.ungroup(groups))
    return now.replace(links=moved.links), views


def as_one_round(layers: Roster, views: Turns) -> tuple[Updates, dict[str, Array]]:
    """Each layer's gradients and flags, as they were at its own turn."""
    grads = layers.ungroup({n: layers.group(seen.grads)[n] for n, (_, seen) in views.items()})
    return grads, {name: seen.awake[name] for name, (_, seen) in views.items()}
