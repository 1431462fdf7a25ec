"""NProp with nothing to tune: its steps against a NumPy loop, its balls, and any first weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import lab
from tests.reading import zoo

ROUNDS = 16
SHAPES = {"table": (6, 4), "gain": (4,), "a": (4, 4), "b": (4, 4), "head": (4, 3)}
# Each layer's radius and step, as multiples of its size.
BALLS = {"table": (8, 6), "gain": (8, 0.3), "a": (1, 1), "b": (1, 1), "head": (8, 3)}


def loss(w, tokens):
    x = w["table"][tokens] * w["gain"]
    hidden = jnp.tanh(x @ w["a"])
    logits = jnp.tanh(x + hidden @ w["b"]) @ w["head"]
    return -jnp.mean(jax.nn.log_softmax(logits)[jnp.arange(8), tokens % 3]), {"a": x, "b": hidden}


def by_unit(name, values):
    """A column for each unit. It undoes itself, but for the gain's shape."""
    return values.T if name == "table" else values.reshape(4, -1)


def whitened_sign(momentum, x):
    values, vectors = np.linalg.eigh(x.T @ x / np.sum(x * x) * 4 + 0.1 * np.eye(4))
    root = vectors / np.sqrt(values) @ vectors.T
    u, s, vt = np.linalg.svd(root @ momentum)
    s = s / (np.linalg.norm(s) + 1e-12)
    for _ in range(3):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    step = root @ (u * s) @ vt
    return 2 * step / np.maximum(np.linalg.norm(step, axis=0), 1e-100)


def by_hand(first, batches):
    """The last weights, and each unit's regret in its ball."""
    slopes, w = jax.jit(jax.grad(loss, has_aux=True)), dict(first)
    m, v, sums, played, woke = (dict.fromkeys(SHAPES, 0) for _ in range(5))
    norms = {name: np.linalg.norm(by_unit(name, first[name]), axis=0) for name in SHAPES}
    size = {n: max(np.sqrt(np.mean(norms[n] ** 2)), 2 if n == "gain" else 1) for n in SHAPES}
    radius = {name: max(BALLS[name][0] * size[name], norms[name].max()) for name in SHAPES}
    pace, evidence, sample = 1e-4, 0, None
    for t, tokens in enumerate(batches):
        grads, inputs = jax.device_get(slopes(w, tokens))
        sample = sample or inputs  # the next refresh is after the last round
        back = sum(np.vdot(grads[name], first[name] - w[name]) for name in SHAPES)
        evidence = 0.9 * evidence + back
        pace = min(pace * (3 if min(back, evidence) >= 0 else 1), 0.05)
        stride = pace / 0.05 * min((1 - t / ROUNDS) / ROUNDS**0.5, 0.05)
        for name in SHAPES:
            g, old = by_unit(name, grads[name]), by_unit(name, w[name])
            awake = np.isin(range(6), tokens) if name == "table" else np.ones(g.shape[1], bool)
            sums[name], woke[name] = sums[name] + g, woke[name] + awake
            played[name] = played[name] + np.sum(g * old, axis=0)
            if name in sample:
                m[name] = 0.7 * m[name] + g
                direction = whitened_sign(g + 0.7 * m[name], sample[name])
            else:
                b1 = 0 if name == "table" else 0.7
                m[name], v[name] = b1 * m[name] + (1 - b1) * g, 0.95 * v[name] + 0.05 * g * g
                scale = np.sqrt(v[name] / (1 - 0.95 ** (t + 1))) + 1e-8
                direction = m[name] / (1 - b1 ** (t + 1)) / scale
            new = old - stride * BALLS[name][1] * size[name] * direction / 2
            new /= np.maximum(np.linalg.norm(new, axis=0) / radius[name], 1)
            w[name] = by_unit(name, np.where(awake, new, old)).reshape(SHAPES[name])
    best = {name: radius[name] * np.linalg.norm(sums[name], axis=0) for name in SHAPES}
    return w, {name: (played[name] + best[name]) / np.maximum(woke[name], 1) for name in SHAPES}


