"""What the targets are: classes, quantities, or a token for each step of a sequence."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import DataConfig
from deepgames.units.trees import Inputs, Targets

LARGEST_ID = 2**31 - 2
# What preprocessing.json calls the labels of each task.
LABELS = {"classification": "class", "regression": "numbers", "sequence": "tokens"}
MAX_INTEGER_CLASSES = 20  # a whole-number target with more values is taken for a quantity


def is_integers(values: object, axes: int | None = None) -> bool:
    return (
        isinstance(values, np.ndarray) and values.dtype.kind in "iu" and axes in (None, values.ndim)
    )


def are_tokens(x: Inputs, y: Targets) -> bool:
    return is_integers(x, 2) and is_integers(y, 2) and x.shape == y.shape and y.shape[1] > 1


def _is_whole(y: np.ndarray) -> bool:
    is_number = y.dtype.kind in "iuf" and y.shape[1:] in ((), (1,))
    return bool(is_number and np.all(y == np.round(y)) and np.abs(y).max(initial=0) < 2**63)


def find_task(
    x: Inputs | None, y: Targets, stated: str | None, notes: list[str], *, is_streamed: bool
) -> str:
    """`data.task`, or else what the form of the targets says. With no `x`, they have no steps.

    A stream's targets are never seen all at once, so there any one integer is a class's number.
    """
    if stated == "sequence" and not is_integers(y, 2):
        found = f"{y.dtype} of shape {y.shape}" if isinstance(y, np.ndarray) else "not one array"
        raise BadInput(f"data.task: a sequence needs integers [examples, time], but y is {found}.")
    if is_streamed and stated == "autoencoding":
        raise BadInput("data.task: streamed data are not for autoencoding. Give x as y instead.")
    if is_streamed and stated == "classification" and not is_integers(y, 1):
        raise BadInput("data.task: for classification, each example needs one integer label.")
    if stated is not None:
        return stated
    if are_tokens(x, y):
        notes.append(
            "Took x and y to be tokens, since they are integers of one shape, so losses are in "
            "nats a token. data.task says otherwise."
        )
        return "sequence"
    if x is not None and is_integers(y) and y.shape[1:] not in ((), (1,)):
        raise BadInput(
            f"data.task: each example's target is integers of shape {y.shape[1:]}. Set it to "
            f"sequence if they are a label for each step, or to regression if they are quantities."
        )
    if is_streamed:
        is_class = is_integers(y, 1)
    else:
        has_few = _is_whole(y) and len(np.unique(y)) <= MAX_INTEGER_CLASSES
        is_class = has_few or y.dtype.kind not in "iuf"
    task = "classification" if is_class else "regression"
    notes.append(f"Took the task to be {task}; data.task says otherwise.")
    return task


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


def has_id_inputs(x: np.ndarray, has_steps: bool, config: DataConfig) -> bool:
    """Whether `x` is to be kept as integers."""
    if config.tokens not in (None, "ids") or (config.tokens and not is_integers(x)):
        raise BadInput("data.tokens: for arrays it can only be ids, and x must be integers.")
    has_ids = bool(config.tokens) or (has_steps and is_integers(x, 2))
    if config.vocabulary and not (has_ids or has_steps):
        raise BadInput("data.vocabulary needs data.tokens=ids, or data.task=sequence.")
    if has_ids and config.vocabulary:
        require_wide_enough(x.dtype, config.vocabulary, "x")
    return has_ids


def largest_id(ids: np.ndarray, name: object, config: DataConfig, before: int = 0) -> int:
    require_in_vocabulary(ids, config.vocabulary or LARGEST_ID + 1, name, before)
    return int(ids.max(initial=0))


def targets(
    values: ArrayLike, task: str | None, notes: list[str]
) -> tuple[np.ndarray, list[Any] | None]:
    """Class indices and their labels, or numbers [examples, outputs] and None."""
    values = np.asarray(values)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    values = np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values
    if values.dtype.kind not in "biufU" or not values.size:
        raise ValueError(f"targets must be numbers or text, but are {values.dtype} {values.shape}.")
    is_number = values.dtype.kind in "iuf"
    if is_number and not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise ValueError("a target is missing or infinite. Remove those examples.")
    task = find_task(None, values, task, notes, is_streamed=False)
    if task == "regression":
        if not is_number:
            raise ValueError(f"regression needs numbers, but a target is {values.flat[0]!r}.")
        return values.reshape(len(values), -1).astype(np.float64), None
    classes, y = np.unique(
        values.astype(np.int64) if _is_whole(values) else values, return_inverse=True
    )
    if values.ndim != 1 or len(classes) < 2:
        raise ValueError("classification needs one label an example, and two or more classes.")
    if lone := classes[np.bincount(y) == 1].tolist():
        notes.append(f"{len(lone)} class(es) have one example only. Check for a slip: {lone[:5]}.")
    return y.astype(np.int32), classes.tolist()
