"""Holding a sleeper's state still without costing the awake a copy of theirs.

Selecting between old and new state after a player has moved leaves its update reading the old
state, so XLA copies each array before overwriting it. Selecting as soon as a piece of state is
computed, and going on from the selected value, gives the same numbers and updates in place.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core


def _select(is_awake: Array, new: Array, old: Array) -> Array:
    is_key = jnp.issubdtype(old.dtype, jax.dtypes.prng_key)
    return jnp.where(is_awake, new if is_key else jnp.asarray(new, old.dtype), old)


def move_if_awake(
    move: Callable[[Any], tuple[Any, Any]], old: Any, is_awake: Array
) -> tuple[Any, Any]:
    """`move(old)` is (update, state). Asleep, the state is `old` and the update is meaningless."""
    program, shapes = jax.make_jaxpr(lambda: move(old), return_shape=True)()
    if len({jax.tree.structure(shapes[1]), jax.tree.structure(old)}) > 1:
        raise ValueError("The player's state changes structure in update. Try dg.check_player.")
    jaxpr, before = program.jaxpr, jax.tree.leaves(old)
    outputs = jaxpr.outvars[len(jaxpr.outvars) - len(before) :]
    ids = [id(var) for var in jaxpr.outvars]
    early = {
        id(var): value
        for var, value in zip(outputs, before, strict=True)
        # Scalars cost nothing to copy, and may steer loops, which should see what they expect.
        if value.ndim
        and (var.aval.shape, var.aval.dtype) == (value.shape, value.dtype)
        and ids.count(id(var)) == 1
    }
    values, selected = dict(zip(jaxpr.constvars, program.consts, strict=True)), set()

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        results = eqn.primitive.bind(
            *map(read, eqn.invars), **eqn.primitive.get_bind_params(eqn.params)
        )
        for var, value in zip(
            eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True
        ):
            if id(var) in early:
                value = _select(is_awake, value, early[id(var)])
                selected.add(id(var))
            values[var] = value
    after = [
        read(var) if id(var) in selected else _select(is_awake, read(var), value)
        for var, value in zip(outputs, before, strict=True)
    ]
    updates = [read(var) for var in jaxpr.outvars[: len(jaxpr.outvars) - len(before)]]
    return jax.tree.unflatten(jax.tree.structure(shapes), updates + after)
