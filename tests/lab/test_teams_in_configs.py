"""Teams in the runner. The game is a chase, whose every round can be worked out on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from deepgames import lab, report
from deepgames.lab import BadInput
from deepgames.report.reading import read_run
from deepgames.report.run import run_page
from tests.lab.runs import assert_same_run, stored_state

CONFIG = {
    "player": {"name": "ogd", "learning_rate": 0.25},
    "layers": {"hare": {"player": {"name": "ogd", "learning_rate": 0.1}}},
    "train": {"rounds": 6, "batch_size": 3, "log_every": 2, "in_turn": True},
}


def chase(**changes):
    """The hare makes for 1. The hound follows sightings of it, which are the batch."""

    def losses(w, sightings, key):
        return {
            "hare": jnp.sum((w["hare"] - 1) ** 2),
            "hound": jnp.mean((w["hound"] - sightings) ** 2),
        }

    return {
        "init": lambda key: {"hare": jnp.zeros(1), "hound": jnp.zeros(1)},
        "losses": losses,
        "sample": lambda w, key: w["hare"],
        "metrics": lambda w, batch, key: {
            "gap": (w["hare"] - w["hound"])[0],
            "luck": jax.random.uniform(key),
        },
        "picture": lambda w, batch, key: {"<b>": jnp.stack([w["hare"], w["hound"]], 1)},
    } | changes


def gaps(rounds, rate=0.25, steps=1):
    hare, hound, found = 0.0, 0.0, [0.0]
    for _ in range(rounds):
        hare += 0.2 * (1 - hare)
        hound = hare - (hare - hound) * (1 - 2 * rate) ** steps  # it sees the hare's new place
        found.append(hare - hound)
    return np.array(found)


@pytest.mark.slow
def test_a_run_of_teams_is_right_resumes_exactly_and_keeps_its_best(tmp_path):
    keys = {"train.steps.hound": 2, "train.average": True, "train.accumulate": 3}
    keys |= {"train.maximise": "gap", "train.keep_best": True}
    run = lab.run(CONFIG, keys, teams=chase(), out=tmp_path / "whole")
    rows, expected = pd.read_csv(run.folder / "metrics.csv"), gaps(6, steps=2)
    np.testing.assert_allclose(rows["validation_gap"], expected[2::2], 1e-5)
    np.testing.assert_allclose(rows["validation_hare_loss"], 0.64 ** rows["round"], 1e-5)
    assert run.summary["test_average_gap"] == pytest.approx(expected[:6].mean(), 1e-5)
    assert rows["validation_luck"].nunique() == 1
    assert run.summary["validation_luck"] != run.summary["test_luck"]
    assert run.summary["online_loss"] is run.summary["validation_loss"] is None
    assert run.summary["best_round"] == 2
    hound = pd.read_csv(run.folder / "layers.csv").query("layer == 'hound'")
    behind = 4 * expected[2::2]  # each of its two steps halves the gap
    np.testing.assert_allclose(hound["step_norm"], (behind / 2 + behind / 4) / 2, 1e-4)
    np.testing.assert_allclose(hound["gradient_norm"], np.sqrt(2.5) * behind, 1e-4)
    assert run.summary["best_validation_gap"] == pytest.approx(expected[2], 1e-5)

    lab.run(CONFIG, keys | {"train.rounds": 4}, teams=chase(), out=tmp_path / "parts")
    lab.resume(tmp_path / "parts", {"train.rounds": 6}, teams=chase())
    assert_same_run(tmp_path / "parts", run.folder, exactly=False)  # its summary has a warning
    np.testing.assert_equal(stored_state(tmp_path / "parts"), stored_state(run.folder))

    page = run_page(read_run(run.folder))
    charts = {chart.title: chart.series for section in page.sections for chart in section.charts}
    np.testing.assert_allclose(charts["gap"][0].y, expected[2::2], 1e-5)
    assert len(charts["gap"]) == 2 and charts["Points"][0].x == pytest.approx(1 - 0.8**6, 1e-5)
    assert "Loss" not in charts and not page.verdict

    trained = lab.load(run.folder, teams=chase())
    assert trained.variables["params"]["hare"] == pytest.approx(1 - 0.8**6, 1e-5)
    assert trained.average["hare"] == pytest.approx(1 - np.mean(0.8 ** np.arange(6)), 1e-5)
    with pytest.raises(BadInput, match="no one network"):
        trained.predict(np.zeros((1, 1)))
    with pytest.raises(BadInput, match="one loss"):
        lab.certify(run.folder, teams=chase())


@pytest.mark.slow
def test_a_sweep_of_teams_chooses_by_the_metric(tmp_path):
    rates = [0.1, 0.4, 0.25]
    results = lab.sweep(
        CONFIG,
        {"player.learning_rate": rates},
        overrides={"train.minimise": "gap"},
        teams=chase(),
        out=tmp_path / "s",
    )
    np.testing.assert_allclose(results["validation_gap"], [gaps(6, r)[6] for r in rates], 1e-4)
    assert (results["vmapped_with"] == 2).all()
    assert lab.summarise(results)["best"].tolist() == [False, True, False]


@pytest.mark.slow
def test_a_race_of_teams_goes_by_the_highest_of_a_metric(tmp_path):
    def rule(learning_rate=0.2):
        return optax.sgd(learning_rate)

    teams = chase(
        metrics=lambda w, batch, key: {
            "near": -abs(w["hare"] - w["hound"])[0] + jax.random.uniform(key) / 1e4
        }
    )
    keys = {"layers": None, "train.steps.hound": 2, "race.lengths": [], "race.schedule.warmup": 0}
    with pytest.raises(BadInput, match="A race needs a figure"):
        lab.race(CONFIG, "slow", overrides=keys, teams=teams, out=tmp_path / "r")
    keys |= {
        "train.maximise": "near",
        "race.rivals.slow.player": {"name": "ogd", "learning_rate": 0.01},
    }
    keys |= {"race.rivals.slow.ranges": {"player.learning_rate": None}}
    keys |= {"race.ranges": {"player.learning_rate": {"low": 0.05, "high": 0.2, "widen": False}}}
    results = lab.race(
        CONFIG,
        "slow",
        trials=2,
        seeds=2,
        overrides=keys,
        teams=teams,
        player=rule,
        out=tmp_path / "r",
    )

    def near(peak, hare=0.0, hound=0.0):
        """The rate falls in a line over the last half of each team's own steps."""
        for t in range(6):
            hare += 2 * peak * min(1, (6 - t) / 3) * (1 - hare)
            for step in (2 * t, 2 * t + 1):
                hound += 2 * peak * min(1, (12 - step) / 6) * (hare - hound)
        return hound - hare

    trials = pd.read_csv(tmp_path / "r/trials.csv")[:2]
    np.testing.assert_allclose(
        trials["validation_near"], list(map(near, trials["rate"])), atol=2e-4
    )
    assert trials["best"].argmax() == trials["validation_near"].argmax()
    assert (
        "given.player beats slow: its validation near is higher by" in results.attrs["findings"][0]
    )
    assert "Best validation near so far" in report.write_report(tmp_path / "r").read_text("utf-8")


