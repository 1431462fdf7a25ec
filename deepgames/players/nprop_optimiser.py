"""NProp for a whole model: each kind of layer gets the rule that suits it."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from deepgames.players import balls
from deepgames.players.balls import Ball, Pace, adams_ball, in_a_ball, momentum_for
from deepgames.players.muon import ADAMS_SIZE
from deepgames.players.nprop_spectral import nprop_spectral
from deepgames.players.plain import DECAYING, Read, adam, kernels_of
from deepgames.players.search_space import ADAM_SCALE, MOMENTUM, WEIGHT_DECAY, search_space
from deepgames.units.alarm import Seen
from deepgames.units.checks import is_traced, require_count, require_positive
from deepgames.units.description import DescribedState, Description, rewrapped, unwrapped
from deepgames.units.layout import EVERY_OTHER_LAYER, LayerEntry, Roster, roster
from deepgames.units.player import Player
from deepgames.units.population import PopulationState, population
from deepgames.units.scopes import layer_player
from deepgames.units.stacks import stacks_of
from deepgames.units.trees import OptState, Params, Updates

_ABOUT = Description("whole", needs=frozenset({"awake", "input_sample"}))
_WITH_A_RATE = {"learning_rate": 0.01, "momentum": 0.85, "weight_decay": 0.1, "b1": 0.9, "b2": 0.99}


def _groups(layer: LayerEntry) -> int:
    """How many stacked layers, or experts, have their units side by side in the layer's matrix."""
    kernel = layer.leaves[0]
    leads = kernel.unit_axes[: len(layer.groups)] == layer.groups
    return math.prod(kernel.shape[axis] for axis in layer.groups) if leads else 1


def _with_every_sample(seen: Seen, hidden: dict[str, LayerEntry]) -> Seen:
    """A sample of zeros leaves a layer's X as it began, the identity."""
    blind = {
        name: jnp.zeros((1, layer.size))
        for name, layer in hidden.items()
        if name not in seen.input_sample
    }
    if blind:
        warnings.warn(
            f"NProp cannot see the inputs of {', '.join(map(repr, blind))}, so it does not whiten "
            f"them. That is so of grouped convolutions, of weights that are merged with others, "
            f"and of layers that layout= has changed.",
            stacklevel=1,
        )
    return seen._replace(input_sample=seen.input_sample | blind)


