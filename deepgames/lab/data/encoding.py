"""Turning typed columns into a matrix, by a recipe that is fitted on training rows only.

The recipe is plain data, so that opening a run never unpickles anything.
"""

from typing import Any

import numpy as np
import pandas as pd

from deepgames.units.memory import require_memory

Recipe = list[dict[str, Any]]


def fit_scale(values: np.ndarray, scale: bool) -> dict[str, Any]:
    """Standardising, unless `scale` is off. A constant is only centred."""
    spread = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
    mean = values.mean(axis=0)
    return {
        "mean": (mean * scale).tolist(),
        "scale": (spread if scale else 0 * spread + 1).tolist(),
    }


def fit_recipe(train: pd.DataFrame, scale: bool) -> Recipe:
    """A missing number becomes the median. A missing category is a category of its own, ""."""
    recipe: Recipe = []
    for name, column in train.items():
        if column.dtype.kind == "f":
            fill = float(column.median()) if column.notna().any() else 0.0
            recipe.append(
                {"name": name, "fill": fill, **fit_scale(column.fillna(fill).to_numpy(), scale)}
            )
        else:
            recipe.append({"name": name, "categories": sorted(column.fillna("").unique())})
    return recipe


def encode(table: pd.DataFrame, recipe: Recipe) -> tuple[np.ndarray, list[str]]:
    """The matrix, and notes on what had to be filled in. An unseen category is all zeros."""
    widths = [len(step.get("categories", [0])) for step in recipe]
    advice = "Use fewer rows, or list wide columns in data.ignore."
    require_memory("The encoded table", 4 * len(table) * sum(widths), 3, advice)
    matrix, notes = np.zeros((len(table), sum(widths)), np.float32), []
    for step, start in zip(recipe, np.cumsum([0, *widths]), strict=False):
        column, name = table[step["name"]], step["name"]
        if "categories" in step:
            codes = pd.Index(step["categories"]).get_indexer(column.fillna(""))
            matrix[np.flatnonzero(codes >= 0), start + codes[codes >= 0]] = 1
            if unseen := int((codes < 0).sum()):
                notes.append(
                    f"{name}: {unseen:,} value(s) not seen in training are encoded as zeros."
                )
        else:
            matrix[:, start] = (column.fillna(step["fill"]) - step["mean"]) / step["scale"]
        if absent := int(column.isna().sum()):
            remedy = "a category of their own" if "categories" in step else "the training median"
            notes.append(f"{name}: {absent:,} missing value(s) became {remedy}.")
    return matrix, notes
