"""A whole layer's move, in linear regression, where least squares says what it can save."""

import numpy as np
import pytest

from deepgames import lab
from tests.analysis.solves import columns, with_ones

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Objects have no hash"),
    pytest.mark.usefixtures("reuse_programs"),
]

CONFIG = {
    "data": {"validation": 0, "scale": False},
    "network": [{"name": "out", "dense": "outputs", "init": "zeros"}],
    "error": "squared",
    "player": {"name": "ogd", "learning_rate": 0.1},
    "certify": {"replay": False},
}


def certified(folder, examples, inputs, outputs, signal, changes, outlier=None):
    """The certificate, the training loss, and what the best weights would take off it."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(examples, inputs)).astype("float32")
    y = signal * x @ rng.choice([-1, 1], (inputs, outputs)) + rng.normal(size=(examples, outputs))
    y = y.astype("float32")
    if outlier is not None:
        x[outlier], y[outlier] = 40, 0
    data = {"x_train": x, "y_train": y, "x_test": x[:4], "y_test": y[:4]}
    lab.run(CONFIG, {"train.batch_size": examples} | changes, data=data, out=folder)
    played = columns(lab.load(folder).variables["params"]["out"])
    best = np.linalg.lstsq(with_ones(x), y)[0]
    loss, least = (np.square(with_ones(x) @ w - y).sum(axis=1).mean() for w in (played, best))
    return lab.certify(folder), loss, loss - least


def test_a_layer_saves_what_no_unit_can(tmp_path):
    certificate, loss, most = certified(tmp_path, 3000, 4, 40, 0.15, {"train.rounds": 2})
    found = certificate["headline"]
    assert found["could_save_now"] < 0.01 * loss < most
    assert (found["verdict"], found["layer"]) == ("not settled", "out")
    low, high = found["layer_could_save_interval"]
    assert 0.75 * most < found["layer_could_save"] < high and low < most
    assert certificate["sentences"][-4].startswith("Not settled: layer out, moving alone, saves")


def test_a_layer_keeps_to_its_set_and_a_proof_says_for_which_moves(tmp_path):
    changes = {"train.rounds": 30, "within": {"name": "box", "bound": 0.3}}
    certificate, loss, outside = certified(tmp_path, 3000, 4, 40, 0.6, changes)
    found = certificate["headline"]
    assert found["layer_could_save"] < 0.001 * loss and outside > 0.2 * loss
    assert (found["verdict"], found["settled"]) == ("settled", True)
    assert "single units" in certificate["sentences"][0] and "box" in certificate["sentences"][0]


def test_fitting_the_noise_of_a_few_examples_is_no_saving(tmp_path):
    changes = {"train.rounds": 1, "player.learning_rate": 1e-6}
    certificate, loss, by_rote = certified(tmp_path, 60, 30, 40, 0.0, changes)
    assert by_rote > 0.4 * loss and certificate["headline"]["layer_could_save_interval"][0] < 0


def test_a_move_that_harms_one_rare_example_does_not_unsettle_the_best_weights(tmp_path):
    """The outlier is neither searched nor scored, and those that are would gain by a move."""
    outlier = np.random.default_rng(0).choice(300, 300, replace=False)[110]
    changes = {"train.rounds": 60, "train.log_every": 60, "within": {"name": "box", "bound": 2}}
    certificate, loss, most = certified(tmp_path, 300, 1, 1, 3.0, changes, outlier)
    found = certificate["headline"]
    assert found["layer_could_save"] <= most < 1e-6 * loss and found["verdict"] == "settled"


def test_a_move_saves_no_more_mistakes_than_were_made(tmp_path):
    """That error is linear, so a layer with no set could take it as far below 0 as it liked."""
    x, y = np.ones((24, 1), "float32"), np.arange(24) % 2
    data = {"x_train": x, "y_train": y, "x_test": x[:4], "y_test": y[:4]}
    changes = {"error": "mistake", "player": "still", "train.rounds": 1, "certify.nash": {}}
    lab.run(CONFIG, changes, data=data, out=tmp_path)
    found = lab.certify(tmp_path)["headline"]
    assert found["layer_could_save"] == found["train_loss"] == 1
