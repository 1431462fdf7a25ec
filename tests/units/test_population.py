import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import deepgames as dg

RNG = np.random.default_rng(0)
W = RNG.normal(size=(3, 4)).astype(np.float32)  # a column a unit, bias last
GRADS = RNG.normal(size=(8, 3, 4)).astype(np.float32)
AWAKE = RNG.random((8, 4)) < 0.6
X = RNG.normal(size=(5, 2)).astype(np.float32)


def tree(matrix):
    return {"a": {"kernel": matrix[..., :-1, :], "bias": matrix[..., -1, :]}}


def matrix(layer):
    return np.vstack([layer["kernel"], layer["bias"]])


def sleepy_adam(grads, awake, rate):
    w = W.astype(float)
    for unit in range(w.shape[1]):
        m = v = 0
        for t, g in enumerate(grads[awake[:, unit], :, unit], 1):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w[:, unit] -= rate * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w


@pytest.mark.parametrize("told", [True, False], ids=["alarm", "gradient rule"])
def test_each_unit_plays_adam_on_its_own_clock(told, x64):
    tx, grads = dg.per_unit(optax.adam(0.1)), GRADS.astype(float)

    def step(carry, given):
        updates, state = tx.update(given[0], carry[1], carry[0], awake=given[1])
        return (optax.apply_updates(carry[0], updates), state), None

    given = (tree(grads), {"a": AWAKE}) if told else (tree(grads * AWAKE[:, None]), None)
    play = jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), given)[0][0])
    found = matrix(play(tree(W.astype(float)))["a"])
    np.testing.assert_allclose(found, sleepy_adam(grads, AWAKE, 0.1), atol=1e-10)


def test_a_sleeper_does_not_change_by_one_bit():
    tx, start = dg.per_unit(optax.adamw(0.1, weight_decay=0.5)), W.copy()
    start[0, 1] = -0.0

    @jax.jit
    def step(params, state, grads, awake):
        updates, state = tx.update(grads, state, params, awake={"a": awake})
        return optax.apply_updates(params, updates), state

    before, poisoned = (tree(start), jax.jit(tx.init)(tree(start))), GRADS[0].copy()
    before = step(*before, tree(GRADS[1]), np.array([True, False, True, True]))
    poisoned[:, 1:3] = np.nan
    after = step(*before, tree(poisoned), np.array([True, False, False, True]))
    assert matrix(after[0]["a"])[:, 1].tobytes() == start[:, 1].tobytes()
    for old, new in zip(*map(jax.tree.leaves, jax.device_get((before, after))), strict=True):
        assert old[..., 1:3].tobytes() == new[..., 1:3].tobytes()
        assert (old[..., 0] != new[..., 0]).all()


def test_a_sleeper_keeps_even_the_oddest_floats_in_its_state():
    payload = np.uint32(0xFFC00123).view(np.float32)
    odd = np.array([np.inf, -np.inf, payload, -0.0, 1e-42, 1.0], np.float32)
    rule = optax.GradientTransformation(lambda _: jnp.asarray(odd), lambda g, s, w: (g, 0 * s + 2))
    tx, params = dg.per_unit(rule), tree(W)
    update = jax.jit(lambda state, awake: tx.update(params, state, params, awake={"a": awake})[1])
    (after,) = jax.tree.leaves(update(tx.init(params), np.array([True, False, False, True])))
    assert np.asarray(after)[:, 1].tobytes() == odd.tobytes()
    assert np.asarray(after)[3:, 0].tolist() == [2, 2, 2]


def normalised_descent():
    """On a whole layer, this would take other steps than on each unit."""
    return optax.stateless(lambda g, _: -0.1 * g / jnp.linalg.norm(g))


def after_one_normalised_step():
    inputs = np.c_[X, np.ones(len(X))]
    g = inputs.T @ (inputs @ W)
    return W - 0.1 * g / np.linalg.norm(g, axis=0)


