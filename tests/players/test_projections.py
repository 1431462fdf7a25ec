"""Projection in a metric, against SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from deepgames import players
from deepgames.players.metric_projection import project_in_metric
from tests.players import oracles
from tests.players.bench import PLAIN, SETS

D = 12


class Slab:
    """A user's set: a box with sides of their own."""

    sides = np.linspace(0.1, 1, D)

    def project(self, w):
        return jnp.clip(w, -self.sides, self.sides)


@functools.cache
def solver(within):
    def solve(w, root):
        return project_in_metric(within, w, lambda _: (lambda u: root @ u, lambda u: root.T @ u))

    return jax.jit(jax.vmap(solve))


def problems(kind, condition, dtype):
    """Points far, near, barely outside and inside; metrics rotated, diagonal and of rank one."""
    rng, points, roots = np.random.default_rng(0), [], []
    for i in range(60):
        axes = np.linalg.qr(rng.normal(size=(D, D)))[0] if i % 3 else np.eye(D)
        powers = np.linspace(0, 1, D) if i % 5 else np.arange(D) < 1
        roots.append(axes * condition ** (-0.5 * powers) * 10 ** rng.uniform(-2, 2))
        w = 3 * rng.normal(size=D)
        edge = oracles.project(PLAIN[kind], w)
        points.append([w, 30 * w, edge + 0.01 * rng.normal(size=D), edge][i % 4])
    return np.array(points, dtype), np.array(roots, dtype)


def both(kind, condition, dtype):
    points, roots = problems(kind, condition, dtype)
    found = np.asarray(solver(SETS[kind])(points, roots))
    assert found.dtype == dtype
    points, factors = points.astype(float), np.linalg.inv(roots.astype(float))
    exact = [oracles.project(PLAIN[kind], *each) for each in zip(points, factors, strict=True)]
    return found.astype(float), np.array(exact), points, factors


@pytest.mark.slow
@pytest.mark.parametrize("condition", [1.0, 1e4, 1e8])
@pytest.mark.parametrize("kind", SETS)
def test_float64_matches_scipy(kind, condition, x64):
    found, exact, *_ = both(kind, condition, np.float64)
    np.testing.assert_allclose(found, exact, rtol=0, atol=1e-7)
    assert oracles.excess(PLAIN[kind], found).max() < 1e-14


@pytest.mark.parametrize("kind", SETS)
def test_float32_matches_scipy(kind):
    for condition in (1.0, 1e4):
        found, exact, *_ = both(kind, condition, np.float32)
        np.testing.assert_allclose(found, exact, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", SETS)
def test_float32_is_close_in_the_metric_where_it_cannot_resolve_the_point(kind):
    """The regret bounds need only this: the error is small in the A-norm, and the point inside."""
    found, exact, points, factors = both(kind, 1e8, np.float32)
    error = np.linalg.norm(np.einsum("nij,nj->ni", factors, found - exact), axis=1)
    scale = np.linalg.norm(factors, 2, axis=(1, 2)) * np.linalg.norm(points, axis=1)
    assert (error / scale).max() < 1e-4
    assert oracles.excess(PLAIN[kind], found).max() < 4e-6


@pytest.mark.parametrize("kind", SETS)
def test_a_point_inside_keeps_every_bit(kind):
    points, roots = problems(kind, 1e4, np.float32)
    inside = abs(points) / abs(points).sum(1, keepdims=True) / (1 if kind == "simplex" else 3)
    np.testing.assert_array_equal(solver(SETS[kind])(inside, roots), inside)


def test_a_set_needs_only_its_euclidean_projection(x64):
    points, roots = problems("box", 1e4, np.float64)
    exact = [
        Slab.sides * oracles.project(("box", 1.0), w / Slab.sides, np.linalg.inv(s) * Slab.sides)
        for w, s in zip(points, roots, strict=True)
    ]
    np.testing.assert_allclose(solver(Slab())(points, roots), exact, rtol=0, atol=1e-7)


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.slow
def test_nprop_stays_inside_in_float32_on_collinear_gradients_of_any_size(kind):
    rng, player = np.random.default_rng(0), players.nprop(1.0, 1e-3, SETS[kind])
    g = rng.normal(0.3, size=(100, 8, 1)) * rng.normal(size=(8, D))
    g = (g + 1e-3 * rng.normal(size=g.shape)) * np.logspace(-4, 3, 8)[:, None]

    def step(carry, g):
        update, state = jax.vmap(player.update)(g, carry[1], carry[0])
        return (carry[0] + update, state), carry[0] + update

    w = jnp.full((8, D), 1 / D)
    plays = jax.lax.scan(step, (w, jax.vmap(player.init)(w)), g.astype(np.float32))[1]
    assert oracles.excess(PLAIN[kind], np.asarray(plays, float)).max() < 1e-5
