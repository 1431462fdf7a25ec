"""Who is awake in a round, as optax links are told it or work it out."""

import difflib
import inspect
import traceback
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.units.checks import unknown
from deepgames.units.layout import Layout, Matrix, Roster, path_names
from deepgames.units.trees import Updates

Awake = Mapping[str, Array]
SIGNALS = ("inputs", "deltas", "input_moments", "delta_moments", "input_sample")


class Seen(NamedTuple):
    """What a pass showed besides its gradients. Each field is a mapping from layers' names.

    A component is a unit at one example and position. δ is the loss's slope in a component's value
    before its gate. Where a layer's units fall into groups that have inputs of their own, as
    stacked layers and experts do, the last five fields have a first axis for the groups. A layer
    that has no such thing, as an embedding has no inputs, is left out of them. An expert has only
    `input_moments` and `input_sample`, in which an input that was not routed to it is zero.

    Attributes:
        awake: a flag for each unit. It is False only if every path from the unit is shut.
        shares: for each unit, the share of its components that pass its gates; NaN if unknown.
        input_moments: the mean over components of x xᵀ, where x is the input, ending in a 1 if
            there is a bias. Under `jit` it costs nothing unless it is used.
        inputs: if asked for, x, with a row for each component.
        deltas: if asked for, δ, with a row for each component and a column for each unit.
        delta_moments: if asked for, the mean over components of δ δᵀ.
        input_sample: at most 512 rows of x, from the same places in every batch of one shape. Like
            `input_moments`, it need not be asked for.
    """

    awake: dict[str, Array]
    shares: dict[str, Array]
    input_moments: dict[str, Array]
    inputs: dict[str, Array]
    deltas: dict[str, Array]
    delta_moments: dict[str, Array]
    input_sample: dict[str, Array]


def told_awake(
    awake: Awake | None, seen: Seen | None, layout: Layout | None, layers: Roster
) -> Awake | None:
    """The flags that a link was given for its own `layers`, as `awake` or in what was `seen`."""
    if not hasattr(layout, "division"):
        if seen is not None and awake is None:
            raise ValueError(
                "seen= is by the layers that were read, so give this link layout=reading."
            )
        return awake
    if awake is None and seen is None:
        raise ValueError(
            "With layout=reading, update needs seen=, the third result of reading.observe. Or pass "
            "awake={}, to count a unit as awake when its gradient is not all zero."
        )
    others = {entry.name for entry in layout.division.layers} - set(layers)  # type: ignore[union-attr]
    flags = {**(seen.awake if seen else {}), **(awake or {})}
    return {name: woke for name, woke in flags.items() if name not in others}


def is_accumulating() -> bool:
    """Whether `optax.MultiSteps` is among the callers.

    It gives a link the mean gradient of several batches with the keywords of only the last, and
    discards the link's state in between. So nothing in the arguments could show that it is there.
    """
    callers = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    methods = {optax.MultiSteps.init.__code__, optax.MultiSteps.update.__code__}
    return not methods.isdisjoint(callers)


def refuse_misspelt_awake(extra: Mapping[str, object]) -> None:
    """optax chains swallow unknown keywords, so a slip would silently change the alarm."""
    if near := difflib.get_close_matches("awake", extra, cutoff=0.75):
        raise ValueError(f"update got the keyword {near[0]!r}. Did you mean 'awake'?")


def has_a_gradient(grads: Matrix) -> Array:
    """The gradient rule: a unit counts as awake when its gradient is not all zero."""
    return jnp.any(grads != 0, axis=0)


def own_share(awake: Awake | None, tree: Updates) -> Awake:
    """`awake` without the layers that `optax.partition` or `optax.masked` hid from `tree`."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda n: isinstance(n, optax.MaskedNode))
    hidden = tuple(
        "".join(f"{part}/" for part in path_names(path))
        for path, node in nodes
        if isinstance(node, optax.MaskedNode)
    )
    return {n: flags for n, flags in (awake or {}).items() if not f"{n}/kernel/".startswith(hidden)}


def who_is_awake(layers: Roster, grads: Updates, awake: Awake | None) -> dict[str, Array]:
    """`awake`, checked, with the gradient rule for layers that it leaves out.

    Where gradients are accumulated, that rule also finds the units that woke in earlier batches.
    """
    alarm, groups = {}, layers.group(grads)
    for name, given in own_share(awake, grads).items():
        if name not in layers:
            raise ValueError(f"awake: {unknown('layer', name, layers)}")
        if jnp.shape(given := jnp.asarray(given, bool)) != (layers[name].units,):
            raise ValueError(
                f"awake[{name!r}] needs one flag a unit, shape ({layers[name].units},), "
                f"but has shape {given.shape}. Give every link the same layout."
            )
        alarm[name] = given
    for name in list(layers) if is_accumulating() else [n for n in layers if n not in alarm]:
        moved = has_a_gradient(layers[name].to_matrix(groups[name]))
        alarm[name] = moved | alarm[name] if name in alarm else moved
    return {name: alarm[name] for name in layers}
