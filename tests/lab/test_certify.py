"""Certificates of whole runs. Softmax regression is replayed in NumPy and solved by SciPy."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy
from typer.testing import CliRunner

from deepgames import lab
from deepgames.cli.main import app
from deepgames.lab.certificate.certify import _beats_a_constant
from deepgames.lab.store.formatting import at_least
from tests.analysis import solves
from tests.lab.runs import experiment_of

pytestmark = pytest.mark.slow

# 64 examples, of which 46 train: the last round of an epoch is padded.
CONFIG = {
    "data": {"name": "parity", "bits": 6, "validation": 0.1, "test": 0.2, "drift": [7]},
    "network": [{"name": "out", "dense": "outputs", "init": "zeros"}],
    "error": "cross_entropy",
    "player": {"name": "ogd", "learning_rate": 0.5},
    "within": {"name": "box", "bound": 0.5},
    "penalty": {"l2": 0.01},
    "train": {"rounds": 20, "batch_size": 7},
    "certify": {"windows": 2, "switches": 5},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    lab.run(CONFIG, out=folder)
    return folder


@pytest.fixture(scope="module")
def certified(folder, tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin") / "my_maps.py"
    plugin.write_text("def negate(w):\n    return -w\n")
    words = ["certify", str(folder), "certify.maps=[my_maps.negate]", "--plugin", str(plugin)]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads((folder / "certificate.json").read_text()), " ".join(result.output.split())


def gradient(w, x, y):
    return x.T @ (softmax(x @ w, 1) - np.eye(2)[y]) / len(x) + 0.02 * w


@pytest.fixture(scope="module")
def history():
    """Each round's weights, inputs and labels; then the last weights, on all the training set."""
    experiment = experiment_of(CONFIG)
    x, y = solves.with_ones(experiment.source.resident[0]), experiment.source.resident[1]
    w, rounds, train = np.zeros((7, 2)), [], experiment.source.splits["train"]
    assert len(train) % 7
    for t, rows in enumerate(experiment.rows_for(0, 20)):
        rows = rows[rows >= 0]
        rounds.append((w, x[rows], y[rows] if t < 7 else 1 - y[rows]))
        w = np.clip(w - 0.5 * gradient(*rounds[-1]), -0.5, 0.5)
    return rounds, (w, x[train], 1 - y[train])


def linear_gain(rounds):
    grads, plays = np.array([gradient(*r) for r in rounds]), np.array([r[0] for r in rounds])
    return ((grads * plays).sum(axis=(0, 1)) + 0.5 * abs(grads.sum(axis=0)).sum(0)) / len(rounds)


def best_gain(rounds, unit):
    def loss(fixed):
        total = 0
        for w, x, y in rounds:
            w = w if fixed is None else np.where(np.arange(2) == unit, fixed[:, None], w)
            total += solves.cross_entropy(x @ w, y).mean() + 0.01 * w[:, unit] @ w[:, unit]
        return total / len(rounds)

    return loss(None) - solves.least(loss, 7, "box", 0.5)


