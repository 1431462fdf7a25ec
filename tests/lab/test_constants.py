"""Constants out of range, the precision that runs, and weights that are only for evaluation."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import lab
from deepgames.lab.build.model import precision_that_runs
from tests.lab.runs import experiment_of

CONFIG = {
    "data": {"name": "regimes", "examples": 50},
    "network": [{"dense": "outputs", "init": "zeros"}],
    "player": {"name": "optax.adam", "learning_rate": 0.1},
    "train": {"rounds": 3, "batch_size": 50, "log_every": 3},
}
DIPPING = {"name": "optax.warmup_cosine_decay_schedule", "init_value": 0.1, "peak_value": -1}


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("optax.adam", "b1", 9),
        ("optax.adam", "b2", 1.0),
        ("optax.adam", "eps", -1e-8),
        ("optax.adamw", "weight_decay", float("nan")),
        ("optax.sgd", "momentum", 9),
        ("optax.rmsprop", "decay", 99),
        ("optax.contrib.prodigy", "betas", [0.9, 999]),
        (
            "optax.adam",
            "learning_rate",
            DIPPING | {"warmup_steps": 1, "decay_steps": 2, "end_value": 1},
        ),
    ],
)
def test_a_constant_outside_its_range_is_refused(name, argument, value, tmp_path):
    with pytest.raises(lab.BadInput, match=f"player.{argument}: {argument}.* must be"):
        lab.run(CONFIG, {"player.name": name, f"player.{argument}": value}, out=tmp_path)


def test_negative_momentum_is_allowed():
    assert experiment_of(CONFIG, {"player.b1": -0.5}).config.player.arguments["b1"] == -0.5


@pytest.mark.parametrize(
    ("backend", "asked", "lowered", "recorded"),
    [
        ("gpu", None, "DEFAULT", "tensorfloat32"),
        ("tpu", None, "DEFAULT", "bfloat16"),
        ("tpu", "float32", "HIGHEST", "float32"),
        ("gpu", "float32", "HIGHEST", "float32"),
        ("gpu", "tensorfloat32", "HIGH", "tensorfloat32"),
        ("cpu", "tensorfloat32", "DEFAULT", "float32"),
    ],
)
def test_the_network_keeps_its_precision_whatever_a_measure_asks_for(
    backend, asked, lowered, recorded, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with jax.default_matmul_precision(None):
        experiment = experiment_of(CONFIG, {"train.precision": asked})
        assert precision_that_runs(experiment.config.train) == recorded
    for context in ("highest", "bfloat16"):
        with jax.default_matmul_precision(context):
            forward = jax.jit(lambda v, x: experiment.setup.evaluate(v, x))  # traced each time
            text = forward.lower(experiment.shapes.variables, experiment.sample(2)[0]).as_text()
        assert f"precision = [{lowered}, {lowered}]" in text


def by_plain_optax(x, y):
    """The loss at the evaluation weights, and at the training weights, after three rounds."""
    x, tx = np.c_[x, np.ones(len(x), "f")], optax.contrib.schedule_free_sgd(0.2)
    w = np.zeros(x.shape[1], "f")
    state = tx.init(w)
    for _ in range(3):
        update, state = tx.update(2 * x.T @ (x @ w - y) / len(x), state, w)
        w = w + update
    return [
        float(np.mean((x @ v - y) ** 2))
        for v in (optax.contrib.schedule_free_eval_params(state, w), w)
    ]


@pytest.mark.parametrize(
    "scope", [lambda tx: tx, dg.per_layer, dg.whole, lambda tx: {"*": dg.whole(tx)}]
)
def test_a_game_applies_a_schedule_free_optimisers_evaluation_weights(scope):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(9, 2)).astype("f"), rng.normal(size=9).astype("f")
    player = scope(optax.contrib.schedule_free_sgd(0.2))
    game = dg.Game(nn.Dense(1, kernel_init=nn.initializers.zeros), dg.errors.squared, player)

    def outputs():
        start = game.init(jax.random.key(0), x)
        return game.apply(jax.lax.scan(lambda s, _: game.step(s, (x, y)), start, length=3)[0], x)

    judged, trained = by_plain_optax(x, y)
    assert judged != pytest.approx(trained, rel=1e-4)
    assert float(np.mean((jax.jit(outputs)()[:, 0] - y) ** 2)) == pytest.approx(judged, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_schedule_free_run_is_scored_predicted_and_certified_at_those_weights(whole, tmp_path):
    player = {"name": "optax.contrib.schedule_free_sgd", "learning_rate": 0.2, "whole": whole}
    run, data = lab.run(CONFIG, {"player": player}, out=tmp_path), lab.load_data(**CONFIG["data"])
    x, y = data.x[data.rows["train"]], data.y[data.rows["train"], 0]
    predicted = lab.load(tmp_path).predict(x)["prediction"]
    found = (
        run.summary["train_loss"],
        np.mean((predicted - y) ** 2),
        lab.certify(tmp_path)["train_loss"],
    )
    assert found == pytest.approx([by_plain_optax(x, y)[0]] * 3, rel=1e-5)
    assert run.summary["precision"] == "float32"
    assert lab.resume(tmp_path, {"train.rounds": 4}).summary["rounds"] == 4
