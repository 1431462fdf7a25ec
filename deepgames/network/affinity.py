"""Following signals through a traced network, to check that it is affine and to search it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from deepgames._xla.jaxprs import Equation, Program, Rule, bind, called, evaluate
from deepgames.network.zanni import OWN_GATE
from deepgames.reading.origins import GATE
from deepgames.units.trees import Inputs, Outputs

# Operations that only move values about. Where one also reads indices or a predicate, the slice
# picks out the operands that are values.
REARRANGEMENTS = dict.fromkeys(
    "broadcast_in_dim concatenate copy copy_p pad reshape rev slice split squeeze stack tile "
    "transpose unstack".split(),
    slice(None),
) | {"select_n": slice(1, None), "gather": slice(1), "dynamic_slice": slice(1)}
UNCHANGED = {"convert_element_type", "name", "sharding_constraint", "reshard", "stop_gradient"}
SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "reduce_window_sum"}
PRODUCTS = {"mul", "div", "dot_general", "conv_general_dilated"}


class NotAffine(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Signal:
    """A value that depends on the sources, as opposed to a weight or a slope."""

    content: Any


def _is_affine(name: str, inputs: Sequence[Any]) -> bool:
    signals = [index for index, value in enumerate(inputs) if isinstance(value, Signal)]
    if name in REARRANGEMENTS:
        return set(signals) <= set(range(len(inputs))[REARRANGEMENTS[name]])
    if name in PRODUCTS:
        return signals == [0] if name == "div" else len(signals) == 1
    return name in SUMS | UNCHANGED


def _rounds(eqn: Any) -> bool:
    """Whether it casts floats to integers or flags."""
    if eqn.primitive.name != "convert_element_type":
        return False
    before, after = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    return jnp.issubdtype(before, jnp.inexact) and not jnp.issubdtype(after, jnp.inexact)


def follow(
    program: Program, arguments: Sequence[Any], on_signal: Rule, on_constants: Rule = bind
) -> list[Any]:
    """Run a jaxpr. Operations that a `Signal` reaches must be affine, and go to `on_signal`."""

    def rule(eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        if (inner := called(eqn)) is not None:
            return evaluate(inner, inputs, rule)
        if not any(isinstance(value, Signal) for value in inputs):
            return on_constants(eqn, inputs)
        if not _is_affine(eqn.primitive.name, inputs) or _rounds(eqn):
            raise NotAffine(
                f"This needs a model whose nonlinearities are all gates of a dg.Layer, but this "
                f"one is not affine: it applies {eqn.primitive.name!r} outside any gate. "
                f"{OWN_GATE}"
            )
        return [Signal(content) for content in on_signal(eqn, inputs)]

    return evaluate(program, arguments, rule)


def why_not_affine(function: Callable[[Inputs], Outputs], x: Inputs) -> str | None:
    """None if a function is affine in `x`, and in the pre-activations that it names."""
    is_float = [jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(x)]

    def nothing(eqn: Equation, _: list[Any]) -> list[Any]:
        return [None] * len(eqn.outvars)

    def from_layers(eqn: Equation, inputs: list[Any]) -> list[Any]:
        is_component = eqn.primitive.name == "name" and eqn.params["name"] != GATE
        # Signals start at the first lookup or product, if the inputs are tokens.
        is_start = not any(is_float) and eqn.primitive.name in ("gather", "dot_general")
        return [Signal(None)] if is_component or is_start else nothing(eqn, inputs)

    signals = [Signal(None) if flag else None for flag in is_float]
    try:
        follow(jax.make_jaxpr(function)(x), signals, nothing, from_layers)
    except NotAffine as refusal:
        return str(refusal)
    return None
