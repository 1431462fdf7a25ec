"""Refusing, before it is allocated, what would not fit in memory."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax
import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def readable(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.2f} MB"


def memory_limit() -> int:
    """Bytes on the default devices, or DEEPGAMES_MEMORY_GB where that is set."""
    if stated := os.environ.get("DEEPGAMES_MEMORY_GB"):
        with contextlib.suppress(ValueError, OverflowError):
            if (limit := int(float(stated) * 1e9)) > 0:
                return limit
        raise ValueError(f"DEEPGAMES_MEMORY_GB must be a number above 0, but is {stated!r}.")
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] * jax.device_count()
    limit = psutil.virtual_memory().total
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(limit, int(text))
    return limit


def require_memory(what: str, size: int, copies: int, advice: str) -> None:
    if size * copies > (limit := memory_limit()):
        held = f", and is held up to {copies} times over" if copies > 1 else ""
        raise ValueError(
            f"{what} needs {readable(size)}{held}, but memory holds {readable(limit)}. {advice}"
        )
