"""The plain optimisers against NumPy loops, and the matrices that they find in models."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames.network.stock.resnet import ResNet
from deepgames.network.stock.transformer import Transformer
from deepgames.players.plain import kernels_of

RATE, DECAY, B1, B2, ROUNDS = 0.05, 0.3, 0.8, 0.9, 9
SHAPES = {
    "table": (7, 4),
    "stack": (2, 4, 4),
    "heads": (4, 2, 2),
    "tall": (3, 4),  # stored as outputs x inputs
    "bias": (3,),
    "last": (3, 5),
}
# Each hidden leaf as a list of matrices of inputs x units, and back.
MATRICES = {
    "stack": (list, np.stack),
    "heads": (lambda v: [v.reshape(4, 4)], lambda m: m[0].reshape(4, 2, 2)),
    "tall": (lambda v: [v.T], lambda m: m[0].T),
}


def loss(w, tokens):
    x, _ = jax.lax.scan(lambda x, own: (jnp.tanh(x @ own), None), w["table"][tokens], w["stack"])
    x = jnp.tanh(jnp.einsum("bd,dhk->bhk", x, w["heads"])).reshape(-1, 4)
    return jnp.sum(jnp.tanh(x @ w["tall"].T + w["bias"]) @ w["last"])


def drawn(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape) for name, shape in SHAPES.items()}


def adam_steps(grads):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g * g
        yield m / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + 1e-8)


def nesterov_steps(grads):
    m = 0
    for g in grads:
        m = 0.9 * m + g
        yield g + 0.9 * m


def muon_steps(grads):
    """Newton-Schulz is a polynomial in the singular values, and here it is applied to them."""
    for m in nesterov_steps(grads):
        u, s, vt = np.linalg.svd(m, full_matrices=False)
        s = s / np.sqrt(np.sum(s**2))
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        yield 0.2 * np.sqrt(max(m.shape)) * (u * s) @ vt


def normuon_steps(grads):
    """A unit is a column. The matrix's step keeps the norm of Muon's, as in the authors' code."""
    v = 0
    for step in muon_steps(grads):
        v = 0.95 * v + 0.05 * np.mean(step**2, axis=0)
        yield step / np.sqrt(v) * np.linalg.norm(step) / np.linalg.norm(step / np.sqrt(v))


def soap_steps(grads, max_side=4096):
    """Algorithms 3 and 4 of Vyas et al., refreshed every third round."""
    first, *grads = grads
    moments = [(1 - B2) * first @ first.T, (1 - B2) * first.T @ first]
    sides = [side for side in (0, 1) if first.shape[side] <= max_side]
    u, _, vt = np.linalg.svd(first)
    q = [own if side in sides else np.eye(len(own)) for side, own in enumerate([u, vt.T])]
    m = v = np.zeros_like(first)
    yield m
    for t, g in enumerate(grads, 1):
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * (q[0].T @ g @ q[1]) ** 2
        step = q[0].T @ m @ q[1] / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + 1e-8)
        yield q[0] @ step @ q[1].T
        moments = [B2 * moments[0] + (1 - B2) * g @ g.T, B2 * moments[1] + (1 - B2) * g.T @ g]
        for side in sides if t % 3 == 0 else ():
            order = np.argsort(-np.diag(q[side].T @ moments[side] @ q[side]))
            q[side] = np.linalg.qr(moments[side] @ q[side][:, order])[0]
            v = v.take(order, side)


ADAM = {"b1": B1, "b2": B2}
CASES = {
    "adamw": (ADAM, adam_steps, adam_steps),
    "sgd": ({}, nesterov_steps, nesterov_steps),
    "muon": (ADAM | {"adam_scale": 2}, muon_steps, lambda g: (2 * s for s in adam_steps(g))),
    "normuon": (ADAM, normuon_steps, adam_steps),
    "soap": (ADAM | {"refresh": 3}, soap_steps, adam_steps),
    "soap/one side": (
        ADAM | {"refresh": 3, "max_side": 3},
        lambda grads: soap_steps(grads, 3),
        adam_steps,
    ),
}


def played(tx, weights, grads):
    def one_round(carry, g):
        step, state = tx.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], step), state), None

    stacked = jax.tree.map(lambda *each: jnp.stack(each), *grads)
    return jax.lax.scan(one_round, (weights, tx.init(weights)), stacked)[0][0]


