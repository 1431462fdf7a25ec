"""A fault planted in one layer of a real run is named in its warnings."""

import json
import shutil

import numpy as np
import pytest

from deepgames import lab
from deepgames.lab.train.summaries import first_norms, known_movements, movement_warnings
from tests.lab.runs import experiment_of, figures_of

RATE, SGD = "network.1.player.learning_rate", {"name": "optax.sgd", "learning_rate": 0.05}
CONFIG = {
    "data": {"name": "digits"},
    "network": [
        {"dense": 16, "gates": ["relu"]},
        {"dense": 16, "gates": ["relu"], "player": dict(SGD)},
        {"dense": "outputs"},
    ],
    "player": SGD,
    "train": {"rounds": 120, "batch_size": 16, "log_every": 60, "quick_compile": True},
}
SLOW = {RATE: 0.05 / 30}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, reuse_programs):
    return lab.run(CONFIG, SLOW, out=tmp_path_factory.mktemp("faulty"))


@pytest.mark.slow
def test_a_run_names_the_layer_at_fault_and_without_the_fault_is_silent(faulty, tmp_path):
    (warning,) = faulty.summary["warnings"]
    moved = {name: own["movement"] for name, own in faulty.summary["layers"].items()}
    times = np.sqrt(moved["dense1"] * moved["dense3"]) / moved["dense2"]
    assert warning.startswith(f"Layer dense2 moved {times:.0f} times less")
    assert "a higher learning rate" in warning
    assert lab.run(CONFIG, out=tmp_path).summary["warnings"] == []


@pytest.mark.slow
def test_a_short_run_is_silent_and_when_extended_says_what_the_unbroken_one_did(faulty, tmp_path):
    short = lab.run(CONFIG, SLOW | {"train.rounds": 60}, out=tmp_path / "short")
    assert short.summary["warnings"] == []
    older = shutil.copytree(short.folder, tmp_path / "older")
    assert figures_of(lab.resume(short.folder, {"train.rounds": 120}).folder) == figures_of(
        faulty.folder
    )

    path = older / "checkpoints" / "60" / "progress" / "metadata"
    progress = json.loads(path.read_text())
    del progress["first_norms"]  # as in a checkpoint of format 1
    path.write_text(json.dumps(progress))
    summary = lab.resume(older, {"train.rounds": 120}).summary
    assert summary["warnings"] == []
    assert [own["movement"] for own in summary["layers"].values()] == [None] * 3


@pytest.mark.slow
def test_each_member_of_a_vmapped_sweep_is_judged_by_its_own_weights(tmp_path):
    results = lab.sweep(CONFIG, {RATE: [0.05, 0.05 / 30]}, seeds=2, out=tmp_path)
    assert (results["vmapped_with"] == 3).all()
    for rate, member in zip(results[RATE], results["member"], strict=True):
        said = figures_of(tmp_path / "members" / member)["warnings"]
        assert [text.partition(" moved")[0] for text in said] == ["Layer dense2"] * (rate < 0.05)


@pytest.mark.slow
def test_a_frozen_layer_is_told_that_it_did_not_move(tmp_path):
    summary = lab.run(CONFIG, {"network.1.player": {"name": "still"}}, out=tmp_path).summary
    (warning,) = summary["warnings"]
    assert warning.startswith("Layer dense2 did not move")
    assert summary["layers"]["dense2"]["movement"] == 0


@pytest.fixture(scope="module")
def experiment():
    return experiment_of(CONFIG)


def test_movement_is_unknown_if_the_redrawn_weights_are_not_those_that_it_began_with(experiment):
    def weights(value):
        return {
            name: {key: np.full(leaf.shape, value) for key, leaf in layer.items()}
            for name, layer in experiment.shapes.params.items()
        }

    def moved(first):
        recorded = first_norms(experiment, weights(2.0))
        return list(known_movements(experiment, weights(first), weights(3.0), recorded).values())

    assert moved(2.0) == pytest.approx([0.5] * 3)
    assert np.isnan(moved(2.001)).all()


def test_a_fast_layer_is_not_blamed_after_divergence_or_in_fine_tuning(experiment, monkeypatch):
    moved = {"dense1": 1.0, "dense2": 1.0, "dense3": 20.0}
    (warning,) = movement_warnings(experiment, moved, 120, "finished")
    assert warning.startswith("Layer dense3 moved 20 times further")
    assert "a lower learning rate" in warning
    assert movement_warnings(experiment, moved, 120, "diverged") == []

    monkeypatch.setattr(experiment, "origin", object())
    assert movement_warnings(experiment, moved, 120, "finished") == []
    (warning,) = movement_warnings(experiment, moved | {"dense1": 0, "dense2": 0}, 120, "finished")
    assert warning.startswith("Layers dense1, dense2 did not move")
