"""The models and the schedule that only a config names, with their arguments checked."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from deepgames.network.stock.gpt import GPT
from deepgames.network.stock.resnet import ResNet
from deepgames.network.stock.transformer import Transformer
from deepgames.units.checks import is_traced, require_count


def _require_counts(**counts: int) -> None:
    for name, count in counts.items():
        require_count(name, count)


def transformer(
    outputs: int,
    input_shape: tuple[int, ...],
    width: int = 64,
    depth: int = 2,
    heads: int = 4,
    dropout: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Transformer:
    _require_counts(outputs=outputs, width=width, depth=depth, heads=heads)
    if len(input_shape) != 1:
        raise ValueError(f"a transformer takes tokens, but an example has shape {input_shape}.")
    if width % heads or not 0 <= dropout < 1:
        raise ValueError("heads must divide width, and dropout must be at least 0 and below 1.")
    return Transformer(outputs, input_shape[0], width, depth, heads, dropout, dtype)


def gpt(
    outputs: int,
    input_shape: tuple[int, ...],
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    remat: bool = False,
    dtype: DTypeLike | None = None,
) -> GPT:
    _require_counts(outputs=outputs, width=width, depth=depth, heads=heads)
    if len(input_shape) != 1:
        raise ValueError(f"a gpt takes tokens, but an example has shape {input_shape}.")
    if width % (2 * heads):
        raise ValueError(
            f"width must be a multiple of twice heads, since rotary places turn a head's numbers "
            f"in pairs, but width is {width} and heads is {heads}."
        )
    if not isinstance(remat, bool):
        raise ValueError(f"remat must be true or false, but got {remat!r}.")
    return GPT(outputs, width, depth, heads, remat, dtype)


def resnet(
    outputs: int,
    input_shape: tuple[int, ...],
    width: int = 16,
    depth: int = 1,
    stages: int = 2,
    stride: int = 2,
    dtype: DTypeLike | None = None,
) -> ResNet:
    _require_counts(outputs=outputs, width=width, depth=depth, stages=stages, stride=stride)
    if len(input_shape) != 3:
        raise ValueError(f"a resnet takes images, but an example has shape {input_shape}.")
    return ResNet(outputs, width, depth, stages, stride, dtype)


def warmup_decay(
    peak_value: float, steps: int, warmup: float = 0.05, decay: float = 0.5
) -> optax.Schedule:
    """It rises in a line to `peak_value` over the share `warmup` of the steps, stays there, and
    falls in a line over the last share `decay`. The first and last steps still move."""
    if not is_traced(steps):  # as it is in a race, whose schedules share one compilation
        require_count("steps", steps)
    if not (is_traced(warmup) or is_traced(decay)) and not 0 <= warmup <= warmup + decay <= 1:
        raise ValueError("warmup and decay are shares of the steps, whose sum is at most 1.")

    def schedule(count: ArrayLike) -> jax.Array:
        rising = (count + 1) / jnp.maximum(warmup * steps, 1)
        falling = (steps - count) / jnp.maximum(decay * steps, 1)
        return peak_value * jnp.clip(jnp.minimum(rising, falling), 0, 1)

    return schedule
