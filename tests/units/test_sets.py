import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import nnls
from scipy.spatial.distance import pdist

import deepgames as dg

D = 4
POLYTOPES = {
    "l1": (dg.L1Ball(1.5), 1.5 * np.vstack([np.eye(D), -np.eye(D)])),
    "box": (dg.Box(0.5), np.array(list(itertools.product([-0.5, 0.5], repeat=D)))),
    "simplex": (dg.Simplex(), np.eye(D)),
}
POINTS = np.vstack(
    [np.random.default_rng(0).normal(size=(4, D)) * scale for scale in (0.1, 1, 10)]
    + [np.zeros(D), np.ones(D), [2, -2, 0, 0]]
)


def nearest_in_hull(corners, w):
    """Lawson and Hanson's reduction of the least-norm point of a hull to NNLS. It is exact."""
    system = np.vstack([(corners - w).T, np.ones(len(corners))])
    masses = nnls(system, np.eye(D + 1)[-1])[0]
    return masses @ corners / masses.sum()


@pytest.mark.parametrize("name", POLYTOPES)
def test_polytopes_agree_with_their_corners(name, x64):
    within, corners = POLYTOPES[name]
    nearest, support = jax.jit(jax.vmap(lambda w: (within.project(w), within.support(w))))(POINTS)
    np.testing.assert_allclose(nearest, [nearest_in_hull(corners, w) for w in POINTS], atol=1e-9)
    np.testing.assert_allclose(support, (POINTS @ corners.T).max(1), atol=1e-12)
    assert within.diameter(D) == pytest.approx(pdist(corners).max())


def test_l2_ball(x64):
    ball, norms = dg.L2Ball(1.5), np.linalg.norm(POINTS, axis=1)
    nearest, support = jax.jit(jax.vmap(lambda w: (ball.project(w), ball.support(w))))(POINTS)
    expected = [w if n <= 1.5 else 1.5 * w / n for w, n in zip(POINTS, norms, strict=True)]
    np.testing.assert_allclose(nearest, expected, atol=1e-12)
    np.testing.assert_allclose(support, 1.5 * norms, atol=1e-12)
    assert ball.diameter(D) == 3


def test_projections_survive_large_float32_values():
    w = (1e4 + np.random.default_rng(0).normal(size=785)).astype(np.float32)
    assert np.abs(jax.jit(dg.L1Ball(1.0).project)(w)).sum() == pytest.approx(1, abs=1e-5)
    huge = np.float32([3e30, 4e30])
    np.testing.assert_allclose(jax.jit(dg.L2Ball(1.0).project)(huge), [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize("kind", [dg.L2Ball, dg.L1Ball, dg.Box])
def test_sizes_are_checked_when_concrete_and_may_be_traced(kind):
    for size in (0, -1.0, np.inf, np.nan, "1", True, [1.0, 2.0]):
        with pytest.raises(ValueError, match="(radius|bound) must be a finite number above 0"):
            kind(size)
    project = jax.jit(jax.vmap(lambda size: kind(size).project(jnp.array([4.0, 0.0]))))
    np.testing.assert_allclose(project(np.float32([1, 8])), [[1, 0], [4, 0]])


def test_start_within_rescales_units_outside_a_ball_and_leaves_the_others():
    params = {"a": {"kernel": np.float32([[3, 0.1]]), "bias": np.float32([-1, 0.2])}}
    inside = jax.jit(lambda p: dg.start_within(p, dg.L1Ball(1.0)))(params)["a"]
    np.testing.assert_array_equal(inside["kernel"], np.float32([[0.75, 0.1]]))
    np.testing.assert_array_equal(inside["bias"], np.float32([-0.25, 0.2]))
