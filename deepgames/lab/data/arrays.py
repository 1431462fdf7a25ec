"""Data that are arrays already: NPZ, LIBSVM and CIFAR-10's binary batches."""

import dataclasses
import itertools
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from deepgames.lab.config.bad_input import blame
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data import sequences
from deepgames.lab.data.compressed import DAMAGE, unpacked
from deepgames.lab.data.dataset import Examples, sets_of
from deepgames.lab.data.folders import SPLIT_WORDS, split_of, words_of
from deepgames.lab.data.idx import read_idx
from deepgames.lab.data.stream import described
from deepgames.lab.data.targets import targets
from deepgames.units.memory import host_memory, require_memory

CIFAR_FILES = [*(f"data_batch_{index}.bin" for index in range(1, 6)), "test_batch.bin"]
_CIFAR_RECORD = 1 + 3 * 32 * 32
CATEGORICAL = "y_is_categorical"  # an NPZ file with an array of this name holds classes
DENSE_CELL_BYTES = 24  # while a LIBSVM file is made a dense table
_FEWER = "Use fewer examples."
_LIBSVM_ROW = re.compile(rb"[-+\d.eE]+(,\d+)*(\s+(qid|\d+):([-+\d.eE]+|nan))+", re.IGNORECASE)
_TIME_OF_DAY = re.compile(rb"\S+\s+[012]?\d:[0-5]\d")


def as_inputs(x: np.ndarray) -> Any:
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
    require_memory("Its arrays", _unpacked_size(path), 6, _FEWER)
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


def named_arrays(
    names: Collection[str], roles: str, config: DataConfig, notes: list[str]
) -> dict[str, dict[str, list[str]]]:
    """For "x" and "y", the arrays of each split: `x_train`, `train_x` or `train/x`, or shards."""
    ranked = dict[tuple[str, str], dict[str, tuple[int, bool, bool]]]()
    for name in sorted(names, key=str.lower):
        path, split = PurePath(name), split_of(PurePath(name))
        is_numbered = any(map(str.isdigit, path.name))
        if (role := role_of(name)) in ("x", "y") and (split or not is_numbered):
            rank = len(path.parts), is_numbered, split is None
            ranked.setdefault((role, split or "train"), {})[name] = rank
    # Beside x_train, each of x, x_train2 and old/x_train is something else.
    best = {key: [n for n in r if r[n] == min(r.values())] for key, r in ranked.items()}
    held = ["test"] if config.validation is not None else ["test", "validation"]
    splits = ["train", *(split for split in held if ("x", split) in best)]
    found = {role: {split: best.get((role, split), []) for split in splits} for role in roles}
    for role, split in itertools.product(roles, splits):
        # Beside x_test, an array x might hold the test examples too.
        if not found[role][split] or ("test" in splits and found[role][split] == [role]):
            like = best.get(("x", split), ["x"])[0]
            absent = (
                f"{role}_train" if "test" in splits and like == "x" else like.replace("x", role)
            )
            raise ValueError(
                f"it needs the arrays x and y, or x_train, y_train, x_test and y_test, but has "
                f"{list(names)[:24]} and no {absent}."
            )
    used = {name for by_split in found.values() for its in by_split.values() for name in its}
    if unused := sorted(set(names) - used - {CATEGORICAL}):
        notes.append(f"Left out the array(s) {unused}.")
    if "validation" in splits:
        notes.append(f"{found['x']['validation'][0]} is the validation set.")
    return found


def _examples(
    x: np.ndarray, y: np.ndarray, config: DataConfig, for_model: bool, notes: list[str]
) -> Examples:
    """A YAML network has no layer for tokens, so they are looked for only `for_model`."""
    may_have_steps = for_model or config.task == "sequence"
    has_steps = may_have_steps and sequences.is_sequence(x, y, config.task, notes)
    has_ids = sequences.has_id_inputs(x, has_steps, config)
    if has_ids and config.vocabulary:
        sequences.require_wide_enough(x.dtype, config.vocabulary, "x")
    largest_x = sequences.largest_id(x.reshape(len(x), -1), "x", config) if has_ids else None
    largest_y = sequences.largest_id(y, "y", config) if has_steps else None
    if has_steps:
        y, classes = y.astype(np.int32), None
    elif config.task == "autoencoding":
        y, classes = np.zeros(len(x)), None
    else:
        y, classes = targets(y, config.task, notes)
    facts = sequences.id_facts(largest_x, largest_y, config, notes)
    if has_ids or (has_steps and x.ndim == 3):
        x = x.astype(np.int32) if has_ids else as_inputs(x.astype(float))
        facts["inputs"] = described(x, notes)["inputs"]
        return Examples(x, y, classes, notes=notes, facts=facts)
    if for_model and sequences.is_integers(x, 2):
        notes.append("Took the integers in x to be quantities. data.tokens=ids keeps them as ids.")
    reading = {"bytes": bool(x.dtype == np.uint8)}
    return Examples(as_inputs(x), y, classes, notes=notes, reading=reading, facts=facts)


