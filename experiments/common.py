"""What the studies share: arguments, races, tables and figures."""

import argparse
import json
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from deepgames import lab
from deepgames.lab.store.results import half_width

FIGURES = Path(__file__).parent / "figures"


def arguments(description: str | None, seeds: int | None = 3) -> argparse.ArgumentParser:
    """The options of every study. One that fixes its own seeds passes None, and has no --seeds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", help="a folder with MNIST's files; by default it is downloaded")
    if seeds is not None:
        parser.add_argument("--seeds", type=int, default=seeds, help=f"by default {seeds}")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="check that the study runs, with too few rounds and settings to mean anything",
    )
    parser.add_argument(
        "--figures",
        type=Path,
        help="the folder to draw in; by default experiments/figures, or runs/figures with --quick",
    )
    return parser


def mlp(*widths: int, **hidden: Any) -> list[dict[str, Any]]:
    return [{"dense": w, "gates": ["relu"], **hidden} for w in widths] + [{"dense": "outputs"}]


class Raced(NamedTuple):
    """One player's rows of a race's tables."""

    setting: str  # its best numbers, as text
    trials: pd.DataFrame
    runs: pd.DataFrame  # the best setting on fresh seeds


def race(
    config: dict[str, Any],
    players: dict[str, dict[str, Any]],
    options: argparse.Namespace,
    **rules: Any,
) -> dict[str, Raced]:
    """Race `players`, each given as a rival is, under further `rules` of the `race` section."""
    first, *others = players
    rules |= {
        "rivals": {label: players[label] for label in others},
        "lengths": [],
    }
    with tempfile.TemporaryDirectory() as scratch:
        results = lab.race(
            config | players[first] | {"race": rules},
            others,
            seeds=options.seeds,
            overrides={"race.trials": 2, "train.rounds": 40} if options.quick else {},
            out=scratch,
        )
        if results.attrs["status"] == "interrupted":
            raise KeyboardInterrupt
        tables = [pd.read_csv(f"{scratch}/{name}.csv") for name in ("trials", "finals")]
    return {
        label: Raced(
            ", ".join(f"{value:.2g}" for value in json.loads(row.setting).values())
            + (" (edge)" if row.at_edge else ""),
            *(table[table["player"] == row.player] for table in tables),
        )
        for label, row in zip(players, results.itertuples(), strict=True)
    }


def interval(values: ArrayLike, form: str = ".3g") -> str:
    """A value for each seed, as the text "mean ± half-width of its 95% t interval"."""
    values = np.asarray(values, float)
    mean, spread = values.mean(), float(half_width(values))
    return f"{mean:{form}} ± {spread:{form.replace('3g', '2g')}}"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in [headers, ["---"] * len(headers), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def panels(titles: Sequence[str], x: Sequence[str], y: Sequence[str]) -> tuple[Figure, Any]:
    figure = Figure((10, 3.8), layout="constrained")
    axes = figure.subplots(1, len(titles))
    for one, title, across, up in zip(axes, titles, x, y, strict=True):
        one.set(title=title, xlabel=across, ylabel=up)
        one.spines[["top", "right"]].set_visible(False)
        one.grid(alpha=0.25)
    return figure, axes


def band(axes: Axes, x: ArrayLike, values: ArrayLike, label: str, **style: Any) -> None:
    """The mean over seeds, in a band from the least to the greatest."""
    values = np.asarray(values)
    (line,) = axes.plot(x, values.mean(axis=0), label=label, **style)
    axes.fill_between(x, values.min(0), values.max(0), color=line.get_color(), alpha=0.15, lw=0)


def legend_below(figure: Figure) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)


def save(figure: Figure, name: str, options: argparse.Namespace) -> None:
    folder = options.figures or (Path("runs/figures") if options.quick else FIGURES)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{name}.png", dpi=110)
