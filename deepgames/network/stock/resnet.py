"""A small residual network with batch normalisation, for images.

Reference: He, Zhang, Ren and Sun, "Deep Residual Learning for Image Recognition", 2016.
"""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class Block(nn.Module):
    width: int
    stride: int
    dtype: DTypeLike | None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        conv = functools.partial(nn.Conv, self.width, use_bias=False, dtype=self.dtype)
        norm = functools.partial(nn.BatchNorm, not train, momentum=0.9, dtype=self.dtype)
        y = nn.relu(norm(name="norm1")(conv((3, 3), self.stride, name="conv1")(x)))
        y = norm(name="norm2")(conv((3, 3), name="conv2")(y))
        if x.shape != y.shape:
            x = norm(name="skip_norm")(conv((1, 1), self.stride, name="skip")(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Each of its stages has `depth` blocks. The next halves the image and doubles the width."""

    outputs: int
    width: int = 16
    depth: int = 1
    stages: int = 2
    stride: int = 2  # of the first convolution
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x = nn.Conv(self.width, (3, 3), self.stride, use_bias=False, dtype=self.dtype, name="stem")(
            x
        )
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype, name="norm")(x))
        for stage in range(self.stages):
            for number in range(self.depth):
                stride, name = 1 + (stage > 0 and number == 0), f"block{stage}_{number}"
                x = Block(self.width << stage, stride, self.dtype, name=name)(x, train)
        x = nn.Dense(self.outputs, dtype=self.dtype, name="head")(x.mean(axis=(1, 2)))
        return x.astype(jnp.float32)
