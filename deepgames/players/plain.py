"""What the plain optimisers share: the matrices of a model, weight decay, and their checks."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.units.checks import require, require_positive, require_rate
from deepgames.units.layout import Leaf, Role, Roster, UnitLayout, leaf_paths, roster
from deepgames.units.player import Player, Rule
from deepgames.units.scopes import whole
from deepgames.units.stacks import as_matrices, from_matrices, grouped
from deepgames.units.sums import wide
from deepgames.units.trees import OptState, Params, Updates

PRODUCTS = ("dense", "convolution")
DECAYING = (*PRODUCTS, "embedding")
ByPath = dict[str, Array]


class Read(Protocol):
    """A `Reading`, or what a game gives to a player that is a function of one."""

    roster: Roster
    division: UnitLayout


class Kernel(NamedTuple):
    """A leaf seen as a stack of matrices: [groups, a unit's weights, a group's units]."""

    leaf: Leaf
    groups: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        groups = math.prod(self.leaf.shape[axis] for axis in self.groups)
        return groups, self.leaf.rows, self.leaf.units // groups

    @property
    def by_group(self) -> Leaf:
        """The leaf, with the units of each group side by side."""
        within = [axis for axis in self.leaf.unit_axes if axis not in self.groups]
        return dataclasses.replace(
            self.leaf, unit_axes=(*self.groups, *within), dtype=wide(self.leaf.dtype)
        )


def _require_reading(reading: Read) -> None:
    if not hasattr(reading, "roster"):
        raise ValueError(f"The first argument is a reading, from dg.read, but got {reading!r}.")


def kernels_of(reading: Read, role: Role) -> list[Kernel]:
    """The matrices of the layers that have a role, from input to output."""
    _require_reading(reading)
    layers = [reading.roster[name] for name in reading.division.order]
    kernels = [
        Kernel(leaf, tuple(axis for axis in layer.groups if axis in leaf.unit_axes))
        for layer in layers
        if layer.role == role
        for leaf in layer.leaves
        if leaf.rows > 1
    ]
    return [kernel for kernel in kernels if kernel.shape[2] > 1]


def require_decays(**decays: float) -> None:
    for name, decay in decays.items():
        require(name, decay, lambda v: 0 <= v < 1, "at least 0 and below 1")


def require_weight_decay(weight_decay: float) -> None:
    require("weight_decay", weight_decay, lambda v: 0 <= v < math.inf, "0 or more")


def adam(b1: float, b2: float, eps: float) -> Rule:
    require_decays(b1=b1, b2=b2)
    require_positive("eps", eps)
    return optax.scale_by_adam(b1, b2, eps)


def matrices_apart(reading: Read, name: str, rule: Rule, rest: Rule, rest_scale: float) -> Rule:
    """`rule` for the hidden matrices, which it is given in a stack for each shape; else `rest`."""
    require_positive("adam_scale", rest_scale)
    if not (kernels := kernels_of(reading, "hidden")):
        raise ValueError(
            f"{name} found no matrix before the output layer, so it would be AdamW. Use adamw."
        )
    paths = {kernel.leaf.path for kernel in kernels}

    def by_shape(values: ByPath) -> dict[str, tuple[list[Leaf], list[int]]]:
        """The leaves, and their numbers of groups. A mask may have hidden some from `values`."""
        present = [kernel for kernel in kernels if kernel.leaf.path in values]
        alike = grouped(present, lambda kernel: kernel.shape[1:])
        return {
            "{1}x{2}".format(*group[0].shape): (
                [k.by_group for k in group],
                [k.shape[0] for k in group],
            )
            for group in alike
        }

    def divided(values: ByPath) -> tuple[dict[str, Array], ByPath]:
        stacks = {
            shape: as_matrices(leaves, [values[leaf.path] for leaf in leaves], groups)
            for shape, (leaves, groups) in by_shape(values).items()
        }
        return stacks, {path: value for path, value in values.items() if path not in paths}

    def init(weights: ByPath) -> OptState:
        stacks, others = divided(weights)
        return {shape: rule.init(stack) for shape, stack in stacks.items()} | {
            "rest": rest.init(others)
        }

    def update(grads: ByPath, state: OptState, _: Params = None) -> tuple[ByPath, OptState]:
        (stacks, others), after = divided(grads), {}
        steps, after["rest"] = rest.update(others, state["rest"])
        steps = {path: rest_scale * step for path, step in steps.items()}
        for shape, (leaves, groups) in by_shape(grads).items():
            stack, after[shape] = rule.update(stacks[shape], state[shape])
            moves = from_matrices(leaves, stack, groups)
            steps.update(zip((leaf.path for leaf in leaves), moves, strict=True))
        return steps, after

    return optax.GradientTransformation(init, update)


def decayed(reading: Read) -> Callable[[ByPath], dict[str, bool]]:
    """The mask of weight decay, which is only for kernels and embeddings."""
    _require_reading(reading)
    decays = {
        leaf.path: layer.kind in DECAYING and leaf.role != "bias" and leaf.rows > 1
        for layer in reading.roster.values()
        for leaf in layer.leaves
    }
    return lambda weights: {path: decays[path] for path in weights}


def on_paths(reading: Read, rule: Rule) -> Player:
    """A whole player from a `rule` that is given the leaves by their paths, in at least float32."""

    def by_path(tree: Params) -> ByPath:
        roster(tree, layout=reading)  # which refuses weights other than those that were read
        paths, values = leaf_paths(tree), map(jnp.asarray, jax.tree.leaves(tree))
        return {path: v.astype(wide(v.dtype)) for path, v in zip(paths, values, strict=True)}

    def init(params: Params) -> OptState:
        # A rule may keep the first weights, and one array cannot be donated twice.
        return rule.init(jax.tree.map(jnp.copy, by_path(params)))

    def update(grads: Updates, state: OptState, params: Params = None) -> tuple[Updates, OptState]:
        if params is None:
            raise ValueError("This player needs its weights: call update(grads, state, params).")
        steps, state = rule.update(by_path(grads), state, by_path(params))
        in_order = [steps[path] for path in leaf_paths(grads)]
        return jax.tree.unflatten(jax.tree.structure(grads), in_order), state

    return whole(optax.GradientTransformation(init, update))


def plain(
    reading: Read, direction: Rule, learning_rate: optax.ScalarOrSchedule, weight_decay: float
) -> Player:
    """w ← w − η(direction + λw), with λ only for kernels and embeddings."""
    mask = decayed(reading)
    require_rate("learning_rate", learning_rate)
    require_weight_decay(weight_decay)
    rule = optax.chain(
        direction,
        optax.masked(optax.add_decayed_weights(weight_decay), mask),
        optax.scale_by_learning_rate(learning_rate),
    )
    return on_paths(reading, rule)
