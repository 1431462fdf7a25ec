"""PS-Pred regret, against SciPy on the rounds as they were played."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import deepgames as dg
from deepgames._xla.compiling import quick_jit
from deepgames.analysis.slopes import has_slopes
from tests.analysis import solves
from tests.analysis.solves import assert_closed_around, columns, with_ones

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 2, 3)), RNG.normal(size=(20, 2, 2))


def uniform(key, shape, dtype):
    return np.random.default_rng(3).uniform(-0.8, 0.8, shape)


def layer(units, *gates):
    return dg.Layer(nn.Dense(units, param_dtype=np.float64, kernel_init=uniform), gates)


def start(game):
    return quick_jit(game.init)(jax.random.key(1), X[0])


def matrices(state):
    return {name: columns(own) for name, own in state.params.items()}


@pytest.fixture(params=["slopes", pytest.param("products", marks=pytest.mark.slow)])
def either_path(request, monkeypatch):
    if request.param == "products":
        monkeypatch.setattr("deepgames.analysis.recording.has_slopes", lambda *_: False)


@pytest.mark.slow
def test_regret_of_sleepy_units_and_of_a_layer_with_padding_and_a_penalty(either_path):
    def penalty(w):
        return 0.05 * w @ w

    model = nn.Sequential([layer(2, dg.gates.relu()), layer(2)])
    game = dg.Game(model, dg.errors.squared, dg.players.ogd(0.05), dg.Box(1.0), penalty=penalty)
    state, step, rounds, history = start(game), quick_jit(game.step), [], []
    for t, (x, y) in enumerate(zip(X, Y, strict=True)):
        mask = np.array([True, t % 3 > 0])
        rounds.append((state, (np.where(mask[:, None], x, np.nan), y), mask))
        history.append((matrices(state), with_ones(x[mask]), y[mask]))
        state, _ = step(*rounds[-1])

    def truth(name, units):
        waking = []
        for weights, x, y in history:
            if name == "layers_1" or np.any(x @ weights["layers_0"][:, units] > 0):

                def forward(w, x=x):
                    return with_ones(np.maximum(x @ w["layers_0"], 0)) @ w["layers_1"]

                waking.append((*solves.frozen_outputs(forward, weights, name, units), y))
        assert (len(waking) < 20) == (name == "layers_0")

        def loss(fixed):
            plays = [(own if fixed is None else fixed, f, y) for own, f, y in waking]
            return np.mean([solves.squared(f(w), y).mean() + penalty(w) for w, f, y in plays])

        return loss(None) - solves.least(loss, len(waking[0][0]), "box", 1.0)

    units = {"layers_0": "all", "layers_1": "layer"}
    found = dg.hindsight_regret(game, rounds, examples=50, units=units, tolerance=1e-5)
    assert_closed_around(found["layers_0"], [truth("layers_0", [j]) for j in range(2)])
    assert_closed_around(found["layers_1"], truth("layers_1", [0, 1]))
    linearised = dg.waking_regret(state)
    assert np.all(found["layers_0"].upper < linearised["layers_0"])
    assert found["layers_1"].upper[0] < linearised["layers_1"].sum()


@pytest.mark.parametrize("gate", ["dropout", "dropconnect"])
@pytest.mark.slow
def test_random_gates_are_replayed_as_they_fell(gate):
    """With one example a round, the weights that moved show what was kept."""
    model = nn.Sequential([layer(2, getattr(dg.gates, gate)(0.5))])
    game = dg.Game(model, dg.errors.squared, dg.players.ogd(0.01), dg.L2Ball(9.0))
    rounds = list(dg.replay(game, start(game), zip(X[:, :1], Y[:, :1], strict=True)))
    plays = np.array([matrices(played.state)["layers_0"] for played in rounds])
    kept, truth = np.diff(plays, axis=0) != 0, []
    assert 0.2 < kept.mean() < 0.8
    scale = np.array([2, 2, 2, 2 if gate == "dropout" else 1])
    for j in range(2):
        awake = kept[:, :, j].any(axis=1)
        inputs, y = (with_ones(X[:-1, 0]) * scale * kept[:, :, j])[awake], Y[:-1, 0, j][awake]
        best = np.linalg.lstsq(inputs, y)[0]
        assert np.linalg.norm(best) < 9
        played = np.sum(inputs * plays[:-1, :, j][awake], axis=1)
        truth.append(np.mean((played - y) ** 2 - (inputs @ best - y) ** 2))
    found = dg.hindsight_regret(game, rounds[:-1], examples=19, tolerance=1e-5)
    assert_closed_around(found["layers_0"], truth)


@pytest.mark.slow
def test_each_part_of_an_accumulated_round_has_its_own_draws_and_statistics(either_path):
    class Drifting(nn.Module):
        """Its outputs depend on random draws, and on how many passes came before."""

        @nn.compact
        def __call__(self, x):
            passes = self.variable("batch_stats", "passes", lambda: np.zeros(()))
            passes.value += 1
            x = x + jax.random.normal(self.make_rng("dropout"), x.shape) + passes.value / 10
            return nn.Dense(1, param_dtype=np.float64, name="out")(x)

    game = dg.Game(Drifting(), dg.errors.squared, dg.players.ogd(0.05), dg.Box(1.0), accumulate=2)
    rounds = list(dg.replay(game, start(game), zip(X[:6], Y[:6, :, :1], strict=True)))
    # With one layer nothing is frozen, so the game's own loss at fixed weights is the oracle.
    observed = quick_jit(lambda state, batch: game.observe(state, batch).loss)

    def loss(fixed):
        moved = {} if fixed is None else {"params": {"out": solves.as_layer(fixed[:, None])}}
        return np.mean([observed(state.replace(**moved), batch) for state, batch, _ in rounds])

    found = dg.hindsight_regret(game, rounds, examples=12, tolerance=1e-5)["out"]
    assert_closed_around(found, loss(None) - solves.least(loss, 4, "box", 1.0))


def test_zero_weights_downstream_do_not_hide_dropped_edges():
    model = nn.Sequential([layer(2, dg.gates.dropconnect(0.5)), layer(2)])
    params = {
        "layers_0": solves.as_layer(np.ones((4, 2))),
        "layers_1": solves.as_layer(np.zeros((3, 2))),
    }

    def forward(params):
        return model.apply({"params": params}, X[0], rngs={"gates": jax.random.key(0)})

    assert [has_slopes(forward, params, dg.roster(params), n) for n in params] == [False, True]


@pytest.mark.parametrize(
    ("then", "is_factored"),
    [(jax.nn.relu, True), (jax.checkpoint(jax.nn.tanh), True), (lambda z: z * z[::-1], False)],
    ids=["plain", "remat", "mixed examples"],
)
def test_any_dense_product_is_factored_unless_examples_are_mixed(then, is_factored):
    params = {"a": solves.as_layer(np.ones((4, 2)))}

    def forward(params):
        return then(X[0] @ params["a"]["kernel"] + params["a"]["bias"])

    assert has_slopes(forward, params, dg.roster(params), "a") == is_factored


def test_a_recording_over_its_budget_is_refused_before_a_round_is_played():
    game = dg.Game(nn.Sequential([layer(2)]), dg.errors.squared, dg.players.ogd(0.01))
    first = start(game), (X[0], Y[0])
    rounds = iter([first, "never asked for"])
    # An example has 2 outputs, 4 inputs, 2 x 2 slopes, 2 signals, 2 targets and 2 shares.
    with pytest.raises(ValueError, match=r"needs 128\.00 MB.* raise budget_mb"):
        dg.hindsight_regret(game, rounds, examples=10**6, budget_mb=100)
    assert list(rounds) == ["never asked for"]
    with pytest.raises(ValueError, match="more than the 1 examples announced"):
        dg.hindsight_regret(game, [first], examples=1)
    with pytest.raises(ValueError, match="no rounds"):
        dg.hindsight_regret(game, [], examples=1)
