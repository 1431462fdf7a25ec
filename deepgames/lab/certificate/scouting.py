"""Finding a good move for a unit of a model that is too large to solve.

A move's gain is its gain on the loss's tangent, less how far the loss rises above that tangent. The
first part is known exactly, from a gradient or from the ledger. Only the second needs passes
through the model, and a few batches tell enough of it to steer by. The move is then judged on more.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepgames.analysis.search import Cost, Goal, Room
from deepgames.analysis.streamed import Case, Products, search_by
from deepgames.lab.store.results import half_width, t_half_width
from deepgames.units.sets import ActionSet
from deepgames.units.trees import Penalty

STEERING = 8  # rounds


def interval(values: np.ndarray) -> tuple[float, float]:
    """For the mean of whatever `values` were drawn from."""
    if len(values) < 2:
        return -np.inf, np.inf
    mean, reach = float(values.mean()), float(half_width(values))
    return mean - reach, mean + reach


def _edges(total: int, count: int, least: int) -> np.ndarray:
    """Of stretches that grow longer, since a network changes fastest in its first rounds."""
    steps = np.arange(count + 1)
    return least * steps + np.round((total - least * count) * (steps / count) ** 3).astype(int)


class RoundSample(NamedTuple):
    """A few rounds to steer a search by, and others, which it never saw, to judge it by."""

    total: int
    steering: dict[int, int]  # for each round, how many it stands for
    pairs: np.ndarray  # [stretches, 2], drawn from the other rounds; none if all rounds are kept
    lengths: np.ndarray  # of the stretches

    @staticmethod
    def draw(total: int, count: int, seed: int = 0) -> "RoundSample":
        """About `count` of `total` rounds. Unless that is all, it must be over STEERING + 1."""
        edges = _edges(total, min(STEERING, total), 1)
        middles = (edges[:-1] + edges[1:]) // 2
        steering = dict(zip(middles.tolist(), np.diff(edges).tolist(), strict=True))
        if count >= total:
            return RoundSample(total, steering, np.zeros((0, 2), int), np.zeros(0, int))
        edges, rng = (
            _edges(total - STEERING, (count - STEERING) // 2, 2),
            np.random.RandomState(seed),
        )
        lengths = np.diff(edges)
        first = rng.randint(lengths)
        second = (first + rng.randint(1, lengths)) % lengths
        places = edges[:-1, None] + np.stack([first, second], axis=1)
        skipped = np.searchsorted(middles - np.arange(STEERING), places, side="right")
        return RoundSample(total, steering, places + skipped, lengths)

    @property
    def is_all(self) -> bool:
        return not len(self.pairs)

    @property
    def rounds(self) -> list[int]:
        if self.is_all:
            return list(range(self.total))
        return sorted([*self.steering, *self.pairs.ravel().tolist()])

    def interval(self, values: Mapping[int, float], choices: int = 1) -> tuple[float, float]:
        """For the mean over all rounds, from the `values` of a sample that is not all of them.

        It is that of a stratified sample, with Satterthwaite's degrees of freedom.
        """
        drawn, lengths = np.vectorize(values.__getitem__)(self.pairs), self.lengths
        total = sum(values[at] for at in self.steering) + lengths @ drawn.mean(axis=1)
        parts = lengths * (lengths - 2) * drawn.var(axis=1, ddof=1) / 2 / self.total**2
        freedom = parts.sum() ** 2 / np.square(parts).sum() if parts.any() else 1
        mean, reach = float(total / self.total), float(t_half_width(parts.sum(), freedom, choices))
        return mean - reach, mean + reach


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
