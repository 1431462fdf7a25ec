"""Smooth activations as zannis that play their tangents (Zinkevich and Schuurmans 2017)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames.network.zanni import Gate, Move
from deepgames.units.checks import is_traced

Activation = Callable[[Array], Array]


def _mixes_units(activation: Activation, width: int) -> bool:
    """Whether the Jacobian has an entry off its diagonal at any of a few random points."""
    points = np.random.default_rng(0).normal(size=(4, width)).astype(np.float32)
    points[0] = np.abs(points[0])  # for activations defined only above 0
    with jax.ensure_compile_time_eval():
        jacobians = jax.vmap(jax.jacfwd(activation))(points)
    if is_traced(jacobians):
        raise ValueError("an activation with traced parameters needs smooth(..., mixes=...)")
    found = np.nan_to_num(np.asarray(jacobians))
    return found.shape[1:] != (width, width) or bool(np.any(found * (1 - np.eye(width))))


def _on_vectors(function: Activation, z: Array) -> Array:
    values = jax.vmap(function)(z.reshape(-1, z.shape[-1]))
    return values.reshape(*z.shape[:-1], *values.shape[1:])


@dataclasses.dataclass(frozen=True)
class Smooth(Gate):
    """A mixing activation's slope is a matrix: [batch, ..., outputs, inputs]."""

    activation: Activation
    mixes: bool | None
    shuts = False

    def respond(self, z: Array, key: Array | None) -> Move:
        mixes = _mixes_units(self.activation, z.shape[-1]) if self.mixes is None else self.mixes
        value, slope = jax.jvp(lambda v: _on_vectors(self.activation, v), (z,), (jnp.ones_like(z),))
        if mixes:
            slope = _on_vectors(jax.jacfwd(self.activation), z)
        return Move(slope, value - self.linear(slope, z))

    def linear(self, slope: Array, z: Array) -> Array:
        return slope * z if slope.ndim == z.ndim else jnp.sum(slope * z[..., None, :], axis=-1)

    def play_best(self, move: Move, z: Array) -> Array:
        return _on_vectors(self.activation, z)


def smooth(activation: Activation, mixes: bool | None = None) -> Gate:
    """Any differentiable function of one position's vector of units. It never sleeps.

    Its zanni plays a full matrix if it `mixes` units. Left as None, that is found by probing its
    Jacobian at random points; say True for a function that mixes only in rare regions.
    """
    if not callable(activation):
        raise ValueError(f"activation must be a function, but got {activation!r}.")
    return Smooth(activation, mixes)


def sigmoid() -> Gate:
    """1 / (1 + exp(-z))."""
    return Smooth(jax.nn.sigmoid, False)


def tanh() -> Gate:
    """The hyperbolic tangent."""
    return Smooth(jnp.tanh, False)


def softplus() -> Gate:
    """log(1 + exp(z))."""
    return Smooth(jax.nn.softplus, False)


def gelu() -> Gate:
    """GELU in the tanh approximation, as Flax has it."""
    return Smooth(jax.nn.gelu, False)


def softmax() -> Gate:
    """Softmax over a layer's units. Its zanni plays a full matrix."""
    return Smooth(jax.nn.softmax, True)
