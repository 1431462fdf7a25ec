"""What several hosts need in order to agree on their data and on their folder."""

import os
import secrets
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.store.folder import write_whole
from deepgames.lab.train.placement import is_writer, on_any_host

PROBE = ".hosts"


def first_hosts(text: str) -> str:
    """The first host's `text`, on every host."""
    if jax.process_count() == 1:
        return text
    encoded = np.frombuffer(os.fsencode(text), np.uint8)
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(encoded))))
    sent = multihost_utils.broadcast_one_to_all(
        encoded if is_writer() else np.zeros(length, np.uint8)
    )
    return os.fsdecode(np.asarray(sent, np.uint8).tobytes())


def is_shared(folder: Path) -> bool:
    """Whether there are several hosts, and `folder` is one and the same on them all."""
    if jax.process_count() == 1:
        return False
    probe, token = folder / PROBE, secrets.token_hex(16)
    if is_writer():
        write_whole(probe, token)
    token = first_hosts(token)
    (is_unseen,) = on_any_host(not probe.is_file() or probe.read_text("ascii") != token)
    if is_writer():
        probe.unlink()
    return not is_unseen


def require_one_data_set(fingerprint: str) -> None:
    """Each host feeds its own devices, so nothing else would notice that their data differ."""
    if any(on_any_host(first_hosts(fingerprint) != fingerprint)):
        raise BadInput("The hosts have different data. Give each a copy of the same files.")
