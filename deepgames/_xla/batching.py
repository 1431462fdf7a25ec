"""Rare work and factorisations, kept rare and safe under `vmap` over layers, units or seeds."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.extend import core
from jaxtyping import PyTree
from threadpoolctl import threadpool_limits

from deepgames._xla.jaxprs import Program, evaluate, function_name

T = TypeVar("T")
_FACTORISATIONS = frozenset(
    "cholesky eig eigh geqp3 geqrf hessenberg householder_product lu qr schur svd "
    "triangular_solve tridiagonal tridiagonal_solve".split()
)


@custom_vmap
def _anywhere(flag: Array) -> Array:
    """Under `vmap`, one flag for the whole batch: whether any of it has the flag."""
    return flag


_anywhere.def_vmap(lambda _size, _is_batched, flags: (_anywhere(flags.any()), False))


def _not_due(value: T) -> T:
    return value


def only_if(is_due: Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if `is_due`, and otherwise `value`.

    It is a `cond` in a loop of one turn or none. A `cond` alone would copy `value` in every round,
    and under `vmap` always run. From a loop alone, XLA would hoist what needs no earlier turn.
    """

    def where_due(old: T) -> T:
        return jax.tree.map(lambda new, same: jnp.where(is_due, new, same), change(old), old)

    def turn(carry: tuple[Array, T]) -> tuple[Array, T]:
        # `is_running` is one flag even under `vmap`, which would turn a `cond` on `is_due` into a
        # choice between two results.
        is_running, old = carry
        return jnp.array(False), jax.lax.cond(is_running, where_due, _not_due, old)

    return jax.lax.while_loop(lambda carry: carry[0], turn, (_anywhere(is_due), value))[1]


def one_at_a_time(factorise: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Under `vmap`, the CPU loops over the matrices, as batched LAPACK calls can deadlock XLA.

    An accelerator factorises them all in one call.
    """
    guarded = custom_vmap(factorise)

    @guarded.def_vmap
    def batched(size: int, is_batched: list[bool], *arrays: Array) -> tuple[PyTree, PyTree]:
        pairs = zip(arrays, is_batched, strict=True)
        results = jax.lax.platform_dependent(
            *(v if has_axis else jnp.broadcast_to(v, (size, *v.shape)) for v, has_axis in pairs),
            cpu=lambda *each: jax.lax.map(lambda one: guarded(*one), each),
            default=jax.vmap(factorise),
        )
        return results, jax.tree.map(lambda _: True, results)

    return guarded


def _is_safe_to_batch(program: Program) -> bool:
    """Not if it factorises, or branches, in any way but the two above."""
    for eqn in getattr(program, "jaxpr", program).eqns:
        name, inner = eqn.primitive.name, list(core.jaxprs_in_params(eqn.params))
        if name == "custom_vmap_call":
            continue
        if platforms := eqn.params.get("branches_platforms"):
            # `one_at_a_time` leaves this once it has been batched. Only the CPU can deadlock.
            inner = [inner[platforms.index(("cpu",))]] if ("cpu",) in platforms else inner
        elif name == "cond" and function_name(inner[0]) != _not_due.__name__:
            return False
        if name in _FACTORISATIONS or not all(map(_is_safe_to_batch, inner)):
            return False
    return True


def map_layers(rule: Callable[..., T]) -> Callable[..., T]:
    """`rule` for each layer of a stack, traced once: by `vmap` where that is safe, else in a loop.

    So a user's rule that factorises every so often still does that rarely, and cannot deadlock.
    """

    def mapped(*stacked: PyTree) -> T:
        one = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape[1:], v.dtype), stacked)
        program, shapes = jax.make_jaxpr(rule, return_shape=True)(*one)

        def run(arrays: list[Array]) -> list[Array]:
            return evaluate(program, arrays)

        arrays = jax.tree.leaves(stacked)
        results = jax.vmap(run)(arrays) if _is_safe_to_batch(program) else jax.lax.map(run, arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return mapped


def one_lapack_thread() -> contextlib.AbstractContextManager[Any]:
    """OpenBLAS's workers spin for a tenth of a second after each call, which slows whole rounds.

    Its rounding also depends on their number, so a replay must be limited as its run was.
    """
    # JAX calls SciPy's LAPACK, which is slow to import and can be limited only once loaded.
    import scipy.linalg  # noqa: F401

    return threadpool_limits(1, user_api="blas")
