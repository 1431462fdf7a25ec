"""Marks on the losses that are known to be convex, so that a bracket on them is a proof."""

import math
from typing import Any, TypeVar

Function = TypeVar("Function")


def known_convex(function: Function, least: float = 0.0) -> Function:
    """Vouch that `function` is convex, and never below `least`."""
    # `functools.wraps` copies attributes to a user's wrapper, which the id then gives away.
    function.vouched = id(function), least  # type: ignore[attr-defined]
    return function


def is_known_convex(function: object) -> bool:
    """None, which stands for no penalty, is."""
    return function is None or getattr(function, "vouched", (None,))[0] == id(function)


def least_value(function: Any) -> float:
    """A number that `function` is known never to go below, which may be minus infinity."""
    if function is None:
        return 0.0
    return function.vouched[1] if is_known_convex(function) else -math.inf
