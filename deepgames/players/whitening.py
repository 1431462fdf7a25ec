"""A matrix L that whitens a layer's inputs: LᵀL is the inverse of their damped second moment.

Only L is kept. The moment X is a running mean, and L X Lᵀ = I, so a new sample is mixed in after
whitening, where the matrix to factorise is near to I and float32 is enough.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from deepgames._xla.batching import one_at_a_time
from deepgames._xla.products import times

# Many inputs are cut into equal blocks, and moments between blocks are ignored.
Whitener = Float[Array, "groups blocks side side"]
Stack = Float[Array, "groups d columns"]


def identity(groups: int, d: int, max_side: int, dtype: DTypeLike) -> Whitener:
    blocks = -(-d // max_side)
    side = -(-d // blocks)
    return jnp.broadcast_to(jnp.eye(side, dtype=dtype), (groups, blocks, side, side))


def _in_blocks(stack: Stack, like: Whitener) -> Float[Array, "groups blocks side columns"]:
    groups, blocks, side, _ = like.shape
    padded = jnp.pad(stack, [(0, 0), (0, blocks * side - stack.shape[1]), (0, 0)])
    return padded.reshape(groups, blocks, side, -1)


def product(whitener: Whitener, stack: Stack) -> Stack:
    whole = whitener @ _in_blocks(stack, whitener)  # a step needs no more than the usual precision
    return whole.reshape(len(stack), -1, stack.shape[2])[:, : stack.shape[1]]


@one_at_a_time
def _whitened_again(whitener: Array, moment: Array) -> Array:
    lower = jnp.linalg.cholesky(moment, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(lower, whitener, lower=True)


def refreshed(whitener: Whitener, inputs: Stack, kept: Array, damping: float) -> Whitener:
    """L for `kept` X + (1 - `kept`)(S + `damping` I), from a sample with an input in each column.

    S is the sample's second moment, scaled to a mean eigenvalue of 1. A sample that is all zero,
    or not finite, has no such scale, and changes nothing.
    """
    inputs = inputs / jnp.max(jnp.abs(inputs), axis=(1, 2), keepdims=True)  # or squares overflow
    inputs *= (inputs.shape[1] / jnp.sum(inputs * inputs, axis=(1, 2), keepdims=True)) ** 0.5
    white = times(whitener, _in_blocks(inputs, whitener))
    fresh = times(white, white.mT) + damping * times(whitener, whitener.mT)
    moment = kept * jnp.eye(whitener.shape[-1], dtype=whitener.dtype) + (1 - kept) * fresh
    after = jax.vmap(jax.vmap(_whitened_again))(whitener, moment)
    return jnp.where(jnp.isfinite(after).all(axis=(1, 2, 3), keepdims=True), after, whitener)
