"""LIBSVM files, as a dense table or as a sparse matrix that is made dense a batch at a time."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse import csr_matrix

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.arrays import FEWER, as_inputs
from deepgames.lab.data.dataset import Examples, Stream, sets_of
from deepgames.lab.data.encoding import Recipe, scaled_target
from deepgames.lab.data.files import unpacked
from deepgames.lab.data.meaning import Meaning
from deepgames.lab.data.tasks import targets
from deepgames.units.memory import host_memory, require_memory
from deepgames.units.trees import Batch

DENSE_CELL_BYTES = 24  # while a LIBSVM file is made a dense table
_LIBSVM_ROW = re.compile(rb"[-+\d.eE]+(,\d+)*(\s+(qid|\d+):([-+\d.eE]+|nan))+", re.IGNORECASE)
_TIME_OF_DAY = re.compile(rb"\S+\s+[012]?\d:[0-5]\d")
COLUMN_BYTES = 2000  # for a column's step of the recipe, while it is written and compared


def is_libsvm(path: Path) -> bool:
    """Whether most of its first lines are LIBSVM's. A table can look so, and that is refused."""
    with unpacked(path) as file:
        lines = [line.partition(b"#")[0].strip() for line in file.read(1 << 20).splitlines()]
    lines = [line for line in lines if len(line.split()) > 1]  # an example may have no feature
    rows = [line for line in lines if _LIBSVM_ROW.fullmatch(line)]
    if not rows or 2 * len(rows) < len(lines):
        return False
    has_times = all(map(_TIME_OF_DAY.fullmatch, rows))
    if has_times != any(suffix.lower() in (".csv", ".tsv") for suffix in path.suffixes):
        raise ValueError("it might be a table or LIBSVM. Set data.format to csv or libsvm.")
    return not has_times


def read_libsvm(path: Path) -> tuple[csr_matrix, np.ndarray]:
    """A sparse matrix whose columns are the file's own indices, and the targets."""
    from sklearn.datasets import load_svmlight_file  # slow to import

    fault = f"{path} is not in LIBSVM format, `label index:value ...`; mend it or set data.format"
    with unpacked(path) as file, blame(fault, ValueError, OverflowError):
        return load_svmlight_file(file, zero_based=True)


def dense_table(sparse: csr_matrix) -> pd.DataFrame:
    """Columns are named by their indices, so it does not matter where those start."""
    require_memory("As a dense table it", 8 * sparse.shape[0] * sparse.shape[1], 3, FEWER)
    table = pd.DataFrame(as_inputs(sparse.toarray()))
    return table if (sparse.indices == 0).any() else table.drop(columns="0")


def libsvm_examples(files: Mapping[Path, str], config: DataConfig, notes: list[str]) -> Examples:
    """`files` gives each file's split."""
    xs, ys = zip(*map(read_libsvm, files), strict=True)
    width = max(part.shape[1] for part in xs)
    for part in xs:  # a file is only as wide as the last feature that occurs in it
        part.resize(part.shape[0], width)
    x, y = scipy.sparse.vstack(xs, "csr"), np.concatenate(ys)
    sets = sets_of(zip(files.values(), map(len, ys), strict=True))
    notes.append("Read as LIBSVM, so each line begins with its target.")
    if config.task == "autoencoding" and not config.sparse:
        return Examples(dense_table(x), y, None, sets, notes=notes)
    fits = DENSE_CELL_BYTES * x.shape[0] * x.shape[1] <= host_memory()
    x = x if config.sparse or (config.sparse is None and not fits) else dense_table(x)
    return Examples(x, *targets(y, config.task, notes), sets, notes=notes)


def _scaled(matrix: csr_matrix, scales: np.ndarray) -> csr_matrix:
    scaled = matrix.copy()
    scaled.data = scaled.data / scales[scaled.indices]
    if not (is_finite := np.abs(scaled.data) <= np.finfo(np.float32).max).all():
        row = np.searchsorted(scaled.indptr, is_finite.argmin(), side="right")
        raise ValueError(f"its example {row:,} has a value that is not finite. Correct it.")
    return scaled.astype(np.float32)


def new_sparse_rows(matrix: csr_matrix, recipe: Recipe) -> csr_matrix:
    """A LIBSVM file's matrix, with the columns and scales of the one that a run was trained on."""
    first, last = int(recipe[0]["name"]), int(recipe[-1]["name"])
    used = matrix.indices[matrix.data != 0]
    if len(new := used[(used < first) | (used > last)]):
        raise ValueError(f"it has feature {new[0]}, which the training data did not.")
    matrix.resize(matrix.shape[0], last + 1)
    return _scaled(matrix[:, first:], np.array([step["scale"] for step in recipe]))


def sparse_stream(
    examples: Examples, rows: dict[str, np.ndarray], config: DataConfig, inherited: Meaning
) -> Stream:
    for key in ("pool", "drift"):
        if getattr(config, key) is not None:
            raise BadInput(f"data.{key} does not apply to sparse data. Set data.{key}=null.")
    advice = "Number its features from 1, with no gaps."
    require_memory("Describing its columns", COLUMN_BYTES * examples.x.shape[1], 1, advice)
    first = 0 if (examples.x.indices == 0).any() else 1
    x, notes, scale = examples.x[:, first:], list(examples.notes), config.scale is not False
    largest = abs(x[rows["train"]]).max(axis=0).toarray().ravel()
    scales = np.where((largest > 0) & np.isfinite(largest) & scale, largest, 1.0)
    steps, is_running = inherited.get("columns", []), config.in_order and scale
    if len(steps) == len(scales) and all(step.get("mean") == 0 for step in steps):
        scales, is_running = np.array([step["scale"] for step in steps]), False
    raw, x = x, _scaled(x, scales)
    if is_running:  # each training value is divided by the largest in its column so far
        row_of = np.repeat(np.arange(x.shape[0]), np.diff(raw.indptr))
        trained = np.isin(row_of, rows["train"])
        values = raw.data[trained]
        so_far = pd.Series(abs(values)).groupby(raw.indices[trained]).cummax().to_numpy()
        x.data[trained] = values / np.where(so_far > 0, so_far, 1)
    notes.append(
        f"{x.shape[0]:,} rows of {x.shape[1]:,} columns are kept sparse (data.sparse), and made "
        f"dense a batch at a time."
        + " Each column is divided by its largest magnitude in training, and not centred."
        * scale
    )
    y, target = examples.y, None
    if examples.classes is None:
        y, target = scaled_target(y, rows["train"], config, inherited.get("target"), notes)
    digest = hashlib.sha256(repr(x.shape).encode())
    for values in (
        x.data,
        y,
        *(own.astype("<i8") for own in (x.indices, x.indptr, *rows.values())),
    ):
        digest.update(np.ascontiguousarray(values).data)

    def read(numbers: np.ndarray) -> Batch:
        return x[numbers].toarray(), y[numbers]

    known = {
        "notes": notes,
        "reading": examples.reading | {"sparse": True},
        "columns": [
            {"name": str(index), "fill": 0.0, "mean": 0.0, "scale": own}
            for index, own in enumerate(scales.tolist(), first)
        ],
        "shape": x.shape[1:],
        "classes": examples.classes,
        "target": target,
        "outputs": y[0].size,
    }
    return Stream(read, rows, digest.hexdigest(), known)
