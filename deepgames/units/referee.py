"""Keeping every unit in its action set."""

import functools
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import optax

from deepgames._xla.batching import only_if
from deepgames.units.layout import (
    NORMALISATION,
    Layout,
    Matrix,
    by_layer,
    kind_of,
    named_layers,
    roster,
)
from deepgames.units.sets import ActionSet, bring_inside, is_outside, require_set
from deepgames.units.stacks import stacks_of
from deepgames.units.sums import wide
from deepgames.units.trees import OptState, Params, Updates

Sets = ActionSet | Mapping[str, ActionSet | None] | None


def sets_by_layer(within: Sets, names: Collection[str]) -> dict[str, ActionSet | None]:
    """A set for all layers leaves normalisations alone: their scales belong near 1."""
    spared = [name for name in names if kind_of(name, names) == NORMALISATION]
    named = named_layers(within, names, "within")
    sets = by_layer(within, names, "within") | dict.fromkeys(spared) | named
    for each in sets.values():
        if each is not None:
            require_set(each)
    return sets


def start_within(params: Params, within: Sets, *, layout: Layout | None = None) -> Params:
    """Bring each unit's weights inside its action set, before training starts.

    A ball rescales them, since projecting onto an L1 ball would zero most. Other sets project.

    Args:
        params: a tree of weights.
        within: an action set, or a mapping from layers' names to sets.
        layout: how weights divide into units, as for `roster`.

    Returns:
        A tree like `params`. Units that were inside their sets are unchanged.

    >>> from deepgames import L1Ball
    >>> start_within({"gain": jnp.array([3.0, -1.0])}, L1Ball(1.0))["gain"].tolist()
    [0.75, -0.25]
    """
    layers = roster(params, layout=layout)
    weights = layers.split(params)
    for name, chosen in sets_by_layer(within, layers).items():
        if chosen is not None:
            weights[name] = jax.vmap(functools.partial(bring_inside, chosen), 1, 1)(weights[name])
    return layers.join(weights)


def _correct(within: ActionSet, update: Matrix, weights: Matrix) -> Matrix:
    outside = jax.vmap(functools.partial(is_outside, within), 1)(weights + update)

    def project(step: Matrix) -> Matrix:
        inside = jax.vmap(within.project, 1, 1)((weights + step).astype(wide(step.dtype)))
        offenders = outside & jnp.any(step != 0, axis=0)  # a sleeper is left alone
        return jnp.where(offenders, (inside - weights).astype(step.dtype), step)

    return only_if(jnp.any(outside), project, update)


def referee(within: Sets, *, layout: Layout | None = None) -> optax.GradientTransformation:
    """The last link of a game: it projects units that left their set by more than rounding."""

    def update(
        updates: Updates, state: OptState, params: Params | None = None
    ) -> tuple[Updates, OptState]:
        layers = roster(updates, layout=layout)
        groups, weights = layers.group(updates), layers.group(params)
        sets = {
            n: chosen for n, chosen in sets_by_layer(within, layers).items() if chosen is not None
        }
        bound = [layers[name] for name in sets]
        for stack in stacks_of(bound, lambda layer: id(sets[layer.name])):
            correct = stack.map(functools.partial(_correct, sets[stack.name]))
            corrected = correct(stack.matrices(groups), stack.matrices(weights))
            groups |= stack.leaves([corrected[..., cut, :] for cut in stack.layers[0].cuts])
        return layers.ungroup(groups), state

    return optax.GradientTransformation(lambda _: optax.EmptyState(), update)
