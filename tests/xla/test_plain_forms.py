"""The CPU's faster forms give what the plain forms give, which accelerators run."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import deepgames as dg
from deepgames._xla import batching, compiling
from deepgames._xla.windows import bind_for_a_scan

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="most are for the CPU")


def dense(width):
    return nn.Sequential([dg.Layer(nn.Dense(width), [dg.gates.relu()]), dg.Layer(nn.Dense(2))])


def convolution():
    layer = dg.Layer(nn.Conv(2, (3,), 2), [dg.gates.relu()])
    return nn.Sequential([layer, lambda x: x.reshape(len(x), -1)[:, :2]])


# A model, a player, and the shape of a batch.
GAMES = {
    "adam": lambda: (dense(3), optax.adam(0.01), (2, 300)),
    "matching": lambda: (dense(3), dg.players.regret_matching(dg.L1Ball(2.0)), (2, 4)),
    "nprop": lambda: (dg.Layer(nn.Dense(2), [dg.gates.relu()]), dg.players.nprop(0.3, 1.0), (1, 9)),
    "convolution": lambda: (convolution(), optax.sgd(0.1), (2, 7, 2)),
}


def played(name, is_plain):
    """The program's text, and its weights and regrets after more rounds than the ledger defers."""
    with pytest.MonkeyPatch.context() as patch:
        if is_plain:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            patch.setattr(jax.lax, "platform_dependent", lambda *v, cpu, default: default(*v))
        jax.clear_caches()
        model, player, shape = GAMES[name]()
        game, rng = dg.Game(model, dg.errors.cross_entropy, player), np.random.default_rng(0)
        x, y = rng.normal(size=(20, *shape)).astype("f"), rng.integers(0, 2, (20, shape[0]))
        like = jax.eval_shape(game.init, jax.random.key(0), x[0]).params
        first = jax.tree.map(lambda w: 0.1 * rng.normal(size=w.shape).astype("f"), like)

        def play(x, y):
            state, _ = game.play(game.init(jax.random.key(0), x[0], first), (x, y))
            return state.params, dg.waking_regret(state)

        program = jax.jit(play).lower(x, y)
    jax.clear_caches()
    return program.as_text(), program.compile()(x, y)


@pytest.mark.slow
@pytest.mark.parametrize("name", GAMES)
def test_a_game_is_the_same_in_plain_forms(name):
    (plain_text, plain), (text, fast) = played(name, True), played(name, False)
    assert plain_text != text
    for one, other in zip(jax.tree.leaves(plain), jax.tree.leaves(fast), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-6)


def test_quick_compilation_gives_the_same_numbers():
    x = np.linspace(0, 1, 9, dtype="f")
    np.testing.assert_allclose(compiling.quick_jit(jax.nn.softmax)(x), jax.nn.softmax(x), rtol=1e-6)


def test_lapack_is_held_to_one_thread():
    with threadpool_limits(2, "blas"), batching.one_lapack_thread():
        assert {p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"} == {1}


@pytest.mark.parametrize("numbers", [("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "CNWH")])
def test_patches_give_any_ordinary_convolution(numbers):
    def convolve(x, kernel):
        return jax.lax.conv_general_dilated(
            x, kernel, (2, 1), [(1, 2), (-1, 1)], None, (1, 2), numbers
        )

    sizes, rng = {"N": 2, "C": 3, "I": 3, "O": 4}, np.random.default_rng(0)
    x = rng.normal(size=[(sizes | {"H": 5, "W": 6})[axis] for axis in numbers[0]])
    kernel = rng.normal(size=[(sizes | {"H": 3, "W": 2})[axis] for axis in numbers[1]])
    (eqn,) = jax.make_jaxpr(convolve)(x, kernel).eqns
    (got,) = jax.jit(lambda *both: bind_for_a_scan(eqn, both))(x, kernel)
    np.testing.assert_allclose(got, convolve(x, kernel), atol=1e-5)
