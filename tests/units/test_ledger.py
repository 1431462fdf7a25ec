import jax
import numpy as np
import optax
import pytest

import deepgames as dg

RNG = np.random.default_rng(0)
WEIGHTS, GRADS = RNG.normal(size=(2, 12, 3, 4)).astype(np.float32)
AWAKE = (RNG.random((12, 4)) < 0.6) & [True, True, True, False]


class Segment:
    """A user's own set: the multiples of (1, ..., 1) from -1 to 1."""

    def project(self, w):
        return w.mean().clip(-1, 1) + 0 * w

    def support(self, v):
        return abs(v.sum())

    def diameter(self, d):
        return 2 * d**0.5


SETS = {
    "l2": (dg.L2Ball(2.0), lambda total, _: -2 * np.linalg.norm(total)),
    "l1": (dg.L1Ball(2.0), lambda total, _: -2 * np.abs(total).max()),
    "box": (dg.Box(2.0), lambda total, _: -2 * np.abs(total).sum()),
    "simplex": (dg.Simplex(), lambda total, _: total.min()),
    "own": (Segment(), lambda total, _: -abs(total.sum())),
    "none": (None, lambda total, reach: -reach * np.linalg.norm(total)),
}


def tree(matrix, names="a"):
    return {name: {"kernel": matrix[..., :-1, :], "bias": matrix[..., -1, :]} for name in names}


def play(tx, weights, grads, awake=None):
    def step(state, given):
        updates, state = tx.update(given[1], state, given[0], awake=given[2])
        return state, updates

    first = jax.tree.map(lambda values: values[0], weights)
    return jax.jit(lambda *given: jax.lax.scan(step, tx.init(first), given))(weights, grads, awake)


def by_hand(least_loss):
    regrets = []
    for unit in range(4):
        played, total, reach, rounds = 0.0, np.zeros(3), 0.0, 0
        for t in np.flatnonzero(AWAKE[:, unit]):
            w, g = WEIGHTS[t, :, unit].astype(float), GRADS[t, :, unit].astype(float)
            played, total, rounds = played + g @ w, total + g, rounds + 1
            reach = max(reach, np.linalg.norm(w))
        regrets.append((played - least_loss(total, reach)) / rounds if rounds else 0)
    return regrets


@pytest.fixture(scope="module")
def played():
    return play(dg.track_regret(), tree(WEIGHTS), tree(GRADS), {"a": AWAKE})


@pytest.mark.parametrize("name", SETS)
def test_regret_follows_its_definition(name, played):
    within, least_loss = SETS[name]
    found = jax.jit(lambda state: dg.waking_regret(state, within))(played[0])
    np.testing.assert_allclose(found["a"], by_hand(least_loss), rtol=1e-5)


def test_gradients_pass_through_unchanged(played):
    jax.tree.map(np.testing.assert_array_equal, played[1], tree(GRADS))


def test_the_ledgers_of_a_partition_are_merged():
    chains = {name: optax.chain(dg.track_regret(), optax.sgd(0.1)) for name in "ab"}
    tx = optax.partition(chains, {"a": "a", "b": "b"})
    state, _ = play(tx, tree(WEIGHTS, "ab"), tree(GRADS * AWAKE[:, None], "ab"))
    found = jax.jit(lambda s: dg.waking_regret(s, {"a": SETS["l1"][0]}))(state)
    np.testing.assert_allclose(found["a"], by_hand(SETS["l1"][1]), rtol=1e-5)
    np.testing.assert_allclose(found["b"], by_hand(SETS["none"][1]), rtol=1e-5)


def test_a_partition_takes_the_whole_alarm():
    chains = {name: optax.chain(dg.track_regret(), dg.per_unit(optax.sgd(0.1))) for name in "ab"}
    tx = optax.partition(chains, {"a": "a", "b": "b"})
    state, _ = play(tx, tree(WEIGHTS, "ab"), tree(GRADS, "ab"), {"a": AWAKE, "b": AWAKE})
    found = jax.jit(dg.waking_regret)(state)
    np.testing.assert_allclose([found["a"], found["b"]], [by_hand(SETS["none"][1])] * 2, rtol=1e-5)


def test_float32_sums_hold_over_a_million_rounds():
    tx, w, g = dg.track_regret(), {"w": np.float32([0.9])}, {"w": np.float32([-0.1])}

    @jax.jit
    def regret(w, g):
        state = jax.lax.fori_loop(0, 10**6, lambda _, s: tx.update(g, s, w)[1], tx.init(w))
        return dg.waking_regret(state, dg.Box(1.0))["w"]

    np.testing.assert_allclose(regret(w, g), [0.01], rtol=1e-4)


def test_misuse_is_refused(played):
    with pytest.raises(ValueError, match="no ledger"):
        dg.waking_regret(optax.EmptyState())
    with pytest.raises(ValueError, match="Two ledgers"):
        dg.waking_regret((played[0], played[0]))
    with pytest.raises(ValueError, match="Unknown layer 'b'"):
        dg.waking_regret(played[0], {"b": dg.Simplex()})
    with pytest.raises(ValueError, match="must be an action set"):
        dg.waking_regret(played[0], 10.0)
    with pytest.raises(ValueError, match="needs the weights"):
        dg.track_regret().update(tree(GRADS[0]), played[0])


@pytest.mark.parametrize(
    ("name", "diameter"), [("l1", 4), ("box", 4 * 3**0.5), ("simplex", 2**0.5), ("none", None)]
)
def test_relative_regret_is_total_regret_over_the_no_regret_rate(name, diameter):
    within, least_loss = SETS[name]
    state, _ = play(dg.track_regret(within=within), tree(WEIGHTS), tree(GRADS), {"a": AWAKE})
    diameter = diameter or 2 * (np.linalg.norm(WEIGHTS, axis=1) * AWAKE).max(axis=0)
    rate = diameter * np.sqrt(((GRADS**2).sum(axis=1) * AWAKE).sum(axis=0))
    totals = np.array(by_hand(least_loss)) * AWAKE.sum(axis=0)
    expected = [*(totals[:3] / rate[:3]), 0]  # the last never woke
    np.testing.assert_allclose(dg.relative_regret(state)["a"], expected, rtol=1e-5)
