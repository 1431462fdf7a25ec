"""Networks as configs describe them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import deepgames as dg
from deepgames.lab import BadInput
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.loading import load_config
from tests.lab.runs import experiment_of, on_arrays

close = functools.partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
OUT = "{dense: outputs}"


def on_noise(source, shape, classes=3):
    x, rows = np.random.default_rng(0).normal(size=(4, *shape)), np.arange(4)
    return on_arrays(load_config(source, {}, Catalogue()), x, rows % classes, classes)


def experiment(layers, shape, **rest):
    player = {"name": "ogd", "learning_rate": 0.1}
    return on_noise({"network": yaml.safe_load(f"[{layers}]"), "player": player, **rest}, shape)


def drawn(made):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), made.check().params)


def dense(w, x):
    return x.reshape(len(x), -1) @ w["kernel"] + w.get("bias", 0)


def conv(w, x, strides, padding):
    *size, _, filters = w["kernel"].shape
    return nn.Conv(filters, size, strides, padding).apply({"params": w}, x)


def one_d(p, x):
    pooled = nn.max_pool(nn.relu(conv(p["conv1"], x, 2, 1)), (3,), (1,))
    return dense(p["dense1"], pooled)


def two_d(p, x):
    stem = nn.leaky_relu(conv(p["stem"], x, (2, 1), "VALID"), 0.3)
    block = jnp.tanh(stem + conv(p["conv2"], stem, 1, "SAME"))
    return dense(p["dense1"], nn.avg_pool(block, (2, 2), (2, 2)))


def branches(p, x):
    a, b = nn.relu(dense(p["a"], x)), dense(p["b"], x).reshape(-1, 2, 2).max(-1)
    both = jnp.concatenate([nn.softplus(a + b), x, a], axis=1)
    return jnp.concatenate([dense(p["left"], both), dense(p["right"], jnp.c_[a, b])], axis=1)


NETWORKS = {
    one_d: (
        (9, 2),
        "{conv: 3, kernel: 3, stride: 2, padding: 1,"
        " gates: [relu, {max_pool: {window: 3, stride: 1}}, dropout]}, " + OUT,
    ),
    two_d: (
        (6, 5, 1),
        "{name: stem, conv: 2, kernel: [3, 2], stride: [2, 1], padding: valid,"
        " gates: [{leaky_relu: 0.3}]},"
        "{conv: 2, kernel: 2, plus: stem, gates: [tanh, avg_pool, dropconnect]}, " + OUT,
    ),
    branches: (
        (5,),
        "{name: a, dense: 2, bias: false, gates: [noisy_relu]},"
        "{name: b, from: input, dense: 4, gates: [maxout]},"
        "{name: s, sum: [a, b], gates: [softplus]}, {concat: [s, input, a]},"
        "{name: left, dense: 2, output: true}, {name: right, from: [a, b], dense: 1, output: true}",
    ),
}


@pytest.mark.parametrize("plain", NETWORKS, ids=lambda plain: plain.__name__)
def test_a_config_builds_the_network_that_it_describes(plain, x64):
    shape, layers = NETWORKS[plain]
    made = experiment(layers, shape)
    both = quick_jit(lambda p, x: (made.setup.model.apply({"params": p}, x), plain(p, x)))
    close(*both(drawn(made), made.source.resident[0]))


def test_every_gate_can_be_named_in_a_config():
    monitored = ("adaptive_", "wake_")  # they need a monitor: see test_monitors_in_configs
    names = [name for name in dg.gates.__all__ if not name.startswith(("smooth", *monitored))]
    made = experiment(f"{{conv: 4, kernel: 1, gates: {names}}}, {OUT}", (4, 1))
    assert made.setup.model.nodes[0].gates == tuple(getattr(dg.gates, name)() for name in names)
    assert made.check().params["dense1"]["kernel"].shape == (2, 3)


def test_protagonists_penalties_and_turns(x64):
    made = experiment(
        "{dense: 2, bias: false, protagonist: layer, penalty: {l1: 0.5}},"
        "{dense: outputs, bias: false}",
        (5,),
        error="squared",
        penalty={"l2": 0.25},
        train={"in_turn": True},
    )
    params, x, y = drawn(made), made.source.resident[0], np.eye(3)[made.source.resident[1]]
    a, b = params["dense1"]["kernel"], params["dense2"]["kernel"]
    a[0, 0] = 0

    @quick_jit
    def found(params):
        state = made.game.init(jax.random.key(0), x, params)
        state, _ = made.game.step(state, (x, made.source.resident[1]))
        return state.params, dg.waking_regret(state)

    after, regrets = found(params)
    a = a - 0.1 * (x.T @ (x @ a @ b - y) @ b.T / 2 + 0.5 * np.sign(a))
    b = b - 0.1 * ((x @ a).T @ (x @ a @ b - y) / 2 + 0.5 * b)
    jax.tree.map(close, after, {"dense1": {"kernel": a}, "dense2": {"kernel": b}})
    assert {name: len(regret) for name, regret in regrets.items()} == {"dense1": 1, "dense2": 3}


@pytest.mark.parametrize(
    ("preset", "units"),
    [
        ("digits-maxout", [10, 96, 96]),
        ("digits-residual", [10, 16, 16, 16, 16, 16]),
        ("parity", [1, 128]),
        ("mnist-conv", [10, 16, 32, 128]),
    ],
)
@pytest.mark.slow
def test_a_preset_traces_a_round(preset, units):
    if preset == "mnist-conv":  # on noise of MNIST's shape, so that nothing is downloaded
        made = on_noise(preset, (28, 28, 1), 10)
    else:
        made = experiment_of(preset)
    assert sorted(layer.units for layer in dg.roster(made.check().params).values()) == units


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("{conv: 2, kernel: 5, padding: valid}", r"'conv1'.*\(5, 5\).*\(1, 4, 4, 1\)"),
        ("{conv: 2, kernel: [3]}", r"'conv1'.*\(3,\).*2 axes"),
        ("{dense: 2}, {conv: 2, kernel: 3}", r"'conv1'.*\(3, 3\).*\(1, 2\)"),
        ("{conv: 2, kernel: 1, gates: [{max_pool: 5}]}", r"'conv1'.*\(5, 5\).*\(1, 4, 4, 2\)"),
        ("{dense: 5, gates: [maxout]}", r"'dense1'.*\(2,\).*\(1, 5\)"),
        ("{dense: 2}, {dense: 4, plus: dense1}", r"'dense2'.*\(1, 2\).*\(1, 4\)"),
        ("{dense: 2}, {dense: 4}, {sum: [dense1, dense2]}", r"'sum1'.*\(1, 2\).*\(1, 4\)"),
        ("{dense: 2}, {concat: [dense1, input]}", r"'concat1'.*\(1, 2\).*\(1, 4, 4, 1\)"),
        ("{dense: 2}, {dense: 2, from: dense9}", "'dense9'.*dense1"),
        ("{dense: 2}, {dense: 2, from: input}", "nothing uses 'dense1'"),
        ("{dense: 2}, {gates: [relu]}", "that layer's gates"),
        ("{name: a, dense: 2}, {name: a, dense: 2}", "'a' is taken"),
        ("{dense: 2, gates: [rleu]}", "'rleu'.*relu"),
        ("{dense: 2, gates: [{relu: 1}]}", "takes no argument"),
        ("{dense: 2, gates: [{dropout: 1}]}", "gates.0.*below 1"),
        ("{dense: 2, kernel: 3}", "kernel does not apply"),
        ("{conv: 2}", "needs a kernel"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(layers, message):
    with pytest.raises(BadInput, match=message):
        experiment(f"{layers}, {OUT}", (4, 4, 1)).check()


def test_outputs_must_fit_the_data():
    with pytest.raises(BadInput, match=r"'dense1'.*\(2,\).*\(3,\)"):
        experiment("{dense: 2}", (4,)).check()
