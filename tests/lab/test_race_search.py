"""Choosing trials, and reading a race's figures, with no training."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from deepgames import lab
from deepgames.lab.config.schema import RaceConfig, Range
from deepgames.lab.race.scoring import FIGURES, results_table, rounds_to
from deepgames.lab.race.search import Tuner, open_sides
from deepgames.lab.race.sentences import findings
from deepgames.lab.race.stages import Outcome
from deepgames.lab.store.formatting import sweep_table, with_interval

RATE = {"a": Range(low=0.25, high=4.0)}


def searched(loss, trials, ranges=RATE, start=None, is_allowed=lambda _: True):
    search, settings, losses = Tuner(ranges, start or {"a": 1.0}, 0, is_allowed), [], []
    for _ in range(trials):
        settings.append(search.after(settings, losses))
        losses.append(loss(**settings[-1]))
    return settings, settings[np.argmin(losses)]


@pytest.mark.parametrize("lowest", [0.01, 0.7, 3.0, 50.0])
def test_ten_trials_find_the_best_rate_inside_its_range_or_far_outside(lowest):
    settings, best = searched(lambda a: math.log(a / lowest) ** 2, 10)
    assert 1 / 1.25 < best["a"] / lowest < 1.25
    assert open_sides(settings, best, "a") == []


def test_a_range_widens_by_steps_until_the_budget_ends_and_is_then_at_its_edge():
    settings, best = searched(lambda a: -a, 4)
    assert [one["a"] for one in settings] == [1, 4, 16, 64]
    assert open_sides(settings, best, "a") == [1]


def test_a_range_does_not_widen_if_it_is_fixed_or_the_player_would_refuse():
    fixed = {"a": Range(low=0.25, high=4.0, widen=False)}
    for settings, best in (
        searched(lambda a: -a, 6, fixed),
        searched(lambda a: -a, 6, is_allowed=lambda one: one["a"] < 5),
    ):
        assert best == {"a": 4} and open_sides(settings, best, "a") == [1]


def test_while_all_diverge_the_rate_falls():
    settings, best = searched(lambda a: math.inf if a > 0.05 else -a, 8)
    assert [one["a"] for one in settings[:4]] == [1, 0.25, 0.0625, 0.015625]
    assert 0.02 < best["a"] <= 0.05


def test_several_numbers_of_each_kind_are_searched_together():
    ranges = RATE | {"n": Range(low=1, high=64, integers=True), "b": Range(low=0.0, high=1.0)}

    def loss(a, n, b):
        return math.log(a / 2) ** 2 + math.log(n / 4) ** 2 + (b - 0.3) ** 2

    start = {"a": 1.0, "n": 32, "b": 0.9}
    settings, best = searched(loss, 30, ranges, start, lambda one: one["b"] >= 0)
    assert all(type(one["n"]) is int for one in settings)
    assert loss(**best) < 0.1 * loss(**start)


def test_ranges_may_be_nested_or_dotted():
    nested = RaceConfig(ranges={"player": {"eps": [1, 2], "learning_rate": None}})
    dotted = RaceConfig(ranges={"player.eps": {"low": 1, "high": 2}, "player.learning_rate": None})
    assert nested == dotted


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ({100: 3.0, 400: 1.0}, 200),  # half way, by the logarithm
        ({100: 3.0, 200: 2.0, 400: 1.0}, 200),
        ({100: 1.5, 400: 1.0}, 100),
        ({100: math.inf, 400: 1.0}, 400),
        ({400: 2.5}, math.nan),
        ({}, math.nan),
    ],
)
def test_rounds_to_a_target(losses, expected):
    assert rounds_to(2.0, losses) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("validation", "test", "sentence"),
    [
        ((0.1, 0.2), (1, 0.1), "No difference can be seen between a and b"),
        ((0.3, 0.2), (0.3, 0.2), "a beats b: its validation loss is lower by 0.30 ± 0.20.\n"),
        ((-0.3, 0.2), (0.3, 0.2), "b beats a: its validation loss is lower by 0.30 ± 0.20. The te"),
        ((0.3, np.nan), (0.3, np.nan), "One seed cannot show"),
        ((np.nan, np.nan), (np.nan, np.nan), "cannot be compared"),
    ],
)
def test_findings(validation, test, sentence):
    results = pd.DataFrame({"player": ["a", "b"], "target": 2.0, "may_need_fewer": False})
    results["rounds_to_target"], results["seconds_to_target"] = [50, 100], [4, 5]
    for split, (mean, spread) in {"validation": validation, "test": test}.items():
        results[f"{split}_loss_difference"], results[f"{split}_loss_difference_ci"] = mean, spread
    said = "\n".join(findings(results))
    assert sentence in said
    assert "50 rounds, which is 2.00 times b's speed by rounds, and 1.25 times by seconds" in said


def test_speed_ups_are_to_each_rivals_own_final_loss():
    def outcome(name, seconds_a_round, losses):
        def run(rounds):
            figures = dict.fromkeys(FIGURES, losses[rounds]) | {
                "train_seconds": seconds_a_round * rounds
            }
            return figures | {"status": "finished", "rounds": rounds, "vmapped_with": 0}

        finals = {rounds: {1: run(rounds)} for rounds in losses}
        return Outcome(SimpleNamespace(label=name), None, [{}], [run(400)], finals)

    own = outcome("own", 2, {100: 3.0, 400: 1.0})
    ends = {"halfway": 2.0, "poor": 4.0, "better": 0.5}
    rivals = [outcome(name, 3, {400: loss}) for name, loss in ends.items()]
    table = results_table([own, *rivals], 400)
    np.testing.assert_allclose(table["speed_up_by_rounds"], [np.nan, 2, 4, np.nan])
    np.testing.assert_allclose(table["speed_up_by_seconds"], [np.nan, 3, 6, np.nan])
    said = "\n".join(findings(table))
    assert "own is at least 4.00 times as fast by rounds, and 6.00 times by seconds" in said
    assert "own does not reach the validation loss at which better ends." in said


def test_a_mean_is_shown_to_the_digits_of_its_interval():
    assert with_interval(1.83456, 0.00123) == "1.8346 ± 0.0012"
    assert with_interval(1.83456, np.nan) == "1.835"
    assert with_interval(0.0, 0.0, sign="+") == "+0 ± 0"


@pytest.mark.parametrize("is_swept_whole", [False, True])
def test_a_sweep_marks_the_best_row_of_each_player(is_swept_whole):
    names, rates = ["a", "a", "b", "b", "b"], [1, 2, 1, 2, 3]
    if is_swept_whole:
        players = [f'{{"name": "{n}", "rate": {r}}}' for n, r in zip(names, rates, strict=True)]
        swept = {"player": players, "seed": 0}
    else:
        swept = {"player.name": names, "player.rate": rates, "seed": 0, "player": names}
    runs = pd.DataFrame(swept).assign(
        status=["finished"] * 4 + ["diverged"], validation_loss=[5, 4, 2, 3, 1.0]
    )
    runs[["online_loss", "validation_error", "test_loss", "test_error"]] = np.nan
    notes = [row[-1] for row in sweep_table(lab.summarise(runs)).rows]
    assert notes == [
        "",
        "its player's lowest",
        "lowest",
        "",
        "1 diverged",
    ]  # one seed shows no more
