"""Turning typed columns into a matrix, by a recipe that is fitted on training rows only.

The recipe is plain data, so that opening a run never unpickles anything.
"""

from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.config.schema import DataConfig
from deepgames.units.memory import require_memory

Recipe = list[dict[str, Any]]
Scaling = dict[str, list[float]]  # each column's "mean" and "scale"
BLOCK = 1_000_000  # cells that are fitted at once


def fit_scale(values: np.ndarray, scale: bool) -> Scaling:
    """Standardising, unless `scale` is off. A constant is only centred."""
    spread = np.where((np.ptp(values, axis=0) > 0) & scale, values.std(axis=0), 1.0)
    return {"mean": (values.mean(axis=0) * scale).tolist(), "scale": spread.tolist()}


def scaled_so_far(values: np.ndarray, scale: bool) -> np.ndarray:
    """For a stream: each row filled in and standardised by the rows up to it, and no later one."""
    table = pd.DataFrame(values, dtype=float)
    if table.isna().any(axis=None):
        table = table.fillna(table.expanding().median())
    if scale:
        spread = table.expanding().std(ddof=0)
        table = (table - table.expanding().mean()) / spread.where(spread > 0, 1)
    return table.fillna(0).to_numpy()  # a column that has had no number yet


def scaled_target(
    y: np.ndarray,
    train: np.ndarray,
    config: DataConfig,
    inherited: Scaling | None,
    notes: list[str],
) -> tuple[np.ndarray, Scaling]:
    """A regression's target, standardised as `inherited` or on the rows `train`; and how."""
    scale = config.scale is not False
    if inherited and len(inherited["mean"]) == y.shape[1]:
        target = inherited
    else:
        target = fit_scale(y[train], scale)
        notes += ["The target is standardised, so losses are in units of its variance."] * scale
    scaled = ((y - target["mean"]) / target["scale"]).astype(np.float32)
    if config.in_order and target is not inherited:
        scaled[train] = scaled_so_far(y[train], scale)
    return scaled, target


def covers(recipe: Recipe, other: Recipe) -> bool:
    """Whether it has the other's columns, in any order, and all their categories."""
    ours, theirs = (
        {step["name"]: set(step.get("categories", [None])) for step in steps}
        for steps in (recipe, other)
    )
    return ours.keys() == theirs.keys() and all(ours[name] >= theirs[name] for name in ours)


def fit_recipe(train: pd.DataFrame, scale: bool) -> Recipe:
    """A missing number becomes the median. A missing category is a category of its own, ""."""
    numbers, steps = train.select_dtypes(float), {}
    stride = max(BLOCK // len(train), 1)
    for start in range(0, numbers.shape[1], stride):
        block = numbers.iloc[:, start : start + stride]
        fills = block.median().fillna(0.0).to_numpy()
        # In this order NumPy sums a column as it would alone, whatever its neighbours.
        fitted = fit_scale(np.asfortranarray(np.where(block.isna(), fills, block)), scale)
        for name, fill, mean, spread in zip(block, fills.tolist(), *fitted.values(), strict=True):
            steps[name] = {"fill": fill, "mean": mean, "scale": spread}
    for name, column in train.select_dtypes(exclude=float).items():
        steps[name] = {"categories": sorted(column.unique())}
    return [{"name": name, **steps[name]} for name in train]


def rescale_so_far(
    matrix: np.ndarray, table: pd.DataFrame, recipe: Recipe, train: np.ndarray, scale: bool
) -> None:
    """Redo the numbers of the rows `train`, in what `encode` gave, without looking ahead."""
    ends = np.cumsum([len(step.get("categories", [0])) for step in recipe])
    for step, end, (_, column) in zip(recipe, ends, table.items(), strict=True):
        if "categories" not in step:
            matrix[train, end - 1 : end] = scaled_so_far(column.to_numpy()[train], scale)


def encode(table: pd.DataFrame, recipe: Recipe) -> tuple[np.ndarray, list[str]]:
    """The matrix, and notes on what had to be filled in. An unseen category is all zeros."""
    widths = [len(step.get("categories", [0])) for step in recipe]
    advice = "Use fewer rows, or list wide columns in data.ignore."
    require_memory("The encoded table", 4 * len(table) * sum(widths), 3, advice)
    matrix, notes = np.zeros((len(table), sum(widths)), np.float32), []
    starts = np.cumsum(widths) - widths
    for step, start, (name, column) in zip(recipe, starts, table.items(), strict=True):
        values = column.to_numpy()
        if "categories" in step:
            codes = pd.Index(step["categories"]).get_indexer(values)
            matrix[np.flatnonzero(codes >= 0), start + codes[codes >= 0]] = 1
            absent, remedy = values == "", "a category of their own"
            if unseen := int((codes < 0).sum()):
                notes.append(f"{name}: {unseen:,} value(s) not seen in training became zeros.")
        else:
            absent, remedy = np.isnan(values), "the training median"
            filled = np.where(absent, step["fill"], values)
            matrix[:, start] = (filled - step["mean"]) / step["scale"]
        if absent.any():
            notes.append(f"{name}: {absent.sum():,} missing value(s) became {remedy}.")
    return matrix, notes
