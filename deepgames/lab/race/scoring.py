"""A race's tables, from what its players have done."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.race.search import open_sides
from deepgames.lab.race.stages import Outcome, crossing, score
from deepgames.lab.store.results import choice_in, half_width

FIGURES = ("validation_loss", "validation_error", "test_loss", "test_error")


def _figures(outcome: Outcome) -> list[str]:
    by = outcome.criterion
    return list(dict.fromkeys([*FIGURES, by.column, f"test_{by.name}"]))


def rounds_to_close(gaps: Mapping[int, float], rounds: int) -> float:
    """The length at which a gap to a target closes, or NaN if it is open at the longest.

    Between two lengths, the gap is taken to be linear in the logarithm of the length.
    """
    short, long = crossing(gaps, rounds)
    if math.isinf(long):
        return math.nan
    if not short or math.isinf(gaps[short]):
        return long
    return long * (short / long) ** (gaps[int(long)] / (gaps[int(long)] - gaps[short]))


def _seconds(outcome: Outcome, rounds: int) -> np.ndarray:
    """Of each run that took turns with the other players'; NaN for one that diverged."""
    runs = [outcome.finals[rounds][seed] for seed in outcome.timed]
    seconds = [run["train_seconds"] if run["status"] == "finished" else np.nan for run in runs]
    return np.array(seconds or [np.nan])


def seconds_a_round(outcome: Outcome, rounds: int) -> float:
    """The geometric mean, so that a ratio of two is the mean of the ratios turn by turn."""
    return float(np.exp(np.log(_seconds(outcome, rounds)).mean())) / rounds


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


def _needed(outcome: Outcome, rival: Outcome, rounds: int, end: int = 0) -> tuple[float, bool]:
    """The rounds to a rival's final loss, and whether that is only an upper bound.

    It is so if the next shorter schedule was not tried, or diverged.
    """
    if not np.isfinite(targets := rival.losses(rounds)).all():
        return math.nan, False
    gaps = outcome.gaps(targets, end)
    needed, (short, _) = rounds_to_close(gaps, rounds), crossing(gaps, rounds)
    return needed, not math.isnan(needed) and math.isinf(gaps.get(short, math.inf))


def _speed_ups(home: Outcome, rival: Outcome, rounds: int) -> dict[str, float | bool]:
    """The rival's rounds and seconds over our own, to the loss at which the rival ends.

    The interval holds the lengths at which no difference from that loss could be seen, as in
    Fieller, "Some Problems in Interval Estimation", 1954. An end beyond those tried is NaN.
    """
    theirs, may_be_fewer = _needed(rival, rival, rounds)
    if rival is home or (may_be_fewer and theirs < rounds):  # then the rival's own need is unknown
        theirs = math.nan
    (fewest, is_open), (ours, is_bound), (most, _) = (
        _needed(home, rival, rounds, end) for end in (-1, 0, 1)
    )
    middle, low = theirs / ours, theirs / most
    high = math.nan if is_open or math.isnan(theirs) else rounds / fewest
    paces = np.log(_seconds(rival, rounds) / _seconds(home, rounds))
    by_seconds, doubt = middle * math.exp(paces.mean()), float(half_width(paces))

    def with_doubt(end: float, side: int) -> float:
        """Errors in rounds and in their seconds are independent, so their squares add."""
        centre = end if math.isnan(middle) else middle
        spread = math.hypot(math.log(end / centre), doubt)
        return centre * math.exp(paces.mean() + side * spread)

    return {
        "speed_up_by_rounds": middle,
        "speed_up_by_rounds_low": low,
        "speed_up_by_rounds_high": high,
        "speed_up_by_seconds": by_seconds,
        "speed_up_by_seconds_low": with_doubt(low, -1),
        "speed_up_by_seconds_high": with_doubt(high, 1),
        "speed_up_may_be_more": is_bound and not math.isnan(theirs),
    }


def _row(outcome: Outcome, home: Outcome, first: Outcome, rounds: int) -> dict[str, Any]:
    finals, pace = outcome.finals.get(rounds, {}).values(), seconds_a_round(outcome, rounds)
    (needed, is_bound), target = _needed(outcome, first, rounds), first.losses(rounds).mean()
    row: dict[str, Any] = {
        "player": outcome.entrant.label,
        "trials": len(outcome.trials),
        "diverged_trials": sum(math.isinf(score(run)) for run in outcome.trials),
        "setting": None if outcome.best is None else json.dumps(outcome.settings[outcome.best]),
        "ranges": json.dumps({key: [r.low, r.high] for key, r in outcome.entrant.ranges.items()}),
        "at_edge": bool(edges(outcome)),
        "seeds": len(finals),
        "diverged_seeds": sum(math.isinf(score(run)) for run in finals),
    }
    for figure in _figures(outcome):
        row |= _interval(figure, _by_seed(outcome, rounds, figure))
    for figure in _figures(outcome):
        paired = _by_seed(outcome, rounds, figure) - _by_seed(home, rounds, figure)
        row |= _interval(f"{figure}_difference", paired * (np.nan if outcome is home else 1))
    return row | {
        **choice_in(outcome.entrant.config["train"]),
        "rounds": rounds,
        "seconds": pace * rounds,
        "target": outcome.criterion.sign * target if math.isfinite(target) else math.nan,
        "rounds_to_target": np.round(needed),
        "seconds_to_target": pace * np.round(needed),
        "may_need_fewer": is_bound and outcome is not first,
        **_speed_ups(home, outcome, rounds),
    }


def results_table(outcomes: Sequence[Outcome], rounds: int) -> pd.DataFrame:
    return pd.DataFrame(_row(outcome, outcomes[0], outcomes[1], rounds) for outcome in outcomes)


def trials_table(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """`rate` repeats the number that each player tunes first, whose key is `rate_key`."""
    return pd.DataFrame(
        {
            "player": outcome.entrant.label,
            "trial": number,
            "status": run["status"],
            outcome.criterion.column: outcome.criterion.sign
            * np.nan_to_num(score(run), posinf=np.nan),
            "best": number == outcome.best,
            "rate_key": next(iter(outcome.entrant.ranges), None),
            "rate": setting[next(iter(outcome.entrant.ranges))] if setting else np.nan,
            **setting,
        }
        for outcome in outcomes
        for number, (setting, run) in enumerate(zip(outcome.settings, outcome.trials, strict=False))
    )


def finals_table(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    kept = [
        "status",
        *_figures(outcomes[0]),
        "online_loss",
        "zero_weights",
        "train_seconds",
        "vmapped_with",
    ]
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
    kept = list(dict.fromkeys([*kept, outcomes[0].criterion.column]))
    rows = [
        [outcome.entrant.label, seed, row.round * seconds_a_round(outcome, rounds), *row]
        for outcome in outcomes
        if np.isfinite(outcome.losses(rounds)).all()
        for seed in outcome.finals[rounds]
        for row in pd.read_csv(outcome.final_folder(rounds, seed) / "metrics.csv")[kept].itertuples(
            index=False
        )
    ]
    return pd.DataFrame(rows, columns=["player", "seed", "seconds", *kept])
