"""A convnet as a game, against the same network in plain Flax."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import gates

pytestmark = pytest.mark.usefixtures("x64")
close = functools.partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class Gated(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = dg.Layer(nn.Conv(3, (3, 3)), [gates.relu(), gates.max_pool(2, 1)], name="stem")(x)
        x = dg.Layer(nn.Conv(3, (2, 2)), [gates.leaky_relu(0.1)], name="block")(x, plus=x)
        down = nn.Conv(4, (2, 2), 2, "VALID")
        x = dg.Layer(down, [gates.maxout(2), gates.avg_pool(2, 1)], name="down")(x)
        return dg.Layer(nn.Dense(3), name="out")(x.reshape(len(x), -1))


class Plain(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(3, (3, 3), name="stem")(x)), (2, 2))
        x = nn.leaky_relu(x + nn.Conv(3, (2, 2), name="block")(x), 0.1)
        x = nn.Conv(4, (2, 2), 2, "VALID", name="down")(x)
        x = nn.avg_pool(x.reshape(*x.shape[:-1], 2, 2).max(-1), (2, 2))
        return nn.Dense(3, name="out")(x.reshape(len(x), -1))


def drawn(model, x, rng):
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)["params"]
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) / 3, shapes)


@pytest.mark.slow
def test_a_convnet_of_ogd_players_follows_plain_flax_with_sgd():
    rng = np.random.default_rng(0)
    xs, ys = rng.normal(size=(20, 4, 7, 7, 2)), rng.integers(3, size=(20, 4))
    params, sgd = drawn(Plain(), xs[0], rng), optax.sgd(0.05)
    game = dg.Game(Gated(), dg.errors.cross_entropy, dg.players.ogd(0.05))

    def game_step(state, batch):
        state, metrics = game.step(state, batch)
        return state, (state.params, metrics["loss"])

    def plain_step(params, batch):
        def mean_loss(p):
            logits = Plain().apply({"params": p}, batch[0])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        loss, grads = jax.value_and_grad(mean_loss)(params)
        params = optax.apply_updates(params, sgd.update(grads, sgd.init(params))[0])
        return params, (params, loss)

    @quick_jit
    def both(params, batches):
        state = game.init(jax.random.key(0), xs[0], params)
        return jax.lax.scan(game_step, state, batches)[1], jax.lax.scan(
            plain_step, params, batches
        )[1]

    got, want = both(params, (xs, ys))
    jax.tree.map(close, got, want)
    for name, layer in params.items():
        assert np.abs(want[0][name]["kernel"][-1] - layer["kernel"]).max() > 0.01
    assert dg.roster(params)["stem"].units == 3


def test_a_filter_is_awake_if_any_component_is():
    model = dg.Layer(nn.Conv(3, (1,), use_bias=False), [gates.relu(), gates.max_pool(2)])
    params, x = {"kernel": np.array([[[1.0, -1, 0]]])}, np.array([[[1.0], [2], [-1], [3]]])
    game = dg.Game(model, dg.errors.squared, dg.players.ogd(0.5), penalty=lambda w: w.sum())

    @quick_jit
    def found():
        return game.step(game.init(jax.random.key(0), x, params), (x, np.zeros((1, 2, 3))))

    state, metrics = found()
    assert metrics["awake"][""] == 3 / 12
    close(state.params["kernel"].ravel(), [1 - (26 + 1) / 2, -1 - (-2 + 1) / 2, 0])


@pytest.mark.parametrize("gate", [gates.dropout(), gates.dropconnect(), gates.noisy_relu()])
def test_random_gates_draw_from_the_games_key_and_are_off_at_evaluation(gate):
    model, x = dg.Layer(nn.Dense(8, use_bias=False), [gate]), np.linspace(1, 2, 40).reshape(10, 4)
    params = {"kernel": np.linspace(0.1, 1, 32).reshape(4, 8)}
    game = dg.Game(model, dg.errors.squared, optax.set_to_zero())

    def found(seed):
        state = game.init(jax.random.key(seed), x, params)
        state, metrics = jax.lax.scan(
            lambda s, _: game.step(s, (x, np.zeros((10, 8)))), state, length=2
        )
        return metrics["loss"], game.apply(state, x)

    losses, outputs = jax.device_get(quick_jit(jax.vmap(found))(np.array([0, 0, 1])))
    assert (losses[0] == losses[1]).all() and len(set(losses.ravel())) == 4
    close(outputs[0], x @ params["kernel"])


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, epsilon=0, name="norm")(x)
        return dg.Layer(nn.Dense(1, use_bias=False), [gates.relu()], name="a")(x)


def test_batch_norm_is_refused_in_training_mode_and_is_affine_otherwise():
    params = {"norm": {"scale": np.ones(1), "bias": np.ones(1)}, "a": {"kernel": np.ones((1, 1))}}
    stats = {"batch_stats": {"norm": {"mean": np.ones(1), "var": np.full(1, 4.0)}}}

    def path_sums(train):
        x = np.array([[5.0], [-5.0]])
        frozen = dg.freeze(Normalised(), params, x, collections=stats, kwargs={"train": train})
        return dg.paths.path_sum(frozen, "a", 0)

    with pytest.raises(ValueError, match="'norm' is batch normalisation in training mode"):
        jax.eval_shape(lambda: path_sums(True))
    close(quick_jit(lambda: path_sums(False))(), [[3], [0]])
