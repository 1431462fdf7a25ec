"""A layer's matrix C = εI + Σ g gᵀ, kept whole or by its largest directions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from deepgames._xla.batching import one_at_a_time
from deepgames.units.sums import inner, times

eigh = one_at_a_time(lambda matrix: tuple(jnp.linalg.eigh(matrix)))


@one_at_a_time
def _inverse_root(matrix: Array) -> Array:
    lower = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True).T


class Full(NamedTuple):
    moment: Array  # Σ g gᵀ
    inverse: Array
    root: Array | None  # S with S Sᵀ = C⁻¹, kept only for projecting

    @staticmethod
    def start(d: int, epsilon: Array, projects: bool) -> "Full":
        inverse = jnp.eye(d, dtype=epsilon.dtype) / epsilon
        return Full(jnp.zeros_like(inverse), inverse, jnp.sqrt(inverse) if projects else None)

    def learn(self, rows: Array, kept: float, epsilon: float) -> "Full":
        """Shrink the sum to the share `kept`, and add the rows' outer products."""
        moment = kept * self.moment + times(rows.T, rows)
        # Rounding in the moment must never outweigh ε, or the matrix is not positive definite.
        ridge = jnp.maximum(epsilon, 4 * jnp.finfo(moment.dtype).eps * jnp.trace(moment))
        root = _inverse_root(moment + ridge * jnp.eye(len(moment), dtype=moment.dtype))
        return Full(moment, times(root, root.T), None if self.root is None else root)

    def solve(self, g: Array, square: Array) -> tuple[Array, Array]:
        """C⁻¹g and gᵀC⁻¹g for each column, whose ‖g‖² is `square`."""
        return (pushed := times(self.inverse, g)), inner(g, pushed)

    def root_products(self) -> tuple[Any, Any]:
        """With S, and with Sᵀ."""
        root: Any = self.root
        return (lambda v: times(root, v)), (lambda v: times(root.T, v))


class LowRank(NamedTuple):
    """C = ridge I + BᵀB. The trace of the directions left out is spread evenly, in the ridge."""

    rows: Array  # B, whose rows are orthogonal
    values: Array  # their squared norms
    trace: Array  # of Σ g gᵀ
    ridge: Array

    @staticmethod
    def start(d: int, epsilon: Array, rank: int) -> "LowRank":
        rows = jnp.zeros((rank, d), epsilon.dtype)
        return LowRank(rows, rows[:, 0], rows[0, 0], epsilon)

    def learn(self, rows: Array, kept: float, epsilon: float) -> "LowRank":
        (rank, d), trace = self.rows.shape, kept * self.trace + jnp.sum(rows * rows)
        both = jnp.concatenate([kept**0.5 * self.rows, rows])
        largest = times(eigh(times(both, both.T))[1][:, -rank:].T, both)
        values = jnp.sum(largest * largest, axis=1)
        ridge = epsilon + jax.nn.relu(trace - jnp.sum(values)) / d
        # `solve` subtracts, so rounding in the largest direction must not outweigh the ridge.
        ridge = jnp.maximum(ridge, 64 * jnp.finfo(trace.dtype).eps * trace)
        return LowRank(largest, values, trace, ridge.astype(trace.dtype))

    def solve(self, g: Array, square: Array) -> tuple[Array, Array]:
        along = times(self.rows, g)
        removed = along / (self.values + self.ridge)[:, None]
        pushed = g - times(self.rows.T, removed)
        return pushed * (1 / self.ridge), (square - inner(along, removed)) / self.ridge

    def root_products(self) -> tuple[Any, Any]:
        whole, floor = jnp.sqrt(self.values + self.ridge), jnp.sqrt(self.ridge)

        def product(v: Array) -> Array:
            return (v - times(times(self.rows, v) / (whole * (whole + floor)), self.rows)) / floor

        return product, product
