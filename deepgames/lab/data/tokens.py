"""Files as tokens: their bytes, their characters, or the ids that they hold."""

import bisect
import hashlib
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data.compressed import OPENERS, unpacked, unpacked_size
from deepgames.lab.data.mapped import AnyArray, FileArray, blocks
from deepgames.lab.data.sequences import require_in_vocabulary, require_wide_enough
from deepgames.units.memory import require_memory

ID_FILES = (".npy", ".bin")
# An llm.c shard begins with 256 int32s: a magic number, a version and the number of its tokens.
SHARD_HEADER_BYTES = 1024
SHARD_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}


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
