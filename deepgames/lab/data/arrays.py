"""Data that are arrays already: NPZ files, and folders of .npy files, which are streamed."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.data import files
from deepgames.lab.data.dataset import Job, Part, Stream, joined, split_parts
from deepgames.lab.data.files import FileArray, split_of
from deepgames.lab.data.preparing import Examples, sets_of
from deepgames.lab.data.tasks import (
    FLOAT32_MAX,
    has_steps,
    is_integers,
    require_wide_enough,
    scan,
    streamed_labels,
    targets,
)
from deepgames.units.trees import Batch

CATEGORICAL = "y_is_categorical"  # an NPZ file with an array of this name holds classes
FEWER = "Use fewer examples."
MOST_IDS = 2**31 - 1


def as_floats(x: np.ndarray) -> np.ndarray:
    """Images of bytes are scaled to [0, 1], and are given a channel axis if they lack one."""
    if x.dtype != np.uint8 or x.ndim <= 2:
        return x.astype(np.float32, copy=False)
    return np.divide(x[..., None] if x.ndim == 3 else x, 255, dtype=np.float32)


def as_inputs(x: np.ndarray) -> pd.DataFrame | np.ndarray:
    """A matrix becomes a table, in which NaN is a missing value. Images stay arrays."""
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise ValueError(f"inputs must be numbers, a row an example, but are {x.dtype} {x.shape}.")
    if x.dtype.kind == "f" and (
        (np.abs(x) > FLOAT32_MAX).any() or x.ndim > 2 and np.isnan(x).any()
    ):
        raise ValueError("some inputs are not finite in float32. Remove or correct those examples.")
    return as_floats(x) if x.ndim > 2 else pd.DataFrame(x.astype(float)).rename(columns=str)


def read_npz(paths: Collection[Path]) -> list[dict[str, np.ndarray]]:
    """Each file's arrays, by their names in lower case."""
    files.require_room(paths, "its arrays", 6, FEWER)
    found = []
    for path in paths:
        with blame(f"{path} is not a readable NPZ file", OSError, *files.DAMAGE):
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                found.append({name.lower(): np.asarray(archive[name]) for name in archive})
                if len(found[-1]) < len(archive):
                    raise ValueError(f"of its arrays {list(archive)}, two differ only in case.")
    return found


def write_npz(path: Path, named: Mapping[str, ArrayLike | None]) -> None:
    """Save arrays from Python, keeping what NumPy's types would lose."""
    arrays: Any = {}
    for name, given in named.items():
        if given is None:
            continue
        values = np.asarray(given)
        values = np.asarray(values.tolist()) if values.dtype == object else values
        if values.dtype.kind in "OSU" and pd.isna(np.asarray(given, object)).any():
            raise ValueError(f"{name} has missing values. Remove those examples.")
        if name.lower().startswith("y") and str(getattr(given, "dtype", "")) == "category":
            arrays[CATEGORICAL] = True
        arrays[name] = values
    np.savez(path, **arrays)


def npy_files(folder: Path) -> dict[str, Path]:
    """By the names of their arrays, such as `x_train` or `train/x`."""
    found = [*folder.glob("[!.]*.npy"), *folder.glob("[!.]*/[!.]*.npy")]
    folder = files.common_folder(found)
    return {file.relative_to(folder).as_posix().removesuffix(".npy"): file for file in found}


def role_of(name: str) -> str:
    """What an array's name says besides its split and its shard: "x", for `X_train_01`."""
    return " ".join(w for w in files.words_of(PurePath(name).name) if w not in files.SPLIT_WORDS)


def _best_named(names: Collection[str]) -> dict[tuple[str, str], list[str]]:
    """The shards of each role and split. Beside `x_train`, each of `x`, `x_train2` and
    `old/x_train` is something else."""
    ranks = dict[tuple[str, str], dict[str, tuple[int, bool, bool]]]()
    for name in sorted(names, key=str.lower):
        path, role, split = PurePath(name), role_of(name), split_of(PurePath(name))
        if split or path.name.lower() == role:
            rank = len(path.parts), any(map(str.isdigit, path.name)), split is None
            ranks.setdefault((role, split or "train"), {})[name] = rank
    return {key: [n for n in its if its[n] == min(its.values())] for key, its in ranks.items()}


