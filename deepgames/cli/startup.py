"""What every command sets up first: the cache of compilations, and any other hosts."""

import contextlib
import importlib.util
import ipaddress
import os
import socket
from pathlib import Path

import jax
from platformdirs import user_cache_path

from deepgames.cli import display

MAX_BYTES = 2**30


def _quieten_cached_programs() -> None:
    """JAX 0.10.1 logs a false error, a page long, for each CPU program that comes from the cache.

    It takes two of the compiler's preferences for features that the processor lacks. XLA's logs
    have no finer switch than their level, so they stay on where an accelerator is installed.
    """
    has_accelerator = any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"]))
    is_chosen = "JAX_LOGGING_LEVEL" in os.environ
    if jax.__version__ == "0.10.1" and not has_accelerator and not is_chosen:
        jax.config.update("jax_logging_level", "CRITICAL")


def use_compilation_cache() -> None:
    _quieten_cached_programs()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("deepgames") / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    folder = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", user_cache_path("deepgames") / "xla"))
    # To stay within its size, JAX needs a time of use beside each entry. One that was written with
    # no limit, or by a process that was then killed, has none. An empty one counts as the oldest.
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(OSError):  # the cache may be read-only, or shared with other users
            entry.with_name(entry.name.removesuffix("cache") + "atime").open("a").close()


BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        found = socket.getaddrinfo(host, None)
    except OSError as error:
        raise ValueError(f"The host in {address!r} cannot be found ({error}).") from error
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


def join_hosts(
    detect: bool, coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """The coordinator has no password, so it listens only at the address that it was given."""
    if coordinator is not None and not coordinator.rpartition(":")[2].isdecimal():
        raise ValueError(f"The coordinator must be HOST:PORT, but is {coordinator!r}.")
    bind = os.environ.get(BIND_ADDRESS) or coordinator
    if bind and process_id in (0, None) and processes != 1 and _is_loopback(bind):
        display.say(
            f"Warning: the coordinator listens at {bind}, which here is a loopback address, so "
            f"other hosts cannot connect. If any must, give this host's network address, or set "
            f"{BIND_ADDRESS}=0.0.0.0:{bind.rpartition(':')[2]}.",
            problem=True,
        )
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=bind,
        cluster_detection_method=None if detect else "deactivate",
    )
