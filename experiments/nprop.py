"""Exact NProp against first-order players, by examples and by seconds, in one pass over MNIST."""

import tempfile
from typing import Any

import numpy as np
import pandas as pd
from common import arguments, band, interval, mlp, panels, print_table, save, tune

from deepgames import lab

SPREAD = 2.0 ** np.arange(-3, 3)  # six settings for every method
COSINE = {"name": "optax.cosine_decay_schedule", "decay_steps": "rounds"}
RATE, PEAK = "player.learning_rate", "player.learning_rate.init_value"
METHODS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "NProp": ({"name": "nprop"}, {RATE: [0.04, 0.08, 0.16], "player.epsilon": [0.03, 0.12]}),
    "plain Adam, cosine": (
        {"name": "optax.adam", "whole": True, "learning_rate": COSINE},
        {PEAK: 0.01 * SPREAD},
    ),
    "sleeping Adam, cosine": (
        {"name": "optax.adam", "learning_rate": COSINE},
        {PEAK: 0.01 * SPREAD},
    ),
    "OGD, cosine": ({"name": "ogd", "learning_rate": COSINE}, {PEAK: 0.3 * SPREAD}),
    "AdaGrad": ({"name": "adagrad"}, {RATE: 0.1 * SPREAD}),
}


def main() -> None:
    options = arguments(__doc__).parse_args()
    base = {
        "data": {"name": "mnist", "path": options.data, "pool": 2},
        "network": mlp(64, 32),
        "train": {"epochs": 1, "batch_size": 16, "log_every": 200},
    }
    figure, axes = panels(
        ["By examples", "By seconds"], ["examples", "seconds of training"], ["validation error"] * 2
    )
    rows = []
    for label, (player, grid) in METHODS.items():
        # Online loss is taken on examples not yet trained on, and uses no test data.
        found = tune(base | {"player": player}, grid, options.seeds, by="online_loss")
        chosen = {key: float(found.best[key]) for key in grid}
        with tempfile.TemporaryDirectory() as scratch:  # alone, as a sweep shares its seconds
            lab.run(base | {"player": player}, chosen, out=scratch)
            seconds = pd.read_csv(f"{scratch}/metrics.csv")["seconds"]
        errors = [curve["validation_error"] for curve in found.curves]
        band(axes[0], found.curves[0]["examples"], errors, label)
        band(axes[1], seconds, errors, label)
        rows.append(
            [
                label,
                ", ".join(f"{value:.2g}" for value in chosen.values()),
                interval(found.runs["online_loss"], ".3f"),
                interval(found.runs["test_error"], ".2%"),
                f"{seconds.iloc[-1]:.1f}",
            ]
        )
    for one in axes:
        one.set_ylim(0.02, 0.12)
        one.yaxis.set_major_formatter(lambda value, _: f"{value:.0%}")
    print_table(["player", "rate (and ε)", "online loss", "test error", "seconds"], rows)
    save(figure, "nprop")


if __name__ == "__main__":
    main()
