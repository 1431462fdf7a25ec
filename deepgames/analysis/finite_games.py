"""Measures of a game with finitely many moves: exploitability, and the distribution of play."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from deepgames.game.circadian import CircadianGame, Metrics
from deepgames.game.rules import turns
from deepgames.units.checks import is_traced, unknown

HostHistory = dict[str, dict[str, np.ndarray]]  # {figure: {player: a value for each round}}


def read_history(game: CircadianGame, history: Metrics) -> HostHistory:
    """The history on the host, once it is seen to be of one play of a game like this one."""
    figures = ["actions", "awake", "loss", *(["next_actions"] if game.in_turn else [])]
    given = history if isinstance(history, Mapping) else {}
    if not all(isinstance(given.get(figure), Mapping) for figure in ("actions", "awake", "loss")):
        raise ValueError("history must be the second result of play, with all its figures.")
    if ("next_actions" in history) != bool(game.in_turn):
        raise ValueError(f"This history is not from a game with in_turn={game.in_turn!r}.")
    found = {figure: jax.tree.map(np.asarray, history[figure]) for figure in figures}
    if any(values.ndim != 1 for values in jax.tree.leaves([found["awake"], found["loss"]])):
        raise ValueError(
            f"history must be of one play, with actions of shape [rounds, size], but they have "
            f"shapes {jax.tree.map(np.shape, found['actions'])}. Measure vmapped plays one by one."
        )
    if len(lengths := set(map(len, jax.tree.leaves(found)))) != 1 or 0 in lengths:
        raise ValueError(f"history needs one number of rounds above 0, but has {sorted(lengths)}.")
    return found


def met_by(game: CircadianGame, history: HostHistory, name: str) -> dict[str, np.ndarray]:
    """Everyone's actions as one player met them, in the rounds in which it was awake."""
    actions = dict(history["actions"])
    if name not in actions:
        raise ValueError(unknown("player", name, actions))
    for movers in turns(game.in_turn, actions):
        if name in movers:
            break
        actions |= {earlier: history["next_actions"][earlier] for earlier in movers}
    return jax.tree.map(lambda played: played[history["awake"][name]], actions)


SLACK = 1e-3  # by which rounding may take the sum of an averaged action away from 1


class Exploitability(NamedTuple):
    nash_conv: Array
    by_player: dict[str, Array]


def _payoffs(game: CircadianGame) -> dict[str, Array]:
    if (tables := getattr(game, "payoffs", None)) is None:
        raise ValueError("This needs a game with payoffs, from dg.CircadianGame.finite.")
    return {str(place): table for place, table in enumerate(tables)}


def _require_fit(tables: dict[str, Array], actions: Mapping[str, npt.ArrayLike]) -> None:
    wanted = {name: (moves,) for name, moves in zip(tables, tables["0"].shape, strict=True)}
    if (given := {name: np.shape(action)[-1:] for name, action in actions.items()}) != wanted:
        raise ValueError(f"The payoffs need actions whose last axes are {wanted}, but got {given}.")


def _probabilities(name: str, action: Array) -> Array:
    if not is_traced(action):
        values = np.asarray(action)
        if not (np.all(values >= -1e-6) and np.all(abs(values.sum(axis=-1) - 1) <= SLACK)):
            raise ValueError(
                f"The action of {name!r} must be probabilities, at least 0 and with a sum of 1, "
                f"but got {np.array2string(values, threshold=12)}."
            )
    return action / jnp.sum(action, axis=-1, keepdims=True)


def exploitability(game: CircadianGame, profile: Mapping[str, npt.ArrayLike]) -> Exploitability:
    """How far a profile of a finite game is from a Nash equilibrium.

    A profile gives each player a probability for each move, and the players draw their moves
    independently. A player's gain is the expected payoff of its best move against the others, less
    that of its own action. Every player counts, whatever the game's alarm.

    Args:
        game: A game from `dg.CircadianGame.finite`.
        profile: {name: probabilities}, such as `state.params` or the means of a history's
            "actions". Leading axes, such as one for rounds, give a figure for each profile.

    Returns:
        A named pair. `by_player` is {name: its gain}. `nash_conv` is the sum of the gains, called
        NashConv, and is 0 exactly at a Nash equilibrium. It is not divided by the number of
        players, as exploitability is by some authors.

    >>> import deepgames as dg
    >>> pennies = jnp.array([[1.0, -1.0], [-1.0, 1.0]])
    >>> game = dg.CircadianGame.finite([pennies, -pennies], dg.players.ogd(0.1))
    >>> found = dg.exploitability(game, {"0": [0.75, 0.25], "1": [0.5, 0.5]})
    >>> found.nash_conv.item(), found.by_player["0"].item(), found.by_player["1"].item()
    (0.5, 0.0, 0.5)
    """
    actions = {name: jnp.asarray(action, float) for name, action in profile.items()}
    tables, gains = _payoffs(game), {}
    _require_fit(tables, actions)
    actions = {name: _probabilities(name, actions[name]) for name in tables}
    for axis, (name, table) in enumerate(tables.items()):
        operands: list[Any] = [table, list(range(len(tables)))]
        for other, action in enumerate(actions.values()):
            operands += [action, [..., other]] if other != axis else []
        values = jnp.einsum(*operands, [..., axis], precision="highest")  # of each of its moves
        shortfalls = jnp.max(values, axis=-1, keepdims=True) - values
        gains[name] = jnp.sum(actions[name] * shortfalls, axis=-1)
    return Exploitability(sum(gains.values(), jnp.zeros(())), gains)


def joint_play(game: CircadianGame, history: Metrics, *, seen_by: str | None = None) -> np.ndarray:
    """The joint distribution of play in a finite game: the probability of each choice of moves.

    It is the mean over rounds of the product of the players' actions, and not the product of their
    means. This is the distribution that `dg.equilibrium` is about, if all players are always awake
    and move at once. A sleeper counts with the action that it holds, as in the others' payoffs.

    Args:
        game: A game from `dg.CircadianGame.finite`.
        history: The second result of `game.play`.
        seen_by: A player's name, to count only the rounds in which it was awake, with the actions
            that it met. Its regrets are its gains from deviating from that distribution. Players
            who take turns meet different actions, so there a name must be given.

    Returns:
        A NumPy array in double precision, shaped like the payoffs, whose sum is 1. It is all NaN if
        `seen_by` never woke.

    >>> import deepgames as dg, jax
    >>> player = dg.players.ogd(2.0, dg.Simplex())
    >>> game = dg.CircadianGame.finite([np.eye(2), np.eye(2)], player)
    >>> _, history = jax.jit(lambda: game.play(game.init({"0": [1, 0], "1": [0, 1]}), rounds=2))()
    >>> dg.joint_play(game, history).tolist()  # each copies the other's last move, so they miss
    [[0.0, 0.5], [0.5, 0.0]]
    """
    tables, past = _payoffs(game), read_history(game, history)
    _require_fit(tables, past["actions"])
    if game.in_turn and seen_by is None:
        raise ValueError(
            f"Players who take turns meet different actions, so they share no joint distribution. "
            f"Say whose you want, with seen_by= one of {list(tables)}."
        )
    actions = past["actions"] if seen_by is None else met_by(game, past, seen_by)
    operands: list[Any] = []
    for axis, name in enumerate(tables, start=1):
        operands += [actions[name].astype(np.float64), [0, axis]]
    total = np.einsum(*operands, list(range(1, len(tables) + 1)))
    rounds = len(actions["0"])
    return total / rounds if rounds else np.full(total.shape, np.nan)
