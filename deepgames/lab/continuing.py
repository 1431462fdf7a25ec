"""Continuing a prompt with a model that was trained on text."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeGuard

import numpy as np
import pandas as pd
import pydantic

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.loading import validated
from deepgames.lab.config.schema import Count, DataConfig, Keys, Seed
from deepgames.lab.data.files import read_text
from deepgames.lab.data.meaning import Known
from deepgames.lab.data.tasks import scan
from deepgames.lab.data.text import ID_FILES, character_tokens, read_bytes, read_ids, require_room

Prompt = str | Path | Sequence[int] | np.ndarray  # text, a file, or ids


def is_file(prompt: Prompt) -> TypeGuard[str | Path]:
    return isinstance(prompt, Path) or (isinstance(prompt, str) and os.path.isfile(prompt))


def _ids(prompt: Prompt, config: DataConfig) -> np.ndarray:
    if is_file(prompt) and Path(prompt).suffix.lower() in ID_FILES:
        return read_ids(Path(prompt), config)[:]
    text: object = read_text(Path(prompt), None) if is_file(prompt) else prompt
    if isinstance(text, str):
        is_ids = all(word.isdecimal() and len(word) < 12 for word in text.split())
        text = np.array(text.split(), np.int64) if is_ids else None
    ids = np.asarray(text)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError("the run was trained on token ids. Give a list of them, such as 5 0 17.")
    return ids


def read_prompt(prompt: Prompt, known: Known, config: DataConfig) -> np.ndarray:
    kind = known["reading"]["tokens"]
    if isinstance(prompt, Path) and prompt.is_fifo():  # a pipe can be neither mapped nor sized
        prompt = prompt.read_text(config.encoding or "utf-8-sig")
    if is_file(prompt):
        require_room([Path(prompt)], kind)
    if kind == "ids":
        scan(found := _ids(prompt, config), "prompt: token", known["outputs"])
    elif not isinstance(prompt, str | Path):
        raise ValueError(f"give text, or the path of a file, not a {type(prompt).__name__}.")
    elif kind == "characters":
        text = read_text(Path(prompt), config.encoding) if is_file(prompt) else prompt
        (found,) = character_tokens([str(text)], known["classes"])
        if (found < 0).any():
            new = str(text)[found.argmin()]
            raise ValueError(f"it has the character {new!r}, which the run's text did not.")
    elif is_file(prompt):
        found = read_bytes(Path(prompt))[:]
    else:
        found = np.frombuffer(str(prompt).encode(), np.uint8)
    if not len(found):
        raise ValueError("it is empty. Give at least one token to go on from.")
    return found


def as_text(ids: np.ndarray, known: Known) -> str:
    """Bytes that are not UTF-8 become U+FFFD. Ids are written out, with spaces between."""
    kind = known["reading"]["tokens"]
    if kind == "bytes":
        return ids.astype(np.uint8).tobytes().decode(errors="replace")
    if kind == "characters":
        return "".join(known["classes"][number] for number in ids)
    return " ".join(map(str, ids))


class Sampling(Keys):
    length: Count = 200
    temperature: Annotated[float, pydantic.Field(ge=0)] = 1.0
    seed: Seed = 0
    encoding: str | None = None  # of a file, for a run on characters


def _next_tokens(
    scores: Callable[[np.ndarray], Any], prompt: np.ndarray, known: Known, how: Sampling
) -> np.ndarray:
    (context,), rng = known["shape"], np.random.RandomState(how.seed)
    tokens = prompt[-context:].tolist()
    for _ in range(how.length):
        # One shape, so one compilation. A causal model's scores ignore the padding after them.
        window, seen = np.zeros((1, context), np.int32), tokens[-context:]
        window[0, : len(seen)] = seen
        found = scores(window)
        if getattr(found, "shape", None) != (1, context, known["outputs"]):
            raise BadInput("To continue a prompt, the model must give a score for every token.")
        logits = np.asarray(found)[0, len(seen) - 1].astype(float)
        if np.isnan(logits).any():
            raise BadInput("The model's scores are not numbers, so it cannot continue a prompt.")
        # The largest score after Gumbel noise is a draw from the softmax.
        tokens.append(np.argmax(logits + how.temperature * rng.gumbel(size=len(logits))))
    return np.array(tokens[-how.length :])


def continued(
    scores: Callable[[np.ndarray], Any],
    prompt: Any,
    known: Known,
    trained_on: DataConfig,
    keys: Mapping[str, Any],
) -> pd.DataFrame:
    """One row, with the `prompt` and its `continuation`. `attrs["text"]` is the two together."""
    how, notes = validated(Sampling, dict(keys)), []
    config = trained_on.model_copy(update={"encoding": how.encoding or trained_on.encoding})
    with blame(prompt if is_file(prompt) else "prompt", ValueError, OSError):
        given = read_prompt(prompt, known, config)
    if isinstance(prompt, str) and is_file(prompt):
        notes.append(f"{prompt} is a file, so its contents are the prompt.")
    if len(given) > known["shape"][0]:
        notes.append(f"The model sees only the last {known['shape'][0]:,} tokens of the prompt.")
    new = _next_tokens(scores, given, known, how)
    table = pd.DataFrame([{"prompt": as_text(given, known), "continuation": as_text(new, known)}])
    table.attrs = {"notes": notes, "text": as_text(np.concatenate([given, new]), known)}
    return table
