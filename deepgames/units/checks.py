"""Checks of arguments, and marks on the losses that need none since they are known to be convex.

Concrete numbers are checked; tracers are not.
"""

import difflib
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def require(name: str, value: object, holds: Callable[[np.ndarray], object], expected: str) -> None:
    """Refuse a concrete `value` unless it is one number for which `holds` is true."""
    if is_traced(value):
        return
    number = np.asarray(value)
    if number.dtype.kind not in "iuf" or number.ndim or not holds(number):
        shown = number.tolist() if isinstance(value, jax.Array) else value
        raise ValueError(f"{name} must be {expected}, but got {shown!r}.")


def require_positive(name: str, value: object) -> None:
    require(name, value, lambda v: 0 < v < np.inf, "a finite number above 0")


def require_rate(name: str, value: object) -> None:
    """Refuse a learning rate unless it is a positive number or a schedule (any function)."""
    if not callable(value):
        require_positive(name, value)


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but got {value!r}.")


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that does not exist, with the nearest one that does."""
    known = list(known)
    near = [each for each in known if str(each).endswith(f".{name}")]  # adam for optax.adam
    near = near or difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    listed = ", ".join(map(repr, known[:24])) + (", ..." if len(known) > 24 else "")
    return f"Unknown {kind} {name!r}.{hint} Choose from: {listed or 'nothing'}."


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
