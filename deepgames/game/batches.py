"""A round's losses: its examples' errors, each unit's penalty, and losses that the model sows."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames.network.layer import MONITORS
from deepgames.units.checks import unknown
from deepgames.units.layout import Roster, by_layer, path_names
from deepgames.units.trees import (
    Batch,
    Error,
    Inputs,
    Outputs,
    Params,
    Penalty,
    Targets,
    Updates,
    Variables,
    batch_size,
)


def without_padding(batch: Batch, mask: Array | None) -> tuple[Inputs, Targets, Array]:
    """The inputs, the targets, and a flag for each example that is real.

    A real example takes the place of any padding, where a NaN would reach the gradients.
    """
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError(
            "A batch is a pair (inputs, targets), each of them any pytree. For a batch of another "
            "form, use Game.from_loss."
        )
    size = batch_size(batch[0])
    if mask is None:
        return batch[0], batch[1], jnp.ones(size, bool)
    if mask.shape != (size,):
        raise ValueError(f"mask needs shape ({size},), but has {mask.shape}.")
    rows = jnp.where(mask, jnp.arange(size), jnp.argmax(mask))
    x, y = jax.tree.map(lambda values: jnp.asarray(values)[rows], batch)
    return x, y, mask


def one_loss_an_example(error: Error, outputs: Outputs, y: Targets, examples: int) -> Array:
    losses = error(outputs, y)
    if jnp.shape(losses) != (examples,):
        raise ValueError(
            f"error(outputs, y) must give one loss an example, shape ({examples},), but gave "
            f"shape {jnp.shape(losses)}. Sum over the outputs, and not over the batch."
        )
    return losses


def real_mean(losses: Array, real: Array) -> Array:
    """The mean over the examples that are real, or 0 if there are none."""
    count = jnp.maximum(jnp.sum(real, dtype=losses.dtype), 1)
    return jnp.sum(jnp.where(real, losses, 0)) / count


Penalties: TypeAlias = Penalty | Mapping[str, Penalty | None] | None
SownLosses: TypeAlias = str | Sequence[str] | Mapping[str, float]


def with_penalties(
    penalty: Penalties, layers: Roster, grads: Updates, params: Params, awake: Mapping[str, Array]
) -> Updates:
    """`grads`, plus the gradient of each awake unit's penalty."""
    if penalty is None:
        return grads
    matrices, weights = layers.split(grads), layers.split(params)
    for name, function in by_layer(penalty, layers, "penalty").items():
        if function is not None:
            pull = jax.vmap(jax.grad(function), 1, 1)(weights[name])
            matrices[name] += jnp.where(awake[name], pull, 0)
    return layers.join(matrices)


def weights_by_collection(sown_losses: SownLosses) -> dict[str, float]:
    if isinstance(sown_losses, Mapping):
        return dict(sown_losses)
    return dict.fromkeys([sown_losses] if isinstance(sown_losses, str) else sown_losses, 1.0)


def _is_sown(collection: PyTree[Array]) -> bool:
    """`sow` appends to tuples, so such a collection would grow in every round."""
    nodes = jax.tree.leaves(collection, is_leaf=lambda node: type(node) is tuple)
    return all(type(node) is tuple for node in nodes)


def carried_collections(variables: Variables, losses: Mapping[str, float] | None) -> Variables:
    """The collections that last from round to round. Those that are sown start afresh in each."""
    if absent := [name for name in losses or () if name not in variables]:
        raise ValueError(f"sown_losses: {unknown('collection', absent[0], variables)}")
    sown = [name for name, tree in variables.items() if name != MONITORS and _is_sown(tree)]
    if losses is None and (unused := [n for n in sown if jax.tree.leaves(variables[n])]):
        warnings.warn(
            f"The model sows into {unused}, which the game ignores. If those are losses, add "
            f"them with sown_losses={unused}. If not, say so with sown_losses=().",
            stacklevel=3,
        )
    return {name: tree for name, tree in variables.items() if name not in [*sown, *(losses or ())]}


def sown_loss(collections: Variables, weights: Mapping[str, float], real: Array) -> Array:
    """The weighted sum of every value in the collections named."""
    total = jnp.zeros(())
    for name, weight in weights.items():
        for path, value in jax.tree.leaves_with_path(collections.get(name, {})):
            if jnp.shape(value) not in ((), real.shape):
                raise ValueError(
                    f"The sown loss {'/'.join([name, *path_names(path)])} has shape "
                    f"{jnp.shape(value)}. Sow one number, or one for each example."
                )
            total += weight * (real_mean(value, real) if jnp.ndim(value) else value)
    return total