@pytest.mark.parametrize("case", CASES)
def test_each_matches_a_numpy_loop(case, x64):
    constants, on_matrices, elsewhere = CASES[case]
    weights, grads = drawn(0), [drawn(seed) for seed in range(1, ROUNDS + 1)]
    make = getattr(dg.players, case.partition("/")[0])
    tx = make(dg.read(loss, weights, jnp.arange(3)), RATE, weight_decay=DECAY, **constants)
    found = jax.jit(lambda: played(tx, weights, grads))()
    for name, w in weights.items():
        own = [g[name] for g in grads]
        if name in MATRICES:
            split, join = MATRICES[name]
            each = [on_matrices(series) for series in zip(*map(split, own), strict=True)]
            steps = map(join, zip(*each, strict=True))
        else:
            steps = elsewhere(own)
        for step in steps:
            w = w - RATE * (step + DECAY * w * (name != "bias"))
        np.testing.assert_allclose(found[name], w, atol=1e-7, err_msg=name)


def against_draws(name, weights, **constants):
    grads = [drawn(seed) for seed in range(1, ROUNDS + 1)]
    tx = getattr(dg.players, name)(dg.read(loss, weights, jnp.arange(3)), **ADAM, **constants)
    return grads, jax.jit(lambda: played(tx, weights, grads))()


def test_muonh_keeps_each_matrix_and_the_head_on_its_sphere_and_lets_a_zero_matrix_grow(x64):
    weights = drawn(0) | {"tall": np.zeros((3, 4))}
    grads, found = against_draws("muonh", weights, learning_rate=0.3, adam_scale=0.5)

    def on_sphere(w, directions):
        radius, is_ball = np.linalg.norm(w) or np.sqrt(w.shape[1]), not w.any()
        for u in directions:
            w = w - 0.3 * radius * u / np.linalg.norm(u)
            w = w if is_ball and np.linalg.norm(w) < radius else w * radius / np.linalg.norm(w)
        return w

    for name, w in weights.items():
        series = [g[name] for g in grads]
        if name in MATRICES:
            split, join = MATRICES[name]
            pairs = zip(split(w), zip(*map(split, series), strict=True), strict=True)
            expected = join([on_sphere(matrix, muon_steps(each)) for matrix, each in pairs])
        elif name == "last":
            expected = on_sphere(w, adam_steps(series))
        else:
            expected = w - 0.15 * sum(adam_steps(series))
        np.testing.assert_allclose(found[name], expected, atol=1e-7, err_msg=name)


def test_schedule_free_adamw_is_algorithm_1_of_defazio_et_al(x64):
    grads, found = against_draws(
        "schedule_free_adamw", drawn(0), learning_rate=RATE, warmup=4, weight_decay=DECAY
    )
    for name, y in drawn(0).items():
        x, z, v, total = y, y, 0, 0
        for t, g in enumerate((own[name] for own in grads), 1):
            rate, v = RATE * min(t / 4, 1), B2 * v + (1 - B2) * g * g
            z = z - rate * (g / (np.sqrt(v / (1 - B2**t)) + 1e-8) + DECAY * y * (name != "bias"))
            total += rate**2
            x = x + rate**2 / total * (z - x)
            y = B1 * x + (1 - B1) * z
        np.testing.assert_allclose(found[name], y, atol=1e-7, err_msg=name)


def test_prodigy_follows_its_authors_rule_on_a_quadratic(x64):
    def flat(tree):
        return np.concatenate([np.ravel(tree[name]) for name in SHAPES])

    tree, reading = drawn(0), dg.read(loss, drawn(0), jnp.arange(3))
    tx = dg.players.prodigy(reading, 0.8, weight_decay=DECAY, **ADAM)
    state, update = tx.init(tree), jax.jit(tx.update)
    w = first = flat(tree)
    decays = flat({name: np.full(shape, name != "bias") for name, shape in SHAPES.items()})
    d, m, v, s, r, b3 = 1e-6, 0, 0, 0, 0, B2**0.5
    for t in range(1, 61):  # the gradient of ½‖w‖² is w
        step, state = update(tree, state, tree)
        tree = optax.apply_updates(tree, step)
        rate = 0.8 * d * np.sqrt(1 - B2**t) / (1 - B1**t)
        m, v = B1 * m + (1 - B1) * d * w, B2 * v + (1 - B2) * (d * w) ** 2
        r, s = b3 * r + d * rate * w @ (first - w), b3 * s + d * d * w
        d = max(d, r / np.abs(s).sum())
        w = w - rate * (m / (np.sqrt(v) + d * 1e-8) + DECAY * decays * w)
    assert d > 1e-3
    np.testing.assert_allclose(flat(tree), w, atol=1e-7)


