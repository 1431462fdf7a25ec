"""An inverse kept as factors, A⁻¹ = Lᵀ diag(1/pivots) L, and their update when A gains g gᵀ.

Updating A⁻¹ itself loses definiteness in float32. Here the pivots only grow, so it cannot. L is
lower triangular with ones on its diagonal. It is padded to a multiple of 8 and cut into tiles of 4
rows and 8 columns. Tiles that are all zero are left out, and the rest are kept in reading order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from deepgames._xla.nprop_kernel import with_kernel
from deepgames._xla.products import times

ROWS, COLUMNS = 4, 8


class Factors(NamedTuple):
    tiles: Float[Array, "tiles 4 8"]
    pivots: Float[Array, "bands 4"]  # a band is a row of tiles


def _padded(d: int) -> int:
    return d + -d % COLUMNS


def _kept(size: int) -> np.ndarray:
    """bool[bands, tiles across]"""
    return np.tri(size // COLUMNS, dtype=bool).repeat(COLUMNS // ROWS, axis=0)


def _grid(by_tile: Array, size: int) -> Array:
    """A value for each tile, set out as [bands, tiles across, ...] with zeros for the rest."""
    kept, zero = _kept(size), jnp.zeros_like(by_tile[:1])
    return jnp.concatenate([zero, by_tile])[kept * kept.cumsum().reshape(kept.shape)]


def scaled_identity(d: int, scale: float | Array, dtype: DTypeLike) -> Factors:
    """For A = scale I."""
    size = _padded(d)
    band, across = (jnp.asarray(index)[:, None, None] for index in np.nonzero(_kept(size)))
    row, column = ROWS * band + jnp.arange(ROWS)[:, None], COLUMNS * across + jnp.arange(COLUMNS)
    return Factors((row == column).astype(dtype), jnp.full((size // ROWS, ROWS), scale, dtype))


def inverse_root(factors: Factors, d: int) -> Float[Array, "d d"]:
    """T, with A⁻¹ = TᵀT."""
    size = factors.pivots.size
    lower = _grid(factors.tiles, size).swapaxes(1, 2).reshape(size, size)
    return (lower * jax.lax.rsqrt(factors.pivots.reshape(size, 1)))[:d, :d]


def _portable_update(factors: Factors, g: Array) -> tuple[Factors, Array]:
    """Bierman's update (Factorization Methods for Discrete Sequential Estimation, 1977).

    With f = Lg, v = f/pivots and α_j = 1 + Σ_{i<j} f_i v_i, pivot j gains f_j²/α_j, and row j of L
    loses (f_j/α_j) Σ_{i<j} v_i L_i.
    """
    (tiles, pivots), size = factors, factors.pivots.size
    band, across = np.nonzero(_kept(size))
    facing = jnp.pad(g, (0, size - g.size)).reshape(-1, COLUMNS)[across]
    products = [tiles[..., k] * facing[:, k, None] for k in range(COLUMNS)]  # `sum` is slower
    f = _grid(sum(products[1:], products[0]), size).sum(axis=1)
    v = f / pivots
    alpha = jnp.cumsum(jnp.pad((f * v).ravel(), (1, 0), constant_values=1))
    pull = f / alpha[:-1].reshape(f.shape)
    terms = [tiles[:, k] * v[band, k, None] for k in range(ROWS)]
    # Sums over earlier bands, as a product: `cumsum` down a matrix is very slow on the CPU.
    of_bands = _grid(sum(terms[1:], terms[0]), size).reshape(len(f), size)
    pushed = times(jnp.tri(len(f) + 1, len(f), -1, g.dtype), of_bands)
    earlier = pushed.reshape(len(pushed), -1, 1, COLUMNS)[band, across]
    for k, term in enumerate(terms[:-1]):
        earlier += jnp.where(jnp.arange(ROWS)[:, None] > k, term[:, None], 0)
    tiles = jnp.where(jnp.any(g != 0), tiles - pull[band, :, None] * earlier, tiles)
    return Factors(tiles, pivots + f * pull), pushed[-1, : g.size] / alpha[-1]


_update = with_kernel(_portable_update)


def add_outer(factors: Factors, g: Array) -> tuple[Factors, Array]:
    """The factors for A + g gᵀ, and (A + g gᵀ)⁻¹g."""
    # The kernel finds each unit's memory from the gradient's size.
    size = _padded(g.size)
    shapes = (int(_kept(size).sum()), ROWS, COLUMNS), (size // ROWS, ROWS)
    if g.ndim != 1 or (factors.tiles.shape, factors.pivots.shape) != shapes:
        raise ValueError(f"NProp's state was not made for a gradient of shape {g.shape}.")
    return _update(factors, g.astype(factors.tiles.dtype))
