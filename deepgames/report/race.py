"""A race's report, from the tables in its folder."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.flat_keys import flatten
from deepgames.lab.config.yaml_text import dump_yaml
from deepgames.lab.race.launch import race_folders, read_race
from deepgames.lab.race.tables import race_tables
from deepgames.lab.store.results import Criterion, half_width
from deepgames.report.content import BLACK, DASHES, Chart, Report, Section, Series, style_of
from deepgames.report.reading import data_name

Styles = dict[str, dict[str, Any]]  # how each player is drawn


def _curves(curves: pd.DataFrame, target: float, styles: Styles, by: Criterion) -> list[Chart]:
    lines: dict[str, list[Series]] = {"round": [], "seconds of training": []}
    for name, rows in curves.groupby("player", sort=False):
        # A seed that stopped early has fewer rows.
        losses = rows.pivot(index="seed", columns="round", values=by.column).dropna(axis=1)
        mean, spread = losses.to_numpy().mean(axis=0), half_width(losses.to_numpy())
        seconds = rows.groupby("round")["seconds"].first()[losses.columns]
        band = mean - spread, mean + spread
        for series, x in zip(lines.values(), (losses.columns, seconds), strict=True):
            series.append(Series(str(name), x, mean, band=band, **styles[str(name)]))
    for series, clock in zip(lines.values(), ("round", "seconds"), strict=True):
        ends = [0, curves[clock].max()]
        series.append(Series("the target", ends, [target] * 2, BLACK, DASHES[1]))
    return [Chart(f"Validation {by.name}", across, series) for across, series in lines.items()]


def _tuning(trials: pd.DataFrame, styles: Styles, by: Criterion) -> list[Chart]:
    losses = trials[by.column]
    low, worst_best = losses.min(), losses.groupby(trials["player"]).min().max()
    # A trial that nearly diverged would flatten all the rest.
    top = min(losses.max(), worst_best + max(worst_best - low, 0.5 * abs(worst_best)))
    top = top if by.sign > 0 else losses.max()
    by_rate, by_budget = [], []
    for player, rows in trials.groupby("player", sort=False):
        name, ordered = str(player), rows.sort_values("rate")
        rate, loss, style = ordered["rate"], ordered[by.column], styles[name]
        best, is_off = ordered["best"], ~(loss <= top)
        by_rate += [
            Series(name, rate, loss, shape="dotted line", **style),
            Series(
                name,
                rate[is_off],
                np.full(is_off.sum(), top if by.sign > 0 else low),
                shape="crosses",
                **style,
            ),
            Series(name, rate[best], loss[best], shape="stars", **style),
        ]
        so_far = by.sign * np.fmin.accumulate(by.sign * rows[by.column].to_numpy())
        by_budget.append(Series(name, rows["trial"] + 1, so_far, shape="steps", **style))
    is_positive = bool(trials["rate"].min() > 0)
    return [
        Chart(f"Validation {by.name} at each rate", "rate", by_rate, log_x=is_positive, top=top),
        Chart(f"Best validation {by.name} so far", "trials", by_budget, top=top),
    ]


def _table(path: Path) -> pd.DataFrame:
    with blame(path, ValueError, OSError):
        # In a series, "null" is a key's value.
        return pd.read_csv(path, converters={"player": str}, keep_default_na=False, na_values=[""])


def _leads(results: pd.DataFrame, keys: list[str], styles: Styles) -> list[Chart]:
    """For each key with numbers, a chart along it for every setting of the other keys."""
    charts, by = [], Criterion.of(dict(results.iloc[0]))
    for key in results[keys].select_dtypes("number"):
        others = [other for other in keys if other != key]
        for setting, races in results.groupby(others, sort=False) if others else [((), results)]:
            races, level = races.sort_values(key, kind="stable"), [0, 0]
            series = [Series("level", races[key].iloc[[0, -1]], level, BLACK, DASHES[1])]
            for name in list(styles)[1:]:
                rows = races[races["player"] == name]
                lead, doubt = (
                    by.sign * rows[f"{by.column}_difference"],
                    rows[f"{by.column}_difference_ci"],
                )
                band = lead - doubt, lead + doubt
                series.append(
                    Series(name, rows[key], lead, band=band, shape="dotted line", **styles[name])
                )
            where = "".join(f", {k}={v}" for k, v in zip(others, setting, strict=True))
            title = f"Lead in validation {by.name}{where}"
            charts.append(Chart(title, key, series, log_x=bool(races[key].min() > 0)))
    return charts


def race_page(source: Path) -> Report:
    record = read_race(source)
    if record["status"] != "finished":
        raise BadInput(f"The race in {source} has not ended. Run: deepgames resume {source}")
    results = _table(source / "race.csv")
    home, *rivals = names = list(results["player"].unique())
    styles = {name: style_of(at) for at, name in enumerate(names)}
    sections = [
        Section("Findings", record["method"], lines=record["findings"]),
        *(Section(title, table=table) for title, table in race_tables(results).items()),
    ]
    if "over" in record:
        text = (
            f"How far behind {home} each rival ends, seed by seed, in a 95% interval. Above 0, "
            f"{home} is ahead. Each race has a folder of its own, under races/."
        )
        charts = _leads(results, list(record["over"][0]), styles)
        sections.insert(0, Section("How the lead changes", text, charts=charts))
    else:
        sections += _details(source, results, styles)
        sections.append(Section("Config", code=dump_yaml(record["config"])))
    first = read_race(race_folders(source, record.get("over", []))[0])
    data = data_name({".".join(key): value for key, value in flatten(first["config"]).items()})
    subtitle = f"{home} against {', '.join(rivals)}"
    return Report(source.resolve().name, subtitle, sections, record["cautions"], data=data)


def _details(source: Path, results: pd.DataFrame, styles: Styles) -> list[Section]:
    trials, curves = (_table(source / f"{name}.csv") for name in ("trials", "curves"))
    sections, by = [], Criterion.of(dict(results.iloc[0]))
    if len(curves):
        text = (
            "Means over the fresh seeds, in their 95% intervals. A complete shorter schedule "
            "usually reaches the target sooner than a curve crosses it."
        )
        sections.append(
            Section("Curves", text, charts=_curves(curves, results["target"][0], styles, by))
        )
    if trials[by.column].notna().any():
        text = (
            "Each point is one trial, on the tuning seed. A star marks the best, and a cross one "
            "that diverged or is off the scale. Any other tuned numbers differ between trials too."
        )
        sections.append(Section("Tuning", text, charts=_tuning(trials, styles, by)))
    return sections
