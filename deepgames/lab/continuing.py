"""Continuing a prompt with a model that was trained on text."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pydantic

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.data_keys import DataConfig
from deepgames.lab.config.loading import validated
from deepgames.lab.config.sections import Count, Section, Seed
from deepgames.lab.data.prompts import as_text, is_file, read_prompt


class Sampling(Section):
    length: Count = 200
    temperature: Annotated[float, pydantic.Field(ge=0)] = 1.0
    seed: Seed = 0
    encoding: str | None = None  # of a file, for a run on characters


def _next_tokens(
    scores: Callable[[np.ndarray], Any], prompt: np.ndarray, known: Mapping[str, Any], how: Sampling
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
    known: Mapping[str, Any],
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
