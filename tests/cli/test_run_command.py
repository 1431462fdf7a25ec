import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from deepgames import lab
from deepgames.cli.main import app

CONFIG = """\
data: {name: digits}
network:
  - {dense: 4, gates: [relu]}
  - {dense: outputs}
player: {name: ogd, learning_rate: 1e-1}
train: {epochs: 1, batch_size: 100}
"""
PLUGIN = """\
import jax.numpy as jnp
import optax

def sink(by):
    return optax.stateless(lambda g, w: -by * jnp.ones_like(g))

def count_then_fail(after):
    def update(g, rounds, w=None):
        return jnp.ones_like(g) * jnp.where(rounds == after, jnp.nan, 1), rounds + 1

    return optax.GradientTransformation(lambda w: jnp.zeros((), int), update)
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.yaml").write_text(CONFIG)
    Path("mine.py").write_text(PLUGIN)


def deepgames(*words):
    return CliRunner().invoke(app, list(words), catch_exceptions=False)


def summary_in(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def assert_refused(result, message):
    assert result.exit_code == 2, result.output
    assert re.search(message, result.stderr, re.DOTALL), result.stderr
    assert len(result.stderr) < 700
    assert not Path("runs").exists()


def test_list_shows_presets_players_and_plugins():
    result = deepgames("list", "--plugin", "mine.py")
    assert result.exit_code == 0
    names = {"digits", "mnist-rm", "mnist-adam", "nprop", "optax.adam", "l1_ball", "mine.sink"}
    assert names | {"Teams", "mistake"} <= set(re.split(r"[\s,]+", result.stdout))


@pytest.mark.slow
def test_the_digits_preset_learns():
    result = deepgames("run", "digits", "train.epochs=1")
    assert result.exit_code == 0
    (folder,) = Path("runs").iterdir()
    files = {"config.yaml", "metrics.csv", "units.csv", "summary.json", "checkpoints"}
    assert files <= {path.name for path in folder.iterdir()}
    summary, units = summary_in(folder), pd.read_csv(folder / "units.csv")
    assert summary["test_error"] < 0.1
    assert len(units) == 32 + 32 + 10
    assert 0 < units["wake_rate"][:64].mean() < 1 == units["wake_rate"][64:].min()
    for text in ("dense3", "regret", "wake", "dead", f"{summary['test_error']:.2%}"):
        assert text in result.stdout


@pytest.mark.slow
def test_a_plugin_player_that_kills_a_layer_is_told_so():
    player = "network.0.player={name: mine.sink, by: 5}"
    result = deepgames("run", "tiny.yaml", player, "--plugin", "mine.py", "--out", "out")
    assert result.exit_code == 0
    assert "Every unit of layer dense1 is dead" in result.stdout
    assert summary_in("out")["dead_units"] == pytest.approx(4 / 14)
    units = pd.read_csv("out/units.csv")
    assert units["player"].tolist() == ["mine.sink"] * 4 + ["ogd"] * 10


@pytest.mark.parametrize("good_rounds", [0, 6])
@pytest.mark.slow
def test_a_diverged_run_names_the_round_and_keeps_its_last_good_state(good_rounds):
    player = f"player={{name: mine.count_then_fail, after: {good_rounds}}}"
    network = "network=[{dense: outputs, init: zeros}]"
    result = deepgames("run", "tiny.yaml", player, network, "--plugin", "mine.py", "--out", "out")
    assert result.exit_code == 1
    assert f"diverged in round {good_rounds + 1}:" in result.stderr
    summary = summary_in("out")
    assert (summary["status"], summary["rounds"]) == ("diverged", good_rounds)
    assert "NaN" not in Path("out/summary.json").read_text()
    assert pd.read_csv("out/metrics.csv")["round"].iloc[-1] == good_rounds
    weights = lab.load("out", plugins=["mine.py"]).variables["params"]
    np.testing.assert_array_equal(weights["dense1"]["kernel"], good_rounds)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trian.epochs=1", "trian.*Did you mean 'train'"),
        ("train.epoch=1", "train.epoch.*Did you mean 'epochs'"),
        ("network.0.dens=1", "network.0.dens.*Did you mean 'dense'"),
        ("network.0.gates=[rellu]", "network.0.gates.0.*Did you mean 'relu'"),
        ("network.2.dense=1", "entries 0 to 1"),
        ("network.1.dense=3", "dense: outputs"),
        ("player.name=npropp", "player.name.*Did you mean 'nprop'"),
        ("player.name=adam", "Did you mean 'optax.adam'"),
        ("player.name=nprop", "player.epsilon"),
        ("player.name=regret_matching", "within"),
        ("player.name=os.system", "--plugin os.py"),
        ("player.learning_rte=1", "player.learning_rte.*Did you mean 'learning_rate'"),
        ("player.learning_rate=0,1", "player.learning_rate.*number"),
        ("player.learning_rate=.nan", "player.learning_rate.*finite"),
        ("player={name: optax.sgd, learning_rate: -1}", "player.learning_rate.*above 0"),
        ("player={name: optax.sgd, learning_rate: null}", "learning_rate"),
        ("player.learning_rate={name: optax.constant_schedule, value: -1}", "learning_rate"),
        ("player.learning_rate={name: optax.cosine_decay_schedule}", "init_value"),
        ("within={name: l2_ball, radius: 0}", "within.*radius.*above 0"),
        ("train.batch_size=0", "train.batch_size"),
        ("train.epochs", "KEY=VALUE"),
        ("data.name=digit", "Did you mean 'digits'"),
        ("data={name: mnist, path: nowhere}", "data.path.*nowhere"),
        ("data.validation=1", "data.validation"),
    ],
)
def test_a_bad_override_is_named(override, message):
    assert_refused(deepgames("run", "tiny.yaml", override), message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONFIG + "train: {epochs: 2}", "bad.yaml.*duplicate key train"),
        (CONFIG + "within: {name", "bad.yaml.*line 7"),
        (CONFIG + "1: 2", "1: Keys should be strings"),
        ("- a list", "bad.yaml.*mapping"),
        ("", "player.*required"),
    ],
    ids=["repeated key", "syntax", "number as key", "list", "empty"],
)
def test_a_bad_file_is_named(content, message):
    Path("bad.yaml").write_text(content)
    assert_refused(deepgames("run", "bad.yaml"), message)


def test_a_bad_preset_plugin_or_data_file_is_named():
    assert_refused(deepgames("run", "digit"), "Did you mean 'digits'")
    assert_refused(deepgames("run", "digits", "seed=1", "seed=2"), "seed is given twice")
    assert_refused(deepgames("run", "digits", "--plugin", "absent.py"), "absent.py")
    Path("broken.py").write_text("def f(:")
    assert_refused(deepgames("run", "digits", "--plugin", "broken.py"), "broken.py.*line 1")
    for part in ("train", "t10k"):
        for kind in ("images-idx3", "labels-idx1"):
            Path(f"{part}-{kind}-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x09ab")
    assert_refused(deepgames("run", "mnist-rm", "data.path=."), "train-images.*truncated")


def test_a_player_too_large_for_memory_is_refused_with_its_size(monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "1")
    result = deepgames("run", "digits", "network.0.dense=5000")
    assert_refused(result, r"needs 1\.7 GB.*1\.0 GB.*dense2")


@pytest.mark.parametrize("out", ["old", "old/summary.json"])
def test_an_existing_folder_or_file_is_never_overwritten(out):
    Path("old").mkdir()
    Path("old/summary.json").write_text("precious")
    assert_refused(deepgames("run", "tiny.yaml", "--out", out), "exists already")
    assert [path.read_text() for path in Path("old").iterdir()] == ["precious"]


@pytest.mark.slow
def test_a_race_of_teams_succeeds_though_they_have_no_one_loss():
    short = "train.rounds=2", "race.lengths=[]", "--trials", "1", "--seeds", "1"
    result = deepgames("race", "kuhn-poker", *short, "--against", "still", "--out", "race")
    assert result.exit_code == 0, result.output
    assert pd.read_csv("race/race.csv")["validation_loss"].isna().all()
