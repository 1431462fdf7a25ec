"""What is known of a model's units, whether it comes from a run folder or from saved states."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np

from deepgames.lab.store.formatting import Table, number, percent
from deepgames.lab.store.history import KeptWeights, Snapshot
from deepgames.lab.store.results import layer_quantile

OVER_TIME = ("waking_rounds", "regret", "no_regret_rate", "bound", "bounded_regret")
SCREEN_ROWS = 20  # under three lines of headings
Figures = dict[str, np.ndarray]  # each has a value for each unit of a layer
# For each heading: the figure, how it is summed up over units, its format, and its usual value.
_COLUMNS: dict[str, tuple[str, str, Callable[[float], str], str | None]] = {
    "median regret": ("regret", "median", number, None),
    "largest regret": ("regret", "max", number, None),
    "median relative regret": ("relative_regret", "median", number, None),
    "wake rate": ("wake_rate", "mean", percent, "100.0%"),
    "awake share": ("awake_share", "mean", percent, "100.0%"),
    "dead units": ("dead", "sum", "{:,.0f}".format, "0"),
    "zero weights": ("zero_weights", "share of weights", percent, "0.0%"),
}


@dataclasses.dataclass
class Units:
    now: Snapshot  # besides the standings, it may hold "dead", "depth" and the gap's two ends
    history: Sequence[Snapshot]  # each has those of `OVER_TIME` that `now` has
    as_of: str
    has_rounds: bool = True  # otherwise each `at` only counts the saved states
    players: dict[str, str] = dataclasses.field(default_factory=dict)
    bounds_on: dict[str, str] = dataclasses.field(default_factory=dict)
    weights: dict[str, KeptWeights] = dataclasses.field(default_factory=dict)
    images: np.ndarray | None = None  # of the first layer: [units, height, width, colours]
    sample: str = ""  # the training examples on which "dead" was judged, unless that is all
    gap_note: str = ""
    without_history: str = ""  # what to say in place of each thing that is missing
    without_weights: str = ""
    without_bound: str = "No bound is known for its player."
    notes: list[str] = dataclasses.field(default_factory=list)


def layer_label(name: str) -> str:
    return name or "(root)"


def regret_kind(bound_on: str | None) -> str:
    return (bound_on or "").replace("ps_pred", "PS-Pred")


def _pooled(layers: dict[str, Figures], most: int) -> dict[str, Figures]:
    """At most so many rows. Layers whose names differ only in numbers share one, as block*/up."""
    rows = {name: [name] for name in layers}
    for numbers in (1, 0):  # the first number of each name, and then all of them
        if len(rows) > most:
            alike = collections.defaultdict(list)
            for name in layers:
                alike[re.sub(r"\d+", "*", name, count=numbers)].append(name)
            rows = {key if len(names) > 1 else names[0]: names for key, names in alike.items()}
    if len(rows) > most:
        rest = [name for label in list(rows)[most - 1 :] for name in rows.pop(label)]
        rows[f"{len(rest)} others"] = rest
    return {
        label: {key: np.concatenate([layers[n][key] for n in names]) for key in layers[names[0]]}
        for label, names in rows.items()
    }


def _summed_up(units: Figures, key: str, how: str) -> float:
    if how in ("median", "max"):
        return float(layer_quantile(units[key], units["waking_rounds"], 1 if how == "max" else 0.5))
    if how == "share of weights":  # the units of pooled layers may differ in size
        return float(np.average(units[key], weights=units.get("weights")))
    return float(getattr(np, how)(units[key]))


def layer_table(now: Snapshot, *, for_terminal: bool = False, is_sampled: bool = False) -> Table:
    """It leaves out a column that is unknown, or has its usual value, in every row."""
    layers, columns = now.by_layer(), dict(_COLUMNS)
    if for_terminal:
        layers = _pooled(layers, SCREEN_ROWS)
        del columns["median relative regret"]
    table = {
        "layer": list(map(layer_label, layers)),
        "units": [f"{len(units['regret']):,}" for units in layers.values()],
    }
    for header, (key, how, as_text, usual) in columns.items():
        if key in now.figures:
            with np.errstate(all="ignore"):
                values = [_summed_up(units, key, how) for units in layers.values()]
            cells = [as_text(value) if np.isfinite(value) else "unknown" for value in values]
            if set(cells) not in ({"unknown"}, {usual}):
                table["asleep on sample" if key == "dead" and is_sampled else header] = cells
    return Table(list(table), [list(row) for row in zip(*table.values(), strict=True)])
