"""Matrix products at full precision, and sums over rows in the form that the CPU runs fastest."""

import math

import jax
import jax.numpy as jnp
from jax import Array

_SLABS = 8


def times(a: Array, b: Array) -> Array:
    """A matrix product at its arguments' full precision. By default a GPU would round to TF32."""
    return jnp.matmul(a, b, precision="highest")


def _slabs(values: Array) -> tuple[list[Array], Array | None]:
    """Equal slabs of rows, and the rows left over."""
    count = _SLABS if len(values) >= 32 * _SLABS else 1
    if count == 1 and values.size > 8192:  # here, rows left over would cost more than slabs save
        count = max(n for n in range(1, _SLABS + 1) if len(values) % n == 0)
    rows = len(values) // count
    slabs = [values[at * rows : (at + 1) * rows] for at in range(count)]
    return slabs, values[count * rows :] if len(values) % count else None


def _sum_rows(values: Array) -> Array:
    flat = values.reshape(len(values), math.prod(values.shape[1:])) if values.ndim > 2 else values
    ones = jnp.ones(len(values), values.dtype)
    return jnp.matmul(ones, flat, precision="default").reshape(values.shape[1:])


def _sum_slabs(slabs: list[Array], rest: Array | None) -> Array:
    total = _sum_rows(sum(slabs[1:], slabs[0]))
    return total if rest is None else total + _sum_rows(rest)


@jax.jit
def column_sums(values: Array) -> Array:
    """The sum over the first axis.

    On the CPU, XLA's own reduction over that axis is slow, and does not fuse with what computes
    `values`. Adding slabs does fuse, and a product with ones sums what is left.
    """
    return jax.lax.platform_dependent(
        values, cpu=lambda v: _sum_slabs(*_slabs(v)), default=lambda v: jnp.sum(v, axis=0)
    )


@jax.jit
def inner(a: Array, b: Array) -> Array:
    """The inner product over the first axis."""

    def by_slabs(a: Array, b: Array) -> Array:
        # Cut before multiplying, so that XLA sees through a kernel joined to its bias.
        return _sum_slabs(*jax.tree.map(jnp.multiply, _slabs(a), _slabs(b)))

    return jax.lax.platform_dependent(a, b, cpu=by_slabs, default=lambda a, b: jnp.sum(a * b, 0))
