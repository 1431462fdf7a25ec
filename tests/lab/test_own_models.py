"""The lab on models, errors and players that are the user's own."""

import json

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import log_softmax

import deepgames as dg
from deepgames import lab
from deepgames.report import write_report
from tests.lab.runs import experiment_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4, 4, 1)).astype(np.float32)
Y = (X[:, 0, 0, 0] > 0).astype(int) + (X[:, 1, 1, 0] > 0)
DATA = {"x_train": X[:40], "y_train": Y[:40], "x_test": X[40:], "y_test": Y[40:]}
CONFIG = {
    "model": {"name": "mine.build", "width": 6},
    "player": {"name": "optax.sgd", "learning_rate": 0.1},
    "train": {"epochs": 2, "batch_size": 8},
}
PLUGIN = """\
import flax.linen as nn
import jax.numpy as jnp
import optax

class Net(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(self.width)(x.reshape(len(x), -1))
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        return nn.Dense(self.outputs)(nn.Dropout(0.2, deterministic=not train)(x))

def build(width, outputs):
    return Net(width, outputs)

def narrow():
    return Net(4, 2)

def broken():
    return {}["width"]

def doubled(outputs, y):
    return 2 * optax.softmax_cross_entropy_with_integer_labels(outputs, y)

def top_logit(outputs, y):
    return outputs.max(-1)

def mean_logit(outputs, y):
    return outputs.mean()

def faulty(outputs, y):
    return outputs @ y
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return [tmp_path / "mine.py"]


def checked(plugins, tmp_path, changes):
    np.savez(tmp_path / "data.npz", **DATA)
    changes = {"data.path": str(tmp_path / "data.npz")} | changes
    experiment = experiment_of(CONFIG, changes, plugins=plugins)
    experiment.check()
    return experiment


@pytest.mark.slow
def test_a_plugins_model_error_and_metric_run_certify_predict_and_report(plugins, tmp_path):
    changes = {"error": "mine.doubled", "metrics": {"top": "mine.top_logit"}}
    run = lab.run(CONFIG, changes, data=DATA, out=tmp_path / "run", plugins=plugins)
    trained = lab.load(run.folder, plugins=plugins)
    logits = np.asarray(trained.model.apply(trained.variables, X[40:], train=False))
    assert np.any(trained.variables["batch_stats"]["BatchNorm_0"]["mean"] != 0)
    assert run.summary["test_loss"] == pytest.approx(
        -2 * log_softmax(logits, axis=1)[range(20), Y[40:]].mean(), rel=1e-5
    )
    assert run.summary["test_top"] == pytest.approx(logits.max(1).mean(), rel=1e-5)
    assert run.summary["test_error"] == pytest.approx(np.mean(logits.argmax(1) != Y[40:]))
    assert trained.predict(X[40:])["prediction"].tolist() == logits.argmax(1).tolist()
    assert 0.2 < run.summary["layers"]["Dense_0"]["awake_share"] < 0.6

    certificate = lab.certify(run.folder, plugins=plugins)
    assert certificate["replay_is_identical"]
    assert "only if it is convex" in " ".join(certificate["sentences"])
    assert any(certificate["measures"]["nash_gap"]["layers"]["Dense_1"]["solved"])
    assert "BatchNorm_0/scale" in write_report(run.folder).read_text()

    plugins[0].write_text(PLUGIN.replace("2 * optax", "3 * optax"))
    for reopen in (lab.resume, lab.certify, lab.load):
        with pytest.raises(lab.BadInput, match="mine.py has changed.*--accept-changes"):
            reopen(run.folder, plugins=plugins)
    with pytest.warns(UserWarning, match="mine.py was changed"):
        longer = lab.resume(run.folder, {"train.epochs": 3}, plugins=plugins, accept_changes=True)
    assert "The plugin mine.py was changed after this run began." in longer.summary["warnings"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Objects have no hash")
def test_plain_objects_run_and_resume_exactly(tmp_path):
    objects = {
        "model": eqx.nn.Sequential(
            [eqx.nn.Lambda(jnp.ravel), eqx.nn.MLP(16, 3, 5, 1, key=jax.random.key(0))]
        ),
        "player": optax.adam(0.01),
        "error": optax.softmax_cross_entropy_with_integer_labels,
    }

    def run(name, epochs):
        config = {"train": {"epochs": epochs, "batch_size": 8}}
        return lab.run(config, data=DATA, out=tmp_path / name, **objects)

    straight, first = run("straight", 2), run("halves", 1)
    with pytest.raises(lab.BadInput, match="given an object.*pass it again"):
        lab.resume(first.folder, {"train.epochs": 2})
    resumed = lab.resume(first.folder, {"train.epochs": 2}, **objects)
    assert resumed.summary["test_loss"] == straight.summary["test_loss"]
    assert len(lab.load(first.folder, **objects).predict(X)) == 60


@pytest.mark.slow
def test_each_seed_of_a_sweep_gives_an_equinox_function_other_weights(tmp_path):
    def model(key, outputs):
        return eqx.nn.Sequential([eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(16, outputs, key=key)])

    config = {"player": "still", "train": {"rounds": 1}}
    results = lab.sweep(config, seeds=2, data=DATA, out=tmp_path, model=model)
    assert results["vmapped_with"].tolist() == [1, 1]
    assert results["test_loss"].nunique() == 2


@pytest.mark.slow
def test_the_stock_resnet_learns_with_batch_statistics(tmp_path):
    changes = {"model": {"name": "resnet", "width": 4, "stride": 1}, "train.epochs": 8}
    run = lab.run(CONFIG, changes, data=DATA, out=tmp_path)
    losses = pd.read_csv(tmp_path / "metrics.csv")["loss"]
    assert losses.iloc[-3:].mean() < 0.8 * losses.iloc[:3].mean()
    assert list(run.summary["layers"])[0] == "stem"
    assert json.loads((tmp_path / "summary.json").read_text())["warnings"] == []


class WithStatistics(eqx.Module):
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self, outputs, key):
        self.norm = eqx.nn.BatchNorm(16, "batch", mode="batch")
        self.head = eqx.nn.Linear(16, outputs, key=key)

    def __call__(self, x, state):
        x, state = self.norm(x.ravel(), state)
        return self.head(x), state


def with_its_state(outputs, key):
    return eqx.nn.make_with_state(WithStatistics)(outputs, key)


def nnx_class():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Net(nnx.Module):
        def __init__(self, outputs, *, rngs):
            self.norm, self.head = nnx.BatchNorm(1, rngs=rngs), nnx.Linear(16, outputs, rngs=rngs)

        def __call__(self, x):
            return self.head(self.norm(x).reshape(len(x), -1))

    return Net


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Objects have no hash")
@pytest.mark.parametrize("made", [lambda: WithStatistics, lambda: with_its_state, nnx_class])
def test_a_class_with_batch_statistics_trains_on_an_uneven_last_batch(made, tmp_path):
    config, model = CONFIG | {"train": {"epochs": 2, "batch_size": 16}}, made()
    run = lab.run(config, data=DATA, out=tmp_path, model=model)
    predicted = lab.load(tmp_path, model=model).predict(X[40:])["prediction"]
    assert run.summary["test_error"] == pytest.approx(np.mean(predicted != Y[40:]))
    examples = run.summary["examples"]["train"]
    assert f"its first {-examples % 16} example(s) again" in run.summary["data_notes"][-1]
    assert pd.read_csv(tmp_path / "metrics.csv")["examples"].iloc[-1] == 2 * 48 > 2 * examples


def line_of(text):
    return PLUGIN[: PLUGIN.index(text)].count("\n") + 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model.name": "mine.narrow"},
            f"mine.py, line {line_of('def narrow')}.*\\(2,\\).*\\(3,\\)",
        ),
        ({"model.name": "mine.broken"}, f"model: .*mine.py, line {line_of('{}[')}: KeyError"),
        ({"model.width": "wide"}, f"model: .*mine.py, line {line_of('nn.Dense(self.width')}"),
        ({"error": "mine.faulty"}, f"error: .*mine.py, line {line_of('outputs @ y')}"),
        ({"metrics": {"m": "mine.mean_logit"}}, "metrics.m: .*one loss an example"),
        ({"model.depth": 2}, "model.depth"),
        ({"model": "transformer"}, "transformer takes tokens"),
        ({"network": [{"dense": 3}]}, "`network` or `model`"),
        ({"train.precision": "bfloat16"}, "must take a `dtype`"),
        ({"layers.Dense_7.player": "still"}, "Dense_7"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_users_line(changes, message, plugins, tmp_path):
    with pytest.raises(lab.BadInput, match=message):
        checked(plugins, tmp_path, changes)


def test_a_config_records_how_its_model_is_called_and_gives_kinds_their_players(plugins, tmp_path):
    experiment = checked(plugins, tmp_path, {"layers.normalisation.player": "still"})
    written = experiment.config.as_dict()
    assert (written["train_kwargs"], written["eval_kwargs"]) == ({"train": True}, {"train": False})
    assert experiment.players["BatchNorm_0/scale"] == "still"
    assert experiment.players["Dense_0"] == "sleeping optax.sgd"


def test_a_player_may_be_a_function_of_the_reading():
    def player(reading):
        return {n: optax.sgd(0.1 * (own.kind == "dense")) for n, own in reading.roster.items()}

    game = dg.Game(nn.Sequential([nn.Dense(2), nn.LayerNorm()]), dg.errors.squared, player)
    x = X.reshape(60, -1)
    start = jax.jit(game.init)(jax.random.key(0), x)
    after = jax.jit(game.step)(start, (x, x[:, :2]))[0].params
    assert np.all(after["layers_1"]["scale"] == 1)
    assert np.any(after["layers_0"]["bias"] != 0)
