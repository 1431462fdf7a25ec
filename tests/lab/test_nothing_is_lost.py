"""Run folders under odd paths, moved, or changed behind the run's back."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest

from deepgames import lab
from deepgames.lab.store.checkpoints import Saving, read_checkpoint
from tests.lab.runs import checkpoint_rounds

FRAME = pd.DataFrame({"x": np.arange(40) / 8, "y": ["a"] * 20 + ["b"] * 20})
CONFIG = {
    "data": {"target": "y"},
    "network": [{"dense": "outputs"}],
    "player": {"name": "optax.sgd", "learning_rate": 0.05},
    "train": {"rounds": 4, "batch_size": 7, "log_every": 4},
}
RELEASED = Path(__file__).parents[1] / "fixtures" / "release-0.1"


@pytest.fixture(scope="module")
def original(tmp_path_factory, reuse_programs):
    return lab.run(CONFIG, data=FRAME, out=tmp_path_factory.mktemp("kept")).folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "name",
    [
        "thesis [2026]",
        "a\\b",
        "*?",
        "100% #1",
        "é 名",
        "a.__lock",
        "gs:",
        os.fsdecode(b"\xff"),
        "a\nb",
    ],
    ids=ascii,
)
def test_a_checkpoint_reads_back_under_any_legal_path(name, tmp_path):
    (folder := tmp_path / name / "run").mkdir(parents=True)
    for rounds in (1, 2):
        Saving(folder, rounds, {"w": np.arange(3.0) * rounds}, {"rounds": rounds}, None).finish()
    stored = read_checkpoint(folder)
    assert stored.arrays["w"].tolist() == [0, 2, 4] and stored.progress == {"rounds": 2}
    assert os.listdir(folder / "checkpoints") == ["2"] and os.listdir(tmp_path) == [name]


def test_arrays_that_format_1_left_unmerged_under_brackets_are_recovered(tmp_path):
    """The folder is as that release wrote it, under a path with brackets."""
    written = RELEASED.with_name("release-0.1-under-brackets")
    assert not list(written.glob("checkpoints/*/state/manifest.ocdbt"))
    with pytest.warns(UserWarning, match="no hash of preprocessing.json"):
        trained = lab.load(shutil.copytree(written, tmp_path / "thesis [2026]"))
    data = lab.load_data(name="parity", bits=5)
    rows = data.rows["test"]
    shares = trained.predict(data.x[rows])[["p(0)", "p(1)"]].to_numpy()
    loss = -np.log(shares[np.arange(len(rows)), data.y[rows]]).mean()
    assert loss == pytest.approx(trained.summary["test_loss"], rel=1e-5)


def test_the_last_checkpoint_stays_if_the_next_cannot_be_read(tmp_path, monkeypatch):
    Saving(tmp_path, 1, {"w": np.ones(2)}, {}, None).finish()
    save = ocp.CheckpointManager.save

    def save_badly(manager, step, **options):
        save(manager, step, **options)
        manager.wait_until_finished()
        (manager.directory / str(step) / "state" / "manifest.ocdbt").unlink()

    monkeypatch.setattr(ocp.CheckpointManager, "save", save_badly)
    with pytest.raises(OSError, match="Could not write a checkpoint"):
        Saving(tmp_path, 2, {"w": np.zeros(2)}, {}, None).finish()
    assert checkpoint_rounds(tmp_path) == [1]
    assert read_checkpoint(tmp_path).arrays["w"].tolist() == [1, 1]


@pytest.mark.slow
def test_a_moved_folder_goes_on_with_its_own_copy_of_the_data(folder):
    edit(folder / "config.yaml", "/data.parquet", "/gone/data.parquet")
    assert lab.run(folder / "config.yaml", out=folder.with_name("again")).summary["rounds"] == 4
    assert lab.resume(folder, {"train.rounds": 5}).summary["rounds"] == 5
    assert str(folder / "data.parquet") in (folder / "config.yaml").read_text()


@pytest.mark.slow
def test_a_moved_sweep_goes_on_and_its_members_are_certified(tmp_path):
    lab.sweep(CONFIG, seeds=2, data=FRAME, out=tmp_path / "a")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert lab.certify(moved / "members" / "0001")["at_round"] == 4
    assert lab.resume(moved, {"train.rounds": 5})["rounds"].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (FRAME.assign(x=FRAME["x"] * 128), "of column 'x' was"),
        (FRAME.assign(x=FRAME["x"] + 32), "of column 'x' was"),
        (FRAME.replace({"a": "A"}), "classes.0 was 'a', and is now 'A'"),
    ],
    ids=["rescaled", "shifted", "relabelled"],
)
@pytest.mark.parametrize("action", [lab.resume, lab.certify])
def test_a_change_that_preprocessing_hides_is_refused(action, changed, message, folder, original):
    changed.to_parquet(folder / "data.parquet")
    with pytest.raises(lab.BadInput, match=f"The data have changed.*{message}"):
        action(folder)
    assert (folder / "preprocessing.json").read_text() == (
        original / "preprocessing.json"
    ).read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate: 0.05", "learning_rate: 5.0", "player.learning_rate was 0.05"),
        ("gates: []", "gates: [tanh]", "network.0.gates"),
        ("\nseed: 0", "\nseed: 1", "seed was 0"),
        ("error: cross_entropy", "error: squared", "error was 'cross_entropy'"),
    ],
)
@pytest.mark.parametrize("action", [lab.certify, lab.load])
def test_an_edited_config_is_refused(action, old, new, message, folder):
    (folder / "config.yaml").write_text("\n" + (folder / "config.yaml").read_text())
    edit(folder / "config.yaml", old, new)
    with pytest.raises(lab.BadInput, match=message):
        action(folder)


def test_an_edited_preprocessing_is_refused(folder):
    known = json.loads((folder / "preprocessing.json").read_text())
    (folder / "preprocessing.json").write_text(json.dumps(known | {"classes": ["b", "a"]}))
    with pytest.raises(lab.BadInput, match="preprocessing.json has been edited"):
        lab.load(folder)
