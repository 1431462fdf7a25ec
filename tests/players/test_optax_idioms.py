"""optax's wrappers, around our players, in a user's own loop.

Each is checked against the bare player, driven by hand to do what the wrapper says that it does.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg

RNG = np.random.default_rng(0)
SHAPES = {"table": (8, 4), "a": (4, 4), "a_bias": (4,), "b": (4, 4), "head": (4, 3)}
START = {name: RNG.normal(size=shape).astype("f") for name, shape in SHAPES.items()}
MICRO = np.arange(8).reshape(4, 2)  # each has rows of the table that the others lack


def loss(w, ids):
    hidden = jnp.tanh(w["table"][ids] @ w["a"] + w["a_bias"])
    return jnp.mean((jnp.tanh(hidden @ w["b"]) @ w["head"] - 1) ** 2)


READING = dg.read(loss, START, MICRO[0])
PLAYERS = {
    "nprop": lambda reading, rate=0.02: dg.nprop_optimiser(reading, rate),
    "sleeping": lambda reading, rate=0.02: dg.per_unit({"*": optax.adam(rate)}, layout=reading),
    "muon": lambda reading, rate=0.02: dg.players.muon(reading, rate),
}


def played(tx, batches, reading=READING, start=START):
    def one_round(carry, ids):
        w, state = carry
        _, grads, seen = reading.observe(w, ids)
        updates, state = tx.update(grads, state, w, seen=seen)
        return (optax.apply_updates(w, updates), state), None

    return jax.jit(lambda: jax.lax.scan(one_round, (start, tx.init(start)), batches)[0])()


def assert_close(got, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=1e-6), got, wanted)


@functools.cache
def bare(name):
    return played(PLAYERS[name](READING), MICRO)[0]


EVERYTHING = dict.fromkeys(START, True)
# Set up so that each should change nothing.
NEUTRAL = {
    "chain": lambda tx: optax.chain(optax.clip_by_global_norm(1e9), optax.zero_nans(), tx),
    "named_chain": lambda tx: optax.named_chain(("ours", tx)),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step, **_: step >= 0),
    "conditionally_transform": lambda tx: optax.conditionally_transform(tx, lambda s, **_: s >= 0),
    "with_extra_args_support": optax.with_extra_args_support,
    "masked": lambda tx: optax.masked(tx, EVERYTHING),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
    "apply_every": lambda tx: optax.chain(tx, optax.apply_every(1)),
    "ema": lambda tx: optax.chain(tx, optax.ema(0.0), optax.snapshot("norm", optax.tree.norm)),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", NEUTRAL)
def test_a_wrapper_passes_on_all_that_nprop_needs(wrapper):
    assert_close(played(NEUTRAL[wrapper](PLAYERS["nprop"](READING)), MICRO)[0], bare("nprop"))


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAYERS)
def test_a_rate_can_be_injected(name):
    tx = optax.inject_hyperparams(lambda rate: PLAYERS[name](READING, rate))(rate=0.02)
    assert_close(played(tx, MICRO)[0], bare(name))


ACTIVE = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, lambda step: step + 1),
    "masked": lambda tx: optax.masked(tx, EVERYTHING | {"a": False}),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step, **_: step % 2 == 0),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 0.1),
    "mechanize": lambda tx: optax.contrib.mechanize(tx, s_init=0.1),
    "apply_every": lambda tx: optax.chain(tx, optax.apply_every(2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ACTIVE)
def test_it_does_to_sleeping_descent_what_it_does_to_plain_descent(wrapper):
    """The two are one rule, as a sleeper's gradient is zero."""
    ours, plain = dg.per_unit(optax.sgd(0.1), layout=READING), optax.sgd(0.1)
    assert_close(*(played(ACTIVE[wrapper](tx), MICRO)[0] for tx in (ours, plain)))


def test_one_that_hides_the_layers_or_drops_what_was_seen_is_refused():
    nprop = PLAYERS["nprop"](READING)
    with pytest.raises(ValueError, match="not the weights that were read"):
        played(optax.flatten(nprop), MICRO)
    slow_and_fast, tx = optax.LookaheadParams.init_synced(START), optax.lookahead(nprop, 2, 0.5)
    with pytest.raises(ValueError, match="seen=seen"):
        jax.eval_shape(lambda: tx.update(START, tx.init(slow_and_fast), slow_and_fast))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nprop", "sleeping"])
