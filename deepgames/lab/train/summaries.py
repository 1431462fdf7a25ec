"""Units' standings as tables, and the figures that sum them up."""

import importlib.metadata
import platform
from typing import Any

import jax
import numpy as np
import pandas as pd

from deepgames.game.standings import guarantees
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.store.results import layer_quantile
from deepgames.units.trees import Params

Standings = dict[str, dict[str, np.ndarray]]


def unit_table(
    experiment: Experiment, standings: Standings, dead: dict[str, np.ndarray]
) -> pd.DataFrame:
    """A row for each unit, in the network's order."""
    promised = guarantees(experiment.game, experiment.shapes)
    kinds = {name: guarantee and guarantee.kind for name, guarantee in promised.items()}
    layers = experiment.game.roster(experiment.shapes)
    first = ["waking_rounds", "wake_rate", "awake_share", "regret", "bounded_regret", "bound"]
    return pd.concat(
        pd.DataFrame(
            {"layer": name, "unit": np.arange(len(dead[name])), "player": player}
            | {key: standings[name][key] for key in first}
            | {"bound_on": kinds[name]}
            | standings[name]
            | {"dead": pd.array(dead[name], "boolean")}
            | {"depth": pd.array(layers[name].depths, "Int64")}
        )
        for name, player in experiment.players.items()
    )


def layer_figures(units: dict[str, np.ndarray]) -> dict[str, Any]:
    """One layer's standings summed up. A NaN in any unit makes the figure NaN."""
    regret, rounds = units["regret"], units["waking_rounds"]
    return {
        "units": len(regret),
        "regret_max": regret.max(),
        "regret_p90": layer_quantile(regret, rounds, 0.9),
        "regret_median": layer_quantile(regret, rounds),
        "regret_p10": layer_quantile(regret, rounds, 0.1),
        "total_regret_median": layer_quantile(regret * rounds, rounds),
        "bound_max": units["bound"].max(),
        "wake_rate": units["wake_rate"].mean(),
        "awake_share": units["awake_share"].mean(),
        "zero_weights": units["zero_weights"].mean(),
    }


def network_figures(units: pd.DataFrame) -> dict[str, Any]:
    return {
        "zero_weights": np.average(units["zero_weights"], weights=units["weights"]),
        "dead_units": units["dead"].astype(float).mean(skipna=False),
        "max_regret": units["regret"].max(skipna=False),
        "skipped_rounds": units["skipped_rounds"].max(skipna=False),
    }


def collapse_warnings(dead: dict[str, np.ndarray]) -> list[str]:
    return [
        f"Every unit of layer {name} is dead: no training example wakes it, so nothing passes "
        f"through it, and its low regret is no success. Try a smaller step."
        for name, flags in dead.items()
        if np.all(flags == 1)
    ]


def unread_warnings(experiment: Experiment) -> list[str]:
    return [
        f"{path} could not be read, as {why}. It is divided into units by its name and shape, and "
        f"its awake share is unknown."
        for path, why in experiment.shapes.division.unread
    ]


def first_layer_images(experiment: Experiment, params: Params) -> np.ndarray | None:
    """The first 64 units' weights as [units, height, width, channels], if inputs are images."""
    shape = list(experiment.source.preprocessing["shape"] or ())
    layer = experiment.game.roster(experiment.shapes)[next(iter(experiment.players))]
    kernel = np.asarray(jax.tree.leaves(params)[layer.leaves[0].index], np.float32)
    is_dense = kernel.ndim == 2 and len(kernel) == np.prod(shape)
    if len(shape) != 3 or not (is_dense or (kernel.ndim == 4 and kernel.shape[2] == shape[2])):
        return None
    kernel = kernel if kernel.ndim == 4 else kernel.reshape(*shape, -1)
    return np.moveaxis(kernel, -1, 0)[:64]


def environment() -> dict[str, Any]:
    packages = ("deepgames", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    versions = {name: importlib.metadata.version(name) for name in packages}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "device": jax.devices()[0].device_kind,
        "hosts": jax.process_count(),
    }
