"""The report of a sweep, or of several runs and sweeps."""

import json
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from deepgames.lab.store.formatting import Table, counted, sweep_table, sweep_verdict
from deepgames.lab.store.results import Criterion, cell, half_width, result_row, summarise
from deepgames.report.content import COLOURS, Chart, Report, Section, Series
from deepgames.report.curves import thinned
from deepgames.report.reading import Record

FIGURES = {
    "online_loss": "Online loss",
    "validation_loss": "Validation loss",
    "validation_error": "Validation error",
}
CLOCKS = {"round": "round", "seconds": "seconds of training"}
NO_BEARING = ("seed", "certify.", "train.checkpoint_seconds", "train.tensorboard")
LONGEST_NAME = 60  # characters of the keys in which runs differ; past that, folders name them


def _in_words(keys: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={cell(value)}" for key, value in keys.items() if key != "seed")


def _differences(records: Sequence[Record]) -> list[str]:
    keys = dict.fromkeys(k for r in records for k in r.config if not k.startswith(NO_BEARING))
    return [key for key in keys if len({json.dumps(r.config.get(key)) for r in records}) > 1]


def setting_names(records: Sequence[Record]) -> list[str]:
    """A name for each run, which those that differ only in seed share."""
    differing = _differences(records)
    settings = [_in_words({k: r.config[k] for k in differing if k in r.config}) for r in records]
    sources = [record.sweep or record.folder for record in records]
    if len(set(sources)) == 1:
        names = [_in_words(record.swept) for record in records]
    elif max(map(len, settings)) <= LONGEST_NAME:
        names = settings
    else:
        is_unique = len({source.resolve().name for source in sources}) == len(set(sources))
        first: dict[str, str] = {}
        for record, source, setting in zip(records, sources, settings, strict=True):
            name, swept = source.resolve().name if is_unique else source, _in_words(record.swept)
            first.setdefault(setting, f"{name}: {swept}" if swept else str(name))
        names = [first[setting] for setting in settings]
    distinct, seen = [], set()
    for record, name in zip(records, names, strict=True):
        # A repeat of a seed is listed as a setting of its own. Counting it as a further seed would
        # make the confidence interval too narrow.
        run = name, record.config.get("seed", 0)
        again = f" (again: {record.folder})" if run in seen else ""
        distinct.append((name or "as configured") + again)
        seen.add(run)
    return distinct


def _what_differs(records: Sequence[Record], names: list[str]) -> Section:
    """For settings whose names do not say so."""
    configs = {name: record.config for name, record in zip(names, records, strict=True)}
    unsaid = [key for key in _differences(records) if not any(f"{key}=" in name for name in names)]
    rows = [[key, *(str(cell(one.get(key, "-"))) for one in configs.values())] for key in unsaid]
    headers = ["key", *(f"setting {at + 1}" for at in range(len(configs)))]
    return Section("What differs", table=Table(headers, rows, len(headers)) if rows else None)


def curves(settings: dict[str, Sequence[pd.DataFrame]], chosen: Criterion | None = None) -> Section:
    """Each setting's mean over seeds, in a band of its 95% interval, by rounds and by seconds."""
    titles = ({chosen.column: f"Validation {chosen.name}"} if chosen else {}) | FIGURES
    lines: dict[tuple[str, str], list[Series]] = {(f, x): [] for f in titles for x in CLOCKS}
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
        f"The settings with the best validation figures, up to {len(COLOURS)} of them. Bands are "
        "95% intervals over seeds. Runs trained under vmap share their seconds equally."
    )
    if any(notes):
        text += " Long curves are drawn at 300 of their points."
    return Section(
        "Comparison",
        text,
        charts=[
            Chart(titles[figure], CLOCKS[clock], series, is_share=figure == "validation_error")
            for (figure, clock), series in lines.items()
        ],
    )


def comparison_page(records: Sequence[Record], title: str) -> Report:
    names = setting_names(records)
    results = pd.DataFrame(
        result_row({"setting": name}, one.config.get("seed", 0), str(one.folder), one.summary)
        for name, one in zip(names, records, strict=True)
    )
    table = summarise(results)
    is_alike = len({record.summary["data_sha256"] for record in records}) == 1
    if not is_alike:  # then a lower figure may only mean easier data
        table = table.assign(best=False, best_of_player=False, tied_with_best=False)
    ranked = list(dict.fromkeys([*table.attrs["ranked"], *table.index]))[: len(COLOURS)]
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
            "Means over the seeds that finished, with 95% intervals. Only settings whose seeds all "
            "finished are ranked.",
            table=sweep_table(numbered),
        ),
        curves(settings, table.attrs["chosen_by"]),
        _what_differs(records, names),
        Section("Config of the first run", code=records[0].config_text),
    ]
    warnings = [f"{r.folder}: {text}" for r in records for text in r.summary["warnings"]]
    if not is_alike:
        warnings.insert(0, "These runs do not all have the same data and splits, so none is best.")
    return Report(
        title,
        f"{len(records)} runs in {counted(len(table), 'setting')}",
        sections,
        warnings,
        verdict=sweep_verdict(table) if is_alike else "",
        data=", ".join(dict.fromkeys(record.data_name for record in records)),
    )
