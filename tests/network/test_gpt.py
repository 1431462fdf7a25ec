"""The stock GPT, against the same model written out in NumPy."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from deepgames.lab.config import built_ins
from deepgames.network.stock.gpt import GPT, attention_kernel


def norm(x):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def oracle(p, tokens, heads):
    x = norm(p["tokens"]["embedding"][tokens])
    for block in (p["block0"], p["block1"]):
        w = {name: next(iter(own.values())) for name, own in block.items()}
        q, k, v = (
            (norm(x) * w["norm1"] @ w[name]).reshape(len(x), heads, -1)
            for name in ("query", "key", "value")
        )
        q, k, half = norm(q) * w["query_norm"], norm(k) * w["key_norm"], q.shape[-1] // 2
        q, k = (own[..., :half] + 1j * own[..., half:] for own in (q, k))
        mixed = np.zeros_like(v)
        for t, head in np.ndindex(len(x), heads):
            turns = np.exp(1j * np.outer(t - np.arange(t + 1), 1e4 ** (-np.arange(half) / half)))
            scores = (q[t, head] * turns * k[: t + 1, head].conj()).real.sum(axis=1)
            odds = np.exp(scores / np.sqrt(2 * half))
            mixed[t, head] = odds @ v[: t + 1, head] / odds.sum()
        x = x + mixed.reshape(x.shape) @ w["out"]
        x = x + np.maximum(norm(x) * w["norm2"] @ w["up"], 0) ** 2 @ w["down"]
    return norm(x) * p["norm"]["scale"] @ p["head"]["kernel"]


@pytest.mark.parametrize("remat", [False, True])
def test_its_logits(remat):
    model, tokens = GPT(7, 8, 2, 2, remat), np.array([[3, 1, 4, 1, 5]])
    random, shapes = np.random.default_rng(0), jax.eval_shape(model.init, jax.random.key(0), tokens)
    variables = jax.tree.map(lambda v: random.normal(size=v.shape) / 2, shapes)
    expected = oracle(variables["params"], tokens[0], heads=2)
    np.testing.assert_allclose(jax.jit(model.apply)(variables, tokens)[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("maker", "capability", "dtype", "head_size", "expected"),
    [
        ("cuda", "9.0", jnp.bfloat16, 64, "cudnn"),
        ("cuda", "8.0", jnp.float16, 128, "cudnn"),
        ("cuda", "9.0", jnp.float32, 64, "xla"),
        ("cuda", "9.0", jnp.bfloat16, 12, "xla"),
        ("cuda", "8.6", jnp.bfloat16, 256, "xla"),
        ("cuda", "7.5", jnp.bfloat16, 64, "xla"),
        ("rocm", "gfx942", jnp.bfloat16, 64, "xla"),
    ],
)
def test_the_kernel_suits_the_device(maker, capability, dtype, head_size, expected, monkeypatch):
    client = SimpleNamespace(platform_version=f"PJRT C API\n{maker} 12080")
    device = SimpleNamespace(platform="gpu", client=client, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert attention_kernel(dtype, head_size) == expected


def test_heads_of_odd_size_are_refused():
    with pytest.raises(ValueError, match="twice heads"):
        built_ins.gpt(7, (5,), width=6, heads=2)
