"""The sections that follow a model's layers over time, from a table like `layers.csv`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from deepgames.report.content import BLACK, DASHES, RED, Chart, Section, Series, style_of
from deepgames.report.units import layer_label, regret_kind

MOST_POINTS = 1_000  # of one curve
MOST_LAYER_ROWS = 6_000
SHARES = {  # each with its usual value
    "wake_rate": ("Wake rate so far", 1),
    "awake_share": ("Awake share so far", 1),
    "dead_on_validation": ("Units that no validation example wakes", 0),
    "zero_weights": ("Weights that are exactly zero", 0),
}


def thinned(rows: pd.DataFrame, most: int = MOST_POINTS) -> tuple[pd.DataFrame, str]:
    """The rows of at most so many rounds, evenly spread, and a sentence if some were left out."""
    rounds = rows["round"].unique()
    if len(rounds) <= most:
        return rows, ""
    kept = rounds[np.linspace(0, len(rounds) - 1, most).round().astype(int)]
    return rows[rows["round"].isin(kept)], f" {most:,} of {len(rounds):,} points are drawn."


def _regret(name: str, rows: pd.DataFrame, bound_on: str | None, across: str) -> Chart:
    x, spread = rows["round"], (rows["regret_p10"], rows["regret_p90"])
    kind = f" on {regret_kind(bound_on)} regret" if bound_on not in (None, "external") else ""
    series = [
        Series("median unit", x, rows["regret_median"], band=spread),
        Series("largest", x, rows["regret_max"], RED),
        Series(f"largest bound{kind}", x, rows["bound_max"], BLACK, DASHES[1]),
    ]
    return Chart(name, across, series, fits_bands=True)


def _waking(layers: dict[str, pd.DataFrame], across: str, left_out: str) -> Section:
    """Layers that never leave a figure's usual value would hide one another, and are not drawn."""
    charts, remarks, styles = [], [], dict[str, Any]()
    for column, (title, usual) in SHARES.items():
        known = {n: rows for n, rows in layers.items() if column in rows and rows[column].count()}
        drawn = {n: rows for n, rows in known.items() if not (rows[column] == usual).all()}
        series = [
            Series(
                layer_label(name),
                rows["round"],
                rows[column],
                **styles.setdefault(name, style_of(len(styles))),
            )
            for name, rows in drawn.items()
        ]
        charts.append(Chart(title, across, series, is_share=True))
        counts = {
            f"always {usual:.0%}": len(known) - len(drawn),
            "unknown": len(layers) - len(known),
        }
        parts = [
            f"{what} in {count} of {len(layers)} layers" for what, count in counts.items() if count
        ]
        if known and parts:
            remarks.append(f"{title}: {', and '.join(parts)}{' (not drawn)' if drawn else ''}.")
    text = f"Each curve is a mean over a layer's units.{left_out}" if styles else ""
    lines = ["\n".join(remarks)] if remarks else []
    return Section("Waking and sparsity", text, lines, charts=charts)


def layer_sections(
    table: pd.DataFrame, bounds_on: Mapping[str, str], across: str = "round"
) -> list[Section]:
    if not len(table):
        return []
    table, left_out = thinned(table, np.clip(MOST_LAYER_ROWS // table["layer"].nunique(), 5, 300))
    layers = {str(name): rows for name, rows in table.groupby("layer", sort=False)}
    regrets = [
        _regret(layer_label(n), rows, bounds_on.get(n), across) for n, rows in layers.items()
    ]
    lost = [layer_label(name) for name, rows in layers.items() if not rows["regret_max"].count()]
    return [
        Section(
            "Regret",
            "Each layer's regret per waking round. The band holds the middle 80% of the units "
            f"that have woken. Low regret is not low loss: a unit that never wakes has none."
            f"{left_out}",
            lines=[f"Regret is not finite in {', '.join(lost)}."] if lost else [],
            charts=regrets,
        ),
        _waking(layers, across, left_out),
    ]
