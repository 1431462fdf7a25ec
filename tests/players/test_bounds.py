"""Each stated bound against regret that NumPy measures, after every round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import deepgames as dg
from deepgames import players as p
from deepgames.players.nprop import inverse_root
from tests.players import oracles
from tests.players.bench import CASES, PLAIN, PLAYERS, D, runs


def cases(*kinds):
    return [(name, kind) for name, kind in CASES if PLAYERS[name].bound_on in kinds]


def external_regret(within, g, plays):
    return np.cumsum((g * plays[:-1]).sum(1)) - oracles.least_loss(within, np.cumsum(g, 0))


def linear_regret(within, g, plays):
    moments = np.cumsum(g[:, :, None] * plays[:-1, None, :], 0)
    trace = np.trace(moments, axis1=1, axis2=2)
    if within[0] == "l2":
        return trace + np.linalg.norm(moments, "nuc", axis=(1, 2))
    return trace - (moments.min(1) if within[0] == "simplex" else -abs(moments).max(1)).sum(1)


@pytest.mark.parametrize(("name", "kind"), cases("external", "swap", "affine"))
def test_regret_is_under_the_bound_after_every_round(name, kind):
    tightest = 0
    for stream, (g, plays, bounds, measured) in runs(name, kind).items():
        regret = external_regret(PLAIN[kind], g, plays)
        if measured is not None:
            regret = np.maximum(regret, linear_regret(PLAIN[kind], g, plays))
            if kind == "l1":  # swaps of corners include maps that are not linear
                assert (regret <= measured + 1e-8).all(), stream
            else:
                np.testing.assert_allclose(measured, regret, rtol=1e-9, atol=1e-9)
            regret = measured
        assert (regret <= bounds + 1e-9).all(), stream
        tightest = max(tightest, regret[-1] / bounds[-1])
    assert tightest > 0.1, "the bound says next to nothing"


def _corner_gains(g, plays, within):
    return (g * plays[:-1]).sum(1, keepdims=True) - g @ oracles.corners(within, D).T


def _matching(g, plays, within, predictive=False):
    gains = _corner_gains(g, plays, within)
    gains = np.diff(gains, axis=0, prepend=0) if predictive else gains
    return np.sqrt(np.sum((plays[0] / 0.3) ** 2) + np.sum(gains**2))


def _ogd_sqrt(g, *_):
    t = np.arange(1, len(g) + 1)
    return 9 * np.sqrt(t[g.any(1)][-1]) / 2 + np.sum((g**2).sum(1) / np.sqrt(t)) / 2


def _hedge(g, plays, _):
    start = 0.99 * plays[0] + 0.01 / D
    first_round = g[0] @ (plays[0] - start)
    return -np.log(start.min()) / 0.1 + 0.1 * np.sum(np.ptp(g, axis=1) ** 2) / 8 + first_round


FORMULAS = {
    ("ogd", "box"): lambda g, *_: D / (2 * 0.05) + 0.05 * np.sum(g**2) / 2,
    ("ogd_sqrt", "l2"): _ogd_sqrt,
    ("optimistic_ogd", "l2"): lambda g, *_: (
        9 / (2 * 0.02) + 0.02 * np.sum(np.diff(g, axis=0, prepend=0) ** 2) / 2
    ),
    ("adagrad", "box"): lambda g, *_: np.sqrt(2) * np.linalg.norm(g, axis=0).sum(),
    ("regret_matching", "simplex"): _matching,
    ("regret_matching_plus", "simplex"): _matching,
    ("predictive_regret_matching_plus", "simplex"): lambda *run: _matching(*run, predictive=True),
    ("exponential_weights", "simplex"): _hedge,
}


@pytest.mark.parametrize(("name", "kind"), FORMULAS)
def test_the_bound_is_the_documented_formula(name, kind):
    for run in runs(name, kind).values():
        expected = FORMULAS[name, kind](run.gradients, run.plays, PLAIN[kind])
        assert run.bounds[-1] == pytest.approx(expected, rel=1e-10)


def test_adaptive_steps_need_no_scale():
    for run in runs("ogd_adaptive", "l2").values():
        assert run.bounds[-1] <= 3 * np.sqrt(2 * np.sum(run.gradients**2))


@pytest.mark.parametrize(("name", "kind"), cases("swap", "affine"))
def test_inexact_fixed_points_do_not_prop_up_the_bound(name, kind):
    """These bounds add what the fixed point's error lost, so they would hold for any play."""
    run = runs(name, kind)["punishing"]
    assert run.bounds[-1] < 0.5 * len(run.gradients)


