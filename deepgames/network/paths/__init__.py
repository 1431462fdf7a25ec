"""Path sums: a network's output, written as a sum over the paths through it.

The network is frozen: its gates are held as they were on one batch. A path is awake if every gate
on it is open. It starts at a source, which is an input, a bias or a gate's offset. Its weight is
the product of that source and of the edges' weights and gates' slopes along it. No function here
lists the paths one by one.

Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015, section
3.1.
"""

from deepgames.network.paths.by_hand import dag
from deepgames.network.paths.search import count, heaviest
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
