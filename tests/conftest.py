import os
import tempfile

import jax
import pytest

# The command line caches compilations in the user's home. Tests must neither read nor write that.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
# Nor may a command leave its limit on the size to the tests that have a cache of their own.
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"
# NProp's kernel is kept there too. Workers and commands inherit this folder, and share one build.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = _CACHE.name
# A GPU's default rounds float32 products to TF32, which no comparison with NumPy would survive.
# Commands must inherit this, as newer JAX rounds differently with it on the CPU too.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
jax.config.update("jax_default_matmul_precision", "highest")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture
def x64():
    """Float64, for one test."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _no_inherited_settings(monkeypatch):
    monkeypatch.delenv("DEEPGAMES_MEMORY_GB", raising=False)
