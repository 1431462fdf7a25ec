"""Products at full precision, which an accelerator would not give by default."""

import jax.numpy as jnp
from jax import Array


def times(a: Array, b: Array) -> Array:
    """A matrix product at its arguments' full precision. By default a GPU would round to TF32."""
    return jnp.matmul(a, b, precision="highest")


def inner(a: Array, b: Array) -> Array:
    """The inner product over the first axis. As a sum it is not rounded, and it fuses."""
    return jnp.sum(a * b, axis=0)
