"""The reader and `Game` on models in each library's ordinary style."""

import functools
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from tests.reading import zoo
from tests.reading.oracles import (
    assert_close,
    assert_sleepers_have_no_gradient,
    assert_trees_close,
    normal,
    record,
)

QUICK = {"linen_mlp", "equinox_mlp", "gpt", "rectifier_rnn", "gathered_experts", "lora_merged"}
SLOW = set(zoo.ZOO) - QUICK
NEEDS = ["inputs", "deltas", "delta_moments"]


@functools.cache
def examined(name):
    case = zoo.ZOO[name]()
    twins_value, intermediates = record(case.twin, case.params, case.args)
    want = jax.jit(jax.value_and_grad(case.loss))(case.params, *case.args)
    assert_close(twins_value, want[0])
    reading = dg.read(case.loss, case.params, *case.args)
    observe = jax.jit(functools.partial(reading.observe, needs=NEEDS))
    value, grads, seen = observe(case.params, *case.args)
    truth = case.truth(intermediates)
    return types.SimpleNamespace(
        reading=reading, got=(value, grads), want=want, seen=seen, truth=truth
    )


@pytest.fixture(params=[pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in zoo.ZOO])
def model(request):
    return examined(request.param)


def second_moment(rows):
    return np.swapaxes(rows, -1, -2) @ rows / rows.shape[-2]


def test_the_value_and_gradients_are_those_of_jax(model):
    assert_trees_close(model.got, model.want)


def test_units_have_their_true_number_size_and_kind(model):
    roster = model.reading.roster
    assert not model.reading.unread
    assert {name: (entry.units, entry.size) for name, entry in roster.items()} == {
        name: (truth.units, truth.size) for name, truth in model.truth.items()
    }
    for name, truth in model.truth.items():
        assert truth.kind in (None, roster[name].kind), name


def test_shares_are_those_of_the_models_own_gates(model):
    for name, truth in model.truth.items():
        assert model.seen.shares[name].shape == (truth.units,), name
        if truth.shares is not None:
            assert_close(model.seen.shares[name], np.broadcast_to(truth.shares, truth.units), name)


def test_a_unit_sleeps_when_every_path_from_it_is_shut(model):
    assert_sleepers_have_no_gradient(model.reading, model.seen, model.want[1])
    for name, truth in model.truth.items():
        if truth.sleeps is not None:
            awake = truth.shares > 0 if truth.sleeps else np.ones(truth.units, bool)
            np.testing.assert_array_equal(model.seen.awake[name], awake, name)
            assert (model.reading.roster[name].why_awake is None) == truth.sleeps, name


def test_inputs_and_deltas_are_the_models_own(model):
    for name, truth in model.truth.items():
        if truth.inputs is not None:
            # The order of components is free, so long as inputs and δ agree on it.
            got = np.concatenate([model.seen.inputs[name], model.seen.deltas[name]], axis=-1)
            want = np.concatenate([truth.inputs, truth.deltas], axis=-1)
            assert_close(np.sort(got, axis=-2), np.sort(want, axis=-2), name)
            assert_close(second_moment(got), second_moment(want), name)


def test_second_moments_are_means_over_components(model):
    for name, truth in model.truth.items():
        if truth.inputs is not None:
            assert_close(model.seen.input_moments[name], second_moment(truth.inputs), name)
            assert_close(model.seen.delta_moments[name], second_moment(truth.deltas), name)
            sample = np.asarray(model.seen.input_sample[name])  # all rows, as there are so few
            assert_close(second_moment(sample), second_moment(truth.inputs), name)


def test_inputs_times_deltas_are_the_gradient(model):
    gradients = model.reading.roster.split(model.want[1])
    for name in set(model.seen.inputs) & set(model.seen.deltas):
        products = np.einsum("...nd,...nu->d...u", model.seen.inputs[name], model.seen.deltas[name])
        assert_close(products.reshape(len(products), -1), gradients[name], name)


@pytest.mark.parametrize(
    ("name", "layer"), [("rectifier_rnn", "words/embedding"), ("gathered_experts", "up")]
)
def test_weights_that_are_looked_up_have_no_inputs(name, layer):
    seen = examined(name).seen
    assert layer not in seen.inputs
    assert (layer in seen.input_moments) == (name == "gathered_experts")


def test_a_tied_table_has_the_moments_of_its_product_alone():
    seen = examined("gpt").seen
    assert seen.input_moments["words/embedding"].shape == (4, 4)
    assert "words/embedding" not in seen.inputs


# Game, against a plain optax loop.

PLAYER = optax.sgd(0.1)
BATCHES = [(normal(seed, 4, 3), normal(seed + 9, 4, 2)) for seed in range(3)]
X = BATCHES[0][0]


def squared(outputs, y):
    return jnp.sum((outputs - y) ** 2, axis=-1)


def plain_loop(loss, params, carried=None, batches=BATCHES):
    """`loss(params, carried, batch)` gives a value and what to carry on."""

    @jax.jit
    def step(params, carried, state, batch):
        grads, carried = jax.grad(loss, has_aux=True)(params, carried, batch)
        updates, state = PLAYER.update(grads, state)
        return optax.apply_updates(params, updates), carried, state

    state = PLAYER.init(params)
    for batch in batches:
        params, carried, state = step(params, carried, state, batch)
    return params, carried


def played(game, state, batches=BATCHES):
    step = jax.jit(game.step)
    for batch in batches:
        state, metrics = step(state, batch)
    return state, metrics


