"""A race's results as tables of text: for the terminal, the page, Markdown and LaTeX."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from deepgames.lab.store.formatting import Row, Table, at_least, bracket, number, with_interval
from deepgames.lab.store.results import Criterion

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    **{character: f"${character}$" for character in "<>|"},
    **{character: f"{{{character}}}" for character in "[*"},  # after \\ they would be options
    "±": r"$\pm$",
}


def differs(row: Row) -> bool:
    """Whether the interval of a rival's difference from the config's player leaves 0 out."""
    figure = Criterion.of(row).column
    return abs(row[f"{figure}_difference"]) > row[f"{figure}_difference_ci"]


def speed_up(row: Row, clock: str) -> str | None:
    """A rival's speed-up by "rounds" or "seconds", in words. None if nothing is known.

    Where no difference in loss can be seen, it is only an interval.
    """
    low, middle, high = (row.get(f"speed_up_by_{clock}{end}") for end in ("_low", "", "_high"))
    if row["speed_up_may_be_more"] and row["speed_up_by_rounds"] == 1 or row["seeds"] < 2:
        return None  # no other length was played, or no interval can be had
    low, high = (None if pd.isna(end) else end for end in (low, high))
    interval = None if low is None and high is None else bracket(low, high)
    if pd.isna(middle) or not differs(row):
        return interval
    if row["speed_up_may_be_more"]:
        return interval or f"at least {at_least(middle)}"
    return f"{number(middle)} ({interval or 'no interval'})"


def _by_key(cell: str) -> dict[str, Any]:
    found = {} if pd.isna(cell) else json.loads(cell)
    return {key.removeprefix("player."): value for key, value in found.items()}


def _setting(row: Row) -> list[str]:
    text = ", ".join(f"{key}={value:g}" for key, value in _by_key(row["setting"]).items())
    return [(text or "-") + (" (edge)" if row["at_edge"] else ""), str(row["trials"])]


def _amount(value: float, before: str = "") -> str:
    if pd.isna(value):
        return "-"
    return before + (f"{value:,.0f}" if value >= 100 else number(value))


def _speeds(row: Row) -> list[str]:
    most = "at most " if row["may_need_fewer"] else ""
    return [
        _amount(row["seconds"]),
        *(_amount(row[f"{clock}_to_target"], most) for clock in ("rounds", "seconds")),
        *(speed_up(row, clock) or "-" for clock in ("rounds", "seconds")),
    ]


def _figures(row: Row, names: list[str]) -> list[str]:
    return [
        with_interval(
            row[name + part],
            row[f"{name}{part}_ci"],
            name in ("validation_error", "test_error"),
            sign,
        )
        for name in names
        for part, sign in [("", ""), ("_difference", "+")]
    ]


def race_tables(results: pd.DataFrame, *, with_ranges: bool = False) -> dict[str, Table]:
    """By title, from `race.csv`. Any columns before `player` tell the races of a series apart."""
    rows = results.to_dict("records")
    keys = list(results.columns[: results.columns.get_loc("player") + 1])

    def table(headers: list[str], cells: list[list[str]], text_columns: int = 0) -> Table:
        named = [
            [*(str(row[k]) for k in keys), *more] for row, more in zip(rows, cells, strict=True)
        ]
        return Table([*keys, *headers], named, len(keys) + text_columns)

    tables = {"Best settings": table(["setting", "trials"], list(map(_setting, rows)), 1)}
    for split in ("validation", "test"):
        figures = dict.fromkeys(
            f"{split}_{n}" for n in (Criterion.of(rows[0]).name, "loss", "error")
        )
        if names := [name for name in figures if results[name].notna().any()]:
            headers = [text for name in names for text in (name.replace("_", " "), "difference")]
            tables[f"On {split} data"] = table(headers, [_figures(row, names) for row in rows])
    headers = ["seconds", "rounds to target", "seconds to target"]
    headers += ["speed-up by rounds", "speed-up by seconds"]
    tables["Speeds"] = table(headers, list(map(_speeds, rows)))
    if with_ranges:
        spaces = [_by_key(row["ranges"]).items() for row in rows]
        cells = [
            [", ".join(f"{k} {v[0]:g} to {v[1]:g}" for k, v in space) or "-"] for space in spaces
        ]
        tables["Search spaces"] = table(["ranges"], cells, 1)
    return tables


def _one_line(text: str) -> str:
    return " ".join(text.split())


def as_markdown(tables: dict[str, Table], paragraphs: Sequence[str]) -> str:
    def text(words: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$!])", r"\\\1", _one_line(words))

    parts = list(map(text, paragraphs))
    for title, (headers, rows, left) in tables.items():
        rule = [":--" if at < left else "--:" for at in range(len(headers))]
        lines = [map(text, headers), rule, *(map(text, row) for row in rows)]
        parts += [f"## {title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts) + "\n"


def as_latex(tables: dict[str, Table], paragraphs: Sequence[str]) -> str:
    """A fragment to `\\input`, which needs the package booktabs."""

    def text(words: str) -> str:
        return _one_line(words).translate(str.maketrans(_LATEX))

    parts = ["% This needs \\usepackage{booktabs}.", *map(text, paragraphs)]
    for title, (headers, rows, left) in tables.items():
        columns = [
            "p{0.55\\linewidth}" if header in ("setting", "ranges") else "l" if at < left else "r"
            for at, header in enumerate(headers)
        ]
        first, *body = (" & ".join(map(text, row)) + r" \\" for row in (headers, *rows))
        lines = [r"\begin{table}", r"\centering\footnotesize", rf"\caption{{{title}}}"]
        lines += [rf"\begin{{tabular}}{{{''.join(columns)}}}", r"\toprule", first, r"\midrule"]
        parts.append("\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}"]))
    return "\n\n".join(parts) + "\n"
