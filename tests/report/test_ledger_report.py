"""The page of a user's own loop shows what its states hold, and nothing that they do not."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames.report import write_ledger_report
from tests.report.pages import Page, unpacked

PARAMS = {"a": {"kernel": np.array([[1, 0, 2], [0, -1, 0]], np.float32)}}
# [round, weight, unit]. Unit 1 sleeps in the second round, and unit 2 in all.
GRADS = np.array([[[1, 3, 0], [2, 1, 0]], [[2, 0, 0], [-1, 0, 0]], [[0, 1, 0], [4, 1, 0]]], "f")


@pytest.fixture(scope="module")
def states():
    tx = optax.chain(dg.track_regret(within=dg.L2Ball(2.0)), optax.sgd(0.1))
    found, update = [tx.init(PARAMS)], jax.jit(tx.update)
    for grads in GRADS:
        found.append(update({"a": {"kernel": grads}}, found[-1], PARAMS)[1])
    return dict(enumerate(jax.device_get(found)))


@pytest.fixture
def report(tmp_path):
    return lambda states, **more: Page(write_ledger_report(states, tmp_path / "a/b.html", **more))


def test_states_by_round_give_regret_sleep_weights_and_loss(states, report):
    page = report(states, params=PARAMS, losses=[3.0, 2.0, 1.5])
    sums, woke = GRADS.cumsum(axis=0), GRADS.any(axis=1).cumsum(axis=0)
    total = (sums * PARAMS["a"]["kernel"]).sum(axis=1) + 2 * np.linalg.norm(sums, axis=1)
    np.testing.assert_allclose(page.over_time("regret")[1:], total / woke.clip(1), rtol=2e-5)
    assert page.over_time("waking_rounds")[1:].tolist() == woke.tolist()
    np.testing.assert_allclose(page.figure("wake_rate"), [1, 2 / 3, 0], rtol=1e-5)
    weights = unpacked(page.data["units"]["layers"][0]["weights"]["values"])
    assert weights.tolist() == [[1, 0, 0, -1, 2, 0]]
    loss = page.series("Loss")["loss"]
    assert (loss["x"], loss["y"]) == ([1, 2, 3], [3, 2, 1.5])
    assert not {"awake_share", "bound", "gap_upper"} & set(page.data["units"]["figures"])


@pytest.mark.parametrize("kind", [list, tuple, iter])
def test_rounds_are_not_guessed_from_a_sequence(kind, states, report):
    page = report(kind([states[1], states[3]]))
    assert not page.data["units"]["hasRounds"] and "wake_rate" not in page.data["units"]["figures"]
    assert "wake rates are unknown" in page.text and "From 2 saved states" in page.text


def test_a_chains_state_is_one_state_though_it_is_a_tuple(states, report):
    assert "From 1 saved state of" in report(states[3]).text


def test_what_would_mislead_is_refused(states, report):
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), states[1], states[2])
    for given, more, message in [
        ([], {}, "at least one"),
        ([optax.sgd(0.1).init(PARAMS)], {}, "no ledger"),
        ([states[3], states[1]], {}, "in order"),
        ({0: states[1], 1: states[2]}, {}, "number of rounds that it has played"),
        (stack, {}, "stack of several"),
        (states, {"params": PARAMS, "layout": {"a": 0}}, "Give the layout"),
        (states, {"losses": np.ones((3, 2))}, "one number a round"),
    ]:
        with pytest.raises(ValueError, match=message):
            report(given, **more)


@pytest.mark.slow
def test_a_games_states_give_their_own_rounds_order_shares_and_weights(report):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1, name="a")(nn.relu(nn.Dense(3, name="z")(x)))

    game = dg.Game(Model(), dg.errors.squared, dg.players.ogd(0.1, dg.L2Ball(2.0)))
    x, step = jax.random.normal(jax.random.key(0), (5, 2)), jax.jit(game.step)
    states = [jax.jit(game.init)(jax.random.key(1), x)]
    for _ in range(2):
        states.append(step(states[-1], (x, jnp.ones((5, 1))))[0])
    table = jax.jit(lambda state: dg.standings(game, state))(states[-1])
    bare, full = report(states), report(states, game=game)
    for page, keys in [(bare, ["awake_share", "regret"]), (full, ["awake_share", "bound"])]:
        assert [layer["name"] for layer in page.data["units"]["layers"]] == ["z", "a"]
        assert page.data["units"]["history"]["at"] == [0, 1, 2]
        assert page.data["units"]["layers"][0]["weights"]["size"] == 3
        for key in keys:
            expected = np.concatenate([table["z"][key], table["a"][key]])
            np.testing.assert_allclose(page.figure(key), expected, rtol=2e-5)
    assert "bound" not in bare.data["units"]["figures"]
