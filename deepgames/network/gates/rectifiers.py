"""Rectifiers: plain, leaky and noisy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames.network.zanni import Gate, Move
from deepgames.units.checks import require, require_positive


def _slope(z: Array, below: float = 0.0) -> Array:
    # Asking `<= 0` lets a NaN through, where it will be noticed.
    return jnp.where(z <= 0, below, 1).astype(z.dtype)


@dataclasses.dataclass(frozen=True)
class Rectifier(Gate):
    def respond(self, z: Array, key: Array | None) -> Move:
        return Move(_slope(z))


@dataclasses.dataclass(frozen=True)
class LeakyRectifier(Gate):
    slope: float
    shuts = False

    def respond(self, z: Array, key: Array | None) -> Move:
        return Move(_slope(z, self.slope))


@dataclasses.dataclass(frozen=True)
class NoisyRectifier(Gate):
    std: float | None

    def respond(self, z: Array, key: Array | None) -> Move:
        if key is None:
            return Move(_slope(z))
        std = jnp.sqrt(jax.nn.sigmoid(z)) if self.std is None else self.std
        noise = std * jax.random.normal(key, z.shape, z.dtype)
        slope = _slope(z + noise)
        return Move(slope, slope * noise)


def relu() -> Gate:
    """max(0, z): awake where z is strictly above 0."""
    return Rectifier()


def leaky_relu(slope: float = 0.01) -> Gate:
    """z above 0 and `slope` z elsewhere. It never sleeps."""
    require("slope", slope, lambda s: np.isfinite(s) and s != 0, "finite and not 0 (that is relu)")
    return LeakyRectifier(slope)


def noisy_relu(std: float | None = None) -> Gate:
    """max(0, z + Gaussian noise), whose variance is sigmoid(z) unless `std` is given.

    The noise is the zanni's offset, and is off at evaluation (Nair and Hinton 2010).
    """
    if std is not None:
        require_positive("std", std)
    return NoisyRectifier(std)
