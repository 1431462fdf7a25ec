"""From the examples that a reader found to a data set, by a recipe fitted on training rows only.

The recipe is plain data, so that opening a run never unpickles anything.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.data.dataset import Dataset, Job, Stream, hash_of, split_rows, stream_of
from deepgames.lab.data.meaning import Label, Recipe, Scaling
from deepgames.lab.data.tasks import FLOAT32_MAX
from deepgames.units.memory import require_memory

BLOCK = 1_000_000  # cells that are fitted at once
COLUMN_BYTES = 2000  # for a sparse column's step of the recipe, while it is written and compared


class Examples(NamedTuple):
    """What the reader of a format in memory returns."""

    x: np.ndarray | pd.DataFrame | csr_matrix  # only an array is used as it is
    y: np.ndarray
    classes: list[Label] | None  # None for regression
    sets: np.ndarray | str = "train"  # each row's split, as the data give it


def sets_of(splits: Iterable[str], sizes: Iterable[int]) -> np.ndarray:
    """Each row's split, for pieces with these splits and sizes that are joined end to end."""
    return np.repeat(np.array(list(splits), object), list(sizes))


def _fit_scale(values: np.ndarray, scale: bool) -> Scaling:
    """Standardising, unless `scale` is off. A constant is only centred."""
    spread = np.where((np.ptp(values, axis=0) > 0) & scale, values.std(axis=0), 1.0)
    return {"mean": (values.mean(axis=0) * scale).tolist(), "scale": spread.tolist()}


def _scaled_so_far(values: np.ndarray, scale: bool) -> np.ndarray:
    """Each row filled in and standardised by the rows up to it, and by no later one."""
    table = pd.DataFrame(values, dtype=float)
    if table.isna().any(axis=None):
        table = table.fillna(table.expanding().median())
    if scale:
        spread = table.expanding().std(ddof=0)
        table = (table - table.expanding().mean()) / spread.where(spread > 0, 1)
    return table.fillna(0).to_numpy()  # a column that has had no number yet


