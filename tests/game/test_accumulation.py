"""A round observed in parts, against the same round unsplit, and against NumPy."""

import functools

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg

RNG = np.random.RandomState(0)
X, Y = RNG.normal(size=(6, 3)).astype("f"), RNG.normal(size=(6, 1)).astype("f")
KEY = jax.random.key(0)
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def played(game, batch=(X, Y), mask=None):
    def one_round(batch, mask):
        start = game.init(KEY, X)
        observed = game.observe(start, batch, mask)
        return start, observed, game.move(start, observed)

    return jit(one_round)(batch, mask)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.relu(nn.Dense(8, bias_init=nn.initializers.constant(-1.5))(x))
        self.sow("losses", "activity", hidden.sum(axis=1))
        outputs = nn.Dense(1)(hidden)
        self.sow("losses", "size", jnp.sum(self.variables["params"]["Dense_1"]["kernel"] ** 2))
        return outputs


def asking_for_everything():
    def update(g, state, w, *, awake, inputs, deltas, input_moments, delta_moments):
        return -0.1 * g, state

    return dg.per_layer(optax.GradientTransformationExtraArgs(lambda w: (), update))


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, [1, 1, 0, 1, 0, 0]], ids=["whole", "parts of 2, 1 and 0"])
def test_a_round_in_parts_is_the_unsplit_round(mask):
    mask = None if mask is None else np.array(mask, bool)
    x = X if mask is None else np.where(mask[:, None], X, np.nan)
    options = {"penalty": lambda w: jnp.sum(w * w), "sown_losses": "losses"}
    (_, whole, after), (_, split, after_split) = (
        played(
            dg.Game(Sowing(), dg.errors.squared, asking_for_everything(), accumulate=n, **options),
            (x, Y),
            mask,
        )
        for n in (1, 3)
    )
    assert 0 < whole.awake["Dense_0"].sum() < 8 and whole.seen.deltas and whole.seen.delta_moments
    order = [0, 3, 1, 4, 2, 5]
    inputs, deltas = jax.tree.map(lambda v: v[order,], (whole.seen.inputs, whole.seen.deltas))
    seen = whole.seen._replace(inputs=inputs, deltas=deltas)
    chex.assert_trees_all_close(
        (split.grads, split.metrics, split.seen, after_split.replace(key=0)),
        (whole.grads, whole.metrics, seen, after.replace(key=0)),
        rtol=1e-5,
        atol=1e-6,
    )
    assert split.seen.shares["Dense_1"].item() == 1


def test_a_unit_is_awake_if_it_woke_in_any_part():
    model = nn.Sequential([nn.Dense(3, use_bias=False), nn.relu])
    game = dg.Game(model, dg.errors.squared, optax.sgd(0.1), accumulate=2)
    x = jnp.array([[1.0], [-1.0]])
    params = {"layers_0": {"kernel": jnp.array([[1.0, -1.0, 0.0]])}}
    seen = jit(lambda: game.observe(game.init(KEY, x, params), (x, jnp.ones((2, 3)))).seen)()
    assert seen.awake["layers_0"].tolist() == [True, True, False]
    assert seen.shares["layers_0"].tolist() == [0.5, 0.5, 0]


@pytest.mark.slow
def test_batch_statistics_pass_through_the_parts_that_have_examples():
    model = nn.Sequential([nn.BatchNorm(False, momentum=0.5), nn.Dense(1)])
    game = dg.Game(model, dg.errors.squared, optax.sgd(0.1), accumulate=3)
    _, observed, after = played(game, mask=np.array([1, 0, 1, 1, 0, 1], bool))
    mean = 0.25 * X[[0, 3]].mean(axis=0) + 0.5 * X[[2, 5]].mean(axis=0)
    np.testing.assert_allclose(after.collections["batch_stats"]["layers_0"]["mean"], mean, 1e-5)
    chex.assert_tree_all_finite((observed.grads, after.params))


class Counting(eqx.Module):
    linear: eqx.nn.Linear
    calls: eqx.nn.StateIndex

    def __call__(self, x, state):
        return self.linear(x), state.set(self.calls, state.get(self.calls) + 1)


def test_an_equinox_state_passes_through_the_parts():
    model = Counting(eqx.nn.Linear(3, 1, key=KEY), eqx.nn.StateIndex(jnp.zeros(())))
    start, _, after = played(dg.Game(model, dg.errors.squared, optax.sgd(0.1), accumulate=3))
    assert jax.tree.leaves((start.collections, after.collections)) == [0, 3]


@pytest.mark.slow
def test_a_monitor_learns_from_every_part_and_its_choices_are_in_the_batchs_order():
    def choose(state, context, key):
        arm = context.rule
        return dg.monitors.Choice(arm, jax.nn.one_hot(arm, 2))

    counter = dg.monitors.Monitor(
        lambda arms, features: {"lessons": jnp.zeros(())},
        choose,
        lambda state, context, choice, loss: {"lessons": state["lessons"] + 1},
    )
    layer = dg.Layer(nn.Dense(1), [dg.gates.adaptive_relu(counter)])
    start, observed, after = played(dg.Game(layer, dg.errors.squared, optax.sgd(0.1), accumulate=2))
    (kernel,) = [w for w in jax.tree.leaves(start.params) if w.ndim == 2]
    np.testing.assert_array_equal(observed.metrics["choices"][""][0].arm, X @ kernel > 0)
    assert jax.tree.leaves(after.collections)[0].tolist() == [6]


