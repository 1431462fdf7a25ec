"""Teams, against loops in NumPy with gradients worked out by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import players as p

KEY, RATES, RADIUS = jax.random.key(0), {"critic": 0.3, "maker": 0.1}, 1.5


def losses(params, batch, key):
    """Not zero-sum, so a team that followed the other's loss would be seen to."""
    (z, real), critic, maker = batch, params["critic"], params["maker"]
    fake = jax.nn.relu(z @ maker["hidden"]) @ maker["out"]

    def score(x):
        return jax.nn.relu(x @ critic["hidden"]) @ critic["out"]

    return {"critic": jnp.sum(score(fake) - score(real)), "maker": jnp.sum((score(fake) - 1) ** 2)}


def by_hand(w, z, real, team):
    """The team's loss, and for each of its layers the gradient and who is awake."""
    (a, b), (c, d) = ([w[t]["hidden"], w[t]["out"]] for t in ("maker", "critic"))
    h = np.maximum(z @ a, 0)
    fake = h @ b
    on_fake, on_real = np.maximum(fake @ c, 0), np.maximum(real @ c, 0)
    if team == "critic":
        grad = (fake.T @ (on_fake > 0) - real.T @ (on_real > 0)) * d.T
        woke = ((on_fake > 0) | (on_real > 0)).any(0)
        out = (on_fake - on_real).sum(0)[:, None], np.ones(1, bool)
        return ((on_fake - on_real) @ d).sum(), {"hidden": (grad, woke), "out": out}
    miss = on_fake @ d - 1
    back = (2 * miss @ d.T * (on_fake > 0)) @ c.T
    hidden = z.T @ (back @ b.T * (h > 0)), (h > 0).any(0)
    return (miss**2).sum(), {"hidden": hidden, "out": (h.T @ back, np.ones(2, bool))}


def start(rounds=1):
    rng = np.random.default_rng(0)
    shapes = {"critic": [(2, 4), (4, 1)], "maker": [(3, 5), (5, 2)]}
    params = {
        team: {"hidden": rng.uniform(-0.6, 0.6, hidden), "out": rng.uniform(-0.6, 0.6, out)}
        for team, (hidden, out) in shapes.items()
    }
    return params, (rng.normal(size=(rounds, 2, 3)), rng.normal(size=(rounds, 2, 2)))


def first(batches):
    return jax.tree.map(lambda values: values[0], batches)


def assert_close(found, expected, atol=1e-9):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), found, expected)


@pytest.mark.parametrize(
    ("in_turn", "steps"),
    [
        (False, 1),
        (["maker", "critic"], 3),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(True, 1), (False, 2)]),
    ],
)
def test_teams_match_a_loop_in_their_weights_losses_sleep_and_regret(in_turn, steps, x64):
    w, batches = start(rounds := 12)
    players = {team: p.ogd_sqrt(rate) for team, rate in RATES.items()}
    game = dg.Game.from_losses(
        losses, players, dg.L2Ball(RADIUS), in_turn, steps={"critic": steps}, average=True
    )
    state, metrics = game.play(jax.jit(game.init)(KEY, first(batches), w), batches)

    sums, past = {}, []  # each layer's waking rounds, Σ g and Σ <g, w>
    for t, (z, real) in enumerate(zip(*batches, strict=True)):
        past.append(w)
        for team in in_turn if isinstance(in_turn, list) else ["critic", "maker"]:
            for step in range(steps if team == "critic" else 1):
                loss, layers = by_hand(
                    (w if in_turn else past[-1]) | {team: w[team]}, z, real, team
                )
                assert step or metrics["loss"][team][t] == pytest.approx(loss, abs=1e-9)
                for name, (g, woke) in layers.items():
                    clock, total, played = sums.get(f"{team}/{name}", (0, 0, 0))
                    old, clock = w[team][name], clock + woke
                    sums[f"{team}/{name}"] = clock, total + g, played + (g * old).sum(0)
                    new = old - RATES[team] * g / np.sqrt(np.maximum(clock, 1))
                    new /= np.maximum(np.linalg.norm(new, axis=0) / RADIUS, 1)
                    w = w | {team: w[team] | {name: new}}

    assert_close(state.params, w)
    assert_close(game.average(state), jax.tree.map(lambda *each: np.mean(each, 0), *past))
    regrets, table = jax.jit(lambda s: (dg.waking_regret(s), dg.standings(game, s)))(state)
    assert regrets.keys() == sums.keys()
    for name, (clock, total, played) in sums.items():
        assert_close(regrets[name], (played + RADIUS * np.linalg.norm(total, axis=0)) / clock)
        turns = rounds * (steps if "critic" in name else 1)
        assert_close(table[name]["wake_rate"], clock / turns, 1e-6)
    assert sums["maker/hidden"][0].min() < rounds, "some unit slept"


