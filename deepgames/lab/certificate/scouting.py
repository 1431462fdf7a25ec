"""Finding a good move for a unit of a model that is too large to solve.

A move's gain is its gain on the loss's tangent, less how far the loss rises above that tangent. The
first part is known exactly, from a gradient or from the ledger. Only the second needs passes
through the model, and a few batches tell enough of it to steer by. The move is then judged on more.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deepgames.analysis.search import Cost, Goal, Room
from deepgames.analysis.streamed import Case, Products, search_by
from deepgames.units.sets import ActionSet
from deepgames.units.trees import Penalty

STEPS = Goal(iterations=5, tolerance=0.1)


class Prospect(NamedTuple):
    """One unit's problem. On the tangent, weights u add <gradient, u> - played to the error."""

    layer: str
    unit: int
    gradient: np.ndarray  # [d, 1]
    played: float
    room: Room
    within: ActionSet | None
    penalty: Penalty | None
    scale: float = 1.0  # turns a mean over cases into the units of the other figures

    def gain_on_tangent(self, w: np.ndarray) -> float:
        """With what it saves in penalty, and less an allowance for rounding."""
        terms = np.append(-self.gradient * w.astype(float), self.played)
        if self.penalty is not None:
            terms = np.append(terms, [self.room.paid[0], -self.penalty(w[:, 0])])  # type: ignore
        return float(terms.sum() - 8 * np.finfo(np.float32).eps * np.abs(terms).sum())

    def rise(self, products: Products, cases: Sequence[Case], w: np.ndarray) -> list[np.ndarray]:
        """How far each example's error is above its tangent at `w`, by case."""
        found = products.change(cases, self.layer, np.array([self.unit]), w, above_tangent=True)
        return found.by_example


def scout(
    products: Products, cases: Sequence[Case], prospect: Prospect
) -> tuple[float, np.ndarray]:
    """The best weights found by the light of `cases`, after the gain that those promise."""
    scale, units = (
        prospect.scale / sum(case.shares.sum() for case in cases),
        np.array([prospect.unit]),
    )

    def cost(w: np.ndarray, smoothing: float) -> Cost:
        above = products.change(cases, prospect.layer, units, w, smoothing, above_tangent=True).cost
        tangent = np.sum(prospect.gradient * w) - prospect.played
        exact: Any = prospect.gradient, tangent, tangent, 0
        parts: Any = ((scale * a + b).astype(w.dtype) for a, b in zip(above, exact, strict=True))
        return Cost(*parts)

    lower, _, _, weights, _ = search_by(
        cost, prospect.within, prospect.penalty, prospect.room, STEPS
    )
    return float(lower[0]), np.asarray(weights)
