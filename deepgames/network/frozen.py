"""A network with its zannis' moves recorded and held."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.core import FrozenDict
from jax import Array

from deepgames._xla.jaxprs import Equation, Program, Rule, bind, called, evaluate
from deepgames.network.layer import Moves, Pass, Script, run_pass, script_of
from deepgames.network.models import as_model
from deepgames.network.zanni import OWN_GATE
from deepgames.reading.dividing import divide
from deepgames.reading.holding import Held, HeldLayer
from deepgames.reading.origins import GATE
from deepgames.reading.trace import Trace
from deepgames.units.checks import is_traced
from deepgames.units.layout import UnitLayout, roster
from deepgames.units.trees import Inputs, Outputs, Params, Variables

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


_PER_EXAMPLE = "zannis' moves and path sums"


class Frozen(struct.PyTreeNode):
    """A network on a batch `x`, affine in each layer's weights. It is a pytree.

    `moves[layer][call][gate]` is a `Move`, or None for a random gate that sat out. Use
    `replace(moves=...)` or `replace(params=...)` to have anybody deviate. Only the gates of a
    `Layer` have moves that can be replaced. If the model has any other nonlinearity, all are held
    at their tangents for the weights and inputs that were frozen.
    """

    params: Params
    x: Inputs
    moves: dict[str, tuple[Moves, ...]]
    collections: Variables
    key: Array | None
    model: Any = struct.field(pytree_node=False)
    kwargs: Mapping[str, Any] = struct.field(pytree_node=False)
    # For a model that is read: the weights and inputs at which it is held, and its layers.
    anchor: tuple[Params, Inputs] | None = None
    division: UnitLayout | None = struct.field(pytree_node=False, default=None)
    refusal: str | None = struct.field(pytree_node=False, default=None)  # why it has no moves

    def outputs(self, params: Params | None = None) -> Outputs:
        """The outputs at the weights `params`, by default its own. No gate opens or shuts."""
        frozen = self if params is None else self.replace(params=params)
        if frozen.anchor is None:
            return frozen_pass(frozen).outputs
        return Held(_trace(frozen), frozen.anchor, (frozen.params, frozen.x)).outputs()

    def best_responses(self) -> dict[str, tuple[Moves, ...]]:
        """The tangents at the true network's pre-activations, for the weights in `params`."""
        calls = frozen_pass(self.replace(moves={})).calls
        return {name: tuple(call.moves for call in made) for name, made in calls.items()}


def frozen_pass(frozen: Frozen, script: Script | None = None) -> Pass:
    """A pass in which the zannis play the recorded moves, or else follow `script`."""
    if frozen.refusal:
        raise ValueError(frozen.refusal)
    return _run(frozen, script)


def _run(frozen: Frozen, script: Script | None = None) -> Pass:
    if not isinstance(frozen.model, nn.Module):
        outputs = frozen.model(frozen.params, frozen.collections, frozen.x, frozen.key)
        return Pass(outputs, {}, {})
    return run_pass(
        frozen.model,
        {"params": frozen.params, **frozen.collections},
        frozen.x,
        key=frozen.key,
        script=script or script_of(frozen.moves),
        kwargs=frozen.kwargs,
        per_example=_PER_EXAMPLE,
    )


def _trace(frozen: Frozen) -> Trace:
    script = script_of(frozen.moves, spell_out=True)

    def forward(params: Params, x: Inputs) -> tuple[Outputs, None]:
        return _run(frozen.replace(params=params, x=x), script).outputs, None

    return Trace(forward, frozen.params, frozen.x, is_batch=True)


def held_layer(frozen: Frozen, name: str) -> HeldLayer:
    """One layer of a frozen network, whose pre-activations can be seen and changed."""
    trace, now = _trace(frozen), (frozen.params, frozen.x)
    entry = roster(frozen.params, layout=divide(trace, frozen.params, None)).layer(name)
    if (leaf := entry.leaves[0].index) in trace.unread:
        raise ValueError(f"Layer {name!r} could not be read, as {trace.unread[leaf]}.")
    # Recorded moves leave nothing nonlinear, so such a network can be held at any point.
    return HeldLayer(trace, frozen.anchor or now, now, trace.layers[leaf], name)


def _as_function(model: Any, x: Inputs, kwargs: Mapping[str, Any]) -> tuple[Any, Variables]:
    """A model that is not Linen's, as a function of weights, collections, inputs and a key."""
    if inspect.isroutine(model) or isinstance(model, functools.partial):
        return lambda params, _, x, __: model(params, x, **kwargs), {}
    adapter = as_model(model, kwargs, kwargs, ())

    def apply(params: Params, collections: Variables, x: Inputs, key: Array | None) -> Outputs:
        if key is None:
            return adapter.evaluate(params, collections, x)
        return adapter.train(params, collections, x, key, None, None).outputs

    return apply, adapter.start(jax.random.key(0), x)[1]


def _refuse_mixing(frozen: Frozen) -> None:
    """Replace the first example by the last: if the others notice, examples are mixed."""
    changed = jax.tree.map(lambda values: values.at[0].set(2 * values[-1]), frozen.x)
    before, after = frozen.outputs(), frozen.replace(x=changed).outputs()
    for one, other in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        if not is_traced(one) and not jnp.array_equal(one[1:], other[1:], equal_nan=True):
            raise ValueError(f"This model mixes examples, so {_PER_EXAMPLE} would be wrong.")


def freeze(
    model: Any,
    params: Params,
    x: Inputs,
    *,
    key: Array | None = None,
    collections: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Frozen:
    """Hold every gate of a network as it is on one batch, so that the network becomes affine.

    Each gate's zanni, the player that stands for it, plays the gate's tangent for each example.
    Those moves are recorded, and then stay fixed however the weights change. Any nonlinearity
    counts as a gate here, attention and normalisation too.

    Args:
        model: a Linen, NNX or Equinox module, or a function of the weights and the inputs.
        params: its weights.
        x: a batch of inputs.
        key: a random key. Random gates, such as dropout, are on only if it is given.
        collections: the model's other variables.
        kwargs: keywords for the model.

    Returns:
        A `Frozen` network, which the functions of `paths` and `zannis` take.

    >>> import deepgames as dg
    >>> layer = dg.Layer(nn.Dense(1, use_bias=False), [dg.gates.relu()])
    >>> frozen = freeze(layer, {"kernel": jnp.array([[2.0]])}, jnp.array([[1.0], [-1.0]]))
    >>> frozen.outputs({"kernel": jnp.array([[-3.0]])}).ravel().tolist()
    [-3.0, 0.0]
    """
    x = jax.tree.map(jnp.asarray, x)
    carried: Variables = {}
    refusal: str | None = "This needs a Linen model whose nonlinearities are all in a dg.Layer."
    if not isinstance(model, nn.Module):
        model, carried = _as_function(model, x, kwargs or {})
    carried = {**carried, **(collections or {})}
    frozen = Frozen(params, x, {}, carried, key, model, FrozenDict(kwargs or {}))
    if isinstance(model, nn.Module):
        frozen = frozen.replace(moves=frozen.best_responses())
        script = script_of(frozen.moves, spell_out=True)
        refusal = why_not_affine(lambda x: frozen_pass(frozen.replace(x=x), script).outputs, x)
    if refusal or not frozen.moves:
        frozen = frozen.replace(moves={}, anchor=(params, x), refusal=refusal)
        frozen = frozen.replace(division=divide(_trace(frozen), params, None))
    if not is_traced(frozen):
        _refuse_mixing(frozen)
    return frozen
