"""Sharded runs match one device, on virtual CPU devices and over two processes."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorstore
import yaml

from deepgames import lab
from deepgames.lab.store.checkpoints import read_checkpoint
from tests.lab.runs import assert_same_run, checkpoint_rounds, figures_of

pytestmark = pytest.mark.slow

CONFIG = {
    "data": {"name": "regimes", "examples": 60},
    # Four units divide among the devices, and the one output does not.
    "network": [{"dense": 4, "gates": ["relu"]}, {"dense": "outputs", "player": "still"}],
    "player": {"name": "nprop", "learning_rate": 0.1, "epsilon": 1},
    "train": {"rounds": 12, "batch_size": 6, "log_every": 4},
}
ON_FOUR_DEVICES = """
import json
import jax
from deepgames import lab
from deepgames.lab.train.engine import Engine

pieces, play = {}, Engine.play

def watched(engine, *arguments):
    played = play(engine, *arguments)
    pieces[engine.placement.shard] = [
        (leaf.shape, leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(played[0])
    ]
    return played

Engine.play = watched
lab.run("config.yaml", {"train.shard": "batch", "train.rounds": 6}, out="batch")
lab.resume("units", {"train.shard": "units", "train.rounds": 12})
lab.sweep("config.yaml", {"seed": [2, 1, 0]}, overrides={"train.shard": "members"}, out="members")
print(json.dumps(pieces))
"""
TRANSFORMER = {
    "data.path": __file__,
    "data.context": 8,
    "data.evaluated": 16,
    "model": {"name": "transformer", "width": 16, "depth": 1, "heads": 2},
    "player": {"name": "optax.sgd", "learning_rate": 0.1, "momentum": 0.9},
    "train": {"rounds": 6, "batch_size": 16, "accumulate": 2, "log_every": 3},
}
ON_EIGHT_DEVICES = """
import json, sys
import jax
from deepgames import lab
from deepgames.lab.store import checkpoints
from deepgames.lab.train.engine import Engine
from deepgames.lab.train.placement import Placement

type(jax.devices()[0]).slice_index = property(lambda own: own.id // 4)  # as GPUs on two hosts
shares, play, read = {}, Engine.play, checkpoints._read

def largest_share(tree):
    arrays = [own for own in jax.tree.leaves(tree) if own.ndim]
    held = sum(own.addressable_data(0).nbytes for own in arrays)
    return held / sum(own.nbytes for own in arrays)

def watched(engine, *arguments):
    played = play(engine, *arguments)
    shares["played"] = largest_share(played[0])
    return played

def restored(*arguments):
    shares.setdefault("restored", largest_share(arrays := read(*arguments)))
    checkpoints._read = read
    return arrays

Engine.play = watched
lab.run("text", json.loads(sys.argv[1]) | {"train.shard": "all", "train.rounds": 3}, out="all")
checkpoints._read = restored
lab.resume("all", {"train.rounds": 6})
odd = Placement("all").of_state(jax.ShapeDtypeStruct((12, 7, 6), "f"), False)
print(json.dumps(shares | {"odd": odd.shard_shape((12, 7, 6))}))
"""
ON_TWO_HOSTS = """
import os, sys
import jax
from jax.experimental import multihost_utils
from deepgames import lab
from deepgames.cli.startup import join_hosts

join_hosts(False, sys.argv[1], 2, int(sys.argv[2]))
os.chdir(sys.argv[3])
gather = multihost_utils.process_allgather

def never_the_data(tree, **options):
    assert all(len(own) != 60 for own in jax.tree.leaves(tree) if getattr(own, "ndim", 0))
    return gather(tree, **options)

multihost_utils.process_allgather = never_the_data
run = lab.run("../config.yaml", {"train.shard": "units", "train.rounds": 4})
lab.resume(run.folder, {"train.rounds": 6, "train.shard": "all"})
lab.resume(run.folder, {"train.rounds": 8, "train.shard": "units"})
changes = {"train.shard": "members", "train.rounds": 8}
lab.sweep("../config.yaml", {"player.learning_rate": [0.1, 1e38]}, overrides=changes, out="sweep")
"""


def on_cpus(count):
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # compiling is nearly all of the work
    return os.environ | quick | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, reuse_programs):
    folder = tmp_path_factory.mktemp("devices")
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    lab.run(CONFIG, out=folder / "one")
    return folder


@pytest.fixture(scope="module")
def pieces(folder):
    """By `train.shard`, the shape of each array of the state, and of one device's piece."""
    lab.run(CONFIG, {"train.rounds": 6}, out=folder / "units")
    command = [sys.executable, "-c", ON_FOUR_DEVICES]
    done = subprocess.run(command, cwd=folder, env=on_cpus(4), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_sharded_batch_matches_and_its_checkpoint_goes_on_with_one_device(folder, pieces):
    lab.resume(folder / "batch", {"train.shard": None, "train.rounds": 12})
    assert_same_run(folder / "batch", folder / "one", exactly=False)


def test_sharded_units_go_on_from_one_device_with_nprops_matrices_split(folder, pieces):
    assert_same_run(folder / "units", folder / "one", exactly=False)
    # Only NProp's factors have over two axes. No device may hold those of more than one unit.
    factors = [(whole, piece) for whole, piece in pieces["units"] if len(whole) > 2]
    assert factors
    for whole, piece in factors:
        assert (whole[0], piece) == (4, [1, *whole[1:]])


def test_three_members_are_spread_over_four_devices(folder, pieces):
    assert_same_run(folder / "members/members/0002", folder / "one", exactly=False)
    assert {(whole[0], piece[0]) for whole, piece in pieces["members"]} == {(4, 1)}
    assert len(list(folder.glob("members/members/*"))) == 3


def test_eight_devices_each_hold_a_sixth_at_most_even_as_they_resume(tmp_path):
    command = [sys.executable, "-c", ON_EIGHT_DEVICES, json.dumps(TRANSFORMER)]
    done = subprocess.run(command, cwd=tmp_path, env=on_cpus(8), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shares = json.loads(done.stdout)
    assert shares["played"] <= 1 / 6 and shares["restored"] <= 1 / 6
    assert shares["odd"] == [3, 7, 3]
    one = lab.run("text", TRANSFORMER, out=tmp_path / "one")
    assert_same_run(tmp_path / "all", one.folder, exactly=False)


def on_two_hosts(folder, name, arguments):
    """Runs Python with `arguments(address, index)` in two folders. Returns what each said."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = []
    try:
        for index in range(2):
            (home := folder / f"{name}{index}").mkdir()
            command = [sys.executable, *arguments(address, str(index))]
            with (folder / f"{name}{index}.log").open("w") as log:
                env = {k: v for k, v in on_cpus(1).items() if not k.lower().endswith("_proxy")}
                hosts.append(subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log))
        codes = [host.wait(200) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    said = [(folder / f"{name}{index}.log").read_text() for index in range(2)]
    assert codes == [0, 0], "\n".join(said)
    return said


def test_two_hosts_match_one_and_with_no_shared_folder_only_the_first_writes(folder):
    def arguments(address, index):
        hosts = ["--coordinator", address, "--processes", "2", "--process-id", index]
        run = ["run", "../config.yaml", "train.shard=units", "--out", "out"]
        return ["-m", "deepgames.cli", *hosts, *run]

    said = on_two_hosts(folder, "host", arguments)
    assert_same_run(folder / "host0/out", folder / "one", exactly=False)
    assert figures_of(folder / "host0/out")["hosts"] == 2
    assert "do not share the run folder" in str(figures_of(folder / "host0/out")["warnings"])
    assert ["Results are in" in text for text in said] == [True, False]
    assert not list((folder / "host1").iterdir())


def chunks_written_by(host, state):
    store = {"driver": "ocdbt", "base": f"file://{state}/ocdbt.process_{host}/"}
    keys = tensorstore.KvStore.open(store).result().list().result()
    return {key.decode() for key in keys if b"/." not in key}


def test_two_hosts_each_write_their_share_and_one_goes_on_from_it(folder):
    (shared := folder / "shared [1]").mkdir()
    on_two_hosts(folder, "sharer", lambda *own: ["-c", ON_TWO_HOSTS, *own, str(shared)])
    (run,) = shared.glob("runs/*")
    assert checkpoint_rounds(run) == [8]
    state = shutil.copytree(run / "checkpoints/8/state", folder / "state")
    first, second = (chunks_written_by(host, state) for host in range(2))
    kernel = min(name.split("/")[0] for name in first if re.match("params.*kernel", name))
    assert f"{kernel}/0.0" in first and f"{kernel}/0.1" in second and not first & second

    at_eight = read_checkpoint(run).arrays
    lab.resume(run, {"train.shard": None, "train.rounds": 12})
    assert_same_run(run, folder / "one", exactly=False)
    # The second member diverged, so its state was written from the hosts' memory.
    played, diverged = sorted(shared.glob("sweep/members/*"))
    assert figures_of(diverged)["status"] == "diverged"
    assert read_checkpoint(diverged).arrays["rounds"] == figures_of(diverged)["rounds"] < 8
    for name, values in read_checkpoint(played).arrays.items():
        np.testing.assert_allclose(values, at_eight[name], 1e-4, 1e-5, err_msg=name)


TEAMS_ON_TWO_DEVICES = """
from deepgames import lab

keys = {"teams.width": 4, "train.rounds": 4, "train.batch_size": 8, "train.steps.critic": 2}
keys |= {"player": {"name": "ogd", "learning_rate": 0.1}, "train.average": True}
for shard in (None, "all"):
    lab.run("ring-gan", keys | {"train.shard": shard}, out=str(shard))
"""


def test_teams_that_are_sharded_play_as_on_one_device(tmp_path):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
    command = [sys.executable, "-c", TEAMS_ON_TWO_DEVICES]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"XLA_FLAGS": flags}, check=True)
    assert_same_run(tmp_path / "all", tmp_path / "None", exactly=False)
