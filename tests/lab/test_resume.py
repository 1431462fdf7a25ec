"""Whatever stops a run, resuming gives the unbroken run, to the bit."""

import contextlib
import errno
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
import yaml

from deepgames import lab
from tests.lab.runs import assert_same_run, checkpoint_rounds, figures_of, stored_state

pytestmark = pytest.mark.slow

MONITOR = {"name": "softmax_policy", "player": {"name": "ogd", "learning_rate": 0.01}}
CONFIG = {
    "network": [
        {
            "dense": 4,
            "gates": [{"adaptive_maxout": {"k": 2, "monitor": MONITOR}}, {"dropout": 0.2}],
        },
        {"dense": "outputs"},
    ],
    "player": {"name": "optax.sgd", "learning_rate": 0.01, "momentum": 0.5},
    "train": {"epochs": 3, "batch_size": 4, "log_every": 7},  # 11 rounds an epoch, the last padded
}


@pytest.fixture(scope="module")
def config(tmp_path_factory, reuse_programs):
    folder = tmp_path_factory.mktemp("inputs")
    x = np.random.RandomState(0).normal(size=(60, 3))
    np.savez(folder / "data.npz", x=x, y=x[:, 0] > 0)
    data = {"path": str(folder / "data.npz")}
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG | {"data": data}))
    return folder / "config.yaml"


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    return lab.run(config, out=tmp_path_factory.mktemp("finished")).folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def logged_rounds(folder):
    path = folder / "metrics.csv"
    return 7 * (path.read_text().count("\n") - 1) if path.exists() else 0


def test_signals_and_kills_lose_nothing(config, reuse_programs, tmp_path):
    folder = tmp_path / "broken"

    @contextlib.contextmanager
    def running(*words, until):
        command = [sys.executable, "-m", "deepgames.cli", *map(str, words)]
        with subprocess.Popen(command, env=reuse_programs, stderr=subprocess.PIPE) as process:
            try:
                while not until():
                    assert process.poll() is None, process.stderr.read().decode()
                    time.sleep(0.01)
                yield process
            finally:
                process.kill()

    def assert_stops_cleanly(process, number):
        process.send_signal(number)
        assert b"To carry on: deepgames resume" in process.communicate()[1]
        summary = figures_of(folder)
        assert (process.returncode, summary["status"]) == (1, "interrupted")
        assert checkpoint_rounds(folder) == [summary["rounds"]]
        return summary["rounds"]

    def is_past(rounds):
        return lambda: logged_rounds(folder) > rounds

    endless = "run", config, "train.epochs=1000000", "--out", folder
    with running(*endless, until=is_past(7)) as process:
        with pytest.raises(lab.BadInput, match="Another process is writing"):
            lab.resume(folder)
        saved = assert_stops_cleanly(process, signal.SIGINT)
    with running("resume", folder, until=is_past(saved + 7)) as process:
        saved = assert_stops_cleanly(process, signal.SIGTERM)

    def has_rows_past_a_periodic_checkpoint():
        return saved < max(checkpoint_rounds(folder), default=0) < logged_rounds(folder)

    periodic = "resume", folder, "train.checkpoint_seconds=0.2"
    with running(*periodic, until=has_rows_past_a_periodic_checkpoint):
        pass  # which ends in SIGKILL
    length = {"train.rounds": logged_rounds(folder) + 10}
    with (folder / "metrics.csv").open("a") as file:
        file.write("12,0.")  # as if it had died in a row
    assert lab.resume(folder, length).summary["status"] == "finished"
    assert_same_run(folder, lab.run(config, length, out=tmp_path / "unbroken").folder)
    assert any("monitor" in name for name in stored_state(folder))


def test_a_run_is_extended_even_after_the_disk_was_full(config, finished, tmp_path, monkeypatch):
    folder = lab.run(config, {"train.rounds": 10}, out=tmp_path / "short").folder
    before = stored_state(folder)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ocp.JsonCheckpointHandler, "async_save", full)
        with pytest.raises(OSError, match="No space"):
            lab.resume(folder, {"train.epochs": 3})
    assert checkpoint_rounds(folder) == [10]
    np.testing.assert_equal(stored_state(folder), before)
    lab.resume(folder)
    assert_same_run(folder, finished)
    assert pd.read_csv(folder / "metrics.csv")["round"].tolist() == [7, 14, 21, 28, 33]
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["33"]


def test_a_run_killed_as_it_ended_ends_again(folder, finished):
    path = folder / "summary.json"
    path.write_text(path.read_text().replace('"finished"', '"interrupted"'))
    lab.resume(folder)
    assert_same_run(folder, finished)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: changing it would invalidate.*train.epochs"),
        ({"player.learning_rate": 1}, "player.learning_rate: changing"),
        ({"train.batch_size": 5}, "train.batch_size: changing"),
        ({"train.epochs": 2}, "can only be made longer"),
    ],
)
def test_a_change_that_invalidates_the_state_is_refused(change, message, folder, finished):
    with pytest.raises(lab.BadInput, match=message):
        lab.resume(folder, change)
    assert (folder / "config.yaml").read_text() == (finished / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config.yaml", lambda t: t.replace("momentum: 0.5", "momentum: 0.9"), "momentum was 0.5"),
        ("config.yaml", lambda t: t + "penalty: {l2: 0.1}\n", "penalty.l2 was None"),
        ("metrics.csv", lambda t: t[:100], "metrics.csv has lost rows"),
        ("summary.json", lambda t: t.replace('"format": 3', '"format": 99'), "Upgrade"),
    ],
    ids=["changed key", "added key", "lost rows", "later format"],
)
def test_an_edited_folder_is_refused(file, edit, message, folder):
    (folder / file).write_text(edit((folder / file).read_text()))
    with pytest.raises(lab.BadInput, match=message):
        lab.resume(folder, {"train.epochs": 4})


def test_data_may_move_but_not_change(config, folder, tmp_path):
    moved = shutil.copy(config.with_name("data.npz"), tmp_path / "moved.npz")
    assert lab.resume(folder, {"data.path": str(moved)}).summary["status"] == "finished"
    arrays = dict(np.load(moved))
    arrays["x"][0, 0] += 0.01
    np.savez(moved, **arrays)
    with pytest.raises(lab.BadInput, match="The data have changed"):
        lab.resume(folder, {"data.path": str(moved)})
