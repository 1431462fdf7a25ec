"""The report of a sweep, or of several runs and sweeps."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd

from deepgames.lab.store.formatting import sweep_table
from deepgames.lab.store.results import half_width, summarise
from deepgames.report.content import COLOURS, Chart, Report, Section, Series
from deepgames.report.curves import thinned
from deepgames.report.reading import Record, results_of

FIGURES = {
    "online_loss": "Online loss",
    "validation_loss": "Validation loss",
    "validation_error": "Validation error",
}
CLOCKS = {"round": "round", "seconds": "seconds of training"}


def curves(settings: dict[str, Sequence[pd.DataFrame]]) -> Section:
    """Each setting's mean over seeds, in a band of its 95% interval, by rounds and by seconds."""
    lines: dict[tuple[str, str], list[Series]] = {(f, x): [] for f in FIGURES for x in CLOCKS}
    notes = set()
    for colour, (label, runs) in zip(COLOURS, settings.items(), strict=False):
        common = set.intersection(*(set(run["round"]) for run in runs))
        aligned, left_out = zip(
            *(thinned(run[run["round"].isin(common)], 300) for run in runs), strict=True
        )
        notes |= set(left_out)
        for (figure, clock), series in lines.items():
            values = np.array([run[figure] for run in aligned], float)
            mean, spread = values.mean(axis=0), half_width(values)
            x = np.mean([run[clock] for run in aligned], axis=0)
            series.append(Series(label, x, mean, colour, band=(mean - spread, mean + spread)))
    text = (
        f"The settings that are best on validation data, up to {len(COLOURS)} of them. Bands are "
        "95% intervals over seeds. Runs trained under vmap share their seconds equally."
    )
    if any(notes):
        text += " Long curves are drawn at 300 of their points."
    return Section(
        "Comparison",
        text,
        charts=[
            Chart(FIGURES[figure], CLOCKS[clock], series, is_share=figure.endswith("error"))
            for (figure, clock), series in lines.items()
        ],
    )


def comparison_page(records: Sequence[Record], title: str) -> Report:
    results = results_of(records)
    table = summarise(results)
    ranked = table.sort_values(["validation_error", "validation_loss"]).index[: len(COLOURS)]
    settings: dict[str, Sequence[pd.DataFrame]] = {}
    for index in sorted(ranked):
        name = table["setting"][index]
        finished = results.index[(results["setting"] == name) & (results["status"] == "finished")]
        if runs := [records[at].metrics for at in finished if len(records[at].metrics)]:
            settings[textwrap.shorten(f"{index + 1}. {name}", 130)] = runs
    numbered = table.assign(setting=[f"{at + 1}. {name}" for at, name in table["setting"].items()])
    sections = [
        Section(
            "Results",
            "Means over the seeds that finished, with 95% intervals. The best setting is chosen on "
            "validation data, among those whose seeds all finished.",
            table=sweep_table(numbered),
        ),
        curves(settings),
        Section("Config of the first run", code=records[0].config_text),
    ]
    warnings = [f"{r.folder}: {text}" for r in records for text in r.summary["warnings"]]
    if len({record.summary["data_sha256"] for record in records}) > 1:
        warnings.insert(0, "These runs do not all have the same data and splits.")
    return Report(title, f"{len(records)} runs in {len(table)} settings", sections, warnings)
