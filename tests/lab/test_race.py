"""Whole races on a tiny problem, against runs made one by one and intervals from SciPy."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import flax.linen as nn
import numpy as np
import optax
import pandas as pd
import pytest
import yaml
from scipy import stats
from typer.testing import CliRunner

import deepgames as dg
from deepgames import lab, players
from deepgames.cli.main import app
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.loading import load_config
from deepgames.lab.race.entrants import entrants_of
from deepgames.lab.train.engine import Engine
from deepgames.report import write_report
from tests.lab.runs import experiment_of

pytestmark = pytest.mark.usefixtures("reuse_programs")

PLUGIN = """
import jax.numpy as jnp
import optax

def fragile(learning_rate=0.1):
    def rate(count):
        own = learning_rate(count) if callable(learning_rate) else learning_rate
        return jnp.where(own > 0.15, jnp.nan, own)
    return optax.sgd(rate)

def constant(learning_rate=0.1):
    return optax.scale(-learning_rate)
"""
CONFIG = {
    "network": [{"dense": 4, "gates": ["relu"]}, {"dense": "outputs"}],
    "player": "mine.fragile",
    "train": {"rounds": 20, "batch_size": 8},
    "race": {"against": ["sgd"], "trials": 3, "seeds": 2, "lengths": [0.2, 2.0]},
}


def arrays(test_sign=1):
    x = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32)
    y = x @ np.float32([1, -1, 0.5])
    return {
        "x_train": x[:100],
        "y_train": y[:100],
        "x_test": x[100:],
        "y_test": test_sign * y[100:],
    }


def signal_after(rounds):
    """Only once: rounds that were already sent are still reported, and a second signal kills."""
    signals = [signal.SIGTERM]
    return lambda done, *_: done > rounds and signals and signal.raise_signal(signals.pop())


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugin") / "mine.py").write_text(PLUGIN)
    return path


@pytest.fixture(scope="module")
def raced(tmp_path_factory, plugin):
    """The results, the folder, and how many engines were compiled."""
    folder, engines, begin = tmp_path_factory.mktemp("race") / "<b>$a", [], Engine.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "__init__", lambda *a, **k: engines.append(1) or begin(*a, **k))
        results = lab.race(CONFIG, data=arrays(), plugins=[plugin], out=folder)
    return results, folder, len(engines)


@pytest.mark.slow
def test_trials_are_equal_share_a_compilation_and_may_diverge(raced):
    results, folder, engines = raced
    assert engines == 2
    assert results[["player", "trials"]].values.tolist() == [["mine.fragile", 3], ["sgd", 3]]
    trials = pd.read_csv(folder / "trials.csv")
    own = trials[trials["player"] == "mine.fragile"]
    assert own["rate"].tolist() == [0.1, 0.2, 0.05]
    assert own["status"].tolist() == ["finished", "diverged", "finished"]
    assert "1 of mine.fragile's 3 trials diverged." in results.attrs["cautions"]
    for row in results.itertuples():
        tried = trials[trials["player"] == row.player]
        best = tried["rate"][tried["validation_loss"].idxmin()]
        assert json.loads(row.setting)["player.learning_rate"] == best
    assert results["at_edge"].tolist() == [False, True]  # three trials leave sgd's momentum untried
    assert trials["player.momentum"].notna().tolist() == [False] * 3 + [True] * 3
    for name in ("race.md", "race.tex"):
        text = (folder / name).read_text("utf-8").replace("\\", "")
        assert "momentum=0.9, weight_decay=0" in text and "had 3 trials of 20 rounds" in text


@pytest.mark.slow
def test_a_short_schedule_on_a_shared_compilation_is_the_run_that_it_stands_for(raced, tmp_path):
    results, folder, _ = raced
    (short,) = folder.glob("players/1-sgd/*-rounds-4-seed-2")
    peak = json.loads(results["setting"][1])["player.learning_rate"]
    # Four rounds that fall over their second half.
    player = optax.sgd(lambda t: peak * (1 - 0.5 * (t == 3)), momentum=0.9, nesterov=True)
    changes = {"player.whole": True, "seed": 2, "train.rounds": 4}
    alone = lab.run(CONFIG, changes, data=arrays(), player=player, out=tmp_path / "alone")
    assert summary(short)["validation_loss"] == pytest.approx(
        alone.summary["validation_loss"], 1e-5
    )


@pytest.mark.slow
def test_the_table_is_of_fresh_seeds_with_paired_intervals(raced):
    _, folder, _ = raced
    table = pd.read_csv(folder / "race.csv")

    def figures(player, rounds, name):
        runs = sorted(folder.glob(f"players/{player}-*/*-rounds-{rounds}-seed-*"))
        assert [yaml.safe_load((run / "config.yaml").read_text())["seed"] for run in runs] == [1, 2]
        return np.array([summary(run)[name] for run in runs])

    for name in ("validation_loss", "test_loss"):
        own, rival = figures(0, 20, name), figures(1, 20, name)
        for column, test in {
            name: stats.ttest_1samp(rival, 0),
            f"{name}_difference": stats.ttest_rel(rival, own),
        }.items():
            mean, spread = table.loc[1, [column, f"{column}_ci"]]
            assert (mean - spread, mean + spread) == pytest.approx(test.confidence_interval())
    target = figures(1, 20, "validation_loss").mean()
    assert table["target"].tolist() == pytest.approx([target] * 2)
    assert table["rounds_to_target"][1] == 20
    lengths = [4, 20] if figures(0, 20, "validation_loss").mean() <= target else [20, 40]
    short, long = (figures(0, rounds, "validation_loss").mean() for rounds in lengths)
    expected = np.exp(np.interp(target, [long, short], np.log(lengths[::-1]), left=np.nan))
    assert table["rounds_to_target"][0] == pytest.approx(np.round(expected), nan_ok=True)


@pytest.mark.slow
def test_a_race_that_is_stopped_and_killed_repeats_no_run_and_ignores_test_data(
    raced, plugin, tmp_path
):
    folder, calls = tmp_path / "race", []
    stop = signal_after(45)  # in the third trial

    def kill(done, *_):
        if done > 145:  # in the second run on a fresh seed
            raise SystemExit

    def finished():
        ended = [p for p in folder.rglob("summary.json") if "interrupted" not in p.read_text()]
        return {path: path.stat().st_mtime_ns for path in ended}

    stopped = lab.race(CONFIG, data=arrays(-1), plugins=[plugin], out=folder, on_progress=stop)
    assert stopped.attrs["status"] == "interrupted" and len(finished()) == 2
    with pytest.raises(lab.BadInput, match="has not ended"):
        write_report(folder)
    with pytest.raises(SystemExit):
        lab.resume(folder, plugins=[plugin], on_progress=kill)
    before = finished()
    assert len(before) == 7
    results = lab.resume(folder, plugins=[plugin], on_progress=lambda *own: calls.append(own))
    assert before.items() <= finished().items()
    assert calls[-1][0] == calls[-1][1]
    same = [name for name in results if "test" not in name and "seconds" not in name]
    pd.testing.assert_frame_equal(results[same], raced[0][same], check_exact=True)
    # The kill fell inside the first turn, so only the second seed's runs are timed.
    finals = pd.read_csv(folder / "finals.csv").query("rounds == 20 and seed == 2")
    assert results["seconds"].tolist() == pytest.approx(finals["train_seconds"].tolist())
    assert (results["test_loss"] > 2 * raced[0]["test_loss"]).all()
    for changes, fault in [({"race.trials": 2}, "only be raised"), ({"seed": 1}, "invalidate")]:
        with pytest.raises(lab.BadInput, match=fault):
            lab.resume(folder, changes, plugins=[plugin])


@pytest.mark.slow
def test_resume_prints_the_table_and_the_report_keeps_text_as_text(raced, plugin):
    _, folder, _ = raced
    result = CliRunner().invoke(app, ["resume", str(folder), "--plugin", str(plugin)])
    assert result.exit_code == 0, result.output
    assert "Each player had 3 trials of 20 rounds" in result.stdout
    assert "learning_rate=0.1" in result.stdout
    page = (folder / "report.html").read_text("utf-8")
    assert "&lt;b&gt;$a" in page and "<b>" not in page and page.count("<div data-charts") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("stored_format", "fault"), [(3, "has been edited"), (2, "batch_size=8")])
def test_an_edited_record_is_refused_and_left_alone(stored_format, fault, raced, plugin, tmp_path):
    folder = shutil.copytree(raced[1], tmp_path / "race")
    record = json.loads((folder / "race.json").read_text()) | {"format": stored_format}
    record["config"]["train"]["batch_size"] = 4
    (folder / "race.json").write_text(edited := json.dumps(record))
    with pytest.raises(lab.BadInput, match=fault):
        lab.resume(folder, {"race.seeds": 3}, plugins=[plugin])
    assert (folder / "race.json").read_text() == edited and not list(folder.rglob("*-seed-3"))


@pytest.mark.slow
def test_a_series_is_its_races_on_one_compilation_and_resumes(raced, plugin, tmp_path):
    folder, engines, begin, stop = tmp_path / "series", [], Engine.__init__, signal_after(30)
    given = {"over": {"train.rounds": [5, 20]}, "overrides": {"race.lengths": []}}
    lab.race(CONFIG, **given, data=arrays(), plugins=[plugin], out=folder, on_progress=stop)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "__init__", lambda *a, **k: engines.append(1) or begin(*a, **k))
        results = lab.resume(folder, plugins=[plugin])
    assert len(engines) == 2 and results["train.rounds"].tolist() == [5, 5, 20, 20]
    assert results["validation_loss"][2:].tolist() == raced[0]["validation_loss"].tolist()
    assert "Lead in validation loss" in write_report(folder, figures=False).read_text("utf-8")
    assert "| 20 | sgd |" in (folder / "race.md").read_text("utf-8")


@pytest.mark.slow
def test_objects_race_under_vmap_and_seconds_are_of_the_run_made_alone(tmp_path):
    results = lab.race(
        CONFIG,
        "muon",
        trials=2,
        seeds=3,
        overrides={"race.together": 2, "race.lengths": [], "race.ranges.penalty.l2": [0, 0.1]},
        data=arrays(),
        out=tmp_path / "race",
        model=nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(1)]),
        player=lambda learning_rate: optax.sgd(learning_rate),
    )
    trials, finals = (pd.read_csv(tmp_path / f"race/{name}.csv") for name in ("trials", "finals"))
    assert trials["rate"].tolist() == [0.01, 0.02] * 2 and (trials["penalty.l2"] == 0.05).all()
    assert finals["vmapped_with"].tolist() == [0, 1, 1] * 2
    assert results["seconds"].tolist() == pytest.approx(finals["train_seconds"][::3].tolist())
    assert results["at_edge"].all() and "is at the edge" in results.attrs["cautions"][0]


@pytest.mark.slow
def test_when_every_trial_of_the_first_rival_diverges_the_others_keep_their_figures(
    raced, plugin, tmp_path
):
    wild = {"low": 1, "high": 2, "widen": False}
    rival = {"player": "mine.fragile", "ranges": {"player.learning_rate": wild}}
    changes = {"player": "coin_betting", "race.rivals.wild": rival, "race.seeds": 1}
    changes["train.start_from"] = str(raced[1] / "players/1-sgd/trial-000")
    out = tmp_path / "race"
    results = lab.race(CONFIG, "wild", overrides=changes, data=arrays(), plugins=[plugin], out=out)
    assert results[["trials", "diverged_trials"]].values.tolist() == [[1, 0], [3, 3]]
    assert results["validation_loss"].notna().tolist() == [True, False]
    assert results["rounds_to_target"].isna().all()
    assert "cannot be compared" in results.attrs["findings"][-1]
    assert write_report(out).is_file()
    assert "1-sgd" in summary(out / "players/0-coin_betting/trial-000")["started_from"]


@pytest.mark.slow
def test_two_hosts_share_the_trials_and_match_one(raced, plugin, tmp_path, reuse_programs):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "deepgames.cli", "--coordinator", address, "--processes", "2"]
    words = ["race", "config.yaml", f"data={{path: {raced[1] / 'data.npz'}}}", "race.lengths=[]"]
    words += ["train.shard=members", "--plugin", plugin, "--trials", "2", "--seeds", "1"]
    with (tmp_path / "log").open("w") as log:
        hosts = [
            subprocess.Popen(
                [*command, "--process-id", str(index), *words, "--out", "out"],
                cwd=tmp_path,
                env=env,
                stdout=log,
                stderr=log,
            )
            for index in range(2)
        ]
        try:
            assert [host.wait(300) for host in hosts] == [0, 0], (tmp_path / "log").read_text()
        finally:
            for host in hosts:
                host.kill()
    found, expected = (pd.read_csv(at / "trials.csv") for at in (tmp_path / "out", raced[1]))
    expected = expected[expected["trial"] < 2]
    np.testing.assert_allclose(found["validation_loss"], expected["validation_loss"], rtol=1e-4)
    first = summary(tmp_path / "out/players/1-sgd/trial-000")
    assert (first["hosts"], first["vmapped_with"]) == (2, 1)


def test_the_race_of_text_nprop_is_of_an_untuned_player_against_rivals_tuned_in_full():
    ours, plain = (
        load_config(name, {"data.path": __file__, "player.clip": 2.0}, Catalogue())
        for name in ("text-nprop", "text")
    )
    assert (ours.data, ours.model, ours.train) == (plain.data, plain.model, plain.train)
    home, *rivals = entrants_of(ours, Catalogue(), 10)
    assert not home.ranges and not home.notes and home.overrides({}, 7)["player.rounds"] == 7
    tuned = {one.label: [key.removeprefix("player.") for key in one.ranges] for one in rivals}
    assert tuned["adamw"] == ["learning_rate", "b1", "weight_decay"]
    assert tuned["muon"][:4] == ["learning_rate", "momentum", "adam_scale", "weight_decay"]
    for one in rivals:
        assert experiment_of(one.config, one.overrides(one.start, 10)).config.player.clip == 2


def test_a_users_search_space_holds_the_given_value_and_the_config_can_fix_a_number():
    @dg.search_space(momentum=(0.5, 0.98), decay=(0.01, 1))
    def mine(learning_rate=0.1, momentum=0.9, decay=0.1): ...

    catalogue = Catalogue(objects={"player": mine})
    changes = {
        "player": {"name": "given.player", "momentum": 0.3},
        "race.ranges.player.decay": None,
    }
    home, _ = entrants_of(load_config(CONFIG, changes, catalogue), catalogue, 10)
    assert home.start == {"player.learning_rate": 0.1, "player.momentum": 0.3}
    assert (home.ranges["player.momentum"].low, home.ranges["player.momentum"].high) == (0.3, 0.98)


def test_a_users_player_that_sets_its_own_steps_still_has_its_search_space():
    @dg.search_space(momentum=(0.5, 0.98))
    def mine(rounds, momentum=0.9): ...

    catalogue = Catalogue(objects={"player": mine})
    changes = {"player": {"name": "given.player", "rounds": "rounds"}}
    home, _ = entrants_of(load_config(CONFIG, changes, catalogue), catalogue, 10)
    assert home.start == {"player.momentum": 0.9}


def test_a_frozen_layer_is_frozen_for_the_rivals_too():
    changes = {"player": "adamw", "network.0.player": "still", "network.1.player": "ogd_adaptive"}
    _, rival = entrants_of(load_config(CONFIG, changes, Catalogue()), Catalogue(), 10)
    assert [layer.get("player", {}).get("name") for layer in rival.config["network"]] == [
        "still",
        None,
    ]
    assert rival.notes == ["sgd ignores these keys of the config: network.1.player."]


@pytest.mark.parametrize("name", players.RULES + players.RIVALS)
def test_each_of_our_players_can_be_a_rival(name):
    needed = {"epsilon": 1, "gradient_bound": 10, "alpha": 0.1, "player": "regret_matching"}
    takes = Catalogue().parameters("player", name)
    changes = {
        "within": {"name": "l2_ball" if name == "affine_maps" else "l1_ball", "radius": 2},
        "race.against": [name],
        f"race.rivals.{name}.player": {key: needed[key] for key in needed if key in takes},
    }
    _, rival = entrants_of(load_config("digits", changes, Catalogue()), Catalogue(), 10)
    config = experiment_of(rival.config, rival.overrides(rival.start, 10)).config
    assert not config.train.quick_compile  # which the preset has, and which would distort seconds
    assert (config.within is None) == (name in ("nprop_spectral", *players.RIVALS))
    is_scheduled = isinstance(config.player.arguments.get("learning_rate"), dict)
    assert is_scheduled == (
        name in ("ogd", "nprop", "nprop_shared", "nprop_spectral", *players.RIVALS)
        and name != "schedule_free_adamw"
    )
    assert is_scheduled != any("without one" in note for note in rival.notes)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"race.ranges.player.learning_rate": [1, 0.1]}, r"learning_rate: the ends are reversed"),
        ({"race.ranges.player.learning_rate": 0.1}, r"a range is \[low, high\]"),
        ({"race.ranges.train.rounds": [1, 9]}, "race.ranges.train.rounds: it must be the same"),
        ({"race.trials": 0}, "race.trials"),
        ({"race.schedule.warmup": 0.6}, "race.schedule: warmup and decay"),
        ({"race.against": []}, "--against: name one or more"),
        ({"race.against": ["sgd", "sgd"]}, "named twice"),
        ({"race.against": ["moun"]}, "--against: .*Did you mean 'muon'"),
        ({"race.against": ["theirs.rule"]}, "--plugin theirs.py"),
        ({"train.patience": 2}, "train.patience: a race plays"),
        ({"data.validation": 0.0}, "data.validation"),
        ({"player": "still", "network.1.player": "sgd"}, "would train the frozen layers"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"race.ranges.player.nothing": [1, 2]}, "race.ranges: .*player.nothing"),
                ({"race.rivals.sgd.ranges.player.momentum": [0.5, 2]}, "sgd.ranges: .*below 1"),
                ({"race.against": ["nprop"]}, "race.rivals.nprop.player.epsilon"),
                ({"player": "mine.constant"}, "race.schedule=null"),
            ]
        ),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(changes, fault, plugin, tmp_path):
    with pytest.raises(lab.BadInput, match=fault):
        lab.race(CONFIG, overrides=changes, data=arrays(), plugins=[plugin], out=tmp_path / "race")
    assert not (tmp_path / "race").exists()
