"""Each expert's curvature comes from the inputs that were routed to it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deepgames as dg

RANDOM = np.random.default_rng(0)
SHAPES = {"experts": (4, 3, 5), "head": (5, 2)}
WEIGHTS = {k: jnp.asarray(RANDOM.normal(size=s), "float32") for k, s in SHAPES.items()}


def ragged(w, x, routes):
    order = jnp.argsort(routes.ravel())
    sizes = jnp.bincount(routes.ravel(), length=len(w))
    return jax.lax.ragged_dot(x[order // routes.shape[1]], w, sizes)


EXPERTS = {
    "ragged": ragged,
    "gathered": lambda w, x, routes: jnp.einsum("bd,bkdh->bkh", x, w[routes]),
    "scaled": lambda w, x, routes: jnp.einsum("bd,bkdh->bkh", x, 2 * w[routes]),
    "vmapped": jax.vmap(lambda w, x, own: x @ w[own], (None, 0, 0)),
}


def observed(name, examples):
    x = RANDOM.normal(size=(examples, 3)).astype("float32")
    # Expert 0 has nearly every example, and expert 3 has none.
    routes = np.stack([np.zeros(examples, int), 1 + (np.arange(examples) % 5 == 0)], axis=1)
    routes[0, 0] = 1  # whose other expert is 2

    def loss(p, x, routes):
        return jnp.mean((jnp.tanh(EXPERTS[name](p["experts"], x, routes)) @ p["head"]) ** 2)

    reading = dg.read(loss, WEIGHTS, x, routes)
    own = [x[(routes == expert).any(axis=1)] for expert in range(4)]
    return reading, *reading.observe(WEIGHTS, x, routes)[1:], own


@pytest.mark.parametrize("name", EXPERTS)
def test_an_expert_sees_its_own_inputs(name):
    _, _, seen, own = observed(name, 10)
    for expert, x in enumerate(own):
        moments, sample = (
            seen.input_moments["experts"][expert],
            seen.input_sample["experts"][expert],
        )
        np.testing.assert_allclose(moments, x.T @ x / 20, atol=1e-6)
        np.testing.assert_array_equal(sample, np.pad(x, [(0, 20 - len(x)), (0, 0)]))


def test_a_busy_experts_sample_is_spread_over_its_inputs():
    _, _, seen, own = observed("ragged", 620)
    for x, sample in zip(own, np.asarray(seen.input_sample["experts"]), strict=True):
        places = np.nonzero((sample[:, None] == x).all(axis=-1))[1]
        assert len(set(places)) == len(places) == min(len(x), 512) == sample.any(axis=1).sum()
        assert not len(x) or places.max() >= len(x) - 2


def test_nprop_whitens_each_expert_by_its_own_inputs():
    reading, grads, seen, own = observed("ragged", 30)
    tx = dg.nprop_optimiser(reading, damping=0.1)
    state = jax.jit(lambda: tx.update(grads, tx.init(WEIGHTS), WEIGHTS, seen=seen)[1])()
    (whiteners,) = [v for v in jax.tree.leaves(state) if v.size == 36 and v.shape[-2:] == (3, 3)]
    for x, whitener in zip(own[:3], whiteners.reshape(4, 3, 3), strict=False):
        moment = x.T @ x * 3 / np.sum(x * x) + 0.1 * np.eye(3)
        np.testing.assert_allclose(whitener.T @ whitener, np.linalg.inv(moment), atol=1e-4)


@pytest.mark.parametrize("is_counted", [False, True])
def test_a_stack_has_its_own_inputs_and_depths(is_counted):
    w, x = RANDOM.normal(size=(2, 3, 3)).astype("f"), RANDOM.normal(size=(4, 3)).astype("f")

    def loss(w, x):
        if is_counted:
            return jax.lax.fori_loop(0, 2, lambda i, h: jnp.tanh(h @ w[i]), x).sum()
        return jax.lax.scan(lambda h, own: (jnp.tanh(h @ own), None), x, w)[0].sum()

    reading = dg.read(loss, w, x)
    assert reading.roster[""].depths.tolist() == [0, 0, 0, 1, 1, 1]
    expected = [h.T @ h / 4 for h in (x, np.tanh(x @ w[0]))]
    np.testing.assert_allclose(reading.observe(w, x)[2].input_moments[""], expected, atol=1e-5)


def test_experts_have_no_depth():
    assert np.isnan(observed("gathered", 10)[0].roster["experts"].depths).all()
