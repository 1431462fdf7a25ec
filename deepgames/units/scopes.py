"""Giving a rule more than one unit to move: a layer, or everything."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import optax

from deepgames.units.alarm import has_a_gradient
from deepgames.units.description import (
    DescribedState,
    Description,
    combine,
    read_descriptions,
    rewrapped,
    unwrapped,
)
from deepgames.units.fitness import require_fit, saves_gradients_up
from deepgames.units.layout import EVERY_OTHER_LAYER, roster
from deepgames.units.player import (
    MADE_UP,
    Player,
    Rule,
    describe_early,
    is_probing,
    keywords_of,
    needed,
    with_keywords,
)
from deepgames.units.population import population
from deepgames.units.trees import OptState, Params, Updates


def whole(tx: Rule) -> Player:
    """Run an optax transformation as it is: on all the weights it is given, with no sleeping.

    `whole(optax.adam(1e-3))` is plain Adam. `optax.adam(1e-3)` as a player is sleeping Adam, in
    which each unit has its own clock and stands still while it is asleep.

    Args:
        tx: any optax transformation that needs only gradients and weights.

    Returns:
        A player for a whole network or, in a mapping by layer, for a layer's kernel and bias.

    >>> import deepgames as dg
    >>> tx, params = dg.per_unit(whole(optax.sgd(0.5))), {"w": jnp.ones(1)}
    >>> asleep = {"w": jnp.array([False])}
    >>> tx.update(params, tx.init(params), params, awake=asleep)[0]["w"].tolist()
    [-0.5]
    """
    if isinstance(tx, Player) and describe_early(tx).scope == "layer":
        return tx  # on a tree it would play layer by layer anyway, and this way it obeys a layout
    require_fit(tx, "whole")
    rule = optax.with_extra_args_support(tx)
    try:
        inside = describe_early(tx)
    except ValueError:  # its links' scopes differ, which is no conflict where all take trees
        inside = Description(needs=frozenset({"awake"}))
    # Who woke in this round says nothing of a gradient saved up over several.
    saves_up = "awake" in inside.needs and saves_gradients_up(tx, MADE_UP["whole"])

    def init(params: Params) -> OptState:
        state = rule.init(params)
        return DescribedState.of(state, read_descriptions(state, "whole"))

    def update(
        updates: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OptState]:
        if saves_up:
            extra |= {"awake": {}, "seen": extra.get("seen") and extra["seen"]._replace(awake={})}
        updates, after = rule.update(updates, unwrapped(state), params, **extra)
        return updates, rewrapped(after, state)

    return Player.of(init, update, dataclasses.replace(inside.composed(), scope="whole"))


def per_layer(rule: Rule) -> Player:
    """Give a rule each layer as one matrix, with a column for each unit and any bias as last row.

    The rule has one state for the layer, which advances in every round. A sleeping unit's column
    of the gradient is zero, and its weights do not change by one bit, whatever the rule returns.

    Args:
        rule: an optax transformation on a matrix of shape [d, units]. Its `update` is given the
            keywords that it names: `awake`, with a flag for each unit; in a game `key`; and any of
            the inputs, δ and moments that `Seen` describes, such as `input_moments`.

    Returns:
        A player for a game or for `per_unit`, which say how weights divide into layers. It also
        takes a tree of parameters directly, and then divides it as `roster` does.

    >>> def update(g, state, w, *, awake):
    ...     return -g / jnp.sum(awake), state
    >>> tx = per_layer(optax.GradientTransformation(lambda w: (), update))
    >>> grads = {"kernel": jnp.array([[1.0, 0.0, 3.0]])}
    >>> tx.update(grads, tx.init(grads), grads)[0]["kernel"].tolist()
    [[-0.5, -0.0, -1.5]]
    """
    require_fit(rule, "layer")
    return layer_player(rule, describe_early(rule).composed())


def layer_player(rule: Rule, about: Description) -> Player:
    """`per_layer`, for a rule whose set or metric is given in `about`."""
    named, takes_any = keywords_of(rule)
    description = combine([Description("layer", needs=frozenset({"awake"})), about])
    description = with_keywords(description, rule)
    description = dataclasses.replace(description, ignores_sleepers=about.ignores_sleepers)

    def is_matrix(values: Params) -> bool:
        return getattr(values, "ndim", None) == 2

    def init(params: Params) -> OptState:
        if is_matrix(params):
            return DescribedState.of(rule.init(params), {EVERY_OTHER_LAYER: description})
        if is_probing():
            return ()
        state = on_a_tree.init(params)
        return DescribedState.of(state, dict.fromkeys(roster(params), description))

    def update(
        updates: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OptState]:
        if not is_matrix(updates):
            if is_probing():
                return updates, state
            updates, after = on_a_tree.update(updates, unwrapped(state), params, **extra)
            return updates, rewrapped(after, state)
        if extra.get("awake") is None:
            extra["awake"] = has_a_gradient(updates)
        needed(description, extra)
        asked = {name: value for name, value in extra.items() if takes_any or name in named}
        step, after = rule.update(updates, unwrapped(state), params, **asked)
        return jnp.where(extra["awake"], step, -0.0), rewrapped(after, state)

    player = Player.of(init, update, description)
    on_a_tree = population(player, None)
    return player
