"""The `npy` format: a folder of arrays, which are memory-mapped and streamed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data import sequences
from deepgames.lab.data.arrays import named_arrays, npy_files
from deepgames.lab.data.mapped import FileArray, blocks
from deepgames.lab.data.splitting import Part, joined, split_parts
from deepgames.lab.data.stream import Stream, described, evaluable
from deepgames.units.trees import Batch

Pair = tuple[FileArray, FileArray]


def _open(folder: Path, config: DataConfig, notes: list[str]) -> dict[str, list[Pair]]:
    """The x and y of each shard of each split."""
    paths = npy_files(folder)
    names, found = named_arrays(paths, "xy", config, notes), dict[str, list[Pair]]()
    for split in names["x"]:
        xs, ys = ([FileArray.of_npy(paths[name]) for name in names[role][split]] for role in "xy")
        if len(xs) != len(ys):
            raise ValueError(f"the {split} set has {len(xs)} file(s) of x, and {len(ys)} of y.")
        found[split] = list(zip(xs, ys, strict=True))
        for x, y in found[split]:
            for array, first in zip((x, y), found["train"][0], strict=True):
                if array.dtype.kind not in "biuf" or not array.ndim or 0 in array.shape:
                    raise BadInput(f"{array.path} must hold numbers, a row an example.")
                if (array.shape[1:], array.dtype) != (first.shape[1:], first.dtype):
                    raise BadInput(
                        f"{array.path} has rows of {array.dtype} {array.shape[1:]}, but those "
                        f"for training are {first.dtype} {first.shape[1:]}. Save them alike."
                    )
            if len(x) != len(y):
                raise BadInput(f"{x.path} has {len(x):,} rows, and y {len(y):,}.")
    return found


def _scan(arrays: Sequence[FileArray], is_ids: bool, config: DataConfig, digest: Any) -> int:
    """Check and hash every value. Returns the largest, if they are ids."""
    largest = 0
    for array in arrays:
        digest.update(f"{array.dtype} {array.shape}".encode())
        for start, block in blocks(array):
            digest.update(np.ascontiguousarray(block).data)
            rows = block.reshape(len(block), -1)
            if is_ids:
                largest = max(largest, sequences.largest_id(rows, array.path, config, start))
            elif rows.dtype.kind == "f":
                is_finite = (np.abs(rows) <= np.finfo(np.float32).max).all(axis=1)
                if not is_finite.all():
                    raise BadInput(
                        f"{array.path}: example {start + is_finite.argmin():,} is not finite "
                        f"in float32. Remove or correct it."
                    )
    return largest


def _has_classes(y: np.ndarray, config: DataConfig, notes: list[str]) -> bool:
    fits = y.dtype.kind in "biu" and y[0].size == 1
    if config.task == "autoencoding" or (config.task == "classification" and not fits):
        raise BadInput(f"data.task: these arrays are not for {config.task}. Remove the key.")
    if config.task is None:
        task = "classification" if fits else "regression"
        notes.append(f"Took the task to be {task}; data.task says otherwise.")
    return fits and config.task != "regression"


def npy_stream(folder: Path, config: DataConfig) -> tuple[Stream, DataConfig]:
    """The data, and the section with its defaults filled in."""
    notes, digest = list[str](), hashlib.sha256()
    pairs = _open(folder, config, notes)
    xs, ys = zip(*(pair for shards in pairs.values() for pair in shards), strict=True)
    x, y = xs[0][:1], ys[0][:1]
    has_steps = sequences.is_sequence(x, y, config.task, notes)
    has_ids = sequences.has_id_inputs(x, has_steps, config)
    has_classes = not has_steps and _has_classes(y, config, notes)
    is_bytes = x.dtype == np.uint8 and x.ndim > 2 and not has_ids
    if has_ids and config.vocabulary:
        sequences.require_wide_enough(x.dtype, config.vocabulary, xs[0].path)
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
    facts: dict[str, Any] = {"labels": "numbers", "outputs": y[0].size}
    if has_classes:
        facts = {"labels": "class", "outputs": max(largest_y + 1, 2)}
        notes.append(f"The classes are numbered from 0 to {facts['outputs'] - 1:,}.")
    facts |= sequences.id_facts(
        largest_x if has_ids else None, largest_y if has_steps else None, config, notes
    )
    digest.update(f"{rows} {config.split_seed}".encode())
    first = read(np.arange(1))
    known = described(first[0], notes, reading={"format": "npy", "bytes": is_bytes}, **facts)
    if not has_ids and not has_steps:
        del known["inputs"]  # so that new rows are prepared as those of an NPZ file are
    return Stream(read, rows, digest.hexdigest(), known), evaluable(config, first)
