"""Each unit's standing in a game so far."""

import jax
import jax.numpy as jnp
from jax import Array

from deepgames.game.game import Game, GameState
from deepgames.units.ledger import accounts, external_regret, find_states, per_waking_round
from deepgames.units.player import is_whole
from deepgames.units.population import PopulationState, players_by_layer, unit_axes


def _total_bounds(game: Game, state: GameState, weights: dict[str, Array]) -> dict[str, Array]:
    bounds = {}
    for name, player in players_by_layer(game.player, weights).items():
        if getattr(player, "bound", None) is not None and not is_whole(player):
            stacked = find_states(state, PopulationState)[0].layers[name]
            bounds[name] = jax.vmap(player.bound, (unit_axes(stacked), 1))(stacked, weights[name])
    return bounds


def _share(part: Array, whole: Array | int) -> Array:
    """XLA multiplies by the reciprocal, which would make all of something 0.99999994."""
    return jnp.where((part == whole) & (part > 0), 1, part / jnp.maximum(whole, 1))


def standings(game: Game, state: GameState) -> dict[str, dict[str, Array]]:
    """{layer: {figure: array over units}}. A figure that does not apply is NaN."""
    weights = game._roster(state.params).split(state.params)
    bounds, table = _total_bounds(game, state, weights), {}
    for name, account in accounts(state).items():
        nothing = jnp.full(account.rounds.shape, jnp.nan)
        table[name] = {
            "waking_rounds": account.rounds,
            "wake_rate": _share(account.rounds, state.rounds),
            "awake_share": _share(state.awake_examples[name].value, state.examples.value),
            "regret": external_regret(account),
            "bound": per_waking_round(bounds[name], account.rounds) if name in bounds else nothing,
            "zero_weights": jnp.mean(weights[name] == 0, axis=0),
            "weights": jnp.full(account.rounds.shape, len(weights[name])),
            "norm": jnp.linalg.norm(weights[name], axis=0),
        }
    return table
