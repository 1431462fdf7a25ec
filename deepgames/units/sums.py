"""Running sums that stay accurate over millions of float32 rounds."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


def wide(dtype: Any) -> Any:
    """The dtype in which to keep sums of `dtype` values: float32 at least."""
    return jnp.promote_types(dtype, jnp.float32)


def inner(a: Array, b: Array) -> Array:
    """Inner product over the first axis. Not a `dot`, which GPUs round to TF32."""
    return jnp.sum(a * b, axis=0)


class Sum(NamedTuple):
    """A compensated (Kahan) sum: `excess` is what rounding has added to `total`."""

    total: Array
    excess: Array

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: Any) -> "Sum":
        return Sum(jnp.zeros(shape, wide(dtype)), jnp.zeros(shape, wide(dtype)))

    def add(self, term: Array) -> "Sum":
        corrected = jnp.asarray(term, self.total.dtype) - self.excess
        total = self.total + corrected
        return Sum(total, (total - self.total) - corrected)

    @property
    def value(self) -> Array:
        return self.total - self.excess