def test_steps_and_regrets_match_a_numpy_loop_and_it_stands_still_after_its_rounds(x64):
    rng = np.random.default_rng(0)
    first = {name: 0.6 * rng.normal(size=shape) for name, shape in SHAPES.items()}
    first["b"], batches = np.zeros((4, 4)), rng.integers(5, size=(ROUNDS, 8))
    reading = dg.read(loss, first, batches[0], has_aux=True)
    tx = optax.chain(dg.track_regret(layout=reading), dg.nprop_optimiser(reading, rounds=ROUNDS))

    @jax.jit
    def step(w, state, tokens):
        _, grads, seen = reading.observe(w, tokens)
        updates, state = tx.update(grads, state, w, seen=seen)
        return optax.apply_updates(w, updates), state

    w, state = first, tx.init(first)
    for tokens in batches:
        w, state = step(w, state, tokens)
    (expected, regrets), found = by_hand(first, batches), dg.waking_regret(state)
    later = step(w, state, batches[0])[0]
    for name in SHAPES:
        np.testing.assert_allclose(w[name], expected[name], atol=1e-7, err_msg=name)
        np.testing.assert_allclose(found[name], regrets[name], atol=1e-7, err_msg=name)
        np.testing.assert_allclose(later[name], w[name], atol=1e-15)
    np.testing.assert_array_equal(w["table"][5], first["table"][5])  # it never woke
    assert np.linalg.norm(w["a"] - first["a"]) > 0.3


@pytest.mark.slow
def test_fresh_zero_and_trained_weights_all_end_well_and_inside_their_balls(monkeypatch):
    model = nn.Sequential(
        [nn.Dense(16), nn.relu, nn.Dense(16), nn.relu, nn.Dense(16), nn.relu, nn.Dense(1)]
    )
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 400, 32, 4)).astype(np.float32)
    y = np.sin(2 * x[..., 0]) * x[..., 1]

    def trained(rounds, params, part):
        game = dg.Game(model, dg.errors.squared, lambda r: dg.nprop_optimiser(r, rounds=rounds))

        def play(w):
            start = game.init(jax.random.key(0), x[0, 0], w)
            return game.play(start, (x[part, :rounds], y[part, :rounds]))[0]

        return game, jax.jit(jax.vmap(play))(params)

    def losses(states):
        outputs = jax.vmap(lambda w: model.apply({"params": w}, x[1, 300:]))(states.params)
        return np.mean((outputs[..., 0] - y[1, 300:]) ** 2, axis=(1, 2))

    fresh = model.init(jax.random.key(1), x[0, 0])["params"]
    zero_head = fresh | {"layers_6": jax.tree.map(jnp.zeros_like, fresh["layers_6"])}
    game, states = trained(400, jax.tree.map(lambda *w: jnp.stack(w), fresh, zero_head), 0)
    assert (losses(states) < y.var() / 8).all()
    # The full step from the first round would throw away far more of what was learnt.
    harm = losses(trained(20, states.params, 1)[1]) - losses(states)
    monkeypatch.setattr("deepgames.players.balls.FIRST_PACE", 1.0)
    full_harm = losses(trained(20, states.params, 1)[1]) - losses(states)
    assert (harm < full_harm / 5).all() and (harm < y.var() / 100).all()
    one = jax.tree.map(lambda values: values[1], states)
    sets, weights = game.action_sets(one), game.roster(one).split(one.params)
    assert all(np.linalg.norm(weights[n], axis=0).max() <= sets[n].radius * 1.00001 for n in sets)
    for name, regret in dg.waking_regret(one, sets).items():
        np.testing.assert_allclose(dg.waking_regret(states)[name][1], regret, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:NProp")
@pytest.mark.parametrize("name", ["equinox_convnet", "gru", "gathered_experts"])
def test_it_lowers_the_loss_of_other_peoples_models(name):
    case = zoo.ZOO[name]()
    reading = dg.read(case.loss, case.params, *case.args)
    tx = dg.nprop_optimiser(reading, rounds=30)

    def play(carry, _):
        value, grads, seen = reading.observe(carry[0], *case.args)
        updates, state = tx.update(grads, carry[1], carry[0], seen=seen)
        return (optax.apply_updates(carry[0], updates), state), value

    losses = jax.lax.scan(play, (case.params, tx.init(case.params)), length=30)[1]
    assert losses[-1] < losses[0] - 0.3 * abs(losses[0])


@pytest.mark.slow
def test_a_config_with_no_rate_is_untuned_and_can_be_certified_but_not_extended(tmp_path):
    config = {
        "network": [{"dense": 8, "gates": ["relu"]}, {"dense": "outputs"}],
        "player": "nprop_optimiser",
        "train": {"rounds": 60, "batch_size": 32},
    }
    run = lab.run(config, out=tmp_path / "run")
    assert run.summary["validation_error"] < 0.2
    with pytest.raises(lab.BadInput, match="player.rounds was 60"):
        lab.resume(run.folder, {"train.rounds": 80})
    lab.certify(run.folder)


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"rounds": 0}, "rounds must be a whole number"),
        ({"rounds": 9, "learning_rate": 0.1}, "takes no learning_rate"),
        ({"rounds": 9, "weight_decay": 0.1}, "takes no weight_decay"),
    ],
)
def test_bad_input(given, fault):
    weights = {name: np.ones(shape) for name, shape in SHAPES.items()}
    with pytest.raises(ValueError, match=fault):
        dg.nprop_optimiser(dg.read(loss, weights, np.arange(8), has_aux=True), **given)


