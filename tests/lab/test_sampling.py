"""Intervals from samples of a run's rounds."""

import numpy as np
import pytest

from deepgames.lab.certificate.scouting import RoundSample, interval


@pytest.mark.parametrize(("total", "count"), [(17, 16), (40, 17), (1200, 72), (10**7, 512)])
def test_a_sample_has_distinct_rounds_that_stand_for_all(total, count):
    sample = RoundSample.draw(total, count)
    rounds = sample.rounds
    assert count - 1 <= len(set(rounds)) == len(rounds) <= count
    assert 0 <= rounds[0] and rounds[-1] < total == sum(sample.steering.values())
    assert sample.interval(dict.fromkeys(rounds, 3.0)) == pytest.approx((3, 3))


def test_a_short_run_is_kept_whole():
    sample = RoundSample.draw(3, 16)
    assert sample.is_all and sample.rounds == [0, 1, 2] == list(sample.steering)


def test_the_intervals_cover_the_mean_as_often_as_they_say():
    rng = np.random.default_rng(0)
    values = 2 / (1 + np.arange(1200)) ** 0.7 * rng.lognormal(0, 0.4, 1200)  # large at first
    draws = [RoundSample.draw(1200, 72, seed).interval(values) for seed in range(1000)]
    plain = [interval(rng.normal(values.mean(), 1, 5)) for _ in range(1000)]
    for lower, upper in (np.transpose(draws), np.transpose(plain)):
        assert 0.93 < np.mean((lower <= values.mean()) & (values.mean() <= upper)) < 0.985
    assert np.mean(draws) == pytest.approx(values.mean(), rel=0.01)
