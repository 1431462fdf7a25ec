"""The lab on a source of examples that is the user's own."""

import os
import socket
import subprocess
import sys

import flax.linen as nn
import numpy as np
import pytest
import yaml
from scipy.special import log_softmax

from deepgames import lab
from deepgames.lab.train.engine import Engine
from tests.lab.runs import assert_same_run, experiment_of
from tests.lab.test_devices import on_cpus

CONFIG = {
    "data": {"name": "mine.source", "size": 40},
    "model": "mine.Net",
    "player": {"name": "optax.sgd", "learning_rate": 0.1},
    "train": {"rounds": 8, "batch_size": 4, "log_every": 4},
}
PLUGIN = """\
import os

import flax.linen as nn
import numpy as np

class Net(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(x["values"] * x["sign"][:, None])

class Examples:
    classes = ["cat", "dog", "owl"]

    def __init__(self, size, fault, at):
        self.size, self.fault, self.at = size, fault, at

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if "READ_LOG" in os.environ:
            with open(os.environ["READ_LOG"], "a") as log:
                print(index, file=log)
        fault = self.fault if index == self.at else None
        if fault == "raises":
            return {}["label"]
        values = np.sin([index, 2 * index] + [0] * (fault == "grows"))
        label = {"label": 3, "text": "cat", "huge": 2**40}.get(fault, index % 3)
        return {"values": values + (fault == "edited"), "sign": index % 2}, label

def source(size, fault=None, at=None):
    return Examples(size, fault, at)

def sets(size):
    return {"train": Examples(size, None, None), "test": Examples(6, None, None)}

def misnamed(size):
    return {"train": Examples(size, None, None), "tests": []}

def generator(size):
    yield 0, 0

def broken(size):
    return size[0]
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return [tmp_path / "mine.py"]


def line(text):
    return f"mine.py, line {PLUGIN[: PLUGIN.index(text)].count(chr(10)) + 1}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fault": "grows"}, rf"{line('def __getitem__')}: example 39 .*\[3\].*first was .*\[2\]"),
        ({"fault": "raises"}, f"example 39 of the source: .*{line('{}[')}: KeyError"),
        ({"fault": "label"}, "example 39 of the source holds 3, but labels run from 0 to 2"),
        ({"fault": "text"}, "example 39 .* holds a str"),
        ({"fault": "huge"}, "int32 cannot hold"),
        ({"size": 0}, "no training examples"),
        ({"sise": 3}, "data.sise: .*size"),
        ({"pool": 2}, "data.pool: "),
        ({"name": "mine.broken", "at": None}, f"{line('size[0]')}: TypeError"),
        ({"name": "mine.generator", "at": None}, f"{line('def generator')}: .*__getitem__"),
        ({"name": "mine.misnamed", "at": None}, "'tests'"),
        ({"name": "mine.sets", "at": None, "test": 0.1}, "a test set of their own"),
        ({"name": "other.source"}, "pass --plugin other.py"),
        ({"name": "digits"}, "data.size: "),
    ],
)
def test_a_bad_source_is_refused_before_training(keys, message, plugins, tmp_path):
    data = {k: v for k, v in (CONFIG["data"] | {"at": 39} | keys).items() if v is not None}
    with pytest.raises(lab.BadInput, match=message):
        lab.run(CONFIG | {"data": data}, plugins=plugins, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def known(source):
    config = CONFIG | {"data": {"name": "given.source"}, "model": "given.model"}
    return experiment_of(config, source=source, model=nn.Dense(2)).source


@pytest.mark.parametrize(
    ("example", "labels"),
    [
        (([0.5, 1], 1), "class"),
        (([0.5, 1], [0.5, 2]), "numbers"),
        (([0, 1, 1], [1, 1, 0]), "tokens"),
        (([0, 1, 1], ([1, 1, -100], [True, True, False])), "tokens"),
    ],
)
def test_what_the_labels_are_is_read_from_their_form(example, labels):
    assert known([example] * 10).preprocessing["labels"] == labels


def test_integer_labels_are_not_taken_for_quantities():
    with pytest.raises(lab.BadInput, match="data.task: .*sequence"):
        known([([0.5, 1], [1, 2])] * 10)


@pytest.mark.slow
def test_a_fault_that_no_sample_shows_stops_the_run_at_its_example(plugins):
    data = {"size": 200, "fault": "grows", "at": 1, "test": 0.0, "validation": 0.0}
    changes = {f"data.{key}": value for key, value in data.items()} | {"train.rounds": 50}
    engine = Engine(experiment_of(CONFIG, changes, plugins=plugins))
    with pytest.raises(lab.BadInput, match="example 1 of the source is"):
        engine.play(None, 0, 50)


@pytest.mark.slow
def test_a_source_runs_resumes_and_predicts(plugins, tmp_path):
    config = CONFIG | {"data": {"name": "mine.sets", "size": 40}}
    run = lab.run(config, out=tmp_path / "straight", plugins=plugins)
    lab.run(config, {"train.rounds": 3}, out=tmp_path / "halves", plugins=plugins)
    lab.resume(tmp_path / "halves", {"train.rounds": 8}, plugins=plugins)
    assert_same_run(tmp_path / "halves", run.folder)
    assert run.summary["examples"] == {"train": 36, "validation": 4, "test": 6}

    trained, rows = lab.load(run.folder, plugins=plugins), np.arange(6)
    x = {"values": np.sin(np.c_[rows, 2 * rows]), "sign": rows % 2}
    dense = trained.variables["params"]["Dense_0"]
    logs = log_softmax(x["values"] * x["sign"][:, None] @ dense["kernel"] + dense["bias"], axis=1)
    assert run.summary["test_loss"] == pytest.approx(-logs[rows, rows % 3].mean(), rel=1e-5)
    np.savez(tmp_path / "new.npz", **x)
    for given in (x, tmp_path / "new.npz"):
        np.testing.assert_allclose(trained.predict(given)["p(owl)"], np.exp(logs[:, 2]), rtol=1e-5)
    with pytest.raises(lab.BadInput, match="an array named sign"):
        trained.predict({"values": x["values"]})


def test_an_edited_example_changes_the_fingerprint(plugins):
    def fingerprint(**keys):
        return experiment_of(CONFIG, keys, plugins=plugins).source.fingerprint

    assert fingerprint() == fingerprint() != fingerprint(**{"data.fault": "edited", "data.at": 5})


@pytest.mark.slow
def test_each_of_two_hosts_reads_its_half_of_every_batch(plugins, tmp_path):
    data = {"name": "mine.source", "size": 10**6, "test": 0.0, "validation": 0.0, "evaluated": 4}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config := CONFIG | {"data": data}))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts, env = [], {k: v for k, v in on_cpus(1).items() if not k.lower().endswith("_proxy")}
    try:
        for index in range(2):
            command = [sys.executable, "-m", "deepgames.cli", "--coordinator", address]
            command += ["--processes", "2", "--process-id", str(index), "run", "config.yaml"]
            command += ["train.shard=batch", "--plugin", "mine.py", "--out", "two"]
            own = env | {"READ_LOG": os.fspath(tmp_path / f"read{index}")}
            with (tmp_path / f"said{index}").open("w") as log:
                hosts.append(
                    subprocess.Popen(command, cwd=tmp_path, env=own, stdout=log, stderr=log)
                )
        codes = [host.wait(200) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert codes == [0, 0], [(tmp_path / f"said{index}").read_text() for index in range(2)]
    lab.run(config, out=tmp_path / "one", plugins=plugins)
    assert_same_run(tmp_path / "two", tmp_path / "one", exactly=False)
    rows = experiment_of(config, plugins=plugins).rows_for(0, 8)
    for index in range(2):
        read = set(np.loadtxt(tmp_path / f"read{index}", int))
        assert read & set(rows.ravel()) == set(rows[:, 2 * index : 2 * index + 2].ravel())
