"""Layers of one shape play as one stack, and each gets what it would have got alone."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames._xla.batching import only_if
from deepgames._xla.jaxprs import operations

ROUNDS, NAMES = 18, "abc"


def tree(rng, *first):
    """Three layers with a matrix of one shape, stored in two ways."""
    shapes = {"a": [(3, 4), (4,)], "b": [(3, 2, 2), (2, 2)], "c": [(3, 4), (4,)]}
    return {
        name: {
            role: (0.3 * rng.normal(size=(*first, *shape))).astype("f")
            for role, shape in zip(["kernel", "bias"], own, strict=True)
        }
        for name, own in shapes.items()
    }


def noisy(g, state, w, *, key):
    return jax.random.normal(key, g.shape) - g, state


def every_third(g, count, w):
    """A user's rule, which factorises now and then."""
    polar = jax.lax.cond(count % 3 == 0, lambda: jnp.linalg.qr(g)[0] @ g[: len(g.T)], lambda: g)
    return -0.1 * polar, count + 1


PLAYERS = {
    "unit": lambda: optax.adam(0.1),
    "columns": lambda: dg.players.regret_matching(dg.L1Ball(3.0)),
    "kernel": lambda: dg.players.nprop(0.3, 1.0, dg.L2Ball(1.0)),
    "layer": lambda: dg.players.nprop_shared(0.1, 1.0, refresh=4),
    "random": lambda: dg.per_layer(optax.GradientTransformationExtraArgs(lambda w: (), noisy)),
    "branching": lambda: dg.per_layer(optax.GradientTransformation(lambda w: 0, every_third)),
    "whole": lambda: dg.whole(optax.lamb(0.1)),
}


def played(player, params, grads, awake):
    tx = optax.chain(dg.track_regret(), dg.per_unit({"*": player}))

    def one_round(carry, given):
        (w, state), (g, flags) = carry, given
        updates, state = tx.update(g, state, w, awake=flags, key=jax.random.key(1))
        return (optax.apply_updates(w, updates), state), None

    params, state = jax.lax.scan(one_round, (params, tx.init(params)), (grads, awake))[0]
    return params, dg.waking_regret(state)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "unit")) for n in PLAYERS]
)
def test_a_layer_in_a_stack_plays_as_it_would_alone(name):
    rng = np.random.default_rng(0)
    given = tree(rng), tree(rng, ROUNDS), {own: rng.random((ROUNDS, 4)) < 0.7 for own in NAMES}

    def both(*given):
        alone = [played(PLAYERS[name](), *({n: own[n]} for own in given)) for n in "bc"]
        return played(PLAYERS[name](), *given), alone

    together, alone = jax.jit(both)(*given)
    for own, (params, regret) in zip("bc", alone, strict=True):
        for got, wanted in zip(
            *map(jax.tree.leaves, [[part[own] for part in together], [params, regret]]), strict=True
        ):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
        assert not np.allclose(params[own]["kernel"], given[0][own]["kernel"])


def test_a_users_rule_that_branches_or_factorises_is_looped_over_and_not_batched():
    params = tree(np.random.default_rng(0))

    def steps(name):
        tx = dg.per_unit(PLAYERS[name]())
        return operations(jax.make_jaxpr(tx.update)(params, tx.init(params), params))

    assert {"scan", "cond", "qr"} <= set(steps("branching"))
    assert "scan" not in steps("unit")


def test_layers_with_inputs_of_different_shapes_share_a_state_and_move_apart():
    def loss(w, x):
        hidden = jnp.tanh(jnp.tanh(x @ w["a"])[:3] @ w["b"])
        return jnp.sum(jnp.tanh(hidden @ w["c"]) ** 2)

    def by_inputs(g, total, w, *, inputs):
        return jnp.zeros_like(g) + inputs.sum(), total + len(inputs)

    rng = np.random.default_rng(0)
    w, x = {n: rng.normal(size=(2, 2)).astype("f") for n in NAMES}, np.ones((5, 2), "f")
    reading = dg.read(loss, w, x)
    rule = dg.per_layer(optax.GradientTransformationExtraArgs(lambda w: 0, by_inputs))
    tx = dg.per_unit(rule, layout=reading)
    _, grads, seen = reading.observe(w, x, needs=tx)
    updates, state = tx.update(grads, tx.init(w), w, seen=seen)
    assert len(state.layers) == 1
    assert state.by_layer() == {"a": 5, "b": 3, "c": 3}
    for name in NAMES:
        np.testing.assert_allclose(updates[name], np.sum(seen.inputs[name]), rtol=1e-6)


@pytest.mark.slow
def test_each_layer_of_a_stack_is_judged_in_its_own_set():
    params = {name: np.zeros(2, "f") for name in NAMES}
    tx = dg.track_regret(within={"a": dg.L2Ball(1.0), "b": dg.Box(1.0), "c": dg.L2Ball(2.0)})
    _, state = tx.update(dict.fromkeys(NAMES, np.float32([3, 4])), tx.init(params), params)
    assert jax.tree.map(np.ndarray.item, jax.device_get(dg.waking_regret(state))) == pytest.approx(
        {"a": 5, "b": 7, "c": 10}
    )


@pytest.mark.parametrize("scoped", [lambda rule: rule, dg.per_layer])
def test_a_stacked_state_can_be_stored_by_flax_and_have_its_rate_set(scoped):
    params = tree(np.random.default_rng(0))
    rule = scoped(optax.inject_hyperparams(optax.sgd)(learning_rate=1.0))
    tx = optax.chain(dg.track_regret(), dg.per_unit(rule))
    state = tx.init(params)
    state = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    updates, _ = tx.update(params, optax.tree.set(state, learning_rate=0.5), params)
    for name in NAMES:
        np.testing.assert_allclose(updates[name]["kernel"], -0.5 * params[name]["kernel"])


def test_under_vmap_rare_work_is_done_only_if_it_is_due_for_someone():
    calls = []

    def change(value):
        jax.debug.callback(lambda: calls.append(1))
        return value + 1

    guarded = jax.jit(jax.vmap(jax.vmap(lambda flag, value: only_if(flag, change, value))))
    assert not guarded(np.zeros((2, 2), bool), np.zeros((2, 2))).any() and not calls
    assert guarded(np.eye(2, dtype=bool), np.zeros((2, 2))).tolist() == [[1, 0], [0, 1]] and calls
