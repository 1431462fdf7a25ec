"""Regret over windows and against switching comparators, against an enumeration."""

import itertools

import jax
import numpy as np
import pytest

import deepgames as dg

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
GRADS, PLAYS = RNG.normal(size=(2, 12, 2, 3))
GRADS[3:6, :, 0] = GRADS[:, :, 2] = 0  # unit 0 sleeps through a window, and unit 2 throughout
PLAYS = PLAYS.clip(-1, 1)
AWAKE, CORNERS = GRADS.any(axis=1), np.array(list(itertools.product([-1, 1], repeat=2)))


def ledgers(within):
    tx = dg.track_regret(within=within)
    states, update = [tx.init({"a": {"kernel": PLAYS[0]}})], jax.jit(tx.update)
    for g, w in zip(GRADS, PLAYS, strict=True):
        states.append(update({"a": {"kernel": g}}, states[-1], {"a": {"kernel": w}})[1])
    return states[::3]


def advantages():
    """[windows, corners, units]."""
    each = (GRADS * PLAYS).sum(axis=1)[:, None] - CORNERS @ GRADS
    return each.reshape(4, 3, 4, 3).sum(axis=1)


def test_window_regret_is_per_waking_round_of_that_window():
    expected = advantages().max(axis=1) / np.maximum(AWAKE.reshape(4, 3, 3).sum(axis=1), 1)
    np.testing.assert_allclose(dg.window_regret(ledgers(dg.Box(1.0)))["a"], expected, atol=1e-12)
    np.testing.assert_allclose(
        dg.window_regret(ledgers(None), dg.Box(1.0))["a"], expected, atol=1e-12
    )


@pytest.mark.parametrize("switches", [0, 1, 2, 50])
def test_switching_regret_matches_every_sequence_of_corners(switches):
    table = advantages()
    totals = [
        table[np.arange(4), sequence].sum(axis=0)
        for sequence in itertools.product(range(4), repeat=4)
        if np.count_nonzero(np.diff(sequence)) <= switches
    ]
    found = dg.switching_regret(ledgers(dg.Box(1.0)), switches)["a"]
    np.testing.assert_allclose(found, np.max(totals, axis=0) / np.maximum(AWAKE.sum(axis=0), 1))


def test_too_few_or_disordered_states_and_negative_switches_are_refused():
    states = ledgers(dg.Box(1.0))
    with pytest.raises(ValueError, match="at least two"):
        dg.window_regret(states[:1])
    with pytest.raises(ValueError, match="in the order"):
        dg.window_regret(states[::-1])
    with pytest.raises(ValueError, match="switches"):
        dg.switching_regret(states, -1)
