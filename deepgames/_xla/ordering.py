"""Telling XLA when to compute something, in ways that spare the CPU copies."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

T = TypeVar("T")


def not_before(earlier: PyTree[Array], tree: T) -> T:
    """`tree` as it is, but made to wait for the arrays in `earlier`.

    XLA overwrites an array in place only if all that reads it is certain to come first. An
    `optimization_barrier` is gone by the time that it decides, so this is a real dependence.
    """

    def waiting(earlier: PyTree[Array], tree: T) -> T:
        is_negative = sum(jnp.sum(leaf) for leaf in jax.tree.leaves(earlier)) < 0
        is_true = is_negative | ~is_negative
        return jax.tree.map(lambda value: jnp.where(is_true, value, 0), tree)

    return jax.lax.platform_dependent(earlier, tree, cpu=waiting, default=lambda _, same: same)
