"""Projection in the norm of A, given only products with a square root S of A⁻¹ = S Sᵀ.

Nothing here calls LAPACK: batched solves in several layers of one scan deadlock XLA on the CPU.
Every loop is a `while_loop`, so a round in which no unit left its set costs next to nothing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from deepgames._xla.batching import only_if
from deepgames.units.sets import ActionSet, L2Ball, is_outside, norm
from deepgames.units.sums import inner

Product = Callable[[Array], Array]


def _solve(product: Product, b: Array, wanted: Array, tolerance: float) -> Array:
    """Conjugate gradients. `wanted` idles the units that `vmap` drags through an outer loop."""

    def unsolved(carry: PyTree[Array]) -> Array:
        _, residual, _, turn = carry
        is_large = inner(residual, residual) > tolerance**2 * inner(b, b)
        return wanted & is_large & (turn < 4 * b.size + 20)

    def improve(carry: PyTree[Array]) -> PyTree[Array]:
        x, residual, direction, turn = carry
        pushed, square = product(direction), inner(residual, residual)
        length = square / inner(direction, pushed)
        residual = residual - length * pushed
        following = residual + inner(residual, residual) / square * direction
        return x + length * direction, residual, following, turn + 1

    return jax.lax.while_loop(unsolved, improve, (jnp.zeros_like(b), b, b, 0))[0]


def _onto_ball(ball: L2Ball, w: Array, outside: Array, inverse: Product) -> Array:
    """v = (I + λA⁻¹)⁻¹w with ‖v‖ = R. Newton's method on 1/‖v‖ climbs to λ from 0."""
    eps = float(jnp.finfo(w.dtype).eps)

    # The test is carried, not repeated: compiled twice, it could round to two different answers.
    def improve(carry: PyTree[Array]) -> PyTree[Array]:
        v, multiplier, turn, wanted = carry
        drift = _solve(lambda u: u + multiplier * inverse(u), inverse(v), wanted, eps**0.5)
        change = (ball.gauge(v) - 1) * inner(v, v) / inner(v, drift)
        multiplier = jnp.maximum(multiplier + change, multiplier / 2)
        # Solving for a correction lets each turn mend the rounding of those before it.
        missing = w - v - multiplier * inverse(v)
        v = v + _solve(lambda u: u + multiplier * inverse(u), missing, wanted, eps)
        return v, multiplier, turn + 1, (jnp.abs(ball.gauge(v) - 1) > 8 * eps) & (turn < 40)

    first = w, jnp.zeros((), w.dtype), 0, outside
    return ball.project(jax.lax.while_loop(lambda carry: carry[-1], improve, first)[0])


def _line_search(slope: Callable[[Array], Array], wanted: Array, dtype: DTypeLike) -> Array:
    """The minimiser on [0, 1] of a convex function, by bisection on its slope."""

    def halve(carry: PyTree[Array]) -> PyTree[Array]:
        low, high, turn = carry
        middle = (low + high) / 2
        rising = slope(middle) > 0
        return jnp.where(rising, low, middle), jnp.where(rising, middle, high), turn + 1

    low, high = jnp.zeros((), dtype), jnp.ones((), dtype)
    overshoots = wanted & (slope(high) > 0)
    return jax.lax.while_loop(lambda c: overshoots & (c[2] < 24), halve, (low, high, 0))[1]


def _onto_any_set(
    within: ActionSet, w: Array, outside: Array, root: Product, root_t: Product
) -> Array:
    """An augmented Lagrangian, with semismooth Newton steps, that needs only `within.project`.

    With v = w + S y it minimises ½‖y‖² + (σ/2) dist²(v + shift, set), then moves the shift (the
    multiplier over σ) and raises σ, until v is in the set.
    """
    eps = float(jnp.finfo(w.dtype).eps)
    tolerance = 8 * eps * jnp.maximum(norm(w), norm(within.project(w)))

    def excess(x: Array) -> Array:
        return x - within.project(x)

    def normal_at(x: Array) -> tuple[Array, Product]:
        """`excess` and its derivative, which fixes a normal and so removes rounding along the
        boundary. σ would magnify that rounding by the metric's condition number."""
        beyond, bend = jax.linearize(excess, x)
        return bend(beyond), bend

    def unsolved(carry: PyTree[Array]) -> Array:
        return (carry[-2] > tolerance) & (carry[-1] < 200)

    def improve(carry: PyTree[Array]) -> PyTree[Array]:
        (y, shift, sigma, _, _, turn), wanted = carry, unsolved(carry)
        x = w + root(y) + shift
        beyond, bend = normal_at(x)
        gradient = y + sigma * root_t(beyond)
        step = _solve(lambda u: u + sigma * root_t(bend(root(u))), -gradient, wanted, eps**0.5)
        along = root(step)

        def slope(t: Array) -> Array:
            return inner(y + t * step, step) + sigma * inner(normal_at(x + t * along)[0], along)

        length = _line_search(slope, wanted, w.dtype)
        y, x = y + length * step, x + length * along
        beyond = excess(x)
        infeasible, unsettled = norm(beyond - shift), norm(along)
        settled = unsettled <= jnp.maximum(0.1 * infeasible, tolerance)
        growth = jnp.where(settled, 4, 1).astype(w.dtype)
        shift = jnp.where(settled, beyond / growth, shift)
        return y, shift, sigma * growth, x - beyond, jnp.maximum(infeasible, unsettled), turn + 1

    normal = excess(w)
    sigma = 10 * (norm(normal) / norm(root_t(normal))) ** 2
    error = jnp.where(outside, jnp.inf, 0).astype(w.dtype)
    first = (jnp.zeros_like(w), jnp.zeros_like(w), sigma, w, error, 0)
    return jax.lax.while_loop(unsolved, improve, first)[3]


def project_in_metric(
    within: ActionSet, w: Array, root_products: Callable[[Array], tuple[Product, Product]]
) -> Array:
    """The v in the set with the least (v - w)ᵀ A (v - w).

    `root_products(w)` gives the functions u -> Su and u -> Sᵀu. It is run only if `w` is outside.
    """
    # Under `vmap`, one unit that is outside takes all into the solve, where this flag idles them.
    outside = is_outside(within, w)

    def solve(w: Array) -> Array:
        root, root_t = root_products(w)
        if isinstance(within, L2Ball):
            return _onto_ball(within, w, outside, lambda u: root(root_t(u)))
        return _onto_any_set(within, w, outside, root, root_t)

    return only_if(outside, solve, w)
