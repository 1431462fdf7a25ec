"""Joining the processes of several hosts into one run."""

import ipaddress
import os
import socket

import jax

from deepgames.cli import display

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