def assert_leaves_close(got, want):
    assert_trees_close(jax.tree.leaves(got), jax.tree.leaves(want))


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(5)(x))
        return nn.Dense(2)(nn.relu(x))


def test_a_game_of_a_linen_module_carries_its_batch_statistics():
    net = Normalised()
    game = dg.Game(net, squared, PLAYER, train_kwargs={"train": True}, eval_kwargs={"train": False})
    start = jax.jit(game.init)(zoo.KEY, X)

    def loss(params, stats, batch):
        outputs, stats = net.apply({"params": params, **stats}, batch[0], True, mutable=[*stats])
        return squared(outputs, batch[1]).mean(), stats

    params, stats = plain_loop(loss, start.params, start.collections)
    state, _ = played(game, start)
    assert_trees_close(state.params, params)
    assert_close(game.apply(state, X), net.apply({"params": params, **stats}, X, False))
    assert game.roster(state)["BatchNorm_0/scale"].kind == "normalisation"


@pytest.mark.slow
def test_a_game_of_an_nnx_module_carries_its_batch_statistics():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(3, 5, rngs=rngs),
        nnx.BatchNorm(5, momentum=0.5, rngs=rngs),
        nnx.relu,
        nnx.Linear(5, 2, rngs=rngs),
    )
    graph, params, stats = nnx.split(net, nnx.Param, ...)
    before = jax.tree.map(np.array, nnx.state(net))

    def loss(params, stats, batch):
        net = nnx.merge(graph, params, stats, copy=True)
        return squared(net(batch[0]), batch[1]).mean(), nnx.state(net, nnx.BatchStat)

    params, stats = plain_loop(loss, params, stats)
    game = dg.Game(net, squared, PLAYER)
    state, _ = played(game, game.init(zoo.KEY, X))
    trained = nnx.merge(graph, params, stats)
    trained.eval()
    assert_leaves_close(state.params, params)
    assert_close(game.apply(state, X), trained(X))
    assert_leaves_close(nnx.state(net), before)
    assert game.roster(state)["layers/0"].units == 5


def test_a_game_of_an_equinox_module_is_a_plain_loop():
    net = eqx.nn.MLP(3, 2, 5, depth=1, key=zoo.KEY)
    params, static = eqx.partition(net, eqx.is_array)

    def loss(params, _, batch):
        return squared(jax.vmap(eqx.combine(params, static))(batch[0]), batch[1]).mean(), None

    params, _ = plain_loop(loss, params)
    game = dg.Game(net, squared, PLAYER)
    state, _ = played(game, game.init(zoo.KEY, X))
    assert_leaves_close(state.params, params)
    assert_close(game.apply(state, X), jax.vmap(eqx.combine(params, static))(X))
    assert game.roster(state)["layers/0/weight"].size == 4


def test_a_game_of_a_bare_loss_takes_a_dict_as_its_batch():
    def loss(params, batch, key):
        hidden = nn.relu(batch["x"] @ params["w"])
        return squared(hidden @ params["v"], batch["y"]).mean()

    params, batches = zoo.shaped(w=(3, 5), v=(5, 2)), [{"x": x, "y": y} for x, y in BATCHES]
    game = dg.Game.from_loss(loss, PLAYER)
    start = game.init(zoo.KEY, batches[0], params=params)
    want, _ = plain_loop(lambda p, _, batch: (loss(p, batch, None), None), params, None, batches)
    assert_trees_close(played(game, start, batches)[0].params, want)
    metrics = played(game, start, batches[:1])[1]
    assert_close(metrics["awake"]["w"], np.mean(X @ np.asarray(params["w"]) > 0))


@pytest.mark.slow
def test_a_game_takes_a_dict_as_its_inputs():
    class Towers(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(x["left"]) + nn.Dense(2)(x["right"])

    def loss(params, _, batch):
        return squared(Towers().apply({"params": params}, batch[0]), batch[1]).mean(), None

    batches = [({"left": x, "right": x**2}, y) for x, y in BATCHES]
    game = dg.Game(Towers(), squared, PLAYER)
    start = jax.jit(game.init)(zoo.KEY, batches[0][0])
    want, _ = plain_loop(loss, start.params, None, batches)
    assert_trees_close(played(game, start, batches)[0].params, want)


def linen_with_dropout():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.Dropout(0.5, deterministic=not train)(nn.Dense(2, use_bias=False)(x))

    return Net(), {"train_kwargs": {"train": True}}


def nnx_with_dropout():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 2, use_bias=False, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers), {}


def equinox_with_dropout():
    layers = [eqx.nn.Linear(3, 2, use_bias=False, key=zoo.KEY), eqx.nn.Dropout(0.5)]
    return eqx.nn.Sequential(layers), {}


@pytest.mark.slow
@pytest.mark.parametrize("build", [linen_with_dropout, nnx_with_dropout, equinox_with_dropout])
def test_dropout_draws_afresh_in_each_round_and_is_off_in_apply(build):
    net, options = build()
    game = dg.Game(net, squared, optax.sgd(0.0), **options)
    x, y = np.ones((64, 3), np.float32), np.zeros((64, 2), np.float32)
    state = game.init(zoo.KEY, x)
    ((name, weights),) = game.roster(state).split(state.params).items()
    state, metrics = jax.lax.scan(lambda s, _: game.step(s, (x, y)), state, length=3)
    assert len(set(metrics["loss"].tolist())) == 3
    assert np.all(np.abs(metrics["awake"][name] - 0.5) < 0.2)
    assert_close(game.apply(state, x), x @ weights)
