import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import deepgames as dg

pytestmark = pytest.mark.slow


def small_game(player, gate, width, batch):
    model = nn.Sequential([dg.Layer(nn.Dense(width), [gate]), dg.Layer(nn.Dense(3))])
    game, rng = dg.Game(model, dg.errors.cross_entropy, player), np.random.default_rng(0)
    batches = rng.normal(size=(40, batch, 5)).astype(np.float32), rng.integers(0, 3, (40, batch))
    return game, jax.jit(game.init)(jax.random.key(0), batches[0][0]), batches


@pytest.mark.parametrize(
    ("player", "gate", "width", "batch"),
    [
        (optax.adam(0.01), dg.gates.relu(), 6, 2),
        (optax.sgd(0.1), dg.gates.dropout(0.5), 6, 2),
    ],
)
def test_play_is_a_scan_of_step(player, gate, width, batch):
    game, start, batches = small_game(player, gate, width, batch)

    program = jax.jit(game.play).lower(start, batches)
    state, metrics = program.compile()(start, batches)
    expected, scanned = jax.lax.scan(game.step, start, batches)

    found = state.params, dg.waking_regret(state), metrics
    wanted = expected.params, dg.waking_regret(expected), scanned
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


def test_play_can_be_vmapped_and_differentiated_in_a_rate():
    game, start, batches = small_game(optax.sgd(0.1), dg.gates.tanh(), 32, 1)

    def loss_at(rate):
        other = dg.Game(game.model, game.error, optax.sgd(rate))
        return other.play(start, batches)[1]["loss"].sum()

    rates = np.linspace(0.01, 0.018, 9, dtype=np.float32)
    losses = np.asarray(jax.jit(jax.vmap(jax.jit(loss_at)))(rates))
    value, slope = jax.jit(lambda rate: jax.jvp(loss_at, (rate,), (1.0,)))(rates[4])
    assert loss_at(rates[4]).item() == pytest.approx(losses[4], rel=1e-5)
    assert value.item() == pytest.approx(losses[4], rel=1e-5)
    assert slope.item() == pytest.approx((losses[5] - losses[3]) / 0.002, rel=0.01)