def _paired(names: Collection[str], job: Job) -> list[tuple[str, str, str]]:
    """For each shard, its split and the names of its x and its y. An autoencoder's y is its x."""
    best, pairs = _best_named(names), list[tuple[str, str, str]]()
    held = ["test"] if job.config.validation is not None else ["test", "validation"]
    for split in ["train", *(split for split in held if ("x", split) in best)]:
        xs = best.get(("x", split), [])
        ys = xs if job.config.task == "autoencoding" else best.get(("y", split), [])
        # Beside x_test, an array x might hold the test examples too.
        lacks_x = not xs or (xs == ["x"] and ("x", "test") in best)
        if lacks_x or len(xs) != len(ys):
            absent = "x_train" if lacks_x else f"{xs[-1].replace('x', 'y')}, or not as many y as x"
            raise ValueError(
                f"it needs the arrays x and y, or x_train, y_train, x_test and y_test, but has "
                f"{list(names)[:24]} and no {absent}."
            )
        pairs += [(split, x, y) for x, y in zip(xs, ys, strict=True)]
        if split == "validation":
            job.note(f"{xs[0]} is the validation set.")
    if unused := sorted(set(names).difference([CATEGORICAL], *(pair[1:] for pair in pairs))):
        job.note(f"Left out the array(s) {unused}.")
    return pairs


def _sizes(xs: Sequence[files.AnyArray], ys: Sequence[files.AnyArray]) -> list[int]:
    """Each shard's number of examples."""
    of_x, of_y = ([len(shard) if shard.ndim else 0 for shard in shards] for shards in (xs, ys))
    if of_x != of_y:
        raise ValueError(f"x has {of_x} examples but y has {of_y}.")
    return of_x


def _has_ids(x: np.ndarray, is_sequence: bool, job: Job) -> bool:
    """Whether `x` is to be kept as integers."""
    tokens, vocabulary = job.config.tokens, job.config.vocabulary
    if tokens not in (None, "ids") or (tokens and not is_integers(x)):
        raise BadInput("data.tokens: for arrays it can only be ids, and x must be integers.")
    has_ids = bool(tokens) or (is_sequence and is_integers(x, 2))
    if vocabulary and not (has_ids or is_sequence):
        raise BadInput("data.vocabulary needs data.tokens=ids, or data.task=sequence.")
    if has_ids and vocabulary:
        require_wide_enough(x.dtype, vocabulary, "x")
    return has_ids


def _describe_ids(largest: dict[str, int], job: Job) -> None:
    """`largest` has "x" if the inputs are ids, and "y" if there is a label for each step."""
    if job.config.task is None:  # tokens that were found by their form have one vocabulary
        largest = {role: max(largest.values()) for role in largest}
    if "x" in largest:
        job.known["vocabulary"] = count = job.config.vocabulary or largest["x"] + 1
        job.note(f"The inputs are kept as ids, from 0 to {count - 1:,}.")
    if "y" in largest:
        count = job.config.vocabulary or max(largest["y"] + 1, 2)
        job.known.update(labels="tokens", outputs=count)
        job.note(f"Each step has one of {count:,} labels. data.vocabulary sets that number.")


def _examples(
    x: np.ndarray, y: np.ndarray, sets: np.ndarray, task: str | None, job: Job
) -> Examples:
    # A YAML network has no layer for tokens, so they are looked for only for a model.
    may_have_steps = task == "sequence" or (job.for_model and task is None)
    is_sequence = may_have_steps and has_steps(x, y, job)
    has_ids, limit = _has_ids(x, is_sequence, job), job.config.vocabulary or MOST_IDS
    ids = ({"x": x} if has_ids else {}) | ({"y": y} if is_sequence else {})
    _describe_ids({role: scan(ids[role], f"{role}: example", limit) for role in ids}, job)
    y, classes = (y.astype(np.int32), None) if is_sequence else targets(y, task, job)
    if has_ids or (is_sequence and x.ndim == 3):
        job.keep_inputs(x := x.astype(np.int32) if has_ids else as_inputs(x.astype(float)))
        return Examples(x, y, classes, sets)
    if job.for_model and is_integers(x, 2):
        job.note("Took the integers in x to be quantities. data.tokens=ids keeps them as ids.")
    job.reading["bytes"] = bool(x.dtype == np.uint8)
    return Examples(as_inputs(x), y, classes, sets)


