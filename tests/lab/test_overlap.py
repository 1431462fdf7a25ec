"""The host keeps the device busy, and asks it for little memory."""

import threading

import jax
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree

from deepgames import lab
from deepgames.lab.store import checkpoints
from deepgames.lab.train.engine import Engine, evaluation_size
from tests.lab.runs import assert_same_run, checkpoint_rounds, experiment_of

CONFIG = {
    "data": {"name": "regimes", "examples": 200},
    "network": [{"dense": "outputs"}],
    "player": {"name": "optax.sgd", "learning_rate": 0.01},
    "train": {"rounds": 8, "batch_size": 4, "log_every": 4},
}


def test_the_state_is_donated_and_one_chunk_is_sent_ahead(monkeypatch):
    engine, events = Engine(experiment_of(CONFIG)), []
    piece = engine.feed.piece
    monkeypatch.setattr(engine.feed, "piece", lambda *own: events.append("sent") or piece(*own))
    before = engine.start()
    after, losses, _ = engine.play(before, 0, 8, 2, lambda *_: events.append("read") or 0)
    assert events == ["sent", "sent", "read", "read"]
    assert after.rounds == len(losses) == 4
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((before.params, before.links)))


def test_evaluation_takes_one_part_of_a_batch_unless_examples_are_small(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(400_000, dtype=np.uint16))
    changes = {
        "data": {"path": str(tmp_path / "tokens.npy"), "format": "text", "vocabulary": 2**16},
        "data.context": 1024,
        "model": {"name": "transformer", "width": 4, "depth": 1, "heads": 1},
        "train": {"batch_size": 32, "accumulate": 4},
    }
    assert evaluation_size(experiment_of("text", changes)) == 8
    assert evaluation_size(experiment_of("digits")) == 250


@pytest.mark.slow
def test_rounds_are_played_while_a_checkpoint_is_checked(tmp_path, monkeypatch, reuse_programs):
    plain = lab.run(CONFIG, out=tmp_path / "plain").folder
    folder, read, played_on = tmp_path / "run", checkpoints._read, threading.Event()
    kept = []

    def slow_read(*arguments):
        assert played_on.wait(60)
        kept.append(checkpoint_rounds(folder))
        return read(*arguments)

    monkeypatch.setattr(checkpoints, "_read", slow_read)
    lab.run(
        CONFIG,
        {"train.checkpoint_seconds": 0},
        out=folder,
        on_progress=lambda rounds, *_: rounds == 8 and played_on.set(),
    )
    assert kept == [[4], [4, 8]] and checkpoint_rounds(folder) == [8]
    assert sorted(path.stem for path in folder.glob("history/*")) == ["4", "8", "weights"]
    assert_same_run(folder, plain)


@pytest.mark.slow
def test_a_run_keeps_its_kind_of_random_key(tmp_path):
    config = CONFIG | {"network": [{"dense": 4, "gates": [{"dropout": 0.5}]}, {"dense": "outputs"}]}
    with jax.default_prng_impl("rbg"):
        lab.run(config, out=tmp_path / "whole")
        lab.run(config, {"train.rounds": 4}, out=tmp_path / "halves")
        assert lab.resume(tmp_path / "halves", {"train.rounds": 8}).summary["rounds"] == 8
    assert_same_run(tmp_path / "halves", tmp_path / "whole")
    with jax.default_prng_impl("unsafe_rbg"), pytest.raises(lab.BadInput, match="has a key<rbg>"):
        lab.resume(tmp_path / "halves", {"train.rounds": 9})


@pytest.mark.slow
def test_a_row_of_layers_has_the_norms_of_its_own_round(tmp_path):
    def weights_after(rounds):
        run = lab.run(CONFIG, {"train.rounds": rounds}, out=tmp_path / str(rounds))
        return ravel_pytree(lab.load(run.folder).variables["params"])[0]

    before, after = weights_after(5), weights_after(6)
    rows = pd.read_csv(tmp_path / "6/layers.csv")
    assert rows["round"].tolist() == [4, 6]
    np.testing.assert_allclose(rows["step_norm"][1], np.linalg.norm(after - before), rtol=1e-5)
    np.testing.assert_allclose(rows["weight_norm"][1], np.linalg.norm(before), rtol=1e-5)
    np.testing.assert_allclose(rows["step_norm"] / rows["gradient_norm"], 0.01, rtol=1e-3)
