"""The `text` format: windows of a long run of tokens, each labelled with the tokens that follow."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.data import tokens as reading
from deepgames.lab.data.compressed import read_text
from deepgames.lab.data.folders import files_by_split, list_files
from deepgames.lab.data.mapped import AnyArray
from deepgames.lab.data.meaning import Meaning
from deepgames.lab.data.stream import Stream, described, numbered, split_sizes
from deepgames.lab.data.tokens import ID_FILES, Tokens
from deepgames.units.trees import Batch

DEFAULTS = {"context": 64, "evaluated": 1000}
HELD_OUT = 0.05  # for validation, and for testing
BYTES = 256
_TAKEN_BY = {"vocabulary": "ids", "dtype": "ids", "encoding": "characters"}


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
        return {f: reading.read_ids(f, config) for f in files}, {"outputs": config.vocabulary}
    reading.require_room(files, config.tokens)
    if config.tokens == "characters":
        texts = {file: read_text(file, config.encoding) for file in files}
        characters = sorted(set[str]().union(*texts.values()))
        if set(characters) <= set(inherited.get("characters", ())):
            characters = inherited.get("characters", characters)
        table = reading.character_table(characters)
        found = {f: table[np.frombuffer(t.encode("utf-32-le"), "<u4")] for f, t in texts.items()}
        return found, {"outputs": len(characters), "classes": characters}
    raw = {file: reading.read_bytes(file) for file in files}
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
        "shard_headers": config.tokens == "ids" and any(map(reading.has_shard_header, files)),
        "linked_folders": any(folder.is_symlink() for folder in folders),
    }
    known = described(read(np.arange(1))[0], notes, labels="tokens", reading=how, **facts)
    fingerprint = hashlib.sha256(f"{tokens.sha256} {sizes} {context}".encode()).hexdigest()
    return Stream(read, rows, fingerprint, known), config
