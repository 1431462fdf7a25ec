"""PS-Pred, PS-Grad and the gain, against a two-layer network differentiated by hand."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

import deepgames as dg

pytestmark = pytest.mark.usefixtures("x64")
close = functools.partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(7, 3)), rng.normal(size=(7, 2))
OWN, TRIED = ({"a": rng.normal(size=(4, 4)), "b": rng.normal(size=(5, 2))} for _ in range(2))
ACTIVATIONS = {
    "relu": (lambda z: np.maximum(z, 0), lambda z: z > 0),
    "tanh": (np.tanh, lambda z: np.cosh(z) ** -2),
}


def tree(matrices):
    return {name: {"kernel": w[:-1], "bias": w[-1]} for name, w in matrices.items()}


def with_ones(x):
    return np.c_[x, np.ones(len(x))]


class Plain(nn.Module):
    activation: str = "relu"

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="b")(getattr(nn, self.activation)(nn.Dense(4, name="a")(x)))


def problem(activation="relu"):
    def apply(params, x):
        return Plain(activation).apply({"params": params}, x)

    return apply, dg.errors.squared, tree(OWN), (X, Y)


def expected(activation, game, layer, units):
    """The loss when these units of a layer play their TRIED weights."""
    value, slope = ACTIVATIONS[activation]
    z = with_ones(X) @ OWN["a"]
    if game == "grad":
        hidden = with_ones(value(z))
        g = 2 * (hidden @ OWN["b"] - Y) / len(X)
        grads = {"a": with_ones(X).T @ (g @ OWN["b"][:-1].T * slope(z)), "b": hidden.T @ g}
        return np.sum((grads[layer] * TRIED[layer])[:, units])
    w = {name: matrix.copy() for name, matrix in OWN.items()}
    w[layer][:, units] = TRIED[layer][:, units]
    hidden = value(z) + slope(z) * (with_ones(X) @ w["a"] - z)
    return np.sum((with_ones(hidden) @ w["b"] - Y) ** 2) / len(X)


@pytest.mark.parametrize("game", ["pred", "grad"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_losses_of_a_unit_a_layer_and_all_units(activation, game):
    given = problem(activation)

    @quick_jit
    def found(tried):
        def one(unit, w):
            return dg.unit_loss(*given, "a", unit, game=game)(w)

        return (
            jax.vmap(one, (0, 1))(np.arange(4), tried["a"]),
            {name: dg.layer_loss(*given, name, game=game)(w) for name, w in tried.items()},
            dg.unit_losses(*given, tree(tried), game=game),
        )

    each, layers, everybody = found(TRIED)
    close(each, [expected(activation, game, "a", unit) for unit in range(4)])
    for name, w in TRIED.items():
        close(layers[name], expected(activation, game, name, slice(None)))
        close(everybody[name], [expected(activation, game, name, u) for u in range(w.shape[1])])


def test_a_layer_laid_out_as_one_protagonist_is_unit_0():
    flat = np.r_[TRIED["a"][:-1].ravel(), TRIED["a"][-1]]
    found = quick_jit(lambda w: dg.unit_loss(*problem(), "a", 0, layout={"a": ()})(w))(flat)
    close(found, expected("relu", "pred", "a", slice(None)))


def test_a_filters_loss_is_that_of_the_frozen_network():
    chain = [dg.gates.gelu(), dg.gates.max_pool(2, 1)]
    model, x = dg.Layer(nn.Conv(2, (2,)), chain), np.cos(np.arange(30.0)).reshape(3, 5, 2)
    params = {"kernel": OWN["b"][:4].reshape(2, 2, 2), "bias": OWN["b"][4]}
    moved = np.c_[OWN["b"][:, 0], TRIED["b"][:, 1]]

    @quick_jit
    def both(y):
        def apply(p, x):
            return model.apply({"params": p}, x)

        loss = dg.unit_loss(apply, dg.errors.squared, params, (x, y), "", 1)
        frozen = dg.freeze(model, params, x)
        out = frozen.outputs({"kernel": moved[:4].reshape(2, 2, 2), "bias": moved[4]})
        return loss(moved[:, 1]), ((out - y) ** 2).sum() / 3

    close(*both(np.ones((3, 4, 2))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dg.unit_loss(*problem(), "c", 0), "'c'.*'a', 'b'"),
        (lambda: dg.unit_loss(*problem(), "a", 4), "'a'.*0 to 3"),
        (lambda: dg.unit_loss(*problem(), "a", 0, game="hedge"), "'pred' or 'grad'"),
        (lambda: dg.unit_loss(*problem(), "a", 0)(np.ones(3)), r"'a'.*\(4,\).*\(3,\)"),
        (lambda: dg.layer_loss(*problem(), "b")(np.ones((2, 5))), r"'b'.*\(5, 2\).*\(2, 5\)"),
        (lambda: dg.gain(None, tree(OWN), 0.1, "c", 0), "'c'.*'a', 'b'"),
        (lambda: dg.gain(None, tree(OWN), 0.0, "a", 0), "learning_rate"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_corollary_5_recovers_weights_and_outputs_from_the_gain():
    rate, game = 0.01, dg.Game(Plain(), dg.errors.squared, dg.players.ogd(0.01))

    @quick_jit
    def found():
        state = game.init(jax.random.key(0), X, tree(OWN))
        state, _ = jax.lax.scan(game.step, state, (X[:, None], Y[:, None]))

        def one(unit):
            gain = dg.gain(state, tree(OWN), rate, "a", unit)
            return gain.weights(), jax.vmap(gain.output)(with_ones(X)), gain(TRIED["a"][:, 0])

        return jax.vmap(one, out_axes=-1)(np.arange(4))

    a, b, gains = OWN["a"], OWN["b"], TRIED["a"][:, 0] @ OWN["a"]
    for x, y in zip(with_ones(X), Y, strict=True):
        hidden = np.r_[np.maximum(x @ a, 0), 1]
        g = 2 * (hidden @ b - y)
        step = rate * np.outer(x, b[:-1] @ g * (x @ a > 0))
        a, b, gains = a - step, b - rate * np.outer(hidden, g), gains - TRIED["a"][:, 0] @ step
    assert np.abs(a - OWN["a"]).max() > 0.1
    jax.tree.map(close, found(), (a, np.maximum(with_ones(X) @ a, 0), gains))
