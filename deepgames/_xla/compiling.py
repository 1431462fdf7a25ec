"""Compiling programs that take longer to compile than to run."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

BRIEF_DATA = 500_000  # a pass over at most this many numbers is not worth optimising


@functools.cache
def quick_options(brief: bool = True) -> dict[str, Any]:
    """Compiler options that save time in compiling. If `brief`, the code is left unoptimised.

    XLA's older CPU emitters compile several times faster. Newer XLAs have dropped them.
    """
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {
        "xla_cpu_parallel_codegen_split_count": 1,  # or it queues behind a long compilation
        "xla_backend_optimization_level": 0 if brief else 1,
    }
    try:
        jax.jit(lambda: 0).lower().compile(
            older := options | {"xla_cpu_use_fusion_emitters": False}
        )
    except jax.errors.JaxRuntimeError:
        return options
    return older


def is_brief(data: PyTree, outputs: int = 0) -> bool:
    return max(sum(values.size for values in jax.tree.leaves(data)), outputs) <= BRIEF_DATA


def quick_jit(function: Callable[..., Any], *, brief: bool = True, **more: Any) -> Any:
    """`jax.jit` with `quick_options`, for an outermost call."""
    return jax.jit(function, compiler_options=quick_options(brief), **more)


def compiled(jitted: Any, options: dict[str, Any], *arguments: Any) -> Any:
    return jitted.lower(*arguments).compile(options)
