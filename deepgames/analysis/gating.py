"""How the gates of a model behave on some data, in evaluation mode."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames._xla.compiling import is_brief, quick_jit
from deepgames.network.layer import run_pass
from deepgames.reading.observing import with_shares
from deepgames.reading.watching import SwitchWatcher
from deepgames.units.checks import require_count
from deepgames.units.layout import Layout
from deepgames.units.trees import Apply, Inputs, Outputs, Params, batch_size

Weights = TypeVar("Weights")  # a model's variables, or a pair of them


def _mean_by_unit(
    shares: Callable[[Weights, Inputs], dict[str, Array]],
    versions: list[Weights],
    x: Inputs,
    chunk: int,
) -> dict[str, np.ndarray]:
    """The mean over all of `x` of each unit's `shares`, as {layer: [versions, units]}."""
    require_count("chunk", chunk)
    x = jax.tree.map(np.asarray, x, is_leaf=lambda node: isinstance(node, list))
    examples, compiled = batch_size(x), quick_jit(shares, brief=is_brief(x))
    if not examples:
        raise ValueError("Gates can be watched only on at least one example.")
    parts = [jax.tree.map(lambda v, i=i: v[i : i + chunk], x) for i in range(0, examples, chunk)]

    def means(weights: Weights) -> dict[str, np.ndarray]:
        found = jax.device_get([compiled(weights, part) for part in parts])
        sizes = [batch_size(part) for part in parts]
        return jax.tree.map(lambda *each: np.average(each, axis=0, weights=sizes), *found)

    return jax.tree.map(lambda *rows: np.stack(rows), *map(means, versions))


def _in_evaluation(
    model: nn.Module, variables: Mapping[str, Any], kwargs: Mapping[str, Any] | None, measure: str
) -> Apply:
    def apply(params: Params, x: Inputs) -> Outputs:
        changed = {**variables, "params": params}
        return run_pass(model, changed, x, kwargs=kwargs, per_example=measure).outputs

    return apply


def shares_on(
    apply: Apply, params: Params, x: Inputs, layout: Layout | None, chunk: int = 1000
) -> dict[str, np.ndarray]:
    shares = _mean_by_unit(lambda w, x: with_shares(apply, w, x, layout)[1], [params], x, chunk)
    return {name: values[0] for name, values in shares.items()}


def wake_shares(
    model: nn.Module,
    variables: Mapping[str, Any],
    x: Inputs,
    *,
    kwargs: Mapping[str, Any] | None = None,
    layout: Layout | None = None,
    chunk: int = 1000,
) -> dict[str, np.ndarray]:
    """The share of each unit's components that are awake on some data.

    A component is one unit at one example and position. It is awake if it passes all the gates of
    its layer. A unit whose share is 0 on the training set is called dead.

    Args:
        model: A Linen module. It is run in evaluation mode.
        variables: The model's variables, with its weights under "params".
        x: An array of inputs, with examples on the first axis.
        kwargs: Keyword arguments for the model.
        layout: Which axes of each layer count its units, as for `dg.roster`.
        chunk: The largest number of examples in one pass through the model.

    Returns:
        {layer: a share for each unit}. One that cannot be read is NaN.

    >>> import deepgames as dg
    >>> model = nn.Sequential([dg.Layer(nn.Dense(1, use_bias=False), [dg.gates.relu()])])
    >>> variables = {"params": {"layers_0": {"kernel": jnp.ones((1, 1))}}}
    >>> dg.wake_shares(model, variables, jnp.array([[-1.0], [2.0]]))["layers_0"].tolist()
    [0.5]
    """
    apply = _in_evaluation(model, variables, kwargs, "wake shares")
    return shares_on(apply, variables["params"], x, layout, chunk)


def gate_switches(
    model: nn.Module,
    checkpoints: Sequence[Mapping[str, Any]],
    x: Inputs,
    *,
    kwargs: Mapping[str, Any] | None = None,
    layout: Layout | None = None,
    chunk: int = 1000,
) -> dict[str, np.ndarray]:
    """The share of each unit's components that wake or fall asleep between checkpoints.

    A component is one unit at one example and position. It is awake if it passes all the gates of
    its layer.

    Args:
        model: A Linen module. It is run in evaluation mode.
        checkpoints: Two or more sets of the model's variables, in order.
        x: An array of inputs, with examples on the first axis.
        kwargs: Keyword arguments for the model.
        layout: Which axes of each layer count its units, as for `dg.roster`.
        chunk: The largest number of examples in one pass through the model.

    Returns:
        {layer: shares of shape [len(checkpoints) - 1, units]}. One that cannot be read is NaN.

    >>> import deepgames as dg
    >>> model = nn.Sequential([dg.Layer(nn.Dense(1, use_bias=False), [dg.gates.relu()])])
    >>> saved = [{"params": {"layers_0": {"kernel": jnp.array([[w]])}}} for w in (1.0, 2.0, -1.0)]
    >>> dg.gate_switches(model, saved, jnp.array([[-1.0], [2.0]]))["layers_0"].tolist()
    [[0.0], [1.0]]
    """
    if len(checkpoints) < 2:
        raise ValueError("Give at least two checkpoints to compare.")

    def against_the_other(variables: Mapping[str, Any], x: Inputs) -> dict[str, Array]:
        apply = _in_evaluation(model, variables, kwargs, "switches")
        return with_shares(apply, variables["params"], x, layout, SwitchWatcher)[1]

    def switches(pair: tuple[Mapping[str, Any], ...], x: Inputs) -> dict[str, Array]:
        both = jax.tree.map(lambda *leaves: jnp.stack(leaves), *pair)
        shares = jax.vmap(against_the_other, (0, None), axis_name=SwitchWatcher.AXIS)(both, x)
        return {name: twice[0] for name, twice in shares.items()}

    return _mean_by_unit(switches, list(itertools.pairwise(checkpoints)), x, chunk)
