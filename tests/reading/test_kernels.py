"""Reading through fused attention, and through Pallas kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import pallas

import deepgames as dg
from deepgames.network.stock import gpt
from deepgames.reading.gates import Paths


@pytest.mark.parametrize("remat", [False, True])
def test_fused_attention_is_read_as_plain_attention_is(remat, monkeypatch):
    model, tokens = gpt.GPT(11, 16, 1, 2, remat, jnp.bfloat16), jnp.zeros((2, 8), int)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)["params"]

    def loss(params, tokens):
        logits = model.apply({"params": params}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    plain = dg.read(loss, params, tokens)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(gpt, "attention_kernel", lambda *_: "cudnn")
    jax.clear_caches()  # remat would give the plain trace again
    fused = dg.read(loss, params, tokens)
    assert fused.unread == {}
    assert fused.division == plain.division
    trace = fused._traced(params, (tokens,))[0]
    outputs = [use.output for layer in trace.layers.values() for use in layer.uses]
    assert all(trace.gates.is_known(value, Paths.DIRECT) for value in outputs)  # so no share is NaN
    lowered = jax.jit(fused.observe).trace(params, tokens).lower(lowering_platforms=("cuda",))
    assert "cudnn$fmha" in lowered.as_text()


def in_pallas(function):
    def kernel(x, result):
        result[...] = function(x[...])

    def forward(x):
        return pallas.pallas_call(kernel, jax.eval_shape(function, x), interpret=True)(x)

    fused = jax.custom_vjp(forward)
    fused.defvjp(lambda x: (forward(x), x), lambda x, slope: jax.vjp(function, x)[1](slope))
    return fused


def attention(x):
    return jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), x @ x.T, -1e9)) @ x


def rectifier(x):
    return jnp.maximum(x, 0)


def identity(x):
    return x


# A kernel, what follows it, and whether the two are a rectifier; or None if that cannot be read.
KERNELS = {
    "rectifier": (rectifier, identity, True),
    "squared rectifier": (lambda x: jnp.where(x > 0, x * x, 0), identity, True),
    "before a rectifier": (lambda x: 2 * x, rectifier, True),
    "tanh": (jnp.tanh, identity, False),
    "rms norm": (lambda x: x * jax.lax.rsqrt((x * x).mean(1, keepdims=True)), identity, False),
    "softmax": (jax.nn.softmax, identity, False),
    "attention": (attention, rectifier, False),
    "hidden gate": (lambda x: attention(rectifier(x)), identity, None),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_pallas_kernel_between_two_layers(name):
    function, after, is_gate = KERNELS[name]
    random = np.random.default_rng(0)
    x, first, last = (random.normal(size=s).astype("f") for s in [(3, 4), (4, 8), (8, 2)])
    params = {"first": first, "last": last}

    def loss(p, x, between=in_pallas(function)):  # noqa: B008
        return jnp.sum(jnp.sin(after(between(x @ p["first"])) @ p["last"]))

    reading = dg.read(loss, params, x)
    assert [own.role for own in reading.roster.values()] == ["hidden", "output"]
    _, grads, seen = reading.observe(params, x)
    expected = jax.jit(jax.grad(lambda p: loss(p, x, function)))(params)
    np.testing.assert_allclose(grads["first"], expected["first"], atol=1e-5)
    passes = x @ first > 0 if is_gate else np.ones((3, 8), bool)
    np.testing.assert_array_equal(seen.awake["first"], passes.any(axis=0))
    np.testing.assert_allclose(seen.shares["first"], np.nan if is_gate is None else passes.mean(0))
    inputs = after(function(x @ first))
    np.testing.assert_allclose(seen.input_sample["last"], inputs, atol=1e-5)
