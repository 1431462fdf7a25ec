"""What the targets are: classes, quantities, or a token for each step of a sequence."""

import hashlib
import math

import numpy as np
from numpy.typing import ArrayLike

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.data.dataset import Job
from deepgames.lab.data.files import AnyArray
from deepgames.lab.data.meaning import Label
from deepgames.units.trees import Inputs, Targets

MAX_INTEGER_CLASSES = 20  # a whole-number target with more values is taken for a quantity
BLOCK_BYTES = 1 << 24
FLOAT32_MAX = np.finfo(np.float32).max


def is_integers(values: object, axes: int | None = None) -> bool:
    return (
        isinstance(values, np.ndarray) and values.dtype.kind in "iu" and axes in (None, values.ndim)
    )


def are_tokens(x: Inputs, y: Targets) -> bool:
    return is_integers(x, 2) and is_integers(y, 2) and x.shape == y.shape and y.shape[1] > 1


def has_steps(x: Inputs, y: Targets, job: Job) -> bool:
    """Whether there is a label for each step of a sequence, by `data.task` or else by form."""
    if (stated := job.config.task) == "sequence" and not is_integers(y, 2):
        found = f"{y.dtype} of shape {y.shape}" if isinstance(y, np.ndarray) else "not one array"
        raise BadInput(f"data.task: a sequence needs integers [examples, time], but y is {found}.")
    if stated is not None:
        return stated == "sequence"
    if are_tokens(x, y):
        job.note(
            "Took x and y to be tokens, since they are integers of one shape, so losses are in "
            "nats a token. To change that, set data.task."
        )
    elif is_integers(y) and y.shape[1:] not in ((), (1,)):
        raise BadInput(
            f"data.task: each example's target is integers of shape {y.shape[1:]}. Set it to "
            f"sequence if they are a label for each step, or to regression if they are quantities."
        )
    return are_tokens(x, y)


def _has_classes(by_form: bool, stated: str | None, job: Job) -> bool:
    if stated is None:
        stated = "classification" if by_form else "regression"
        job.note(f"Took the task to be {stated}. To change that, set data.task.")
    return stated != "regression"


def streamed_labels(x: Inputs, y: Targets, job: Job) -> str:
    """What preprocessing.json calls the targets of a stream: "tokens", "class" or "numbers".

    They are never seen all at once, so any one integer is the number of a class.
    """
    if (stated := job.config.task) == "autoencoding":
        raise BadInput("data.task: streamed data are not for autoencoding. Give x as y instead.")
    if stated == "classification" and not is_integers(y, 1):
        raise BadInput("data.task: for classification, each example needs one integer label.")
    if has_steps(x, y, job):
        return "tokens"
    return "class" if _has_classes(is_integers(y, 1), stated, job) else "numbers"


def targets(values: ArrayLike, task: str | None, job: Job) -> tuple[np.ndarray, list[Label] | None]:
    """Class indices and their labels, or numbers [examples, outputs] and None."""
    values = np.asarray(values)
    if task == "autoencoding":  # its targets are made from the prepared inputs
        return np.zeros(len(values)), None
    values = values[:, 0] if values.shape[1:] == (1,) else values
    values = np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values
    if values.dtype.kind not in "biufU" or not values.size:
        raise ValueError(f"targets must be numbers or text, but are {values.dtype} {values.shape}.")
    is_number = values.dtype.kind in "iuf"
    if is_number and not (np.abs(values) <= FLOAT32_MAX).all():
        raise ValueError("a target is missing or infinite. Remove those examples.")
    is_whole = is_number and values.ndim == 1 and not np.modf(values)[0].any()
    is_whole = is_whole and np.abs(values).max() < 2**63
    has_few = is_whole and len(np.unique(values)) <= MAX_INTEGER_CLASSES
    if not _has_classes(has_few or not is_number, task, job):
        if not is_number:
            raise ValueError(f"regression needs numbers, but a target is {values.flat[0]!r}.")
        return values.reshape(len(values), -1).astype(np.float64), None
    classes, y = np.unique(values.astype(np.int64) if is_whole else values, return_inverse=True)
    if values.ndim != 1 or len(classes) < 2:
        raise ValueError("classification needs one label an example, and two or more classes.")
    if lone := classes[np.bincount(y) == 1].tolist():
        job.note(f"{len(lone)} class(es) have one example only. Check for a slip: {lone[:5]}.")
    return y.astype(np.int32), classes.tolist()


def require_wide_enough(dtype: np.dtype, vocabulary: int, where: object) -> None:
    """Ids that were saved in too narrow a type have wrapped round, and look like other ids."""
    if vocabulary - 1 > np.iinfo(dtype).max:
        raise BadInput(
            f"{where}: {dtype.name} holds ids up to {np.iinfo(dtype).max:,} only, but "
            f"data.vocabulary is {vocabulary:,}. Correct that or data.dtype, or save the ids "
            f"again in a wider type."
        )


def scan(
    array: AnyArray, row: str, vocabulary: int | None, digest: "hashlib._Hash | None" = None
) -> int:
    """Check and hash an array, a block at a time. A message calls each of its rows a `row`.

    With a `vocabulary` it holds ids, and the largest is returned. Otherwise it must be finite.
    """
    largest, row_bytes = 0, math.prod(array.shape[1:]) * array.dtype.itemsize
    for start in range(0, len(array), step := max(BLOCK_BYTES // max(row_bytes, 1), 1)):
        block = array[start : start + step]
        if digest is not None:
            digest.update(np.ascontiguousarray(block).data)
        if vocabulary:
            largest = max(largest, int(block.max(initial=0)))
            if block.min(initial=0) < 0 or largest >= vocabulary:
                at = tuple(np.argwhere((block < 0) | (block >= vocabulary))[0])
                raise BadInput(
                    f"{row} {start + at[0]:,} holds {block[at]}, but ids run from 0 to "
                    f"{vocabulary - 1:,}. Correct it, or check data.vocabulary."
                )
        elif block.dtype.kind == "f" and not (is_finite := np.abs(block) <= FLOAT32_MAX).all():
            first = start + np.argwhere(~is_finite)[0, 0]
            raise BadInput(f"{row} {first:,} is not finite in float32. Remove or correct it.")
    return largest
