"""The second half of a round: a game's chain of links, run for all layers at once or in turn."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import optax
from jax import Array

from deepgames._xla.ordering import not_before
from deepgames.game.rules import agreed_sets
from deepgames.game.state import GameState, Observation, round_keys
from deepgames.units.alarm import Seen
from deepgames.units.layout import Roster, roster
from deepgames.units.ledger import track_regret
from deepgames.units.player import Rule
from deepgames.units.population import population
from deepgames.units.referee import Sets, referee
from deepgames.units.seating import Players, seat
from deepgames.units.trees import Updates

Links: TypeAlias = optax.GradientTransformationExtraArgs
Turns = dict[str, tuple[GameState, Observation]]  # on which each layer moves


def chain_of_links(
    players: Players, within: Sets, trackers: Sequence[Rule], state: GameState
) -> Links:
    """The ledger, any other trackers, the players and the referee, for the layers of `state`."""
    layers = roster(state.params, layout=state)
    seating = seat(players, layers, state.params)
    sets = agreed_sets(seating, within, layers)
    watched = {n: own for n, own in sets.items() if not seating.descriptions[n].stays_within}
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
