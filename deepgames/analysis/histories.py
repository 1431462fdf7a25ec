"""Reading what `CircadianGame.play` returned."""

from collections.abc import Mapping

import jax
import numpy as np

from deepgames.game.circadian import CircadianGame, Metrics, turns
from deepgames.units.checks import unknown

HostHistory = dict[str, dict[str, np.ndarray]]  # {figure: {player: a value for each round}}


def read_history(game: CircadianGame, history: Metrics) -> HostHistory:
    """The history on the host, once it is seen to be of one play of a game like this one."""
    axes = {"actions": 2, "awake": 1, "loss": 1} | ({"next_actions": 2} if game.in_turn else {})
    given = history if isinstance(history, Mapping) else {}
    if not all(isinstance(given.get(figure), Mapping) for figure in ("actions", "awake", "loss")):
        raise ValueError("history must be the second result of play, with all its figures.")
    if ("next_actions" in history) != bool(game.in_turn):
        raise ValueError(f"This history is not from a game with in_turn={game.in_turn!r}.")
    found = {figure: jax.tree.map(np.asarray, history[figure]) for figure in axes}
    shapes = [(v.shape, axes[figure]) for figure in axes for v in jax.tree.leaves(found[figure])]
    if any(len(shape) != wanted for shape, wanted in shapes):
        raise ValueError(
            f"history must be of one play, with actions of shape [rounds, size], but they have "
            f"shapes {jax.tree.map(np.shape, found['actions'])}. Measure vmapped plays one by one."
        )
    if len(lengths := {shape[0] for shape, _ in shapes}) != 1 or 0 in lengths:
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
    return {other: played[history["awake"][name]] for other, played in actions.items()}
