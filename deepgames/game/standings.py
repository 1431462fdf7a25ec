"""Each unit's standing in a game so far."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from deepgames.game.circadian import CircadianGame
from deepgames.game.game import Game, require_game
from deepgames.game.rules import Rules, assignment_of
from deepgames.game.state import GameState
from deepgames.units.description import Figure, Guarantee
from deepgames.units.layout import roster
from deepgames.units.ledger import (
    Account,
    accounts,
    external_regret,
    no_regret_rate,
    per_waking_round,
    regret_multiple,
)
from deepgames.units.population import PopulationState, unit_axes
from deepgames.units.stacks import unpacked
from deepgames.units.trees import OptState, find_states


def _sides(game: Game | CircadianGame, state: GameState) -> Sequence[tuple[Rules, GameState]]:
    return [(game, state)] if isinstance(game, CircadianGame) else game.sides(state)


def guarantees(game: Game | CircadianGame, state: GameState) -> dict[str, Guarantee | None]:
    """What each layer's player promises of its regret, if anything."""
    return {
        name: description.guarantee
        for side in _sides(game, state)
        for name, description in assignment_of(*side).descriptions.items()
    }


def _promised(
    guarantee: Guarantee | None, account: Account, stacked: OptState, weights: Array
) -> tuple[Array, Array]:
    """Each unit's bound, and its measured regret of the same kind, per waking round."""
    nothing = jnp.full(weights.shape[1], jnp.nan)
    if guarantee is None:
        return nothing, nothing

    def by_unit(total: Figure) -> Array:
        totals = jax.vmap(total, (unit_axes(stacked), 1))(stacked, weights)
        return per_waking_round(totals, account.rounds)

    if guarantee.kind == "external":
        return by_unit(guarantee.bound), external_regret(account)
    measured = nothing if guarantee.measured is None else by_unit(guarantee.measured)
    return by_unit(guarantee.bound), measured


def _share(part: Array, whole: Array | int) -> Array:
    """XLA multiplies by the reciprocal, which would make all of something 0.99999994."""
    return jnp.where((part == whole) & (part > 0), 1, part / jnp.maximum(whole, 1))


def standings(game: Game | CircadianGame, state: GameState) -> dict[str, dict[str, Array]]:
    """A table of figures for every unit of a game so far. One that does not apply is NaN.

    Args:
        game: a `Game`, or a `CircadianGame`, whose players count as layers of one unit.
        state: its state.

    Returns:
        For each layer, a mapping from these names to arrays with one entry for each unit.

        - "waking_rounds" and "wake_rate": the number, and the share, of rounds in which it woke.
        - "awake_share": the share of its components that were awake, or NaN if unknown.
        - "regret": as `waking_regret` gives it, with "skipped_rounds" left out.
        - "no_regret_rate" and "relative_regret": D √(Σ‖g‖²) per waking round, and the regret as a
          multiple of it, as `relative_regret` gives it.
        - "bound": its player's guarantee, per waking round.
        - "bounded_regret": its measured regret of the kind that the bound is about.
        - "weights", "zero_weights" and "norm": the number of its weights, the share of them that
          are exactly zero, and their Euclidean norm.

    >>> import deepgames as dg, flax.linen as nn
    >>> game = dg.Game(nn.Dense(2), dg.errors.squared, dg.players.ogd(0.1))
    >>> table = jax.jit(lambda key: standings(game, game.init(key, jnp.ones((1, 3)))))
    >>> table(jax.random.key(0))[""]["weights"].tolist()
    [4, 4]
    """
    if not isinstance(game, CircadianGame):
        require_game(game, "standings")
    promises = guarantees(game, state)
    tables = [_table(side, promises) for _, side in _sides(game, state)]
    return {name: figures for table in tables for name, figures in table.items()}


def regret_figures(account: Account) -> dict[str, Array]:
    """Those of the standings that a ledger alone can give."""
    return {
        "waking_rounds": account.rounds,
        "regret": external_regret(account),
        "no_regret_rate": no_regret_rate(account),
        "relative_regret": regret_multiple(account),
        "skipped_rounds": jnp.full(account.rounds.shape, account.skipped),
        "weights": jnp.full(account.rounds.shape, len(account.gradients.total)),
    }


def _table(state: GameState, promises: dict[str, Guarantee | None]) -> dict[str, dict[str, Array]]:
    weights, table = roster(state.params, layout=state).split(state.params), {}
    shares = _share(state.awake_examples.value, state.examples.value)
    awake_shares = unpacked(shares, {name: w.shape[1] for name, w in weights.items()})
    played = (
        find_states(state, PopulationState)[0].by_layer() if any(map(promises.get, weights)) else {}
    )
    for name, account in accounts(state).items():
        bound, bounded = _promised(promises[name], account, played.get(name), weights[name])
        table[name] = regret_figures(account) | {
            "wake_rate": _share(account.rounds, state.rounds),
            "awake_share": awake_shares[name],
            "bound": bound,
            "bounded_regret": bounded,
            "zero_weights": jnp.mean(weights[name] == 0, axis=0),
            "norm": jnp.linalg.norm(weights[name], axis=0),
        }
    return table
