"""A decoder with RMSNorm, rotary places, normalised queries and keys, and squared rectifiers."""

import functools
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

ROTARY_BASE = 10_000.0


def attention_kernel(dtype: DTypeLike, head_size: int) -> Literal["cudnn", "xla"]:
    """cuDNN's fused kernel where it can run: half precision on NVIDIA's Ampere or later."""
    device = jax.default_device.value or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if device.platform != "gpu" or "cuda" not in device.client.platform_version:
        return "xla"
    generation = int(device.compute_capability.split(".")[0])
    fits = head_size % 8 == 0 and head_size <= (256 if generation == 9 else 128)
    is_half = jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16)
    return "cudnn" if generation >= 8 and fits and is_half else "xla"


def rotate(x: Array) -> Array:
    """Rotary places (Su et al., 2021), for x of shape [batch, time, heads, head size]."""
    half = x.shape[-1] // 2
    # In bfloat16, places beyond 256 would share their angles.
    places, pairs = (jnp.arange(n, dtype=jnp.float32) for n in (x.shape[1], half))
    angles = places[:, None, None] * ROTARY_BASE ** (-pairs / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    turned = [first * cos - second * sin, first * sin + second * cos]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class GPTBlock(nn.Module):
    heads: int
    may_fuse: bool
    dtype: DTypeLike | None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        dense = functools.partial(nn.Dense, use_bias=False, dtype=self.dtype)
        norm = functools.partial(nn.RMSNorm, dtype=self.dtype)

        inputs = norm(name="norm1")(x)
        query, key, value = (
            dense(width, name=name)(inputs).reshape(*x.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        query, key = rotate(norm(name="query_norm")(query)), rotate(norm(name="key_norm")(key))
        kernel = attention_kernel(query.dtype, query.shape[-1]) if self.may_fuse else "xla"
        mixed = jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation=kernel
        )
        x += dense(width, name="out")(mixed.reshape(x.shape))

        hidden = nn.relu(dense(4 * width, name="up")(norm(name="norm2")(x)))
        return x + dense(width, name="down")(jnp.square(hidden))


class GPT(nn.Module):
    """It takes tokens [batch, time], of any length, and gives float32 logits for each next one.

    With `remat`, each block's activations are computed again in the backward pass, to save memory.
    `dtype` is that of the arithmetic. The weights are float32. With `train=False` attention is
    never fused, since certificates need derivatives that the fused kernel does not have.
    """

    vocabulary: int
    width: int = 768
    depth: int = 12
    heads: int = 12
    remat: bool = False
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, tokens: Array, train: bool = True) -> Array:
        # Rows are cast after the lookup, so that a common token's gradient is summed in float32.
        x = nn.Embed(self.vocabulary, self.width, name="tokens")(tokens)
        x = nn.RMSNorm(use_scale=False, dtype=self.dtype)(x)
        block = nn.remat(GPTBlock) if self.remat else GPTBlock
        for number in range(self.depth):
            x = block(self.heads, train, self.dtype, name=f"block{number}")(x)
        x = nn.RMSNorm(dtype=self.dtype, name="norm")(x)
        head = nn.Dense(self.vocabulary, use_bias=False, dtype=self.dtype, name="head")
        return head(x).astype(jnp.float32)
