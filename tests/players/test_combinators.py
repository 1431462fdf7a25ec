"""Projection, clipping and averaging, chained with a rule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import players as p
from tests.players import oracles

GRADIENTS = np.random.default_rng(0).normal(0.3, 1, (30, 3))


def play(tx, params, gradients, awake=None):
    def step(carry, seen):
        update, state = tx.update(seen[0], carry[1], carry[0], awake=seen[1])
        return (optax.apply_updates(carry[0], update), state), carry[0]

    return jax.lax.scan(step, (params, tx.init(params)), (gradients, awake))


@pytest.mark.parametrize("chain", [optax.chain, p.chain])
def test_clipping_projection_and_averaging_match_a_loop(chain, x64):
    tx = chain(p.clip(1.5), optax.sgd(0.2), p.project(dg.L1Ball(1.0)), p.average())
    (w, state), plays = play(tx, jnp.zeros(3), GRADIENTS)
    expected = [np.zeros(3)]
    for g in GRADIENTS:
        step = 0.2 * g * min(1, 1.5 / np.linalg.norm(g))
        expected.append(oracles.project(("l1", 1.0), expected[-1] - step))
    np.testing.assert_allclose(plays, expected[:-1], atol=1e-12)
    np.testing.assert_allclose(p.average_play(state, w), np.mean(expected[:-1], 0), atol=1e-12)


def test_each_unit_is_clipped_alone():
    tx = dg.per_unit(p.chain(p.clip(1.0), optax.sgd(1.0)))
    grads = {"layer": {"kernel": jnp.array([[3.0, 0.3], [4.0, 0.4]])}}
    update = tx.update(grads, tx.init(grads), grads)[0]["layer"]["kernel"]
    np.testing.assert_allclose(update, [[-0.6, -0.3], [-0.8, -0.4]], rtol=1e-6)


def test_the_average_counts_waking_plays_and_a_whole_layer_never_sleeps(x64):
    rng, tx = np.random.default_rng(1), p.chain(optax.sgd(0.1), p.average())
    layer = {"kernel": jnp.ones((2, 3)), "bias": jnp.arange(3.0)}
    params, awake = {"a": layer, "b": layer}, rng.random((30, 3)) < [1, 0.5, 0]
    grads = jax.tree.map(lambda w: rng.normal(size=(30, *w.shape)), params)
    population = dg.per_unit({"a": tx, "b": dg.whole(tx)})
    (last, state), plays = play(population, params, grads, {"a": awake, "b": awake})
    mean = p.average_play(state, last)
    for role, first in layer.items():
        seen = np.asarray(plays["a"][role])
        expected = [seen[awake[:, j], ..., j].mean(0) for j in (0, 1)] + [first[..., 2]]
        np.testing.assert_allclose(mean["a"][role], np.stack(expected, -1), atol=1e-12)
        np.testing.assert_allclose(mean["b"][role], plays["b"][role].mean(0), atol=1e-12)


def test_a_chain_keeps_the_set_and_only_a_bound_that_still_holds():
    ogd = p.ogd(0.1, dg.Box(1.0))
    watched, clipped = p.chain(p.average(), ogd), p.chain(p.clip(1.0), ogd)
    assert watched.within == clipped.within == dg.Box(1.0)
    assert clipped.bound is None
    (w, state), _ = play(watched, jnp.zeros(3), GRADIENTS)
    assert watched.bound(state, w) == pytest.approx(12 / 0.2 + 0.05 * np.sum(GRADIENTS**2))
    swapping = p.chain(p.blum_mansour(p.regret_matching(dg.Simplex())), p.average())
    assert swapping.bound_on == "swap" and swapping.measured is not None
    assert p.chain(p.clip(1.0), p.nprop(1.0, 1.0)).losses == "exp-concave"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: p.project(None), "must be an action set"),
        (lambda: p.chain(p.nprop(1.0, 1.0), p.project(dg.Box(1.0))), "wrong norm"),
        (lambda: p.average_play(optax.EmptyState(), jnp.zeros(2)), "No player keeps an average"),
        (lambda: p.average().update(jnp.zeros(2), None), "needs the weights"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
