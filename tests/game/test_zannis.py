"""The zanni game on a tanh network, replayed in NumPy."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import zannis

pytestmark = pytest.mark.usefixtures("x64")
close = functools.partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(6, 3)), rng.normal(size=(6, 2))
# The first layer's name sorts last, so that the order of play cannot come from sorting.
OWN, TRIED = ({"z": rng.normal(size=(3, 4)), "a": rng.normal(size=(4, 2))} for _ in range(2))
RATE = 0.05


class Net(nn.Module):
    gate: object = dg.gates.tanh()

    @nn.compact
    def __call__(self, x):
        hidden = dg.Layer(nn.Dense(4, use_bias=False), [self.gate], name="z")(x)
        return dg.Layer(nn.Dense(2, use_bias=False), name="a")(hidden)


def tree(matrices):
    return {name: {"kernel": w} for name, w in matrices.items()}


def tangent(w):
    z = X @ w["z"]
    return np.cosh(z) ** -2, np.tanh(z) - z * np.cosh(z) ** -2


def outputs(w, move):
    return (move[0] * (X @ w["z"]) + move[1]) @ w["a"]


def gradients(w, move):
    g = 2 * (outputs(w, move) - Y) / len(X)
    return {"z": X.T @ (g @ w["a"].T * move[0]), "a": (move[0] * (X @ w["z"]) + move[1]).T @ g}


def distance(move, other):
    return np.sum(np.subtract(move, other) ** 2)


def test_moves_and_utilities_when_protagonists_deviate():
    @quick_jit
    def found(tried):
        frozen = dg.freeze(Net(), tree(OWN), X)
        moved = frozen.replace(params=tree(tried))
        utilities = functools.partial(zannis.protagonist_utilities, moved, dg.errors.squared, Y)
        return (
            frozen.moves["z"][0][0],
            frozen.outputs(tree(tried)),
            [zannis.zanni_utilities(f)["z"][0][0] for f in (frozen, moved)],
            utilities(penalty={"z": lambda w: w @ w, "a": None}),
            utilities(penalty=lambda w: w @ w, layout={"*": ()}),
        )

    move, out, (at_rest, after), units, layers = found(TRIED)
    close(move, tangent(OWN))
    close(out, outputs(TRIED, tangent(OWN)))  # equation 10
    close([at_rest, after], [0, -distance(tangent(OWN), tangent(TRIED))])
    shared = -np.sum((outputs(TRIED, tangent(OWN)) - Y) ** 2)  # equation 11
    close(units["z"], shared - len(X) * np.sum(TRIED["z"] ** 2, axis=0))
    close(units["a"], [shared, shared])
    for name, w in TRIED.items():
        close(layers[name], [shared - len(X) * np.sum(w**2)])


def test_only_a_mixing_activation_plays_a_matrix():
    def moves(activation):
        return dg.freeze(Net(dg.gates.smooth(activation)), tree(OWN), X).moves["z"][0][0]

    mixing, apart = quick_jit(lambda: (moves(jnp.cumsum), moves(jnp.sin)))()
    close(mixing.slope, np.broadcast_to(np.tri(4), (6, 4, 4)))
    close(mixing.offset, 0)
    close(apart.slope, np.cos(X @ OWN["z"]))


def test_the_antagonist_turns_ps_pred_into_ps_grad_plus_a_constant():
    @quick_jit
    def found(tried):
        frozen = dg.freeze(Net(), tree(OWN), X)
        error = zannis.antagonist(frozen, dg.errors.squared, Y)
        return error(frozen.outputs(), Y), error(frozen.outputs(tree(OWN | tried)), Y).mean()

    at_rest, moved = found({"z": TRIED["z"]})
    losses = np.sum((outputs(OWN, tangent(OWN)) - Y) ** 2, axis=1)
    close(at_rest, losses)
    close(
        moved, losses.mean() + np.sum(gradients(OWN, tangent(OWN))["z"] * (TRIED["z"] - OWN["z"]))
    )


@pytest.mark.parametrize("pace", [0.5, 0.1])
def test_zannis_that_learn(pace):
    game = dg.Game(Net(), dg.errors.squared, dg.players.ogd(RATE))
    game = zannis.ZanniGame(game, optax.sgd(pace), (X, Y))

    @quick_jit
    def found():
        first = game.init(jax.random.key(0), tree(OWN))
        state, metrics = jax.lax.scan(lambda s, _: game.step(s), first, length=5)
        return state.params, state.moves["z"][0][0], game.frozen(state).outputs(), metrics

    w, move, losses, utilities = OWN, np.array(tangent(OWN)), [], []
    for _ in range(5):
        losses.append(np.sum((outputs(w, move) - Y) ** 2) / len(X))
        utilities.append(-distance(move, tangent(w)))
        g, move = gradients(w, move), move - 2 * pace * (move - tangent(w))
        w = {name: w[name] - RATE * g[name] for name in w}
    params, played, out, metrics = found()
    jax.tree.map(close, params, tree(w))
    close(played, move)
    close(out, outputs(w, move))
    close(metrics["loss"], losses)
    close(metrics["zanni_utility"], utilities)
    assert min(utilities) < -0.01


def play(game, start, rounds):
    def found():
        first = game.init(jax.random.key(0), X, tree(start))
        state, metrics = jax.lax.scan(lambda s, _: game.step(s, (X, Y)), first, length=rounds)
        return state.params, metrics["loss"], dg.waking_regret(state)

    return quick_jit(found)()


@pytest.mark.parametrize("in_turn", [False, True])
def test_layers_move_together_or_in_turn_from_the_input(in_turn):
    game = dg.Game(Net(), dg.errors.squared, dg.players.ogd(RATE), dg.Box(9), in_turn=in_turn)
    w, seen = dict(OWN), {"z": [], "a": []}
    for _ in range(4):
        before = dict(w)
        for name in ("z", "a"):
            view = w if in_turn else before
            g = gradients(view, tangent(view))[name]
            seen[name].append((g, w[name]))
            w[name] = w[name] - RATE * g
    params, _, regrets = play(game, OWN, 4)
    jax.tree.map(close, params, tree(w))
    for name, rounds in seen.items():
        g, moves = np.swapaxes(rounds, 0, 1)
        close(regrets[name], (np.sum(g * moves, (0, 1)) + 9 * np.abs(g.sum(0)).sum(0)) / 4)


@pytest.mark.parametrize("whole_layer", [False, True])
def test_a_penalty_acts_on_a_protagonists_own_weights_while_it_is_awake(whole_layer):
    start = OWN | {"z": OWN["z"] * [0, 1, 1, 1]}
    game = dg.Game(
        Net(dg.gates.relu()),
        dg.errors.squared,
        dg.players.ogd(RATE),
        penalty={"z": lambda w: jnp.sum(w) + (w @ w) ** 2 / 100, "a": None},
        layout={"z": ()} if whole_layer else None,
    )
    move = X @ start["z"] > 0, 0
    g, norms = gradients(start, move), np.sum(start["z"] ** 2, axis=None if whole_layer else 0)
    g["z"] += (1 + 4 * norms * start["z"] / 100) * (whole_layer | move[0].any(0))
    params, losses, regrets = play(game, start, 1)
    jax.tree.map(close, params, tree({name: start[name] - RATE * g[name] for name in g}))
    close(losses, [np.sum((outputs(start, move) - Y) ** 2) / len(X)])
    assert regrets["z"].shape == (1 if whole_layer else 4,)


def test_one_optimiser_for_the_network_cannot_move_in_turn():
    with pytest.raises(ValueError, match="in turn"):
        dg.Game(Net(), dg.errors.squared, dg.whole(optax.adam(0.1)), in_turn=True)
