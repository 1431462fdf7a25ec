"""Gates that combine a group of components: maxout, max-pooling and average pooling."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from deepgames._xla.windows import window_members
from deepgames.network.zanni import Gate, Move
from deepgames.units.checks import require_count

Sizes = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Grouping(Gate):
    """A gate that combines each group of values into one. By default the first largest wins.

    Its slope has shape [batch, members of a group, *output].
    """

    def members(self, z: Array, fill: float = 0.0) -> list[Array]:
        raise NotImplementedError

    def respond(self, z: Array, key: Array | None) -> Move:
        members = self.members(z, -jnp.inf)
        best, winner = members[0], jnp.zeros(members[0].shape, jnp.int32)
        for place, member in enumerate(members[1:], 1):
            wins = (member > best) | jnp.isnan(member)
            best, winner = jnp.where(wins, member, best), jnp.where(wins, place, winner)
        places = jnp.arange(len(members), dtype=jnp.int32).reshape(-1, *[1] * (winner.ndim - 1))
        return Move((winner[:, None] == places).astype(z.dtype))

    def linear(self, slope: Array, z: Array) -> Array:
        terms = [self.weigh(slope[:, place], one) for place, one in enumerate(self.members(z))]
        return sum(terms[1:], terms[0])


@dataclasses.dataclass(frozen=True)
class Maxout(Grouping):
    k: int

    def members(self, z: Array, fill: float = 0.0) -> list[Array]:
        if z.shape[-1] % self.k:
            raise ValueError(f"groups of shape ({self.k},) do not divide values of shape {z.shape}")
        groups = z.reshape(*z.shape[:-1], -1, self.k)
        return [groups[..., place] for place in range(self.k)]


@dataclasses.dataclass(frozen=True)
class MaxPool(Grouping):
    window: int | tuple[int, ...] | None
    stride: int | tuple[int, ...] | None
    padding: str

    def sizes(self, z: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
        space = z.shape[1:-1]
        window = self.window or space
        window, stride = (
            (size,) * len(space) if isinstance(size, int) else size
            for size in (window, self.stride or window)
        )
        if not space or not len(space) == len(window) == len(stride):
            raise ValueError(
                f"a pool of shape {self.window} needs values of shape [batch, *space, channels] "
                f"with as many axes of space, but they have shape {z.shape}"
            )
        return window, stride

    def members(self, z: Array, fill: float = 0.0) -> list[Array]:
        return window_members(z, *self.sizes(z), self.padding, fill)


@dataclasses.dataclass(frozen=True)
class AveragePool(MaxPool):
    shuts = False

    def respond(self, z: Array, key: Array | None) -> Move:
        members = self.members(z)
        shape = (len(z), len(members), *members[0].shape[1:])
        return Move(jnp.full(shape, 1 / math.prod(self.sizes(z)[0]), z.dtype))

    def linear(self, slope: Array, z: Array) -> Array:
        axes = zip(z.shape[1:-1], *self.sizes(z), strict=True)
        is_valid = self.padding == "VALID"
        if any(step > size or (is_valid and (length - size) % step) for length, size, step in axes):
            # What no window covers is asleep, so apply the slope as a gate that shuts would.
            return MaxPool(self.window, self.stride, self.padding).linear(slope, z)
        return super().linear(slope, z)


def _pool(kind: type[MaxPool], window: Sizes | None, stride: Sizes | None, padding: str) -> Gate:
    def checked(name: str, sizes: Sizes | None) -> int | tuple[int, ...] | None:
        if sizes is not None:
            for size in sizes if isinstance(sizes, Sequence) else [sizes]:
                require_count(name, size)
        return tuple(sizes) if isinstance(sizes, Sequence) else sizes

    if str(padding).upper() not in ("VALID", "SAME"):
        raise ValueError(f"padding must be 'valid' or 'same', but got {padding!r}.")
    return kind(checked("window", window), checked("stride", stride), padding.upper())


def maxout(k: int = 2) -> Gate:
    """Maxout: each `k` neighbouring units give one output, the largest of their values.

    That unit is awake and the others sleep. In a tie, the first of the largest wakes. Each of the
    `k` units is a player of its own.

    Args:
        k: The number of units in a group. It is at least 2, and divides the layer's width.

    Returns:
        A gate, to be listed in a `dg.Layer`.

    >>> import deepgames as dg
    >>> dg.Layer(None, [dg.gates.maxout(2)]).apply({}, jnp.array([[1.0, 3.0, 4.0, 2.0]])).tolist()
    [[3.0, 4.0]]

    Reference: Goodfellow, Warde-Farley, Mirza, Courville and Bengio, "Maxout Networks", 2013.
    """
    require_count("k", k, 2)
    return Maxout(k)


def max_pool(window: Sizes | None = 2, stride: Sizes | None = None, padding: str = "valid") -> Gate:
    """Max-pooling over values of shape [batch, *space, channels].

    The first largest component of each window is awake, and one that wins no window sleeps. A
    component is one unit at one example and position.

    Args:
        window: The size of a window: one number, or one for each axis of space. None is all of
            space.
        stride: The step between windows, which defaults to the window. A smaller one makes them
            overlap.
        padding: "valid" for no padding, or "same" to pad the edges.

    Returns:
        A gate, to be listed in a `dg.Layer`.

    >>> import deepgames as dg
    >>> z = jnp.array([[[1.0], [3.0], [4.0], [2.0]]])
    >>> dg.Layer(None, [dg.gates.max_pool(2)]).apply({}, z).tolist()
    [[[3.0], [4.0]]]
    """
    return _pool(MaxPool, window, stride, padding)


def avg_pool(window: Sizes | None = 2, stride: Sizes | None = None, padding: str = "valid") -> Gate:
    """Average pooling over values of shape [batch, *space, channels].

    It gives the mean of each window, counting padding as zeros. Every value that some window covers
    is awake.

    Args:
        window: The size of a window: one number, or one for each axis of space. None is all of
            space.
        stride: The step between windows, which defaults to the window. A smaller one makes them
            overlap.
        padding: "valid" for no padding, or "same" to pad the edges.

    Returns:
        A gate, to be listed in a `dg.Layer`.

    >>> import deepgames as dg
    >>> z = jnp.array([[[1.0], [3.0], [4.0], [2.0]]])
    >>> dg.Layer(None, [dg.gates.avg_pool(2)]).apply({}, z).tolist()
    [[[2.0], [3.0]]]
    """
    return _pool(AveragePool, window, stride, padding)
