"""Running sums that stay accurate over millions of float32 rounds."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

_SLABS = 8


def wide(dtype: Any) -> Any:
    """The dtype in which to keep sums of `dtype` values: float32 at least."""
    return jnp.promote_types(dtype, jnp.float32)


def column_sums(values: Array) -> Array:
    """The sum over the first axis, in the form that XLA runs fastest on the CPU.

    Its own reduction over that axis is slow, and does not fuse with what computes `values`.
    Adding slabs does fuse, and a product with ones sums what is left.
    """
    if len(values) >= 32 * _SLABS:
        rows = len(values) // _SLABS
        slabs = [values[at * rows : (at + 1) * rows] for at in range(_SLABS)]
        rest = values[_SLABS * rows :]
        return _by_product(sum(slabs[1:], slabs[0])) + (_by_product(rest) if len(rest) else 0)
    return _by_product(values)


def _by_product(values: Array) -> Array:
    # At the default precision a GPU would round to TF32.
    return jnp.tensordot(jnp.ones(len(values), values.dtype), values, 1, precision="highest")


def inner(a: Array, b: Array) -> Array:
    """Inner product over the first axis."""
    return column_sums(a * b)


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

    def defer(self, term: Array) -> "Sum":
        """Add in one pass over memory, not three. `add(0)` every few dozen terms keeps it exact."""
        return Sum(self.total, self.excess - term)

    @property
    def value(self) -> Array:
        return self.total - self.excess
