"""Preparing new rows exactly as a run's training rows were."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import PyTree
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data import cells
from deepgames.lab.data.arrays import read_npz
from deepgames.lab.data.built_in import read_cifar_batch, read_idx
from deepgames.lab.data.dataset import Job
from deepgames.lab.data.files import data_files, map_npy
from deepgames.lab.data.libsvm import dense_table, read_libsvm
from deepgames.lab.data.load import format_of
from deepgames.lab.data.meaning import Known
from deepgames.lab.data.preparing import encode, encode_sparse, pooled
from deepgames.lab.data.tables import read_tables, tidy_frame
from deepgames.lab.data.tasks import scan
from deepgames.units.checks import unknown
from deepgames.units.trees import Inputs

READING_KEYS = "format separator quotes decimal header skip encoding missing sheet".split()


def _is_form(node: object) -> bool:
    return isinstance(node, dict) and isinstance(node.get("dtype"), str)


def _named_leaves(tree: PyTree, is_leaf: Callable[[object], bool]) -> dict[str, Any]:
    """One array is named x. Others are named by their keys or places, as in `image` or `pair/0`."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    return {name.lower() or "x": leaf for name, leaf in named.items()}


def _like(name: str, given: ArrayLike, form: Mapping[str, Any]) -> np.ndarray:
    values, shape, dtype = np.asarray(given), tuple(form["shape"]), np.dtype(form["dtype"])
    if not values.ndim or values.shape[1:] != shape or not len(values):
        raise ValueError(f"{name} needs examples of shape {shape}, but has shape {values.shape}.")
    if values.dtype.kind not in "biuf" or (
        dtype.kind != "f" and not np.array_equal(values.astype(dtype), values)
    ):
        raise ValueError(f"{name} must be {dtype}, as in training, but has other values.")
    return values.astype(dtype)


def _as_trained(rows: PyTree, known: Known) -> Inputs:
    """For a run whose inputs were used as they are."""
    forms = _named_leaves(known["inputs"], _is_form)
    if _is_form(known["inputs"]) and not isinstance(rows, Mapping):
        given = {"x": rows}
    else:
        rows = tuple(rows) if type(rows) is list else rows
        given = _named_leaves(rows, lambda node: type(node) is list)
    if absent := [name for name in forms if name not in given]:
        raise ValueError(f"it needs an array named {absent[0]}, but has {list(given)}.")
    arrays = [_like(name, given[name], form) for name, form in forms.items()]
    if len(sizes := {len(array) for array in arrays}) > 1:
        raise ValueError(f"its arrays must be equally long, but have {sorted(sizes)} examples.")
    if known.get("vocabulary"):
        scan(arrays[0], "x: example", known["vocabulary"])
    return jax.tree.unflatten(jax.tree.structure(known["inputs"], _is_form), arrays)


def _read(known: Known, names: list[str], job: Job) -> PyTree:
    """A file's array, named arrays or table; or the finished inputs of a run on sparse data."""
    path, takes_named = job.path, bool(known.get("inputs"))
    usual = "npy" if path.suffix.lower() == ".npy" else "npz" if takes_named else None
    kind = job.config.format or usual
    match job.reading.setdefault("format", kind or format_of(path)):
        case "npy" if not path.is_dir():
            return map_npy(path)
        case "npz":
            if "x" not in (found := read_npz([path])[0]) and not takes_named:
                raise ValueError(f"it needs an array named x, but has {list(found)}.")
            return found if takes_named else found["x"]
        case "csv" | "xlsx" | "parquet" as kind:
            files = dict.fromkeys(data_files(path, kind, job.notes), "train")
            return read_tables(files, names, job, known)[0]
        case "libsvm":
            matrix = read_libsvm(path)[0]
            if new := set(map(str, np.unique(matrix.indices[matrix.data != 0]))) - set(names):
                raise ValueError(f"it has feature {min(new)}, which the training data did not.")
            if known["reading"].get("sparse"):
                return encode_sparse(matrix, known["columns"])
            return dense_table(matrix).reindex(columns=names, fill_value=0.0)
        case "idx":
            return read_idx(path)
        case "cifar10":
            return read_cifar_batch(path)[0]
    raise ValueError("give one file of rows: a table, or an NPZ or .npy file.")


def _by_name(table: pd.DataFrame, known: Known, names: list[str]) -> pd.DataFrame:
    """Columns go by name. With no header they go by place, with or without the target's."""
    if list(table.columns) == [str(place) for place in range(table.shape[1])]:
        whole = known["reading"].get("columns", names)  # `names` may be in an origin's order
        layouts = {len(whole): whole, len(names): [name for name in whole if name in names]}
        may_trail = known["reading"].get("trailing_separator") or table.shape[1] not in layouts
        if may_trail and table.shape[1] - 1 in layouts and (table.iloc[:, -1] == "").all():
            table = table.iloc[:, :-1]
        if table.shape[1] not in layouts:
            raise ValueError(f"it has {table.shape[1]} unnamed columns, but needs {len(names)}.")
        table = table.set_axis(layouts[table.shape[1]], axis=1)
    if absent := [name for name in names if name not in table]:
        raise ValueError(f"it lacks the column(s) {absent}. It has {list(table.columns)[:24]}.")
    return table[names]


def _from_table(table: pd.DataFrame, known: Known, names: list[str], job: Job) -> np.ndarray:
    recipe, literal = known["columns"] or [], known["reading"].get("literal", ())
    table = _by_name(table, known, names) if recipe else table
    texts = {step["name"] for step in recipe if "categories" in step}
    decimal = cells.find_decimal(table, texts, job)
    columns = {
        name: cells.as_text(column, job.config, literal)
        if name in texts
        else cells.as_numbers(column, job.config, decimal, must=True)
        for name, column in table.items()
    }
    return (
        encode(pd.DataFrame(columns), recipe, job) if recipe else pd.DataFrame(columns).to_numpy()
    )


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
    rows: PyTree, known: Known, trained_on: DataConfig, reading: dict[str, Any]
) -> tuple[Inputs, list[str]]:
    """The inputs, which are a sparse matrix if the file's rows are; and notes on them."""
    path = str(rows) if isinstance(rows, str | Path) else None
    with blame(path or "rows", ValueError, OSError):
        if unfit := sorted(reading.keys() - READING_KEYS):
            raise BadInput(f"data.{unfit[0]}: {unknown('key', unfit[0], READING_KEYS)}")
        keys = trained_on.model_dump(include={"missing", "decimal", "encoding"}) | reading
        job = Job(DataConfig.model_validate(keys | {"path": path}))
        names = [step["name"] for step in known["columns"] or ()]
        rows = rows if path is None else _read(known, names, job)
        if known.get("inputs"):
            return _as_trained(rows, known), job.notes
        if path and isinstance(rows, csr_matrix):
            return rows, job.notes
        if not len(rows):
            raise ValueError("there are no rows.")
        if names or isinstance(rows, pd.DataFrame):
            is_tidy = path and isinstance(rows, pd.DataFrame)
            rows = rows if is_tidy else tidy_frame(pd.DataFrame(rows), names, job)
            rows = _from_table(rows, known, names, job)
        return rows if names else _from_array(np.asarray(rows), known, trained_on.pool), job.notes
