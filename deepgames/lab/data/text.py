"""The `text` format: windows of a long run of tokens, each labelled with the tokens that follow."""

import bisect
import hashlib
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.dataset import Stream, described, numbered, split_sizes
from deepgames.lab.data.files import (
    OPENERS,
    AnyArray,
    FileArray,
    blocks,
    files_by_split,
    list_files,
    read_text,
    unpacked,
    unpacked_size,
)
from deepgames.lab.data.meaning import Meaning
from deepgames.lab.data.tasks import require_in_vocabulary, require_wide_enough
from deepgames.units.memory import require_memory
from deepgames.units.trees import Batch

ID_FILES = (".npy", ".bin")
# An llm.c shard begins with 256 int32s: a magic number, a version and the number of its tokens.
SHARD_HEADER_BYTES = 1024
SHARD_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
DEFAULTS = {"context": 64, "evaluated": 1000}
HELD_OUT = 0.05  # for validation, and for testing
BYTES = 256
_TAKEN_BY = {"vocabulary": "ids", "dtype": "ids", "encoding": "characters"}


def read_bytes(path: Path) -> AnyArray:
    if path.suffix.lower() not in OPENERS:
        return FileArray(path, np.dtype(np.uint8), (path.stat().st_size,))
    with unpacked(path) as file:
        return np.frombuffer(file.read(), np.uint8)


def require_room(files: Sequence[Path], kind: str | None) -> None:
    """For all of a text that is held in memory: its characters, or the files that are packed."""
    is_decoded = kind == "characters"
    held = [file for file in files if is_decoded or file.suffix.lower() in OPENERS]
    advice = "Unpack it and read it as bytes, or save it as token ids."
    require_memory("Reading this text", unpacked_size(held), 12 if is_decoded else 2, advice)


def character_table(characters: list[str]) -> np.ndarray:
    """Each character's token, by its place in Unicode."""
    table = np.zeros(sys.maxunicode + 1, np.int32)
    table[list(map(ord, characters))] = np.arange(len(characters))
    return table


def _read_shard(path: Path) -> FileArray | None:
    """The tokens of a .bin file that has llm.c's header, or None if it has none."""
    header = np.fromfile(path, "<i4", 3).tolist()
    if len(header) < 3 or header[0] not in dict(SHARD_TYPES.keys()):
        return None
    magic, version, count = header
    if (magic, version) not in SHARD_TYPES:
        raise BadInput(f"{path} is an llm.c shard of version {version}, which is not read.")
    dtype = np.dtype(SHARD_TYPES[magic, version]).newbyteorder("<")
    if (size := path.stat().st_size - SHARD_HEADER_BYTES) != count * dtype.itemsize:
        raise BadInput(
            f"{path}: its llm.c header promises {count:,} tokens of {dtype.name}, but {size:,} "
            f"bytes follow. Get a fresh copy."
        )
    return FileArray(path, dtype, (count,), SHARD_HEADER_BYTES)


def _read_plain(path: Path, config: DataConfig) -> FileArray:
    if config.dtype is None:
        raise BadInput(f"data.dtype: say which integers {path.name} holds, such as uint16.")
    dtype = np.dtype(config.dtype).newbyteorder("<")
    count, left_over = divmod(path.stat().st_size, dtype.itemsize)
    if left_over:
        raise BadInput(f"data.dtype: {path} is not a whole number of {config.dtype} values.")
    first = (ids := FileArray(path, dtype, (count,)))[:4096]
    # The upper halves of wider integers are valid ids, so no later check would notice them.
    if not first[1::2].any() and len(np.unique(first)) > 16:
        raise BadInput(
            f"data.dtype: as {config.dtype}, every second id in {path} is 0, so it holds wider "
            f"integers. Set their type; or, if the zeros are meant, save the ids as .npy."
        )
    return ids


def read_ids(path: Path, config: DataConfig) -> FileArray:
    if path.suffix.lower() != ".npy":
        shard = _read_shard(path)
        return _read_plain(path, config) if shard is None else shard
    ids = FileArray.of_npy(path)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise BadInput(
            f"{path} holds {ids.dtype} of shape {ids.shape}. Save token ids as one axis of "
            f"integers; or save sequences and their labels as x and y in an NPZ file."
        )
    return ids


def has_shard_header(path: Path) -> bool:
    return path.suffix.lower() == ".bin" and _read_shard(path) is not None


class Tokens:
    """The tokens of several files, end to end. Making it reads them once, to check and hash."""

    def __init__(self, files: Mapping[Path, AnyArray], vocabulary: int) -> None:
        digest, self._files = hashlib.sha256(), list(files.values())
        for path, tokens in files.items():
            require_wide_enough(tokens.dtype, vocabulary, path)
            for start, block in blocks(tokens):
                require_in_vocabulary(block, vocabulary, path, start)
                digest.update(block.data)
        self.sha256 = digest.hexdigest()
        self._starts = [0, *itertools.accumulate(map(len, self._files))]

    def __len__(self) -> int:
        return self._starts[-1]

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        found = np.empty((len(starts), length), np.int32)
        for window, start in zip(found, starts.tolist(), strict=True):
            filled = 0
            while filled < length:
                file = bisect.bisect_right(self._starts, start + filled) - 1
                at = start + filled - self._starts[file]
                piece = self._files[file][at : at + length - filled]
                window[filled : filled + len(piece)] = piece
                filled += len(piece)
        return found


