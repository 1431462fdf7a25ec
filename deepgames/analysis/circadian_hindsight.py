"""Regret in hindsight for the players of a game with no network, on their own convex losses."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import PyTree

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.convexity import doubt_about_error
from deepgames.analysis.finite_games import HostHistory, met_by, read_history
from deepgames.analysis.gaps import Units, chosen_units
from deepgames.analysis.search import Bracket, Goal, Room, check_effort, solve, warn_if_not_convex
from deepgames.analysis.slopes import cost_by_slopes
from deepgames.game.circadian import Actions, CircadianGame, Metrics
from deepgames.game.forecaster import NAME, SleepyForecaster, advice
from deepgames.units.checks import known_convex
from deepgames.units.layout import roster
from deepgames.units.trees import Inputs, Targets, Tracked

Past = tuple[Actions, Inputs]  # in each round, the actions that one player met, and the context


class _Actions(NamedTuple):
    """To the solver, a waking round is an example whose output is the player's own action."""

    outputs: Array

    def change(self, weights: Array) -> Array:
        return weights - self.outputs[..., None]


def _own_losses(game: CircadianGame, name: str, actions: Array, past: Past) -> Array:
    def loss(vector: Array, met: Past) -> Array:
        return game.own_loss(ravel_pytree(met[0][name])[1](vector), name, *met)

    return jax.vmap(loss)(actions, past)


def _vectors(actions: PyTree[np.ndarray]) -> Any:
    """One player's action in each round, as a row."""
    leaves = jax.tree.leaves(actions)
    return np.concatenate([v.reshape(len(v), math.prod(v.shape[1:])) for v in leaves], axis=1)


@known_convex
def _no_losses(actions: Array, _: Targets) -> Array:
    return 0 * actions[:, 0]


def _waking_past(game: CircadianGame, history: HostHistory, contexts: Inputs, name: str) -> Targets:
    """Other rounds are dropped, and not just given no weight, since a sleeper's loss may be NaN."""
    rows = np.flatnonzero(history["awake"][name])
    return met_by(game, history, name), jax.tree.map(lambda values: values[rows], contexts)


def _regret(
    game: CircadianGame,
    name: str,
    history: HostHistory,
    past: Targets,
    iterations: int,
    tolerance: float,
) -> Bracket:
    played, losses = _vectors(past[0][name]), functools.partial(_own_losses, game, name)
    within = game.action_sets(jax.tree.map(lambda values: values[0], history["actions"]))[name]
    if game.payoffs is not None:  # a mixed strategy's loss is linear
        known_convex(losses, -np.inf)
    error = losses if len(played) else _no_losses
    if not len(played):  # it never woke, so it has no regret
        played, past = _vectors(history["actions"][name])[:1], None
    rounds, dtype = len(played), played.dtype
    room = Room(
        # A log loss can be infinite in a past round at the last action, but not at the mean one.
        start=played.mean(axis=0, dtype=np.float64).astype(dtype)[:, None],
        reach=np.max(np.sum(played**2, axis=1), keepdims=True),
        paid=np.zeros(1, dtype),
        woke=np.ones(1, bool),
    )
    cost = cost_by_slopes(error, _Actions(played), past, np.full((rounds, 1), 1 / rounds, dtype))
    doubt = doubt_about_error(error, played, past, within)
    goal = Goal(iterations, tolerance)
    return jax.device_put(solve(cost, np.arange(1), error, within, None, room, goal, doubt))


def _require_same_losses(
    game: CircadianGame, name: str, history: HostHistory, past: Targets
) -> None:
    """Inputs other than those that were played would give a wrong regret in silence."""
    rounds = np.flatnonzero(history["awake"][name])
    recorded = history["loss"][name][rounds]
    with jax.default_matmul_precision("highest"):
        again = np.asarray(
            quick_jit(functools.partial(_own_losses, game, name))(_vectors(past[0][name]), past)
        )
    typical = np.sum(abs(recorded), where=np.isfinite(recorded)) / max(len(rounds), 1)
    terms = 1 + max((np.abs(table).max() for table in game.payoffs or ()), default=0)
    slack = 0.01 * typical + 100 * np.finfo(recorded.dtype).eps * terms
    if (wrong := np.flatnonzero(~np.isclose(again, recorded, 0.01, slack, equal_nan=True))).size:
        raise ValueError(
            f"In round {rounds[wrong[0]]}, the history says that {name!r} lost "
            f"{recorded[wrong[0]]:.6g}, but this game and these inputs give {again[wrong[0]]:.6g}. "
            f"Pass the same game, and all that play was given after the state."
        )


