"""Memory limits: whose they are, and what XLA says that a run needs."""

import types

import equinox
import jax
import numpy as np
import psutil
import pytest

from deepgames import lab
from deepgames.lab.train.grouping import families, fitted
from deepgames.units import memory
from tests.lab.runs import experiment_of

# Its state is under 1 MB, but a batch's activations are 10 MB a copy.
CONFIG = {
    "data": {"name": "regimes", "examples": 2000},
    "network": [{"dense": 2000, "gates": ["tanh"]}, {"dense": "outputs"}],
    "player": {"name": "ogd", "learning_rate": 0.01},
    "train": {"rounds": 1, "batch_size": 1250},
}


def eight_gpus(monkeypatch, size):
    gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": size})
    monkeypatch.setattr(
        memory,
        "jax",
        types.SimpleNamespace(
            local_devices=lambda: [gpu] * 8, device_count=lambda: 8, tree=jax.tree
        ),
    )


def test_gpus_are_added_up_only_for_what_may_be_sharded_and_never_limit_a_file(monkeypatch):
    eight_gpus(monkeypatch, 1000)
    memory.require_memory("A table", 5000, 1, "")
    memory.require_device_memory("A state", 5000, 1, "", may_be_sharded=True)
    with pytest.raises(ValueError, match="A state needs"):
        memory.require_device_memory("A state", 5000, 1, "")


@pytest.mark.slow
def test_a_run_whose_activations_do_not_fit_is_refused_and_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "0.01")
    with pytest.raises(lab.BadInput, match=r"needs \d\d\.\d+ MB.*compiled step.*train.batch_size"):
        lab.run(CONFIG, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_nor_does_a_series_of_races(tmp_path, monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "0.01")
    fixed = {"race.ranges": {"player.learning_rate": None}}
    with pytest.raises(lab.BadInput, match="compiled step"):
        lab.race(CONFIG, "still", over={"seed": [0]}, overrides=fixed, out=tmp_path / "race")
    assert not (tmp_path / "race").exists()


@pytest.mark.slow
def test_a_sweep_is_cut_into_groups_that_fit_one_gpu_of_eight(monkeypatch):
    members = [experiment_of(CONFIG, {"seed": seed}) for seed in range(6)]
    (family,) = families(members)
    engine, together = fitted(family, members)
    eight_gpus(monkeypatch, limit := engine.device_bytes() * 3 // 5)
    engine, apart = fitted(family, members)
    assert (together, apart) == ([[0, 1, 2, 3, 4, 5]], [[0, 1, 2], [3, 4, 5]])
    assert engine.device_bytes() <= limit


@pytest.mark.parametrize(
    ("gigabytes", "changes", "said"),
    [
        (2, {"model.depth": 100_000}, "needs 19.9 GB"),
        (1e6, {"model.depth": 100_000}, "hours to compile"),
        (2, {"data.vocabulary": 2_000_000_000}, "needs 1,032.0 GB"),
    ],
)
def test_a_huge_model_is_refused_from_its_shapes(gigabytes, changes, said, tmp_path, monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", str(gigabytes))
    np.save(path := tmp_path / "ids.npy", np.arange(5000) % 300)
    with pytest.raises(lab.BadInput, match=said):
        lab.run("text", {"data.path": str(path), "data.vocabulary": 300} | changes)


def test_a_model_that_comes_with_its_weights_is_refused_before_it_is_made():
    def huge(key):
        return equinox.nn.Linear(10**7, 10**7, key=key)

    with pytest.raises(lab.BadInput, match="model: One copy of it needs 400,000.0 GB"):
        lab.run({"player": "still"}, model=huge)


def test_ulimit_counts(monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, kind: (123456, -1))
    assert memory.host_memory() == 123456
