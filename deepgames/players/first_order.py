"""The plain optimisers that treat every weight alike: AdamW, SGD and two of Adam's relatives."""

import jax
import jax.numpy as jnp
import optax
import optax.contrib
from jax import Array

from deepgames.players.plain import (
    Read,
    adam,
    decayed,
    on_paths,
    plain,
    require_decays,
    require_weight_decay,
)
from deepgames.players.search_space import MOMENTUM, WEIGHT_DECAY, search_space
from deepgames.units.checks import require_positive, require_rate
from deepgames.units.player import Player
from deepgames.units.scopes import whole
from deepgames.units.trees import OptState, Params, Updates


@search_space(b1=MOMENTUM, weight_decay=WEIGHT_DECAY)
def adamw(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule = 0.005,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> Player:
    """Adam with decoupled weight decay, which spares biases and normalisations. No unit sleeps.

    See Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: a number or a schedule.
        b1: the decay of the gradient's running mean.
        b2: the decay of its running mean square.
        eps: added to the root of that mean square.
        weight_decay: each round, kernels and embeddings shrink by this times the rate.

    Returns:
        An optax transformation for all the model's weights.

    >>> import deepgames as dg, jax.numpy as jnp
    >>> w = jnp.zeros(2)
    >>> tx = adamw(dg.read(lambda w, x: w @ x, w, jnp.ones(2)), 0.1)
    >>> [round(v, 3) for v in tx.update(jnp.array([3.0, -0.5]), tx.init(w), w)[0].tolist()]
    [-0.1, 0.1]
    """
    return plain(reading, adam(b1, b2, eps), learning_rate, weight_decay)


@search_space(momentum=MOMENTUM, weight_decay=(0.0, 0.01))
def sgd(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule = 0.1,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
) -> Player:
    """Gradient descent with Nesterov's momentum: m ← βm + g, w ← w − η(g + βm). No unit sleeps.

    See Sutskever et al., "On the Importance of Initialization and Momentum in Deep Learning", 2013.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: η, a number or a schedule.
        momentum: β.
        weight_decay: each round, kernels and embeddings shrink by this times the rate.

    Returns:
        An optax transformation for all the model's weights.

    >>> import deepgames as dg, jax.numpy as jnp
    >>> w = jnp.zeros(2)
    >>> tx = sgd(dg.read(lambda w, x: w @ x, w, jnp.ones(2)), 1.0, momentum=0.5)
    >>> tx.update(jnp.array([2.0, -4.0]), tx.init(w), w)[0].tolist()
    [-3.0, 6.0]
    """
    require_decays(momentum=momentum)
    return plain(reading, optax.trace(momentum, nesterov=True), learning_rate, weight_decay)


@search_space(b1=MOMENTUM, warmup=(4.0, 1000.0), weight_decay=WEIGHT_DECAY)
def schedule_free_adamw(
    reading: Read,
    learning_rate: float = 0.01,
    warmup: float = 50.0,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> Player:
    """optax's schedule-free AdamW, which averages its weights in place of lowering its rate.

    See Defazio et al., "The Road Less Scheduled", 2024. A game judges it at that average. In your
    own loop, `optax.contrib.schedule_free_eval_params` gives it. No unit sleeps.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: a number.
        warmup: the number of rounds over which the rate rises.
        b1: the share of the average in the weights at which gradients are taken. It is above 0.
        b2: as for `adamw`.
        eps: as for `adamw`.
        weight_decay: as for `adamw`.

    Returns:
        An optax transformation for all the model's weights.

    >>> import deepgames as dg
    >>> w = jnp.zeros(2)
    >>> tx = schedule_free_adamw(dg.read(lambda w, x: w @ x, w, jnp.ones(2)), 0.4, warmup=4)
    >>> [round(v, 3) for v in tx.update(jnp.array([3.0, -0.5]), tx.init(w), w)[0].tolist()]
    [-0.1, 0.1]
    """
    require_decays(b1=b1, b2=b2)
    for name, value in dict(learning_rate=learning_rate, warmup=warmup, b1=b1, eps=eps).items():
        require_positive(name, value)

    def rate(rounds: Array) -> Array:
        return learning_rate * jnp.minimum(rounds / warmup, 1)

    # optax counts the steps' rounds from 0 and the average's from 1. The authors count both from 1.
    direction = optax.scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True)
    steps = plain(reading, direction, lambda count: rate(count + 1), weight_decay)
    rule = optax.contrib.schedule_free(steps, rate, b1)

    def init(params: Params) -> OptState:
        if any(jnp.result_type(w).itemsize < 4 for w in jax.tree.leaves(params)):
            raise ValueError(
                "schedule_free_adamw keeps its average inside the weights, where 16 bits would "
                "round its changes away. Keep the weights in float32, and cast them in the model."
            )
        return rule.init(params)

    return whole(optax.GradientTransformation(init, rule.update))


@search_space(b1=MOMENTUM, weight_decay=WEIGHT_DECAY)
def prodigy(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> Player:
    """optax's Prodigy: AdamW whose rate is its estimate of the distance to the best weights.

    See Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner", 2024.
    It has their corrections for Adam's bias and for a warm-up. No unit sleeps.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: a number or a schedule, by which the estimate is multiplied.
        b1: as for `adamw`.
        b2: as for `adamw`.
        eps: as for `adamw`.
        weight_decay: as for `adamw`.

    Returns:
        An optax transformation for all the model's weights.

    >>> import deepgames as dg
    >>> w = jnp.zeros(1)
    >>> tx = prodigy(dg.read(lambda w, x: w @ x, w, jnp.ones(1)))
    >>> round(tx.update(jnp.array([3.0]), tx.init(w), w)[0].item(), 8)  # its first estimate
    -1e-06
    """
    mask = decayed(reading)
    require_rate("learning_rate", learning_rate)
    require_decays(b1=b1, b2=b2)
    require_positive("eps", eps)
    require_weight_decay(weight_decay)
    rule = optax.contrib.prodigy(
        learning_rate,
        (b1, b2),
        eps=eps,
        weight_decay=weight_decay,
        safeguard_warmup=True,
        weight_decay_mask=mask,
    )

    def update(grads: Updates, state: OptState, weights: Params) -> tuple[Updates, OptState]:
        # optax divides by this sum, which is 0 for as long as every gradient is.
        grad_sum = jax.tree.map(lambda total: total + 1e-30, state.grad_sum)
        return rule.update(grads, state._replace(grad_sum=grad_sum), weights)

    return on_paths(reading, optax.GradientTransformation(rule.init, update))