@pytest.mark.slow
def test_teams_play_the_configs_data_and_are_scored_on_each_split_whole(tmp_path):
    def losses(w, batch, key):
        return {team: jnp.mean((w[team] - batch[0]) ** 2) for team in w}

    teams = chase(losses=losses, metrics=lambda w, batch, key: {"middle": jnp.median(batch[0])})
    del teams["sample"]
    data, keys = (
        (np.arange(50.0)[:, None], np.linspace(0, 1, 50)),
        {"train.shuffle": False, "data.scale": False},
    )
    summary = lab.run(CONFIG, keys, data=data, teams=teams, out=tmp_path / "r").summary
    assert [summary[f"{s}_middle"] for s in ("train", "validation", "test")] == [17.5, 37.5, 44.5]


def test_a_models_sweep_goes_by_its_metric_in_either_direction():
    runs = pd.DataFrame({"rate": [1, 2, 3], "seed": 0, "validation_loss": [0.1, 0.2, 0.3]})
    runs["validation_recall"] = [0.5, 0.9, 0.2]
    for key, best in [("maximise", 2), ("minimise", 3)]:
        table = lab.summarise(runs.assign(**{key: "recall"}), ["validation_loss"])
        assert table["rate"][table["best"]].item() == best


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"losses": lambda *_: {"hare": 0.0}}, {}, "teams: .*'hound' has weights but no loss"),
        ({"init": lambda key: jnp.zeros(1)}, {}, "init must give"),
        ({"metric": len}, {}, "Did you mean 'metrics'"),
        ({"init": 3}, {}, "dict of functions"),
        ({"picture": lambda w, *_: w}, {}, r"shape \[n, 2\]"),
        ({"metrics": lambda w, *_: w}, {}, "must be one number"),
        ({}, {"layers.fox.player": "still"}, "Unknown team 'fox'"),
        ({}, {"layers.hare.player.learning_rate": -1}, "layers.hare.player.learning_rate"),
        ({}, {"train.steps.fox": 2}, "train.steps: Unknown team"),
        ({}, {"train.minimise": "loss"}, "Unknown metric 'loss'"),
        ({}, {"train.patience": 2}, "needs a figure to choose by"),
        ({}, {"data.name": "parity"}, "draws its own examples"),
        ({}, {"data.test": 0.5}, "there are no data"),
        ({}, {"error": "squared"}, "does not go with `teams`"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(changes, keys, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        lab.run(CONFIG, keys, teams=chase(**changes), out=tmp_path / "r")
    assert not (tmp_path / "r").exists()


@pytest.mark.slow
def test_the_poker_preset_nears_an_equilibrium(tmp_path):
    summary = lab.run("kuhn-poker", out=tmp_path / "r").summary
    assert summary["test_average_nash_conv"] < 0.01
    assert summary["test_average_value"] == pytest.approx(-1 / 18, abs=0.005)
