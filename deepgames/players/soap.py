"""SOAP: Adam in the eigenbasis of Shampoo's two preconditioners."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from deepgames._xla.batching import one_at_a_time, only_if
from deepgames.players.plain import Read, adam, matrices_apart, plain
from deepgames.players.search_space import ADAM_SCALE, MOMENTUM, WEIGHT_DECAY, search_space
from deepgames.units.checks import require_count
from deepgames.units.player import Player, Rule
from deepgames.units.stacks import Matrices
from deepgames.units.sums import times

Squares = Float[Array, "matrices side side"]
Sides = dict[str, Squares]
AXES = {"left": 1, "right": 2}


class SoapState(NamedTuple):
    rounds: Array
    mean: Matrices  # of the gradient, in the weights' own basis
    square: Matrices  # of the rotated gradient
    moments: Sides  # of GGᵀ on the left, and of GᵀG on the right
    bases: Sides  # their eigenvectors, as columns


def _rotated(stack: Matrices, bases: Sides) -> Matrices:
    stack = bases["left"].mT @ stack if "left" in bases else stack
    return stack @ bases["right"] if "right" in bases else stack


def _eigenvectors(moments: Squares) -> Squares:
    return jax.vmap(one_at_a_time(lambda moment: jnp.linalg.eigh(moment)[1][:, ::-1]))(moments)


def _next_bases(square: Matrices, bases: Sides, moments: Sides) -> tuple[Matrices, Sides]:
    """One step of power iteration, with the largest eigenvalues first. `square` follows them."""
    orthonormal = jax.vmap(one_at_a_time(lambda columns: jnp.linalg.qr(columns)[0]))
    after = {}
    for side, basis in bases.items():
        powered = times(moments[side], basis)
        order = jnp.argsort(-jnp.sum(basis * powered, axis=1))
        after[side] = orthonormal(jnp.take_along_axis(powered, order[:, None], axis=2))
        square = jnp.take_along_axis(square, jnp.expand_dims(order, 3 - AXES[side]), AXES[side])
    return square, after


def _adam_in_eigenbases(b1: float, b2: float, eps: float, refresh: int, max_side: int) -> Rule:
    def init(stack: Matrices) -> SoapState:
        sizes = {side: stack.shape[a] for side, a in AXES.items() if stack.shape[a] <= max_side}
        blank = {side: jnp.zeros((len(stack), n, n), stack.dtype) for side, n in sizes.items()}
        zeros = jnp.zeros_like(stack)
        copies = jax.tree.map(jnp.copy, (zeros, zeros, blank, blank))  # so that each can be donated
        return SoapState(jnp.zeros((), jnp.int32), *copies)

    def update(g: Matrices, state: SoapState, _: None = None) -> tuple[Matrices, SoapState]:
        # The first round only finds the bases. Its gradient would be diagonal in them, and Adam
        # would make full steps of the rounding errors off that diagonal.
        is_first, t = state.rounds == 0, jnp.maximum(state.rounds, 1).astype(g.dtype)
        counted = jnp.where(is_first, 0, g)
        mean = b1 * state.mean + (1 - b1) * counted
        square = b2 * state.square + (1 - b2) * _rotated(counted, state.bases) ** 2
        step = _rotated(mean, state.bases) / (1 - b1**t) / (jnp.sqrt(square / (1 - b2**t)) + eps)
        step = _rotated(step, {side: basis.mT for side, basis in state.bases.items()})
        moments = {
            side: b2 * moment + (1 - b2) * (times(g, g.mT) if side == "left" else times(g.mT, g))
            for side, moment in state.moments.items()
        }
        is_due = ~is_first & (state.rounds % refresh == 0)
        bases = only_if(is_first, lambda _: jax.tree.map(_eigenvectors, moments), state.bases)
        square, bases = only_if(is_due, lambda old: _next_bases(*old, moments), (square, bases))
        return step, SoapState(state.rounds + 1, mean, square, moments, bases)

    return optax.GradientTransformation(init, update)


@search_space(b1=MOMENTUM, adam_scale=ADAM_SCALE, weight_decay=WEIGHT_DECAY, b2=(0.9, 0.998))
def soap(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule = 0.01,
    refresh: int = 10,
    max_side: int = 4096,
    adam_scale: float = 1.0,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> Player:
    """SOAP for the hidden layers' matrices, and AdamW for all else. No unit sleeps.

    A matrix with gradient G runs Adam in the eigenvectors of the running means of GGᵀ and GᵀG
    (Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024). It spends the first
    round on finding them. The matrices are those of `muon`.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: a number or a schedule.
        refresh: the number of rounds between updates of the eigenvectors.
        max_side: a side of a matrix that is longer than this is not rotated.
        adam_scale: the step of AdamW, where that plays, is multiplied by this.
        b1: the decay of the gradient's running mean.
        b2: the decay of its running mean square, and of the means of GGᵀ and GᵀG.
        eps: added to the root of that mean square.
        weight_decay: each round, kernels and embeddings shrink by this times the rate.

    Returns:
        An optax transformation for all the model's weights.

    >>> import deepgames as dg
    >>> w = [jnp.zeros((2, 2)), jnp.zeros((2, 2))]
    >>> tx = soap(dg.read(lambda w, x: jnp.sum(jnp.tanh(x @ w[0]) @ w[1]), w, jnp.ones(2)), 1.0)
    >>> grads = [jnp.diag(jnp.array([10.0, 1.0])), jnp.zeros((2, 2))]
    >>> _, state = tx.update(grads, tx.init(w), w)
    >>> [round(v, 3) for v in tx.update(grads, state, w)[0][0].diagonal().tolist()]
    [-1.0, -1.0]
    """
    require_count("refresh", refresh)
    require_count("max_side", max_side)
    rule = _adam_in_eigenbases(b1, b2, eps, refresh, max_side)
    direction = matrices_apart(reading, "soap", rule, adam(b1, b2, eps), adam_scale)
    return plain(reading, direction, learning_rate, weight_decay)
