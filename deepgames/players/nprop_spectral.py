"""NProp on a layer's inputs: steepest descent in the spectral norm of the change in its outputs.

A matrix L whitens a layer's inputs: LᵀL is the inverse of their damped second moment X.
Only L is kept. The moment X is a running mean, and L X Lᵀ = I, so a new sample is mixed in after
whitening, where the matrix to factorise is near to I and float32 is enough.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from deepgames._xla.batching import one_at_a_time, only_if
from deepgames.players.muon import ADAMS_SIZE, newton_schulz
from deepgames.players.ogd import rate_at
from deepgames.players.plain import require_decays, require_weight_decay
from deepgames.units.checks import require_count, require_positive, require_rate
from deepgames.units.description import Description
from deepgames.units.layout import Matrix
from deepgames.units.player import Player
from deepgames.units.scopes import layer_player
from deepgames.units.stacks import Matrices
from deepgames.units.sums import times, wide

# Many inputs are cut into equal blocks, and moments between blocks are ignored.
Whitener = Float[Array, "groups blocks side side"]


def _identity(groups: int, d: int, max_side: int, dtype: DTypeLike) -> Whitener:
    blocks = -(-d // max_side)
    side = -(-d // blocks)
    return jnp.broadcast_to(jnp.eye(side, dtype=dtype), (groups, blocks, side, side))


def _in_blocks(stack: Matrices, like: Whitener) -> Float[Array, "groups blocks side columns"]:
    groups, blocks, side, _ = like.shape
    padded = jnp.pad(stack, [(0, 0), (0, blocks * side - stack.shape[1]), (0, 0)])
    return padded.reshape(groups, blocks, side, -1)


def _whitened(whitener: Whitener, stack: Matrices) -> Matrices:
    whole = whitener @ _in_blocks(stack, whitener)  # a step needs no more than the usual precision
    return whole.reshape(len(stack), -1, stack.shape[2])[:, : stack.shape[1]]


@one_at_a_time
def _whitened_again(whitener: Array, moment: Array) -> Array:
    lower = jnp.linalg.cholesky(moment, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(lower, whitener, lower=True)


def _refreshed(whitener: Whitener, inputs: Matrices, kept: Array, damping: float) -> Whitener:
    """L for `kept` X + (1 - `kept`)(S + `damping` I), from a sample with an input in each column.

    S is the sample's second moment, scaled to a mean eigenvalue of 1. A sample that is all zero,
    or not finite, has no such scale, and changes nothing.
    """
    inputs = inputs / jnp.max(jnp.abs(inputs), axis=(1, 2), keepdims=True)  # or squares overflow
    inputs *= (inputs.shape[1] / jnp.sum(inputs * inputs, axis=(1, 2), keepdims=True)) ** 0.5
    white = times(whitener, _in_blocks(inputs, whitener))
    fresh = times(white, white.mT) + damping * times(whitener, whitener.mT)
    moment = kept * jnp.eye(whitener.shape[-1], dtype=whitener.dtype) + (1 - kept) * fresh
    after = jax.vmap(jax.vmap(_whitened_again))(whitener, moment)
    return jnp.where(jnp.isfinite(after).all(axis=(1, 2, 3), keepdims=True), after, whitener)


class SpectralState(NamedTuple):
    rounds: Array
    momentum: Matrix
    whitener: Whitener


def _by_group(sample: Array, groups: int) -> Matrices:
    """A sample with its inputs in columns. Its own groups are pooled, or repeated, to fit."""
    sample = sample.reshape(-1, *sample.shape[-2:])
    sample = jnp.repeat(sample, math.lcm(groups, len(sample)) // len(sample), axis=0)
    return sample.reshape(groups, -1, sample.shape[-1]).mT


def _of_size_one(stack: Array, axis: int | tuple[int, ...]) -> Array:
    size = jnp.sqrt(jnp.mean(stack * stack, axis, keepdims=True))
    return stack / jnp.maximum(size, jnp.finfo(stack.dtype).tiny ** 0.5)


def nprop_spectral(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = 0.85,
    weight_decay: float = 0.1,
    damping: float = 0.1,
    refresh: int = 32,
    discount: float = 0.5,
    max_side: int = 1024,
    steps: int = 3,
    groups: int = 1,
) -> Player:
    """A layer steps against X^-½ sign(X^-½ M), where X is the second moment of its inputs.

    M is the Nesterov momentum of the layer's gradient. "sign" brings a matrix's singular values
    near to 1, as `muon` does. Each unit's step is then scaled to the usual size of Adam's. It has
    no regret bound. `nprop_optimiser` gives this rule to the layers of a model that it suits.

    Args:
        learning_rate: a number, or an optax schedule over all rounds, whoever is awake in them.
        momentum: the decay of M.
        weight_decay: each round, a waking unit's weights and bias shrink by this times the rate.
        damping: this share of X's mean eigenvalue is added to its diagonal.
        refresh: the number of rounds between updates of X, each from one round's sample of inputs.
        discount: the share of X that is kept at each such update.
        max_side: a layer with more inputs than this has them cut into equal blocks, and X ignores
            the moments between blocks. That bounds its time and memory.
        steps: how many Newton-Schulz steps find the sign.
        groups: the number of stacked layers, or of experts, whose units stand side by side in the
            layer. Each has its own X and its own sign.

    Returns:
        A player with the scope of `per_layer`. It needs `input_sample`, which `Seen` describes.

    >>> player, w = nprop_spectral(1.0, weight_decay=0), jnp.zeros((2, 1))
    >>> x = jnp.array([[10.0, 0.0], [0.0, 1.0]])  # the first input is larger, so it moves less
    >>> step, _ = player.update(jnp.ones((2, 1)), player.init(w), w, input_sample=x)
    >>> [round(v, 2) for v in step[:, 0].tolist()]
    [-0.02, -0.28]
    """
    require_rate("learning_rate", learning_rate)
    require_decays(momentum=momentum, discount=discount)
    require_weight_decay(weight_decay)
    require_positive("damping", damping)
    counts = {"refresh": refresh, "max_side": max_side, "steps": steps, "groups": groups}
    for name, count in counts.items():
        require_count(name, count)

    def init(w: Matrix) -> SpectralState:
        whitener = _identity(groups, len(w), max_side, wide(w.dtype))
        return SpectralState(jnp.zeros((), jnp.int32), jnp.zeros_like(w, whitener.dtype), whitener)

    def update(
        g: Matrix, state: SpectralState, w: Matrix | None = None, *, input_sample: Array
    ) -> tuple[Matrix, SpectralState]:
        if w is None:
            raise ValueError("This player needs its weights: call update(grads, state, params).")
        if g.shape[1] % groups:
            raise ValueError(f"groups={groups} does not divide a layer of {g.shape[1]} units.")
        rounds, dtype = state.rounds, state.momentum.dtype

        def refreshed(old: Whitener) -> Whitener:
            kept = jnp.where(rounds > 0, discount, 0).astype(dtype)
            return _refreshed(old, _by_group(input_sample, groups).astype(dtype), kept, damping)

        whitener = only_if(rounds % refresh == 0, refreshed, state.whitener)
        total = (momentum * state.momentum + g).astype(dtype)
        ahead = (g + momentum * total).reshape(len(g), groups, -1).swapaxes(0, 1)
        sign = newton_schulz(_whitened(whitener, ahead), steps)
        step = _of_size_one(_whitened(whitener.mT, sign), axis=1)
        step = ADAMS_SIZE * step.swapaxes(0, 1).reshape(g.shape) + weight_decay * w
        rate = jnp.asarray(rate_at(learning_rate, rounds), dtype)
        return -rate * step, SpectralState(optax.safe_increment(rounds), total, whitener)

    return layer_player(optax.GradientTransformation(init, update), Description())
