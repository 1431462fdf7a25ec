"""The Sleepy Forecaster (Balduzzi 2015, Setting 1): one unit's view of the game."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from deepgames.game.circadian import CircadianGame
from deepgames.game.state import GameState
from deepgames.units.player import describe_early
from deepgames.units.sets import ActionSet, Simplex
from deepgames.units.trees import Inputs, Targets

NAME = "forecaster"


def advice(
    w: Array, x: Inputs, specialists: ArrayLike | Sequence[int] | None, abstain: str
) -> Inputs:
    """The predictions that the loss is given, with those of sleeping specialists filled in."""
    if specialists is None:
        return x
    present = jnp.asarray(specialists, bool)
    x = jnp.where(present, jnp.asarray(x), 0)
    if abstain == "zero":
        return x
    trust = jnp.where(present, w, 0)
    trust = jnp.where(jnp.sum(trust) > 0, trust, present)
    mean = jnp.sum(trust * x) / jnp.where(jnp.any(present), jnp.sum(trust), 1)
    return jnp.where(present, x, mean)


class SleepyForecaster:
    """One player that combines predictions on a stream of convex losses, and may sleep.

    This is one unit's view of a network. Its inputs are the predictions of specialists, each of
    which may be asleep in a round. The forecaster may sleep too, and then has no loss and does not
    learn. Its name in states and regrets is "forecaster". `dg.true_regret` gives its regret in
    `loss`, and `dg.waking_regret` an upper bound on that.

    Args:
        loss: (w, x, y) -> a number, convex in the weights w. `x` is the specialists' predictions.
        player: The optax transformation that updates the weights.
        within: The action set, which holds the weights that it may choose. It defaults to the
            player's own.
        alarm: (w, x) -> whether the forecaster is awake. By default it always is.
        abstain: What a sleeping specialist is taken to predict. "zero" is what a sleeping unit
            outputs. "agree" is the awake specialists' weighted mean, and needs `dg.Simplex()`.
            Regret then compares with each specialist only in the rounds in which that one is awake.
        track: Optax transformations that keep further sums, such as `dg.track_linear_regret()`.

    >>> import deepgames as dg
    >>> forecaster = dg.SleepyForecaster(lambda w, x, y: (w @ x - y) ** 2, dg.players.ogd(0.25))
    >>> state = jax.jit(forecaster.init)([0.0, 0.0])
    >>> state, metrics = jax.jit(forecaster.step)(state, jnp.ones(2), 1.0, [1, 0])
    >>> state.params["forecaster"].tolist()  # the second specialist slept
    [0.5, 0.0]

    References: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Setting 1. For "agree": Freund, Schapire, Singer and Warmuth, "Using and Combining Predictors
    That Specialize", 1997.
    """

    def __init__(
        self,
        loss: Callable[[Array, Inputs, Targets], Array],
        player: optax.GradientTransformation,
        within: ActionSet | None = None,
        *,
        alarm: Callable[[Array, Inputs], ArrayLike] | None = None,
        abstain: Literal["zero", "agree"] = "zero",
        track: Sequence[optax.GradientTransformation] = (),
    ) -> None:
        if abstain not in ("zero", "agree"):
            raise ValueError(f"abstain must be 'zero' or 'agree', but got {abstain!r}.")
        if abstain == "agree" and not isinstance(within or describe_early(player).within, Simplex):
            raise ValueError("abstain='agree' takes a weighted mean, so it needs within=Simplex().")
        self.abstain = abstain
        self.game = CircadianGame(
            lambda actions, seen: {NAME: loss(actions[NAME], *seen)},
            player,
            within,
            alarm=lambda actions, seen: {NAME: alarm(actions[NAME], seen[0])} if alarm else {},
            track=track,
        )

    def init(self, w: ArrayLike | Sequence[float], key: Array | None = None) -> GameState:
        """The state before the first round, with weights `w`. `key` is for a random player."""
        return self.game.init({NAME: w}, key)

    def step(
        self,
        state: GameState,
        x: Inputs,
        y: Targets = None,
        specialists: ArrayLike | Sequence[int] | None = None,
    ) -> tuple[GameState, dict[str, Array]]:
        """Play one round.

        Args:
            state: The state from `init`, or from the last round.
            x: The specialists' predictions.
            y: The target, which is passed to the loss.
            specialists: A flag for each specialist, true if it is awake. By default all are.

        Returns:
            The next state, and this round's "actions" (the weights played), "awake" and "loss".
        """
        x = advice(state.params[NAME], x, specialists, self.abstain)
        state, metrics = self.game.step(state, (x, y))
        return state, {figure: by_player[NAME] for figure, by_player in metrics.items()}

    def play(
        self,
        state: GameState,
        xs: Inputs,
        ys: Targets = None,
        specialists: ArrayLike | None = None,
    ) -> tuple[GameState, dict[str, Array]]:
        """Run `step` along the first axis of `xs`, `ys` and `specialists`. Metrics are stacked."""
        return jax.lax.scan(lambda s, seen: self.step(s, *seen), state, (xs, ys, specialists))
