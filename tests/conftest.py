import jax
import pytest


@pytest.fixture
def x64():
    """Float64, for one test."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _no_inherited_settings(monkeypatch):
    monkeypatch.delenv("DEEPGAMES_MEMORY_GB", raising=False)