def _fit_recipe(train: pd.DataFrame, scale: bool) -> Recipe:
    """A missing number becomes the median. A missing category is a category of its own, ""."""
    numbers, steps = train.select_dtypes(float), {}
    stride = max(BLOCK // len(train), 1)
    for start in range(0, numbers.shape[1], stride):
        block = numbers.iloc[:, start : start + stride]
        fills = block.median().fillna(0.0).to_numpy()
        # In this order NumPy sums a column as it would alone, whatever its neighbours.
        fitted = _fit_scale(np.asfortranarray(np.where(block.isna(), fills, block)), scale)
        for name, fill, mean, spread in zip(block, fills.tolist(), *fitted.values(), strict=True):
            steps[name] = {"fill": fill, "mean": mean, "scale": spread}
    for name, column in train.select_dtypes(exclude=float).items():
        steps[name] = {"categories": sorted(column.unique())}
    return [{"name": name, **steps[name]} for name in train]


def _covers(recipe: Recipe, other: Recipe) -> bool:
    """Whether it has the other's columns, in any order, and all their categories."""
    ours, theirs = (
        {step["name"]: set(step.get("categories", [None])) for step in steps}
        for steps in (recipe, other)
    )
    return ours.keys() == theirs.keys() and all(ours[name] >= theirs[name] for name in ours)


def encode(
    table: pd.DataFrame, recipe: Recipe, job: Job, in_order: np.ndarray | None = None
) -> np.ndarray:
    """An unseen category is all zeros. The rows `in_order` are scaled without looking ahead."""
    widths = [len(step.get("categories", [0])) for step in recipe]
    advice = "Use fewer rows, or list wide columns in data.ignore."
    require_memory("The encoded table", 4 * len(table) * sum(widths), 3, advice)
    matrix = np.zeros((len(table), sum(widths)), np.float32)
    starts = np.cumsum(widths) - widths
    for step, start, (name, column) in zip(recipe, starts, table.items(), strict=True):
        values = column.to_numpy()
        if "categories" in step:
            codes = pd.Index(step["categories"]).get_indexer(values)
            matrix[np.flatnonzero(codes >= 0), start + codes[codes >= 0]] = 1
            absent, remedy = values == "", "a category of their own"
            if unseen := int((codes < 0).sum()):
                job.note(f"{name}: {unseen:,} value(s) not seen in training became zeros.")
        else:
            absent, remedy = np.isnan(values), "the training median"
            filled = np.where(absent, step["fill"], values)
            matrix[:, start] = (filled - step["mean"]) / step["scale"]
            if in_order is not None:
                so_far = _scaled_so_far(values[in_order], job.config.scale is not False)
                matrix[in_order, start] = so_far[:, 0]
        if absent.any():
            job.note(f"{name}: {absent.sum():,} missing value(s) became {remedy}.")
    return matrix


def _from_table(table: pd.DataFrame, train: np.ndarray, scale: bool, job: Job) -> np.ndarray:
    recipe, in_order = _fit_recipe(table.iloc[train], scale), job.config.in_order
    if _covers(job.inherited.get("columns", []), recipe):
        recipe, in_order = job.inherited["columns"], False
        table = table[[step["name"] for step in recipe]]
    job.known["columns"] = recipe
    texts = [len(step["categories"]) for step in recipe if "categories" in step]
    numbers = len(recipe) - len(texts)
    job.note(
        f"{len(table):,} rows. {numbers} number column(s){', standardised,' if scale else ''} and "
        f"{len(texts)} of categories, one-hot, make {numbers + sum(texts)} inputs."
    )
    return encode(table, recipe, job, train if in_order else None)


def first_feature(matrix: csr_matrix) -> int:
    """LIBSVM's columns are named by their indices, which may start at 0 or at 1."""
    return 0 if (matrix.indices == 0).any() else 1


def encode_sparse(matrix: csr_matrix, recipe: Recipe) -> csr_matrix:
    """The recipe's columns, each divided by its scale."""
    matrix.resize(matrix.shape[0], int(recipe[-1]["name"]) + 1)
    scaled = matrix[:, int(recipe[0]["name"]) :].copy()
    scaled.data /= np.array([step["scale"] for step in recipe])[scaled.indices]
    if not (is_finite := np.abs(scaled.data) <= FLOAT32_MAX).all():
        row = np.searchsorted(scaled.indptr, is_finite.argmin(), side="right")
        raise ValueError(f"its example {row:,} has a value that is not finite. Correct it.")
    return scaled.astype(np.float32)


def _from_sparse(matrix: csr_matrix, train: np.ndarray, scale: bool, job: Job) -> csr_matrix:
    advice = "Number its features from 1, with no gaps."
    require_memory("Describing its columns", COLUMN_BYTES * matrix.shape[1], 1, advice)
    raw = matrix[:, (first := first_feature(matrix)) :]
    largest = abs(raw[train]).max(axis=0).toarray().ravel()
    scales = np.where((largest > 0) & np.isfinite(largest) & scale, largest, 1.0).tolist()
    steps, in_order = job.inherited.get("columns", []), job.config.in_order and scale
    if len(steps) == len(scales) and all(step.get("mean") == 0 for step in steps):
        scales, in_order = [step["scale"] for step in steps], False
    job.known["columns"] = [
        {"name": str(index), "fill": 0.0, "mean": 0.0, "scale": size}
        for index, size in enumerate(scales, first)
    ]
    x = encode_sparse(matrix, job.known["columns"])
    if in_order:  # each training value is divided by the largest in its column so far
        trained = np.isin(np.repeat(np.arange(x.shape[0]), np.diff(raw.indptr)), train)
        values = raw.data[trained]
        so_far = pd.Series(abs(values)).groupby(raw.indices[trained]).cummax().to_numpy()
        x.data[trained] = values / np.where(so_far > 0, so_far, 1)
    how = " Each column is divided by its largest magnitude in training, and not centred."
    job.note(
        f"{x.shape[0]:,} rows of {x.shape[1]:,} columns are kept sparse (data.sparse), and made "
        f"dense a batch at a time.{how if scale else ''}"
    )
    job.reading["sparse"] = True
    job.default(sparse=True)
    return x


def _scaled_target(y: np.ndarray, train: np.ndarray, scale: bool, job: Job) -> np.ndarray:
    target = inherited = job.inherited.get("target")
    if not target or len(target["mean"]) != y.shape[1]:
        target = _fit_scale(y[train], scale)
        if scale:
            job.note("The target is standardised, so losses are in units of its variance.")
    job.known["target"] = target
    scaled = ((y - target["mean"]) / target["scale"]).astype(np.float32)
    if job.config.in_order and target is not inherited:
        scaled[train] = _scaled_so_far(y[train], scale)
    return scaled


def pooled(x: np.ndarray, factor: int | None) -> np.ndarray:
    """Images shrunk by averaging blocks of `factor` x `factor` pixels."""
    if factor is None:
        return x
    if x.ndim != 4 or x.shape[1] % factor or x.shape[2] % factor:
        raise BadInput(f"data.pool: {factor} does not divide images of shape {x.shape[1:]}.")
    count, height, width, channels = x.shape
    blocks = x.reshape(count, height // factor, factor, width // factor, factor, channels)
    return blocks.mean(axis=(2, 4))


def prepared(examples: Examples, job: Job) -> Dataset | Stream:
    """Split, encoded and scaled. A sparse matrix becomes a stream, made dense a batch at a time."""
    (x, y, classes, sets), config = examples, job.config
    rows = split_rows(np.broadcast_to(sets, len(y)), None if classes is None else y, job)
    train, scale = rows["train"], config.scale is not False
    if classes and -1 in classes and np.any(is_test := np.equal(sets, "test")):
        # Public test sets often hide their labels behind this mark.
        if (is_hidden := y == classes.index(-1))[is_test].all() and not is_hidden[train].any():
            raise BadInput("data.path: every test label is -1, so it is hidden. Leave the set out.")
    numbers = {label: number for number, label in enumerate(job.inherited.get("classes", []))}
    if classes and numbers.keys() >= set(classes):
        y, classes = np.array([numbers[label] for label in classes], np.int32)[y], list(numbers)
    if isinstance(x, pd.DataFrame):
        x = _from_table(x, train, scale, job)
    elif isinstance(x, csr_matrix):
        x = _from_sparse(x, train, scale, job)
    x = pooled(x, config.pool)
    task = "regression" if classes is None else "classification"
    task = "sequence" if job.known.get("labels") == "tokens" else task
    if config.task == "autoencoding":
        y, classes = x.reshape(len(x), -1), None
    elif config.task not in (None, task):
        raise BadInput(f"data.task: these data are not for {config.task}. Remove the key.")
    elif task == "regression" and config.name is None:
        y = _scaled_target(y, train, scale, job)
    job.known.update(shape=x.shape[1:], classes=classes, outputs=job.known["outputs"] or y[0].size)
    if not isinstance(sparse := x, csr_matrix):
        return Dataset(x, y, classes, rows, job.known)
    digest = hash_of(x.shape, [sparse.data, y], sparse.indices, sparse.indptr, *rows.values())
    return stream_of(lambda at: (sparse[at].toarray(), y[at]), rows, digest, job)
