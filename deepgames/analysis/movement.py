"""Naming a badly tuned layer by how far its weights moved, against how far the others' did.

experiments/planted_faults.py scores this rule against others, some of which read the ledger.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from deepgames.units.layout import Roster
from deepgames.units.trees import Params

# A normalisation's scale starts at 1 and its bias at 0, so neither compares with a matrix.
JUDGED_KINDS = ("dense", "convolution", "embedding")
FEWEST_LAYERS, FEWEST_ROUNDS = 3, 100
ROUNDING = 1e-6  # a projection, or drawing the first weights on another device, can move them so
ALARMING_FACTOR = 5.0  # over twice the most that a healthy run showed on the study's tuning seeds


class Suspect(NamedTuple):
    layer: str
    factor: float  # its movement over the median of the others'; 0 if it did not move


def _norm(arrays: Iterable[ArrayLike]) -> float:
    return float(np.sqrt(sum(np.square(np.asarray(leaf, np.float64)).sum() for leaf in arrays)))


def layer_norms(layers: Roster, params: Params) -> dict[str, float]:
    return {name: _norm(leaves) for name, leaves in layers.group(params).items()}


def movements(layers: Roster, first: Params, last: Params) -> dict[str, float]:
    """Each layer's ‖last - first‖ / ‖first‖, or NaN if it began at zero. It compiles nothing."""
    before, after, found = layers.group(first), layers.group(last), {}
    for name, size in layer_norms(layers, first).items():
        pairs = zip(before[name], after[name], strict=True)
        distance = _norm(np.asarray(new, np.float64) - np.asarray(old) for old, new in pairs)
        found[name] = distance / size if size else np.nan
    return found


def against_the_rest(values: np.ndarray) -> np.ndarray:
    """Along the first axis, the log of each value less the median log of the others."""
    logs = np.log(values)
    return logs - [np.median(np.delete(logs, index, 0), axis=0) for index in range(len(logs))]


def suspects(layers: Roster, moved: Mapping[str, float], rounds: int) -> list[Suspect]:
    """The layers that stood still while others moved, and then the one most out of step, if any."""
    judged = {
        name: movement for name, movement in moved.items() if layers[name].kind in JUDGED_KINDS
    }
    moving = [name for name, movement in judged.items() if ROUNDING < movement < np.inf]
    if rounds < FEWEST_ROUNDS or not moving:
        return []
    found = [Suspect(name, 0.0) for name, movement in judged.items() if movement <= ROUNDING]
    if len(moving) < FEWEST_LAYERS:
        return found
    figures = np.array([judged[name] for name in moving])
    plain = against_the_rest(figures)
    # At one rate, a unit's step grows as the root of its inputs, though its first norm does not.
    # Other rules allow for that, so a layer must stand out both with the allowance and without.
    allowed = against_the_rest(figures / np.sqrt([layers[name].size for name in moving]))
    apart = np.where(plain * allowed > 0, np.minimum(abs(plain), abs(allowed)), 0)
    if apart[worst := apart.argmax()] >= np.log(ALARMING_FACTOR):
        found.append(Suspect(moving[worst], float(np.exp(plain[worst]))))
    return found
