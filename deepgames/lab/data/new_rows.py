"""Preparing new rows exactly as a run's training rows were."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data import arrays, cells
from deepgames.lab.data.encoding import encode
from deepgames.lab.data.files import KEYS, data_files, format_of, read_tables
from deepgames.lab.data.load import pooled
from deepgames.lab.data.mapped import map_npy
from deepgames.lab.data.new_arrays import prepare_arrays
from deepgames.lab.data.sparse import new_sparse_rows
from deepgames.lab.data.tables import tidy
from deepgames.units.checks import unknown

Known = dict[str, Any]  # the run's preprocessing.json
READING_KEYS = "format separator quotes decimal header skip encoding missing sheet".split()


def _read(path: Path, known: Known, config: DataConfig, notes: list[str]) -> Any:
    if config.format == "npy" or (config.format is None and path.suffix.lower() == ".npy"):
        return map_npy(path)
    kind = config.format or format_of(path)
    if kind in ("text", "npy"):
        raise ValueError("give one file of rows: a table, or an NPZ or .npy file.")
    if kind == "libsvm" and known["reading"].get("sparse"):
        return new_sparse_rows(arrays.read_libsvm(path)[0], known["columns"])
    if kind in KEYS:
        return read_tables(
            path, dict.fromkeys(data_files(path, kind), "train"), kind, config, notes, known
        )[0]
    return arrays.read_inputs(path, kind, [step["name"] for step in known["columns"] or ()])


def _by_name(table: pd.DataFrame, known: Known) -> pd.DataFrame:
    """Columns go by name. With no header they go by place, with or without the target's."""
    names = [step["name"] for step in known["columns"]]
    if list(table.columns) == [str(place) for place in range(table.shape[1])]:
        layouts = {len(each): each for each in (known["reading"].get("columns", names), names)}
        may_trail = known["reading"].get("trailing_separator") or table.shape[1] not in layouts
        if may_trail and table.shape[1] - 1 in layouts and (table.iloc[:, -1] == "").all():
            table = table.iloc[:, :-1]
        if table.shape[1] not in layouts:
            raise ValueError(f"it has {table.shape[1]} unnamed columns, but needs {len(names)}.")
        table = table.set_axis(layouts[table.shape[1]], axis=1)
    if absent := [name for name in names if name not in table]:
        raise ValueError(f"it lacks the column(s) {absent}. It has {list(table.columns)[:24]}.")
    return table[names]


def _from_table(table: pd.DataFrame, known: Known, config: DataConfig, notes: list[str]) -> Any:
    recipe, literal = known["columns"] or [], known["reading"].get("literal", ())
    table = tidy(table, [step["name"] for step in recipe], notes)
    table = _by_name(table, known) if recipe else table
    texts = {step["name"] for step in recipe if "categories" in step}
    decimal = config.decimal or cells.find_decimal(table, texts)
    columns = {
        name: cells.as_text(column, config, literal)
        if name in texts
        else cells.as_numbers(column, config, decimal, must=True)
        for name, column in table.items()
    }
    if not recipe:
        return pd.DataFrame(columns).to_numpy()
    x, filled = encode(pd.DataFrame(columns), recipe)
    notes += filled
    return x


def _from_array(x: np.ndarray, known: Known, pool: int | None) -> np.ndarray:
    *space, channels = known["shape"]
    shape = (*(side * (pool or 1) for side in space), channels)
    if x.ndim < 2 or x.shape[1:] not in (shape, (np.prod(shape),), shape[:-1] * (channels == 1)):
        raise ValueError(f"it needs examples of shape {shape}, but has shape {x.shape}.")
    if x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise ValueError("some inputs are not finite numbers.")
    if known["reading"].get("bytes"):
        if x.dtype != np.uint8 and x.max() > 1:
            raise ValueError("the run was trained on bytes. Give uint8, or numbers from 0 to 1.")
        x = x / np.float32(255) if x.dtype == np.uint8 else x
    return pooled(x.reshape(len(x), *shape).astype(np.float32), pool)


def prepare_rows(
    rows: Any, known: Known, trained_on: DataConfig, reading: dict[str, Any]
) -> tuple[Any, list[str]]:
    """The inputs, which are a sparse matrix if the file's rows are; and notes on them."""
    notes: list[str] = []
    is_file = isinstance(rows, str | Path)
    with blame(rows if is_file else "rows", ValueError, OSError):
        inherited = trained_on.model_dump(include={"missing", "decimal", "encoding"})
        if unfit := sorted(reading.keys() - READING_KEYS):
            raise BadInput(f"data.{unfit[0]}: {unknown('key', unfit[0], READING_KEYS)}")
        config = DataConfig.model_validate(inherited | reading)
        if known.get("inputs"):
            return prepare_arrays(rows, known), notes
        rows = _read(Path(rows), known, config, notes) if is_file else rows
        if is_file and scipy.sparse.issparse(rows):
            return rows, notes
        if not len(rows):
            raise ValueError("there are no rows.")
        is_frame = isinstance(rows, pd.DataFrame)
        if known["columns"] or is_frame:
            rows = _from_table(rows if is_frame else pd.DataFrame(rows), known, config, notes)
        x = rows if known["columns"] else _from_array(np.asarray(rows), known, trained_on.pool)
    return x, notes
