"""Matrix products at full precision, and sums over rows in the form that the CPU runs fastest."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from deepgames._xla.switch import is_on

_SLABS = 8


@jax.jit
def _times_by_platform(a: Array, b: Array) -> Array:
    return jax.lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(jnp.matmul, precision="default"),
        default=functools.partial(jnp.matmul, precision="highest"),
    )


def times(a: Array, b: Array) -> Array:
    """A matrix product at its arguments' full precision.

    By default a GPU would round to TF32. A CPU would not, and from JAX 0.12.2 it multiplies by a
    vector several times slower if asked for the highest precision.
    """
    if not is_on("cpu_precision"):
        return jnp.matmul(a, b, precision="highest")
    return _times_by_platform(a, b)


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
def _column_sums(values: Array) -> Array:
    return jax.lax.platform_dependent(
        values, cpu=lambda v: _sum_slabs(*_slabs(v)), default=lambda v: jnp.sum(v, axis=0)
    )


def column_sums(values: Array) -> Array:
    """The sum over the first axis.

    On the CPU, XLA's own reduction over that axis is slow, and does not fuse with what computes
    `values`. Adding slabs does fuse, and a product with ones sums what is left.
    """
    return _column_sums(values) if is_on("slab_sums") else jnp.sum(values, axis=0)


@jax.jit
def _inner(a: Array, b: Array) -> Array:
    def by_slabs(a: Array, b: Array) -> Array:
        # Cut before multiplying, so that XLA sees through a kernel joined to its bias.
        return _sum_slabs(*jax.tree.map(jnp.multiply, _slabs(a), _slabs(b)))

    return jax.lax.platform_dependent(a, b, cpu=by_slabs, default=lambda a, b: jnp.sum(a * b, 0))


def inner(a: Array, b: Array) -> Array:
    """The inner product over the first axis."""
    return _inner(a, b) if is_on("slab_sums") else jnp.sum(a * b, axis=0)
