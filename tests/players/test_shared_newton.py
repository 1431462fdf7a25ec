import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize

import deepgames as dg
from deepgames.players.shared_newton import SKETCH


def play(player, w, grads):
    def one_round(carry, g):
        update, state = player.update({"kernel": g}, carry[1], carry[0])
        params = optax.apply_updates(carry[0], update)
        return (params, state), params["kernel"]

    params = {"kernel": jnp.asarray(w)}
    (_, state), plays = jax.lax.scan(one_round, (params, player.init(params)), jnp.asarray(grads))
    return np.asarray(plays), state


def test_each_unit_takes_a_newton_step_in_its_own_multiple_of_the_shared_matrix(x64):
    rng = np.random.default_rng(0)
    d, units, rate, epsilon, refresh, discount = 4, 3, 0.5, 0.2, 3, 0.9
    grads, w = rng.normal(size=(10, d, units)) * [1, 3, 0.2], rng.normal(size=(d, units))
    grads[4, :, 1] = 0
    plays, _ = play(dg.players.nprop_shared(rate, epsilon, None, refresh, discount), w, grads)

    moment, pending, squares = np.zeros((d, d)), np.zeros((d, d)), np.zeros(units)
    for t, g in enumerate(grads):
        squares *= discount
        for j in range(units):
            scale = (epsilon * d + squares[j]) / (epsilon * d + squares.mean())
            own = scale * (epsilon * np.eye(d) + moment) + np.outer(g[:, j], g[:, j])
            w[:, j] -= rate * np.linalg.solve(own, g[:, j])
        np.testing.assert_allclose(plays[t], w, atol=1e-12)
        squares += (g**2).sum(axis=0)
        sketch = g @ np.asarray(jax.random.rademacher(jax.random.key(t), (units, SKETCH), float))
        pending += sketch @ sketch.T / (units * SKETCH)
        if (t + 1) % refresh == 0:
            moment, pending = discount**refresh * moment + pending, 0 * pending
    assert np.array_equal(plays[4, :, 1], plays[3, :, 1])


def test_with_one_unit_and_a_fresh_inverse_it_is_exact_nprop(x64):
    grads, w = np.random.default_rng(1).normal(size=(20, 3, 1)), np.zeros((3, 1))
    plays, _ = play(dg.players.nprop_shared(0.3, 0.5, refresh=1), w, grads)
    matrix = 0.5 * np.eye(3)
    for g, played in zip(grads, plays, strict=True):
        matrix += g @ g.T
        w = w - 0.3 * np.linalg.solve(matrix, g)
        np.testing.assert_allclose(played, w, atol=1e-12)


def test_it_projects_in_the_shared_metric(x64):
    first, second = np.array([[3.0], [1.0]]), np.array([[-0.2], [0.4]])
    player = dg.players.nprop_shared(2.0, 0.1, dg.L2Ball(1.0), refresh=1)
    plays, _ = play(player, np.zeros((2, 1)), [first, second])
    shared = 0.1 * np.eye(2) + first @ first.T
    free = (plays[0] - 2 * np.linalg.solve(shared + second @ second.T, second))[:, 0]
    inside = {"type": "ineq", "fun": lambda v: 1 - v @ v}
    nearest = minimize(
        lambda v: (v - free) @ shared @ (v - free), [0, 0], constraints=inside, tol=1e-14
    )
    assert np.linalg.norm(free) > 1.5
    np.testing.assert_allclose(plays[1, :, 0], nearest.x, atol=1e-6)


def test_huge_collinear_gradients_and_a_stale_inverse_stay_finite_in_float32():
    rng = np.random.default_rng(2)
    grads = 1e3 * rng.normal(size=(2000, 1, 5)) * rng.normal(size=(1, 16, 1))
    plays, state = play(dg.players.nprop_shared(0.1, 1e-6), np.zeros((16, 5)), grads)
    assert np.isfinite(plays).all()
    assert np.linalg.eigvalsh(np.asarray(state.layers[""].inverse, float)).min() > 0


@pytest.mark.parametrize("bad", [{"refresh": 0}, {"discount": 1.5}, {"epsilon": 0}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        dg.players.nprop_shared(**{"learning_rate": 0.1, "epsilon": 1.0} | bad)