@pytest.mark.slow
def test_each_part_of_each_round_has_its_own_key():
    def loss(w, one_hot, key):
        return jnp.mean(one_hot @ w) * jax.random.uniform(key)

    game, batch = dg.Game.from_loss(loss, optax.sgd(1.0), accumulate=4), jnp.eye(4)
    state, step, draws = game.init(KEY, batch, jnp.zeros((4, 1))), jit(game.step), []
    for _ in range(2):
        before, state = state.params, step(state, batch)[0]
        draws += (4 * (before - state.params)).ravel().round(4).tolist()
    assert len(set(draws)) == 8 and 0 < min(draws) < max(draws) < 1


@pytest.mark.slow
def test_the_memory_of_activations_falls():
    model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(8), nn.relu, nn.Dense(1)])
    x, y = jnp.zeros((4096, 3)), jnp.zeros((4096, 1))

    def temporary_bytes(parts):
        game = dg.Game(model, dg.errors.squared, optax.sgd(0.1), accumulate=parts)
        step = jit(game.step).lower(jax.eval_shape(game.init, KEY, x), (x, y))
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < temporary_bytes(1) / 5


def test_what_cannot_be_done_in_parts_is_refused():
    game = dg.Game(nn.Dense(1), dg.errors.squared, optax.sgd(0.1), accumulate=4)
    state = jax.eval_shape(game.init, KEY, X)
    with pytest.raises(ValueError, match="accumulate=4 does not divide a batch of 6"):
        game.observe(state, (X, Y))
    with pytest.raises(ValueError, match="moves are for a whole batch"):
        game.observe(state, (X, Y), moves={})
    with pytest.raises(ValueError, match="accumulate must be a whole number"):
        dg.Game(nn.Dense(1), dg.errors.squared, optax.sgd(0.1), accumulate=0)


# Sequences of 1, 9, 0 and 4 real tokens.
REAL = np.arange(10) < np.array([[1], [9], [0], [4]])
TOKENS = np.random.default_rng(0).normal(size=(4, 10, 2)).astype("f"), REAL


def squares(w, batch):
    return (jnp.tanh(batch[0] @ w)[..., 0] - 1) ** 2


def first_step(loss, parts):
    game = dg.Game.from_loss(lambda w, b, key: loss(w, b), optax.sgd(1.0), accumulate=parts)
    state, metrics = jit(lambda: game.step(game.init(KEY, TOKENS, np.ones((2, 1), "f")), TOKENS))()
    return np.append(state.params, metrics["loss"])


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, b: (jnp.mean(squares(w, b), where=b[1]), b[1].sum()),
        lambda w, b: 2 * jnp.mean(squares(w, b) * b[1]) + jnp.sum(w**2) ** 0.5,
        lambda w, b: jnp.mean(jnp.sum(squares(w, b) * b[1], 1) / (1 + b[1].sum(1))),
        lambda w, b: jnp.sum(jax.vmap(lambda *one: squares(w, one).max())(*b) / len(b[0])),
    ],
    ids=["counted", "mean and penalty", "mean of examples' means", "divided first"],
)
def test_a_bare_loss_in_parts_takes_the_step_of_the_whole_batch(loss):
    np.testing.assert_allclose(first_step(loss, 4), first_step(loss, 1), rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        (lambda w, b: jnp.sum(squares(w, b) * b[1]) / b[1].sum(), "divides by something"),
        (lambda w, b: jnp.mean(squares(w, b), where=b[1]), "divides by something"),
        (lambda w, b: jnp.sum(squares(w, b) * (b[1] / b[1].sum())), "divides by something"),
        (lambda w, b: jnp.sqrt(jnp.mean(squares(w, b))), "the sqrt of"),
        (lambda w, b: jnp.mean(squares(w, b)) + jnp.sum(squares(w, b)), "one of its terms"),
        (lambda w, b: jnp.mean(squares(w, b)) / len(b[1]), "one of its terms"),
        (lambda w, b: jnp.max(squares(w, b)), "the reduce_max of"),
        (lambda w, b: jnp.mean(jnp.var(squares(w, b), axis=0)), "the whole batch"),
        (
            lambda w, b: jnp.mean(jax.nn.logsumexp(squares(w, b) @ squares(w, b).T, 1)),
            "whole batch",
        ),
        (lambda w, b: jnp.mean(squares(w, b) @ squares(w, b).T), "whole batch"),
        (lambda w, b: jnp.sum(squares(w, b)) / 2, "never divides by the number"),
    ],
)
def test_a_bare_loss_whose_parts_cannot_add_up_is_refused(loss, why):
    with pytest.raises(ValueError, match=f"With accumulate.*{why}"):
        first_step(loss, 2)
