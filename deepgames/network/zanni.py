"""A gate is a zanni: for each example it plays an affine map, by default its own tangent."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Move(NamedTuple):
    """The affine map z -> slope z + offset, with examples on the first axis of both.

    The slope has the shape of z for a gate that treats units apart. A gate that combines values
    has one more axis, for the members of a window or group. An offset of None is 0.
    """

    slope: Array
    offset: Array | None = None


@dataclasses.dataclass(frozen=True)
class Gate:
    """A nonlinearity. Subclasses say what the best response is, and how a slope applies."""

    # Whether a slope of 0 puts a component to sleep. A saturated smooth unit stays awake.
    shuts: ClassVar[bool] = True

    def respond(self, z: Array, key: Array | None) -> Move | None:
        """The tangent at `z`. A random gate has no key at evaluation, and may sit out with None."""
        raise NotImplementedError

    def weigh(self, slope: Array, z: Array) -> Array:
        # The `where` is how path counts tell a shut gate from an edge of weight 0.
        return slope * (jnp.where(slope != 0, z, 0) if self.shuts else z)

    def linear(self, slope: Array, z: Array) -> Array:
        return self.weigh(slope, z)

    def play(self, move: Move, z: Array) -> Array:
        """Apply any move: affine in `z`."""
        out = self.linear(move.slope, z)
        return out if move.offset is None else out + move.offset

    def play_best(self, move: Move, z: Array) -> Array:
        """Apply the best response to `z`, which a gate may know a more exact way to do."""
        return self.play(move, z)


def sound_alarm(gates: Sequence[Gate], moves: Sequence[Move | None], z: Array) -> Array:
    """Which components of `z` pass every gate: the VJP of the gates, frozen with 0/1 slopes."""

    def through(signal: Array) -> Array:
        for gate, move in zip(gates, moves, strict=True):
            if move is not None:
                passes = move.slope != 0 if gate.shuts else jnp.ones(move.slope.shape, bool)
                signal = gate.linear(passes.astype(signal.dtype), signal)
        return signal

    out, pull_back = jax.vjp(through, jnp.zeros(z.shape, jnp.float32))
    return pull_back(jnp.ones_like(out))[0] > 0
