"""Muon: momentum, with its singular values all brought near to 1."""

import functools
import math

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from deepgames.players.plain import Read, adam, matrices_apart, plain, require_decays
from deepgames.units.checks import require_count
from deepgames.units.player import Player
from deepgames.units.stacks import Matrices

QUINTIC = (3.4445, -4.7750, 2.0315)
ADAMS_SIZE = 0.2  # the usual root mean square of Adam's step, at a rate of 1


def newton_schulz(stack: Matrices, steps: int) -> Matrices:
    """Each matrix with the same singular vectors, and with singular values near to 1.

    They need only be near, so an accelerator takes the steps in bfloat16.
    """
    a, b, c = QUINTIC

    def iterate(x: Matrices, dtype: DTypeLike) -> Matrices:
        x = x.astype(dtype)
        for _ in range(steps):
            gram = x @ x.mT
            x = a * x + (b * gram + c * gram @ gram) @ x
        return x.astype(stack.dtype)

    is_tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if is_tall else stack
    x = jax.lax.platform_dependent(
        x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-12),
        cpu=functools.partial(iterate, dtype=stack.dtype),
        # Whoever asks for float64 gets it.
        default=functools.partial(iterate, dtype=float if stack.itemsize > 4 else jnp.bfloat16),
    )
    return x.mT if is_tall else x


def muon(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule = 0.01,
    momentum: float = 0.9,
    steps: int = 5,
    adam_scale: float = 1.0,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> Player:
    """Muon for the hidden layers' matrices, and AdamW for all else. No unit sleeps.

    A matrix steps against its Nesterov momentum, made nearly orthogonal (Jordan et al., "Muon: An
    Optimizer for Hidden Layers in Neural Networks", 2024). The step is scaled to the usual size of
    Adam's, so that one rate serves both (Liu et al., "Muon is Scalable for LLM Training", 2025).

    A kernel of attention or of a convolution is a matrix of inputs by units. Each layer of a stack
    has its own. Embeddings, the output layer, biases and normalisations play AdamW.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: a number or a schedule.
        momentum: the decay of the matrices' momentum.
        steps: how many Newton-Schulz steps make it orthogonal.
        adam_scale: AdamW's step is multiplied by this.
        b1: as for `adamw`.
        b2: as for `adamw`.
        eps: as for `adamw`.
        weight_decay: each round, kernels and embeddings shrink by this times the rate.

    Returns:
        An optax transformation for all the model's weights.

    >>> import deepgames as dg
    >>> w = [jnp.zeros((2, 2)), jnp.zeros((2, 2))]
    >>> tx = muon(dg.read(lambda w, x: jnp.sum(jnp.tanh(x @ w[0]) @ w[1]), w, jnp.ones(2)), 1.0)
    >>> grads = [jnp.diag(jnp.array([10.0, 1.0])), jnp.zeros((2, 2))]
    >>> [round(v, 1) for v in tx.update(grads, tx.init(w), w)[0][0].diagonal().tolist()]
    [-0.2, -0.2]
    """
    require_decays(momentum=momentum)
    require_count("steps", steps)

    def orthogonal(stack: Matrices, _: None) -> Matrices:
        return ADAMS_SIZE * math.sqrt(max(stack.shape[1:])) * newton_schulz(stack, steps)

    rule = optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(orthogonal))
    direction = matrices_apart(reading, "muon", rule, adam(b1, b2, eps), adam_scale)
    return plain(reading, direction, learning_rate, weight_decay)
