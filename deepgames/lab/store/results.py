"""Summing figures up: a sweep's means with intervals over seeds, and a layer's median."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

RACE = "race.json"  # it marks a race's folder
SEED_FIGURES = ("online_loss", "validation_loss", "validation_error", "test_loss", "test_error")


def cell(value: Any) -> Any:
    """A swept value, fit for one cell of a table."""
    return json.dumps(value) if isinstance(value, dict | list) or value is None else value


def result_row(
    swept: dict[str, Any], seed: int, member: str, summary: dict[str, Any]
) -> dict[str, Any]:
    figures = {
        k: v for k, v in summary.items() if not isinstance(v, dict | list) and k not in swept
    }
    known = {key: np.nan if value is None else value for key, value in figures.items()}
    return {key: cell(value) for key, value in swept.items()} | {
        "seed": seed,
        **known,
        "member": member,
    }


def t_half_width(variance: ArrayLike, freedom: float, choices: int = 1) -> np.ndarray:
    """Of an estimate's 95% Student's t interval, widened if it is the best of some `choices`."""
    from scipy.special import stdtrit  # slow to import

    return stdtrit(freedom, 1 - 0.025 / choices) * np.sqrt(variance)


def half_width(values: np.ndarray) -> np.ndarray:
    """Of that interval for the mean over the first axis; NaN for one value."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)
    return t_half_width(values.var(axis=0, ddof=1) / len(values), len(values) - 1)


def layer_quantile(values: np.ndarray, waking_rounds: np.ndarray, at: float = 0.5) -> np.ndarray:
    """The median, or another quantile, over those units on the last axis that ever woke.

    The others have no regret, and most rows of an embedding may be such. NaN if none woke.
    """
    woke = np.asarray(values)[..., waking_rounds > 0]
    if not woke.size:
        return np.full(woke.shape[:-1], np.nan)[()]
    with np.errstate(invalid="ignore"):  # of a run that diverged
        return np.quantile(woke, at, axis=-1)


def _players(results: pd.DataFrame) -> pd.Series:
    """Each run's player. Where whole players were swept, their other arguments are left out."""

    def name(player: Any) -> str:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            choice = json.loads(player)
            return f"plain {choice['name']}" if choice.get("whole") else str(choice["name"])
        return str(player)

    return results["player"].map(name) if "player" in results else pd.Series("", results.index)


def chosen_by(results: pd.DataFrame) -> tuple[str, int] | None:
    """The metric that all runs name in `train.minimise` or `maximise`; and 1 or -1 for which."""
    for key, sign in [("minimise", 1), ("maximise", -1)]:
        if key in results and results[key].notna().all() and results[key].nunique() == 1:
            return results[key].iloc[0], sign
    return None


def summarise(results: pd.DataFrame, figures: Sequence[str] = SEED_FIGURES) -> pd.DataFrame:
    """Average a sweep's figures over seeds, for each setting of the swept keys.

    Args:
        results: a row a run, as `sweep` returns. The columns before `seed` name the setting. A
            frame of your own needs only `seed` and the `figures`; with no `status` column, every
            run counts as finished.
        figures: the columns to average.

    Returns:
        A row a setting. Each figure has its mean over the seeds that finished and, as `NAME_ci`,
        the half-width of that mean's 95% Student's t interval, which is NaN for one seed. `best`
        marks the lowest mean validation error (then validation loss) among settings whose seeds
        all finished, and `best_of_player` marks the lowest for each player. Runs that set
        `train.minimise` or `train.maximise` go by that validation figure instead. Test figures play
        no part in either.

    >>> runs = pd.DataFrame({"seed": [0, 1, 2], "score": [1.0, 2.0, 3.0]})
    >>> summarise(runs, ["score"]).loc[0, ["score", "score_ci"]].astype(float).round(3).tolist()
    [2.0, 2.484]
    """
    defaults = {"status": "finished", "validation_loss": np.nan, "validation_error": np.nan}
    metric, sign = chosen_by(results) or (None, 1)
    deciding = [f"validation_{metric}"] if metric else ["validation_error", "validation_loss"]
    if metric:
        figures = [*figures, *(both := [*deciding, f"test_{metric}"])]
        defaults |= dict.fromkeys(both, np.nan)  # which runs that have not ended lack
    results = results.assign(**{k: v for k, v in defaults.items() if k not in results})
    keys = list(results.columns[: results.columns.get_loc("seed")])
    rows, players = [], []
    for setting, members in (
        results.groupby(keys, sort=False, dropna=False) if keys else [((), results)]
    ):
        finished = members[members["status"] == "finished"]
        row = dict(zip(keys, setting, strict=True)) | {
            "seeds": len(members),
            "finished": len(finished),
        }
        row["diverged"] = int((members["status"] == "diverged").sum())
        for figure in dict.fromkeys([*figures, "validation_loss", "validation_error"]):
            values = finished[figure].to_numpy(float)
            row[figure] = values.mean() if len(values) else np.nan
            row[f"{figure}_ci"] = float(half_width(values))
        rows.append(row)
        players.append(_players(members).iloc[0])
    table = pd.DataFrame(rows)
    eligible = table[(table["finished"] == table["seeds"]) & table[deciding[-1]].notna()]
    ranked = eligible.round({"validation_error": 12}).sort_values(
        deciding, ascending=sign > 0, kind="stable"
    )
    table.attrs = {"metric": metric, "ranked": list(ranked.index)}
    leaders = pd.Series(players)[ranked.index].drop_duplicates().index
    return table.assign(
        best=table.index.isin(ranked.index[:1]), best_of_player=table.index.isin(leaders)
    )