def test_prodigy_waits_for_a_gradient_that_is_not_zero():
    w = jnp.zeros(1)
    found = played(dg.players.prodigy(dg.read(jnp.vdot, w, w)), w, [w, w + 3])
    # Its first estimate, times Adam's step in a second round.
    np.testing.assert_allclose(found, [-1e-6 * np.sqrt(1 - 0.99**2) / (1 - 0.9**2)], rtol=1e-5)


def test_a_search_space_names_only_arguments():
    with pytest.raises(ValueError, match="must name arguments.*'beta'"):
        dg.search_space(beta=(0.5, 0.9))(optax.sgd)


@pytest.mark.slow
def test_soap_under_vmap_is_the_same_and_factorises_single_matrices_in_a_loop(x64):
    weights, grads = drawn(0), [drawn(seed) for seed in range(1, ROUNDS + 1)]
    reading = dg.read(loss, weights, jnp.arange(3))

    def run(rate, scale):
        scaled = jax.tree.map(lambda g: scale * g, grads)
        return played(dg.players.soap(reading, rate, refresh=3), weights, scaled)

    rates, scales = jnp.array([0.01, 0.1]), jnp.array([1.0, 2.0])
    together = jax.jit(jax.vmap(run))(rates, scales)
    for name, alone in jax.jit(run)(rates[1], scales[1]).items():
        np.testing.assert_allclose(together[name][1], alone, atol=1e-7)
    program = jax.jit(jax.vmap(run)).trace(rates, scales).lower(lowering_platforms=("cpu",))
    calls = re.findall(r"@lapack_d(syevd|geqrf).* : \(tensor<(\w+)xf64>", program.as_text())
    assert {name for name, _ in calls} == {"syevd", "geqrf"}
    assert {shape for _, shape in calls} == {"4x4", "3x3"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "normuon", "soap"])
def test_a_zero_gradient_moves_nothing_in_bfloat16(name):
    weights = jax.tree.map(lambda v: jnp.asarray(v, jnp.bfloat16), drawn(0))
    tx = getattr(dg.players, name)(dg.read(loss, weights, jnp.arange(3)), weight_decay=0)
    found = played(tx, weights, [jax.tree.map(jnp.zeros_like, weights)] * 12)
    assert all((found[key] == weights[key]).all() for key in weights)


def shapes_in(function, weights, *args):
    return {k.leaf.path: k.shape for k in kernels_of(dg.read(function, weights, *args), "hidden")}


def shapes_of(model: nn.Module, x):
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def function(params, others):
        return model.apply({"params": params, **others}, x).sum()

    return shapes_in(function, variables.pop("params"), variables)


def test_the_matrices_of_a_transformer():
    found = shapes_of(Transformer(11, 5, 8, 1, 2), jnp.zeros((2, 5), int))
    attention = {f"attention/{part}": (1, 8, 8) for part in ("query", "key", "value", "out")}
    expected = attention | {"up": (1, 8, 32), "down": (1, 32, 8)}
    assert found == {f"block0/{name}/kernel": shape for name, shape in expected.items()}


def test_a_convolution_is_a_matrix_of_patches_by_filters():
    found = shapes_of(ResNet(10, 4, 1, 1, 1), jnp.zeros((2, 6, 6, 3)))
    assert sorted(found.values()) == [(1, 27, 4), (1, 36, 4), (1, 36, 4)]


def test_each_expert_has_a_matrix_and_a_tied_table_is_the_output_layer():
    def function(w, tokens):
        x = jnp.tanh(jnp.einsum("bd,bdh->bh", w["table"][tokens], w["picked"][tokens % 3]))
        x = jnp.einsum("ebh,ehd->ebd", x.reshape(2, -1, 5), w["batched"])
        return jnp.sum(jnp.tanh(x) @ w["table"].T)

    shapes = {"table": (7, 4), "picked": (3, 4, 5), "batched": (2, 5, 4)}
    found = shapes_in(function, {k: jnp.ones(own) for k, own in shapes.items()}, jnp.arange(6))
    assert found == {"picked": (3, 4, 5), "batched": (2, 5, 4)}


def test_bad_input():
    w = jnp.ones((3, 2))
    reading = dg.read(lambda w, x: jnp.sum(x @ w), w, jnp.ones(3))
    with pytest.raises(ValueError, match="would be AdamW"):
        dg.players.muon(reading)
    with pytest.raises(ValueError, match="b2 must be"):
        dg.players.adamw(reading, b2=1.0)
    with pytest.raises(ValueError, match="weights in float32"):
        dg.players.schedule_free_adamw(reading).init(w.astype(jnp.bfloat16))
    for name in dg.players.RIVALS:
        with pytest.raises(ValueError, match="first argument is a reading"):
            getattr(dg.players, name)(0.01)