def test_regret_is_judged_in_a_ball_that_holds_a_frozen_bias_too():
    def biased(w, x):
        return jnp.sum(jnp.tanh(x @ w["a"] + w["bias"]) @ w["head"])

    w, x = {"a": jnp.eye(2) / 2, "bias": jnp.full(2, 2.0), "head": jnp.ones((2, 1))}, jnp.eye(2)
    reading = dg.read(biased, w, x)
    rules = {True: dg.nprop_optimiser(reading, rounds=20), False: optax.set_to_zero()}
    player = optax.partition(rules, {"a": True, "bias": False, "head": True})
    tx = optax.chain(dg.track_regret(layout=reading), player)

    @jax.jit
    def first_round(w):
        _, grads, seen = reading.observe(w, x)
        return grads, dg.waking_regret(tx.update(grads, tx.init(w), w, seen=seen)[1])["a"]

    grads, regret = first_round(w)
    g, played = (np.vstack([tree["a"], tree["bias"]]) for tree in (grads, w))
    expected = (g * played).sum(0) + np.hypot(0.5, 2) * np.linalg.norm(g, axis=0)
    np.testing.assert_allclose(regret, expected, rtol=1e-5)


def test_gradients_may_be_of_a_wider_type_than_some_weights():
    def chained(w, x):
        return jnp.sum(jnp.tanh(jnp.tanh(x @ w["a"]) @ w["b"]) @ w["head"])

    w = {"a": jnp.eye(2, dtype=jnp.bfloat16), "b": jnp.eye(2), "head": jnp.ones((2, 1))}
    reading = dg.read(chained, w, x := jnp.eye(2))
    tx = dg.nprop_optimiser(reading, rounds=20)

    @jax.jit
    def evidence(w):
        _, grads, seen = reading.observe(w, x)
        wide, first = optax.tree.cast(grads, jnp.float32), optax.tree.scale(2, w)
        found = tx.update(wide, tx.init(first), w, seen=seen)[1].pace.evidence
        return found, optax.tree.vdot(wide, w)

    np.testing.assert_allclose(*evidence(w), rtol=1e-5)
