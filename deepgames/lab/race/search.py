"""Choosing a player's next trial from those before it. Nothing here trains, or keeps a state."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from deepgames.lab.config.schema import Range

Setting = dict[str, float]
NEAR = 0.1  # the share of a range, at each end, that counts as its edge
FINE = 0.05  # a gap between trials that is below this share of the range is not split
OPENING = 3  # trials before Optuna has enough to go by


def scaled(interval: Range, value: float) -> float:
    return math.log(value) if interval.low > 0 else value


def unscaled(interval: Range, place: float) -> float:
    return rounded(interval, math.exp(place) if interval.low > 0 else place)


def rounded(interval: Range, value: float) -> float:
    if not interval.integers:
        return float(f"{value:.6g}")
    return max(round(value), 1) if interval.low > 0 else round(value)


def best_of(losses: Sequence[float]) -> int | None:
    """The first trial with the lowest loss, or None if all diverged."""
    finite = [at for at, loss in enumerate(losses) if math.isfinite(loss)]
    return min(finite, key=losses.__getitem__, default=None)


def open_sides(settings: Sequence[Setting], best: Setting, key: str) -> list[int]:
    """1 if no trial had a higher value than the best one, and -1 if none had a lower."""
    values = [setting[key] for setting in settings]
    is_open = {1: best[key] >= max(values), -1: best[key] <= min(values)}
    return [side for side in is_open if is_open[side]]


@dataclasses.dataclass(frozen=True)
class Tuner:
    """The first of `ranges` is the main one, whose best value is bracketed before all else."""

    ranges: Mapping[str, Range]
    start: Setting
    seed: int
    is_allowed: Callable[[Setting], bool]

    def after(self, settings: Sequence[Setting], losses: Sequence[float]) -> Setting:
        """The next setting. The last `settings` have no loss if they are yet to be played."""
        if not settings:
            return self.start
        for setting in self._outwards(settings, losses):
            if setting not in settings and self.is_allowed(setting):
                return setting
        return self._sampled(settings, losses)

    def _ends(self, settings: Sequence[Setting], key: str) -> tuple[float, float]:
        """A trial beyond a range has widened it."""
        interval = self.ranges[key]
        values = [interval.low, interval.high, *(setting[key] for setting in settings)]
        return min(values), max(values)

    def _outwards(self, settings: Sequence[Setting], losses: Sequence[float]) -> Iterator[Setting]:
        """Settings like the best, but further out where nothing worse lies beyond it."""
        main, at = next(iter(self.ranges)), best_of(losses)
        is_lost = at is None and len(losses) > 0  # all diverged, so try a lower rate
        best = min(settings, key=lambda one: one[main]) if is_lost else settings[at or 0]
        for key, interval in self.ranges.items():
            span, ends = (
                scaled(interval, interval.high) - scaled(interval, interval.low),
                self._ends(settings, key),
            )
            for side in [-1] if is_lost else open_sides(settings, best, key):
                end = ends[side > 0]
                is_near = abs(scaled(interval, end) - scaled(interval, best[key])) <= NEAR * span
                if is_near and interval.widen:
                    yield best | {key: unscaled(interval, scaled(interval, end) + side * span / 2)}
                if key == main:
                    yield best | {key: rounded(interval, end)}

    def _gap(self, settings: Sequence[Setting], losses: Sequence[float]) -> dict[str, Any]:
        """With one number to tune, the middle of the wider gap beside the best, until that is fine.

        A few trials spread over the whole range would leave the best value a factor of 2 out.
        """
        (key, interval), *others = self.ranges.items()
        if others or interval.integers or (at := best_of(losses)) is None:
            return {}
        places = sorted({scaled(interval, setting[key]) for setting in settings})
        best = scaled(interval, settings[at][key])
        gaps = [pair for pair in itertools.pairwise(places) if best in pair]
        low, high = max(gaps, key=lambda pair: pair[1] - pair[0], default=(best, best))
        if high - low < FINE * (scaled(interval, interval.high) - scaled(interval, interval.low)):
            return {}
        return {key: [unscaled(interval, low + share * (high - low)) for share in (0.4, 0.6)]}

    def _sampled(self, settings: Sequence[Setting], losses: Sequence[float]) -> Setting:
        import optuna  # slow to import

        def space(key: str, low: float, high: float) -> optuna.distributions.BaseDistribution:
            if self.ranges[key].integers:
                return optuna.distributions.IntDistribution(int(low), int(high), log=low > 0)
            return optuna.distributions.FloatDistribution(low, high, log=self.ranges[key].low > 0)

        spaces = {key: space(key, *self._ends(settings, key)) for key in self.ranges}
        seed = int(np.random.SeedSequence([self.seed, len(settings)]).generate_state(1)[0])
        sampler = optuna.samplers.TPESampler(n_startup_trials=OPENING, seed=seed)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            study = optuna.create_study(sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)
        study.add_trials(
            optuna.trial.create_trial(params=setting, distributions=spaces, value=loss)
            for setting, loss in zip(settings, losses, strict=False)
        )
        gap = {key: space(key, *ends) for key, ends in self._gap(settings, losses).items()}
        return study.ask(gap or spaces).params
