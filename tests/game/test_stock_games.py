"""Kuhn poker against a walk of its game tree and its known solution; and the ring's scores."""

import itertools

import jax
import numpy as np
import pytest

from deepgames.game import kuhn_poker, ring_gan

measured = jax.jit(
    lambda *policies: [
        f(kuhn_poker.plans_of(*policies)) for f in (kuhn_poker.value, kuhn_poker.nash_conv)
    ]
)


def walked(first, second):
    """The first player's mean winnings. A policy is [[bets by card], [calls by card]]."""

    def won(cards, history):
        showdown = 1 if cards[0] > cards[1] else -1
        ends = {"pp": showdown, "bp": 1, "pbp": -1, "bb": 2 * showdown, "pbb": 2 * showdown}
        if history in ends:
            return ends[history]
        mover = len(history) % 2
        pays = (first, second)[mover][int(history.endswith("b"))][cards[mover]]
        return pays * won(cards, history + "b") + (1 - pays) * won(cards, history + "p")

    return np.mean([won(cards, "") for cards in itertools.permutations(range(3), 2)])


@pytest.mark.parametrize("bluff", [0, 0.1, 1 / 3])
def test_kuhns_equilibria_have_the_value_of_the_game_and_cannot_be_exploited(bluff):
    first = np.array([[bluff, 0, 3 * bluff], [0, bluff + 1 / 3, 1]])
    second = np.array([[1 / 3, 0, 1], [0, 1 / 3, 1]])
    np.testing.assert_allclose(measured(first, second), [-1 / 18, 0], atol=1e-6)


def test_nash_conv_is_what_the_best_of_all_pure_strategies_gain():
    pure = np.reshape(list(itertools.product([0, 1], repeat=6)), (64, 2, 3))
    for first, second in np.random.default_rng(0).random((5, 2, 2, 3)):
        gap = max(walked(p, second) for p in pure) - min(walked(first, p) for p in pure)
        np.testing.assert_allclose(measured(first, second), [walked(first, second), gap], atol=1e-6)


def test_the_mean_of_plans_plays_as_a_coin_tossed_between_their_policies():
    a, b, other = np.random.default_rng(1).random((3, 2, 3))
    plans = [kuhn_poker.plans_of(first, other) for first in (a, b)]
    mean = jax.tree.map(lambda *each: np.mean(each, axis=0), *plans)
    assert kuhn_poker.value(mean) == pytest.approx((walked(a, other) + walked(b, other)) / 2, 1e-5)


def test_the_ring_scores_real_points_well_and_a_collapse_badly():
    teams, keys = ring_gan.ring_gan(), jax.random.split(jax.random.key(0), 20_000)
    scores = jax.jit(ring_gan.scores)
    real = scores(jax.jit(jax.vmap(teams["sample"], (None, 0)))(None, keys), 0.05)
    assert real["modes"] == 8 and real["coverage"] > 0.97
    assert real["good_samples"] == pytest.approx(1 - np.exp(-4.5), abs=0.003)
    points = np.repeat([[2, 0.14], [0, -2], [0, 2], [0, 2.16]], [60, 10, 2, 28], axis=0)
    found = jax.tree.map(float, scores(points, 0.05))
    assert found == pytest.approx({"modes": 2, "good_samples": 0.72, "coverage": 0.245})
