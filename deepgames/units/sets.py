"""Action sets: the compact convex sets in which units play."""

import dataclasses
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from deepgames.units.checks import is_traced, require_positive
from deepgames.units.sums import wide

Vector = Float[Array, "d"]
Scalar = Float[Array, ""]
T = TypeVar("T")


class ActionSet(Protocol):
    """What a user's own set provides. Each method is about one unit's vector."""

    def project(self, w: Vector) -> Vector:
        """The point of the set nearest to `w`."""

    def support(self, v: Vector) -> Scalar:
        """The largest <v, u> over points u of the set."""

    def diameter(self, d: int) -> Any:
        """The largest Euclidean distance between two points of the set in R^d."""


def _pytree(cls: type[T]) -> type[T]:
    """Make a set's numbers traceable. JAX rebuilds it with placeholders, so skip validation."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]

    def flatten(self: T) -> tuple[list[Any], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    def unflatten(_: None, values: Any) -> T:
        self = object.__new__(cls)
        self.__dict__.update(zip(names, values, strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def _floats(w: Any) -> Array:
    return jnp.asarray(w, jnp.result_type(jnp.asarray(w), 1.0))


def norm(v: Array) -> Array:
    """Euclidean norm that neither overflows nor underflows when squaring."""
    scale = jax.lax.stop_gradient(jnp.max(jnp.abs(v)))
    scale = jnp.where(scale > 0, scale, 1)
    return scale * jnp.sqrt(jnp.sum(jnp.square(v / scale)))


def _onto_simplex(w: Array, mass: Any) -> Array:
    """Michelot's algorithm: raise a threshold until the entries above it settle. No sort."""
    # Measured from the largest entry, those that matter are small and keep their digits.
    shifted = w - jax.lax.stop_gradient(jnp.max(w))
    fixed = jax.lax.stop_gradient(shifted)

    def threshold(values: Array, kept: Array) -> Array:
        return (jnp.sum(jnp.where(kept, values, 0)) - mass) / jnp.sum(kept, dtype=w.dtype)

    def drop(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = carry[0] & (fixed > jax.lax.stop_gradient(threshold(fixed, carry[0])))
        return kept, jnp.any(kept != carry[0])

    kept, _ = jax.lax.while_loop(lambda c: c[1], drop, (fixed > -mass, jnp.array(True)))
    point = jnp.where(kept, shifted - threshold(shifted, kept), 0)
    return point * (mass / jnp.sum(point))


@_pytree
@dataclasses.dataclass(frozen=True)
class L2Ball:
    """Vectors of Euclidean norm at most `radius`.

    >>> L2Ball(5.0).project(jnp.array([6.0, 8.0])).tolist()
    [3.0, 4.0]
    """

    radius: Any

    def __post_init__(self) -> None:
        require_positive("radius", self.radius)

    def gauge(self, w: Vector) -> Scalar:
        return norm(w) / self.radius

    def project(self, w: Vector) -> Vector:
        w = _floats(w)
        return w / jnp.maximum(1, self.gauge(w))

    def support(self, v: Vector) -> Scalar:
        return self.radius * norm(_floats(v))

    def diameter(self, d: int) -> Any:
        return 2 * self.radius


@_pytree
@dataclasses.dataclass(frozen=True)
class L1Ball:
    """Vectors whose absolute values sum to at most `radius`.

    >>> L1Ball(1.0).project(jnp.array([-3.0, 1.0])).tolist()
    [-1.0, 0.0]
    """

    radius: Any

    def __post_init__(self) -> None:
        require_positive("radius", self.radius)

    def gauge(self, w: Vector) -> Scalar:
        return jnp.sum(jnp.abs(w)) / self.radius

    def project(self, w: Vector) -> Vector:
        w = _floats(w)
        on_surface = jnp.sign(w) * _onto_simplex(jnp.abs(w), self.radius)
        return jnp.where(self.gauge(w) <= 1, w, on_surface)

    def support(self, v: Vector) -> Scalar:
        return self.radius * jnp.max(jnp.abs(_floats(v)))

    def diameter(self, d: int) -> Any:
        return 2 * self.radius


@_pytree
@dataclasses.dataclass(frozen=True)
class Box:
    """Vectors with every entry in [-bound, bound]."""

    bound: Any

    def __post_init__(self) -> None:
        require_positive("bound", self.bound)

    def gauge(self, w: Vector) -> Scalar:
        return jnp.max(jnp.abs(w)) / self.bound

    def project(self, w: Vector) -> Vector:
        return jnp.clip(_floats(w), -self.bound, self.bound)

    def support(self, v: Vector) -> Scalar:
        return self.bound * jnp.sum(jnp.abs(_floats(v)))

    def diameter(self, d: int) -> Any:
        return 2 * self.bound * d**0.5


@_pytree
@dataclasses.dataclass(frozen=True)
class Simplex:
    """Probability vectors."""

    def project(self, w: Vector) -> Vector:
        return _onto_simplex(_floats(w), 1.0)

    def support(self, v: Vector) -> Scalar:
        return jnp.max(_floats(v))

    def diameter(self, d: int) -> Any:
        return 2**0.5 if d > 1 else 0.0


BUILT_IN = (L2Ball, L1Ball, Box, Simplex)


def require_set(within: Any) -> None:
    methods = ("project", "support", "diameter")
    if isinstance(within, type) or not all(hasattr(within, name) for name in methods):
        raise ValueError(
            f"within must be an action set such as L2Ball(1.0), or an object with project, "
            f"support and diameter, but got {within!r}."
        )


def is_outside(within: ActionSet, w: Vector) -> Array:
    """Whether `w` is outside by more than rounding. A projected point is never outside."""
    slack = max(32 * float(jnp.finfo(wide(w.dtype)).eps), float(jnp.finfo(w.dtype).eps))
    w = w.astype(wide(w.dtype))
    if isinstance(within, L2Ball):
        return jnp.sum(jnp.square(w / within.radius)) > (1 + slack) ** 2
    if isinstance(within, L1Ball | Box):
        return within.gauge(w) > 1 + slack
    if isinstance(within, Simplex):
        return (jnp.min(w) < -slack) | (jnp.abs(jnp.sum(w) - 1) > slack)
    return norm(within.project(w) - w) > slack * norm(w)


def bring_inside(within: ActionSet, w: Vector) -> Vector:
    """A starting point. Balls rescale it: projecting onto an L1 ball would zero most weights."""
    is_ball = isinstance(within, L2Ball | L1Ball)
    moved = w / within.gauge(w) if is_ball else within.project(w)  # type: ignore[attr-defined]
    return jnp.where(is_outside(within, w), moved.astype(w.dtype), w)


def same_set(a: ActionSet, b: ActionSet) -> bool:
    """Whether two sets are known to agree; traced sizes get the benefit of the doubt."""
    if type(a) is not type(b):
        return False
    if not isinstance(a, BUILT_IN):
        return a == b or getattr(a, "__dict__", a) == getattr(b, "__dict__", b)
    sizes = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return is_traced((a, b)) or all(np.float32(x) == np.float32(y) for x, y in sizes)
