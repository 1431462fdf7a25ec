"""Each unit's standing in a game so far."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from deepgames.units.ledger import accounts, external_regret, find_states, per_waking_round
from deepgames.units.player import is_whole
from deepgames.units.population import PopulationState, players_by_layer, unit_axes


def bound_on(player: Any) -> str | None:
    """The kind of regret that a player's bound is about, if it has one."""
    has_bound = getattr(player, "bound", None) is not None and not is_whole(player)
    return getattr(player, "bound_on", "external") if has_bound else None


def _guarantee(player: Any, state: Any, name: str, weights: Array) -> tuple[Array, Array]:
    """Each unit's bound, and its measured regret of the same kind, per waking round."""
    account, nothing = accounts(state)[name], jnp.full(weights.shape[1], jnp.nan)
    if bound_on(player) is None:
        return nothing, nothing
    stacked = find_states(state, PopulationState)[0].layers[name]

    def by_unit(total: Any) -> Array:
        totals = jax.vmap(total, (unit_axes(stacked), 1))(stacked, weights)
        return per_waking_round(totals, account.rounds)

    if bound_on(player) == "external":
        return by_unit(player.bound), external_regret(account)
    measured = getattr(player, "measured", None)
    return by_unit(player.bound), nothing if measured is None else by_unit(measured)


def _share(part: Array, whole: Array | int) -> Array:
    """XLA multiplies by the reciprocal, which would make all of something 0.99999994."""
    return jnp.where((part == whole) & (part > 0), 1, part / jnp.maximum(whole, 1))


def standings(game: Any, state: Any) -> dict[str, dict[str, Array]]:
    """{layer: {figure: array over units}} for a `Game`. A figure that does not apply is NaN.

    "regret" is external. "bound" is the player's guarantee, and "bounded_regret" the measured
    regret of the kind that it is about. All three are per waking round.
    """
    weights = game._roster(state.params).split(state.params)
    players, table = players_by_layer(game.player, weights), {}
    for name, account in accounts(state).items():
        bound, bounded = _guarantee(players[name], state, name, weights[name])
        table[name] = {
            "waking_rounds": account.rounds,
            "wake_rate": _share(account.rounds, state.rounds),
            "awake_share": _share(state.awake_examples[name].value, state.examples.value),
            "regret": external_regret(account),
            "bound": bound,
            "bounded_regret": bounded,
            "zero_weights": jnp.mean(weights[name] == 0, axis=0),
            "weights": jnp.full(account.rounds.shape, len(weights[name])),
            "norm": jnp.linalg.norm(weights[name], axis=0),
        }
    return table