def _constants(rounds: int | None, given: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, and for the rest the defaults that go with `rounds` or with a rate."""
    if rounds is None:
        return _WITH_A_RATE | given
    if not is_traced(rounds):  # as it is in a race, whose lengths share one compilation
        require_count("rounds", rounds)
    for name in sorted({"learning_rate", "weight_decay"} & set(given)):
        raise ValueError(
            f"With rounds, NProp sets its own steps and keeps its units in balls, so it takes no "
            f"{name}. To choose that yourself, give learning_rate and leave rounds out."
        )
    return {"weight_decay": 0, "momentum": momentum_for(rounds), "b1": 0.7, "b2": 0.95} | given


def _by_stack(layers: Roster, tree: Params) -> list[Array]:
    leaves = layers.group(tree)
    return [stack.matrices(leaves) for stack in stacks_of(layers.values(), lambda _: None)]


class UntunedState(NamedTuple):
    pace: Pace
    players: PopulationState


@search_space(momentum=MOMENTUM, adam_scale=ADAM_SCALE, weight_decay=WEIGHT_DECAY, b1=MOMENTUM)
def nprop_optimiser(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    rounds: int | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    damping: float = 0.1,
    refresh: int = 32,
    max_side: int = 1024,
    adam_scale: float = 1.0,
    b1: float | None = None,
    b2: float | None = None,
    eps: float = 1e-8,
) -> Player:
    """NProp for all the weights of a model. Given the number of `rounds`, it needs no tuning.

    Hidden dense layers, attention and convolutions play `players.nprop_spectral`, each with its
    bias. The output layer, normalisations and all else play Adam. A table whose rows can sleep
    plays Adam with no momentum, which would be lost while they slept. A sleeping unit never moves.

    With `rounds`, each unit stays in a ball, whose radius comes from its layer's first weights,
    and in which its regret is judged. Steps follow from that and the rounds, and are kept smaller
    if the first weights prove to be good already.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: a number or a schedule, to use in place of the balls and their steps. Start
            from two or three times AdamW's best. It is 0.01 if `rounds` is not given either.
        rounds: how many updates the run has. The step falls to zero over them, and stays there.
        momentum: as for `nprop_spectral`. By default it rises from 0.7 to 0.95 with `rounds`, and
            is 0.85 with a rate.
        weight_decay: with a rate, the waking units of products and tables shrink in each round by
            this times the rate. It is 0.1 by default.
        damping: as for `nprop_spectral`.
        refresh: as for `nprop_spectral`.
        max_side: as for `nprop_spectral`.
        adam_scale: Adam's step is multiplied by this.
        b1: as for `players.adamw`. By default it is 0.7 with `rounds`, and 0.9 with a rate.
        b2: as for `players.adamw`. By default it is 0.95 with `rounds`, and 0.99 with a rate.
        eps: as for `players.adamw`.

    Returns:
        An optax transformation. Its `update` needs `seen=`, from `reading.observe`.

    >>> import deepgames as dg, jax
    >>> def loss(w, x):
    ...     return jnp.sum((jnp.tanh(x @ w[0]) @ w[1] - 1) ** 2)
    >>> w, x = [jnp.eye(2), jnp.eye(2)], jnp.eye(2)
    >>> reading = dg.read(loss, w, x)
    >>> tx = dg.nprop_optimiser(reading, rounds=100)
    >>> def play(carry, _):
    ...     value, grads, seen = reading.observe(carry[0], x)
    ...     updates, state = tx.update(grads, carry[1], carry[0], seen=seen)
    ...     return (optax.apply_updates(carry[0], updates), state), value
    >>> bool(jax.lax.scan(play, (w, tx.init(w)), length=100)[1][-1] < 1e-3)
    True
    """
    require_positive("adam_scale", adam_scale)
    kernels = {kernel.leaf.path for kernel in kernels_of(reading, "hidden")}
    given = {"learning_rate": learning_rate, "weight_decay": weight_decay}
    given |= {"momentum": momentum, "b1": b1, "b2": b2}
    chosen = _constants(rounds, {name: value for name, value in given.items() if value is not None})

    # Layers share a stack only if they share one player.
    @functools.cache
    def spectral(groups: int) -> Player:
        rule = nprop_spectral(
            chosen["learning_rate"] if rounds is None else 1 / ADAMS_SIZE,
            momentum=chosen["momentum"],
            weight_decay=chosen["weight_decay"],
            damping=damping,
            refresh=refresh,
            max_side=max_side,
            groups=groups,
        )
        return rule if rounds is None else in_a_ball(rule, balls.HIDDEN)

    @functools.cache
    def adaptive(has_sleeping_rows: bool, decays: bool, ball: Ball | None) -> Player:
        direction = adam(chosen["b1"], chosen["b2"], eps)
        if has_sleeping_rows:
            direction = optax.scale_by_rms(
                chosen["b2"], eps, eps_in_sqrt=False, bias_correction=True
            )
        if ball is not None:
            return in_a_ball(optax.chain(direction, optax.scale(-adam_scale)), ball)
        rule = optax.chain(
            direction,
            optax.scale(adam_scale),
            optax.add_decayed_weights(chosen["weight_decay"] if decays else 0),
            optax.scale_by_learning_rate(chosen["learning_rate"]),
        )
        return layer_player(rule, Description())

    spectral(1)  # which checks its arguments, whatever the model
    if not kernels:
        warnings.warn(
            "NProp found no matrix before the output layer, so every layer plays Adam.",
            stacklevel=1,
        )

    def player_of(layer: LayerEntry) -> Player:
        if layer.leaves[0].path in kernels:
            return spectral(_groups(layer))
        has_sleeping_rows = layer.kind == "embedding" and not layer.why_awake
        ball = None if rounds is None else adams_ball(layer)
        return adaptive(has_sleeping_rows, layer.kind in DECAYING, ball)

    # Made now, since a traced rate would leak from a player first made inside another trace.
    for layer in reading.roster.values():
        player_of(layer)

    def players(layers: Roster) -> optax.GradientTransformationExtraArgs:
        """A mask may have hidden some of the layers that were read."""
        return population({name: player_of(layer) for name, layer in layers.items()}, reading)

    def init(params: Params) -> OptState:
        layers = roster(params, layout=reading)
        state = players(layers).init(params)
        if rounds is not None:
            state = UntunedState(Pace.start(_by_stack(layers, params)), state)
        return DescribedState.of(state, {EVERY_OTHER_LAYER: _ABOUT})

    def update(
        grads: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OptState]:
        if extra.get("seen") is None or params is None:
            raise ValueError(
                "NProp needs its weights and its layers' inputs. Call update(grads, state, params, "
                "seen=seen), with the third result of reading.observe."
            )
        layers, before = roster(grads, layout=reading), unwrapped(state)
        hidden = {name: layer for name, layer in layers.items() if layer.leaves[0].path in kernels}
        extra["seen"] = _with_every_sample(extra["seen"], hidden)
        if rounds is None:
            updates, after = players(layers).update(grads, before, params, **extra)
            return updates, rewrapped(after, state)
        as_weights = roster(params, layout=reading)  # the gradients' types may stack otherwise
        g, w = _by_stack(as_weights, grads), _by_stack(as_weights, params)
        extra["stride"], pace = before.pace.after(g, w, rounds)
        updates, after = players(layers).update(grads, before.players, params, **extra)
        return updates, rewrapped(UntunedState(pace, after), state)

    return Player.of(init, update, _ABOUT)
