"""Tuning players equally on a game of teams. Each compiles once, for all its settings and seeds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import deepgames as dg

TUNING_SEEDS, FIRST_FRESH_SEED = (0, 1), 100


class Rival(NamedTuple):
    player: Callable[[jax.Array, jax.Array], Any]  # of its step size, and one other number
    steps: tuple[float, float]  # the ends of the range that is searched
    other: str  # that number's name
    values: tuple[float, ...]


def matching(rule: Callable[..., Any], steps: tuple[float, float]) -> Rival:
    return Rival(lambda step, size: rule(dg.L1Ball(size), step), steps, "radius", (5, 10, 20))


def descent(rule: Callable[..., Any], steps: tuple[float, float]) -> Rival:
    return Rival(lambda step, size: rule(step, dg.L2Ball(size)), steps, "radius", (2, 4, 8))


def adam(rule: Callable[..., Any], steps: tuple[float, float]) -> Rival:
    return Rival(lambda step, b1: dg.whole(rule(step, b1=b1)), steps, "momentum", (0, 0.5, 0.9))


def nprop(steps: tuple[float, float]) -> Rival:
    def player(step: jax.Array, b1: jax.Array) -> Any:
        return lambda reading: dg.nprop_optimiser(reading, step, momentum=b1, b1=b1, weight_decay=0)

    return Rival(player, steps, "momentum", (0, 0.5, 0.9))


def optimistic_adam(step: jax.Array, b1: jax.Array) -> optax.GradientTransformation:
    return optax.optimistic_adam_v2(step, b1=b1, nesterov=False)


class Duel:
    """One rival in self-play, in turn. `teams` is as a config's function returns it."""

    def __init__(
        self, teams: dict[str, Any], rival: Rival, rounds: int, batch_size: int, together: int
    ) -> None:
        policy = teams.get("policy", lambda params: params)

        def losses(params: Any, _: None, key: jax.Array) -> Any:
            if "sample" not in teams:
                return teams["losses"](params, None, key)
            keys = jax.random.split(key, batch_size + 1)
            batch = jax.vmap(teams["sample"], (None, 0))(params, keys[1:])
            return teams["losses"](params, batch, keys[0])

        def run(step: jax.Array, other: jax.Array, seed: jax.Array) -> dict[str, jax.Array]:
            first, playing, scoring = jax.random.split(jax.random.key(seed), 3)
            player = rival.player(step, other)
            game = dg.Game.from_losses(losses, player, in_turn=True, average=policy)
            state = game.init(playing, None, teams["init"](first))
            state, _ = jax.lax.scan(
                lambda s, _: (game.step(s, None)[0], None), state, length=rounds
            )
            average = teams["metrics"](game.average(state), None, scoring)
            last = teams["metrics"](policy(state.params), None, scoring)
            return last | {f"average_{name}": value for name, value in average.items()}

        self.rival, self.together = rival, together
        self._run = jax.jit(
            jax.vmap(run) if together > 1 else lambda *one: run(*(v[0] for v in one))
        )

    def play(self, runs: pd.DataFrame) -> pd.DataFrame:
        """`runs`, whose columns are step, other and seed, with the figures of each."""
        found = []
        for at in range(0, len(runs), self.together):
            part = runs.iloc[np.arange(at, at + self.together) % len(runs)]
            numbers = (jnp.asarray(part[name].to_numpy()) for name in ("step", "other", "seed"))
            found.append(pd.DataFrame(jax.tree.map(np.ravel, self._run(*numbers)), dtype=float))
        return runs.join(pd.concat(found, ignore_index=True))

    def tune(self, trials: int) -> pd.DataFrame:
        """Each setting's means over the tuning seeds. The other number takes its values in turn."""
        steps, others = (
            np.geomspace(*self.rival.steps, trials),
            np.resize(self.rival.values, trials),
        )
        runs = [
            (*pair, seed) for pair in zip(steps, others * 1.0, strict=True) for seed in TUNING_SEEDS
        ]
        played = self.play(pd.DataFrame(runs, columns=["step", "other", "seed"]))
        return played.groupby(["step", "other"]).agg(lambda v: v.mean(skipna=False))

    def confirm(self, scores: pd.Series, seeds: int) -> tuple[str, pd.DataFrame]:
        """The setting with the lowest of `scores`, in words, and its runs on fresh seeds."""
        step, other = scores.idxmin()
        edge = " (edge)" if np.isclose(step, self.rival.steps).any() else ""
        fresh = {"step": step, "other": other, "seed": FIRST_FRESH_SEED + np.arange(seeds)}
        return f"{step:.2g}{edge}, {self.rival.other} {other:g}", self.play(pd.DataFrame(fresh))