def _contexts(game: CircadianGame | SleepyForecaster, *inputs: Inputs, **named: Inputs) -> Inputs:
    """What `play` was given after the state, by the names that it has there."""

    def of_game(contexts: Inputs = None, *, rounds: int | None = None) -> Inputs:
        return contexts  # the history says how many rounds there are

    def of_forecaster(
        xs: Inputs, ys: Targets = None, specialists: ArrayLike | None = None
    ) -> Inputs:
        return xs, ys, specialists

    is_forecaster = isinstance(game, SleepyForecaster)
    try:
        return of_forecaster(*inputs, **named) if is_forecaster else of_game(*inputs, **named)
    except TypeError:
        wanted = "xs, and any ys and specialists," if is_forecaster else "any contexts"
        raise ValueError(f"After the history, pass {wanted} as they were given to play.") from None


def true_regret(
    game: CircadianGame | SleepyForecaster,
    history: Metrics | dict[str, Array],
    *inputs: Inputs,
    iterations: int = 1000,
    tolerance: float = 1e-3,
    **named_inputs: Inputs,
) -> dict[str, Bracket]:
    """Each player's regret in its own convex loss, in a game with no network or for a forecaster.

    It is how much lower the player's loss would have been with the best fixed action, averaged over
    the rounds in which it was awake. Those rounds, and the actions that it met in them, stay as
    they were. `dg.waking_regret` is about the losses' tangents, and is an upper bound on it. A
    player with no action set is compared with the L2 ball of the largest norm that it played.

    Under `abstain="agree"`, a sleeping specialist goes on predicting what the forecaster did in
    that round, whatever the fixed weights. That keeps the loss convex in them.

    Args:
        game: The `CircadianGame` or `SleepyForecaster` that was played.
        history: The second result of its `play`, or any stretch of that along the first axis.
        *inputs: What `play` was given after the state, for the same rounds: a game's contexts, or a
            forecaster's xs, ys and specialists. They must give the losses in the history.
        iterations: The most steps of the search for the best action.
        tolerance: The relative width at which a bracket counts as closed.
        **named_inputs: Any of the inputs, by name.

    Returns:
        {name: `Bracket`}. The regret is from `lower` to `upper`, and can be negative. It is 0 for a
        player that never woke. The one column of `weights` is the best action found. `holds` is
        "proved" in a finite game, and otherwise as for a user's error in `dg.nash_gap`.

    >>> import deepgames as dg
    >>> player = dg.players.ogd(0.5, dg.Box(2.0))
    >>> forecaster = dg.SleepyForecaster(lambda w, x, y: (w @ x - y) ** 2, player)
    >>> xs, ys = np.ones((2, 1)), np.ones(2)
    >>> state, history = jax.jit(lambda: forecaster.play(forecaster.init([0.0]), xs, ys))()
    >>> found = dg.true_regret(forecaster, history, xs, ys)["forecaster"]
    >>> round(found.upper.item(), 2), jax.jit(dg.waking_regret)(state)["forecaster"].item()
    (0.5, 2.0)

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    section 2.1.
    """
    check_effort(iterations, tolerance)
    if not isinstance(game, CircadianGame | SleepyForecaster):
        raise ValueError(
            f"true_regret measures a CircadianGame or a SleepyForecaster, but got a "
            f"{type(game).__name__}. For a network's game, use dg.hindsight_regret."
        )
    contexts = _contexts(game, *inputs, **named_inputs)
    by_player: Any = history
    if isinstance(game, SleepyForecaster) and isinstance(history, dict):
        by_player = {figure: {NAME: values} for figure, values in history.items()}
    inner = game.game if isinstance(game, SleepyForecaster) else game
    record = read_history(inner, by_player)
    rounds = len(jax.tree.leaves(record)[0])
    if lengths := {np.shape(values)[:1] for values in jax.tree.leaves(contexts)} - {(rounds,)}:
        raise ValueError(
            f"The history has {rounds} rounds, so every input must be an array of that length, but "
            f"one has a first axis of {lengths.pop()}."
        )
    if isinstance(game, SleepyForecaster):
        xs, ys, specialists = contexts
        filled = quick_jit(jax.vmap(functools.partial(advice, abstain=game.abstain)))
        contexts = jax.device_get(filled(record["actions"][NAME], xs, specialists)), ys
    found = {}
    for name in record["actions"]:
        past = _waking_past(inner, record, contexts, name)
        _require_same_losses(inner, name, record, past)
        found[name] = _regret(inner, name, record, past, iterations, tolerance)
    warn_if_not_convex(found)
    return found


def circadian_regret(
    game: CircadianGame,
    rounds: Sequence[tuple[Tracked, Inputs]],
    units: Units | Mapping[str, Units],
    iterations: int,
    tolerance: float,
) -> dict[str, Bracket]:
    """`rounds` holds each round's state and context."""
    observe = jax.jit(lambda state, context: game.step(state, context)[1])
    by_round = [(jax.device_get(observe(state, context)), context) for state, context in rounds]
    history, contexts = jax.tree.map(lambda *each: np.stack(each), *by_round)
    return {
        name: _regret(
            game, name, history, _waking_past(game, history, contexts, name), iterations, tolerance
        )
        for name in chosen_units(units, roster(rounds[0][0].params, layout=rounds[0][0]))
    }
