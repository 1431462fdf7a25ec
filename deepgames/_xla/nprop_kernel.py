"""NProp's update of its factors as one pass in C++. XLA needs three, and cannot skip a sleeper.

The kernel is compiled on first use, for this processor and this JAX, so wheels stay pure.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree
from platformdirs import user_cache_path

from deepgames._xla.in_place import idles_on_zero

_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fPIC", "-pthread", "-w"]


def _build(compiler: list[str], source: Path) -> Path:
    def run(*arguments: str | Path) -> bytes:
        command = [*compiler, *_FLAGS, "-I", jax.ffi.include_dir(), source, *arguments]
        return subprocess.run(command, check=True, capture_output=True).stdout

    # The macros name the compiler and the processor's features, so machines may share a cache.
    digest = hashlib.sha256(repr(_FLAGS).encode() + run("-E", "-dD", "-P")).hexdigest()[:24]
    library = user_cache_path("deepgames") / "kernels" / f"{source.stem}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            run("-shared", "-o", built := Path(folder) / library.name)
            built.replace(library)  # whole or not at all, as processes may race
    return library


@functools.cache
def register(source: Path, compiler: str) -> str | None:
    """The FFI target for the source's `handler`; or None, with a warning, if it cannot be built."""
    try:
        library = _build(shlex.split(compiler), source)
        handler = jax.ffi.pycapsule(ctypes.CDLL(str(library)).handler)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", b"").decode(errors="replace")[-500:] or error
        warnings.warn(
            f"NProp will run about 25 times slower, as its kernel could not be built with "
            f"{compiler!r}: {reason}. Set CXX to a C++17 compiler, or to nothing to do without.",
            stacklevel=2,
        )
        return None
    jax.ffi.register_ffi_target(target := f"deepgames_{library.stem}", handler, platform="cpu")
    return target


def cpu_kernel(name: str) -> str | None:
    """The FFI target for the file `name` beside this one, where it would serve."""
    compiler = os.environ.get("CXX", "c++").strip()
    if not compiler or jax.default_backend() != "cpu":
        return None
    return register(Path(__file__).with_name(name), compiler)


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
