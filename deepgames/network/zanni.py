"""The base class of gates, and the moves that they play.

Each gate is a player, called a zanni. For each example it plays an affine map in place of its
nonlinearity, by default the tangent at the value that it receives.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from deepgames.reading.origins import GATE

OWN_GATE = (
    "dg.gates.smooth(function) makes a gate that never shuts. For one whose units sleep where the "
    "slope is 0, as under a threshold, add shuts=True, or subclass dg.Gate."
)


class Move(NamedTuple):
    """The affine map z -> slope z + offset, which a gate plays in place of its nonlinearity.

    The gate, seen as the player of such maps, is called a zanni. Both arrays have examples on their
    first axis.

    Args:
        slope: It has the shape of z for a gate that treats each unit separately. A gate that
            combines values has one more axis, for the members of a window or group.
        offset: What is added afterwards. None means 0.

    >>> import deepgames as dg
    >>> move = dg.gates.relu().respond(jnp.array([[-1.0, 2.0]]), None)
    >>> move.slope.tolist(), move.offset
    ([[0.0, 1.0]], None)

    Reference: Zinkevich and Schuurmans, "Formalizing Anthropomorphism: A Study in Deep Neural
    Networks", 2017.
    """

    slope: Array
    offset: Array | None = None


@dataclasses.dataclass(frozen=True)
class Gate:
    """A nonlinearity in a `dg.Layer`. Subclass it to write a gate of your own.

    A gate is a player, called a zanni, whose move is a slope and an offset for each example. A
    subclass defines `respond`, which gives its best move as a `dg.zannis.Move`. A unit sleeps where
    the slope is 0. A gate that combines several values also defines `linear`, which says how a
    slope applies, and must multiply by it with `weigh`.

    Attributes:
        shuts: Whether a slope of 0 puts a unit to sleep at that example and position. It is False
            for smooth gates, so that a saturated unit stays awake.

    >>> import deepgames as dg
    >>> class AboveOne(dg.Gate):
    ...     def respond(self, z, key):
    ...         return dg.zannis.Move(jnp.where(z <= 1, 0, 1).astype(z.dtype))
    >>> dg.Layer(None, [AboveOne()]).apply({}, jnp.array([[0.5, 2.0]])).tolist()
    [[0.0, 2.0]]

    Reference: Zinkevich and Schuurmans, "Formalizing Anthropomorphism: A Study in Deep Neural
    Networks", 2017.
    """

    shuts: ClassVar[bool] = True

    def respond(self, z: Array, key: Array | None) -> Move | None:
        """The best move for the values `z`: the tangent of the nonlinearity there.

        `key` is a random key in training and None at evaluation. A random gate may then return
        None, which leaves `z` unchanged.
        """
        raise NotImplementedError

    def weigh(self, slope: Array, z: Array) -> Array:
        """Multiply `z` by `slope`, entry by entry."""
        # Counting paths sets every factor of a product to 1. The `where` survives that, so a shut
        # gate still blocks a path while an edge of weight 0 does not.
        return slope * (jnp.where(checkpoint_name(slope != 0, GATE), z, 0) if self.shuts else z)

    def linear(self, slope: Array, z: Array) -> Array:
        """Apply a move's `slope` to `z`, without the offset."""
        return self.weigh(slope, z)

    def play(self, move: Move, z: Array) -> Array:
        """Apply any `move` to `z`. The result is affine in `z`."""
        out = self.linear(move.slope, z)
        return out if move.offset is None else out + move.offset

    def play_best(self, move: Move, z: Array) -> Array:
        """Apply the `move` that `respond` gave for `z`. A subclass may do so with less rounding."""
        return self.play(move, z)
