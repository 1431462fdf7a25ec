"""Compiling a tiny game's whole scan as one CPU kernel.

XLA's CPU runtime dispatches each fused operation on its own, and hands some to other threads. For
a few thousand weights that costs more than the arithmetic. A call marked as small is emitted as
one function, but only some operations can be, so anything else is left as it is.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

LARGEST_ARRAY = 2**13  # elements; beyond that, threads and library kernels win
_SUPPORTED = frozenset(
    "abs add add_any and argmax broadcast_in_dim concatenate convert_element_type copy "
    "custom_jvp_call div dot_general eq exp ge gt integer_pow iota is_finite jit le log log1p "
    "logistic lt max min mul ne neg not "
    "one_minus_square or pad pow reduce_and reduce_max reduce_min reduce_or "
    "reduce_sum rem reshape rsqrt select_n sign slice split sqrt square squeeze stack "
    "stop_gradient sub tanh transpose while".split()
)


def _is_small(jaxpr: Any) -> bool:
    """Operations whose results go unused, such as keys that nobody draws from, do not count."""
    needed = set(map(id, jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if not eqn.effects and needed.isdisjoint(map(id, eqn.outvars)):
            continue
        needed.update(map(id, eqn.invars))
        fits = all(var.aval.size <= LARGEST_ARRAY for var in eqn.outvars)
        inner = all(map(_is_small, core.jaxprs_in_params(eqn.params)))
        if eqn.primitive.name not in _SUPPORTED or not fits or not inner:
            return False
    return True


def scan_rounds(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, rounds: Any) -> Any:
    """`lax.scan` of a step whose metrics have a "loss"."""
    step = jax.jit(step, inline=True)  # so that it is traced once
    first = jax.tree.map(lambda values: values[0], rounds)
    if jax.default_backend() != "cpu" or not _is_small(jax.make_jaxpr(step)(state, first).jaxpr):
        return jax.lax.scan(step, state, rounds)
    state, metrics = jax.jit(lambda *both: jax.lax.scan(step, *both))(state, rounds)
    # Marking a result marks the call that made it.
    loss = set_xla_metadata(metrics["loss"], xla_cpu_small_call="true", inlineable="false")
    return state, metrics | {"loss": loss}
