"""Errors: convex functions of a network's outputs, which give one loss for each example.

A label that is out of range raises an error if its value is known. Under `jit` it gives NaN.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from deepgames.units.checks import is_traced, known_convex
from deepgames.units.sets import Simplex

__all__ = [
    "cross_entropy",
    "hinge",
    "logistic",
    "sequence_cross_entropy",
    "sequence_squared",
    "squared",
]

Losses = Float[Array, "batch"]


def _by_example(values: Array) -> Losses:
    return values.reshape(len(values), -1).sum(axis=1)


def _shaped_like(outputs: Array, y: Array) -> Array:
    """The targets in the outputs' shape.

    Broadcasting is not allowed: outputs (n, 1) against targets (n,) would compare every pair.
    """
    y = jnp.asarray(y)
    if outputs.shape not in (y.shape, (*y.shape, 1)) and y.shape != (*outputs.shape, 1):
        raise ValueError(
            f"The outputs have shape {outputs.shape} but the targets have shape {y.shape}. "
            f"This error needs one target for each output."
        )
    return y.reshape(outputs.shape)


def _poison(valid: Array, y: Array, expected: str, dtype: jnp.dtype) -> Array:
    """A factor of 1 for a valid label and NaN for an invalid one. If not traced, that raises."""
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
    # The NaN is added. If it were multiplied by the one-hot vector, XLA would turn the product into
    # a select, which would drop it.
    return jax.nn.one_hot(y, classes, dtype=outputs.dtype) + (poison[..., None] - 1)


@known_convex
def squared(outputs: Array, y: Array) -> Losses:
    """The squared error ‖outputs - y‖², summed over an example's outputs and not halved.

    Args:
        outputs: The network's outputs, with examples on the first axis.
        y: One target for each output. A last axis of size 1 may be left off either array.

    Returns:
        One loss for each example.

    >>> import deepgames as dg
    >>> dg.errors.squared(jnp.array([[1.0, 2.0]]), jnp.array([[0.0, 0.0]])).tolist()
    [5.0]
    """
    return _by_example(jnp.square(outputs - _shaped_like(outputs, y).astype(outputs.dtype)))


@known_convex
def logistic(outputs: Array, y: Array) -> Losses:
    """The logistic error log(1 + exp(-y output)), summed over an example's outputs.

    Args:
        outputs: A logit for each yes-or-no label, with examples on the first axis.
        y: One label for each output: 0 and 1, or -1 and 1. A 0 is read as -1.

    Returns:
        One loss for each example.

    >>> import deepgames as dg
    >>> round(dg.errors.logistic(jnp.array([[0.0]]), jnp.array([1])).item(), 3)  # log 2
    0.693
    """
    return _by_example(jax.nn.softplus(-_signs(outputs, y) * outputs))


@known_convex
def hinge(outputs: Array, y: Array) -> Losses:
    """The hinge error of a support vector machine, for yes-or-no labels or for classes.

    With a label for each output, it is max(0, 1 - y output), summed over the outputs. With class
    indices it is Crammer and Singer's hinge: how far the right class's score falls short of beating
    every other score by 1.

    Args:
        outputs: The scores, with examples on the first axis.
        y: One label for each output (0 and 1, or -1 and 1), or integer class indices.

    Returns:
        One loss for each example.

    >>> import deepgames as dg
    >>> dg.errors.hinge(jnp.array([[0.25]]), jnp.array([1])).tolist()
    [0.75]

    Reference: Crammer and Singer, "On the Algorithmic Implementation of Multiclass Kernel-based
    Vector Machines", 2001.
    """
    if jnp.ndim(y) == outputs.ndim or outputs.shape[-1] == 1:
        return _by_example(jax.nn.relu(1 - _signs(outputs, y) * outputs))
    chosen = _one_hot(outputs, y)
    scores = outputs + 1 - chosen
    # This avoids jnp.max, whose gradient is 0/0 if XLA computes the scores twice and rounds them
    # differently.
    rival = jax.nn.one_hot(jnp.argmax(scores, axis=-1), scores.shape[-1], dtype=scores.dtype)
    return _by_example(jnp.sum(rival * scores, axis=-1) - jnp.sum(outputs * chosen, axis=-1))


@known_convex
def cross_entropy(outputs: Array, y: Array) -> Losses:
    """The cross-entropy between the targets and the softmax of the outputs.

    Args:
        outputs: Logits of shape [batch, ..., classes], with two or more classes. For one logit, use
            `logistic`.
        y: Integer class indices of shape [batch, ...], or distributions in the outputs' shape.

    Returns:
        One loss for each example, summed over any axes between the first and the last. For a
        mean over tokens, use `sequence_cross_entropy`.

    >>> import deepgames as dg
    >>> round(jax.jit(dg.errors.cross_entropy)(jnp.zeros((1, 2)), jnp.array([1])).item(), 3)
    0.693
    """
    if outputs.ndim < 2 or outputs.shape[-1] < 2:
        raise ValueError(
            f"cross_entropy needs a logit for each of two or more classes, but the outputs have "
            f"shape {outputs.shape}. For one logit, use logistic."
        )
    is_distribution = jnp.shape(y) == outputs.shape
    wanted = jnp.asarray(y, outputs.dtype) if is_distribution else _one_hot(outputs, y)
    return _by_example(optax.softmax_cross_entropy(outputs, wanted))


def _mean_over_tokens(
    token_error: Callable[[Array, Array], Losses], outputs: Array, y: Array | tuple[Array, Array]
) -> Losses:
    y, mask = y if isinstance(y, tuple | list) else (y, jnp.ones(outputs.shape[:2], bool))
    if outputs.ndim < 3 or {jnp.shape(y)[:2], jnp.shape(mask)} != {outputs.shape[:2]}:
        raise ValueError(
            f"A sequence's outputs have shape [batch, time, ...], and its targets and its mask "
            f"start with the same two axes. But the shapes are {outputs.shape}, {jnp.shape(y)} "
            f"and {jnp.shape(mask)}."
        )
    real = jnp.asarray(mask, bool)

    def tokens(values: Array) -> Array:
        """Whatever stands at a masked place, even NaN or -100, reaches no loss and no gradient."""
        values = jnp.where(jnp.expand_dims(real, range(2, jnp.ndim(values))), values, 0)
        return values.reshape(real.size, *values.shape[2:])

    losses = token_error(tokens(outputs), tokens(y)).reshape(real.shape)
    return jnp.sum(losses, axis=1, where=real) / jnp.maximum(real.sum(1, dtype=losses.dtype), 1)


@known_convex
def sequence_cross_entropy(outputs: Array, y: Array | tuple[Array, Array]) -> Losses:
    """Each sequence's mean cross-entropy over its unmasked tokens, in nats a token.

    A game takes the mean over examples, so each sequence counts the same, whatever its length. One
    with no unmasked token has a loss of 0.

    Args:
        outputs: Logits of shape [batch, time, classes].
        y: Class indices of shape [batch, time], or a pair of those and a mask of the same shape.
            The mask is False or 0 for padding, whose labels may be anything.

    Returns:
        One loss for each sequence.

    >>> import deepgames as dg
    >>> y, mask = jnp.array([[1, 0, -100]]), jnp.array([[True, True, False]])
    >>> losses = jax.jit(dg.errors.sequence_cross_entropy)(jnp.zeros((1, 3, 2)), (y, mask))
    >>> round(losses.item(), 3)  # log 2
    0.693
    """
    return _mean_over_tokens(cross_entropy, outputs, y)


@known_convex
def sequence_squared(outputs: Array, y: Array | tuple[Array, Array]) -> Losses:
    """Each sequence's mean, over its unmasked steps, of the squared error of a step's outputs.

    Args:
        outputs: Values of shape [batch, time, outputs].
        y: A target for each output, or a pair of those and a mask of shape [batch, time].

    Returns:
        One loss for each sequence.

    >>> import deepgames as dg
    >>> dg.errors.sequence_squared(jnp.zeros((1, 2, 1)), jnp.array([[1.0, 3.0]])).tolist()
    [5.0]
    """
    return _mean_over_tokens(squared, outputs, y)


def _smoothed_hinge(outputs: Array, y: Array, width: Array) -> Losses:
    """A smooth convex function that lies at most `width` below the hinge.

    The solver uses it because its bounds stop improving at a kink. The hinge is a maximum over dual
    weights. This subtracts a quadratic penalty on their distance from the weights that mean "no
    violation".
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
