"""Layers' roles, and weights that are changed on their way to a product."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient

import deepgames as dg
from deepgames.players.plain import kernels_of

SHAPES = {
    "table": (10, 6),
    "w": (6, 8),
    "head": (8, 10),
    "value": (8, 1),
    "a": (8, 2),
    "b": (2, 10),
}
RANDOM = np.random.default_rng(0)
WEIGHTS = {k: jnp.asarray(RANDOM.normal(size=s), "float32") for k, s in SHAPES.items()}
IDS, MASK, FROZEN = jnp.array([1, 4, 4, 7]), np.tri(6, 8, dtype=bool), np.ones((8, 10), "float32")
TRUNK = {"table": "embedding", "w": "hidden"}


def trunk(p, ids):
    return jax.nn.relu(p["table"][ids] @ p["w"])


def error(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, IDS).mean()


def plain(p, ids):
    return error(trunk(p, ids) @ p["head"])


def fed_back(p, ids):
    def turn(x, _):
        y = jnp.tanh(x @ p["w"]) @ p["head"]
        return y[:, :6], error(y)

    return jax.lax.scan(turn, p["table"][ids], length=3)[1].sum()


def actor_critic(p, ids):
    h = trunk(p, ids)
    return error(h @ p["head"]) + jnp.mean((h @ p["value"]) ** 2)


def lora(p, ids):
    h = trunk(p, ids)
    return error(h @ FROZEN + 0.5 * (h @ p["a"] @ p["b"]))


def dora(p, ids):
    merged = FROZEN + p["a"] @ p["b"]
    return error(trunk(p, ids) @ (merged / jnp.linalg.norm(merged, axis=0)))


def by_ctc(p, ids):
    logits = (trunk(p, ids) @ p["head"])[None]
    return optax.ctc_loss(logits, jnp.zeros((1, 4)), ids[None, :2], jnp.zeros((1, 2))).mean()


def hidden_head(p, ids):
    return error(jax.lax.cond(ids[0] > 0, jnp.dot, jnp.dot, trunk(p, ids), p["head"]))


HEAD, FACTORS = {"head": "output"}, {"a": "hidden", "b": "hidden"}
MODELS = {
    "plain": (plain, HEAD),
    "penalty on a table": (lambda p, i: plain(p, i) + 1e-9 * jnp.sum(p["table"] ** 2), HEAD),
    "penalty on activations": (lambda p, i: plain(p, i) + jnp.abs(trunk(p, i)).sum(), HEAD),
    "actor-critic": (actor_critic, HEAD | {"value": "output"}),
    "lora": (lora, FACTORS),
    "merged lora": (lambda p, i: error(trunk(p, i) @ (FROZEN + p["a"] @ p["b"])), FACTORS),
    "dora": (dora, FACTORS),
    "labels in a product": (by_ctc, HEAD),
    "linear": (lambda p, i: error(trunk(p, i) @ p["a"] @ p["b"]), {"a": "hidden", "b": "output"}),
    "frozen head": (lambda p, i: error(trunk(p, i) @ FROZEN), {}),
    "stopped head": (lambda p, i: error(trunk(p, i) @ stop_gradient(p["head"])), {}),
    "unread head": (hidden_head, {}),
    "tied table": (lambda p, i: error(trunk(p, i)[:, :6] @ p["table"].T), {}),
    "graph": (lambda p, i: error(np.tri(4, dtype="f") @ (trunk(p, i) @ p["head"])), HEAD),
    "fed back": (fed_back, HEAD),
}


@pytest.mark.parametrize("name", MODELS)
def test_roles(name):
    loss, expected = MODELS[name]
    found = {name: own.role for name, own in dg.read(loss, WEIGHTS, IDS).roster.items()}
    assert found == dict.fromkeys(SHAPES, "other") | TRUNK | expected


PENALTIES = {
    "vdot": lambda p: optax.tree.vdot(p, p),
    "flat": lambda p: 0.1 * (flat := ravel_pytree(p)[0]) @ flat,
    "anchored": lambda p: jnp.vdot(moved := p["bias"] - np.arange(8), moved),
    "orthogonal": lambda p: sum(jnp.sum((p[name] @ p[name].T) ** 2) for name in ("w", "head")),
}


def units_of(reading):
    return {n: (own.kind, own.role, own.units, own.size) for n, own in reading.roster.items()}


@pytest.mark.parametrize("name", PENALTIES)
def test_a_product_of_weights_with_themselves_is_no_layer(name):
    def loss(p, x):
        return PENALTIES[name](p) + error(jnp.tanh(x @ p["w"] + p["bias"]) @ p["head"])

    p = {"w": WEIGHTS["w"], "bias": jnp.ones(8), "head": FROZEN}
    wanted = {"w": ("dense", "hidden", 8, 7), "head": ("dense", "output", 10, 8)}
    assert units_of(dg.read(loss, p, jnp.ones((4, 6)))) == wanted


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
@pytest.mark.parametrize("derivative", [jax.grad, jax.hessian])
def test_a_derivative_in_the_inputs_turns_no_layer_round(derivative, wrap):
    @wrap
    def field(p, x):
        return jnp.sum(jnp.tanh(x @ p["w"] + p["bias"]) @ p["head"])

    def slopes(p, x):
        return jnp.sum(jax.vmap(derivative(field, 1), (None, 0))(p, x) ** 2)

    p, x = {"w": WEIGHTS["w"], "bias": jnp.ones(8), "head": FROZEN}, jnp.ones((4, 6))
    wanted = {"w": ("dense", "hidden", 8, 7), "head": ("dense", "output", 10, 8)}
    assert units_of(dg.read(lambda p, x: slopes(p, x) + field(p, x), p, x)) == wanted
    alone = dg.read(slopes, p, x)
    assert "only inside a backward pass" in alone.unread["head"]
    assert wrap is jax.checkpoint or units_of(alone)["w"] == wanted["w"]


@pytest.mark.parametrize(
    "after", [lambda z, x: z + jax.nn.standardize(x), lambda z, x: z / jnp.linalg.norm(z)]
)
def test_a_bias_beside_a_normalisation_stays_with_its_kernel(after):
    def loss(p, x):
        return error(after(x @ p["w"] + p["bias"], x))

    reading = dg.read(loss, {"w": jnp.ones((8, 8)), "bias": jnp.ones(8)}, jnp.ones((4, 8)))
    assert units_of(reading) == {"w": ("dense", "output", 8, 9)}


def test_the_root_of_a_width_is_no_normalisation():
    reading = dg.read(lambda shift, x: error(x * jnp.sqrt(10) + shift), FROZEN[0], FROZEN[:4])
    assert reading.roster[""].kind == "elementwise"


def test_masked_factors_keep_their_units():
    def loss(p, x):
        return error(x @ jnp.where(np.tri(8, 10) > 0, p["a"] @ p["b"], 0))

    found = units_of(dg.read(loss, {name: WEIGHTS[name] for name in "ab"}, jnp.ones((4, 8))))
    assert found == {"a": ("dense", "hidden", 2, 8), "b": ("dense", "hidden", 10, 2)}


def test_a_padded_kernel_keeps_its_units():
    def loss(w, x):
        return error(jax.nn.relu(x @ jnp.pad(w, [(0, 0), (1, 2)])))

    w, x = WEIGHTS["w"], WEIGHTS["table"][:4]
    seen = dg.read(loss, w, x).observe(w, x)[2]
    np.testing.assert_allclose(seen.shares[""], np.mean(np.asarray(x) @ np.asarray(w) > 0, axis=0))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("head", lambda w: jnp.linalg.qr(w.T)[0].T),
        ("table", lambda w: jnp.concatenate([jnp.zeros((1, 6)), w])),
    ],
)
def test_a_matrix_that_is_lost_on_its_way_to_the_data_is_listed_as_unread(name, change):
    p = {key: WEIGHTS[key] for key in ("table", "w", "head")}
    reading = dg.read(lambda p, ids: plain(p | {name: change(p[name])}, ids), p, IDS)
    assert list(reading.unread) == [name] and reading.roster["w"].role == "hidden"


def test_roles_are_printed_and_can_be_overridden():
    reading = dg.read(plain, WEIGHTS, IDS, roles={"head": "hidden", "w": "other"})
    assert [kernel.leaf.path for kernel in kernels_of(reading, "hidden")] == ["head"]
    assert ["head", "dense", "hidden"] in [line.split()[:3] for line in repr(reading).splitlines()]
    game = dg.Game(nn.Dense(3), dg.errors.squared, optax.sgd(1), roles={"dense": "hidden"})
    state = jax.eval_shape(game.init, jax.random.key(0), jnp.ones((1, 2)))
    assert game.roster(state)[""].role == "hidden"
    for roles, message in [
        ({"head": "hiden"}, "hidden"),
        ({"hed": "hidden"}, "head"),
        ({"value": "hidden"}, "is a matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            dg.read(plain, WEIGHTS, IDS, roles=roles)


@pytest.mark.parametrize(
    "rows",
    [
        lambda table, ids: jax.nn.one_hot(ids, 10) @ table,
        lambda table, ids: (table.T @ (jnp.arange(10)[:, None] == ids)).T,
        lambda table, ids: jax.vmap(lambda i: jax.nn.one_hot(i, 10) @ jnp.tanh(table))(ids),
    ],
)
def test_a_product_with_one_hot_rows_is_a_lookup(rows):
    def loss(p, ids):
        return error(jnp.tanh(rows(p["table"], ids) @ p["w"]) @ p["head"])

    reading = dg.read(loss, WEIGHTS, IDS)
    table = reading.roster["table"]
    assert (table.kind, table.role, table.units) == ("embedding", "embedding", 10)
    seen = reading.observe(WEIGHTS, jnp.array([1, 4, 4, -1]))[2]  # -1 is no row at all
    assert np.flatnonzero(seen.awake["table"]).tolist() == [1, 4]
    np.testing.assert_allclose(seen.shares["table"], np.bincount([1, 4, 4], minlength=10) / 4)


def test_rows_that_are_matrices_are_still_an_embedding():
    def loss(p, ids):
        return error((2 * p["table"][ids]).reshape(-1, 8) @ p["head"])

    table = dg.read(loss, {"table": jnp.ones((10, 2, 4)), "head": FROZEN}, IDS).roster["table"]
    assert (table.role, table.units) == ("embedding", 10)


def straight_through(function):
    changed = jax.custom_vjp(function)
    changed.defvjp(lambda w: (function(w), None), lambda _, slope: (slope,))
    return changed


def spectral(w):
    v = stop_gradient(w.T @ np.ones(6, "float32"))
    return w / (stop_gradient(w @ v) @ (w @ v))


ELEMENTWISE = {
    "where": lambda w: jnp.where(MASK, w, 0),
    "pruned": lambda w: jnp.where(jnp.abs(w) > 0.5, w, 0),
    "set": lambda w: w.at[np.diag_indices(6)].set(0),
    "tanh": jnp.tanh,
    "abs": jnp.abs,
    "clip": lambda w: jnp.clip(w, -0.5, 0.5),
    "softplus": jax.nn.softplus,
    "two ways": lambda w: w * jax.nn.sigmoid(w),
    "rounded": lambda w: w + stop_gradient(jnp.round(w) - w),
    "custom sign": straight_through(jnp.sign),
}
STANDARDISED = {
    "weight norm": lambda w: w / jnp.linalg.norm(w, axis=0),
    "masked weight norm": lambda w: w * MASK / jnp.sqrt(jnp.sum((w * MASK) ** 2, axis=0) + 1),
    "standardised": lambda w: (w - w.mean(axis=0)) / w.std(axis=0),
    "masked and standardised": lambda w: jax.nn.standardize(jnp.where(MASK, w, 0), axis=0),
    "softmax": lambda w: jax.nn.softmax(w, axis=0),
    "spectral norm": spectral,
    "custom quantiser": straight_through(lambda w: jnp.round(w / jnp.abs(w).max(axis=0))),
}


@pytest.mark.parametrize("name", ELEMENTWISE | STANDARDISED)
def test_a_changed_weight_is_its_products_layer(name):
    change = (ELEMENTWISE | STANDARDISED)[name]
    p = {key: WEIGHTS[key] for key in ("table", "w", "head")}
    reading = dg.read(lambda p, ids: plain(p | {"w": change(p["w"])}, ids), p, IDS)
    layer = reading.roster["w"]
    assert (layer.kind, layer.role, layer.units, reading.unread) == ("dense", "hidden", 8, {})
    seen = reading.observe(p, IDS, needs=["inputs"])[2]
    x = np.asarray(p["table"])[IDS]
    passes = x @ np.asarray(change(p["w"])) > 0
    np.testing.assert_allclose(seen.shares["w"], passes.mean(axis=0))
    np.testing.assert_array_equal(seen.awake["w"], passes.any(axis=0) | (name in STANDARDISED))
    np.testing.assert_array_equal(seen.input_sample["w"], x)
    assert "w" not in seen.inputs  # times δ, they are not its gradient


def test_a_gain_and_a_deviation_are_not_layers_of_the_product():
    def loss(p, x, key):
        mean = x @ (p["gain"] * p["w"] / jnp.linalg.norm(p["w"], axis=0))
        return jnp.sum(jnp.tanh(mean + jnp.exp(p["log_std"]) * jax.random.normal(key, mean.shape)))

    p = {"w": WEIGHTS["w"], "gain": jnp.ones((1, 8)), "log_std": jnp.zeros(8)}
    layers = dg.read(loss, p, jnp.ones((4, 6)), jax.random.key(0)).roster
    found = {name: (own.role, own.size) for name, own in layers.items()}
    assert found == {"w": ("output", 6), "gain": ("other", 8), "log_std": ("other", 8)}
