"""Arrays of token ids, and labels for each step of a sequence."""

from typing import Any

import numpy as np

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.data_keys import DataConfig

LARGEST_ID = 2**31 - 2


def is_integers(values: Any, axes: int | None = None) -> bool:
    is_array = isinstance(values, np.ndarray)
    return is_array and values.dtype.kind in "iu" and axes in (None, values.ndim)


def are_tokens(x: Any, y: Any) -> bool:
    return is_integers(x, 2) and is_integers(y, 2) and x.shape == y.shape and y.shape[1] > 1


def is_sequence(x: Any, y: Any, task: str | None, notes: list[str]) -> bool:
    """Whether each step has a label. Integer labels that might be, or might not, are refused."""
    if task == "sequence" and not is_integers(y, 2):
        found = f"{y.dtype} of shape {y.shape}" if isinstance(y, np.ndarray) else "not one array"
        raise BadInput(f"data.task: a sequence needs integers [examples, time], but y is {found}.")
    if task is None and are_tokens(x, y):
        notes.append(
            "Took x and y to be tokens, since they are integers of one shape, so losses are in "
            "nats a token. data.task says otherwise."
        )
        return True
    if task is None and is_integers(y) and y.shape[1:] not in ((), (1,)):
        raise BadInput(
            f"data.task: each example's target is integers of shape {y.shape[1:]}. Set it to "
            f"sequence if they are a label for each step, or to regression if they are quantities."
        )
    return task == "sequence"


def require_in_vocabulary(ids: np.ndarray, vocabulary: int, where: object, before: int = 0) -> None:
    """`before` counts the tokens, or for sequences the examples, that come before `ids`."""
    if ids.size and (ids.min() < 0 or ids.max() >= vocabulary):
        first, *steps = at = np.argwhere((ids < 0) | (ids >= vocabulary))[0]
        raise BadInput(
            f"{where}: {'example' if steps else 'token'} {before + first:,} "
            f"{'holds' if steps else 'is'} {ids[tuple(at)]}, but ids run from 0 to "
            f"{vocabulary - 1:,}. Correct it, or check data.vocabulary."
        )


def require_wide_enough(dtype: np.dtype, vocabulary: int, where: object) -> None:
    """Ids that were saved in too narrow a type have wrapped round, and look like other ids."""
    if dtype.kind in "iu" and vocabulary - 1 > np.iinfo(dtype).max:
        raise BadInput(
            f"{where}: {dtype.name} holds ids up to {np.iinfo(dtype).max:,} only, but "
            f"data.vocabulary is {vocabulary:,}. Correct that or data.dtype, or save the ids "
            f"again in a wider type."
        )


def id_facts(
    largest_x: int | None, largest_y: int | None, config: DataConfig, notes: list[str]
) -> dict[str, Any]:
    """What preprocessing.json says of inputs that are ids, and of labels for each step.

    Each is given by its largest value, or is None if the data have no such thing.
    """
    is_shared = largest_x is not None and largest_y is not None and config.task is None
    if is_shared:
        largest_x = largest_y = max(largest_x or 0, largest_y or 0)
    facts: dict[str, Any] = {}
    if largest_x is not None:
        facts["vocabulary"] = config.vocabulary or largest_x + 1
        notes.append(f"The inputs are kept as ids, from 0 to {facts['vocabulary'] - 1:,}.")
    if largest_y is not None:
        facts |= {"labels": "tokens", "outputs": config.vocabulary or max(largest_y + 1, 2)}
        notes.append(
            f"Each step has one of {facts['outputs']:,} labels. data.vocabulary sets that number."
        )
    return facts


def has_id_inputs(x: Any, has_steps: bool, config: DataConfig) -> bool:
    """Whether `x` is to be kept as integers."""
    if config.tokens not in (None, "ids") or (config.tokens and not is_integers(x)):
        raise BadInput("data.tokens: for arrays it can only be ids, and x must be integers.")
    has_ids = bool(config.tokens) or (has_steps and is_integers(x, 2))
    if config.vocabulary and not (has_ids or has_steps):
        raise BadInput("data.vocabulary needs data.tokens=ids, or data.task=sequence.")
    return has_ids


def largest_id(ids: np.ndarray, name: object, config: DataConfig, before: int = 0) -> int:
    require_in_vocabulary(ids, config.vocabulary or LARGEST_ID + 1, name, before)
    return int(ids.max(initial=0))
