"""Every optimiser of optax and optax.contrib does what its user meant, or is refused."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import deepgames as dg

RNG = np.random.default_rng(0)
W, GRADS = RNG.normal(size=(4, 3)), RNG.normal(size=(6, 4, 3))
AWAKE = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 0], [1, 0, 0], [1, 1, 1], [1, 1, 1]], bool)
ARGUMENTS = {
    "learning_rate": 0.1,
    "l2_norm_clip": 1.0,
    "noise_multiplier": 0.1,
    "base_optimizer": optax.sgd(0.1),
}
OPTIMISERS = {
    name: function
    for module in (optax, optax.contrib)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if not name.startswith(("scale_by", "_"))
    and {"learning_rate", "max_learning_rate", "base_optimizer"} & set(function.__annotations__)
} | {"cocob": optax.contrib.cocob}
REFUSED = (
    dict.fromkeys(["lbfgs", "polyak_sgd", "momo", "momo_adam", "sophia"], "value function")
    | dict.fromkeys(["muon", "galore", "sm3", "adafactor"], r"works on matrices.*dg\.whole")
    | {"dpsgd": "each example"}
)


def made(name):
    parameters = inspect.signature(OPTIMISERS[name]).parameters
    given = {k: v for k, v in ARGUMENTS.items() if k in parameters}
    seeds = {"key": 0} if "key" in parameters else {"seed": 0} if "seed" in parameters else {}
    return OPTIMISERS[name](**given, **seeds | ({"eta": 0.0} if name == "noisy_sgd" else {}))


def test_the_search_finds_the_optimisers():
    assert len(OPTIMISERS) > 40 and {"adam", "prodigy", "mechanize", *REFUSED} <= set(OPTIMISERS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.slow
def test_each_unit_plays_the_optimiser_alone_on_its_waking_rounds_or_it_is_refused(name, x64):
    rule = made(name)
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            dg.per_unit(rule)
        return
    tx, params, step = dg.per_unit(rule), {"kernel": W}, jax.jit(rule.update)

    def one_round(carry, seen):
        updates, state = tx.update({"kernel": seen[0]}, carry[1], carry[0], awake={"": seen[1]})
        return (optax.apply_updates(carry[0], updates), state), None

    play = jax.jit(lambda: jax.lax.scan(one_round, (params, tx.init(params)), (GRADS, AWAKE)))
    expected = W.copy()
    for unit, state in enumerate(map(jax.jit(rule.init), W.T)):
        for g in GRADS[AWAKE[:, unit], :, unit]:
            update, state = step(g, state, expected[:, unit].copy())
            expected[:, unit] += update
    assert (expected != W).any(axis=0).all()
    np.testing.assert_allclose(play()[0][0]["kernel"] - W, expected - W, rtol=1e-5, atol=1e-12)


def by_rank(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def but_for(name):
    return lambda params: jax.tree.map_with_path(lambda at, _: name not in str(at), params)


@pytest.mark.parametrize(
    "rule",
    [
        optax.adamw(0.1, mask=by_rank),
        optax.adamw(0.1, mask=but_for("bias")),
        optax.adamw(0.1, mask=but_for("norm")),
        optax.chain(optax.add_decayed_weights(0.1, by_rank), dg.players.ogd(0.1)),
        optax.chain(optax.contrib.muon(0.1), dg.players.project(dg.Box(1.0))),
        optax.chain(optax.centralize(), optax.sgd(0.1)),
        optax.inject_hyperparams(optax.contrib.galore, ["rank", "update_proj_gap"])(0.1, rank=1),
    ],
)
def test_a_rule_that_chooses_by_shape_or_name_is_refused(rule):
    params = {"dense": {"kernel": W, "bias": W[0]}, "norm": W[0]}
    with pytest.raises(ValueError, match=r"shape or their name.*dg\.whole"):
        jax.eval_shape(dg.per_unit(rule).init, params)


@pytest.mark.parametrize(
    "rule",
    [
        optax.flatten(optax.contrib.galore(0.1)),
        optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(0.1)),
        optax.apply_if_finite(optax.adam(0.1), 3),
        optax.adam(
            optax.sgdr_schedule(
                [dict(init_value=0, peak_value=1, warmup_steps=2, decay_steps=5)] * 2
            )
        ),
        optax.sgd(lambda count: 0.1 * (count % 7)),
        optax.stateless(lambda g, w: -g / jnp.linalg.norm(g, 1)),
    ],
)
def test_a_rule_that_suits_a_vector_is_not_refused(rule):
    tx, params = dg.per_unit(rule), {"kernel": W}
    state = jax.eval_shape(tx.init, params)
    assert jax.eval_shape(tx.update, params, state, params)[0]["kernel"].shape == W.shape


@pytest.mark.parametrize(
    "rule",
    [
        optax.MultiSteps(optax.sgd(0.1), 2),
        optax.MultiSteps(dg.players.ogd(0.1), 500).gradient_transformation(),
        optax.chain(optax.apply_every(4), optax.sgd(0.1)),
    ],
)
def test_a_rule_that_saves_gradients_up_is_refused(rule):
    with pytest.raises(ValueError, match=r"saves gradients up.*dg\.whole\(optax\.MultiSteps"):
        dg.per_unit(rule)


def test_it_is_refused_for_a_layer_and_with_a_traced_rate_too():
    with pytest.raises(ValueError, match="saves gradients up"):
        dg.per_layer(optax.MultiSteps(optax.sgd(0.1), 2))
    with pytest.raises(ValueError, match="saves gradients up"):
        jax.eval_shape(lambda rate: dg.per_unit(optax.MultiSteps(optax.sgd(rate), 2)), 0.1)


@pytest.mark.parametrize("wrap", [dg.whole, lambda tx: tx], ids=["whole", "bare"])
def test_the_advised_multi_steps_moves_a_unit_that_sleeps_in_the_last_part(wrap):
    layer = dg.Layer(nn.Dense(2, use_bias=False), [dg.gates.relu()])
    player = wrap(optax.MultiSteps(dg.per_unit(optax.sgd(1.0)), 2))
    game = dg.Game(layer, lambda outputs, y: outputs.sum(axis=1), player)
    x, first = jnp.array([[[1.0]], [[-3.0]]]), {"kernel": jnp.array([[1.0, -1.0]])}
    state, _ = jax.jit(lambda: game.play(game.init(jax.random.key(0), x[0], first), (x, x)))()
    assert state.params["kernel"].tolist() == [[1 - 1 / 2, -1 + 3 / 2]]


@pytest.mark.parametrize("link", ["player", "ledger"])
def test_multi_steps_does_not_reuse_an_update_that_was_traced_outside_it(link):
    table = jnp.ones((2, 1))
    reading = dg.read(lambda table, row: table[row].sum(), table, np.array([0]))
    tx = dg.per_unit(optax.sgd(1.0), layout=reading)
    tx = tx if link == "player" else dg.track_regret(layout=reading)
    jitted = tx._replace(update=jax.jit(tx.update))

    def last_round(tx):
        state = tx.init(table)
        for row in np.array([[0], [1]]):
            _, grads, seen = reading.observe(table, row)
            updates, state = tx.update(grads, state, params=table, seen=seen)
        return (updates if link == "player" else dg.waking_regret(state)[""]).ravel().tolist()

    outside, inside = ([0, -1], [-0.5, -0.5]) if link == "player" else ([2, 2], [1, 1])
    assert last_round(jitted) == outside
    assert last_round(optax.MultiSteps(jitted, 2)) == inside


def test_the_advised_whole_adamw_decays_the_kernel_alone():
    tx = dg.per_unit(dg.whole(optax.adamw(0.5, weight_decay=0.5, mask=by_rank)))
    params = {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)}
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    assert (updates["kernel"].item(), updates["bias"].item()) == (-0.25, 0)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_round_that_is_not_finite_is_left_out_of_every_sum_and_counted(bad):
    trackers = dg.track_regret(), dg.track_linear_regret(), dg.track_maps([jnp.negative])
    tx = optax.chain(*trackers, optax.apply_if_finite(optax.sgd(0.1), 5))

    def one_round(carry, g):
        updates, state = tx.update({"a": {"kernel": g}, "b": g[0]}, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params, spoilt = {"a": {"kernel": W}, "b": W[0]}, GRADS.copy()
    spoilt[2, 3, 1] = bad
    state = jax.jit(lambda: jax.lax.scan(one_round, (params, tx.init(params)), spoilt))()[0][1]
    kept = np.delete(GRADS, 2, axis=0)
    plays = W - 0.1 * (np.cumsum(kept, axis=0) - kept)
    played = np.sum(kept * plays, axis=(0, 1))
    regret = (played + np.abs(kept.sum(axis=0)).sum(axis=0)) / 5
    np.testing.assert_allclose(dg.waking_regret(state, dg.Box(1.0))["a"], regret, rtol=1e-5)
    np.testing.assert_allclose(dg.map_regret(state)["a"], 2 * played / 5, rtol=1e-4)
    assert np.isfinite(dg.linear_regret(state)["a"]).all()
    assert dg.skipped_rounds(state) == 1
