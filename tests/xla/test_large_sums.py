"""Sums with over 128 KiB of results, which jaxlib 0.10.2 gets wrong on the CPU."""

import tomllib
from pathlib import Path

import jax
import numpy as np
from packaging.requirements import Requirement

import deepgames as dg
from tests.analysis import solves


def test_a_cross_entropy_under_vmap_is_right_to_its_last_entry():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(32, 1294, 10)).astype("f"), rng.integers(0, 10, 1294)
    found = jax.jit(jax.vmap(dg.errors.cross_entropy, (0, None)))(logits, labels)
    np.testing.assert_allclose(found, [solves.cross_entropy(own, labels) for own in logits], 1e-5)


def test_that_version_cannot_be_installed_with_us():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    allowed = {
        own.name: own.specifier for own in map(Requirement, project["project"]["dependencies"])
    }
    for name in ("jax", "jaxlib"):
        assert "0.10.2" not in allowed[name] and jax.__version__ in allowed[name]
