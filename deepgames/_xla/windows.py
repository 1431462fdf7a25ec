"""Sliding windows as slices, and convolution as one matrix product over them.

On the CPU, XLA trains its own convolution several times slower inside `lax.scan` than outside.
This form does not slow down, and shows every edge to DropConnect and to path counts.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from deepgames._xla.jaxprs import Equation, bind

Padding = str | Sequence[tuple[int, int]]


def _padded(
    x: Array, spans: Sequence[int], strides: Sequence[int], padding: Padding, fill: float
) -> Array:
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:-1], spans, strides, padding)
    edges = [(0, 0, 0), *((low, high, 0) for low, high in padding), (0, 0, 0)]
    padded = jax.lax.pad(x, jnp.asarray(fill, x.dtype), edges)
    if any(size < span for size, span in zip(padded.shape[1:-1], spans, strict=True)):
        raise ValueError(f"a window of shape {tuple(spans)} does not fit inputs of shape {x.shape}")
    return padded


def window_members(
    x: Array, window: Sequence[int], strides: Sequence[int], padding: Padding, fill: float = 0.0
) -> list[Array]:
    """For each place in the window, its values in every window of x [batch, *space, channels]."""
    padded = _padded(x, window, strides, padding, fill)
    room = [size - span for size, span in zip(padded.shape[1:-1], window, strict=True)]
    members = []
    for starts in itertools.product(*map(range, window)):
        stops = [start + free + 1 for start, free in zip(starts, room, strict=True)]
        members.append(
            jax.lax.slice(padded, (0, *starts, 0), (len(x), *stops, x.shape[-1]), (1, *strides, 1))
        )
    return members


def _patches(
    x: Array, window: Sequence[int], strides: Sequence[int], padding: Padding, gaps: Sequence[int]
) -> Array:
    """Each window's values, in the kernel's order, on the last axis.

    Cut an axis at a time, a 5 x 5 window takes 10 slices, not 25, and so does its gradient.
    """
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]
    x = _padded(x, spans, strides, padding, 0.0)
    for axis in reversed(range(len(window))):
        length = x.shape[axis + 1] - spans[axis] + 1
        starts = range(0, spans[axis], gaps[axis])
        cuts = [jax.lax.slice_in_dim(x, at, at + length, strides[axis], axis + 1) for at in starts]
        x = jnp.concatenate(cuts, axis=-1)
    return x


def patches_are_faster() -> bool:
    return jax.default_backend() == "cpu"


def convolution_by(product: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """A `conv_general_dilated` for Linen's Conv that calls `product(patches, kernel matrix)`."""

    def convolve(
        x: Array,
        kernel: Array,
        strides: Sequence[int],
        padding: Padding,
        *,
        rhs_dilation: Sequence[int],
        **_: Any,
    ) -> Array:
        patches = _patches(x, kernel.shape[:-2], strides, padding, rhs_dilation)
        return product(patches, kernel.reshape(-1, kernel.shape[-1]))

    return convolve


def bind_for_a_scan(eqn: Equation, inputs: Sequence[Array]) -> list[Array]:
    """Run one equation of a traced model, by patches if it is an ordinary convolution."""
    given = eqn.params
    if eqn.primitive.name != "conv_general_dilated" or not patches_are_faster():
        return bind(eqn, inputs)
    if {given["feature_group_count"], given["batch_group_count"], *given["lhs_dilation"]} != {1}:
        return bind(eqn, inputs)
    # Each lists the axis of the batch or the outputs, that of the channels, and those of space.
    of_x, of_kernel, of_result = given["dimension_numbers"]
    x = jnp.transpose(inputs[0], (of_x[0], *of_x[2:], of_x[1]))
    kernel = jnp.transpose(inputs[1], (*of_kernel[2:], of_kernel[1], of_kernel[0]))
    product = functools.partial(
        jnp.matmul,
        precision=given["precision"],
        preferred_element_type=given["preferred_element_type"],
    )
    result = convolution_by(product)(
        x, kernel, given["window_strides"], given["padding"], rhs_dilation=given["rhs_dilation"]
    )
    return [jnp.moveaxis(result, range(result.ndim), (of_result[0], *of_result[2:], of_result[1]))]
