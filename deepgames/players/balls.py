"""Steps with nothing to tune: each unit plays in a ball, and moves R/√T in each of T rounds.

Online gradient descent in a ball of radius R has least regret at about that step, and lowering it
in a line to zero suits the last weights (Defazio et al., "Optimal Linear Decay Learning Rate
Schedules and Further Refinements", 2023). But R stands for the distance to the best weights, and
pretrained ones are far nearer. So the step starts small, and grows only while there is evidence
that the best weights lie further on, as in Defazio and Mishchenko, "Learning-Rate-Free Learning by
D-Adaptation", 2023.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.units.layout import NORMALISATION, LayerEntry, Matrix
from deepgames.units.ledger import OwnBall
from deepgames.units.player import Player, Rule, describe_early
from deepgames.units.scopes import layer_player
from deepgames.units.sums import inner, wide
from deepgames.units.trees import OptState


class Ball(NamedTuple):
    """Its numbers multiply a layer's size: its units' typical first norm, or at least 1."""

    radius: float
    step: float  # times √T
    is_elementwise: bool = False  # then it is each weight, and not a unit, that has a size of 1


# These were chosen on a small `gpt` that read Python's source code.
HIDDEN, TABLE, OUTPUT = Ball(1.0, 1.0), Ball(8.0, 6.0), Ball(8.0, 3.0)
ELEMENTWISE = Ball(8.0, 0.3, is_elementwise=True)
FIRST_PACE, GROWTH, MEMORY = 1e-4, 3.0, 0.9
LONGEST_STRIDE = 0.05  # beyond this, a short run of a small `transformer` ended worse


def adams_ball(layer: LayerEntry) -> Ball:
    if layer.kind in (NORMALISATION, "elementwise"):
        return ELEMENTWISE
    return TABLE if layer.role == "embedding" else OUTPUT


def momentum_for(rounds: int | Array) -> Array:
    """A longer run takes smaller steps, so its gradients stay true for longer."""
    return 1 - jnp.clip(3 / jnp.sqrt(rounds), 0.05, 0.3)


class BallState(NamedTuple):
    ball: OwnBall
    size: Array
    direction: OptState


def in_a_ball(direction: Rule, ball: Ball) -> Player:
    """A layer's player. `direction` points downhill, with entries whose size is about 1.

    Its `update` needs `stride`, the share of the layer's size that this round's step has.
    """
    rule = optax.with_extra_args_support(direction)

    def init(w: Matrix) -> BallState:
        squares = inner(w, w)
        size = jnp.sqrt(jnp.maximum(jnp.mean(squares), len(w) if ball.is_elementwise else 1))
        # No first weights are changed to fit the ball.
        radius = jnp.maximum(ball.radius * size, jnp.sqrt(jnp.max(squares)))
        return BallState(OwnBall(radius), size, rule.init(w))

    def update(
        g: Matrix, state: BallState, w: Matrix, *, stride: Array, **extra: Any
    ) -> tuple[Matrix, BallState]:
        downhill, after = rule.update(g, state.direction, w, **extra)
        step = (stride * ball.step * state.size / len(w) ** 0.5).astype(w.dtype) * downhill
        excess = jnp.sqrt(inner(w + step, w + step)) / state.ball.radius
        step = jnp.where(excess > 1, (w + step) / excess - w, step)
        return step, state._replace(direction=after)

    about = describe_early(direction).composed()
    return layer_player(optax.GradientTransformationExtraArgs(init, update), about)


class Pace(NamedTuple):
    """The length of a step before its decay, as a share of a layer's size."""

    rounds: Array
    share: Array
    evidence: Array  # a running sum of <g, first weights - weights>
    first: list[Array]  # the first weights, by stack

    @staticmethod
    def start(weights: list[Array]) -> "Pace":
        share = jnp.asarray(FIRST_PACE, jnp.result_type(float))
        first = jax.tree.map(jnp.copy, weights)  # so that both can be donated
        return Pace(jnp.zeros((), jnp.int32), share, jnp.zeros_like(share), first)

    def after(
        self, grads: list[Array], weights: list[Array], rounds: int | Array
    ) -> tuple[Array, "Pace"]:
        """This round's stride, in a run of so many `rounds`, and the next state."""

        def slope_back(g: Array, first: Array, w: Array) -> Array:
            return jnp.sum(g * (first.astype(wide(w.dtype)) - w))

        # If going back to the first weights would lead uphill, we have not yet gone far enough.
        slope = jnp.asarray(sum(map(slope_back, grads, self.first, weights)), self.share.dtype)
        evidence = MEMORY * self.evidence + slope
        share = jnp.where((slope >= 0) & (evidence >= 0), GROWTH * self.share, self.share)
        full = jnp.minimum(1 / jnp.sqrt(rounds), LONGEST_STRIDE)
        share = jnp.minimum(share, full).astype(slope.dtype)
        falling = jnp.maximum(1 - self.rounds / rounds, 0) / jnp.sqrt(rounds)
        stride = share * jnp.minimum(falling / full, 1)
        return stride, Pace(optax.safe_increment(self.rounds), share, evidence, self.first)
