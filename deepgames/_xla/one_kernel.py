"""Compiling a tiny game's whole scan as one CPU kernel.

XLA's CPU runtime dispatches each fused operation on its own, and hands some to other threads. For
a few thousand weights that costs more than the arithmetic. A call marked as small is emitted as
one function, but only some operations can be, so anything else is left as it is.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata

from deepgames._xla.jaxprs import Equation, feeds_a_result
from deepgames._xla.switch import is_on

LARGEST_ARRAY = 2**13  # elements; beyond that, threads and library kernels win
_SUPPORTED = frozenset(
    "abs add add_any and argmax broadcast_in_dim concatenate convert_element_type copy "
    "cond custom_jvp_call custom_vmap_call div dot_general eq exp ge gt integer_pow iota is_finite "
    "jit le log log1p logistic lt max min mul name ne neg not "
    "one_minus_square or pad platform_index pow reduce_and reduce_max reduce_min reduce_or "
    "reduce_sum rem reshape rsqrt select_n sign slice split sqrt square squeeze stack "
    "stop_gradient sub tanh transpose while".split()
)


def _goes_to_a_library(eqn: Any) -> bool:
    """JAX 0.10 hands these to YNNPACK, and then fails to compile them into one function."""
    name, sizes = eqn.primitive.name, [var.aval.size for var in eqn.invars]
    if name != "dot_general":
        return name.startswith("reduce_") and sizes[0] >= 4096
    (summed, _), (stacked, _) = eqn.params["dimension_numbers"]
    depth, stack = (math.prod(eqn.invars[0].aval.shape[a] for a in s) for s in (summed, stacked))
    sides = [depth, *(size // max(depth * stack, 1) for size in sizes)]
    return min(sides) > 1 and max(sides) >= 8 or max(sides[1:]) == 1 and sizes[0] >= 4096


def _is_unfit(eqn: Equation) -> bool:
    is_supported = eqn.primitive.name in _SUPPORTED
    is_large = any(var.aval.size > LARGEST_ARRAY for var in eqn.outvars)  # type: ignore[attr-defined]
    return not is_supported or is_large or _goes_to_a_library(eqn)


def _is_small(program: Any) -> bool:
    """Operations whose results go unused, such as keys that nobody draws from, do not count."""
    return not program.effects and not feeds_a_result(program, _is_unfit)


def _as_one_kernel(jaxpr: Any) -> Callable[..., Any]:
    """Batched or differentiated, a program is no longer the one found small, and runs plainly."""

    def plain(consts: Any, arguments: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr, consts, *arguments)

    @custom_vmap
    def marked(consts: Any, arguments: Any) -> Any:
        *results, last = jax.jit(plain)(consts, arguments)
        # Marking a result marks the call that made it.
        return [*results, set_xla_metadata(last, xla_cpu_small_call="true", inlineable="false")]

    @marked.def_vmap
    def batched(_: int, is_batched: Any, *both: Any) -> Any:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        return jax.vmap(plain, axes)(*both), [True] * len(jaxpr.outvars)

    function = jax.custom_jvp(lambda *both: marked(*both))
    function.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return function


def _in_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    def marked(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _as_one_kernel(program.jaxpr)(program.consts, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return marked


def scan_rounds(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, rounds: Any) -> Any:
    """`lax.scan` of a step whose last metric is a float."""
    step = jax.jit(step, inline=True)  # so that it is traced once
    first = jax.tree.map(lambda values: values[0], rounds)
    may_help = is_on("one_kernel") and jax.default_backend() == "cpu"
    if not may_help or not _is_small(jax.make_jaxpr(step)(state, first)):
        return jax.lax.scan(step, state, rounds)
    # The step is marked too: JAX 0.12.2 ignores the mark on a loop of independent operations.
    return _in_one_kernel(lambda *both: jax.lax.scan(_in_one_kernel(step), *both))(state, rounds)
