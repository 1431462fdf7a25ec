"""Whole runs. Softmax regression from zero weights is simple enough to replay in NumPy."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

from deepgames import lab
from tests.lab.runs import experiment_of

SCHEDULE = {"name": "optax.cosine_decay_schedule", "init_value": 0.1, "decay_steps": "rounds"}
CONFIG = {
    "data": {"name": "digits"},
    "network": [{"dense": "outputs", "init": "zeros"}],
    "player": {"name": "ogd", "learning_rate": SCHEDULE},
    "within": {"name": "box", "bound": 0.5},
    # 259 rounds an epoch: more than one chunk, and the last round has four examples.
    "train": {"epochs": 2, "batch_size": 5, "log_every": 300},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return lab.run(CONFIG, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def experiment():
    return experiment_of(CONFIG)


@pytest.fixture(scope="module")
def replay(experiment):
    x, y = (
        np.c_[experiment.source.resident[0].reshape(1797, 64), np.ones(1797)],
        experiment.source.resident[1],
    )
    w, total, played, losses = np.zeros((65, 10)), 0, 0, []
    for t, rows in enumerate(experiment.rows_for(0, 518)):
        rows = rows[rows >= 0]
        losses += list(-log_softmax(x[rows] @ w, 1)[np.arange(len(rows)), y[rows]])
        g = x[rows].T @ (softmax(x[rows] @ w, 1) - np.eye(10)[y[rows]]) / len(rows)
        total, played = total + g, played + (g * w).sum(0)
        w = np.clip(w - 0.05 * (1 + np.cos(np.pi * t / 518)) * g, -0.5, 0.5)
    regret = (played + 0.5 * np.abs(total).sum(0)) / 518
    return {"w": w, "logits": x @ w, "losses": np.array(losses), "regret": regret}


def test_each_epoch_plays_every_training_example_once_in_a_new_order(experiment):
    epochs = experiment.rows_for(0, 518).reshape(2, -1)
    for order in epochs:
        assert sorted(order[order >= 0]) == sorted(experiment.source.splits["train"])
    assert (epochs[0] != epochs[1]).any()
    other_seed = experiment_of(CONFIG, {"seed": 1})
    assert (other_seed.rows_for(0, 259).ravel() != epochs[0]).any()


def test_the_summary_has_the_replays_figures(run, experiment, replay):
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary == run.summary
    assert (summary["format"], summary["status"], summary["rounds"]) == (3, "finished", 518)
    expected = {
        "online_loss": replay["losses"].mean(),
        "max_regret": replay["regret"].max(),
        "zero_weights": np.mean(replay["w"] == 0),
        "dead_units": 0,
    }
    for part in ("validation", "test"):
        rows = experiment.source.splits[part]
        logits, y = replay["logits"][rows], experiment.source.resident[1][rows]
        expected[f"{part}_loss"] = -log_softmax(logits, 1)[np.arange(len(y)), y].mean()
        expected[f"{part}_error"] = np.mean(logits.argmax(1) != y)
    assert {key: summary[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert {"compile_seconds", "train_seconds", "versions", "device"} <= set(summary)


def test_the_tables_have_the_replays_figures(run, replay):
    units, metrics = (pd.read_csv(run.folder / f"{name}.csv") for name in ("units", "metrics"))
    assert units["unit"].tolist() == list(range(10))
    np.testing.assert_allclose(units["regret"], replay["regret"], rtol=1e-4)
    assert (units["regret"] <= units["bound"]).all()
    assert metrics[["round", "examples"]].to_numpy().tolist() == [[300, 1499], [518, 2 * 1294]]
    windows = [part.mean() for part in np.split(replay["losses"], [1499])]
    np.testing.assert_allclose(metrics["loss"], windows, rtol=1e-4)


def test_the_checkpoint_has_the_last_weights(run, replay):
    layer = lab.load(run.folder, checkpoint=518).variables["params"]["dense1"]
    np.testing.assert_allclose(np.vstack([layer["kernel"], layer["bias"]]), replay["w"], atol=1e-5)


def test_the_saved_config_is_complete(run, experiment):
    assert experiment_of(run.folder / "config.yaml").config == experiment.config


@pytest.mark.parametrize("name", ["mnist-rm", "mnist-adam"])
def test_the_mnist_presets_build_on_data_from_a_path(name, idx_folder):
    state = experiment_of(name, {"data.path": str(idx_folder)}).check()
    kernels = [layer["kernel"].shape for layer in state.params.values()]
    assert kernels == [(4, 256), (256, 256), (256, 10)]
