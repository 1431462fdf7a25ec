"""What a game reports on ordinary models, and the names by which it knows their layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from tests.reading import zoo
from tests.reading.oracles import assert_close, normal

KEY, X, Y = zoo.KEY, normal(0, 64, 3), normal(1, 64, 2)
SGD, SQUARED = optax.sgd(0.1), dg.errors.squared


def one_round(game, x=X, y=Y, mask=None):
    start = jax.jit(game.init)(KEY, x)
    return start, *jax.jit(game.step)(start, (x, y), mask)


@pytest.mark.slow
def test_a_plain_rectifier_network_has_its_true_awake_share_without_padding():
    game, real = dg.Game(zoo.MLP(), SQUARED, SGD), np.arange(64) < 40
    start, state, metrics = one_round(game, mask=real)
    first = start.params["Dense_0"]
    passing = (X @ first["kernel"] + first["bias"] > 0)[real]
    assert_close(metrics["awake"]["Dense_0"], passing.mean())
    assert_close(dg.standings(game, state)["Dense_0"]["awake_share"], passing.mean(0))


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.relu(nn.LayerNorm()(nn.Dense(16)(x))))


@pytest.mark.parametrize(
    "options",
    [
        {"player": SGD, "within": dg.L2Ball(0.5)},
        {"player": SGD, "within": {"*": dg.L2Ball(0.5)}},
        {"player": {"*": dg.players.ogd(0.1, within=dg.L2Ball(0.5)), "normalisation": SGD}},
    ],
)
@pytest.mark.slow
def test_a_set_for_all_layers_leaves_a_normalisation_alone(options):
    start, state, _ = one_round(dg.Game(Normalised(), SQUARED, **options))
    np.testing.assert_array_equal(start.params["LayerNorm_0"]["scale"], 1)
    assert 0.9 < np.mean(state.params["LayerNorm_0"]["scale"]) != 1
    assert np.linalg.norm(state.params["Dense_1"]["kernel"], axis=0).max() <= 0.5001


def test_a_player_with_a_set_of_its_own_says_that_it_leaves_a_normalisation_still():
    with pytest.warns(UserWarning, match="stay as they are.*'normalisation'"):
        game = dg.Game(Normalised(), SQUARED, dg.players.ogd(0.1, within=dg.L2Ball(0.5)))
        np.testing.assert_array_equal(one_round(game)[1].params["LayerNorm_0"]["scale"], 1)


@pytest.mark.parametrize("name", ["LayerNorm_0/scale", "normalisation"])
@pytest.mark.slow
def test_a_set_that_names_a_normalisation_binds_it(name):
    start, *_ = one_round(dg.Game(Normalised(), SQUARED, SGD, {name: dg.L2Ball(2.0)}))
    assert_close(start.params["LayerNorm_0"]["scale"], np.full(16, 0.5))


@pytest.mark.slow
def test_the_name_of_a_bias_that_is_now_joined_still_resolves():
    def loss(params, x, _):
        return jnp.sum((x @ params["w"] + params["b"] - 1) ** 2)

    params = zoo.shaped(w=(3, 2), b=(2,))
    assert list(dg.read(loss, params, X, KEY).roster) == ["w"]
    game = dg.Game.from_loss(loss, {"w": SGD, "b": optax.set_to_zero()})
    state, _ = game.step(game.init(KEY, X, params=params), X)
    np.testing.assert_array_equal(state.params["b"], params["b"])
    assert np.all(state.params["w"] != params["w"])


@pytest.mark.slow
def test_layout_joins_the_leaves_of_a_recurrent_unit():
    case = zoo.ZOO["gru"]()
    layout = {"reset": ["cell/ir", "cell/hr"]}
    reading = dg.read(case.loss, case.params, *case.args, layout=layout)
    cell = case.params["cell"]
    parts = [cell["ir"]["kernel"], cell["ir"]["bias"][None], cell["hr"]["kernel"]]
    assert "cell/ir" not in reading.roster
    got = reading.roster.split(case.params)["reset"]
    np.testing.assert_array_equal(np.sort(got, 0), np.sort(np.concatenate(parts), 0))
    np.testing.assert_array_equal(reading.observe(case.params, *case.args)[2].shares["reset"], 1)


class Stack(nn.Module):
    gates: tuple

    @nn.compact
    def __call__(self, x):
        def block(module, h, _):
            bias = nn.initializers.constant(-1.0)
            after = dg.Layer(nn.Dense(3, bias_init=bias), self.gates, name="block")(h)
            return h + after, after

        scan = nn.scan(
            block,
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            length=2,
        )
        return scan(self, x, None)[1].swapaxes(0, 1)


def test_a_layer_inside_a_scan_has_its_true_share():
    game = dg.Game(Stack((dg.gates.relu(),)), SQUARED, SGD)
    start, _, metrics = one_round(game, y=np.zeros((64, 2, 3)))
    share = np.mean(game.apply(start, X) > 0)
    assert 0 < share < 0.4
    assert_close(metrics["awake"]["block"], share)


@pytest.mark.slow
def test_a_layer_inside_a_scan_drops_out_in_training_alone():
    game = dg.Game(Stack((dg.gates.dropout(0.75),)), SQUARED, SGD)
    start, _, metrics = one_round(game, y=np.zeros((64, 2, 3)))
    assert metrics["awake"]["block"] == pytest.approx(0.25, abs=0.07)
    assert np.all(game.apply(start, X) != 0)


def test_evaluation_has_no_dropout_even_if_its_keywords_are_forgotten():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train=True):
            return nn.Dropout(0.5, deterministic=not train)(nn.Dense(2, use_bias=False)(x))

    game = dg.Game(Net(), SQUARED, SGD)
    state = game.init(KEY, X)
    with pytest.warns(UserWarning, match="dropout is turned off.*eval_kwargs"):
        assert_close(game.apply(state, X), X @ state.params["Dense_0"]["kernel"])


@pytest.mark.slow
def test_a_player_that_asks_is_given_its_inputs_and_deltas():
    def update(g, state, w, *, inputs, deltas, **_):
        return -0.1 * inputs.T @ deltas, state

    asking = dg.vector_player(lambda w: (), update, None, needs=["inputs", "deltas"])
    got, want = (one_round(dg.Game(zoo.MLP(), SQUARED, own))[1] for own in (asking, SGD))
    jax.tree.map(assert_close, got.params, want.params)
