"""Looking for a sign that a user's loss is not convex. Finding none proves nothing."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames._xla.compiling import quick_jit
from deepgames.units.checks import is_known_convex
from deepgames.units.layout import Matrix
from deepgames.units.ledger import ByIdentity
from deepgames.units.sets import ActionSet
from deepgames.units.trees import (
    Error,
    Outputs,
    Penalty,
    Targets,
    batch_size,
    flat_outputs,
    shaped_outputs,
)

SCALES = (0.03, 0.3, 1.0, 3.0, 30.0)  # of the random steps, as multiples of the points' own size
DRAWS = 8  # at each scale
MOST_NUMBERS = 100_000  # in the points from which the steps are taken


def _worst_dip(values: Callable[[Array], Array], points: Array, within: ActionSet | None) -> Array:
    """The most by which `values`, one for each row, falls below a tangent beyond rounding.

    A point at which it is not finite is outside its domain, and tells nothing.
    """
    eps, size = jnp.finfo(points.dtype).eps, 1 + jnp.sqrt(jnp.mean(jnp.square(points)))

    def step(key: Array, start: Array, scale: Array) -> Array:
        moved = start + scale * size * jax.random.normal(key, start.shape, start.dtype)
        return moved if within is None else jax.vmap(within.project)(moved)

    def at(point: Array) -> tuple[Array, Array, Array]:
        value, pull = jax.vjp(values, point)
        return point, value, pull(jnp.ones_like(value))[0]

    def dip(touched: tuple[Array, ...], other: tuple[Array, ...]) -> Array:
        (a, value, slope), (b, there, _) = touched, other
        lengths = jnp.abs(a) + jnp.abs(b)
        terms = jnp.abs(value) + jnp.abs(there) + jnp.sum(jnp.abs(slope) * lengths, axis=1)
        rounding = 256 * eps * (terms + 1 + jnp.max(lengths, axis=1))
        below = value + jnp.sum(slope * (b - a), axis=1) - there
        return jnp.max(jnp.where(jnp.isfinite(below) & (below > rounding), below, 0))

    def trial(draw: tuple[Array, Array]) -> Array:
        (key, again), scale = jax.random.split(draw[0]), draw[1]
        near = step(key, points, scale)
        three = jax.lax.map(at, jnp.stack([points, near, step(again, near, scale)]))
        each = jax.vmap(jax.vmap(dip, (None, 0)), (0, None))
        return jnp.max(each(three, three))

    scales = jnp.array(SCALES * DRAWS, points.dtype)
    return jnp.max(jax.lax.map(trial, (jax.random.split(jax.random.key(0), len(scales)), scales)))


def _error_dip(error: ByIdentity, within: ByIdentity, outputs: Outputs, y: Targets) -> Array:
    def values(flat: Array) -> Array:
        return error.value(shaped_outputs(flat, outputs), y)

    return _worst_dip(values, flat_outputs(outputs), within.value)


def _penalty_dip(penalty: ByIdentity, within: ByIdentity, weights: Matrix) -> Array:
    return _worst_dip(jax.vmap(penalty.value), weights.T, within.value)


@functools.cache
def _compiled(function: Callable[..., Array]) -> Callable[..., Array]:
    return quick_jit(function)


def _reason(what: str, dip: float) -> str | None:
    text = f"the {what} is not convex: at a point that was tried, it is {dip:.3g} below a tangent"
    return text if dip > 0 else None


def doubt_about_error(
    error: Error, outputs: Outputs, y: Targets, within: ActionSet | None = None
) -> str | None:
    """What shows that `error` is not convex near `outputs`, which stay `within` a set if given."""
    if is_known_convex(error):
        return None
    examples, numbers = batch_size(outputs), sum(v.size for v in jax.tree.leaves(outputs))
    rows = np.arange(0, examples, -(-numbers // MOST_NUMBERS))
    sample = jax.tree.map(lambda values: np.asarray(values)[rows], (outputs, y))
    return _reason(
        "error", float(_compiled(_error_dip)(*map(ByIdentity, (error, within)), *sample))
    )


def doubt_about_penalty(
    penalty: Penalty | None, weights: Matrix | np.ndarray, within: ActionSet | None
) -> str | None:
    if is_known_convex(penalty):
        return None
    dip = _compiled(_penalty_dip)(ByIdentity(penalty), ByIdentity(within), weights)
    return _reason("penalty", float(dip))
