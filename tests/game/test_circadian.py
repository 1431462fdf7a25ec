"""Games without a network. Equilibria are checked from the payoff arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import players as p

BEATS = np.roll(np.eye(3), 1, axis=0)
ROCK_PAPER_SCISSORS, SHAPLEY = [BEATS - BEATS.T, BEATS.T - BEATS], [BEATS, BEATS.T]
START = {"0": [0.7, 0.2, 0.1], "1": [0.1, 0.6, 0.3]}
MATCHING = p.regret_matching(dg.Simplex())


def play_finite(payoffs, player, rounds):
    game = dg.CircadianGame.finite(payoffs, player)
    state, history = game.play(game.init(START), rounds=rounds)
    return state, [np.asarray(history["actions"][name], float) for name in "01"]


def deviation_gains(payoffs, row, column):
    """For each player, entry (a, b) is its mean gain from playing b whenever it played a."""
    joint = row.T @ column / len(row)
    values = [joint @ payoffs[0].T, joint.T @ payoffs[1]]
    return [value - np.diag(value)[:, None] for value in values]


@pytest.mark.slow
def test_regret_matchings_average_play_approaches_the_equilibrium_of_rock_paper_scissors():
    _, plays = play_finite(ROCK_PAPER_SCISSORS, MATCHING, 100_000)

    def exploitability(rounds):
        row, column = (each[:rounds].mean(0) for each in plays)
        return (ROCK_PAPER_SCISSORS[0] @ column).max() + (row @ ROCK_PAPER_SCISSORS[1]).max()

    assert exploitability(100_000) < min(0.01, exploitability(1000) / 3)
    np.testing.assert_allclose(np.mean(plays, axis=1), 1 / 3, atol=0.01)
    assert abs(plays[0][-1000:] - 1 / 3).max() > 0.2, "the last play goes on cycling"


@pytest.mark.parametrize("swaps", [True, False], ids=["blum_mansour", "regret_matching"])
@pytest.mark.slow
def test_only_blum_mansour_approaches_correlated_equilibrium_in_shapleys_game(swaps):
    state, plays = play_finite(SHAPLEY, p.blum_mansour(MATCHING) if swaps else MATCHING, 100_000)

    def gaps(rounds):
        gains = deviation_gains(SHAPLEY, *(each[:rounds] for each in plays))
        return [g.max(1).sum() for g in gains], [g.sum(0).max() for g in gains]

    (early, _), (swap, external) = gaps(1000), gaps(100_000)
    assert max(external) < 0.01
    assert max(swap) < min(0.01, max(early) / 3) if swaps else max(swap) > 0.1
    np.testing.assert_allclose(np.ravel([*dg.linear_regret(state).values()]), swap, atol=1e-6)
    np.testing.assert_allclose(np.ravel([*dg.waking_regret(state).values()]), external, atol=1e-6)


@pytest.mark.slow
def test_three_players_with_different_numbers_of_moves_get_their_expected_payoffs():
    rng = np.random.default_rng(0)
    payoffs, mixed = rng.normal(size=(3, 2, 3, 4)), [rng.dirichlet([1] * n) for n in (2, 3, 4)]
    game = dg.CircadianGame.finite(payoffs, MATCHING)
    _, metrics = jax.jit(game.step)(game.init(dict(zip("012", mixed, strict=True))))
    expected = -np.einsum("pabc,a,b,c->p", payoffs, *mixed)
    np.testing.assert_allclose([metrics["loss"][name] for name in "012"], expected, atol=1e-6)


def test_a_circadian_game_matches_a_loop_in_which_a_sleeper_keeps_its_own_clock(x64):
    def losses(actions, c):
        a, b = actions["a"], actions["b"]
        return {"a": (a - b - c) ** 2, "b": (b + a) ** 2 + jnp.sqrt(c) * b}  # NaN while b sleeps

    contexts = np.random.default_rng(0).normal(size=60)
    game = dg.CircadianGame(losses, p.ogd_sqrt(0.3), dg.Box(0.8), alarm=lambda _, c: {"b": c > 0})
    state, history = game.play(game.init({"a": 5.0, "b": -0.5}), contexts)
    history = jax.device_get(history)
    w, clocks, total, played = np.array([0.8, -0.5]), np.zeros(2), 0, 0
    for t, c in enumerate(contexts):
        np.testing.assert_allclose([history["actions"][n][t, 0] for n in "ab"], w, atol=1e-12)
        g = np.array([2 * (w[0] - w[1] - c), 2 * w.sum() + np.sqrt(c) if c > 0 else 0])
        clocks, total, played = clocks + [1, c > 0], total + g, played + g * w
        w = np.clip(w - 0.3 * g / np.sqrt(np.maximum(clocks, 1)), -0.8, 0.8)
    regrets = np.ravel([*dg.waking_regret(state).values()])
    np.testing.assert_allclose(regrets, (played + 0.8 * abs(total)) / clocks, atol=1e-12)
    np.testing.assert_array_equal(history["awake"]["b"], contexts > 0)
    np.testing.assert_array_equal(history["loss"]["b"][contexts <= 0], 0)


def test_a_convex_game_reaches_its_nash_equilibrium_with_a_rule_each():
    def cournot(actions, _):
        return {name: -q * (1 - sum(actions.values())) for name, q in actions.items()}

    game = dg.CircadianGame(cournot, {"a": optax.sgd(0.2), "b": p.ogd(0.1)})
    state, _ = game.play(game.init({"a": 0.9, "b": 0.0}), rounds=300)
    np.testing.assert_allclose([*state.params.values()], 1 / 3, atol=1e-5)


def squared(w, x, y):
    return (w @ x - y) ** 2


def test_the_forecaster_learns_only_while_awake_and_from_awake_specialists(x64):
    rng = np.random.default_rng(0)
    xs, ys, present = rng.normal(size=(50, 3)), rng.normal(size=50), rng.random((50, 3)) < 0.7
    forecaster = dg.SleepyForecaster(squared, p.ogd(0.1), alarm=lambda w, x: w @ x > 0)
    w = np.ones(3)
    state, history = forecaster.play(forecaster.init(w), np.where(present, xs, np.nan), ys, present)
    for x, y, loss in zip(xs * present, ys, history["loss"], strict=True):
        assert loss == pytest.approx((w @ x > 0) * (w @ x - y) ** 2)
        w = w - (w @ x > 0) * 0.2 * (w @ x - y) * x
    np.testing.assert_allclose(state.params["forecaster"], w, atol=1e-12)
    assert 10 < history["awake"].sum() < 40


def test_agreeing_specialists_gain_no_regret_while_asleep(x64):
    rng = np.random.default_rng(0)
    xs, present = rng.random((40, 3)), rng.random((40, 3)) < 0.6
    player = p.regret_matching(dg.Simplex(), first_step=0.01)
    forecaster = dg.SleepyForecaster(lambda w, x, _: w @ x, player, abstain="agree")
    state, history = forecaster.play(forecaster.init(np.ones(3) / 3), xs, None, present)
    history, regrets = jax.device_get(history), np.zeros(3)
    for x, on, w, loss in zip(xs, present, history["actions"], history["loss"], strict=True):
        np.testing.assert_allclose(w, (100 / 3 + regrets) / (100 + regrets.sum()), atol=1e-12)
        assert loss == pytest.approx(np.average(x[on], weights=w[on]) if on.any() else 0)
        regrets += on * (float(loss) - x)
    assert dg.waking_regret(state)["forecaster"][0] == pytest.approx(regrets.max() / 40)


def one_round(game, actions):
    return jax.eval_shape(game.step, game.init(actions))


def convex(losses=lambda actions, _: actions, **options):
    return dg.CircadianGame(losses, p.ogd(0.1), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dg.CircadianGame.finite([BEATS], MATCHING), "an axis for each player"),
        (lambda: dg.CircadianGame.finite([], MATCHING), "at least one"),
        (lambda: dg.CircadianGame.finite([BEATS, BEATS * np.nan], MATCHING), "finite numbers"),
        (lambda: dg.CircadianGame.finite(SHAPLEY, p.ogd(0.1, dg.Box(1.0))), "keeps to Box"),
        (lambda: dg.CircadianGame.finite(SHAPLEY, p.nprop(1.0, 1.0)), "wrong norm"),
        (
            lambda: one_round(dg.CircadianGame.finite(SHAPLEY, MATCHING), {"0": [1], "1": [1]}),
            "need actions of shapes",
        ),
        (lambda: one_round(convex(alarm=lambda *_: {"z": True}), {"a": 0}), "Unknown player 'z'"),
        (lambda: one_round(convex(), {"a": [0, 0]}), "one number for each"),
        (lambda: convex().init({"a": {"w": "text"}}), "only numbers"),
        (lambda: convex().init({"a": {}}), "holds no number"),
        (lambda: convex().play(convex().init({"a": 0})), "contexts or rounds"),
        (lambda: dg.SleepyForecaster(squared, p.ogd(0.1), abstain="agree"), "Simplex"),
        (lambda: dg.SleepyForecaster(squared, p.ogd(0.1), abstain="skip"), "'zero' or 'agree'"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_standings_and_regret_in_hindsight_of_a_player_that_sleeps_in_some_rounds():
    targets = np.array([0.9, -5.0, 0.1, 0.5], np.float32)  # it sleeps through the -5
    game = dg.CircadianGame(
        lambda actions, target: {"p": jnp.sum((actions["p"] - target) ** 2)},
        dg.players.ogd(0.25, dg.Box(1.0)),
        alarm=lambda _, target: {"p": target > 0},
    )
    start, plays, woke = game.init({"p": [0.0]}), np.array([0, 0.45, 0.275]), targets[[0, 2, 3]]
    found = dg.hindsight_regret(game, dg.replay(game, start, targets), examples=4)["p"]
    regret = np.mean((plays - woke) ** 2 - (woke.mean() - woke) ** 2)
    assert found.closed and found.lower <= regret <= found.upper
    table = dg.standings(game, game.play(start, targets)[0])["p"]
    g = 2 * (plays - woke)
    assert table["wake_rate"] == table["awake_share"] == 0.75
    assert table["regret"] == pytest.approx((g @ plays + abs(g.sum())) / 3, rel=1e-5)
    assert table["bound"] == pytest.approx((4 / 0.25 + 0.25 * g @ g) / 2 / 3, rel=1e-5)
    forecaster = dg.SleepyForecaster(lambda w, x, y: w @ x, dg.players.ogd(0.1))
    with pytest.raises(ValueError, match="SleepyForecaster. Pass its `game`"):
        dg.standings(forecaster, start)


@pytest.mark.parametrize("in_turn", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_tree_of_weights_plays_as_the_vector_of_its_numbers(in_turn):
    def losses(a, b, c):
        return {"a": jnp.sum((a - c * jnp.arange(5.0)) ** 2) + a[0] * b[0], "b": (b[0] - a[4]) ** 2}

    def of_trees(w, c):
        return losses(jnp.append(w["a"]["b"], w["a"]["w"][0].ravel()), w["b"], c)

    contexts, found = np.linspace(-1, 1, 8, dtype=np.float32), []
    tree = {"b": 0.5, "w": [np.array([[1.0, 2.0], [3.0, 4.0]])]}
    for first, function in [
        (tree, of_trees),
        ([0.5, 1, 2, 3, 4], lambda w, c: losses(w["a"], w["b"], c)),
    ]:
        track = [dg.track_linear_regret()]
        game = dg.CircadianGame(function, p.ogd(0.1), dg.L2Ball(2.0), in_turn=in_turn, track=track)
        state, history = game.play(jax.jit(game.init)({"a": first, "b": 1.0}), contexts)
        figures = jax.jit(lambda s, game=game: (dg.standings(game, s), dg.linear_regret(s)))(state)
        best = dg.true_regret(game, history, contexts)["a"].upper if not in_turn else 0
        found.append(
            np.concatenate([np.ravel(v) for v in jax.tree.leaves((state.params, figures, best))])
        )
        assert isinstance(state.params["a"], dict) == (first is tree)
    np.testing.assert_allclose(*found, rtol=1e-3, atol=1e-6)
