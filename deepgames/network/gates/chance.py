"""Gates that shut at random in training, and sit out at evaluation."""

import dataclasses

import jax
from jax import Array

from deepgames.network.zanni import Gate, Move
from deepgames.units.checks import require
from deepgames.units.sums import wide


@dataclasses.dataclass(frozen=True)
class Dropout(Gate):
    rate: float

    def __post_init__(self) -> None:
        require("rate", self.rate, lambda p: 0 <= p < 1, "at least 0 and below 1")

    def respond(self, z: Array, key: Array | None) -> Move | None:
        if key is None:
            return None
        kept = jax.random.uniform(key, z.shape, "float32") >= self.rate
        return Move((kept.astype(wide(z.dtype)) / (1 - self.rate)).astype(z.dtype))


@dataclasses.dataclass(frozen=True)
class DropConnect(Dropout):
    """Dropout on a layer's incoming edges. Its slope has shape [batch, inputs, units]."""


def dropout(rate: float = 0.5) -> Gate:
    """Put each component to sleep with probability `rate`; the others get slope 1/(1 - rate)."""
    return Dropout(rate)


def dropconnect(rate: float = 0.5) -> Gate:
    """Drop each incoming edge with probability `rate`, afresh for each example.

    A dropped edge is a zero input, so it puts no unit to sleep. Biases are never dropped.
    """
    return DropConnect(rate)