def test_exact_measures_match_numpy_on_drifting_labels(certified, history):
    (certificate, _), (rounds, last) = certified, history
    found = certificate["measures"]
    moments = sum(np.einsum("iu,ju->uij", gradient(*r), r[0]) for r in rounds) / 20
    traces = np.einsum("uii->u", moments)
    windows = [linear_gain(rounds[a:b]) for a, b in [(0, 7), (7, 10), (10, 20)]]
    expected = {
        "external_regret": linear_gain(rounds),
        "linear_regret": traces + abs(moments).max(axis=2).sum(axis=1),
        "map_regret": 2 * traces,
        "window_regret": windows,
        "switching_regret": np.average(windows, axis=0, weights=[7, 3, 10]),
        "kkt_gap": linear_gain([last]),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(
            found[name]["layers"]["out"]["values"], values, 1e-4, 0, True, name
        )
        assert found[name]["kind"] == "exact" and found[name]["loss"].startswith("PS-Grad")
    assert found["window_regret"]["ends"] == [0, 7, 10, 20]
    coarse, linear = expected["external_regret"].max(), expected["linear_regret"].max()
    assert found["equilibrium"]["coarse"] == pytest.approx(coarse, rel=1e-4)
    assert found["equilibrium"]["linear"] == pytest.approx(max(coarse, linear), rel=1e-4)
    assert certificate["replay_is_identical"] is True


def test_brackets_hold_scipys_answers(certified, history):
    found, (rounds, last) = certified[0]["measures"], history
    for name, played in {"hindsight_regret": rounds, "nash_gap": [last]}.items():
        row = found[name]["layers"]["out"]
        assert found[name]["kind"] == "bracket" and row["closed"] == [True, True]
        for unit in range(2):
            assert row["lower"][unit] <= best_gain(played, unit) <= row["upper"][unit]


def test_the_command_names_the_units_furthest_from_equilibrium(certified):
    certificate, output = certified
    row = certificate["measures"]["nash_gap"]["layers"]["out"]
    unit = np.argmax(row["lower"])
    assert f"out unit {unit} could save at least {at_least(row['lower'][unit])}," in output
    assert "coarse correlated equilibrium" in output and len(output.split()) < 350


def test_an_earlier_round_and_an_unconverged_layer_as_one_player(folder, certified, history):
    options = {"at_round": 5, "iterations": 1, "tolerance": 1e-6, "nash": "layer", "hindsight": [1]}
    certificate = lab.certify(folder, {f"certify.{key}": v for key, v in options.items()})
    (rounds, (_, x, y)), found = history, certificate["measures"]
    kkt = found["kkt_gap"]["layers"]["out"]["values"]
    np.testing.assert_allclose(kkt, linear_gain([(rounds[5][0], x, 1 - y)]), rtol=1e-4)
    row = found["hindsight_regret"]["layers"]["out"]
    assert row["solved"] == [False, True] and row["closed"] == [False, False]
    assert row["lower"][0] is None and row["lower"][1] < best_gain(rounds[:5], 1) < row["upper"][1]
    together = found["nash_gap"]["layers"]["out"]["as_one_player"]
    assert 0 < together["lower"] < together["upper"] and not together["closed"]


def test_a_dead_convnet_is_not_presented_as_a_success(tmp_path):
    conv = {"name": "c", "conv": 2, "kernel": 1, "stride": 4, "gates": ["relu"], "init": "zeros"}
    config = {
        "network": [conv, {"dense": "outputs", "init": "zeros"}],
        "player": {"name": "ogd", "learning_rate": 0.01},
        "train": {"rounds": 2},
        "certify": {"windows": 1, "nash": {"c": [0]}, "hindsight": {"c": [0]}, "linear_maps": []},
    }
    lab.run(config, out=tmp_path)
    certificate = lab.certify(tmp_path)
    found, said = certificate["measures"], certificate["sentences"]
    assert found["gates"]["c"]["dead_units"] == [0, 1]
    assert found["external_regret"]["layers"]["c"]["max"] == 0
    assert found["nash_gap"]["layers"]["c"]["max_upper"] == 0
    assert found["hindsight_regret"]["layers"]["c"]["max_upper"] == 0
    assert "2 of the 2 units of c are dead" in said[0] and "collapsed" in said[1]
    assert certificate["replay_is_identical"] is True


def test_a_network_that_never_picks_a_rare_class_may_still_have_learned(tmp_path):
    np.savez(path := tmp_path / "rare.npz", x=np.ones((100, 1)), y=np.arange(100) < 10)
    data = {"path": str(path), "validation": 0, "test": 0}
    experiment = experiment_of(CONFIG | {"data": data})
    scores = [{"error": 0.1, "loss": share * entropy([0.1, 0.9])} for share in (0.9, 0.99, np.nan)]
    assert [_beats_a_constant(experiment, score) for score in scores] == [True, False, False]


def test_a_recording_over_its_budget_is_refused_before_the_run(tmp_path):
    overrides = {"train.rounds": 10**7, "certify.hindsight": "all"}
    with pytest.raises(lab.BadInput, match=r"needs \d\.\d GB.* raise certify\.budget_mb"):
        lab.run(CONFIG, overrides, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"certify.at_round": 21}, "only 20 rounds"),
        ({"certify.nash": [2]}, "certify.nash"),
        ({"certify.linear_maps": ["block0/up"]}, "certify.linear_maps: Unknown layer 'block0/up'"),
        ({"certify.maps": ["typo"]}, "certify.maps"),
        ({"certify.hindsight": "all", "certify.budget_mb": 0.001}, "certify.budget_mb"),
        ({"seed": 1}, "Start a new run"),
    ],
)
def test_bad_options_are_refused(folder, overrides, message):
    with pytest.raises(lab.BadInput, match=message):
        lab.certify(folder, overrides)


@pytest.mark.parametrize("data", [{"drift": [5, 3]}, {"drift": [3, 3]}])
def test_drift_needs_rising_rounds(data):
    with pytest.raises(lab.BadInput, match="data.drift"):
        experiment_of(CONFIG | {"data": data})


def test_a_folder_that_is_no_run_or_too_new_gets_a_clear_message(folder, tmp_path):
    result = CliRunner().invoke(app, ["certify", str(tmp_path)])
    assert result.exit_code == 2 and "is not a run folder" in " ".join(result.output.split())
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(lab.BadInput, match="no checkpoint"):
        lab.certify(copy)
    (copy / "summary.json").write_text('{"format": 999}')
    with pytest.raises(lab.BadInput, match="format 999.*Upgrade"):
        lab.certify(copy)
