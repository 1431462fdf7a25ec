"""Path sums of a frozen network (Balduzzi 2015, section 3.1), never one term a path.

Slopes multiply a path's weight. Inputs, biases and zannis' offsets are its sources.
"""

from deepgames.network.paths.by_hand import dag
from deepgames.network.paths.counting import count
from deepgames.network.paths.search import heaviest
from deepgames.network.paths.sums import (
    avoiding,
    awake,
    backpropagated_error,
    forward,
    influence_and_residue,
    onward,
    path_sum,
)

__all__ = [
    "avoiding",
    "awake",
    "backpropagated_error",
    "count",
    "dag",
    "forward",
    "heaviest",
    "influence_and_residue",
    "onward",
    "path_sum",
]
