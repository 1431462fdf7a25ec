"""Sliding windows as slices, and convolution as one matrix product over them.

On the CPU, XLA trains its own convolution several times slower inside `lax.scan` than outside.
This form does not slow down, and shows every edge to DropConnect and to path counts.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def window_members(
    x: Array,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Any,
    fill: float = 0.0,
    dilation: Sequence[int] | None = None,
) -> list[Array]:
    """For each place in the window, its values in every window of x [batch, *space, channels]."""
    dilation = dilation or [1] * len(window)
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:-1], spans, strides, padding)
    edges = [(0, 0, 0), *((low, high, 0) for low, high in padding), (0, 0, 0)]
    padded = jax.lax.pad(x, jnp.asarray(fill, x.dtype), edges)
    room = [size - span for size, span in zip(padded.shape[1:-1], spans, strict=True)]
    if min(room) < 0:
        raise ValueError(f"a window of shape {tuple(spans)} does not fit inputs of shape {x.shape}")
    members = []
    for place in itertools.product(*map(range, window)):
        starts = [at * gap for at, gap in zip(place, dilation, strict=True)]
        stops = [start + free + 1 for start, free in zip(starts, room, strict=True)]
        members.append(
            jax.lax.slice(padded, (0, *starts, 0), (len(x), *stops, x.shape[-1]), (1, *strides, 1))
        )
    return members


def convolution_by(product: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """A `conv_general_dilated` for Linen's Conv that calls `product(patches, kernel matrix)`."""

    def convolve(
        x: Array, kernel: Array, strides: Any, padding: Any, *, rhs_dilation: Any, **_: Any
    ) -> Array:
        members = window_members(x, kernel.shape[:-2], strides, padding, dilation=rhs_dilation)
        return product(jnp.concatenate(members, axis=-1), kernel.reshape(-1, kernel.shape[-1]))

    return convolve
