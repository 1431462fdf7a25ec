"""Saying which of a player's numbers a race is to tune, and between which ends."""

import inspect
from collections.abc import Callable
from typing import TypeVar

Maker = TypeVar("Maker", bound=Callable[..., object])
Ends = tuple[float, float]

# AdamW's ranges in Dahl et al., "Benchmarking Neural Network Training Algorithms", 2023.
MOMENTUM, WEIGHT_DECAY = (0.5, 0.98), (0.005, 1.0)
ADAM_SCALE = (0.25, 4.0)  # as wide as a rate's range


def search_space(**ranges: Ends) -> Callable[[Maker], Maker]:
    """Mark a function that makes a player with the arguments that a race is to tune.

    The rate is always tuned, by default from a quarter to four times its given value. The others
    are tuned in the order of this call, so name those that matter most first.

    Args:
        **ranges: the lowest and the highest value to expect, for each argument.

    Returns:
        A decorator, which keeps the ranges as the function's attribute `search_space`.

    >>> import optax
    >>> @search_space(momentum=(0.5, 0.98))
    ... def heavy_ball(learning_rate=0.1, momentum=0.9):
    ...     return optax.sgd(learning_rate, momentum)
    >>> heavy_ball.search_space
    {'momentum': (0.5, 0.98)}
    """

    def mark(maker: Maker) -> Maker:
        try:
            inspect.signature(maker).bind_partial(**ranges)
        except TypeError as error:
            raise ValueError(f"search_space must name arguments, but {error}.") from None
        maker.search_space = ranges  # type: ignore[attr-defined]
        return maker

    return mark
