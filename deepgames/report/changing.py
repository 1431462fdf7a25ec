"""The sections of a run's report for losses that change: by other teams' play, or by the data."""

from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.store.formatting import Table, counted, number
from deepgames.report.content import BLUE, ORANGE, RED, Chart, Section, Series, style_of
from deepgames.report.curves import thinned
from deepgames.report.units import layer_label

WINDOWS = 25  # a moving window is this many times shorter than the run


def metric_section(metrics: pd.DataFrame, names: list[str]) -> Section:
    """The user's metrics, each beside that of the average policy if it was kept."""
    metrics, left_out = thinned(metrics) if len(metrics) else (metrics, "")
    logged = {name: metrics[key] for name in names if (key := f"validation_{name}") in metrics}
    charts = []
    for name, values in logged.items():
        if name.startswith("average_") and name.removeprefix("average_") in logged:
            continue
        series = [Series("at that round", metrics["round"], values)]
        if (average := logged.get(f"average_{name}")) is not None:
            series.append(Series("of the average so far", metrics["round"], average, ORANGE))
        charts.append(Chart(name, "round", series))
    return Section("Metrics", f"Each is a validation figure.{left_out}", charts=charts)


def picture_section(points: dict[str, np.ndarray]) -> Section:
    series = [
        Series(label, xy[:, 0], xy[:, 1], shape="points", **style_of(at))
        for at, (label, xy) in enumerate(points.items())
    ]
    chart = Chart("Points", "x", series, up="y", log_y=False, is_square=True)
    return Section("Picture", "What the teams' picture function gave at the end.", charts=[chart])


def window_section(online: pd.DataFrame) -> Section:
    """From `online.csv`, which has the mean loss so far at evenly spaced rounds."""
    if len(online) < 2:
        return Section("")
    rows = max(len(online) // WINDOWS, 1)
    sums = pd.DataFrame(
        {"loss": online["online_loss"] * online["examples"], "of": online["examples"]}
    )
    within = sums - sums.shift(rows, fill_value=0)
    drawn, left_out = thinned(online.assign(recent=within["loss"] / within["of"]))
    series = [
        Series("in the window", drawn["round"], drawn["recent"], BLUE),
        Series("since the start", drawn["round"], drawn["online_loss"], ORANGE),
    ]
    text = (
        f"The mean loss over the last {counted(int(online['round'].iloc[rows - 1]), 'round')}. "
        f"Each round is scored before the network learns from it.{left_out}"
    )
    return Section("Moving window", text, charts=[Chart("Online loss", "round", series)])


def drift_section(measures: dict[str, Any]) -> Section:
    """From a certificate's measures, of which only a replay gives these."""
    if "window_regret" not in measures:
        return Section("")
    windows, switching = measures["window_regret"], measures["switching_regret"]
    rounds = np.repeat(windows["ends"], 2)[1:-1]  # each window's start and end
    charts = [
        Chart(
            layer_label(name),
            "round",
            [
                Series(label, rounds, np.repeat(np.array(layer[key], float), 2), colour)
                for label, key, colour in [("median unit", "median", BLUE), ("largest", "max", RED)]
            ],
        )
        for name, layer in windows["layers"].items()
    ]
    against = measures["external_regret"]["layers"], switching["layers"]
    rows = [
        [
            layer_label(name),
            *(number(one[name][key]) for one in against for key in ("median", "max")),
        ]
        for name in switching["layers"]
    ]
    headers = [f"{kind}, {key}" for kind in ("fixed", "switching") for key in ("median", "largest")]
    text = (
        "The charts show window regret: the loss that a unit could have avoided, for each waking "
        "round, with the best weights for that window alone. The table compares its regret "
        f"against fixed weights with switching regret, against {switching['against']}."
    )
    return Section(
        "Regret as the data change", text, table=Table(["layer", *headers], rows), charts=charts
    )
