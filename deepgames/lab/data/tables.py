"""From a table of any origin to typed columns and a target."""

import re
from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data import cells
from deepgames.lab.data.dataset import Examples
from deepgames.lab.data.targets import labelled_rows, padded_classes, targets
from deepgames.units.checks import unknown


def find_column(table: pd.DataFrame, wanted: Any, key: str) -> str:
    """By name, or else by position from 0; -1 is the last."""
    names, text = table.columns, str(wanted)
    if text in names:
        return text
    if re.fullmatch(r"[-+]?\d+", text) and -len(names) <= int(text) < len(names):
        return names[int(text)]
    raise BadInput(f"data.{key}: {unknown('column', text, names)}")


def tidy(table: pd.DataFrame, wanted: list[Any], notes: list[str]) -> pd.DataFrame:
    """With each column named once. A level of a frame's index becomes one if it is `wanted`."""
    if "header" not in table.attrs:
        levels = [name for name in table.index.names if name is not None and name not in table]
        if unused := [name for name in levels if name not in wanted]:
            notes.append(f"Left out the index {unused}, as no key names it.")
        table = table.reset_index([name for name in levels if name in wanted])
        table = table.reset_index(drop=True)
    table = table.rename(columns=lambda name: str(name).strip())
    for place in np.flatnonzero(table.columns == ""):
        values = table.iloc[:, place]
        if (values != "").any():
            if place or not values.is_unique:
                raise ValueError(f"column {place} has values but no name. Name it in the header.")
            notes.append("Left out the first column, which has no name and labels the rows.")
    table = table.loc[:, table.columns != ""]
    if twins := list(table.columns[table.columns.duplicated()]):
        raise ValueError(f"two columns are named {twins[0]!r}. Rename one, or set data.header.")
    return table


def table_examples(
    table: pd.DataFrame, sets: np.ndarray, config: DataConfig, notes: list[str]
) -> Examples:
    categorical, numeric = config.categorical or [], config.numeric or []
    table = tidy(table, [config.target, *categorical, *numeric], notes)
    if config.target is None and config.task != "autoencoding":
        raise BadInput(f"data.target: name the column to predict, from {list(table.columns)[:24]}.")
    target = None if config.target is None else find_column(table, config.target, "target")
    texts = {find_column(table, name, "categorical") for name in categorical}
    numbers = {find_column(table, name, "numeric") for name in numeric}
    ignored = {find_column(table, name, "ignore") for name in config.ignore or ()}
    if both := sorted(texts & numbers):
        raise BadInput(f"data.numeric: {both[0]!r} is in data.categorical too. Keep one.")
    literal = list(cells.MISSING) if config.missing == [] else list(map(str, config.literal or ()))
    reading = {"columns": list(table.columns), "header": table.attrs.get("header")}
    reading |= {"trailing_separator": True} if "trailing_separator" in table.attrs else {}
    reading |= {"literal": literal} if literal else {}
    table, task = table.drop(columns=list(ignored - {target})), config.task
    # A text file's columns hold Python objects, so only a typed file has these types.
    typed = set(table.select_dtypes(["category", pd.StringDtype]).columns) - numbers
    is_coded = target in typed and table[target].dropna().to_numpy().dtype.kind in "iuf"
    if is_coded or task == "regression":
        typed, task = typed - {target}, task or "classification"
    decimal = config.decimal or cells.find_decimal(table, (texts - ignored) | typed)
    columns = {}
    for name, column in table.items():
        found = None
        if name not in texts and name not in typed:
            found = cells.as_numbers(column, config, decimal, must=name in numbers)
        if found is None:
            is_typed_label = name == target and name in typed  # it has nulls, so NA is a class
            found = cells.as_text(column, config, cells.MISSING if is_typed_label else literal)
            if name not in texts and column.dtype != "category":
                cells.require_categories(column, found, None if name == target else notes)
        columns[name] = found
    labels = None if target is None else columns.pop(target)
    if not columns:
        raise ValueError("there is no column besides the target. Is data.separator right?")
    x = pd.DataFrame(columns)
    if labels is None or task == "autoencoding":
        return Examples(x, np.zeros(len(x)), None, sets, notes=notes, reading=reading)
    kept = labelled_rows(table[target], labels, notes)
    if unlabelled := set(sets) - set(sets[kept]):
        raise ValueError(f"no row of the {min(unlabelled)} set has a {target}. Leave that set out.")
    y, classes = targets(labels[kept].tolist(), task, notes)
    if classes and labels.dtype == float and target not in numbers:
        classes = padded_classes(table[target], labels, config) or classes
    return Examples(x[kept], y, classes, sets[kept], notes=notes, reading=reading)
