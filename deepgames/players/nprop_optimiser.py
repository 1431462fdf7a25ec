"""NProp for a whole model: each kind of layer gets the rule that suits it."""

import functools
import math
import warnings
from typing import Any

import jax.numpy as jnp
import optax

from deepgames.players.nprop_spectral import nprop_spectral
from deepgames.players.plain import DECAYING, Read, adam, hidden_kernels
from deepgames.units.alarm import Seen
from deepgames.units.checks import require_positive
from deepgames.units.description import DescribedState, Description, rewrapped, unwrapped
from deepgames.units.layout import EVERY_OTHER_LAYER, LayerEntry, roster
from deepgames.units.player import Player
from deepgames.units.population import population
from deepgames.units.scopes import layer_player
from deepgames.units.trees import OptState, Params, Updates

_ABOUT = Description("whole", needs=frozenset({"awake", "input_sample"}))


def _groups(layer: LayerEntry) -> int:
    """How many stacked layers, or experts, have their units side by side in the layer's matrix."""
    kernel = layer.leaves[0]
    leads = kernel.unit_axes[: len(layer.groups)] == layer.groups
    return math.prod(kernel.shape[axis] for axis in layer.groups) if leads else 1


def _with_every_sample(seen: Seen, hidden: dict[str, LayerEntry]) -> Seen:
    """A sample of zeros leaves a layer's X as it began, the identity."""
    blind = {n: jnp.zeros((1, own.size)) for n, own in hidden.items() if n not in seen.input_sample}
    if blind:
        warnings.warn(
            f"NProp cannot see the inputs of {', '.join(map(repr, blind))}, so it does not whiten "
            f"them. That is so of grouped convolutions, of weights that are merged with others, "
            f"and of layers that layout= has changed.",
            stacklevel=1,
        )
    return seen._replace(input_sample=seen.input_sample | blind)


def nprop_optimiser(
    reading: Read,
    learning_rate: optax.ScalarOrSchedule = 0.01,
    *,
    momentum: float = 0.85,
    weight_decay: float = 0.1,
    damping: float = 0.1,
    refresh: int = 32,
    max_side: int = 1024,
    adam_scale: float = 1.0,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
) -> Player:
    """NProp for all the weights of a model, with the rate as the one number to tune.

    Hidden dense layers, attention and convolutions play `players.nprop_spectral`, each with its
    bias. The output layer, normalisations and all else play Adam. A table whose rows can sleep
    plays Adam with no momentum, which would be lost while they slept. A sleeping unit never moves.

    Args:
        reading: the model, as `read` found it. A game or a config supplies this.
        learning_rate: a number or a schedule. Start from two or three times AdamW's best.
        momentum: as for `nprop_spectral`.
        weight_decay: each round, the waking units of products and tables shrink by this times the
            rate. Normalisations do not.
        damping: as for `nprop_spectral`.
        refresh: as for `nprop_spectral`.
        max_side: as for `nprop_spectral`.
        adam_scale: Adam's step is multiplied by this.
        b1: as for `players.adamw`.
        b2: as for `players.adamw`.
        eps: as for `players.adamw`.

    Returns:
        An optax transformation. Its `update` needs `seen=`, from `reading.observe`.

    >>> import deepgames as dg
    >>> def loss(w, x):
    ...     return jnp.sum((jnp.tanh(x @ w[0]) @ w[1] - 1) ** 2)
    >>> w, x = [jnp.eye(2), jnp.eye(2)], jnp.eye(2)
    >>> reading = dg.read(loss, w, x)
    >>> tx = dg.nprop_optimiser(reading, 0.1)
    >>> value, grads, seen = reading.observe(w, x)
    >>> updates, state = tx.update(grads, tx.init(w), w, seen=seen)
    >>> bool(loss(optax.apply_updates(w, updates), x) < value)
    True
    """
    require_positive("adam_scale", adam_scale)
    kernels = {kernel.leaf.path for kernel in hidden_kernels(reading)}

    # Layers share a stack only if they share one player.
    @functools.cache
    def spectral(groups: int) -> Player:
        return nprop_spectral(
            learning_rate,
            momentum=momentum,
            weight_decay=weight_decay,
            damping=damping,
            refresh=refresh,
            max_side=max_side,
            groups=groups,
        )

    @functools.cache
    def adaptive(has_sleeping_rows: bool, decays: bool) -> Player:
        direction = adam(b1, b2, eps)
        if has_sleeping_rows:
            direction = optax.scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True)
        rule = optax.chain(
            direction,
            optax.scale(adam_scale),
            optax.add_decayed_weights(weight_decay if decays else 0),
            optax.scale_by_learning_rate(learning_rate),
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
        return adaptive(layer.kind == "embedding" and not layer.why_awake, layer.kind in DECAYING)

    # Made now, since a traced rate would leak from a player first made inside another trace.
    for layer in reading.roster.values():
        player_of(layer)

    def players(tree: Params) -> optax.GradientTransformationExtraArgs:
        """For the layers of `tree`, from which a mask may have hidden some."""
        layers = roster(tree, layout=reading)
        return population({name: player_of(own) for name, own in layers.items()}, reading)

    def init(params: Params) -> OptState:
        return DescribedState.of(players(params).init(params), {EVERY_OTHER_LAYER: _ABOUT})

    def update(
        grads: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OptState]:
        if extra.get("seen") is None:
            raise ValueError(
                "NProp needs its layers' inputs. Call update(grads, state, params, seen=seen), "
                "with the third result of reading.observe."
            )
        present = roster(grads, layout=reading).values()
        hidden = {own.name: own for own in present if own.leaves[0].path in kernels}
        extra["seen"] = _with_every_sample(extra["seen"], hidden)
        updates, after = players(grads).update(grads, unwrapped(state), params, **extra)
        return updates, rewrapped(after, state)

    return Player.of(init, update, _ABOUT)
