"""A bracket is a proof, or says that it is not."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deepgames as dg

DATA = np.ones((1, 1), "float32"), np.zeros((1, 1), "float32")


def apply(params, x):
    return x @ params["a"]["kernel"]


def gap(error, weight=0.0, **options):
    params = {"a": {"kernel": np.full((1, 1), weight, "float32")}}
    return dg.nash_gap(apply, error, params, DATA, dg.Box(2.0), **options)["a"]


def two_wells(outputs, y):
    """It is flat at 0, where it is 1 above its least."""
    return (outputs[:, 0] ** 2 - 1) ** 2


def test_an_error_that_is_not_convex_gets_no_upper_end():
    with pytest.warns(UserWarning, match="no upper end, since the error is not convex"):
        found = gap(two_wells)
    assert found.holds == "lower end only" and "below a tangent" in found.reason
    assert found.lower[0] <= 1 and np.isposinf(found.upper[0]) and not found.closed[0]


def test_what_the_probe_misses_the_search_can_see(monkeypatch):
    monkeypatch.setattr("deepgames.analysis.products.doubt_about_error", lambda *_: None)
    with pytest.warns(UserWarning, match="during the search"):
        found = gap(two_wells, 0.1)
    assert np.isposinf(found.upper[0]) and 0 < found.lower[0] <= 0.99**2


def test_a_penalty_that_is_not_convex_gets_no_upper_end():
    with pytest.warns(UserWarning, match="the penalty is not convex"):
        found = gap(dg.errors.squared, penalty=lambda w: -5 * w @ w)
    assert found.holds == "lower end only" and np.isposinf(found.upper[0])


def test_only_a_built_in_error_gives_a_proof():
    @functools.wraps(dg.errors.squared)
    def wrapped(outputs, y):
        return jnp.abs(outputs - y)[:, 0] + dg.errors.squared(outputs, y)

    with warnings.catch_warnings(action="error"):
        proved, assumed = gap(dg.errors.squared, 1.0), gap(wrapped, 1.0)
    assert (proved.holds, assumed.holds, assumed.reason) == ("proved", "if convex", None)
    assert proved.lower[0] <= 1 <= proved.upper[0] and assumed.lower[0] <= 2 <= assumed.upper[0]
    assert jax.device_get(proved).holds == "proved"