def npz_examples(
    files: Mapping[Path, str], config: DataConfig, for_model: bool, notes: list[str]
) -> Examples:
    """`files` gives each file's split."""
    require_memory("Its arrays", sum(map(_unpacked_size, files)), 6, _FEWER)
    arrays, has_splits = {}, len(set(files.values())) > 1
    for place, (file, split) in enumerate(files.items()):
        above = f"{split if has_splits else 'file'}/{place:06}/" if len(files) > 1 else ""
        arrays |= {above + name: values for name, values in read_npz(file).items()}
    names = named_arrays(arrays, "x" if config.task == "autoencoding" else "xy", config, notes)
    xs, ys = (
        [arrays[name] for its in by_split.values() for name in its]
        for by_split in (names["x"], names.get("y", names["x"]))
    )
    sizes = [[len(np.atleast_1d(part)) for part in parts] for parts in (xs, ys)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"x has {sizes[0]} examples but y has {sizes[1]}.")
    if xs[0].ndim > 2 and len({part.dtype == np.uint8 for part in xs}) > 1:
        raise ValueError("some of its images are bytes and some are not. Save them as one type.")
    config = config.with_defaults(task="classification" if CATEGORICAL in arrays else None)
    found = _examples(np.concatenate(xs), np.concatenate(ys), config, for_model, notes)
    sets = sets_of((split, len(arrays[name])) for split, its in names["x"].items() for name in its)
    return dataclasses.replace(found, sets=sets)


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


def read_libsvm(path: Path) -> tuple[Any, np.ndarray]:
    """A sparse matrix whose columns are the file's own indices, and the targets."""
    from sklearn.datasets import load_svmlight_file  # slow to import

    fault = f"{path} is not in LIBSVM format, `label index:value ...`; mend it or set data.format"
    with unpacked(path) as file, blame(fault, ValueError, OverflowError):
        return load_svmlight_file(file, zero_based=True)


def _dense_table(sparse: Any) -> pd.DataFrame:
    """Columns are named by their indices, so it does not matter where those start."""
    require_memory("As a dense table it", 8 * sparse.shape[0] * sparse.shape[1], 3, _FEWER)
    table = as_inputs(sparse.toarray())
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
        return Examples(_dense_table(x), y, None, sets, notes=notes)
    fits = DENSE_CELL_BYTES * x.shape[0] * x.shape[1] <= host_memory()
    x = x if config.sparse or (config.sparse is None and not fits) else _dense_table(x)
    return Examples(x, *targets(y, config.task, notes), sets, notes=notes)


def read_cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    raw = np.fromfile(path, np.uint8)
    if not len(raw) or len(raw) % _CIFAR_RECORD:
        raise ValueError(
            f"{path.name} is truncated: it is not a whole number of 3,073-byte records."
        )
    records = raw.reshape(-1, _CIFAR_RECORD)
    if records[:, 0].max() > 9:
        raise ValueError(f"{path.name} has the label {records[:, 0].max()}; labels are 0 to 9.")
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]


def cifar_examples(folder: Path) -> Examples:
    require_memory("CIFAR-10", 4 * sum((folder / f).stat().st_size for f in CIFAR_FILES), 3, _FEWER)
    images, labels = zip(*(read_cifar_batch(folder / name) for name in CIFAR_FILES), strict=True)
    y = np.concatenate(labels).astype(np.int32)
    sets = sets_of([("train", len(y) - len(labels[-1])), ("test", len(labels[-1]))])
    return Examples(
        as_inputs(np.concatenate(images)), y, list(range(10)), sets, reading={"bytes": True}
    )


def read_inputs(path: Path, kind: str, features: list[str]) -> Any:
    """One file's inputs, to predict from. `features` are the columns that a run was trained on."""
    if kind == "libsvm":
        table = _dense_table(read_libsvm(path)[0])
        if new := sorted(set(table.columns[table.any()]) - set(features)):
            raise ValueError(f"it has feature {new[0]}, which the training data did not.")
        return table.reindex(columns=features, fill_value=0.0)
    if kind == "npz":
        found = read_npz(path)
        if "x" not in found:
            raise ValueError(f"it needs an array named x, but has {list(found)}.")
        return found["x"]
    return read_idx(path) if kind == "idx" else read_cifar_batch(path)[0]
