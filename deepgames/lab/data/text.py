"""The `text` format: windows of a long run of tokens, each labelled with the tokens that follow."""

import bisect
import hashlib
import itertools
import sys
from pathlib import Path

import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data import files
from deepgames.lab.data.dataset import Job, Stream, numbered, split_sizes
from deepgames.lab.data.files import AnyArray, FileArray
from deepgames.lab.data.tasks import require_wide_enough, scan
from deepgames.units.trees import Batch

ID_FILES = (".npy", ".bin")
# An llm.c shard begins with 256 int32s: a magic number, a version and the number of its tokens.
SHARD_HEADER_BYTES = 1024
SHARD_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
HELD_OUT = 0.05  # for validation, and for testing
_TAKEN_BY = {"vocabulary": "ids", "dtype": "ids", "encoding": "characters"}


def read_bytes(path: Path) -> AnyArray:
    if path.suffix.lower() not in files.OPENERS:
        return FileArray(path, np.dtype(np.uint8), (path.stat().st_size,))
    with files.unpacked(path) as file:
        return np.frombuffer(file.read(), np.uint8)


def require_room(paths: list[Path], kind: str | None) -> None:
    """For all of a text that is held in memory: its characters, or the files that are packed."""
    held = [path for path in paths if kind == "characters" or path.suffix.lower() in files.OPENERS]
    advice = "Unpack it and read it as bytes, or save it as token ids."
    files.require_room(held, "this text", 12 if kind == "characters" else 2, advice)


def character_tokens(texts: list[str], characters: list[str]) -> list[np.ndarray]:
    """Each character's place among `characters`, or -1 if it has none."""
    table = np.full(sys.maxunicode + 1, -1, np.int32)
    table[list(map(ord, characters))] = np.arange(len(characters))
    return [table[np.frombuffer(text.encode("utf-32-le"), "<u4")] for text in texts]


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


def _files(job: Job) -> files.Files:
    """Those that hold tokens, whose kind is settled here."""
    config, paths = job.config, files.list_files(job.path)
    with_ids = [path for path in paths if path.suffix.lower() in ID_FILES]
    kind = config.tokens or ("ids" if config.vocabulary or with_ids else "bytes")
    job.default(format="text", tokens=kind, context=64, evaluated=1000)
    for key, owner in _TAKEN_BY.items():
        if getattr(config, key) is not None and kind != owner:
            raise BadInput(f"data.{key} goes with data.tokens={owner}, but these are {kind}.")
    if kind != "ids":
        return files.by_split(paths, job)
    if not with_ids:
        raise BadInput(
            f"data.path: token ids are read from .npy and .bin files, and {job.path} has none. "
            f"For text, leave out data.vocabulary, data.tokens and data.dtype, or set them to null."
        )
    if config.vocabulary is None:
        raise BadInput(
            f"data.vocabulary: say how many different ids {with_ids[0].name} may hold. If it is "
            f"text, set data.tokens=bytes."
        )
    if left := [path.name for path in paths if path.suffix.lower() not in ID_FILES]:
        job.note(f"Left out {len(left):,} file(s) that are not .npy or .bin: {left[:5]}.")
    return files.by_split(with_ids, job)


def _read(paths: list[Path], job: Job) -> tuple[list[AnyArray], int]:
    """Each file's tokens, and the size of their vocabulary."""
    config = job.config
    if config.vocabulary:
        return [read_ids(path, config) for path in paths], config.vocabulary
    require_room(paths, config.tokens)
    if config.tokens == "characters":
        texts = [files.read_text(path, config.encoding) for path in paths]
        found, inherited = set[str]().union(*texts), job.inherited.get("characters", [])
        job.known["classes"] = characters = inherited if found <= set(inherited) else sorted(found)
        return [*character_tokens(texts, characters)], len(characters)
    arrays = list(map(read_bytes, paths))
    if odd := [path for path, raw in zip(paths, arrays, strict=True) if not raw[:4096].all()]:
        job.note(
            f"{odd[0].name} has zero bytes, so it is not UTF-8 text. Its bytes are used as they "
            f"are. For UTF-16, set data.tokens=characters and data.encoding=utf-16."
        )
    return arrays, 256


def _spans(counts: dict[str, int], window: int, config: DataConfig) -> dict[str, range]:
    """Each split's tokens. One that has no files of its own is cut from the end of "train"."""
    sizes = split_sizes(counts["train"], config, window)
    for split, size in (counts | {"train": sizes["train"]}).items():
        if size < window:
            raise BadInput(
                f"data.context: for the {split} set, {config.path} has {counts[split]:,} tokens, "
                f"which is too short. Training, validation and testing each need one context and "
                f"the token after it, {window:,} tokens. Give a longer text, or lower "
                f"data.context, data.validation or data.test."
            )
    return numbered(sizes) | {s: span for s, span in numbered(counts).items() if s != "train"}


def text_stream(job: Job) -> Stream:
    splits, digest, counts = _files(job), hashlib.sha256(), dict[str, int]()
    job.default_shares(splits.values(), validation=HELD_OUT, test=HELD_OUT)
    arrays, vocabulary = _read(list(splits), job)
    for (path, split), tokens in zip(splits.items(), arrays, strict=True):
        require_wide_enough(tokens.dtype, vocabulary, path)
        scan(tokens, f"{path}: token", vocabulary, digest)
        counts[split] = counts.get(split, 0) + len(tokens)
    *firsts, total = itertools.accumulate(map(len, arrays), initial=0)
    if vocabulary < 2 and total > 1:
        raise BadInput(f"data.path: {job.path} has only one kind of token, so nothing is learnt.")
    context = int(job.config.context or 0)
    spans = _spans(counts, context + 1, job.config)
    sizes = {name: len(span) for name, span in spans.items()}
    rows = numbered({name: max(size - 1, 0) // context for name, size in sizes.items()})
    first_rows = np.array([span.start for span in rows.values()])
    first_tokens = np.array([span.start for span in spans.values()])

    def read(numbers: np.ndarray) -> Batch:
        windows = np.empty((len(numbers), context + 1), np.int32)
        part = np.searchsorted(first_rows, numbers, side="right") - 1
        starts = first_tokens[part] + (numbers - first_rows[part]) * context
        for unfilled, start in zip(windows, starts.tolist(), strict=True):
            while len(unfilled):  # a window may run on into the next files
                file = bisect.bisect_right(firsts, start) - 1
                piece = arrays[file][start - firsts[file] : start - firsts[file] + len(unfilled)]
                unfilled[: len(piece)] = piece
                unfilled, start = unfilled[len(piece) :], start + len(piece)
        return windows[:, :-1], windows[:, 1:]

    job.note(
        f"{total:,} tokens ({job.config.tokens}, a vocabulary of {vocabulary:,}): "
        f"{sizes['train']:,} for training, {sizes['validation']:,} for validation and "
        f"{sizes['test']:,} for testing. An example is a window of {context:,}, and losses are in "
        f"nats a token."
    )
    job.reading["tokens"] = job.config.tokens
    job.known.update(labels="tokens", outputs=vocabulary)
    job.keep_inputs(read(np.arange(1))[0])
    fingerprint = hashlib.sha256(f"{digest.hexdigest()} {sizes} {context}".encode()).hexdigest()
    return Stream(read, rows, fingerprint, job.known)
