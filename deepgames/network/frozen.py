"""A network with its zannis' moves recorded and held."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.core import FrozenDict
from jax import Array

from deepgames.network.affinity import why_not_affine
from deepgames.network.layer import Moves
from deepgames.network.models import as_model
from deepgames.network.passes import Pass, Script, run_pass, script_of
from deepgames.reading.dividing import divide
from deepgames.reading.holding import Held, HeldLayer
from deepgames.reading.trace import Trace
from deepgames.units.checks import is_traced
from deepgames.units.layout import Division, roster
from deepgames.units.trees import Inputs, Outputs, Params, Variables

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
    division: Division | None = struct.field(pytree_node=False, default=None)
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
