"""Names for the pytrees that recur. A pytree is any nesting of containers with arrays as leaves."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

Params: TypeAlias = PyTree[Array]  # a model's weights
Updates: TypeAlias = PyTree[Array]  # gradients, or changes to the weights; shaped like `Params`
OptState: TypeAlias = PyTree[Array]  # the state of an optax transformation
Tracked: TypeAlias = PyTree[Array]  # a game's state, or an optax state that holds `track_regret`
Variables: TypeAlias = dict[str, Any]  # Linen's collections by name, "params" among them

Inputs: TypeAlias = PyTree[Array]  # like the next two, with examples on the first axis
Targets: TypeAlias = PyTree[Array]
Outputs: TypeAlias = PyTree[Array]
Batch: TypeAlias = tuple[Inputs, Targets]

Apply: TypeAlias = Callable[[Params, Inputs], Outputs]
Error: TypeAlias = Callable[[Outputs, Targets], Array]  # one loss an example
Penalty: TypeAlias = Callable[[Array], Array]  # of one unit's vector

Index: TypeAlias = int | Array  # of a unit or an example; it may be traced


def is_key(leaf: Array) -> bool:
    """Whether a leaf holds random keys, on which arithmetic is not defined."""
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def batch_size(x: Inputs) -> int:
    return len(jax.tree.leaves(x)[0])


def find_states(state: Tracked, kind: type | tuple[type, ...]) -> list[Any]:
    """Every node of type `kind` in an optax or game state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def flat_outputs(outputs: Outputs) -> Array:
    """Any tree of outputs as [examples, outputs]."""
    return jax.vmap(lambda one: ravel_pytree(one)[0])(outputs)


def shaped_outputs(flat: Array, like: Outputs) -> Outputs:
    return jax.vmap(ravel_pytree(jax.tree.map(lambda values: values[0], like))[1])(flat)
