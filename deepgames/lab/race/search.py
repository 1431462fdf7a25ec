"""Choosing a player's next trial from those before it. Nothing here trains, or keeps a state.

A trial changes one number of the best setting so far. With a dozen trials for several numbers,
sampling them all at once would seldom leave the rate, which matters most, near its best.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from deepgames.lab.config.schema import Range

Setting = dict[str, float]
STRIDES = [1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64]  # as shares of a range
NEAREST = 8  # how far to look, each way, for a whole number that is allowed


def _is_a_momentum(interval: Range) -> bool:
    return 0.5 <= interval.low and interval.high < 1


def scaled(interval: Range, value: float) -> float:
    """A value's place on the scale along which equal strides matter about equally."""
    if _is_a_momentum(interval):
        return math.log(value / (1 - value))
    return math.log(value) if interval.low > 0 else value


def unscaled(interval: Range, place: float) -> float:
    if _is_a_momentum(interval):
        return min(rounded(interval, 1 / (1 + math.exp(-place))), 0.9999)
    return rounded(interval, math.exp(place) if interval.low > 0 else place)


def rounded(interval: Range, value: float) -> float:
    if not interval.integers:
        return float(f"{value:.4g}")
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
    """It tunes the numbers in the order of `ranges`, with ever shorter strides."""

    ranges: Mapping[str, Range]
    start: Setting
    is_allowed: Callable[[Setting], bool]

    def after(self, settings: Sequence[Setting], losses: Sequence[float]) -> Setting | None:
        """A setting that is new and allowed, or None if there is none left to try.

        The last `settings` have no loss if they are yet to be played.
        """
        proposals = itertools.chain([self.start], self._proposals(settings, losses))
        return next((p for p in proposals if p not in settings and self.is_allowed(p)), None)

    def _proposals(self, settings: Sequence[Setting], losses: Sequence[float]) -> Iterator[Setting]:
        at, moves = best_of(losses), list(itertools.product(self.ranges, (1, -1)))
        best = settings[at or 0] if settings else self.start
        if at is None and losses and moves:  # all diverged, so try a lower rate
            rate = moves[0][0]
            yield from self._moved(min(settings, key=lambda one: one[rate]), rate, -1 / 2)
        for stride, (key, side) in itertools.product(STRIDES[:3], moves):
            here, reach = self._share(key, best), stride
            beyond = [side * (self._share(key, other) - here) for other in settings]
            if max(beyond, default=0) <= 0:  # the further it has come, the longer its strides
                reach = max(stride, side * (here - self._share(key, self.start)) / 2)
            if not any(0 < distance < 1.25 * stride for distance in beyond):
                yield from self._moved(best, key, side * reach)
        # Values that lost beside other settings of the other numbers get another chance.
        for stride, (key, side) in itertools.product(STRIDES, moves):
            yield from self._moved(best, key, side * stride)

    def _share(self, key: str, setting: Setting) -> float:
        """Where a number stands in its range: 0 at the low end, and 1 at the high."""
        interval = self.ranges[key]
        low, high = scaled(interval, interval.low), scaled(interval, interval.high)
        return (scaled(interval, setting[key]) - low) / (high - low)

    def _moved(self, setting: Setting, key: str, stride: float) -> Iterator[Setting]:
        """`setting` with one number moved. A whole number has its neighbours to fall back on."""
        interval, share = self.ranges[key], self._share(key, setting) + stride
        low, high = scaled(interval, interval.low), scaled(interval, interval.high)
        share = share if interval.widen else min(max(share, 0), 1)
        aim = unscaled(interval, low + share * (high - low))
        offsets = sorted(range(-NEAREST, NEAREST + 1), key=abs) if interval.integers else [0]
        for value in (rounded(interval, aim + offset) for offset in offsets):
            is_inside = interval.widen or value == aim or interval.low <= value <= interval.high
            moved = setting | {key: value}
            if (value - setting[key]) * stride > 0 and is_inside and self.is_allowed(moved):
                yield moved
                return