def bilinear(w, batch, key):
    return {"x": jnp.sum(w["x"] * w["y"]), "y": -jnp.sum(w["x"] * w["y"])}


def test_optimism_converges_where_descent_spirals_out_and_rates_can_be_vmapped():
    def distance(player, rate):
        game = dg.Game.from_losses(bilinear, player(rate))
        state = game.init(KEY, None, {"x": jnp.ones(1), "y": jnp.zeros(1)})
        return optax.tree.norm(jax.lax.scan(game.step, state, length=200)[0].params)

    rates = jnp.array([0.1, 0.3])
    spiral = jax.jit(jax.vmap(lambda rate: distance(p.ogd, rate)))(rates)
    np.testing.assert_allclose(spiral, (1 + rates**2) ** 100, rtol=1e-3)
    assert jax.jit(lambda: distance(p.optimistic_ogd, 0.3))() < 1e-3


def test_a_whole_player_and_a_reading_are_one_teams_and_step_is_move_after_observe():
    (w, batches), read = start(), []

    def reader(reading):
        read.append(list(reading.roster))
        return {"maker/out": optax.set_to_zero(), "*": p.chain(p.ogd(0.1), p.average())}

    clipped = dg.whole(optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0), p.average()))
    game = dg.Game.from_losses(losses, {"critic": clipped, "maker": reader}, in_turn=True)

    @jax.jit
    def both(w, batch):
        state = game.init(KEY, batch, w)
        after = game.step(state, batch)[0]
        halves = game.move(state, game.observe(state, batch))
        return after.params, halves.params, p.average_play(after, after.params)

    after, halves, average = both(w, first(batches))
    assert read[0] == ["maker/hidden", "maker/out"]
    moved = jax.tree.map(np.subtract, after, w)
    assert optax.tree.norm(moved["critic"]) == pytest.approx(0.01, rel=1e-3)
    assert abs(moved["maker"]["out"]).max() < 1e-7 < abs(moved["maker"]["hidden"]).max()
    assert_close(halves, after, 1e-6)
    assert_close(average, w, 1e-6)


@pytest.mark.slow
def test_teams_share_a_rounds_key_and_each_further_step_has_its_own():
    def noisy(w, batch, key):
        return {team: jax.random.normal(key, (3,)) @ w[team] for team in w}

    def keep(grads, kept, _):
        return grads, jnp.roll(kept, 1).at[0].set(jax.tree.leaves(grads)[0][0])

    recorder = dg.whole(optax.GradientTransformation(lambda _: jnp.zeros(6), keep))
    game = dg.Game.from_losses(noisy, recorder, steps={"c": 3})
    state = jax.jit(game.init)(KEY, None, dict.fromkeys("abc", jnp.zeros(3)))
    state, _ = jax.lax.scan(game.step, state, length=2)
    a, b, c = (np.asarray(state.links[team].links["players"]) for team in "abc")
    np.testing.assert_array_equal(a, b)
    assert len({*a[:2], *c}) == 8


