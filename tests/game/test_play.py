import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import deepgames as dg


@pytest.mark.parametrize(
    ("player", "gates", "is_one_kernel"),
    [
        (optax.adam(0.01), [dg.gates.relu()], True),
        (dg.players.nprop(0.3, 1.0), [dg.gates.tanh()], True),
        (optax.sgd(0.1), [dg.gates.dropout(0.5)], False),
    ],
)
def test_play_is_a_scan_of_step(player, gates, is_one_kernel):
    model = nn.Sequential([dg.Layer(nn.Dense(6), gates), dg.Layer(nn.Dense(3))])
    game, rng = dg.Game(model, dg.errors.cross_entropy, player), np.random.default_rng(0)
    batches = rng.normal(size=(40, 2, 5)).astype(np.float32), rng.integers(0, 3, (40, 2))
    start = jax.jit(game.init)(jax.random.key(0), batches[0][0])

    program = jax.jit(game.play).lower(start, batches)
    state, metrics = program.compile()(start, batches)
    expected, scanned = jax.lax.scan(game.step, start, batches)

    assert ("small_call" in program.as_text()) == (is_one_kernel and jax.default_backend() == "cpu")
    found = state.params, dg.waking_regret(state), metrics
    wanted = expected.params, dg.waking_regret(expected), scanned
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)
