"""OGD, regret matching and NProp, against plain NumPy loops."""

import jax
import numpy as np
import optax
import pytest
from scipy.optimize import brentq

import deepgames as dg
from deepgames.players import nprop, ogd, regret_matching

D = 4
GRADS = np.random.default_rng(0).normal(size=(40, D)) * [3, 1, 1, 0.2] + 0.5
START = np.array([0.3, -0.2, 0.0, 0.1])


def play(player, w, grads):
    """The weights after each round, and the player's last bound."""

    def step(carry, g):
        update, state = player.update(g, carry[1], carry[0])
        return (carry[0] + update, state), carry[0] + update

    @jax.jit
    def run(w, grads):
        (last, state), path = jax.lax.scan(step, (w, player.init(w)), grads)
        return path, player.bound and player.bound(state, last)

    return jax.device_get(run(w, grads))


def total_loss(start, path):
    return np.sum(GRADS * np.vstack([start, path[:-1]]))


def test_ogd_with_a_schedule_in_a_ball(x64):
    path, bound = play(ogd(lambda t: 0.5 / (t + 1.0) ** 0.5, dg.L2Ball(0.8)), START, GRADS)
    w, rates = START, 0.5 / np.sqrt(np.arange(1, len(GRADS) + 1))
    for g, rate, found in zip(GRADS, rates, path, strict=True):
        w = w - rate * g
        w = w * min(1, 0.8 / np.linalg.norm(w))
        np.testing.assert_allclose(found, w, atol=1e-12)
    assert bound == pytest.approx(1.6**2 / (2 * rates[-1]) + rates @ (GRADS**2).sum(1) / 2)
    assert total_loss(START, path) + 0.8 * np.linalg.norm(GRADS.sum(0)) <= bound


def test_ogd_with_no_set_sums_its_gradients(x64):
    path, _ = play(ogd(0.1), START, GRADS)
    np.testing.assert_allclose(path, START - 0.1 * GRADS.cumsum(0), atol=1e-12)


@pytest.mark.parametrize("on_simplex", [False, True], ids=["l1 ball", "simplex"])
def test_regret_matching(on_simplex, x64):
    if on_simplex:
        within, corners, start = dg.Simplex(), np.eye(D), np.array([0.4, 0.3, 0.0, 0.3])
        regrets = start / 0.3
    else:
        within, corners, start = dg.L1Ball(2.0), 2 * np.vstack([np.eye(D), -np.eye(D)]), START
        slack = (1 - np.abs(start).sum() / 2) / (2 * D)
        regrets = 2**2 / 0.3 * (np.maximum(np.r_[start, -start], 0) / 2 + slack)
    path, bound = play(regret_matching(within), start, GRADS)
    w, squares = start, regrets @ regrets
    for g, found in zip(GRADS, path, strict=True):
        gains = g @ w - corners @ g
        regrets, squares = regrets + gains, squares + gains @ gains
        w = np.maximum(regrets, 0) @ corners / np.maximum(regrets, 0).sum()
        np.testing.assert_allclose(found, w, atol=1e-12)
    assert bound == pytest.approx(np.sqrt(squares))
    assert total_loss(start, path) - (corners @ GRADS.sum(0)).min() <= bound


def nearest_in_norm_of(a, w, radius):
    """The Lagrangian's minimiser, at the multiplier that puts it on the sphere."""
    if np.linalg.norm(w) <= radius:
        return w

    def point(multiplier):
        return np.linalg.solve(a + multiplier * np.eye(len(w)), a @ w)

    return point(brentq(lambda m: np.linalg.norm(point(m)) - radius, 0, 1e9, xtol=1e-14))


def nprop_by_hand(grads, rate, epsilon, radius):
    w, a, path = START, epsilon * np.eye(D), []
    for g in grads.astype(float):
        a = a + np.outer(g, g)
        w = nearest_in_norm_of(a, w - rate * np.linalg.solve(a, g), radius)
        path.append(w)
    return np.array(path)


@pytest.mark.parametrize("radius", [None, 0.5])
def test_nprop_projects_in_its_own_norm(radius, x64):
    path, _ = play(nprop(2.0, 0.5, radius and dg.L2Ball(radius)), START, GRADS)
    np.testing.assert_allclose(path, nprop_by_hand(GRADS, 2.0, 0.5, radius or np.inf), atol=1e-10)
    assert radius is None or np.isclose(np.linalg.norm(path, axis=1), radius).sum() > 10


def test_nprop_holds_in_float32_on_nearly_collinear_gradients():
    grads = np.float32(30 + 0.1 * np.random.default_rng(1).normal(size=(300, D)))
    path, _ = play(nprop(1.0, 0.01, dg.L2Ball(0.5)), np.float32(START), grads)
    np.testing.assert_allclose(path, nprop_by_hand(grads, 1.0, 0.01, 0.5), atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ogd(-0.1), "learning_rate"),
        (lambda: ogd(0.1, within=dg.L2Ball), "action set"),
        (lambda: nprop(0.1, 0), "epsilon"),
        (lambda: regret_matching(dg.L2Ball(1.0)), "L1Ball or a Simplex"),
        (lambda: regret_matching(dg.Simplex(), 0), "first_step"),
        (lambda: optax.chain(ogd(0.1)).init({"w": START}), "per_unit"),
        (lambda: ogd(0.1).update(START, None), "needs its weights"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
