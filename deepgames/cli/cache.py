"""The commands' cache of compiled programs, which is bounded in size."""

import os
from pathlib import Path

import jax
from platformdirs import user_cache_path

MAX_BYTES = 2**30


def use_compilation_cache() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("deepgames") / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    folder = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", user_cache_path("deepgames") / "xla"))
    if not os.access(folder, os.W_OK) and folder.exists():
        return
    # To stay within its size, JAX needs a time of use beside each entry. One that was written with
    # no limit, or by a process that was then killed, has none. An empty one counts as the oldest.
    for entry in folder.glob("*-cache"):
        entry.with_name(entry.name.removesuffix("cache") + "atime").open("a").close()
