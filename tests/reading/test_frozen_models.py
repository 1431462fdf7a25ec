"""Frozen networks, units' losses and Lemma 2, on models that have no `dg.Layer`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import paths
from tests.reading import zoo
from tests.reading.oracles import assert_close, normal

KEY, X = zoo.KEY, normal(0, 4, 3)


def mlp(params, x):
    return jax.nn.relu(x @ params["w"].T + params["b"]) @ params["v"]


@pytest.mark.slow
def test_a_plain_function_keeps_its_gates_however_all_its_weights_change():
    shapes = {"w": (5, 3), "b": (5,), "v": (5, 2)}
    then, now = zoo.shaped(1, **shapes), jax.device_get(zoo.shaped(2, **shapes))
    gates = X @ np.asarray(then["w"]).T + np.asarray(then["b"]) > 0
    frozen = dg.freeze(mlp, then, X)
    assert 0 < gates.mean() < 1
    assert_close(frozen.outputs(now), (gates * (X @ now["w"].T + now["b"])) @ now["v"])
    np.testing.assert_array_equal(paths.awake(frozen, "w")[:, 0], gates)
    assert_close(paths.onward(frozen, "w", 1)[:, 0], gates[:, 1:2] * then["v"][1])


def test_a_gate_with_only_a_backward_derivative_is_held_too():
    gate = jax.custom_vjp(jnp.sin)
    gate.defvjp(lambda z: (jnp.sin(z), z), lambda z, slope: (slope * jnp.cos(z),))
    w, other = normal(1, 3, 2), normal(2, 3, 2)
    frozen = dg.freeze(lambda w, x: gate(x @ w), jnp.asarray(w), X)
    assert_close(frozen.outputs(other), np.sin(X @ w) + np.cos(X @ w) * (X @ (other - w)))


@pytest.mark.slow
def test_an_equinox_module_is_frozen():
    net = eqx.nn.MLP(3, 2, 5, depth=1, key=KEY)
    frozen = dg.freeze(net, eqx.filter(net, eqx.is_array), X)
    hidden = jax.vmap(net.layers[0])(X)
    assert_close(paths.path_sum(frozen, "layers/0/weight")[:, 0], np.maximum(hidden, 0))


@functools.cache
def case(name):
    model, x, y, error = {
        "gpt": (zoo.GPT(), zoo.TOKENS, zoo.NEXT, dg.errors.sequence_cross_entropy),
        "vit": (zoo.ViT(), normal(4, 2, 4, 4, 1), zoo.LABELS, dg.errors.cross_entropy),
        "gru": (zoo.Recurrent(nn.GRUCell(4)), zoo.TOKENS, zoo.NEXT, dg.errors.cross_entropy),
    }[name]
    params = zoo.variables_of(model, x)["params"]

    def apply(params, x):
        return model.apply({"params": params}, x, rngs={"params": jax.random.key(0)})

    reading = dg.read(lambda params: error(apply(params, x), y).mean(), params)
    return apply, params, x, y, error, reading, dg.freeze(model, params, x)


LAYERS = [("gpt", "blocks/up"), ("vit", "att/query"), ("vit", "Conv_0"), ("gru", "cell/hn")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layer"), LAYERS)
def test_lemma_2_holds(name, layer):
    apply, params, x, y, error, reading, frozen = case(name)

    @jax.jit
    def sides(frozen):
        grads = jax.grad(lambda params: error(apply(params, x), y).sum())(params)
        g, w = (reading.roster.split(tree)[layer] for tree in (grads, params))
        delta = paths.backpropagated_error(frozen, error, y, layer)
        return jnp.sum(g * w, 0), jnp.sum(delta * paths.path_sum(frozen, layer), (0, 1))

    assert_close(*sides(frozen))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layer"), LAYERS[::2])
def test_the_output_is_the_paths_through_a_unit_and_those_that_avoid_it(name, layer):
    apply, params, x, *_, frozen = case(name)

    @jax.jit
    def parts(frozen):
        unit = jnp.argmax(jnp.sum(paths.awake(frozen, layer), (0, 1)))
        into, onward = paths.path_sum(frozen, layer, unit), paths.onward(frozen, layer, unit)
        return jnp.einsum("bp,bp...->b...", into, onward), paths.avoiding(frozen, layer, unit)

    through, avoiding = parts(frozen)
    assert np.abs(through).max() > 1e-3
    assert_close(through + avoiding, jax.jit(apply)(params, x))


@pytest.mark.slow
def test_a_units_loss_is_the_frozen_error_and_attention_is_held_at_its_tangent():
    apply, params, x, y, error, reading, frozen = case("gpt")
    layer, weights = "blocks/att/key", reading.roster.split(params)
    w = normal(3, 4)
    changed = reading.roster.join(weights | {layer: weights[layer].at[:, 5].set(w)})
    move = jax.tree.map(jnp.subtract, changed, params)
    outputs, change = jax.jit(lambda: jax.jvp(lambda p: apply(p, x), (params,), (move,)))()
    assert_close(jax.jit(frozen.outputs)(changed), outputs + change)
    loss = jax.jit(
        lambda w: dg.unit_loss(apply, error, params, (x, y), layer, 5, layout=reading)(w)
    )
    assert_close(loss(w), error(outputs + change, y).mean())


@pytest.mark.slow
def test_what_a_read_model_lacks_is_refused_with_the_reason():
    frozen = case("gpt")[-1]
    with pytest.raises(ValueError, match="'words/embedding'.*no path sums.*unit_loss"):
        paths.path_sum(frozen, "words/embedding")
    with pytest.raises(ValueError, match="gates of a dg.Layer"):
        frozen.best_responses()
    game = dg.Game(zoo.MLP(), dg.errors.squared, optax.sgd(0.1))
    with pytest.raises(ValueError, match="gates of a dg.Layer"):
        dg.zannis.ZanniGame(game, optax.sgd(0.5), (X, normal(1, 4, 2))).init(KEY)


def test_the_gain_of_a_unit_stored_out_by_in_gives_its_weights():
    first = zoo.shaped(1, w=(5, 3), b=(5,), v=(5, 2))
    game = dg.Game.from_loss(lambda p, x, _: jnp.sum(mlp(p, x) ** 2), dg.players.ogd(0.01))
    state = game.init(KEY, X, params=first)
    state, _ = jax.lax.scan(lambda state, _: game.step(state, X), state, length=3)
    for unit in range(5):
        want = np.append(state.params["w"][unit], state.params["b"][unit])
        assert_close(dg.gain(state, first, 0.01, "w", unit).weights(), want)
