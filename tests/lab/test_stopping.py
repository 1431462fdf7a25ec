"""Early stopping, kept checkpoints and accumulation, against gradient descent in NumPy."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from deepgames import lab
from deepgames.lab.train.recorder import Recorder
from tests.lab.runs import assert_same_run, checkpoint_rounds

# The weight goes from 0 towards 1. It passes the validation data's 0.5, and then only gets worse.
X = np.array([[1.0], [-1.0]] * 2, np.float32)
DATA = {"x_train": X, "y_train": X[:, 0]}
DATA |= {"x_validation": X, "y_validation": X[:, 0] / 2, "x_test": X, "y_test": X[:, 0] / 4}
CONFIG = {
    "data": {"task": "regression"},
    "network": [{"dense": "outputs", "init": "zeros", "bias": False}],
    "player": {"name": "optax.sgd", "learning_rate": 0.06},
    "train": {"rounds": 40, "batch_size": 4, "log_every": 2, "patience": 2, "keep_best": True},
}


def weight(rounds, rate=0.06):
    return 1 - (1 - 2 * rate) ** rounds


def best_round(rate):
    return min(range(2, 41, 2), key=lambda rounds: abs(weight(rounds, rate) - 0.5))


class Killed(BaseException):
    pass


def kill_after_checkpoint(patch, rounds):
    def checkpoint(recorder, state, save=Recorder.checkpoint):
        save(recorder, state)
        if recorder.progress.rounds == rounds:
            raise Killed

    patch.setattr(Recorder, "checkpoint", checkpoint)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, reuse_programs):
    return lab.run(CONFIG, data=DATA, out=tmp_path_factory.mktemp("stopped"))


@pytest.mark.slow
def test_it_stops_and_says_which_weights_each_figure_is_of(stopped):
    assert best_round(0.06) == 6 and stopped.summary["status"] == "finished"
    wanted = {
        "rounds": 10,
        "stopped_at_round": 10,
        "best_round": 6,
        "validation_loss": (weight(10) - 0.5) ** 2,
        "test_loss": (weight(10) - 0.25) ** 2,
        "best_validation_loss": (weight(6) - 0.5) ** 2,
        "best_test_loss": (weight(6) - 0.25) ** 2,
    }
    assert {key: stopped.summary[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
    assert "round 6's for 2 row(s)" in stopped.summary["stopped_because"]
    assert checkpoint_rounds(stopped.folder) == [6, 10]
    assert lab.resume(stopped.folder, {"train.rounds": 50}).summary == stopped.summary


@pytest.mark.slow
@pytest.mark.parametrize(("which", "rounds"), [("best", 6), ("last", 10), ("6", 6)])
def test_predict_and_export_use_the_checkpoint_that_is_asked_for(which, rounds, stopped, tmp_path):
    predicted = lab.load(stopped.folder, checkpoint=which).predict(X[:1])["prediction"]
    (kernel,) = load_file(lab.export(stopped.folder, tmp_path / "w", checkpoint=which)).values()
    assert [predicted.item(), kernel.item()] == pytest.approx([weight(rounds)] * 2, rel=1e-5)
    with pytest.raises(lab.BadInput, match="no checkpoint 8.*kept: 6, 10"):
        lab.load(stopped.folder, checkpoint=8)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [8, 10], ids=["losing patience", "out of patience"])
def test_a_killed_run_stops_where_an_unbroken_one_does(rounds, stopped, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after_checkpoint(patch, rounds)
        lab.run(CONFIG, {"train.checkpoint_seconds": 0}, data=DATA, out=tmp_path / "run")
    (kernel,) = load_file(lab.export(tmp_path / "run", tmp_path / "w", checkpoint="best")).values()
    assert kernel.item() == pytest.approx(weight(6), rel=1e-5)
    assert_same_run(lab.resume(tmp_path / "run").folder, stopped.folder)


@pytest.mark.slow
def test_the_closing_row_may_be_the_best_but_not_once_the_run_is_longer(stopped, tmp_path):
    short = lab.run(CONFIG, {"train.rounds": 5, "train.keep_last": 3}, data=DATA, out=tmp_path)
    assert (short.summary["best_round"], short.summary["stopped_at_round"]) == (5, None)
    assert checkpoint_rounds(tmp_path) == [2, 4, 5]
    assert lab.load(tmp_path, checkpoint="best").predict(X[:1]).iloc[0, 0] == pytest.approx(
        weight(5), rel=1e-5
    )
    assert lab.resume(tmp_path, {"train.rounds": 9}).summary["stopped_at_round"] is None
    assert_same_run(lab.resume(tmp_path, {"train.rounds": 40}).folder, stopped.folder)
    assert checkpoint_rounds(tmp_path) == [6, 9, 10]


@pytest.mark.slow
def test_each_member_of_a_killed_sweep_stops_in_its_own_round(stopped, tmp_path, monkeypatch):
    rates = [0.15, 0.04, 0.06]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after_checkpoint(patch, 8)
        changes = {"train.checkpoint_seconds": 0, "train.accumulate": 2}
        lab.sweep(
            CONFIG, {"player.learning_rate": rates}, overrides=changes, data=DATA, out=tmp_path
        )
    results = lab.resume(tmp_path, {"train.checkpoint_seconds": 1000})
    assert results["vmapped_with"].tolist() == [2, 2, 2]
    for rate, row in zip(rates, results.itertuples(), strict=True):
        best = best_round(rate)
        assert (row.status, row.best_round, row.rounds) == ("finished", best, best + 4)
        assert [row.best_test_loss, row.test_loss] == pytest.approx(
            [(weight(rounds, rate) - 0.25) ** 2 for rounds in (best, best + 4)], rel=1e-4
        )
        folder = tmp_path / "members" / row.member
        assert checkpoint_rounds(folder) == [best, best + 4]
        assert pd.read_csv(folder / "metrics.csv")["round"].tolist() == [*range(2, best + 5, 2)]
    certificate = lab.certify(tmp_path / "members" / "0002", {"certify.nash": {}})
    assert certificate["headline"]["could_have_saved_at_least"] is not None  # though it accumulates
    assert "best, which are those of round 6" in str(certificate["warnings"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.validation": 0.0}, "train.patience goes by.*data.validation"),
        ({"data.validation": 0.0, "train.patience": None}, "train.keep_best goes by"),
        ({"train.keep_last": 0}, "train.keep_last"),
        ({"train.accumulate": 3}, "train.accumulate is 3.*train.batch_size, 4"),
        ({"train.accumulate": 7, "train.batch_size": 7000}, "does not divide the .* examples"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(changes, message, tmp_path):
    with pytest.raises(lab.BadInput, match=message):
        lab.run(CONFIG | {"data": {"name": "parity", "bits": 4}}, changes, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
