"""A figure that is known to lie between two ends, and what that knowledge rests on."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from flax import struct
from jax import Array

from deepgames.units.layout import Matrix

PROVED, IF_CONVEX, LOWER_ONLY = "proved", "if convex", "lower end only"


class Bracket(struct.PyTreeNode):
    """For each of `units`, the true figure is from `lower` to `upper`.

    `weights` attain the lower end, a column a unit. `closed` says that the ends agree to the
    tolerance. For a layer as one player, the three arrays of figures have one entry.

    The upper end needs a convex loss. `holds` is "proved" if the loss is known to be one, and "if
    convex" if nothing was seen against that. It is "lower end only" if something was: `reason` then
    says what, and `upper` is infinite.
    """

    units: Array | np.ndarray
    lower: Array
    upper: Array
    closed: Array
    weights: Matrix
    holds: str = struct.field(pytree_node=False, default=IF_CONVEX)
    reason: str | None = struct.field(pytree_node=False, default=None)


def weakest(brackets: Iterable[Bracket]) -> tuple[str, str | None]:
    """The label that all of `brackets` can share, with its reason."""
    labels = [(PROVED, None), *((bracket.holds, bracket.reason) for bracket in brackets)]
    return max(labels, key=lambda label: (PROVED, IF_CONVEX, LOWER_ONLY).index(label[0]))


def joined(brackets: Sequence[Bracket]) -> Bracket:
    """Those of different units of one layer as one, in NumPy."""
    holds, reason = weakest(brackets)
    alike = [bracket.replace(holds=holds, reason=reason) for bracket in brackets]
    found = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *alike)
    if holds != LOWER_ONLY:
        return found
    upper = np.where(np.isnan(found.upper), found.upper, np.inf)
    return found.replace(upper=upper, closed=np.zeros_like(found.closed))


def warn_if_not_convex(brackets: Mapping[str, Bracket]) -> None:
    holds, reason = weakest(brackets.values())
    if holds == LOWER_ONLY:
        warnings.warn(f"There is no upper end, since {reason}.", stacklevel=3)