def _kind(files: list[Path], config: DataConfig) -> str:
    has_ids = config.vocabulary or any(file.suffix.lower() in ID_FILES for file in files)
    kind = config.tokens or ("ids" if has_ids else "bytes")
    for key, owner in _TAKEN_BY.items():
        if getattr(config, key) is not None and kind != owner:
            raise BadInput(f"data.{key} goes with data.tokens={owner}, but these are {kind}.")
    return kind


def _id_files(files: list[Path], config: DataConfig, notes: list[str]) -> list[Path]:
    kept = [file for file in files if file.suffix.lower() in ID_FILES]
    if not kept:
        raise BadInput(
            f"data.path: token ids are read from .npy and .bin files, and {config.path} has none. "
            f"For text, leave out data.vocabulary."
        )
    if config.vocabulary is None:
        raise BadInput(
            f"data.vocabulary: say how many different ids {kept[0].name} may hold. If it is text, "
            f"set data.tokens=bytes."
        )
    if left := [file.name for file in files if file.suffix.lower() not in ID_FILES]:
        notes.append(f"Left out {len(left):,} file(s) that are not .npy or .bin: {left[:5]}.")
    return kept


def _read(
    files: list[Path], config: DataConfig, inherited: Meaning, notes: list[str]
) -> tuple[Mapping[Path, AnyArray], dict[str, Any]]:
    """Each file's tokens, and what preprocessing.json says of their vocabulary."""
    if config.tokens == "ids":
        return {f: read_ids(f, config) for f in files}, {"outputs": config.vocabulary}
    require_room(files, config.tokens)
    if config.tokens == "characters":
        texts = {file: read_text(file, config.encoding) for file in files}
        characters = sorted(set[str]().union(*texts.values()))
        if set(characters) <= set(inherited.get("characters", ())):
            characters = inherited.get("characters", characters)
        table = character_table(characters)
        found = {f: table[np.frombuffer(t.encode("utf-32-le"), "<u4")] for f, t in texts.items()}
        return found, {"outputs": len(characters), "classes": characters}
    raw = {file: read_bytes(file) for file in files}
    if odd := [file.name for file in files if (raw[file][:4096] == 0).any()]:
        notes.append(
            f"{odd[0]} has zero bytes, so it is not UTF-8 text. Its bytes are used as they are. "
            f"For UTF-16, set data.tokens=characters and data.encoding=utf-16."
        )
    return raw, {"outputs": BYTES}


def _spans(counts: dict[str, int], config: DataConfig) -> dict[str, range]:
    """Each split's tokens. One that has no files of its own is cut from the end of "train"."""
    window = int(config.context or 0) + 1
    sizes = split_sizes(counts["train"], config.validation or 0, config.test or 0, window)
    for split, size in (counts | {"train": sizes["train"]}).items():
        if size < window:
            raise BadInput(
                f"data.context: for the {split} set, {config.path} has {counts[split]:,} tokens, "
                f"which is too short. Training, validation and testing each need one context and "
                f"the token after it, {window:,} tokens. Give a longer text, or lower "
                f"data.context, data.validation or data.test."
            )
    return numbered(sizes) | {s: span for s, span in numbered(counts).items() if s != "train"}


def text_stream(path: Path, config: DataConfig, inherited: Meaning) -> tuple[Stream, DataConfig]:
    """The data, and the section with its defaults filled in."""
    files, notes = list_files(path), list[str]()
    config = config.with_defaults(**DEFAULTS, format="text", tokens=_kind(files, config))
    files = _id_files(files, config, notes) if config.tokens == "ids" else files
    splits = files_by_split(path, files, config, notes)
    config = config.with_defaults(
        **{s: HELD_OUT for s in ("validation", "test") if s not in splits}
    )
    files = [file for its in splits.values() for file in its]
    by_file, facts = _read(files, config, inherited, notes)
    tokens = Tokens(by_file, facts["outputs"])
    if facts["outputs"] < 2 and len(tokens) > 1:
        raise BadInput(f"data.path: {path} has only one kind of token, so nothing can be learnt.")
    spans = _spans({s: sum(len(by_file[f]) for f in its) for s, its in splits.items()}, config)
    sizes, context = {name: len(span) for name, span in spans.items()}, int(config.context or 0)
    rows = numbered({name: max(size - 1, 0) // context for name, size in sizes.items()})
    first_rows = np.array([span.start for span in rows.values()])
    first_tokens = np.array([span.start for span in spans.values()])

    def read(numbers: np.ndarray) -> Batch:
        part = np.searchsorted(first_rows, numbers, side="right") - 1
        starts = first_tokens[part] + (numbers - first_rows[part]) * context
        windows = tokens.windows(starts, context + 1)
        return windows[:, :-1], windows[:, 1:]

    notes.append(
        f"{len(tokens):,} tokens ({config.tokens}, a vocabulary of {facts['outputs']:,}): "
        f"{sizes['train']:,} for training, {sizes['validation']:,} for validation and "
        f"{sizes['test']:,} for testing. An example is a window of {context:,}, and losses are in "
        f"nats a token."
    )
    folders = {folder for file in files for folder in file.parents if path in folder.parents}
    how = {
        "format": "text",
        "tokens": config.tokens,
        "shard_headers": config.tokens == "ids" and any(map(has_shard_header, files)),
        "linked_folders": any(folder.is_symlink() for folder in folders),
    }
    known = described(read(np.arange(1))[0], notes, labels="tokens", reading=how, **facts)
    fingerprint = hashlib.sha256(f"{tokens.sha256} {sizes} {context}".encode()).hexdigest()
    return Stream(read, rows, fingerprint, known), config
