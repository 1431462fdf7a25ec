"""Preparing new rows exactly as a run's training rows were."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import PyTree
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data import cells
from deepgames.lab.data.arrays import read_npz
from deepgames.lab.data.dataset import Known
from deepgames.lab.data.encoding import encode
from deepgames.lab.data.files import map_npy
from deepgames.lab.data.images import read_cifar_batch, read_idx
from deepgames.lab.data.libsvm import dense_table, new_sparse_rows, read_libsvm
from deepgames.lab.data.load import KEYS, data_files, format_of, pooled
from deepgames.lab.data.tables import read_tables, tidy
from deepgames.lab.data.tasks import require_in_vocabulary
from deepgames.units.checks import unknown
from deepgames.units.trees import Inputs

READING_KEYS = "format separator quotes decimal header skip encoding missing sheet".split()


def _is_form(node: object) -> bool:
    return isinstance(node, dict) and isinstance(node.get("dtype"), str)


def _named_leaves(tree: PyTree, is_leaf: Callable[[object], bool]) -> dict[str, Any]:
    """One array is named x. Others are named by their keys or places, as in `image` or `pair/0`."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): own for path, own in leaves}
    return {name.lower() or "x": own for name, own in named.items()}


def _like(name: str, given: ArrayLike, form: Mapping[str, Any]) -> np.ndarray:
    values, shape, dtype = np.asarray(given), tuple(form["shape"]), np.dtype(form["dtype"])
    if not values.ndim or values.shape[1:] != shape or not len(values):
        raise ValueError(f"{name} needs examples of shape {shape}, but has shape {values.shape}.")
    if values.dtype.kind not in "biuf" or (
        dtype.kind != "f" and not np.array_equal(values.astype(dtype), values)
    ):
        raise ValueError(f"{name} must be {dtype}, as in training, but has other values.")
    return values.astype(dtype)


def _as_trained(rows: Any, known: Mapping[str, Any]) -> Inputs:
    forms = _named_leaves(known["inputs"], _is_form)
    if isinstance(rows, str | Path):
        is_npy = Path(rows).suffix.lower() == ".npy"
        given = {"x": map_npy(Path(rows))} if is_npy else read_npz(Path(rows))
    elif _is_form(known["inputs"]) and not isinstance(rows, Mapping):
        given = {"x": rows}
    else:
        given = _named_leaves(
            tuple(rows) if type(rows) is list else rows, lambda n: type(n) is list
        )
    if absent := [name for name in forms if name not in given]:
        raise ValueError(f"it needs an array named {absent[0]}, but has {list(given)}.")
    arrays = [_like(name, given[name], form) for name, form in forms.items()]
    if len(sizes := {len(own) for own in arrays}) > 1:
        raise ValueError(f"its arrays must be equally long, but have {sorted(sizes)} examples.")
    if known.get("vocabulary"):
        require_in_vocabulary(arrays[0].reshape(len(arrays[0]), -1), known["vocabulary"], "x")
    return jax.tree.unflatten(jax.tree.structure(known["inputs"], _is_form), arrays)


def _read(
    path: Path, known: Known, config: DataConfig, notes: list[str]
) -> np.ndarray | pd.DataFrame | csr_matrix:
    if config.format == "npy" or (config.format is None and path.suffix.lower() == ".npy"):
        return map_npy(path)
    kind = config.format or format_of(path)
    if kind in ("text", "npy"):
        raise ValueError("give one file of rows: a table, or an NPZ or .npy file.")
    if kind == "libsvm" and known["reading"].get("sparse"):
        return new_sparse_rows(read_libsvm(path)[0], known["columns"])
    if kind in KEYS:
        files = dict.fromkeys(data_files(path, kind, notes), "train")
        return read_tables(path, files, kind, config, notes, known)[0]
    if kind == "libsvm":
        table, features = dense_table(read_libsvm(path)[0]), known["columns"] or ()
        names = [step["name"] for step in features]
        if new := sorted(set(table.columns[table.any()]) - set(names)):
            raise ValueError(f"it has feature {new[0]}, which the training data did not.")
        return table.reindex(columns=names, fill_value=0.0)
    if kind == "npz":
        if "x" not in (found := read_npz(path)):
            raise ValueError(f"it needs an array named x, but has {list(found)}.")
        return found["x"]
    return read_idx(path) if kind == "idx" else read_cifar_batch(path)[0]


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


def _from_table(
    table: pd.DataFrame, known: Known, config: DataConfig, notes: list[str]
) -> np.ndarray:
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
            return _as_trained(rows, known), notes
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
