"""Products at full precision, and running sums that stay accurate over millions of rounds."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def wide(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which to keep sums of `dtype` values: float32 at least."""
    return jnp.promote_types(dtype, jnp.float32)


def times(a: Array, b: Array) -> Array:
    """A matrix product at its arguments' full precision. By default a GPU would round to TF32."""
    return jnp.matmul(a, b, precision="highest")


def inner(a: Array, b: Array) -> Array:
    """The inner product over the first axis. As a sum it is not rounded, and it fuses."""
    return jnp.sum(a * b, axis=0)


class Sum(NamedTuple):
    """A compensated (Kahan) sum: `excess` is what rounding has added to `total`."""

    total: Array
    excess: Array

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> "Sum":
        return Sum(jnp.zeros(shape, wide(dtype)), jnp.zeros(shape, wide(dtype)))

    def add(self, term: Array) -> "Sum":
        corrected = jnp.asarray(term, self.total.dtype) - self.excess
        total = self.total + corrected
        return Sum(total, (total - self.total) - corrected)

    def defer(self, term: Array) -> "Sum":
        """Add `term` to the correction alone: one pass over memory, where `add` takes three.

        Call `add(0)` every few dozen terms to move them into the total before rounding builds up.
        """
        return Sum(self.total, self.excess - term)

    @property
    def value(self) -> Array:
        return self.total - self.excess