def test_multi_steps_plays_every_row_that_any_micro_batch_looked_up(name):
    def tracked():
        # With damping this large, it does not matter which inputs NProp has sampled.
        player = PLAYERS[name] if name != "nprop" else lambda r: dg.nprop_optimiser(r, damping=1e6)
        return optax.chain(dg.track_regret(layout=READING), player(READING))

    micro = MICRO[:3]
    w, state = played(optax.MultiSteps(tracked(), 3), np.concatenate([micro, micro]))
    wanted, at_once = played(tracked(), np.stack([micro.ravel()] * 2))
    assert_close((w, dg.waking_regret(state)), (wanted, dg.waking_regret(at_once)))
    assert (w["table"] != START["table"]).any(axis=1).tolist() == [True] * 6 + [False] * 2


def test_a_link_before_the_player_still_cannot_move_a_sleeper():
    tx = optax.chain(optax.add_decayed_weights(0.1), PLAYERS["sleeping"](READING))
    np.testing.assert_array_equal(played(tx, MICRO[:1])[0]["table"][2:], START["table"][2:])


def test_multi_steps_is_refused_where_the_last_batchs_inputs_would_be_wrong():
    rule = optax.GradientTransformationExtraArgs(
        lambda w: (), lambda g, state, w, *, input_moments: (-input_moments @ g, state)
    )
    tx = dg.per_unit({"*": optax.sgd(0.1), "dense": dg.per_layer(rule)}, layout=READING)
    with pytest.raises(ValueError, match="only those of the last batch.*merge_seen"):
        played(optax.MultiSteps(tx, 2), MICRO)


@pytest.mark.parametrize("name", PLAYERS)
@pytest.mark.parametrize(
    "frozen", [["a", "a_bias"], pytest.param(["a_bias", "table"], marks=pytest.mark.slow)]
)
def test_a_frozen_weight_is_as_a_constant_of_the_model(name, frozen):
    labels = {key: "frozen" if key in frozen else "played" for key in START}
    tx = optax.partition({"played": PLAYERS[name](READING), "frozen": optax.set_to_zero()}, labels)
    got = played(tx, MICRO)[0]
    rest = {key: own for key, own in START.items() if key not in frozen}
    reading = dg.read(lambda w, ids: loss(jax.device_put(START) | w, ids), rest, MICRO[0])
    assert_close(got, START | played(PLAYERS[name](reading), MICRO, reading, rest)[0])
    assert all(np.array_equal(got[key], START[key]) == (key in frozen) for key in START)


@pytest.mark.slow
@pytest.mark.parametrize("player", [dg.nprop_optimiser, dg.players.soap, dg.players.adamw])
def test_biases_alone_can_be_played(player):
    mask = {key: key != "a_bias" for key in START}
    got = played(optax.selective_transform(player(READING), freeze_mask=mask), MICRO)[0]
    assert {key: np.array_equal(got[key], START[key]) for key in START} == mask


@pytest.mark.slow
def test_what_a_scan_saw_merges_into_what_one_pass_sees():
    needs, weights = ["inputs", "deltas", "delta_moments"], np.array([1.0, 3, 0, 2])

    def weighted(w, micro):
        return sum(share * loss(w, ids) for share, ids in zip(weights / 6, micro, strict=True))

    wanted = dg.read(weighted, START, MICRO).observe(START, MICRO, needs=needs)[2]
    parts = jax.lax.map(lambda ids: READING.observe(START, ids, needs=needs)[2], MICRO)
    assert_close(dg.merge_seen(parts, weights), wanted)
    with pytest.raises(ValueError, match="on a first axis"):
        dg.merge_seen(wanted)


def test_layers_can_be_named_by_patterns():
    rates = {"*": 1.0, "dense": 2.0, "?": 3.0, "b": 4.0}
    tx = dg.per_unit({key: optax.sgd(rate) for key, rate in rates.items()}, layout=READING)
    ones = jax.tree.map(np.ones_like, START)
    updates = jax.jit(lambda: tx.update(ones, tx.init(START), START, awake={})[0])()
    found = {name: -float(own.mean()) for name, own in updates.items()}
    assert found == {"table": 1, "head": 2, "a": 3, "a_bias": 3, "b": 4}
    with pytest.raises(ValueError, match=r"'\*lora\*' matches none"):
        dg.start_within(START, {"*lora*": dg.Box(1.0)})
    with pytest.raises(ValueError, match=r"both '\*d' and 'h\*' match layer 'head'"):
        dg.start_within(START, {"*d": dg.Box(1.0), "h*": dg.Box(2.0)})
