"""Choosing trials, and reading a race's figures, with no training."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from deepgames import lab
from deepgames.lab.config.schema import RaceConfig, Range
from deepgames.lab.race.scoring import FIGURES, results_table, rounds_to_close
from deepgames.lab.race.search import Tuner, open_sides
from deepgames.lab.race.sentences import findings
from deepgames.lab.race.stages import Outcome, Stages
from deepgames.lab.race.tables import as_latex, as_markdown, race_tables
from deepgames.lab.store.formatting import sweep_table, with_interval
from tests.lab.runs import experiment_of

RATE = {"a": Range(low=0.25, high=4.0)}


def searched(loss, trials, ranges=RATE, start=None, is_allowed=lambda _: True):
    search, settings, losses = Tuner(ranges, start or {"a": 1.0}, is_allowed), [], []
    while len(settings) < trials and (setting := search.after(settings, losses)):
        assert setting not in settings and is_allowed(setting)
        settings.append(setting)
        losses.append(loss(**setting))
    return settings, settings[np.argmin(losses)]


@pytest.mark.parametrize("lowest", [0.01, 0.7, 3.0, 50.0])
def test_ten_trials_find_the_best_rate_inside_its_range_or_far_outside(lowest):
    settings, best = searched(lambda a: math.log(a / lowest) ** 2, 10)
    assert 1 / 1.25 < best["a"] / lowest < 1.25
    assert open_sides(settings, best, "a") == []


def test_a_range_widens_by_steps_until_the_budget_ends_and_is_then_at_its_edge():
    settings, best = searched(lambda a: -a, 5)
    assert [one["a"] for one in settings] == [1, 2, 4, 8, 22.63]
    assert open_sides(settings, best, "a") == [1]


def test_a_range_does_not_widen_if_it_is_fixed_or_the_player_would_refuse():
    fixed = {"a": Range(low=0.25, high=4.0, widen=False)}
    for settings, best in (
        searched(lambda a: -a, 6, fixed),
        searched(lambda a: -a, 6, is_allowed=lambda one: one["a"] <= 4),
    ):
        assert len(settings) == 6
        assert best == {"a": 4} and open_sides(settings, best, "a") == [1]


def test_refusals_and_repeats_cost_no_trial_and_the_search_ends_when_nothing_is_left():
    sizes = {"n": Range(low=8, high=64, integers=True, widen=False)}
    settings, best = searched(
        lambda n: abs(n - 40), 50, sizes, {"n": 16}, lambda s: s["n"] % 8 == 0
    )
    assert best == {"n": 40} and 4 <= len(settings) <= 8


def test_a_dozen_trials_tune_four_numbers_and_a_momentum_never_reaches_1():
    ranges = RATE | {"m": Range(low=0.5, high=0.98), "s": RATE["a"], "d": Range(low=0.01, high=1.0)}
    start = {"a": 1.0, "m": 0.9, "s": 1.0, "d": 0.1}

    def loss(a, m, s, d):
        return sum(math.log(ratio) ** 2 for ratio in (a / 2, (1 - m) / 0.25, s, d / 0.3))

    assert loss(**searched(loss, 12, ranges, start)[1]) < 0.02 * loss(**start)
    assert 0.999 < searched(lambda m, **_: -m, 30, ranges, start)[1]["m"] < 1


def test_while_all_diverge_the_rate_falls():
    settings, best = searched(lambda a: math.inf if a > 0.05 else -a, 8)
    assert [one["a"] for one in settings[:4]] == [1, 0.25, 0.0625, 0.01563]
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
    gaps = {rounds: loss - 2 for rounds, loss in losses.items()}
    assert rounds_to_close(gaps, 400) == pytest.approx(expected, nan_ok=True)


def outcome(name, losses, seconds_a_round=(1, 1, 1), timed=(0, 1, 2)):
    """`losses` has, for each length, one for each seed."""

    def run(rounds, seed):
        figures = dict.fromkeys(FIGURES, losses[rounds][seed])
        status = "finished" if math.isfinite(losses[rounds][seed]) else "diverged"
        return figures | {"status": status, "train_seconds": seconds_a_round[seed] * rounds}

    finals = {n: {seed: run(n, seed) for seed in range(len(own))} for n, own in losses.items()}
    entrant = SimpleNamespace(label=name, ranges={}, config={"train": {}})
    return Outcome(entrant, None, [{}], [run(400, 0)], finals, list(timed))


def test_a_speed_up_is_to_each_rivals_own_loss_and_a_bound_is_called_one():
    noise = np.array([-0.1, 0, 0.1])
    own = outcome("own", {100: 3 + noise, 400: 1 + noise}, (2, 2, 2))
    ends = {"halfway": 2.0, "poor": 4.0, "better": 0.5}
    rivals = [outcome(name, {400: [loss] * 3}, (2, 3, 4.5)) for name, loss in ends.items()]
    table = results_table([own, *rivals], 400)
    np.testing.assert_allclose(table["speed_up_by_rounds"], [np.nan, 2, 4, np.nan])
    np.testing.assert_allclose(table["speed_up_by_seconds"], [np.nan, 3, 6, np.nan])
    # The loss falls by 2 as the length grows fourfold, so a doubt of h is a factor of 2^h.
    doubt = stats.ttest_1samp(noise, 0).confidence_interval().high * math.log(2)
    paces = stats.ttest_1samp(np.log([1 / 1.5, 1, 1.5]), 0).confidence_interval().high
    for clock, middle, spread in [("rounds", 2, doubt), ("seconds", 3, math.hypot(doubt, paces))]:
        ends = table.loc[1, [f"speed_up_by_{clock}_low", f"speed_up_by_{clock}_high"]]
        assert ends.tolist() == pytest.approx(middle * np.exp([-spread, spread]))
    halfway, poor, better = findings(table)
    assert "own beats halfway" in halfway and "by rounds is 2 (1.68 to 2.38)" in halfway
    assert "by rounds is at least 4," in poor
    assert better.startswith("better beats own") and "speed-up" not in better


@pytest.mark.parametrize("seed", range(40))
def test_a_speed_up_is_claimed_only_where_the_losses_differ(seed):
    rng = np.random.default_rng(seed)
    own, rival = (
        outcome(name, {n: lead - 0.1 * np.log(n) + rng.normal(0, 0.03, 3) for n in lengths})
        for name, lead, lengths in [
            ("a", rng.uniform(1.8, 2.2), (100, 200, 300, 400, 600, 1600)),
            ("b", 2, (300, 400)),
        ]
    )
    table = results_table([own, rival], 400)
    (said,), row = findings(table), table.iloc[1]
    low, high = row["speed_up_by_rounds_low"], row["speed_up_by_rounds_high"]
    is_seen = stats.ttest_rel(own.losses(400), rival.losses(400)).pvalue < 0.05
    assert said.startswith("No difference can be seen") != is_seen
    assert not low > row["speed_up_by_rounds"] and not high < row["speed_up_by_rounds"]
    if not is_seen:
        assert "speed-up" not in said and not low > 1 and not high < 1
        assert "(" not in race_tables(table)["Speeds"].rows[1][-2]


def test_no_speed_up_is_given_over_a_rival_that_may_need_fewer_rounds_itself():
    own, stalled = (outcome("a", {100: [loss] * 3, 400: [loss] * 3}) for loss in (1.0, 2.0))
    assert results_table([own, stalled], 400).filter(regex="speed_up_by").isna().all(axis=None)


def test_a_shorter_schedule_that_diverged_makes_the_speed_up_a_bound():
    own = outcome("a", {100: [math.inf] * 3, 200: [1.0] * 3, 400: [0.5] * 3}, (4, 4, 4))
    table = results_table([own, outcome("b", {400: [2.0] * 3})], 400)
    assert "by rounds is at least 2," in findings(table)[0]
    assert race_tables(table)["Speeds"].rows[0][1:4] == ["1,600", "at most 200", "at most 800"]


@pytest.mark.parametrize("rivals", [["good", "overfits"], ["overfits", "good"]])
def test_a_speed_up_does_not_depend_on_the_order_of_the_rivals(rivals, tmp_path):
    curves = {
        "own": {100: 3.0, 200: 1.0, 400: 0.5},
        "good": {100: 3.0, 200: 2.5, 400: 1.0},
        "overfits": {100: 2.5, 200: 1.5, 400: 2.0},
    }

    def play(entrant, heats, *_):
        finals = outcome("", {n: [loss] * 3 for n, loss in curves[entrant.label].items()}).finals
        return [finals[heat.rounds][heat.seed] for heat in heats]

    changes = {"race": {"against": rivals, "seeds": 2, "lengths": [0.25, 0.5]}, "train.rounds": 400}
    track = SimpleNamespace(play=play, expected=0, require_playable=lambda *_: None)
    entrants = [
        SimpleNamespace(label=name, ranges={}, start={}, config={"train": {}})
        for name in ("own", *rivals)
    ]
    outcomes = [Outcome(entrant, tmp_path, []) for entrant in entrants]
    Stages(experiment_of("digits", changes), track, [], lambda: None).play(outcomes)
    found = results_table(outcomes, 400).set_index("player")["speed_up_by_rounds"]
    # Half way from 100 rounds to 200, both `own` and `overfits` pass a loss of 2.
    assert found[["good", "overfits"]].tolist() == pytest.approx([2, 1])


def test_seconds_are_only_of_runs_that_took_turns():
    own = outcome("a", {200: [2.0] * 3, 400: [1.0] * 3}, (1, 50, 4), timed=(0, 2))
    rival = outcome("b", {400: [2.0] * 3}, timed=())
    np.testing.assert_allclose(results_table([own, rival], 400)["seconds"], [800, np.nan])


@pytest.mark.parametrize(
    ("losses", "sentence"),
    [([2.0], "One seed cannot show"), ([2.0, math.inf, 2.0], "cannot be compared")],
)
def test_nothing_is_claimed_without_an_interval(losses, sentence):
    own = outcome("a", {200: [0.5] * len(losses), 400: [0.1] * len(losses)}, timed=[0])
    (said,) = findings(results_table([own, outcome("b", {400: losses}, timed=[0])], 400))
    assert sentence in said and "speed-up" not in said


def test_names_stay_text_in_markdown_and_latex():
    name = "<b>a|b_c$%\\x"
    table = results_table([outcome(n, {400: [1.0, 2.0, 3.0]}) for n in (name, "b")], 400)
    tables = race_tables(table, with_ranges=True)
    assert "| \\<b\\>a\\|b\\_c\\$%\\\\x | 2.0 ± 2.5 |" in as_markdown(tables, [])
    escaped = r"$<$b$>$a$|$b\_c\$\%\textbackslash{}x & 2.0 $\pm$ 2.5 &"
    assert escaped in as_latex(tables, []) and as_latex(tables, [name]).isascii()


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
