"""One run's report, from its folder."""

from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.certificate.headline import qualifiers
from deepgames.lab.store.formatting import bracket, number, percent
from deepgames.lab.store.history import Snapshot, read_snapshots, read_weights
from deepgames.lab.store.results import layer_quantile
from deepgames.report import changing
from deepgames.report.content import BLUE, GREEN, ORANGE, Chart, Headline, Report, Section, Series
from deepgames.report.curves import layer_sections, thinned
from deepgames.report.reading import Record
from deepgames.report.units import OVER_TIME, Units, layer_label, layer_table

Certificate = dict[str, Any]
UNCERTIFIED = (
    "Not yet certified. To learn whether a layer or a unit could still lower the loss, run "
    "deepgames certify on this folder."
)
SAVINGS = {
    "could_have_saved": ("The best single unit could have saved, a round", "online_loss", "online"),
    "could_save_now": ("The best single unit could save now", "train_loss", "training"),
}


def savings(certificate: Certificate) -> list[Headline]:
    found, figures = [], certificate.get("headline") or {}
    if figures.get("layer_could_save") is not None:
        terms = [f"layer {figures['layer']}", "in the real network"]
        if interval := figures.get("layer_could_save_interval"):
            terms.append(f"95% interval {bracket(*interval)}")
        value = number(figures["layer_could_save"])
        found.append(Headline("The best move found for a layer saves", value, "; ".join(terms)))
    for key, (label, loss, kind) in SAVINGS.items():
        if key in figures:
            value = bracket(figures.get(f"{key}_at_least"), figures[key])
            terms = qualifiers(figures, key)
            if by := figures.get(f"{key}_by"):
                terms.insert(0, f"{layer_label(by['layer'])} unit {by['unit']} gives the lower end")
            terms += ["with gates held fixed", f"{kind} loss is {number(figures.get(loss))}"]
            found.append(Headline(label, value, "; ".join(terms)))
    return found


def gaps(certificate: Certificate, layers: dict[str, int]) -> dict[str, np.ndarray]:
    """Each unit's Nash gap. One that was not solved has no lower end."""
    measured = (certificate.get("measures", {}).get("nash_gap") or {}).get("layers", {})

    def by_unit(key: str) -> np.ndarray:
        parts = []
        for name, count in layers.items():
            values = np.array((measured.get(name) or {}).get(key), float)  # null becomes NaN
            parts.append(values if values.shape == (count,) else np.full(count, np.nan))
        return np.concatenate(parts)

    lower = np.where(by_unit("solved") == 1, by_unit("lower"), np.nan)
    return {"gap_lower": lower, "gap_upper": by_unit("upper")}


LOSSES = {
    "loss": ("training, recent rounds", BLUE),
    "online_loss": ("online", ORANGE),
    "validation_loss": ("validation", GREEN),
}
QUANTILES = {"regret_p10": 0.1, "regret_median": 0.5, "regret_p90": 0.9}
FROM_UNITS_CSV = (
    *OVER_TIME,
    *("relative_regret", "wake_rate", "awake_share", "weights", "zero_weights", "norm", "dead"),
    "depth",
)


def _headline(summary: dict[str, Any], is_sampled: bool) -> list[Headline]:
    figures = {
        "Online loss": number(summary["online_loss"]),
        "Validation loss": number(summary["validation_loss"]),
        "Validation error": percent(summary["validation_error"], 2),
        "Test loss": number(summary["test_loss"]),
        "Test error": percent(summary["test_error"], 2),
        **{
            f"Test {name}": number(summary.get(f"test_{name}"))
            for name in summary.get("metrics", ())
        },
        "Units asleep on a sample" if is_sampled else "Dead units": percent(summary["dead_units"]),
        "Zero weights": percent(summary["zero_weights"]),
    }
    return [Headline(label, text) for label, text in figures.items() if text != "unknown"]


def _learning(metrics: pd.DataFrame) -> list[Section]:
    if not len(metrics):
        return []
    metrics, left_out = thinned(metrics)
    x = metrics["round"]
    losses = [Series(label, x, metrics[key], colour) for key, (label, colour) in LOSSES.items()]
    error = [Series("validation", x, metrics["validation_error"], GREEN)]
    text = f"Online loss is the mean loss so far, each taken before its update.{left_out}"
    charts = [
        Chart("Loss", "round", losses),
        Chart("Validation error", "round", error, is_share=True),
    ]
    return [Section("Loss and error", text, charts=charts)]


def final_standings(record: Record) -> Snapshot | None:
    """A run that was extended and then interrupted still has the `units.csv` of its first end."""
    if record.summary["status"] == "interrupted" or not len(table := record.units()):
        return None
    keys = [key for key in FROM_UNITS_CSV if key in table]
    layers = {
        str(name): {key: rows[key].to_numpy(float) for key in keys}
        for name, rows in table.groupby("layer", sort=False)
    }
    return Snapshot.of(record.summary["rounds"], layers)


