"""Refusing, before it is allocated, what would not fit in memory."""

import os

import jax
import psutil
from jaxtyping import PyTree

STATED = "DEEPGAMES_MEMORY_GB"


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def readable(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.2f} MB"


def _stated_limit() -> int | None:
    if not (stated := os.environ.get(STATED)):
        return None
    try:
        limit = int(float(stated) * 1e9)
    except (ValueError, OverflowError):
        limit = 0
    if limit <= 0:
        raise ValueError(f"{STATED} must be a number above 0, but is {stated!r}.")
    return limit


def _process_limits() -> list[int]:
    """Those that `ulimit` sets, where the system has them."""
    kinds = [
        getattr(psutil, name) for name in ("RLIMIT_AS", "RLIMIT_DATA") if hasattr(psutil, name)
    ]
    return [limit for kind in kinds if (limit := psutil.Process().rlimit(kind)[0]) > 0]


def host_memory() -> int:
    """The bytes that this process may use on its machine."""
    return _stated_limit() or min([psutil.virtual_memory().total, *_process_limits()])


def accelerator_memory() -> int | None:
    """The bytes on one accelerator, or None if the devices share the host's memory."""
    if not (stats := jax.local_devices()[0].memory_stats()):
        return None
    return _stated_limit() or stats["bytes_limit"]


def device_memory() -> int:
    return accelerator_memory() or host_memory()


def _require(what: str, size: int, copies: int, advice: str, limit: int) -> None:
    if size * copies > limit:
        held = f", and is held up to {copies} times over" if copies > 1 else ""
        raise ValueError(
            f"{what} needs {readable(size)}{held}, but memory holds {readable(limit)}. {advice}"
        )


def require_memory(what: str, size: int, copies: int, advice: str) -> None:
    """For what is kept on the host, such as a file that is being read."""
    _require(what, size, copies, advice, host_memory())


def require_device_memory(
    what: str, size: int, copies: int, advice: str, *, may_be_sharded: bool = False
) -> None:
    """For JAX's arrays. What `may_be_sharded` is refused only if all devices could not hold it."""
    one = accelerator_memory()
    limit = host_memory() if one is None else one * (jax.device_count() if may_be_sharded else 1)
    _require(what, size, copies, advice, _stated_limit() or limit)
