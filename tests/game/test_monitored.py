"""Monitored gates in a game, against NumPy."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import gates, monitors

RNG = np.random.RandomState(0)
X, IMAGES, Y = RNG.normal(size=(5, 3)), RNG.normal(size=(5, 4, 3)), RNG.normal(size=(5, 1))
KEY = jax.random.key(0)
# Each program runs once or twice, so compiling is all of the cost.
jit = functools.partial(
    jax.jit,
    compiler_options={"xla_backend_optimization_level": 0},
)


def drawn(key, shape, dtype):
    return jnp.asarray(np.random.RandomState(sum(shape)).normal(0, 0.5, shape), dtype)


def uniform(state, context, key):
    """At evaluation it takes the last arm."""
    arms = len(state["losses"])
    return monitors.sample(jnp.ones(arms) / arms, key, jnp.array(arms - 1))


# It keeps the sums of all that it is told.
SPY = monitors.Monitor(
    lambda arms, features: {"losses": jnp.zeros(arms), "features": jnp.zeros(features)},
    uniform,
    lambda state, context, choice, loss: {
        "losses": state["losses"].at[choice.arm].add(loss),
        "features": state["features"] + context.features,
    },
)

# name: (the gate for a monitor, the units of a group that each arm wakes, the price)
GATES = {
    "relu": (functools.partial(gates.adaptive_relu, price=0.25), [[0], [1]], 0.25),
    "maxout": (functools.partial(gates.adaptive_maxout, k=2), np.eye(2), 0),
    "block": (functools.partial(gates.wake_block, price=0.5), [[1, 1, 0, 0], [0, 0, 1, 1]], 0.5),
    "subset": (
        functools.partial(gates.wake_subset, subsets=[[], [0, 3], [0, 1, 2]], price=0.125),
        [[0, 0, 0, 0], [1, 0, 0, 1], [1, 1, 1, 0]],
        0.125,
    ),
}


class Net(nn.Module):
    gates: tuple
    conv: bool = False

    @nn.compact
    def __call__(self, x):
        start = {"kernel_init": drawn, "bias_init": drawn}
        conv = functools.partial(nn.Conv, kernel_size=(2,), padding="VALID")
        affine = (conv if self.conv else nn.Dense)(4, parent=None, **start)
        hidden = dg.Layer(affine, self.gates, name="hidden")(x)
        return nn.Dense(1, name="out", **start)(hidden.reshape(len(x), -1))


def begin(*gate_list, x=X):
    game = dg.Game(Net(gate_list, x.ndim == 3), dg.errors.squared, optax.sgd(0.1))
    return game, jit(game.init)(KEY, x)


class ByHand:
    """A pass of `Net`. Arrays have the axes [examples, positions, groups, ...]."""

    def __init__(self, kind, params, x):
        self.kind, self.arms, self.price = kind, np.array(GATES[kind][1]), GATES[kind][2]
        hidden, self.top = jax.device_get((params["hidden"], params["out"]))
        self.inputs = x[:, None] if x.ndim == 2 else np.concatenate([x[:, :-1], x[:, 1:]], -1)
        z = self.inputs @ hidden["kernel"].reshape(-1, 4) + hidden["bias"]
        self.z = z.reshape(*z.shape[:2], -1, self.arms.shape[1])
        self.rule = (self.z @ self.arms.T).argmax(-1)
        onward = self.top["kernel"].reshape(*self.z.shape[1:3], -1)
        self.onward = np.broadcast_to(onward, self.z.shape[1:])

    def woken(self, chosen):
        return self.arms[np.reshape(chosen, self.rule.shape)]

    def outputs(self, chosen):
        return (self.woken(chosen) * self.z * self.onward).sum((1, 2, 3)) + self.top["bias"]

    def losses(self, chosen):
        return (self.outputs(chosen) - Y[:, 0]) ** 2

    def deltas(self, chosen):
        slopes = 2 * (self.outputs(chosen) - Y[:, 0])
        return slopes[:, None, None, None] * self.onward * self.woken(chosen)

    def prices(self, chosen):
        return self.price * self.woken(chosen).sum(-1)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "x", "feedback"),
    [
        pytest.param(kind, x, ["pred", "grad"][(i + j) % 2], id=f"{kind}-{layer}")
        for i, kind in enumerate(GATES)
        for j, (layer, x) in enumerate({"dense": X, "conv": IMAGES}.items())
    ],
)
@pytest.mark.slow
def test_a_round_with_padding_and_then_evaluation(kind, x, feedback):
    game, state = begin(GATES[kind][0](SPY, feedback=feedback), x=x)
    real, padded = np.array([True, False, True, True, True]), x.copy()
    padded[1] = np.nan
    after, metrics = jit(game.step)(state, (padded, Y), real)
    hand, (choice,) = ByHand(kind, state.params, x), metrics["choices"]["hidden"]
    chosen = np.reshape(choice.arm, hand.rule.shape)
    assert_close(choice.probabilities, 1 / len(hand.arms))
    assert_close(metrics["loss"], hand.losses(chosen)[real].mean())
    assert_close(metrics["awake"]["hidden"], hand.woken(chosen)[real].mean())

    deltas = hand.deltas(chosen)
    gradient = np.einsum("bpi,bpgu->igu", hand.inputs[real], deltas[real]) / real.sum()
    step = after.params["hidden"]["kernel"] - state.params["hidden"]["kernel"]
    assert_close(step.reshape(gradient.shape), -0.1 * gradient)

    error = hand.losses(chosen)[:, None, None]
    told = hand.prices(chosen) + ((deltas * hand.z).sum(-1) if feedback == "grad" else error)
    heard = after.variables["monitors"]["hidden"]["gate0"].states
    by_arm = np.eye(len(hand.arms))[chosen] * told[..., None]
    assert_close(heard["losses"], by_arm[real].sum((0, 1)))
    inputs = np.tile(hand.inputs[real].sum((0, 1)), (chosen.shape[-1], 1))
    assert_close(heard["features"], np.c_[inputs, hand.z[real].sum((0, 1))])

    last_arm = np.full_like(chosen, len(hand.arms) - 1)
    assert_close(jit(game.apply)(state, x)[:, 0], hand.outputs(last_arm))


def always(arm):
    return monitors.exp4([lambda _: arm])


def test_the_alarm_is_exact_beside_other_gates_and_sleepers_teach_nothing():
    block = gates.wake_block(always(1), context="inputs")
    game, state = begin(block, gates.relu())
    step = jit(game.step)
    after, metrics = step(state, (X, Y))
    positive = ByHand("block", state.params, X).z[:, 0, 0] > 0
    assert positive[:, :2].any()
    assert_close(metrics["awake"]["hidden"], (positive * [0, 0, 1, 1]).mean())
    moved = (after.params["hidden"]["kernel"] != state.params["hidden"]["kernel"]).any(0)
    assert moved.tolist() == (positive.any(0) * [0, 0, 1, 1]).tolist()

    hidden = jax.tree.map(lambda w: w.at[..., :2].add(7), state.params["hidden"])
    other, _ = step(state.replace(params=state.params | {"hidden": hidden}), (X, Y))
    chex.assert_trees_all_equal(other.collections, after.collections)


def test_a_round_of_padding_teaches_nothing():
    game, state = begin(gates.adaptive_relu(SPY, price=1.0))
    after, _ = jit(game.step)(state, (X, Y), np.zeros(5, bool))
    chex.assert_trees_all_equal(after.collections, state.collections)


@pytest.mark.parametrize(("kind", "plain"), [("relu", gates.relu()), ("maxout", gates.maxout(2))])
@pytest.mark.slow
def test_from_rule_starts_as_the_hard_wired_gate_and_hands_over(kind, plain):
    game, state = begin(GATES[kind][0](monitors.from_rule(always(1), 5)))
    wired, start = begin(plain)
    assert_close(jit(game.apply)(state, X), jit(wired.apply)(start, X))
    after, _ = jit(game.step)(state, (X, Y))
    expected, _ = jit(wired.step)(start, (X, Y))
    chex.assert_trees_all_close(after.params, expected.params, atol=1e-6)
    hand = ByHand(kind, after.params, X)
    assert_close(jit(game.apply)(after, X)[:, 0], hand.outputs(np.ones_like(hand.rule)))


def test_contexts():
    contexts = "inputs", "preactivations", lambda inputs, z, weights: weights
    game, state = begin(*[gates.adaptive_relu(SPY, context=c) for c in contexts[::-1]])
    heard = jit(game.step)(state, (X, Y))[0].variables["monitors"]["hidden"]
    weights, z, inputs = (heard[f"gate{i}"].states["features"] for i in range(3))
    layer = state.params["hidden"]
    assert_close(weights, 5 * np.vstack([layer["kernel"], layer["bias"]]).T)
    assert z.shape == (4, 1)
    assert_close(inputs, np.tile(X.sum(0), (4, 1)))


@pytest.mark.parametrize("first", [(), None, (0.0, 0)], ids=str)
def test_a_monitors_state_may_be_empty_or_a_plain_tuple(first):
    monitor = monitors.Monitor(
        lambda *_: first,
        lambda state, context, key: monitors.sample(jnp.array([0.0, 1.0]), key),
        lambda state, *_: jax.tree.map(lambda v: v + 1, state),
    )
    game, state = begin(gates.wake_block(monitor))
    after, metrics = jit(game.step)(state, (X, Y))
    assert metrics["awake"]["hidden"] == 0.5
    assert [v.item() for v in jax.tree.leaves(after.collections)] == [5] * len(first or ())


@pytest.mark.parametrize("arm", [-1, 2])
def test_an_arm_that_does_not_exist_gives_a_nan_loss(arm):
    wrong = SPY._replace(choose=lambda *_: monitors.Choice(jnp.array(arm), jnp.ones(2) / 2))
    game, state = begin(gates.wake_block(wrong))
    assert np.isnan(jit(game.apply)(state, X)).all()


@pytest.mark.parametrize(
    ("kind", "x", "parts"), [("relu", X, 5), ("subset", IMAGES, 1)], ids=["dense in parts", "conv"]
)
@pytest.mark.slow
def test_regret_lets_one_monitor_deviate_at_a_time(kind, x, parts):
    game, state = begin(GATES[kind][0](SPY), x=x)
    game.accumulate = parts
    step, rounds, total = jit(game.step), [], 0
    for real in np.array([[1, 1, 1, 1, 1], [1, 1, 0, 1, 0]], bool):
        rounds.append((state, (x, Y), real))
        hand = ByHand(kind, state.params, x)
        state, metrics = step(*rounds[-1])
        chosen = np.reshape(metrics["choices"]["hidden"][0].arm, hand.rule.shape)
        policies = [hand.rule, *range(len(hand.arms)), hand.inputs[..., :1] > 0]
        saved = np.zeros((min(chosen.shape[-1], 3), len(policies)))
        for m, p in np.ndindex(saved.shape):
            other = np.where(np.arange(chosen.shape[-1]) == m, policies[p], chosen)
            mine, theirs = (hand.losses(c) + hand.prices(c).sum((1, 2)) for c in (chosen, other))
            saved[m, p] = (mine - theirs)[real].sum()
        total += saved
    own = {"sign": lambda context: context.features[0] > 0}
    (found,) = dg.monitor_regret(game, rounds, policies=own, monitors=3)["hidden"]
    assert found.policies[:2] + found.policies[-1:] == ("hard-wired", "always 0", "sign")
    assert_close(found.advantages, total / 8)
    assert_close(found.regret, total.max(1) / 8)

    # Two seeds that disagree: each has regret, but no one policy is better on average.
    both = monitors.over_seeds(np.stack([found.advantages, -found.advantages]))
    assert_close(both.expected_regret, np.ptp(total, axis=1) / 16)
    assert_close(both.pseudo_regret, 0)


def test_regret_refuses_what_it_cannot_measure():
    game, state = begin(gates.adaptive_relu(SPY))
    for policies, reason in [
        ({"mixed": lambda _: jnp.array([0.5, 0.5])}, "'mixed' must give one arm"),
        ({"third": lambda _: 2}, "arms are 0 to 1"),
        ({"hard-wired": lambda _: 0}, "'hard-wired' is taken"),
    ]:
        with pytest.raises(ValueError, match=reason):
            dg.monitor_regret(game, [(state, (X, Y))], policies=policies)
    with pytest.raises(ValueError, match="at least one round"):
        dg.monitor_regret(game, [])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: [gates.adaptive_maxout(SPY, 1)], "number of arms"),
        (lambda: [gates.adaptive_maxout(SPY, 3)], "do not divide"),
        (lambda: [gates.wake_block(SPY, 3)], "3 blocks do not divide a layer of 4"),
        (lambda: [gates.wake_subset(SPY, [[0]])], "number of subsets"),
        (lambda: [gates.wake_subset(SPY, [0, 1])], "a list of lists"),
        (lambda: [gates.wake_subset(SPY, [[0], [4]])], "names unit 4"),
        (lambda: [gates.adaptive_relu(SPY, price=-1)], "price must be"),
        (lambda: [gates.adaptive_relu(SPY, context="input")], "Did you mean 'inputs'"),
        (lambda: [gates.adaptive_relu(SPY, context=["inputs"])], "Unknown context"),
        (lambda: [gates.adaptive_relu(SPY, feedback="error")], "Unknown feedback"),
        (lambda: [gates.maxout(2), gates.adaptive_relu(SPY)], "before any pool or maxout"),
    ],
)
def test_bad_gates_are_refused_with_the_reason(build, reason):
    with pytest.raises(ValueError, match=reason):
        begin(*build())
