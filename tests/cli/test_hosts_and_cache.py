"""Joining hosts, with JAX's own call replaced, and the cache of compiled programs."""

import os
import socket
import subprocess
import sys

import jax
import pytest

from deepgames.cli import startup

COMPILE = """
import jax, numpy
from deepgames.cli import startup
startup.MAX_BYTES = 50_000
startup.use_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(jax.nn.relu)(numpy.arange(3.0)))
"""


@pytest.fixture
def joined(monkeypatch):
    options = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **given: options.update(given))
    addresses = {"host0": "127.0.1.1", "node": "192.0.2.7", "0.0.0.0": "0.0.0.0"}
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, _: [(0, 0, 0, "", (addresses[host], 0))]
    )
    for name in [name for name in os.environ if name.startswith("JAX_COORD")]:
        monkeypatch.delenv(name)
    return options


def test_a_coordinator_that_others_cannot_reach_says_so(joined, capsys, monkeypatch):
    startup.join_hosts(False, "host0:9000", 2, 0)
    assert "other hosts cannot connect" in capsys.readouterr().err
    startup.join_hosts(False, "node:9000", 2, 0)
    assert joined["coordinator_bind_address"] == "node:9000"
    monkeypatch.setenv(startup.BIND_ADDRESS, "0.0.0.0:9000")
    startup.join_hosts(False, "host0:9000", 2, 0)
    assert joined["coordinator_bind_address"] == "0.0.0.0:9000" and not capsys.readouterr().err


@pytest.mark.slow
def test_the_cache_keeps_to_its_size_and_survives_an_entry_that_was_cut_short(tmp_path):
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "1"}
    del settings["JAX_COMPILATION_CACHE_MAX_SIZE"]

    def compile_and_list(may_warn=False):
        done = subprocess.run([sys.executable, "-c", COMPILE], env=settings, capture_output=True)
        assert done.stdout == b"[0. 1. 2.]\n", done.stderr
        assert may_warn or not done.stderr, done.stderr
        return list(folder.glob("*-cache"))

    (folder := tmp_path / "deepgames" / "xla").mkdir(parents=True)
    (old := folder / "written-with-no-limit-cache").write_bytes(bytes(60_000))
    (entry,) = compile_and_list()
    assert compile_and_list() == [entry]  # which is read back in silence
    os.truncate(entry, entry.stat().st_size // 2)
    assert compile_and_list(may_warn=True) == [entry] != [old]
