"""What is known of a model's units, whether it comes from a run folder or from saved states."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deepgames.lab.store.formatting import Table, number, percent
from deepgames.lab.store.history import KeptWeights, Snapshot

OVER_TIME = ("waking_rounds", "regret", "no_regret_rate", "bound", "bounded_regret")


@dataclasses.dataclass
class Units:
    now: Snapshot  # besides the standings, it may hold "dead", "depth" and the gap's two ends
    history: Sequence[Snapshot]  # each has those of `OVER_TIME` that `now` has
    as_of: str
    has_rounds: bool = True  # otherwise each `at` only counts the saved states
    players: dict[str, str] = dataclasses.field(default_factory=dict)
    bounds_on: dict[str, str] = dataclasses.field(default_factory=dict)
    weights: dict[str, KeptWeights] = dataclasses.field(default_factory=dict)
    images: np.ndarray | None = (
        None  # the first layer's first units: [units, height, width, colours]
    )
    gap_note: str = ""
    without_history: str = ""  # what to say in place of each thing that is missing
    without_weights: str = ""
    without_bound: str = "No bound is known for its player."
    notes: list[str] = dataclasses.field(default_factory=list)


def layer_label(name: str) -> str:
    return name or "(root)"


def regret_kind(bound_on: str | None) -> str:
    return (bound_on or "").replace("ps_pred", "PS-Pred")


def layer_table(now: Snapshot) -> Table:
    """It leaves out a column that is unknown for every layer."""
    columns: dict[str, tuple[str, Callable[..., Any], Callable[..., str]]] = {
        "median regret": ("regret", np.median, number),
        "largest regret": ("regret", np.max, number),
        "median relative regret": ("relative_regret", np.median, number),
        "wake rate": ("wake_rate", np.mean, percent),
        "awake share": ("awake_share", np.mean, percent),
        "dead units": ("dead", np.sum, lambda count: number(count, 12)),
        "zero weights": ("zero_weights", np.mean, percent),
    }
    table = {
        "layer": list(map(layer_label, now.layers)),
        "units": [f"{count:,}" for count in now.layers.values()],
    }
    for header, (key, reduce, as_text) in columns.items():
        if key in now.figures:
            with np.errstate(all="ignore"):
                values = [reduce(own[key]) for own in now.by_layer().values()]
            if np.isfinite(values).any():
                table[header] = [as_text(v) if np.isfinite(v) else "unknown" for v in values]
    return Table(list(table), [list(row) for row in zip(*table.values(), strict=True)])