@pytest.mark.slow
def test_nprop_at_a_traced_rate_and_an_average_of_any_function_of_the_weights():
    w, batches = start(3)

    @jax.jit
    def play(rate):
        player = functools.partial(dg.nprop_optimiser, learning_rate=rate)
        game = dg.Game.from_losses(losses, player, average=lambda w: w["maker"]["out"] ** 2)

        def step(state, batch):
            return game.step(state, batch)[0], state.params["maker"]["out"]

        state, past = jax.lax.scan(step, game.init(KEY, first(batches), w), batches)
        return state, past, game.average(state)

    state, past, average = play(0.01)
    assert_close(average, np.mean(past**2, axis=0), 1e-6)
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: (abs(a - b) > 1e-4).any(), state.params, w))
    )


def test_a_critic_with_a_gradient_penalty_keeps_its_units():
    def penalised(w, x):
        def score(x):
            return jnp.sum(jax.nn.relu(x @ w["a"]["kernel"] + w["a"]["bias"]) @ w["out"])

        return jnp.mean(jax.grad(score)(x) ** 2) + score(x) - score(2 * x)

    w = {"a": {"kernel": np.ones((2, 8)), "bias": np.ones(8)}, "out": np.ones((8, 1))}
    layers = dg.read(penalised, w, np.ones((4, 2))).roster
    found = {name: (layer.units, layer.size, layer.role) for name, layer in layers.items()}
    assert found == {"a": (8, 3, "hidden"), "out": (1, 8, "output")}


XY = {"x": np.ones(2), "y": np.ones(2)}


@pytest.mark.parametrize(
    ("function", "params", "options", "message"),
    [
        (lambda *a: bilinear(*a) | {"z": 0.0}, XY, {}, "loss for 'z', which has no weights"),
        (bilinear, XY | {"z": np.ones(1)}, {}, "'z' has weights but no loss"),
        (bilinear, XY | {"z": {}}, {}, "'z' has no weights"),
        (lambda *a: bilinear(*a)["x"], XY, {}, "use Game.from_loss"),
        (lambda w, *_: w, XY, {}, "must be a scalar"),
        (bilinear, None, {}, r"params=\{team"),
        (bilinear, {0: np.ones(1)}, {}, "must be text"),
        (bilinear, XY, {"player": {"x": p.ogd(0.1)}}, "No player for team 'y'"),
        (bilinear, XY, {"within": {"z/out": dg.Box(1.0)}}, "within: Unknown team 'z'"),
        (bilinear, XY, {"steps": {"z": 2}}, "steps: Unknown team 'z'"),
        (bilinear, XY, {"steps": {"x": 0}}, "at least 1"),
        (bilinear, XY, {"in_turn": ["x"]}, "list each of"),
    ],
)
def test_bad_input_is_refused(function, params, options, message):
    with pytest.raises(ValueError, match=message):
        game = dg.Game.from_losses(function, **{"player": p.ogd(0.1)} | options)
        jax.eval_shape(lambda: game.init(KEY, None, params))


@pytest.mark.parametrize(
    "first_layer",
    [
        lambda w, key: jax.random.normal(key, (7, 3)) @ w,
        lambda w, key: jnp.linspace(0, 1, 21).reshape(7, 3) @ w,
        lambda w, key: w[jax.random.randint(key, (7,), 0, 3)],
    ],
    ids=["noise", "grid", "dealt"],
)
def test_a_network_whose_inputs_are_made_inside_the_loss_is_read_as_any_other(first_layer):
    def loss(w, key):
        x = first_layer(w["a"], key)
        for name in "bcd":
            x = jax.nn.relu(x @ w[name]["kernel"] + w[name]["bias"])
        return x.sum()

    sizes = {"b": (4, 5), "c": (5, 6), "d": (6, 2)}
    w = {n: {"kernel": np.ones(size), "bias": np.ones(size[1])} for n, size in sizes.items()}
    layers = dg.read(lambda w: loss(w, KEY), w | {"a": np.ones((3, 4))}).roster
    found = {n: (layer.size - 1, layer.units) for n, layer in layers.items() if n != "a"}
    assert found == sizes
    assert not any(layers[name].why_awake for name in sizes)
