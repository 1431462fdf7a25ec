"""A race's tables, from what its players have done."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.race.search import open_sides
from deepgames.lab.race.stages import Outcome, validation_loss
from deepgames.lab.store.results import half_width

FIGURES = ("validation_loss", "validation_error", "test_loss", "test_error")


def rounds_to(target: float, losses: Mapping[int, float]) -> float:
    """The shortest schedule that ends at `target`, from the final loss at each length; or NaN.

    Between two lengths, the loss is taken to be linear in the logarithm of the length.
    """
    reaching = [rounds for rounds, loss in losses.items() if loss <= target < math.inf]
    if not reaching:
        return math.nan
    long = min(reaching)
    short = max((rounds for rounds in losses if rounds < long), default=None)
    if short is None or math.isinf(losses[short]):
        return long
    return long * (short / long) ** ((target - losses[long]) / (losses[short] - losses[long]))


def seconds_a_round(outcome: Outcome) -> float:
    """The median over the winning setting's runs that had the machine to themselves."""
    alone = [
        run["train_seconds"] / run["rounds"]
        for runs in outcome.finals.values()
        for run in runs.values()
        if run["status"] == "finished" and not run["vmapped_with"]
    ]
    return float(np.median(alone)) if alone else math.nan


def edges(outcome: Outcome) -> dict[str, list[int]]:
    """Each key whose best value has no trial above it (1), or none below it (-1)."""
    if outcome.best is None:
        return {}
    tried, best = outcome.settings[: len(outcome.trials)], outcome.settings[outcome.best]
    return {key: sides for key in best if (sides := open_sides(tried, best, key))}


def _by_seed(outcome: Outcome, rounds: int, figure: str) -> np.ndarray:
    """NaN for a seed that diverged: a mean of the others would flatter the player."""
    runs = outcome.finals.get(rounds, {}).values()
    values = [run[figure] if run["status"] == "finished" else None for run in runs]
    return np.array(values or [None], float)


def _interval(name: str, values: np.ndarray) -> dict[str, float]:
    return {name: values.mean(), f"{name}_ci": float(half_width(values))}


def _rounds_needed(outcome: Outcome, target: float) -> float:
    return rounds_to(target, {length: outcome.mean_loss(length) for length in outcome.finals})


def _speed_ups(home: Outcome, rival: Outcome, rounds: int) -> dict[str, Any]:
    """The rival's rounds and seconds over our own, to the loss at which the rival ends."""
    target = math.inf if rival is home else rival.mean_loss(rounds)
    ours, theirs = (np.round(_rounds_needed(one, target)) for one in (home, rival))
    return {
        "speed_up_by_rounds": theirs / ours,
        "speed_up_by_seconds": theirs * seconds_a_round(rival) / (ours * seconds_a_round(home)),
        "speed_up_may_be_more": ours == min(home.finals, default=None),
    }


def _row(outcome: Outcome, home: Outcome, rounds: int, target: float) -> dict[str, Any]:
    finals, pace = outcome.finals.get(rounds, {}).values(), seconds_a_round(outcome)
    needed = _rounds_needed(outcome, target)
    row: dict[str, Any] = {
        "player": outcome.entrant.label,
        "trials": len(outcome.trials),
        "diverged_trials": sum(math.isinf(validation_loss(run)) for run in outcome.trials),
        "setting": None if outcome.best is None else json.dumps(outcome.settings[outcome.best]),
        "at_edge": bool(edges(outcome)),
        "seeds": len(finals),
        "diverged_seeds": sum(math.isinf(validation_loss(run)) for run in finals),
    }
    for figure in FIGURES:
        row |= _interval(figure, _by_seed(outcome, rounds, figure))
    for figure in FIGURES:
        paired = _by_seed(outcome, rounds, figure) - _by_seed(home, rounds, figure)
        row |= _interval(f"{figure}_difference", paired * (np.nan if outcome is home else 1))
    return row | {
        "rounds": rounds,
        "seconds": pace * rounds,
        "target": target if math.isfinite(target) else math.nan,
        "rounds_to_target": np.round(needed),
        "seconds_to_target": pace * np.round(needed),
        "may_need_fewer": bool(outcome.finals) and needed == min(outcome.finals),
        **_speed_ups(home, outcome, rounds),
    }


def results_table(outcomes: Sequence[Outcome], rounds: int) -> pd.DataFrame:
    target = outcomes[1].mean_loss(rounds)
    return pd.DataFrame(_row(outcome, outcomes[0], rounds, target) for outcome in outcomes)


def trials_table(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """`rate` repeats the number that each player tunes first, whose key is `rate_key`."""
    return pd.DataFrame(
        {
            "player": outcome.entrant.label,
            "trial": number,
            "status": run["status"],
            "validation_loss": np.nan_to_num(validation_loss(run), posinf=np.nan),
            "best": number == outcome.best,
            "rate_key": next(iter(outcome.entrant.ranges), None),
            "rate": setting[next(iter(outcome.entrant.ranges))] if setting else np.nan,
            **setting,
        }
        for outcome in outcomes
        for number, (setting, run) in enumerate(zip(outcome.settings, outcome.trials, strict=False))
    )


def finals_table(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    kept = ["status", *FIGURES, "online_loss", "zero_weights", "train_seconds", "vmapped_with"]
    rows = [
        [outcome.entrant.label, rounds, seed, *(run[name] for name in kept)]
        for outcome in outcomes
        for rounds, runs in outcome.finals.items()
        for seed, run in runs.items()
    ]
    return pd.DataFrame(rows, columns=["player", "rounds", "seed", *kept])


def curves_table(outcomes: Sequence[Outcome], rounds: int) -> pd.DataFrame:
    """The winners' logs, with the seconds that a run on its own takes to each round."""
    kept = ["round", "online_loss", "validation_loss", "validation_error"]
    rows = [
        [outcome.entrant.label, seed, row.round * seconds_a_round(outcome), *row]
        for outcome in outcomes
        if math.isfinite(outcome.mean_loss(rounds))
        for seed in outcome.finals[rounds]
        for row in pd.read_csv(outcome.final_folder(rounds, seed) / "metrics.csv")[kept].itertuples(
            index=False
        )
    ]
    return pd.DataFrame(rows, columns=["player", "seed", "seconds", *kept])
