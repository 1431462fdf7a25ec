"""Nothing rests on bits that repeat. Here they do not, as on a GPU."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

from deepgames import lab
from deepgames.lab.train.engine import Engine
from tests.lab.runs import assert_same_run, stored_state

pytestmark = pytest.mark.slow

CONFIG = {
    "data": {"name": "parity", "bits": 5},
    "network": [{"name": "out", "dense": "outputs"}],
    "player": {"name": "ogd", "learning_rate": 0.1},
    "within": {"name": "box", "bound": 2.0},
    "train": {"rounds": 20, "batch_size": 4, "log_every": 10},
    "certify": {"windows": 2, "nash": {}, "linear_maps": []},
}


def disturb(patch, factor):
    """After each chunk of training, weights are multiplied by `factor(first, stop)`."""
    call = Engine._call

    def disturbed(engine, function, own, *shared, **options):
        if function != engine._chunk:
            return call(engine, function, own, *shared, **options)
        first = own[0].rounds.item()
        state, losses, finite = call(engine, function, own, *shared, **options)
        scale = np.float32(factor(first, state.rounds.item()))
        params = jax.tree.map(lambda w: w * scale, state.params)
        return state.replace(params=params), losses, finite & np.isfinite(scale)

    patch.setattr(Engine, "_call", disturbed)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, reuse_programs):
    return lab.run(CONFIG, out=tmp_path_factory.mktemp("plain")).folder


def test_a_divergence_that_does_not_come_again_is_none(plain, tmp_path, monkeypatch):
    chunks = itertools.count()
    disturb(monkeypatch, lambda *_: np.nan if next(chunks) == 1 else 1)
    assert lab.run(CONFIG, out=tmp_path).summary["status"] == "finished"
    assert next(chunks) > 2
    assert_same_run(tmp_path, plain)


@pytest.mark.parametrize("later", [12, 19], ids=["sooner", "later"])
def test_a_divergence_that_moves_is_blamed_on_a_round_that_did_break(
    later, plain, tmp_path, monkeypatch
):
    breaking = [16]

    def factor(first, stop):
        if not first < breaking[-1] <= stop:
            return 1
        breaking.append(later)
        return np.nan

    with monkeypatch.context() as patch:
        disturb(patch, factor)
        summary = lab.run(CONFIG, out=tmp_path / "run").summary
    assert (summary["status"], summary["diverged_at_round"]) == ("diverged", later)
    short = lab.run(CONFIG, {"train.rounds": later - 1}, out=tmp_path / "short")
    np.testing.assert_equal(stored_state(tmp_path / "run"), stored_state(short.folder))
    assert summary["online_loss"] == short.summary["online_loss"]


def disturbed_run(folder, monkeypatch, factor):
    changes = {"train.checkpoint_seconds": 0, "train.keep_last": 2}
    with monkeypatch.context() as patch:
        disturb(patch, lambda *_: factor)
        lab.run(CONFIG, changes, out=folder)
    return pd.read_csv(folder / "metrics.csv").set_index("round")


def test_a_replay_that_differs_by_rounding_is_used(plain, tmp_path, monkeypatch):
    disturbed_run(tmp_path, monkeypatch, 1 + 1e-6)
    for changes in ({}, {"certify.at_round": 15}):
        found, exact = (lab.certify(folder, changes) for folder in (tmp_path, plain))
        assert (found["replay_is_identical"], exact["replay_is_identical"]) == (False, True)
        assert 0 < found["replay_difference"] < 1e-4
        for key in ("could_have_saved_at_least", "could_have_saved", "train_loss"):
            assert found["headline"][key] == pytest.approx(exact["headline"][key], rel=1e-3)


def test_a_replay_that_strays_gives_no_figure(plain, tmp_path, monkeypatch):
    logged = disturbed_run(tmp_path, monkeypatch, 1.05)  # as if training had magnified rounding
    for rounds in (10, 20):
        found = lab.certify(tmp_path, {"certify.at_round": rounds})
        assert found["replay_difference"] > 0.01 and "was not used" in str(found["warnings"])
        assert found["headline"]["could_have_saved_at_least"] is None
        assert "window_regret" not in found["measures"]
        regret = found["measures"]["equilibrium"]["coarse"]
        assert regret == pytest.approx(logged["max_regret"][rounds], rel=1e-5)
    with pytest.raises(lab.BadInput, match="are not the run's.*has a checkpoint: 10, 20"):
        lab.certify(tmp_path, {"certify.at_round": 15})
