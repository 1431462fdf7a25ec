"""What a unit has learned, read from its gain (Balduzzi 2015, Corollary 5)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from deepgames.units.checks import require_positive
from deepgames.units.layout import Layout, check_unit, layout_of, roster
from deepgames.units.ledger import accounts
from deepgames.units.sums import inner
from deepgames.units.trees import Index, Params, Tracked


class Gain(NamedTuple):
    """Ĝ(w) = -η Σ_t <g_t, w> + <w, w_1>, summed over the rounds in which a unit was awake."""

    gradients: Array
    first_weights: Array
    learning_rate: float

    def __call__(self, w: Array) -> Array:
        return inner(w, self.first_weights) - self.learning_rate * inner(self.gradients, w)

    def weights(self) -> Array:
        """The gradient of the gain."""
        return jax.grad(self.__call__)(self.first_weights)

    def output(self, inputs: Array) -> Array:
        """A rectifier's output: the gain's derivative along `inputs`, if positive.

        `inputs` is one vector, ending in a 1 if the unit has a bias.
        """
        along = jnp.asarray(inputs, self.first_weights.dtype)
        return jax.nn.relu(jax.jvp(self.__call__, (self.first_weights,), (along,))[1])


def gain(
    state: Tracked,
    first_params: Params,
    learning_rate: float,
    layer: str,
    unit: Index,
    *,
    layout: Layout | None = None,
) -> Gain:
    """A unit's gain: a linear function that sums up all the gradients that it has seen.

    The gain is Ĝ(w) = <w, w_1> - η Σ_t <g_t, w>. Here w_1 is the unit's first weights, η is the
    learning rate, and the sum is of its linearised (PS-Grad) losses in the rounds in which it was
    awake. Under online gradient descent at that fixed rate with no projection, and only then, the
    gradient of the gain is the unit's present weights.

    Args:
        state: A game's state, or an optax state that holds `dg.track_regret()`.
        first_params: The weights before the first round.
        learning_rate: The rate η.
        layer: The layer's name.
        unit: The unit's index in that layer.
        layout: Which axes of each layer count its units, as for `dg.roster`.

    Returns:
        A `Gain`, which can be called on a vector. Its `weights()` is its gradient, and its
        `output(inputs)` is what a rectifier with those weights outputs for one vector of inputs.

    >>> import deepgames as dg
    >>> tracker, params = dg.track_regret(within=dg.Box(1.0)), {"w": jnp.zeros(1)}
    >>> _, state = jax.jit(tracker.update)({"w": jnp.array([2.0])}, tracker.init(params), params)
    >>> dg.gain(state, params, 0.25, "w", 0).weights().tolist()  # 0 - 0.25 * 2
    [-0.5]

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Corollary 5.
    """
    require_positive("learning_rate", learning_rate)
    layers = roster(first_params, layout=layout_of(state, layout))
    check_unit(layer, unit, layers.layer(layer).units)
    gradients = accounts(state)[layer].gradients.value[:, unit]
    return Gain(gradients, layers.split(first_params)[layer][:, unit], learning_rate)
