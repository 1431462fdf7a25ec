"""Muon, which brings its momentum's singular values near to 1, and its variants."""

import functools
import math

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from deepgames.players.ogd import rate_at
from deepgames.players.plain import (
    ByPath,
    Read,
    adam,
    kernels_of,
    matrices_apart,
    on_paths,
    plain,
    require_decays,
)
from deepgames.players.search_space import ADAM_SCALE, MOMENTUM, WEIGHT_DECAY, search_space
from deepgames.units.checks import require_count, require_rate
from deepgames.units.player import Player, Rule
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


def _orthogonal_momentum(momentum: float, steps: int) -> Rule:
    require_decays(momentum=momentum)
    require_count("steps", steps)

    def orthogonal(stack: Matrices, _: None) -> Matrices:
        return ADAMS_SIZE * math.sqrt(max(stack.shape[1:])) * newton_schulz(stack, steps)

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(orthogonal))


@search_space(momentum=MOMENTUM, adam_scale=ADAM_SCALE, weight_decay=WEIGHT_DECAY, b1=MOMENTUM)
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
    rule = _orthogonal_momentum(momentum, steps)
    direction = matrices_apart(reading, "muon", rule, adam(b1, b2, eps), adam_scale)
    return plain(reading, direction, learning_rate, weight_decay)


def _norm(values: Array, axes: tuple[int, ...]) -> Array:
    return jnp.sqrt(jnp.sum(values * values, axes, keepdims=True))


def _evened_out(decay: float) -> Rule:
    """Divide each unit's step by its running size, and keep the norm of the matrix."""

    def update(stack: Matrices, square: Array, _: None = None) -> tuple[Matrices, Array]:
        square = decay * square + (1 - decay) * jnp.mean(stack * stack, axis=1, keepdims=True)
        even = stack / (jnp.sqrt(square) + 1e-10)
        return even * _norm(stack, (1, 2)) / (_norm(even, (1, 2)) + 1e-10), square

    return optax.GradientTransformation(lambda stack: jnp.zeros_like(stack[:, :1]), update)


@search_space(momentum=MOMENTUM, adam_scale=ADAM_SCALE, weight_decay=WEIGHT_DECAY, b1=MOMENTUM)
def normuon(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule = 0.01,
    momentum: float = 0.9,
    unit_decay: float = 0.95,
    steps: int = 5,
    adam_scale: float = 1.0,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> Player:
    """`muon`, with each unit's step divided by its running size, so that all move about as far.

    See Li et al., "NorMuon: Making Muon More Efficient and Scalable", 2025. As in their code, the
    step of a whole matrix keeps the norm that Muon gave it. No unit sleeps.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: a number or a schedule.
        momentum: as for `muon`.
        unit_decay: the decay of the running mean square of each unit's step.
        steps: as for `muon`.
        adam_scale: as for `muon`.
        b1: as for `adamw`.
        b2: as for `adamw`.
        eps: as for `adamw`.
        weight_decay: as for `muon`.

    Returns:
        An optax transformation for all the model's weights.

    >>> import deepgames as dg
    >>> w = [jnp.zeros((2, 3)), jnp.zeros((3, 2))]
    >>> tx = normuon(dg.read(lambda w, x: jnp.sum(jnp.tanh(x @ w[0]) @ w[1]), w, jnp.ones(2)))
    >>> grads = [jnp.array([[9.0, 1.0, 0.0], [0.0, 0.0, 1.0]]), jnp.zeros((3, 2))]
    >>> lengths = jnp.linalg.norm(tx.update(grads, tx.init(w), w)[0][0], axis=0)
    >>> bool(jnp.allclose(lengths, lengths[0]))
    True
    """
    require_decays(unit_decay=unit_decay)
    rule = optax.chain(_orthogonal_momentum(momentum, steps), _evened_out(unit_decay))
    direction = matrices_apart(reading, "normuon", rule, adam(b1, b2, eps), adam_scale)
    return plain(reading, direction, learning_rate, weight_decay)


def _on_spheres(reading: Read, learning_rate: optax.ScalarOrSchedule) -> Rule:
    """Turn directions into steps. Hidden and output matrices keep their first norms."""
    kernels = {k.leaf.path: k for role in ("hidden", "output") for k in kernels_of(reading, role)}

    def norm(path: str, values: Array) -> Array:
        return _norm(values, tuple(set(range(values.ndim)) - set(kernels[path].groups)))

    def moved(path: str, direction: Array, w: Array, first: Array, rate: Array) -> Array:
        radius = jnp.where(first > 0, first, math.sqrt(kernels[path].shape[2]))
        after = w - rate * radius * direction / jnp.maximum(norm(path, direction), 1e-10)
        shrink = radius / jnp.maximum(norm(path, after), 1e-10)
        return after * jnp.where(first > 0, shrink, jnp.minimum(shrink, 1))

    def init(weights: ByPath) -> tuple[Array, ByPath]:
        norms = {path: norm(path, w) for path, w in weights.items() if path in kernels}
        return jnp.zeros((), jnp.int32), norms

    def update(
        directions: ByPath, state: tuple[Array, ByPath], weights: ByPath
    ) -> tuple[ByPath, tuple[Array, ByPath]]:
        rounds, norms = state
        rate = rate_at(learning_rate, rounds)
        steps = {path: -rate * direction for path, direction in directions.items()}
        for path, first in norms.items():
            steps[path] = moved(path, directions[path], weights[path], first, rate) - weights[path]
        return steps, (optax.safe_increment(rounds), norms)

    return optax.GradientTransformation(init, update)


@search_space(momentum=MOMENTUM, adam_scale=(0.1, 1.6), b1=MOMENTUM)
def muonh(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule = 0.025,
    momentum: float = 0.9,
    steps: int = 5,
    adam_scale: float = 0.4,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
) -> Player:
    """Muon on a sphere: a matrix steps a share of its norm, and is scaled back to that norm.

    See Wen et al., "Fantastic Pretraining Optimizers and Where to Find Them 2.1: Hyperball
    Optimization", 2025. As in their code, the output layer does the same with Adam's direction,
    all else plays Adam, and there is no weight decay. A matrix that starts at zero, which they do
    not allow for, may grow until its units have a norm of 1 on average. No unit sleeps.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: the share of its norm that a matrix steps, as a number or a schedule.
        momentum: as for `muon`.
        steps: as for `muon`.
        adam_scale: Adam's rate is this times `learning_rate`.
        b1: as for `adamw`.
        b2: as for `adamw`.
        eps: as for `adamw`.

    Returns:
        An optax transformation for all the model's weights.

    >>> import deepgames as dg
    >>> w = [jnp.array([[3.0, 0.0], [0.0, 4.0]]), jnp.eye(2)]
    >>> tx = muonh(dg.read(lambda w, x: jnp.sum(jnp.tanh(x @ w[0]) @ w[1]), w, jnp.ones(2)), 0.5)
    >>> step = tx.update([jnp.ones((2, 2))] * 2, tx.init(w), w)[0]
    >>> round(jnp.linalg.norm(w[0] + step[0]).item(), 4)
    5.0
    """
    require_rate("learning_rate", learning_rate)
    rule = _orthogonal_momentum(momentum, steps)
    direction = matrices_apart(reading, "muonh", rule, adam(b1, b2, eps), adam_scale)
    return on_paths(reading, optax.chain(direction, _on_spheres(reading, learning_rate)))
