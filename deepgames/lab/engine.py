"""The compiled parts of a run. The data stay on the device, and rounds run in scanned chunks."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames.game.game import Game, GameState
from deepgames.game.standings import standings
from deepgames.lab.experiment import PADDING, Experiment
from deepgames.network.passes import awake_shares, run_pass
from deepgames.players.combinators import average_play

CHUNK_ROUNDS = 256
EVALUATION_BATCH = 250


class Evaluation(NamedTuple):
    loss: float
    error: float
    woken: dict[str, np.ndarray]  # whether any example wakes each unit


def padded_table(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, [(0, CHUNK_ROUNDS - len(rows)), (0, 0)], constant_values=PADDING)


class Engine:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.arrays = jax.device_put((experiment.data.x, experiment.data.y))
        self.compile_seconds = self.train_seconds = 0.0
        self._compiled: dict[str, Any] = {}

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(game, *arguments)`. Compiled ahead, it cannot recompile unnoticed."""
        name = function.__name__
        if name not in self._compiled:
            began = time.perf_counter()
            bound = jax.jit(lambda *values: function(self.experiment.game, *values))
            self._compiled[name] = bound.lower(*arguments).compile()
            self.compile_seconds += time.perf_counter() - began
        return self._compiled[name](*arguments)

    def start(self) -> GameState:
        return self._call(self.experiment.start, np.uint32(self.experiment.config.seed))

    def _chunk(
        self, game: Game, state: GameState, arrays: Any, table: Array, rounds: Array
    ) -> tuple[GameState, Array, Array]:
        (state, _), losses = self.scan_rounds(game, (state, None), arrays, table, rounds)
        finite = [jnp.isfinite(values).all() for values in [losses, *jax.tree.leaves(state.params)]]
        return state, losses, jnp.stack(finite).all()

    def scan_rounds(
        self, game: Game, start: Any, arrays: Any, table: Array, rounds: Array, watch: Any = None
    ) -> Any:
        """Scan (state, notes) over the table's first `rounds` rows. Returns those and the losses.

        `watch(notes, state, rows)` sees each round first, in a loop of its own, so that the step
        compiles as it does unwatched.
        """
        experiment = self.experiment

        def scan_round(carry: Any, row: tuple[Array, Array]) -> tuple[Any, Array]:
            (state, notes), (index, rows) = carry, row

            def play(_: Any, carry: tuple[GameState, Array]) -> tuple[GameState, Array]:
                batch = experiment.batch(arrays, rows, carry[0].rounds)
                after, metrics = game.step(carry[0], batch, experiment.mask(rows))
                return after, metrics["loss"].astype(jnp.float32)

            # A loop of one turn or none lets one compilation serve chunks of any length, without
            # the copies of the state that a `cond` would make.
            turns = (index < rounds).astype(jnp.int32)
            if watch is not None:
                notes = jax.lax.fori_loop(0, turns, lambda _, n: watch(n, state, rows), notes)
            state, loss = jax.lax.fori_loop(0, turns, play, (state, jnp.zeros((), jnp.float32)))
            return (state, notes), loss

        return jax.lax.scan(scan_round, start, (jnp.arange(CHUNK_ROUNDS), table))

    def _play(self, state: GameState, rows: np.ndarray) -> tuple[GameState, np.ndarray, bool]:
        table = padded_table(rows)
        began, compiling = time.perf_counter(), self.compile_seconds
        state, losses, finite = self._call(
            self._chunk, state, self.arrays, table, np.int32(len(rows))
        )
        losses = np.asarray(losses)[: len(rows)]
        self.train_seconds += time.perf_counter() - began - (self.compile_seconds - compiling)
        return state, losses, bool(finite)

    def play(self, state: GameState, rows: np.ndarray) -> tuple[GameState, np.ndarray]:
        """Play a round for each row, stopping short of one whose loss or weights are not finite.

        Returns the last good state, and the losses of the rounds that led to it.
        """
        after, losses, finite = self._play(state, rows)
        if finite:
            return after, losses
        good, bad = 0, len(rows)  # weights never recover, so bisect
        while bad - good > 1:
            middle = (good + bad) // 2
            after, _, finite = self._play(state, rows[good:middle])
            state, good, bad = (after, middle, bad) if finite else (state, good, middle)
        return state, losses[:good]

    def _score(self, game: Game, variables: Any, played: Array, arrays: Any, rows: Array) -> Any:
        x, y = self.experiment.batch(arrays, rows, played - 1)
        forward = run_pass(game.model, variables, x)
        woken = {
            name: jnp.any(jnp.asarray(awake_shares(forward.calls[name], layer.units)) > 0, axis=0)
            for name, layer in game._roster(variables["params"]).items()
        }
        mistakes = self.experiment.task.mistakes(forward.outputs, y)
        return game.error(forward.outputs, y), mistakes, woken

    def evaluate(self, state: GameState, split: str) -> Evaluation:
        """Mean loss and error over a split, in evaluation mode; NaN if it is empty."""
        rows = self.experiment.data.rows[split].astype(np.int32)
        if not len(rows):
            return Evaluation(np.nan, np.nan, {})
        # The last batch is filled with repeats, which the means leave out.
        batches = np.resize(rows, (-(-len(rows) // EVALUATION_BATCH), EVALUATION_BATCH))
        scores = [
            jax.device_get(self._call(self._score, state.variables, state.rounds, self.arrays, b))
            for b in batches
        ]
        losses, mistakes, woken = jax.tree.map(lambda *parts: np.stack(parts), *scores)
        loss, error = (v.ravel()[: len(rows)].mean(dtype=np.float64) for v in (losses, mistakes))
        return Evaluation(loss, error, {name: flags.any(axis=0) for name, flags in woken.items()})

    def standings(self, state: GameState) -> dict[str, dict[str, np.ndarray]]:
        return jax.device_get(self._call(standings, state))

    def averaged(self, state: GameState) -> GameState:
        """The state with each unit playing the average of its waking plays."""

        def average(game: Game, state: GameState) -> Any:
            return average_play(state, state.params, layout=game.layout)

        return state.replace(params=self._call(average, state))
