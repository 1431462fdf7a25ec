"""Figures as text, shared by the terminal and the report."""

import decimal
import json
import math
from typing import Any, NamedTuple

import pandas as pd

from deepgames.lab.store.results import SEED_FIGURES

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
    if metric := settings.attrs.get("metric"):
        known = [name for name in figures[:1] if settings[name].notna().any()]
        figures = [*known, f"validation_{metric}", f"test_{metric}"]

    def interval(row: Row, figure: str) -> str:
        return with_interval(
            row[figure], row[f"{figure}_ci"], figure in ("validation_error", "test_error")
        )

    def note(row: Row) -> str:
        if row["best_of_player"]:
            return "best" if row["best"] else "its player's best"
        return f"{row['diverged']} diverged" if row["diverged"] else ""

    rows = [
        [*(str(row[key]) for key in keys), f"{row['finished']}/{row['seeds']}"]
        + [*(interval(row, figure) for figure in figures), note(row)]
        for row in settings.to_dict("records")
    ]
    return Table(
        [*keys, "seeds", *(name.replace("_", " ") for name in figures), ""], rows, len(keys)
    )


def with_interval(mean: float, spread: float, is_share: bool = False, sign: str = "") -> str:
    """To the second digit of the interval's half-width, so that two rows can be told apart."""
    if pd.isna(mean):
        return "-"
    if is_share:
        return f"{mean:{sign}.2%}" + ("" if pd.isna(spread) else f" ± {spread:.2%}")
    if not 1e-7 < spread < 1e5:
        return f"{mean:{sign}.4g}" + ("" if pd.isna(spread) else f" ± {spread:.2g}")
    places = max(1 - math.floor(math.log10(spread)), 0)
    return f"{mean:{sign}.{places}f} ± {spread:.{places}f}"


def race_tables(results: pd.DataFrame) -> list[Table]:
    """From `race.csv`: the tuning and the speeds, and the figures on each split that has any."""
    rows = results.to_dict("records")

    def setting(row: Row) -> str:
        chosen = {} if pd.isna(row["setting"]) else json.loads(row["setting"])
        text = ", ".join(f"{k.removeprefix('player.')}={number(v)}" for k, v in chosen.items())
        return (text or "-") + (" (edge)" if row["at_edge"] else "")

    def speeds(row: Row) -> list[str]:
        if pd.isna(row["rounds_to_target"]):
            return ["-" if pd.isna(row["seconds"]) else number(row["seconds"]), "-", "-"]
        most = "≤ " if row["may_need_fewer"] else ""
        needed = [f"{row['rounds_to_target']:,.0f}", number(row["seconds_to_target"])]
        return [number(row["seconds"]), *(most + text for text in needed)]

    def figures(row: Row, names: list[str]) -> list[str]:
        return [
            with_interval(row[name + part], row[f"{name}{part}_ci"], name.endswith("error"), sign)
            for name in names
            for part, sign in [("", ""), ("_difference", "+")]
        ]

    headers = ["player", "setting", "trials", "seconds", "rounds to target", "seconds to target"]
    tuning = [[row["player"], setting(row), str(row["trials"]), *speeds(row)] for row in rows]
    tables = [Table(headers, tuning, 2)]
    for split in ("validation", "test"):
        if names := [n for n in (f"{split}_loss", f"{split}_error") if results[n].notna().any()]:
            headers = [text for name in names for text in (name.replace("_", " "), "difference")]
            cells = [[row["player"], *figures(row, names)] for row in rows]
            tables.append(Table(["player", *headers], cells))
    return tables
