"""Data that are arrays already: NPZ files, and folders of .npy files, which are streamed."""

import dataclasses
import hashlib
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.dataset import (
    Examples,
    Part,
    Stream,
    described,
    evaluable,
    joined,
    sets_of,
    split_parts,
)
from deepgames.lab.data.files import (
    DAMAGE,
    SPLIT_WORDS,
    FileArray,
    blocks,
    split_of,
    words_of,
)
from deepgames.lab.data.tasks import (
    LABELS,
    find_task,
    has_id_inputs,
    id_facts,
    is_integers,
    largest_id,
    targets,
)
from deepgames.units.memory import require_memory
from deepgames.units.trees import Batch

CATEGORICAL = "y_is_categorical"  # an NPZ file with an array of this name holds classes
FEWER = "Use fewer examples."
Pair = tuple[FileArray, FileArray]


def as_inputs(x: np.ndarray) -> pd.DataFrame | np.ndarray:
    """A matrix becomes a table. Images stay arrays; bytes are scaled to [0, 1], and are given a
    channel axis if they lack one."""
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise ValueError(f"inputs must be numbers, a row an example, but are {x.dtype} {x.shape}.")
    is_huge = x.dtype.kind == "f" and (np.abs(x) > np.finfo(np.float32).max).any()
    if is_huge or (x.ndim > 2 and np.isnan(x).any()):
        raise ValueError("some inputs are not finite in float32. Remove or correct those examples.")
    if x.ndim <= 2:
        return pd.DataFrame(x.astype(float)).rename(columns=str)
    if x.dtype != np.uint8:
        return x.astype(np.float32)
    return (x[..., None] if x.ndim == 3 else x).astype(np.float32) / 255


def _unpacked_size(path: Path) -> int:
    with blame(f"{path} is not a readable NPZ file", OSError, *DAMAGE):
        with zipfile.ZipFile(path) as archive:
            return sum(part.file_size for part in archive.filelist)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    require_memory("Its arrays", _unpacked_size(path), 6, FEWER)
    with blame(f"{path} is not a readable NPZ file", OSError, *DAMAGE):
        with np.load(path, allow_pickle=False) as archive:
            if len({name.lower() for name in archive}) < len(archive):
                raise ValueError(f"of its arrays {list(archive)}, two differ only in case.")
            return {name.lower(): np.asarray(archive[name]) for name in archive}


def write_npz(path: Path, named: Mapping[str, Any]) -> None:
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
    files = [*folder.glob("[!.]*.npy"), *folder.glob("[!.]*/[!.]*.npy")]
    return {file.relative_to(folder).as_posix().removesuffix(".npy"): file for file in files}


def role_of(name: str) -> str:
    """What an array's name says besides its split and its shard: "x", for `X_train_01`."""
    return " ".join(word for word in words_of(PurePath(name).name) if word not in SPLIT_WORDS)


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


def _paired(
    names: Collection[str], config: DataConfig, notes: list[str]
) -> list[tuple[str, str, str]]:
    """For each shard, its split and the names of its x and its y. An autoencoder's y is its x."""
    best, pairs = _best_named(names), list[tuple[str, str, str]]()
    held = ["test"] if config.validation is not None else ["test", "validation"]
    for split in ["train", *(split for split in held if ("x", split) in best)]:
        xs = best.get(("x", split), [])
        ys = xs if config.task == "autoencoding" else best.get(("y", split), [])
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
            notes.append(f"{xs[0]} is the validation set.")
    if unused := sorted(set(names).difference([CATEGORICAL], *(pair[1:] for pair in pairs))):
        notes.append(f"Left out the array(s) {unused}.")
    return pairs


def _examples(
    x: np.ndarray, y: np.ndarray, config: DataConfig, for_model: bool, notes: list[str]
) -> Examples:
    """A YAML network has no layer for tokens, so they are looked for only `for_model`."""
    may_have_steps = for_model or config.task == "sequence"
    task = find_task(x if may_have_steps else None, y, config.task, notes, is_streamed=False)
    has_ids = has_id_inputs(x, has_steps := task == "sequence", config)
    largest_x = largest_id(x.reshape(len(x), -1), "x", config) if has_ids else None
    largest_y = largest_id(y, "y", config) if has_steps else None
    if has_steps:
        y, classes = y.astype(np.int32), None
    elif config.task == "autoencoding":
        y, classes = np.zeros(len(x)), None
    else:
        y, classes = targets(y, task, notes)
    facts = id_facts(largest_x, largest_y, config, notes)
    if has_ids or (has_steps and x.ndim == 3):
        x = x.astype(np.int32) if has_ids else as_inputs(x.astype(float))
        facts["inputs"] = described(x, notes)["inputs"]
        return Examples(x, y, classes, notes=notes, facts=facts)
    if for_model and is_integers(x, 2):
        notes.append("Took the integers in x to be quantities. data.tokens=ids keeps them as ids.")
    reading = {"bytes": bool(x.dtype == np.uint8)}
    return Examples(as_inputs(x), y, classes, notes=notes, reading=reading, facts=facts)


