"""Weights out of a run as safetensors, and into a new run."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import typer
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from deepgames import lab
from deepgames.cli.main import export
from tests.lab.runs import assert_same_run, stored_state

X = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
X = (X - X[:16].mean(axis=0)) / X[:16].std(axis=0)  # so that standardising changes nothing
Y = (X[:, 0] > 0).astype(int)
DATA = {"x_train": X[:16], "y_train": Y[:16], "x_test": X[16:], "y_test": Y[16:]}
DATA |= {"x_val": X[16:], "y_val": Y[16:]}
CONFIG = {
    "model": "mine.Net",
    "player": {"name": "optax.sgd", "learning_rate": 0.1},
    "train": {"rounds": 4, "batch_size": 8, "log_every": 4},
}
PLUGIN = """\
import flax.linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4)(x))
        return nn.Dense(2)(nn.relu(x))
"""
PLAIN_LINEN = """\
import sys
import numpy as np
from flax.traverse_util import unflatten_dict
from safetensors.flax import load_file
from mine import Net

variables = unflatten_dict(load_file("w.safetensors"), sep="/")
np.save("logits.npy", Net().apply(variables, np.load("x.npy"), train=False))
assert "deepgames" not in sys.modules
"""
LINEAR = {
    "network": [{"name": "out", "dense": "outputs"}],
    "player": "still",
    "train": {"rounds": 1, "batch_size": 8},
}
RELEASED = Path(__file__).parents[1] / "fixtures" / "release-0.1" / "finished"


@pytest.fixture(scope="module")
def plugins(tmp_path_factory, reuse_programs):
    (path := tmp_path_factory.mktemp("plugin") / "mine.py").write_text(PLUGIN)
    return [path]


@pytest.fixture(scope="module")
def first(plugins, tmp_path_factory):
    return lab.run(CONFIG, data=DATA, out=tmp_path_factory.mktemp("first"), plugins=plugins)


@pytest.mark.slow
def test_plain_linen_loads_an_export_and_has_the_runs_test_loss(first, plugins, tmp_path):
    (app := typer.Typer()).command()(export)  # the whole command line would change the cache
    command = [str(first.folder), "--out", str(tmp_path / "w.safetensors")]
    assert CliRunner().invoke(app, command).exit_code == 0
    shutil.copy(plugins[0], tmp_path)
    np.save(tmp_path / "x.npy", X[16:])
    subprocess.run([sys.executable, "-c", PLAIN_LINEN], cwd=tmp_path, check=True)
    logits = np.load(tmp_path / "logits.npy")
    loss = np.mean(np.logaddexp(*logits.T) - logits[range(8), Y[16:]])
    assert loss == pytest.approx(first.summary["test_loss"], rel=1e-5)
    with pytest.raises(lab.BadInput, match="without train.keep_best"):
        lab.export(first.folder, tmp_path / "best", checkpoint="best")


def test_a_released_folder_is_exported_and_no_file_is_overwritten(tmp_path):
    exported, stored = load_file(lab.export(RELEASED, tmp_path / "w")), stored_state(RELEASED)
    weights = {n.replace(":", "/"): v for n, v in stored.items() if n.startswith("params:")}
    assert {name.split("/")[0] for name in exported} == {"params", "monitors"}
    np.testing.assert_equal({n: v for n, v in exported.items() if n.startswith("params")}, weights)
    (tmp_path / "w").write_text("mine")
    with pytest.raises(lab.BadInput, match="must be a new file"):
        lab.export(RELEASED, tmp_path / "w")
    assert (tmp_path / "w").read_text() == "mine"


@pytest.mark.slow
def test_a_run_starts_from_another_and_outlives_it(first, plugins, tmp_path):
    origin = shutil.copytree(first.folder, tmp_path / "origin")
    changes = {"train.start_from": origin, "train.rounds": 2}
    lab.run(CONFIG, changes, data=DATA, out=tmp_path / "second", plugins=plugins)
    shutil.rmtree(origin)
    moved = (tmp_path / "second").rename(tmp_path / "moved")
    summary = lab.resume(moved, {"train.rounds": 4}, plugins=plugins).summary
    assert summary["started_from"] == f"{origin} at round 4"
    again = lab.run(moved / "config.yaml", out=tmp_path / "again", plugins=plugins)
    assert_same_run(moved, again.folder)
    assert lab.certify(moved, {"certify.nash": {}}, plugins=plugins)["replay_is_identical"]

    (copy,) = moved.glob("start-*.safetensors")
    save_file({name: 2 * values for name, values in load_file(copy).items()}, copy)
    for reopen in (lab.resume, lab.certify):
        with pytest.raises(lab.BadInput, match="has been changed. Restore it"):
            reopen(moved, plugins=plugins)


@pytest.mark.slow
def test_what_starts_afresh_is_as_with_no_origin_and_the_rest_is_the_origins(
    first, plugins, tmp_path
):
    def weights_of(name, changes):
        changes = {"player": "still", "train.rounds": 1, "train.batch_size": 16} | changes
        run = lab.run(CONFIG, changes, data=DATA, out=tmp_path / name, plugins=plugins)
        return load_file(lab.export(run.folder, tmp_path / f"{name}.safetensors"))

    given = load_file(lab.export(first.folder, tmp_path / "given"))
    save_file(given | {"params/Dense_1/kernel": np.ones((4, 9), "f")}, tmp_path / "other head")
    start = {"train.start_from": tmp_path / "other head", "train.start_afresh": "Dense_1"}
    fresh, started = weights_of("fresh", {}), weights_of("started", start)
    for name in (name for name in given if name.startswith("params")):
        np.testing.assert_array_equal(started[name], (fresh if "Dense_1" in name else given)[name])
    batch_mean = X[:16].mean(axis=0) @ given["params/Dense_0/kernel"] + given["params/Dense_0/bias"]
    name = "batch_stats/BatchNorm_0/mean"
    np.testing.assert_allclose(started[name], (given[name] + batch_mean) / 2, atol=1e-6)


@pytest.mark.slow
def test_a_sweep_over_other_programs_files_keeps_each_members_own(tmp_path, reuse_programs):
    like = load_file(
        lab.export(lab.run(LINEAR, data=DATA, out=tmp_path / "a").folder, tmp_path / "w")
    )
    files = [tmp_path / "1", tmp_path / "2"]
    for file in files:
        arrays = {n: np.full(v.shape, int(file.name), jnp.bfloat16) for n, v in like.items()}
        save_file({n.removeprefix("params/").replace("/", "."): v for n, v in arrays.items()}, file)
    lab.sweep(LINEAR, {"train.start_from": list(map(str, files))}, data=DATA, out=tmp_path / "s")
    for file in files:
        file.unlink()
    lab.resume((tmp_path / "s").rename(tmp_path / "moved"), {"train.rounds": 2})
    for index in range(2):
        state = stored_state(tmp_path / "moved" / "members" / f"{index:04}")
        assert {v.mean() for n, v in state.items() if n.startswith("params")} == {index + 1}


KERNEL, BIAS = "params/out/kernel", "params/out/bias"
FITS = {KERNEL: np.ones((3, 2), "f"), BIAS: np.ones(2, "f")}


@pytest.mark.parametrize(
    ("content", "afresh", "message"),
    [
        (FITS | {KERNEL: np.ones((2, 3), "f")}, None, r"\(2, 3\) there, and \(3, 2\) in the model"),
        ({KERNEL: FITS[KERNEL]}, None, "bias is not there.*train.start_afresh"),
        (FITS | {"head/kernel": np.ones(1, "f")}, None, "head/kernel is there, but not in the"),
        (FITS | {BIAS: np.ones(2, "int8")}, None, "is int8 there, and float32"),
        (FITS | {BIAS: np.full(2, np.nan, "f")}, None, "bias is not finite"),
        (FITS, "outt", "train.start_afresh: Unknown name 'outt'. Did you mean 'out'"),
        (FITS, "out", "covers every array"),
        (FITS, "*u*", "covers every array"),
        (FITS, "*lora*", r"Unknown name '\*lora\*'"),
        (FITS | {BIAS: np.ones(2, jnp.float8_e4m3fn)}, None, "bias as float8 .*Save the weights"),
        (b"a pickle", None, "cannot be read as safetensors"),
        (None, None, "train.start_from: there is no"),
    ],
)
def test_an_origin_that_does_not_fit_is_refused(content, afresh, message, tmp_path):
    if isinstance(content, dict):
        save_file(content, tmp_path / "w")
    elif content:
        (tmp_path / "w").write_bytes(content)
    changes = {"train.start_from": tmp_path / "w", "train.start_afresh": afresh}
    with pytest.raises(lab.BadInput, match=message):
        lab.run(LINEAR, changes, data=DATA, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
