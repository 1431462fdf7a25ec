"""A sweep's members are the runs that they stand for, however they are grouped or stopped."""

import collections
import json

import jax
import numpy as np
import pandas as pd
import pytest

from deepgames import lab
from deepgames.lab.config.loading import parse_overrides
from deepgames.lab.train import grouping
from deepgames.lab.train.grouping import families
from deepgames.lab.train.recorder import Recorder
from tests.lab.runs import assert_same_run, checkpoint_rounds, experiment_of

pytestmark = pytest.mark.slow

CONFIG = {
    "data": {"name": "regimes", "examples": 60},
    "network": [{"dense": 4, "gates": ["relu", {"dropout": 0.1}]}, {"dense": "outputs"}],
    "player": {"name": "ogd", "learning_rate": 0.01},
    "train": {"rounds": 12, "batch_size": 8, "log_every": 4, "checkpoint_seconds": 1000},
}
GRID = {"player.learning_rate": [0.01, 1e9, 0.05]}


def member(folder, index):
    return folder / f"members/{index:04}"


@pytest.fixture(scope="module")
def swept(tmp_path_factory, reuse_programs):
    """The folder, the results, and how often each of the engine's programs was compiled."""
    folder, compiled, compile_ = tmp_path_factory.mktemp("sweep"), [], jax.stages.Lowered.compile

    def counting(lowered, *options):
        compiled.append(str(lowered.args_info))
        return compile_(lowered, *options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", counting)
        results = lab.sweep(CONFIG, GRID, seeds=2, out=folder)
    return folder, results, collections.Counter(compiled)


def test_the_results_have_a_row_a_member_from_one_compilation(swept):
    folder, results, compiled = swept
    saved = pd.read_csv(folder / "results.csv")
    assert saved[[*GRID, "seed"]].to_numpy().tolist() == [
        [rate, seed] for rate in GRID["player.learning_rate"] for seed in (0, 1)
    ]
    np.testing.assert_allclose(saved["test_loss"], results["test_loss"])
    assert set(results["vmapped_with"]) == {5}
    assert set(compiled.values()) == {1}


def test_a_member_beside_diverged_ones_equals_its_single_run(swept, tmp_path):
    folder, results, _ = swept
    assert results["status"].tolist() == ["finished"] * 2 + ["diverged"] * 2 + ["finished"] * 2
    assert (results["rounds"][2:4] < 12).all()
    single = lab.run(CONFIG, {"player.learning_rate": 0.05, "seed": 1}, out=tmp_path)
    assert_same_run(member(folder, 5), single.folder, exactly=False)
    assert results["test_loss"][5] == pytest.approx(single.summary["test_loss"], rel=1e-5)


def test_a_sweep_killed_between_its_members_checkpoints_resumes_exactly(
    swept, tmp_path, monkeypatch
):
    class Killed(BaseException):
        pass

    def checkpoint(recorder, state, save=Recorder.checkpoint):
        if recorder.progress.rounds == 8 and recorder.folder.name == "0001":
            raise Killed
        save(recorder, state)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Recorder, "checkpoint", checkpoint)
        lab.sweep(CONFIG, GRID, seeds=2, overrides={"train.checkpoint_seconds": 0}, out=tmp_path)
    assert [checkpoint_rounds(member(tmp_path, i)) for i in (0, 1)] == [[8], [4]]
    results = lab.resume(tmp_path, {"train.checkpoint_seconds": 1000})
    for index in range(6):
        assert_same_run(member(tmp_path, index), member(swept[0], index))
    assert results["status"].tolist() == swept[1]["status"].tolist()


def test_little_memory_makes_small_groups_with_the_same_results(swept, tmp_path, monkeypatch):
    pair = [experiment_of(CONFIG, {"player.learning_rate": rate}) for rate in (0.01, 0.02)]
    needed, _ = grouping._need(grouping.fitted(families(pair)[0], pair)[0])
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", str(1.01 * needed / 1e9))
    grid = {"player.learning_rate": [0.01, 0.02, 0.05]}
    assert lab.sweep(CONFIG, grid, out=tmp_path)["vmapped_with"].tolist() == [1, 1, 1]
    for here, there in [(0, 0), (2, 4)]:
        assert_same_run(member(tmp_path, here), member(swept[0], there), exactly=False)


@pytest.mark.parametrize(
    ("key", "values", "traced"),
    [
        ("network.0.gates.1.dropout", [0.1, 0.3], True),
        ("penalty.l2", [0.0, 0.1], True),
        ("network.0.dense", [4, 5], False),
        ("network.0.gates.0", [{"maxout": 2}, {"maxout": 4}], False),
    ],
)
def test_numbers_are_traced_and_structures_run_in_turn(key, values, traced):
    found = families([experiment_of(CONFIG, {key: value}) for value in values])
    expected = [([tuple(key.split("."))], [[0, 1]])] if traced else [([], [[0]]), ([], [[1]])]
    assert [(family.traced, [family.members]) for family in found] == expected


def test_the_best_is_chosen_on_validation_among_settings_that_all_finished(swept):
    results = swept[1].assign(
        status=["finished"] * 3 + ["diverged"] + ["finished"] * 2,
        validation_loss=[3, 5, 0, 0, 1, 3],
        test_loss=[0, 0, 0, 0, 9, 9],
    )
    table = lab.summarise(results)
    assert table["best"].tolist() == [False, False, True]
    assert table["validation_loss"].tolist() == [4, 0, 2]
    assert table["validation_loss_ci"][0] == pytest.approx(12.706, abs=1e-3)  # Student's t, 1 df


@pytest.mark.parametrize(
    ("words", "seeds", "message"),
    [
        (["player.learning_rate=0.1,0.1"], 1, "listed twice"),
        (["player.learning_rate=1,1.0"], 1, "listed twice"),
        (["player.learning_rate=0.1,-1"], 1, "player.learning_rate.*above 0"),
        (["seed=1,2"], 2, "--seeds"),
        (["penalty.l1=1,2"], 6000, "12,000 members"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(words, seeds, message, tmp_path):
    with pytest.raises(lab.BadInput, match=message):
        lab.sweep(CONFIG, parse_overrides(words, grid=True), seeds=seeds, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_resuming_a_finished_sweep_changes_nothing(swept):
    folder, results, _ = swept
    manifest = json.loads((folder / "sweep.json").read_text())
    pd.testing.assert_frame_equal(lab.resume(folder), results)
    assert json.loads((folder / "sweep.json").read_text()) == manifest


@pytest.mark.parametrize(("swept_key", "other"), [("epochs", "rounds"), ("rounds", "epochs")])
def test_a_sweep_of_lengths_cannot_be_extended_to_one_length(swept_key, other, tmp_path):
    """Its rows would still be labelled with the lengths that were swept."""
    members = [{"swept": {f"train.{swept_key}": n}, "config": CONFIG} for n in (1, 2)]
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 3, "members": members}))
    with pytest.raises(lab.BadInput, match=f"train.{other}: changing it"):
        lab.resume(tmp_path, {f"train.{other}": 30})


def test_a_sweep_that_is_taken_for_a_run_points_to_its_members(swept):
    with pytest.raises(lab.BadInput, match=r"is a sweep.*members.0000"):
        lab.load(swept[0])
