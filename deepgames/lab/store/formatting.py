"""Figures as text, shared by the terminal and the report."""

import decimal
import math
from typing import Any, NamedTuple

import pandas as pd

from deepgames.lab.store.results import SEED_FIGURES, Criterion

Row = dict[Any, Any]  # of a data frame, by column


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def number(value: float | None, digits: int = 3, rounding: str | None = None) -> str:
    """To so many significant digits: the nearest, or by one of `decimal`'s ways of `rounding`."""
    if value is None or math.isnan(value):
        return "unknown"
    if rounding is not None:
        value = float(decimal.Context(digits, rounding).create_decimal(repr(float(value))))
    return f"{value:.{digits}g}"


def at_most(value: float | None) -> str:
    """Rounded up, so that a bound stays one."""
    return number(value, rounding=decimal.ROUND_CEILING)


def at_least(value: float | None) -> str:
    return number(value, rounding=decimal.ROUND_FLOOR)


def bracket(lower: float | None, upper: float | None, before: str = "") -> str:
    """An end that is None is unknown. If neither is, they come after the word `before`."""
    if lower is None:
        return "unknown" if upper is None else f"at most {at_most(upper)}"
    if upper is None:
        return f"at least {at_least(lower)}"
    return f"{before} {at_least(lower)} to {at_most(upper)}".lstrip()


def counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def percent(value: float | None, digits: int = 1) -> str:
    return "unknown" if pd.isna(value) else f"{value:.{digits}%}"


def skipping_warnings(skipped: float) -> list[str]:
    if not skipped > 0:  # which is also so of a count that is unknown
        return []
    return [f"Regret leaves out {skipped:,.0f} round(s) in which a gradient was not finite."]


def sweep_table(settings: pd.DataFrame) -> Table:
    """From the frame of `summarise`. Errors are shown where there are any, and else losses."""
    keys = list(settings.columns[: settings.columns.get_loc("seeds")])
    kind = (
        "error" if settings[["validation_error", "test_error"]].notna().any(axis=None) else "loss"
    )
    figures = [name for name in SEED_FIGURES if name == "online_loss" or name.endswith(kind)]
    if chosen := settings.attrs.get("chosen_by"):
        known = [name for name in figures[:1] if settings[name].notna().any()]
        figures = [*known, chosen.column, f"test_{chosen.name}"]

    def interval(row: Row, figure: str) -> str:
        return with_interval(
            row[figure], row[f"{figure}_ci"], figure in ("validation_error", "test_error")
        )

    def note(row: Row) -> str:
        word = "best" if row["clear_lead"] else (chosen or Criterion()).best
        if row["best"]:
            return word
        if row["tied_with_best"]:
            return "tied"
        if row["best_of_player"]:
            return f"its player's {word}"
        return f"{row['diverged']} diverged" if row["diverged"] else ""

    rows = [
        [*(str(row[key]) for key in keys), f"{row['finished']}/{row['seeds']}"]
        + [*(interval(row, figure) for figure in figures), note(row)]
        for row in settings.to_dict("records")
    ]
    return Table(
        [*keys, "seeds", *(name.replace("_", " ") for name in figures), ""], rows, len(keys)
    )


def sweep_verdict(settings: pd.DataFrame) -> str:
    """Whether any setting is best, from the frame of `summarise`."""
    if len(settings) < 2 or not settings["best"].any():
        return ""
    (row,) = settings[settings["best"]].to_dict("records")
    keys = settings.columns[: settings.columns.get_loc("seeds")]
    name = ", ".join(str(row[key]) if key == "setting" else f"{key}={row[key]}" for key in keys)
    usual = Criterion("loss" if pd.isna(row["validation_error"]) else "error")
    by = settings.attrs.get("chosen_by") or usual
    if (settings["finished"] == settings["seeds"]).sum() == 1:
        return f"The best setting is {name}. It is the only one whose seeds all finished."
    if row["clear_lead"]:
        return f"The best setting is {name}. It leads on validation data with 95% confidence."
    why = "one seed cannot show that a lead is more than luck"
    if row["seeds"] > 1 and (tied := settings["tied_with_best"].sum()):
        why = f"these seeds cannot tell it from {counted(tied, 'other setting')}, marked as tied"
    leads = f"The {by.best} mean validation {by.name} is that of {name}"
    return f"No setting is clearly best. {leads}, but {why}."


def with_interval(mean: float, spread: float, is_share: bool = False, sign: str = "") -> str:
    """To the second digit of the interval's half-width, so that two rows can be told apart."""
    if pd.isna(mean):
        return "-"
    if is_share and not sign and spread > min(mean, 1 - mean):  # no share lies outside 0 to 1
        low, high = (f"{end:.1%}" for end in (max(mean - spread, 0), min(mean + spread, 1)))
        return f"{mean:.2%} ({low} to {high})"
    if is_share:
        return f"{mean:{sign}.2%}" + ("" if pd.isna(spread) else f" ± {spread:.2%}")
    if not 1e-7 < spread < 1e5:
        return f"{mean:{sign}.4g}" + ("" if pd.isna(spread) else f" ± {spread:.2g}")
    places = max(1 - math.floor(math.log10(spread)), 0)
    return f"{mean:{sign}.{places}f} ± {spread:.{places}f}"
