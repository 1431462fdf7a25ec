"""Samples of a run's rounds, and what a sample tells of a mean."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from deepgames.lab.store.results import half_width, t_half_width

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
