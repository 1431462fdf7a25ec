"""The second half of a round: a game's chain of links, run for all layers at once or in turn."""

from typing import TYPE_CHECKING

import optax
from jax import Array

from deepgames._xla.ordering import not_before
from deepgames.game.rules import NOT_IN_TURN, agreed_sets, players_in
from deepgames.game.state import GameState, Observation, round_keys
from deepgames.units.alarm import Seen
from deepgames.units.layout import Roster
from deepgames.units.ledger import track_regret
from deepgames.units.population import population
from deepgames.units.referee import referee
from deepgames.units.seating import Seating, seat
from deepgames.units.trees import Batch, Updates

if TYPE_CHECKING:
    from deepgames.game.game import Game


def seating_of(game: "Game", state: GameState) -> Seating:
    return seat(players_in(game, state), game.roster(state), state.params)


def links_of(game: "Game", state: GameState) -> optax.GradientTransformationExtraArgs:
    seating = seating_of(game, state)
    if game.in_turn and seating.is_one_whole:
        raise ValueError(NOT_IN_TURN)
    sets = agreed_sets(seating, game.within, game.roster(state))
    watched = {n: own for n, own in sets.items() if not seating.descriptions[n].stays_within}
    return optax.named_chain(
        ("ledger", track_regret(within=sets, layout=state.division)),
        *((f"tracker{place}", link) for place, link in enumerate(game.track)),
        ("players", population(players_in(game, state), state.division)),
        ("referee", referee(watched, layout=state.division)),
    )


def move_at_once(game: "Game", state: GameState, observed: Observation) -> GameState:
    updates, links = links_of(game, state).update(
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
    game: "Game", state: GameState, observed: Observation
) -> tuple[GameState, dict[str, tuple[GameState, Observation]]]:
    """The state after the round; and the state and the observation at each layer's turn.

    Each turn plays the round again from its start, with what is known so far. So every player and
    every sum advances once, and the last turn gives the whole round.
    """
    layers, now, moved = game.roster(state), state, state
    turns = dict.fromkeys(state.division.order, (state, observed))
    for name in state.division.order:
        if now is not state:
            turns[name] = (
                now,
                game.observe(now, observed.batch, observed.mask, moves=observed.moves),
            )
        grads, awake = as_one_round(layers, turns)
        by_field = {field: getattr(observed.seen, field) for field in Seen._fields}
        seen = {f: {n: getattr(turns[n][1].seen, f)[n] for n in own} for f, own in by_field.items()}
        so_far = observed.replace(grads=grads, awake=awake, seen=Seen(**seen))
        moved = move_at_once(game, state, so_far)
        groups = layers.group(now.params) | {name: layers.group(moved.params)[name]}
        now = state.replace(params=layers.ungroup(groups))
    return now.replace(links=moved.links), turns


def as_one_round(
    layers: Roster, turns: dict[str, tuple[GameState, Observation]]
) -> tuple[Updates, dict[str, Array]]:
    """Each layer's gradients and flags, as they were at its own turn."""
    grads = layers.ungroup({n: layers.group(seen.grads)[n] for n, (_, seen) in turns.items()})
    return grads, {name: seen.awake[name] for name, (_, seen) in turns.items()}


def as_each_layer_saw_it(
    game: "Game", state: GameState, batch: Batch, mask: Array | None
) -> dict[str, tuple[GameState, Observation]]:
    """The state and the observation on which each layer moves. They differ if layers take turns."""
    observed = game.observe(state, batch, mask)
    if game.in_turn:
        return move_in_turn(game, state, observed)[1]
    return dict.fromkeys(observed.awake, (state, observed))
