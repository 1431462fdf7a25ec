"""Errors: convex functions of a network's outputs, each giving one loss an example.

A label out of range is refused where its value is known. Under `jit` it gives NaN.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from deepgames.units.checks import is_traced
from deepgames.units.sets import Simplex

__all__ = ["cross_entropy", "hinge", "logistic", "squared"]

Losses = Float[Array, "batch"]


def _by_example(values: Array) -> Losses:
    return values.reshape(len(values), -1).sum(axis=1)


def _shaped_like(outputs: Array, y: Array) -> Array:
    """Never broadcast: outputs (n, 1) against targets (n,) would compare every pair."""
    y = jnp.asarray(y)
    if outputs.shape not in (y.shape, (*y.shape, 1)) and y.shape != (*outputs.shape, 1):
        raise ValueError(
            f"The outputs have shape {outputs.shape} but the targets have shape {y.shape}. "
            f"This error needs one target for each output."
        )
    return y.reshape(outputs.shape)


def _poison(valid: Array, y: Array, expected: str, dtype: jnp.dtype) -> Array:
    if not is_traced(valid) and not valid.all():
        raise ValueError(f"Labels must be {expected}, but got {y[~valid][0]}.")
    return jnp.where(valid, 1, jnp.nan).astype(dtype)


def _signs(outputs: Array, y: Array) -> Array:
    y = _shaped_like(outputs, y).astype(outputs.dtype)
    poison = _poison((y == 0) | (jnp.abs(y) == 1), y, "0 or 1 (or -1 or 1)", outputs.dtype)
    return jnp.where(y > 0, poison, -poison)


def _one_hot(outputs: Array, y: Array) -> Array:
    classes, y = outputs.shape[-1], jnp.asarray(y)
    if y.shape != outputs.shape[:-1] or not jnp.issubdtype(y.dtype, jnp.integer):
        raise ValueError(
            f"Outputs of shape {outputs.shape} need integer labels of shape "
            f"{outputs.shape[:-1]}, but got {y.dtype} of shape {y.shape}."
        )
    valid = (y >= 0) & (y.astype(jnp.int32) < classes)
    poison = _poison(valid, y, f"from 0 to {classes - 1}", outputs.dtype)
    # Added, not multiplied: XLA turns a product with a one-hot into a select, which drops the NaN.
    return jax.nn.one_hot(y, classes, dtype=outputs.dtype) + (poison[..., None] - 1)


def squared(outputs: Array, y: Array) -> Losses:
    """‖outputs - y‖², summed over the outputs and not halved.

    >>> squared(jnp.array([[1.0, 2.0]]), jnp.array([[0.0, 0.0]])).tolist()
    [5.0]
    """
    return _by_example(jnp.square(outputs - _shaped_like(outputs, y).astype(outputs.dtype)))


def logistic(outputs: Array, y: Array) -> Losses:
    """log(1 + exp(-y output)), summed over the outputs. Labels are 0 and 1, or -1 and 1."""
    return _by_example(jax.nn.softplus(-_signs(outputs, y) * outputs))


def hinge(outputs: Array, y: Array) -> Losses:
    """max(0, 1 - y output) as for `logistic`; with class indices, Crammer and Singer's hinge."""
    if jnp.ndim(y) == outputs.ndim or outputs.shape[-1] == 1:
        return _by_example(jax.nn.relu(1 - _signs(outputs, y) * outputs))
    chosen = _one_hot(outputs, y)
    scores = outputs + 1 - chosen
    # Not jnp.max, whose gradient is 0/0 if XLA computes the scores twice and rounds differently.
    rival = jax.nn.one_hot(jnp.argmax(scores, axis=-1), scores.shape[-1], dtype=scores.dtype)
    return _by_example(jnp.sum(rival * scores, axis=-1) - jnp.sum(outputs * chosen, axis=-1))


def cross_entropy(outputs: Array, y: Array) -> Losses:
    """Softmax cross-entropy of logits, against class indices or a distribution over classes."""
    if outputs.ndim < 2 or outputs.shape[-1] < 2:
        raise ValueError(
            f"cross_entropy needs a logit for each of two or more classes, but the outputs have "
            f"shape {outputs.shape}. For one logit, use logistic."
        )
    is_distribution = jnp.shape(y) == outputs.shape
    wanted = jnp.asarray(y, outputs.dtype) if is_distribution else _one_hot(outputs, y)
    return _by_example(optax.softmax_cross_entropy(outputs, wanted))


def _smoothed_hinge(outputs: Array, y: Array, width: Array) -> Losses:
    """A smooth convex function at most `width` below the hinge, for bounds that a kink would stall.

    The hinge is a maximum over dual weights; this charges for their distance from "no violation".
    """
    if jnp.ndim(y) == outputs.ndim or outputs.shape[-1] == 1:
        violation = 1 - _signs(outputs, y) * outputs
        dual = jax.lax.stop_gradient(jnp.clip(violation / width, 0, 1))
        return _by_example(dual * violation - width * dual**2 / 2)
    chosen = _one_hot(outputs, y)
    violations = outputs + 1 - chosen - jnp.sum(outputs * chosen, axis=-1, keepdims=True)
    project = jnp.vectorize(Simplex().project, signature="(k)->(k)")
    dual = project(jax.lax.stop_gradient(chosen + violations / width))
    return _by_example(dual * violations - width * (dual - chosen) ** 2 / 2)


hinge.smoothed = _smoothed_hinge  # type: ignore[attr-defined]