def test_in_a_linen_train_state():
    @jax.jit
    def step(params):
        tx = optax.chain(dg.track_regret(), dg.per_unit(normalised_descent()))
        state = TrainState.create(apply_fn=nn.Dense(4).apply, params=params, tx=tx)
        grads = jax.grad(lambda p: jnp.sum(state.apply_fn({"params": p}, X) ** 2))(params)
        return state.apply_gradients(grads=grads).params

    np.testing.assert_allclose(matrix(step(tree(W)["a"])), after_one_normalised_step(), atol=1e-6)


def test_in_an_nnx_optimizer():
    # NNX leans on JAX's internals: that of Flax 0.12.12 cannot be imported with JAX 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    @nnx.jit
    def step():
        model = nnx.Dict(a=nnx.Linear(2, 4, rngs=nnx.Rngs(0)))
        model.a.kernel[...], model.a.bias[...] = W[:-1], W[-1]
        tx = optax.chain(dg.track_regret(), dg.per_unit(normalised_descent()))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, nnx.grad(lambda m: jnp.sum(m.a(X) ** 2))(model))
        return model, optimizer

    model, optimizer = step()
    found = np.vstack([model.a.kernel[...], model.a.bias[...]])
    np.testing.assert_allclose(found, after_one_normalised_step(), atol=1e-6)
    inputs = np.c_[X, np.ones(len(X))]
    g = 2 * inputs.T @ (inputs @ W)
    expected = (g * W).sum(0) + np.linalg.norm(g, axis=0)
    regret = dg.waking_regret(optimizer.opt_state, dg.L2Ball(1.0))
    np.testing.assert_allclose(regret["a"], expected, rtol=1e-5)


@pytest.mark.parametrize("source", ["argument", "state"])
def test_each_unit_has_its_own_randomness(source):
    def update(g, own_key, params=None, *, key=None):
        return jax.random.uniform(own_key if key is None else key, g.shape), own_key

    tx = dg.per_unit(optax.GradientTransformationExtraArgs(lambda _: jax.random.key(0), update))
    params = {"a": tree(W)["a"], "b": tree(W)["a"]}
    extra = {"key": jax.random.key(1)} if source == "argument" else {}
    draws = jax.jit(lambda p: tx.update(p, tx.init(p), p, **extra)[0])(params)
    assert len(np.unique([matrix(draws["a"]), matrix(draws["b"])])) == 2 * W.size


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"awake": {"b": AWAKE[0]}}, "Unknown layer 'b'"),
        ({"awake": {"a": AWAKE[0, :2]}}, "one flag a unit"),
        ({"awak": {"a": AWAKE[0]}}, "Did you mean 'awake'"),
    ],
)
def test_a_bad_alarm_is_refused(extra, message):
    for tx in (dg.per_unit(optax.sgd(0.1)), dg.track_regret()):
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda p, tx=tx: tx.update(p, tx.init(p), p, **extra), tree(W))


def test_what_cannot_be_a_player_is_refused():
    for player, message in [
        (optax.adam, "such as optax.sgd"),
        (optax.polyak_sgd(), "value"),
        (optax.contrib.muon(0.1), "whole"),
    ]:
        with pytest.raises(ValueError, match=message):
            dg.per_unit(player)


def test_a_state_too_large_for_memory_is_refused_with_its_size(monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "1")
    tx, params = dg.per_unit(dg.players.nprop(0.1, 1.0)), tree(np.zeros((785, 1024), np.float32))
    with pytest.raises(ValueError, match=r"1\.3 GB.*1\.0 GB.*'a'"):
        jax.eval_shape(tx.init, params)


@pytest.mark.parametrize("setting", ["8GB", "0", "inf"])
def test_a_bad_memory_setting_is_named(setting, monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", setting)
    with pytest.raises(ValueError, match="DEEPGAMES_MEMORY_GB"):
        jax.eval_shape(dg.per_unit(optax.adam(0.1)).init, tree(W))
