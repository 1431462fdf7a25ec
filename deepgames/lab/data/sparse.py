"""A sparse matrix that is made dense a batch at a time."""

import hashlib
from typing import Any

import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data.dataset import Examples
from deepgames.lab.data.encoding import Recipe, scaled_target
from deepgames.lab.data.meaning import Meaning
from deepgames.lab.data.stream import Stream
from deepgames.units.memory import require_memory
from deepgames.units.trees import Batch

COLUMN_BYTES = 2000  # for a column's step of the recipe, while it is written and compared


def _scaled(matrix: Any, scales: np.ndarray) -> Any:
    scaled = matrix.copy()
    scaled.data = scaled.data / scales[scaled.indices]
    if not (is_finite := np.abs(scaled.data) <= np.finfo(np.float32).max).all():
        row = np.searchsorted(scaled.indptr, is_finite.argmin(), side="right")
        raise ValueError(f"its example {row:,} has a value that is not finite. Correct it.")
    return scaled.astype(np.float32)


def new_sparse_rows(matrix: Any, recipe: Recipe) -> Any:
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
    steps = inherited.get("columns", [])
    if len(steps) == len(scales) and all(step.get("mean") == 0 for step in steps):
        scales = np.array([step["scale"] for step in steps])
    x = _scaled(x, scales)
    notes.append(
        f"{x.shape[0]:,} rows of {x.shape[1]:,} columns are kept sparse (data.sparse), and made "
        f"dense a batch at a time."
        + " Each column is divided by its largest magnitude in training, and not centred."
        * scale
    )
    y, target = examples.y, None
    if examples.classes is None:
        y, target = scaled_target(y, rows["train"], scale, inherited.get("target"), notes)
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