def npz_examples(
    files: Mapping[Path, str], config: DataConfig, for_model: bool, notes: list[str]
) -> Examples:
    """`files` gives each file's split."""
    require_memory("Its arrays", sum(map(_unpacked_size, files)), 6, FEWER)
    arrays, has_splits = {}, len(set(files.values())) > 1
    for place, (file, split) in enumerate(files.items()):
        above = f"{split if has_splits else 'file'}/{place:06}/" if len(files) > 1 else ""
        for name, values in read_npz(file).items():
            if has_splits and split_of(PurePath(name)) not in (None, split):
                raise ValueError(f"{file.name} is named for the {split} set, but holds {name}.")
            arrays[above + name] = values
    splits, *names = zip(*_paired(arrays, config, notes), strict=True)
    xs, ys = ([arrays[name] for name in its] for its in names)
    sizes = [[len(np.atleast_1d(part)) for part in parts] for parts in (xs, ys)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"x has {sizes[0]} examples but y has {sizes[1]}.")
    if xs[0].ndim > 2 and len({part.dtype == np.uint8 for part in xs}) > 1:
        raise ValueError("some of its images are bytes and some are not. Save them as one type.")
    is_categorical = any(name.endswith(CATEGORICAL) for name in arrays)
    config = config.with_defaults(task="classification" if is_categorical else None)
    found = _examples(np.concatenate(xs), np.concatenate(ys), config, for_model, notes)
    return dataclasses.replace(found, sets=sets_of(zip(splits, sizes[0], strict=True)))


def _open(folder: Path, config: DataConfig, notes: list[str]) -> dict[str, list[Pair]]:
    """The x and y of each shard of each split."""
    paths, found = npy_files(folder), dict[str, list[Pair]]()
    for split, *names in _paired(paths, config, notes):
        x, y = (FileArray.of_npy(paths[name]) for name in names)
        found.setdefault(split, []).append((x, y))
        for array, first in zip((x, y), found["train"][0], strict=True):
            if array.dtype.kind not in "biuf" or not array.ndim or 0 in array.shape:
                raise BadInput(f"{array.path} must hold numbers, a row an example.")
            if (array.shape[1:], array.dtype) != (first.shape[1:], first.dtype):
                raise BadInput(
                    f"{array.path} has rows of {array.dtype} {array.shape[1:]}, but those for "
                    f"training are {first.dtype} {first.shape[1:]}. Save them alike."
                )
        if len(x) != len(y):
            raise BadInput(f"{x.path} has {len(x):,} rows, and y {len(y):,}.")
    return found


def _scan(
    arrays: Sequence[FileArray], is_ids: bool, config: DataConfig, digest: "hashlib._Hash"
) -> int:
    """Check and hash every value. Returns the largest, if they are ids."""
    largest = 0
    for array in arrays:
        digest.update(f"{array.dtype} {array.shape}".encode())
        for start, block in blocks(array):
            digest.update(np.ascontiguousarray(block).data)
            rows = block.reshape(len(block), -1)
            if is_ids:
                largest = max(largest, largest_id(rows, array.path, config, start))
            elif rows.dtype.kind == "f":
                is_finite = (np.abs(rows) <= np.finfo(np.float32).max).all(axis=1)
                if not is_finite.all():
                    raise BadInput(
                        f"{array.path}: example {start + is_finite.argmin():,} is not finite "
                        f"in float32. Remove or correct it."
                    )
    return largest


def npy_stream(folder: Path, config: DataConfig) -> tuple[Stream, DataConfig]:
    """The data, and the section with its defaults filled in."""
    notes, digest = list[str](), hashlib.sha256()
    pairs = _open(folder, config, notes)
    xs, ys = zip(*(pair for shards in pairs.values() for pair in shards), strict=True)
    x, y = xs[0][:1], ys[0][:1]
    if y.dtype.kind in "biu" and y.size == 1 and config.task != "sequence":
        y = y.ravel().astype(int)  # a column of labels, or of booleans, is one label an example
    task = find_task(x, y, config.task, notes, is_streamed=True)
    has_steps, has_classes = task == "sequence", task == "classification"
    has_ids = has_id_inputs(x, has_steps, config)
    is_bytes = x.dtype == np.uint8 and x.ndim > 2 and not has_ids
    largest_x = _scan(xs, has_ids, config, digest)
    largest_y = _scan(ys, has_steps or has_classes, config if has_steps else DataConfig(), digest)

    def part(x: FileArray, y: FileArray) -> Part:
        def read(rows: np.ndarray) -> Batch:
            inputs = x[rows].astype(np.int32 if has_ids else np.float32, copy=False)
            inputs = inputs[..., None] if x.ndim == 1 or (is_bytes and x.ndim == 3) else inputs
            labels = y[rows].reshape(-1 if has_classes else (len(rows), -1))
            labels = labels.astype(np.int32 if has_steps or has_classes else np.float32)
            return inputs / 255 if is_bytes else inputs, labels

        return Part(len(x), read)

    parts = {name: joined([part(*pair) for pair in shards]) for name, shards in pairs.items()}
    read, rows, config = split_parts(parts, config, notes)
    how = "Bytes are divided by 255." if is_bytes else "Nothing is standardised."
    notes.append(f"{sum(map(len, xs)):,} examples are read from disk as they are needed. {how}")
    facts: dict[str, Any] = {"labels": LABELS[task], "outputs": y[0].size}
    if has_classes:
        facts["outputs"] = max(largest_y + 1, 2)
        notes.append(f"The classes are numbered from 0 to {facts['outputs'] - 1:,}.")
    facts |= id_facts(
        largest_x if has_ids else None, largest_y if has_steps else None, config, notes
    )
    digest.update(f"{rows} {config.split_seed}".encode())
    first = read(np.arange(1))
    known = described(first[0], notes, reading={"format": "npy", "bytes": is_bytes}, **facts)
    if not has_ids and not has_steps:
        del known["inputs"]  # so that new rows are prepared as those of an NPZ file are
    return Stream(read, rows, digest.hexdigest(), known), evaluable(config, first)
