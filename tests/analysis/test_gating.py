"""Wake shares and switches, against comparisons made in NumPy."""

import flax.linen as nn
import numpy as np
import pytest

import deepgames as dg
from tests.analysis.solves import as_layer, with_ones

RNG = np.random.default_rng(0)
X, CHECKPOINTS = RNG.normal(size=(23, 4, 2)), RNG.normal(size=(3, 3, 3))
CHECKPOINTS[:, -1, 1] = -100  # unit 1 is dead
GATES = [dg.gates.relu(), dg.gates.max_pool(2), dg.gates.dropout(0.5)]
MODEL = nn.Sequential([dg.Layer(nn.Conv(3, (1,)), GATES)])
VARIABLES = [{"params": {"layers_0": {"kernel": w[None, :-1], "bias": w[-1]}}} for w in CHECKPOINTS]


def awake(weights):
    z = (with_ones(X) @ weights).reshape(23, 2, 2, 3)
    return ((z > 0) & (z == z.max(axis=2, keepdims=True))).reshape(-1, 3)


def test_wake_shares_count_pool_winners_and_show_dead_units():
    shares = dg.wake_shares(MODEL, VARIABLES[0], X, chunk=10)["layers_0"]
    np.testing.assert_allclose(shares, awake(CHECKPOINTS[0]).mean(axis=0), rtol=1e-6)
    assert np.flatnonzero(shares == 0).tolist() == [1]


def test_switches_are_counted_between_successive_checkpoints():
    expected = np.diff([awake(weights) for weights in CHECKPOINTS], axis=0).mean(axis=1)
    found = dg.gate_switches(MODEL, VARIABLES, X, chunk=10)["layers_0"]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_plain_rectifier_has_its_shares_too():
    plain = nn.Sequential([nn.Dense(3), nn.relu])
    passing = with_ones(X) @ CHECKPOINTS[0] > 0
    found = dg.wake_shares(plain, {"params": {"layers_0": as_layer(CHECKPOINTS[0])}}, X, chunk=10)
    np.testing.assert_allclose(found["layers_0"], passing.mean(axis=(0, 1)), rtol=1e-6)


def test_a_plain_rectifier_switches_and_a_linear_unit_never_does():
    plain, last = nn.Sequential([nn.Dense(3), nn.relu, nn.Dense(2)]), as_layer(np.ones((4, 2)))
    saved = [{"params": {"layers_0": as_layer(w), "layers_2": last}} for w in CHECKPOINTS]
    expected = np.diff([with_ones(X) @ w > 0 for w in CHECKPOINTS], axis=0).mean(axis=(1, 2))
    found = dg.gate_switches(plain, saved, X)
    np.testing.assert_allclose(found["layers_0"], expected, rtol=1e-6)
    np.testing.assert_array_equal(found["layers_2"], np.zeros((2, 2)))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="at least one example"):
        dg.wake_shares(MODEL, VARIABLES[0], X[:0])
    with pytest.raises(ValueError, match="chunk"):
        dg.wake_shares(MODEL, VARIABLES[0], X, chunk=0)
    with pytest.raises(ValueError, match="two checkpoints"):
        dg.gate_switches(MODEL, VARIABLES[:1], X)
