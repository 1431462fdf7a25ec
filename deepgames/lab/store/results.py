"""Summing figures up: a sweep's means with intervals over seeds, and a layer's median."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

RACE = "race.json"  # it marks a race's folder
SEED_FIGURES = ("online_loss", "validation_loss", "validation_error", "test_loss", "test_error")


class Criterion(NamedTuple):
    """The validation figure by which runs are chosen. `sign` makes lower better."""

    name: str = "loss"
    sign: int = 1

    @staticmethod
    def of(record: Mapping[Any, Any]) -> "Criterion":
        """From a config's `train` section, a summary, or a row of results."""
        for key, sign in [("minimise", 1), ("maximise", -1)]:
            if isinstance(record.get(key), str):
                return Criterion(record[key], sign)
        return Criterion()

    @property
    def column(self) -> str:
        return f"validation_{self.name}"

    @property
    def better(self) -> str:
        return "lower" if self.sign > 0 else "higher"

    @property
    def best(self) -> str:
        return "lowest" if self.sign > 0 else "highest"


def choice_in(record: Mapping[Any, Any]) -> dict[str, str]:
    """Whichever of the keys `minimise` and `maximise` it sets."""
    return {k: record[k] for k in ("minimise", "maximise") if isinstance(record.get(k), str)}


def cell(value: object) -> object:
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


def _is_below(ours: pd.DataFrame, theirs: pd.DataFrame, chosen: Criterion | None) -> bool:
    """Whether a lower mean over seeds is lower with 95% confidence. One seed cannot show that.

    Unless a figure was `chosen`, it goes by validation error, or by the loss where errors are
    unknown or their means are equal.
    """
    if min(len(ours), len(theirs)) < 2:
        return False
    apart = abs(ours["validation_error"].mean() - theirs["validation_error"].mean())
    by = chosen or Criterion("error" if apart > 1e-12 else "loss")
    low, high = (
        by.sign * runs.sort_values("seed")[by.column].to_numpy(float) for runs in (ours, theirs)
    )
    # A seed gives every setting the same batches, so runs are paired. Counts of errors can differ
    # by the same amount in a few seeds by chance, and then only the settings' own spreads can tell.
    if sorted(ours["seed"]) == sorted(theirs["seed"]) and np.ptp(high - low) > 1e-7:
        reach = half_width(high - low)
    else:
        variance = low.var(ddof=1) / len(low) + high.var(ddof=1) / len(high)
        reach = t_half_width(variance, min(len(low), len(high)) - 1)
    return bool(high.mean() - low.mean() > reach)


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
        all finished, and `best_of_player` marks the lowest for each player. Test figures play no
        part in either. The lowest mean may be luck: `clear_lead` says that a marked setting is
        below each of its rivals with 95% confidence, and `tied_with_best` marks the rivals that
        several seeds could not tell from the `best`. Runs that set `train.minimise` or
        `train.maximise` go by that validation metric instead, in that direction.

    >>> runs = pd.DataFrame({"seed": [0, 1, 2], "score": [1.0, 2.0, 3.0]})
    >>> summarise(runs, ["score"]).loc[0, ["score", "score_ci"]].astype(float).round(3).tolist()
    [2.0, 2.484]
    """
    defaults = {"status": "finished", "validation_loss": np.nan, "validation_error": np.nan}
    choices = {Criterion.of(row) if choice_in(row) else None for row in results.to_dict("records")}
    chosen = choices.pop() if len(choices) == 1 else None  # runs that disagree go by the default
    deciding = [chosen.column] if chosen else ["validation_error", "validation_loss"]
    if chosen:
        figures = [*figures, chosen.column, f"test_{chosen.name}"]
        defaults |= dict.fromkeys(figures[-2:], np.nan)  # which runs that have not ended lack
    results = results.assign(**{k: v for k, v in defaults.items() if k not in results})
    keys = list(results.columns[: results.columns.get_loc("seed")])
    rows, players, runs = [], [], []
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
        runs.append(finished)
        players.append(_players(members).iloc[0])
    table = pd.DataFrame(rows)
    eligible = table[(table["finished"] == table["seeds"]) & table[deciding[-1]].notna()]
    ranked = eligible.round({"validation_error": 12}).sort_values(
        deciding, ascending=not chosen or chosen.sign > 0, kind="stable"
    )
    table.attrs = {"chosen_by": chosen, "ranked": list(ranked.index)}
    leaders = pd.Series(players)[ranked.index].drop_duplicates().index
    best, *others = list(ranked.index) or [None]

    def ties(leader: int) -> list[int]:
        rivals = [at for at in others if leader == best or players[at] == players[leader]]
        return [
            at for at in rivals if at != leader and not _is_below(runs[leader], runs[at], chosen)
        ]

    tied = {leader: ties(leader) for leader in leaders}
    return table.assign(
        best=table.index == best,
        best_of_player=table.index.isin(leaders),
        clear_lead=table.index.isin([leader for leader in leaders if not tied[leader]]),
        tied_with_best=table.index.isin(tied.get(best, [])) & (table["seeds"] > 1),
    )
