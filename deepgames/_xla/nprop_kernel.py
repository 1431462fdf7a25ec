"""NProp's update of its factors as one pass in C++. XLA needs three, and cannot skip a sleeper."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.in_place import idles_on_zero
from deepgames._xla.native import cpu_kernel

Update: TypeAlias = Callable[[PyTree, Array], tuple[PyTree, Array]]  # (factors, g) -> those, a step


def with_kernel(portable: Update) -> Update:
    """`portable`, the update in JAX, with the kernel in its place where that can run."""

    @jax.custom_jvp
    def update(factors: PyTree, g: Array) -> tuple[PyTree, Array]:
        can_run = g.dtype in (np.float32, np.float64)
        if not can_run or not (target := cpu_kernel("factors.cc")):
            return portable(factors, g)
        shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in (*factors, g)]
        kernel = jax.ffi.ffi_call(
            target, shapes, vmap_method="broadcast_all", input_output_aliases={0: 0, 1: 1}
        )

        def by_kernel(factors: PyTree, g: Array) -> tuple[PyTree, Array]:
            # XLA transposes a layer's gradients faster when nothing is fused with that.
            *updated, direction = kernel(*factors, jax.lax.optimization_barrier(g))
            return type(factors)(*updated), direction

        return jax.lax.platform_dependent(factors, g, cpu=by_kernel, default=portable)

    update.defjvp(lambda primals, tangents: jax.jvp(portable, primals, tangents))
    return idles_on_zero(update)
