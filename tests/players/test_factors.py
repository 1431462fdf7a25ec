"""NProp's factored inverse, by its C++ kernel and by the portable program, against NumPy."""

import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames._xla import nprop_kernel
from deepgames.players.nprop import _portable_update, add_outer, inverse_root, scaled_identity

EPSILON = 0.3
needs_the_kernel = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not shutil.which(os.environ.get("CXX", "c++")),
    reason="needs a C++ compiler, and the CPU",
)
both_ways = pytest.mark.parametrize(
    "update", [add_outer, _portable_update], ids=["kernel", "portable"]
)


def play(update, gradients):
    """`gradients` is [units, rounds, d]. Returns the roots and each round's directions."""
    d = gradients.shape[-1]

    def one(own):
        after, directions = jax.lax.scan(update, scaled_identity(d, EPSILON, own.dtype), own)
        return inverse_root(after, d), directions

    return jax.device_get(jax.jit(jax.vmap(one))(gradients))


def solved(gradients):
    g = gradients.astype(float)
    sums = EPSILON * np.eye(g.shape[-1]) + np.cumsum(g[..., None] * g[..., None, :], axis=1)
    return np.linalg.inv(sums[:, -1]), np.linalg.solve(sums, g[..., None])[..., 0]


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@both_ways
@pytest.mark.parametrize(("d", "units"), [(1, 1), (8, 3), (9, 2), (23, 5), (70, 37)])
def test_it_solves_with_the_sum_of_outer_products(update, d, units, x64):
    rng = np.random.default_rng(d)
    gradients = rng.normal(size=(units, 12, d)) * (rng.random((units, 12, 1)) < 0.8)
    (roots, directions), (inverses, expected) = play(update, gradients), solved(gradients)
    np.testing.assert_allclose(directions, expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(roots.mT @ roots, inverses, rtol=0, atol=1e-12)


@both_ways
def test_float32_is_accurate_on_correlated_gradients(update):
    rng = np.random.default_rng(0)
    mixed = rng.normal(size=(2, 300, 3)) @ rng.normal(size=(3, 37))
    gradients = (mixed + 0.05 * rng.normal(size=mixed.shape)).astype(np.float32)
    directions, expected = play(update, gradients)[1], solved(gradients)[1]
    errors = np.linalg.norm(directions - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert directions.dtype == np.float32 and errors.max() < 1e-4


def test_a_units_result_is_the_same_in_any_company_and_on_any_thread():
    gradients = np.random.default_rng(1).normal(size=(3, 17, 20, 90)).astype(np.float32)
    start = scaled_identity(90, EPSILON, np.float32)
    one = jax.jit(lambda own: jax.lax.scan(add_outer, start, own))
    together = jax.jit(jax.vmap(jax.vmap(one)))(gradients)
    for place in np.ndindex(3, 17):
        alone = jax.tree.leaves(one(gradients[place]))
        for found, wanted in zip(jax.tree.leaves(together), alone, strict=True):
            np.testing.assert_allclose(np.asarray(found)[place], wanted, rtol=1e-5, atol=1e-6)
    assert bits(jax.jit(jax.vmap(jax.vmap(one)))(gradients)) == bits(together)


@both_ways
def test_a_zero_gradient_changes_no_bit_and_the_argument_is_left_alone(update):
    start = scaled_identity(11, EPSILON, np.float32)
    start = start._replace(tiles=jnp.where(start.tiles == 0, -0.0, start.tiles))
    before = bits(start)
    assert bits(jax.jit(update)(start, jnp.zeros(11))[0]) == before
    assert bits(jax.jit(update)(start, jnp.ones(11))[0]) != before
    assert bits(start) == before


@both_ways
def test_a_nan_shows_in_its_own_unit_alone(update):
    gradients = np.zeros((2, 1, 11), np.float32)
    gradients[0, 0, 4], gradients[1] = np.nan, 1
    directions = play(update, gradients)[1]
    assert np.isnan(directions[0]).all() and np.isfinite(directions[1]).all()


@pytest.mark.parametrize("shape", [(8,), (30,), (10, 2)])
def test_a_state_of_another_size_is_refused(shape):
    with pytest.raises(ValueError, match="not made for a gradient of shape"):
        add_outer(scaled_identity(20, EPSILON, np.float32), jnp.ones(shape))


def test_it_has_the_derivative_of_the_solve(x64):
    gradients, probe = np.random.default_rng(2).normal(size=(2, 4, 10))

    def ours(g):
        return jnp.vdot(jax.lax.scan(add_outer, scaled_identity(10, EPSILON, float), g)[1], probe)

    def shifted(by):
        return np.vdot(solved((gradients + by * probe)[None])[1], probe)

    slope = np.vdot(jax.jit(jax.grad(ours))(gradients), probe)
    assert slope == pytest.approx((shifted(1e-6) - shifted(-1e-6)) / 2e-6, rel=1e-6)


NPROP = dg.players.nprop(0.5, EPSILON)
WRAPPED = {
    "plain": NPROP,
    "after momentum": optax.chain(optax.trace(0.9), NPROP),
    "jitted": optax.GradientTransformation(NPROP.init, jax.jit(NPROP.update)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_sleeper_with_a_gradient_keeps_its_factors(name):
    params = {"kernel": np.random.default_rng(3).normal(size=(11, 2)).astype(np.float32)}
    tx = dg.per_unit(WRAPPED[name])
    update = jax.jit(lambda state, awake: tx.update(params, state, params, awake={"": awake})[1])
    first = update(tx.init(params), np.array([True, True]))
    second = update(first, np.array([True, False]))
    matrices = [[v for v in jax.tree.leaves(state) if v.ndim > 2] for state in (first, second)]
    assert len(matrices[0]) == 2
    for old, new in zip(*matrices, strict=True):
        assert bits(old[1]) == bits(new[1]) and bits(old[0]) != bits(new[0])


@needs_the_kernel
def test_a_layer_is_updated_by_the_kernel_in_place():
    params = {"kernel": jnp.ones((100, 16))}
    tx = dg.per_unit(optax.chain(dg.players.clip(1.0), NPROP))
    state = jax.eval_shape(tx.init, params)
    program = jax.jit(tx.update, donate_argnums=1).lower(params, state, params).compile()
    assert "deepgames_factors" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 16 * 100 * 100 * 4 / 2 / 4


@needs_the_kernel
def test_the_factors_are_unpacked_only_in_the_loop_that_projects():
    params = {"kernel": jnp.ones((100, 16))}
    tx = dg.per_unit(dg.players.nprop(0.5, EPSILON, dg.L2Ball(1.0)))
    program = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params).compile()
    inner, _, every_round = program.as_text().partition("\nENTRY ")
    assert "[16,104,104]" in inner and "[16,104,104]" not in every_round


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has a kernel")
def test_it_warns_and_carries_on_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    gradients = np.random.default_rng(4).normal(size=(2, 3, 13)).astype(np.float32)
    with pytest.warns(UserWarning, match="slower.*no-such-compiler.*Set CXX"):
        directions = play(add_outer, gradients)[1]
    np.testing.assert_allclose(directions, solved(gradients)[1], atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_an_empty_cxx_turns_the_kernel_off_in_silence(monkeypatch):
    monkeypatch.setenv("CXX", "")
    assert nprop_kernel.cpu_kernel("factors.cc") is None


@needs_the_kernel
def test_a_build_is_kept_until_its_source_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(nprop_kernel, "user_cache_path", lambda _: tmp_path)
    source = Path(tmp_path, "tiny.cc")
    source.write_text("int one() { return 1; }")
    first = nprop_kernel._build(["c++"], source)
    made = first.stat().st_mtime_ns
    assert nprop_kernel._build(["c++"], source) == first and first.stat().st_mtime_ns == made
    source.write_text("int one() { return 2; }")
    assert nprop_kernel._build(["c++"], source) != first
    source.write_text("#error the reason")
    with pytest.warns(UserWarning, match="the reason"):
        assert nprop_kernel.register(source, "c++") is None
