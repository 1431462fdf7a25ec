"""NProp on a model's inputs, against a NumPy loop that keeps the moment and takes its powers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames.network.stock.resnet import ResNet
from deepgames.network.stock.transformer import Transformer
from tests.reading import zoo

RATE, DECAY, MOMENTUM, DAMPING, B1, B2 = 0.02, 0.3, 0.8, 0.05, 0.7, 0.9
CONSTANTS = {"momentum": MOMENTUM, "weight_decay": DECAY, "damping": DAMPING, "refresh": 3}


class SpectralOracle:
    def __init__(self, blocks=None):
        self.t, self.momentum, self.blocks = 0, 0, blocks

    def step(self, g, x):
        if self.t % 3 == 0:
            moment = x.T @ x / np.trace(x.T @ x) * len(g) + DAMPING * np.eye(len(g))
            if self.blocks is not None:
                moment *= np.equal.outer(self.blocks, self.blocks)
            self.moment = moment if self.t == 0 else (self.moment + moment) / 2
        self.t, self.momentum = self.t + 1, MOMENTUM * self.momentum + g
        values, vectors = np.linalg.eigh(self.moment)
        root = vectors / np.sqrt(values) @ vectors.T
        u, s, vt = np.linalg.svd(root @ (g + MOMENTUM * self.momentum), full_matrices=False)
        s = s / np.sqrt(np.sum(s**2))
        for _ in range(3):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        step = root @ (u * s) @ vt
        return 0.2 * step / np.sqrt(np.mean(step**2, axis=0))


class AdamOracle:
    def __init__(self, b1):
        self.t, self.b1, self.m, self.v = 0, b1, 0, 0

    def step(self, g):
        self.t += 1
        self.m, self.v = self.b1 * self.m + (1 - self.b1) * g, B2 * self.v + (1 - B2) * g * g
        return self.m / (1 - self.b1**self.t) / (np.sqrt(self.v / (1 - B2**self.t)) + 1e-8)


@pytest.mark.parametrize(
    ("shape", "max_side", "blocks"),
    [((5, 3), 8, None), ((3, 6), 8, None), ((7, 4), 3, [0, 0, 0, 1, 1, 1, 2])],
)
def test_the_rule_matches_a_numpy_loop(shape, max_side, blocks, x64):
    rng, oracle = np.random.default_rng(0), SpectralOracle(blocks)
    player = dg.players.nprop_spectral(lambda t: RATE / (1 + t), max_side=max_side, **CONSTANTS)
    w, mixing = rng.normal(size=shape), rng.normal(size=(shape[0], shape[0]))
    state, update = player.init(w), jax.jit(player.update)
    for t in range(10):
        g, x = rng.normal(size=shape), rng.normal(size=(9, shape[0])) @ mixing
        step, state = update(g, state, w, input_sample=x)
        want = -RATE / (1 + t) * (oracle.step(g, x) + DECAY * w)
        np.testing.assert_allclose(step, want, atol=1e-8)
        w = w + want


def passed_through(w, tokens):
    """The loss, and the inputs of each hidden layer. Two layers are stacked, and one used twice."""

    def stacked(x, own):
        return jnp.tanh(x @ own), x

    first, stack = jax.lax.scan(stacked, w["table"][tokens], w["stack"])
    second = jnp.tanh(first @ w["twice"] + w["bias"])
    logits = jnp.tanh(second @ w["twice"] + w["bias"]) @ w["head"]
    return jnp.sum(jnp.sin(logits)), (stack, jnp.concatenate([first, second]))


@pytest.mark.slow
def test_a_whole_model_matches_a_numpy_loop(x64):
    rng = np.random.default_rng(1)
    shapes = {"table": (9, 4), "stack": (2, 4, 4), "twice": (4, 4), "bias": (4,), "head": (4, 3)}
    ours = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    reading = dg.read(passed_through, ours, np.arange(6), has_aux=True)
    tx = dg.nprop_optimiser(reading, RATE, b1=B1, b2=B2, adam_scale=2, **CONSTANTS)

    @jax.jit
    def step(w, state, tokens):
        _, grads, seen = reading.observe(w, tokens)
        updates, state = tx.update(grads, state, w, seen=seen)
        return optax.apply_updates(w, updates), state

    w, state, slopes = dict(ours), tx.init(ours), jax.jit(jax.grad(passed_through, has_aux=True))
    *stack, twice = (SpectralOracle() for _ in range(3))
    table, head = AdamOracle(0), AdamOracle(B1)
    for tokens in rng.integers(8, size=(8, 6)):
        g, (by_depth, both) = jax.device_get(slopes(w, tokens))
        joined = twice.step(np.vstack([g["twice"], g["bias"]]), np.c_[both, np.ones(12)])
        steps = {
            "table": 2 * table.step(g["table"]),
            "stack": np.stack(
                [own.step(g["stack"][n], by_depth[n]) for n, own in enumerate(stack)]
            ),
            "twice": joined[:-1],
            "bias": joined[-1],
            "head": 2 * head.step(g["head"]),
        }
        awake = {"table": np.isin(np.arange(9), tokens)[:, None]}
        w = {n: v - awake.get(n, 1) * RATE * (steps[n] + DECAY * v) for n, v in w.items()}
        before, (ours, state) = ours, step(ours, state, tokens)
        np.testing.assert_array_equal(ours["table"][8], before["table"][8])
    for name in shapes:
        np.testing.assert_allclose(ours[name], w[name], atol=1e-7, err_msg=name)


def test_float32_keeps_the_inverse_through_a_thousand_refreshes_on_collinear_inputs():
    rng, d = np.random.default_rng(0), 32
    xs = (rng.normal(size=(1000, 16, 2)) @ rng.normal(size=(2, d)) + 3).astype(np.float32)
    player, w = dg.players.nprop_spectral(RATE, damping=1e-3, refresh=1), jnp.ones((d, 2))

    def one_round(state, x):
        return player.update(w, state, w, input_sample=x)[1], None

    whitener = np.float64(jax.lax.scan(one_round, player.init(w), xs)[0].whitener[0, 0])
    moment = 0
    for x in np.float64(xs):
        moment = (moment + x.T @ x / np.sum(x * x) * d + 1e-3 * np.eye(d)) / 2
    np.testing.assert_allclose(whitener @ moment @ whitener.T, np.eye(d), atol=1e-3)


AWKWARD = {
    "ordinary": lambda x: x,
    "zero": np.zeros_like,
    "constant": lambda x: np.full_like(x, 3),
    "collinear": lambda x: x[..., :1] * np.arange(6, dtype=np.float32),
    "tiny": lambda x: 1e-30 * x,
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_learns_from_awkward_inputs(dtype):
    layers = [nn.Dense(8, use_bias=False, dtype=dtype), nn.tanh, nn.Dense(8, dtype=dtype), nn.relu]
    model = nn.Sequential([*layers, nn.Dense(1, dtype=dtype), lambda y: y.astype("float32")])
    game = dg.Game(model, dg.errors.squared, dg.nprop_optimiser)
    play = jax.jit(lambda x, y: game.play(game.init(jax.random.key(0), x[0]), (x, y)))
    x = np.random.default_rng(0).normal(size=(300, 16, 6)).astype(np.float32)
    for name, spoil in AWKWARD.items():
        state, metrics = play(spoil(x), 1 + spoil(x)[..., 0] / 4)
        assert all(
            np.isfinite(v).all() for v in jax.tree.leaves((state.params, state.links["players"]))
        )
        assert metrics["loss"][-50:].mean() < metrics["loss"][0] / 10, name


@pytest.mark.parametrize("sample", [0.0, np.inf, np.nan])
def test_a_sample_with_no_scale_leaves_the_moment_as_it_was(sample):
    player, w = dg.players.nprop_spectral(RATE, refresh=1), jnp.ones((3, 2))
    update = jax.jit(player.update)
    _, before = update(w, player.init(w), w, input_sample=1e30 * jnp.tri(3))
    step, after = update(w, before, w, input_sample=jnp.full((3, 3), sample))
    assert np.isfinite(step).all() and not np.allclose(before.whitener[0, 0], np.eye(3))
    np.testing.assert_array_equal(after.whitener, before.whitener)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:NProp")
@pytest.mark.parametrize(
    "name",
    ["resnet", "equinox_convnet", "gpt", "gru", "gathered_experts", "dispatched_experts"],
)
def test_a_small_step_goes_downhill_in_every_layer_of_other_peoples_models(name):
    case = zoo.ZOO[name]()
    reading = dg.read(case.loss, case.params, *case.args)
    tx = dg.nprop_optimiser(reading, 1e-3, weight_decay=0)

    def first(params):
        _, grads, seen = reading.observe(params, *case.args)
        return grads, tx.update(grads, tx.init(params), params, seen=seen)[0]

    grads, steps = map(reading.roster.split, jax.jit(first)(case.params))
    for layer, g in grads.items():
        assert np.vdot(g, steps[layer]) < 0 or np.abs(g).max() < 1e-6, layer


@pytest.mark.slow
def test_an_nnx_game_that_accumulates_plays_as_one_that_does_not():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), nnx.tanh, nnx.Linear(8, 1, rngs=rngs))
    x = np.random.default_rng(0).normal(size=(5, 12, 3)).astype(np.float32)

    def played(parts):
        game = dg.Game(model, dg.errors.squared, dg.nprop_optimiser, accumulate=parts)
        start = game.init(jax.random.key(0), x[0])
        return jax.tree.leaves(jax.jit(game.play)(start, (x, np.sin(x.sum(axis=-1))))[0].params)

    for whole, in_parts in zip(played(1), played(3), strict=True):
        np.testing.assert_allclose(whole, in_parts, atol=1e-5)


def read_model(model, x):
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    params = variables.pop("params")

    def loss(params, others, x):
        return model.apply({"params": params, **others}, x).sum()

    return dg.read(loss, params, variables, x), params


def test_its_state_is_smaller_than_adamws_on_a_model_of_distilgpt2s_size():
    reading, params = read_model(Transformer(50257, 1024, 768, 6, 12), np.zeros((1, 8), np.int32))
    ours, adams = (
        sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(tx.init, params)))
        for tx in (dg.nprop_optimiser(reading), optax.adamw(1e-3))
    )
    assert ours < adams


def test_every_convolution_of_a_resnet_is_whitened():
    reading, params = read_model(ResNet(10, 4, 1, 1, 1), np.zeros((2, 6, 6, 3), np.float32))
    layers = jax.eval_shape(lambda w: dg.nprop_optimiser(reading).init(w).by_layer(), params)
    sides = [own.whitener.shape[-1] for own in layers.values() if hasattr(own, "whitener")]
    assert sorted(sides) == [27, 36, 36]


def test_it_says_what_it_cannot_do():
    def loss(w, x):
        return jnp.sum(jnp.tanh(x @ (w["a"] @ w["b"])) @ w["head"])

    w, x = {"a": jnp.ones((2, 2)), "b": jnp.ones((2, 3)), "head": jnp.ones((3, 2))}, jnp.ones(2)
    reading = dg.read(loss, w, x)
    tx, (_, grads, seen) = dg.nprop_optimiser(reading), reading.observe(w, x)
    with pytest.warns(UserWarning, match="cannot see the inputs of 'a', 'b'"):
        jax.eval_shape(lambda: tx.update(grads, tx.init(w), w, seen=seen))
    with pytest.raises(ValueError, match="seen=seen"):
        tx.update(grads, tx.init(w), w)
    with pytest.warns(UserWarning, match="every layer plays Adam"):
        dg.nprop_optimiser(dg.read(lambda w: jnp.sum(x @ w), w["b"]))
    with pytest.raises(ValueError, match="first argument is a reading"):
        dg.nprop_optimiser(0.01)
    for bad in [{"momentum": 1}, {"damping": 0}, {"refresh": 0}, {"b2": 9}, {"weight_decay": -1}]:
        with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
            dg.nprop_optimiser(reading, **bad)