def _units(record: Record, certificate: Certificate | None) -> Units | None:
    history = read_snapshots(record.folder, OVER_TIME)
    if (now := final_standings(record) or (history[-1] if history else None)) is None:
        return None
    now = now._replace(figures={k: now.figures[k] for k in FROM_UNITS_CSV if k in now.figures})
    layers, is_over = record.summary["layers"], record.summary["status"] != "interrupted"
    units = Units(
        now,
        history,
        f"after round {now.at:,}",
        players={name: layer["player"] for name, layer in layers.items()},
        bounds_on={
            name: layer["bound_on"] for name, layer in layers.items() if layer.get("bound_on")
        },
        weights=read_weights(record.folder),
        images=record.first_layer(),
        sample=record.sample,
        without_history="This folder keeps no history of single units.",
        without_weights="This folder keeps no weights for the report."
        if is_over
        else "Weights are kept for the report when the run ends.",
    )
    if not history:
        units.notes.append(
            "This folder has no history of single units, as runs of earlier versions have none. "
            "So the page shows each unit's last figures, and not its curves or its weights."
        )
    if certificate:
        now.figures.update(gaps(certificate, now.layers))
        if certificate["at_round"] != now.at:
            units.gap_note = f"as of round {certificate['at_round']:,}"
    return units


def _layer_rows(record: Record, units: Units | None) -> pd.DataFrame:
    """`layers.csv`. Formats 1 and 2 counted a unit that had not woken as one of regret 0.

    So their quantiles are taken anew from the history, or else left out where that may be so.
    """
    rows = record.layers
    if record.summary.get("first_format", record.summary["format"]) > 2 or not len(rows):
        return rows
    rows = rows.set_index(["round", "layer"])
    all_woke = rows["wake_rate"] == 1
    if units and not units.history:
        ended = units.now.by_layer().items()
        all_woke |= rows.index.isin([n for n, one in ended if one["waking_rounds"].all()], "layer")
    rows.loc[~all_woke, list(QUANTILES)] = np.nan
    for snapshot in units.history if units else ():
        for name, one in snapshot.by_layer().items():
            if (place := (snapshot.at, name)) in rows.index:
                for column, at in QUANTILES.items():
                    rows.loc[place, column] = layer_quantile(
                        one["regret"], one["waking_rounds"], at
                    )
    return rows.reset_index()


def run_page(record: Record) -> Report:
    summary, certificate = record.summary, record.certificate()
    units = _units(record, certificate)
    rounds = max(summary["rounds"], units.now.at if units else 0)
    warnings, sentences = list(summary["warnings"]), []
    if certificate:
        doubts = certificate.get("warnings", [])
        warnings += doubts
        sentences = [text for text in certificate["sentences"] if text not in doubts]
    if summary["status"] == "diverged":
        warnings.insert(0, f"The run diverged in round {summary['diverged_at_round']:,}.")
    if units is None:
        warnings.append("This folder has no figures of single units. They come when the run ends.")
    if certificate and certificate["at_round"] != rounds:
        warnings.append(
            f"The certificate is of round {certificate['at_round']:,}, and the run is at round "
            f"{rounds:,}. Its verdict and gaps are out of date: run deepgames certify again."
        )
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    sections = [
        changing.picture_section(record.picture()),
        changing.window_section(record.online()),
        *_learning(record.metrics),
        changing.metric_section(record.metrics, summary.get("metrics", [])),
    ]
    is_changing = record.config.get("train.shuffle") is False or "data.drift.0" in record.config
    if certificate and is_changing:
        sections.append(changing.drift_section(certificate["measures"]))
    sections += layer_sections(_layer_rows(record, units), units.bounds_on if units else {})
    if units:
        text = "Regrets are of the units that ever woke."
        if units.sample:
            text += f" A unit that sleeps on {units.sample} may still wake for others."
        elif "dead" in units.now.figures:
            text += " A unit is dead if no training example wakes it."
        table = layer_table(units.now, is_sampled=bool(units.sample))
        sections.append(Section("Layers", text, table=table))
    if certificate:
        sections.append(
            Section("Certificate", f"As of round {certificate['at_round']:,}.", sentences[1:])
        )
    sections += [
        Section("Data", lines=summary["data_notes"]),
        Section("Config", f"On {summary['device']}, with {versions}.", code=record.config_text),
    ]
    can_certify = summary["status"] == "finished" and "teams.name" not in record.config
    return Report(
        record.folder.resolve().name,
        f"{summary['player']}: {summary['status']}, {summary['rounds']:,} rounds, "
        f"{summary['train_seconds']:.1f} s of training",
        sections,
        warnings,
        verdict=sentences[0] if sentences else UNCERTIFIED if can_certify else "",
        savings=savings(certificate) if certificate else [],
        headline=_headline(summary, bool(record.sample)),
        units=units,
        data=record.data_name,
    )
