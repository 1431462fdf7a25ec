"""The charts that follow a model's layers, from a table like `layers.csv`, and those of a unit."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from deepgames.lab.store.formatting import number
from deepgames.report.content import (
    BLACK,
    COLOURS,
    DASHES,
    ORANGE,
    RED,
    Chart,
    Section,
    Series,
    style_of,
)
from deepgames.report.units import layer_label, regret_kind

MOST_POINTS = 1_000  # of one curve
MOST_LAYER_ROWS = 6_000
STEPS = {
    "ratio": "Ratio of update to weight",
    "gradient_norm": "Norm of the gradient",
    "step_norm": "Length of the step",
    "rate": "Step size: that length over the gradient's norm",
}
SHARES = {  # each with its usual value
    "wake_rate": ("Wake rate so far", 1),
    "awake_share": ("Awake share so far", 1),
    "dead_on_validation": ("Units asleep on the scored validation data", 0),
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
    x, known = rows["round"], rows.dropna(subset="regret_median")
    spread = known["regret_p10"], known["regret_p90"]
    kind = f" on {regret_kind(bound_on)} regret" if bound_on not in (None, "external") else ""
    series = [
        Series("median unit", known["round"], known["regret_median"], band=spread),
        Series("largest", x, rows["regret_max"], RED),
        Series(f"largest bound{kind}", x, rows["bound_max"], BLACK, DASHES[1]),
    ]
    return Chart(name, across, series, fits_bands=True)


def _steps(layers: dict[str, pd.DataFrame], left_out: str) -> Section:
    """On a logarithmic scale, since layers differ by factors. So a 0 is a gap, and is named."""
    measured = {
        name: rows.assign(
            ratio=rows["step_norm"] / rows["weight_norm"],
            rate=rows["step_norm"] / rows["gradient_norm"],
        )
        for name, rows in layers.items()
        if "step_norm" in rows and rows["step_norm"].count()
    }
    charts = []
    for column, title in STEPS.items():
        series = [
            Series(name, rows["round"], rows[column].where(rows[column] > 0), **style_of(at))
            for at, (name, rows) in enumerate(measured.items())
        ]
        charts.append(Chart(title, "round", series, log_y=True))
    # A normalisation's scale, which starts at 1, and its bias, at 0, would always be the extremes.
    matrices = {name: rows for name, rows in measured.items() if rows["units"].max() > 1}
    typical = pd.Series({name: rows["ratio"].median() for name, rows in matrices.items()})
    moving, lines = typical[(typical > 0) & (typical < np.inf)], []
    if len(moving) > 1:
        lines.append(
            f"Among layers of several units, the typical ratio is {number(moving.median(), 2)}. "
            f"It is highest in layer {moving.idxmax()} ({number(moving.max(), 2)}) and lowest in "
            f"layer {moving.idxmin()} ({number(moving.min(), 2)}), by their medians over the run."
        )
    if still := [name for name, rows in measured.items() if not rows["step_norm"].any()]:
        noun = "layers" if len(still) > 1 else "layer"
        lines.append(f"Every step that was measured is 0 in {noun} {', '.join(still)}.")
    text = (
        "Each point is of one round. The ratio of update to weight is the length of a layer's step "
        "over the norm of its weights. One that is far from those of like layers suggests a wrong "
        f"learning rate, or first weights of the wrong size.{left_out}"
    )
    return Section("Gradients and steps", text, lines, charts=charts)


def _waking(layers: dict[str, pd.DataFrame], across: str, left_out: str) -> Section:
    """Layers that never leave a figure's usual value would hide one another, and are not drawn."""
    charts, remarks, places = [], [], dict[str, int]()
    for column, (title, usual) in SHARES.items():
        known = {n: rows for n, rows in layers.items() if column in rows and rows[column].count()}
        drawn = {n: rows for n, rows in known.items() if not (rows[column] == usual).all()}
        for name in drawn:
            places.setdefault(name, len(places))
        series = [
            Series(name, rows["round"], rows[column], **style_of(places[name]))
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
    text = f"Each curve is a mean over a layer's units.{left_out}" if places else ""
    lines = ["\n".join(remarks)] if remarks else []
    return Section("Waking and sparsity", text, lines, charts=charts)


def layer_sections(
    table: pd.DataFrame, bounds_on: Mapping[str, str], across: str = "round"
) -> list[Section]:
    if not len(table):
        return []
    table, left_out = thinned(table, np.clip(MOST_LAYER_ROWS // table["layer"].nunique(), 5, 300))
    layers = {layer_label(str(name)): rows for name, rows in table.groupby("layer", sort=False)}
    kinds = {layer_label(name): kind for name, kind in bounds_on.items()}
    regrets = [_regret(name, rows, kinds.get(name), across) for name, rows in layers.items()]
    lost = [name for name, rows in layers.items() if not rows["regret_max"].count()]
    return [
        _steps(layers, left_out),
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


def unit_charts(has_rounds: bool) -> dict[str, Chart]:
    """The charts of a unit's panel. The page puts the picked unit's points in place of these."""
    across, grey, violet = "round" if has_rounds else "saved state", COLOURS[7], COLOURS[4]
    regrets = [
        Series("regret", [1], [1]),
        Series("no-regret rate", [1], [1], grey, DASHES[2]),
        Series("bound", [1], [1], BLACK, DASHES[1]),
        Series("bounded regret", [1], [1], ORANGE),
    ]
    label = "rounds asleep" if has_rounds else "rounds awake"
    sleep = Series(label, [1], [1], violet, shape="stretches")
    return {
        "regret": Chart("The unit's regret", across, regrets),
        "logRegret": Chart("The unit's regret", across, regrets, log_y=True),
        "sleep": Chart("The unit's sleep", across, [sleep], is_share=has_rounds),
        "weights": Chart("The unit's weights", "weight", [Series("value", [1], [1], shape="bars")]),
    }