def npz_examples(job: Job) -> Examples:
    found = files.by_split(files.data_files(job.path, "npz", job.notes), job)
    arrays, has_splits = {}, len(set(found.values())) > 1
    if has_splits:
        job.default_shares(found.values())
    for place, (file, named) in enumerate(zip(found, read_npz(found), strict=True)):
        above = f"{found[file] if has_splits else 'file'}/{place:06}/" if len(found) > 1 else ""
        for name, values in named.items():
            if has_splits and split_of(PurePath(name)) not in (None, found[file]):
                raise ValueError(f"{file.name} is named for the {found[file]} set, but has {name}.")
            arrays[above + name] = values
    splits, *names = zip(*_paired(arrays, job), strict=True)
    xs, ys = ([arrays[name] for name in its] for its in names)
    sets = sets_of(splits, _sizes(xs, ys))
    if xs[0].ndim > 2 and len({part.dtype == np.uint8 for part in xs}) > 1:
        raise ValueError("some of its images are bytes and some are not. Save them as one type.")
    is_categorical = any(name.endswith(CATEGORICAL) for name in arrays)
    task = job.config.task or ("classification" if is_categorical else None)
    return _examples(np.concatenate(xs), np.concatenate(ys), sets, task, job)


def _require_alike(shards: Sequence[FileArray]) -> None:
    for array in shards:
        if array.dtype.kind not in "biuf" or not array.ndim or 0 in array.shape:
            raise BadInput(f"{array.path} must hold numbers, a row an example.")
        if (array.shape[1:], array.dtype) != (shards[0].shape[1:], shards[0].dtype):
            raise BadInput(
                f"{array.path} has rows of {array.dtype} {array.shape[1:]}, but those for "
                f"training are {shards[0].dtype} {shards[0].shape[1:]}. Save them alike."
            )


def npy_stream(job: Job) -> Stream:
    paths, digest = npy_files(job.path), hashlib.sha256()
    splits, *names = zip(*_paired(paths, job), strict=True)
    xs, ys = ([FileArray.of_npy(paths[name]) for name in its] for its in names)
    _require_alike(xs)
    _require_alike(ys)
    count, x, y = sum(_sizes(xs, ys)), xs[0][:1], ys[0][:1]
    if y.dtype.kind in "biu" and y.size == 1 and job.config.task != "sequence":
        y = y.ravel().astype(int)  # a column of labels, or of booleans, is one label an example
    job.known.update(labels=(labels := streamed_labels(x, y, job)), outputs=y[0].size)
    has_ids, limit = _has_ids(x, labels == "tokens", job), job.config.vocabulary or MOST_IDS

    def scanned(array: FileArray, vocabulary: int | None) -> int:
        digest.update(f"{array.dtype} {array.shape}".encode())
        return scan(array, f"{array.path}: example", vocabulary, digest)

    def part(x: FileArray, y: FileArray) -> Part:
        def read(rows: np.ndarray) -> Batch:
            inputs = x[rows].astype(np.int32, copy=False) if has_ids else as_floats(x[rows])
            answers = y[rows].reshape(-1 if labels == "class" else (len(rows), -1))
            answers = answers.astype(np.float32 if labels == "numbers" else np.int32)
            return inputs[..., None] if x.ndim == 1 else inputs, answers

        return Part(len(x), read)

    largest_x = max(scanned(shard, limit if has_ids else None) for shard in xs)
    largest_y = max(scanned(s, {"tokens": limit, "class": MOST_IDS}.get(labels)) for s in ys)
    if labels == "class":
        job.known["outputs"] = max(largest_y + 1, 2)
        job.note(f"The classes are numbered from 0 to {max(largest_y, 1):,}.")
    ids = ({"x": largest_x} if has_ids else {}) | ({"y": largest_y} if labels == "tokens" else {})
    _describe_ids(ids, job)
    shards = list(zip(splits, map(part, xs, ys), strict=True))
    job.keep_inputs(shards[0][1].read(np.arange(1))[0])
    if not ids:
        del job.known["inputs"]  # so that new rows are prepared as those of an NPZ file are
    job.reading["bytes"] = x.dtype == np.uint8 and x.ndim > 2 and not has_ids
    how = "Bytes are divided by 255." if job.reading["bytes"] else "Nothing is standardised."
    job.note(f"{count:,} examples are read from disk as they are needed. {how}")
    parts = {name: joined([p for split, p in shards if split == name]) for name in set(splits)}
    return split_parts(parts, digest, job)