def play(player, w, gradient, inputs):
    def step(carry, seen):
        w, state = carry
        update, state = player.update(gradient(w, seen), state, w)
        return (w + update, state), (w, player.bound and player.bound(state, w))

    w = jnp.asarray(w)
    return jax.device_get(jax.lax.scan(step, (w, player.init(w)), inputs))


def test_ogd_keeps_a_valid_bound_when_its_steps_grow():
    """Tiny steps wait while the losses point away, and one long step then resets the distance."""
    t = np.arange(400)
    player = p.ogd(lambda t: jnp.where(t % 100 == 99, 2.0, 1e-2), dg.Box(1.0))
    g = np.where(t // 100 % 2, 1.0, -1.0)[:, None]
    _, (plays, bounds) = play(player, [-1.0], lambda _, g: g, g)
    assert (np.cumsum(g * plays) + abs(np.cumsum(g)) <= bounds).all()
    rises = 100 + 3 * 99.5
    assert bounds[-1] == pytest.approx((4 * rises + 4 * (2 + 0.99)) / 2, rel=1e-5)


def test_theorem_6_regret_is_under_its_bound_and_logarithmic(x64):
    alpha = p.exp_concavity("squared", output_bound=1.0, target_bound=1.0)
    player, y = p.nprop_theorem(dg.Box(1.0), 4.0, alpha), (-1.0) ** np.arange(10**6)
    _, (plays, bounds) = play(player, [0.5], lambda w, y: 2 * (w - y), y)
    t = np.arange(1, len(y) + 1)
    regret = np.cumsum((plays[:, 0] - y) ** 2 - 1) + np.cumsum(y) ** 2 / t
    assert np.isnan(bounds[0])
    np.testing.assert_allclose(bounds[1:], 5 * (8 + 4 * 2) * np.log(t[1:]), rtol=1e-12)
    assert (regret[1:] <= bounds[1:]).all()
    early, late = np.diff(regret[[10**4 - 1, 10**5 - 1, 10**6 - 1]])
    assert late == pytest.approx(early, rel=0.1)
    assert early > 1


def test_theorem_6_claims_nothing_once_a_gradient_is_too_long():
    g, _, bounds, _ = runs("nprop_theorem", "l2")["growing"]
    applies = np.maximum.accumulate(np.linalg.norm(g, axis=1)) <= 2.5
    assert applies[1] and not applies[-1]
    np.testing.assert_array_equal(np.isfinite(bounds[1:]), applies[1:])


def test_exp_concavity_is_the_least_ratio_of_curvature_to_squared_slope():
    z = np.linspace(-2, 2, 401)
    assert p.exp_concavity("squared", 2.0, 3.0) == pytest.approx(np.min(2 / (2 * (z - 3)) ** 2))
    logistic = expit(z) * expit(-z) / expit(-z) ** 2
    assert p.exp_concavity("logistic", 2.0) == pytest.approx(logistic.min())
    assert p.exp_concavity("log", 2.0) == pytest.approx(np.min(z[201:] ** -2 / (1 / z[201:]) ** 2))


def test_nprop_stays_positive_definite_in_float32_over_a_million_collinear_rounds():
    rng = np.random.default_rng(0)
    g = rng.normal(size=(10**6, 1)) * [1.0, 2.0, -1.0, 0.5] + 1e-3 * rng.normal(size=(10**6, 4))
    g = g.astype(np.float32)
    (w, state), _ = play(p.nprop(0.1, 1e-3), np.zeros(4, np.float32), lambda _, g: g, g)
    assert state.factors.tiles.dtype == np.float32 and np.isfinite(w).all()
    root, g = np.asarray(inverse_root(state.factors, 4), float).T, g.astype(float)
    # SᵀAS is the identity exactly when S Sᵀ = A⁻¹.
    spectrum = np.linalg.eigvalsh(root.T @ (1e-3 * np.eye(4) + g.T @ g) @ root)
    np.testing.assert_allclose(spectrum, 1, rtol=0.05)
