"""KKT, Nash and zanni gaps, against SciPy and scikit-learn."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import deepgames as dg
from deepgames._xla.compiling import quick_jit
from tests.analysis import solves
from tests.analysis.solves import as_layer, assert_closed_around, with_ones

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, LABELS, TARGETS = RNG.normal(size=(23, 3)), RNG.integers(0, 3, 23), RNG.normal(size=(23, 3))
WEIGHTS = {"Dense_0": RNG.uniform(-0.5, 0.5, (4, 2)), "Dense_1": RNG.uniform(-0.5, 0.5, (3, 3))}
SETS = {"l2": dg.L2Ball(2.0), "l1": dg.L1Ball(2.0), "box": dg.Box(2.0), "simplex": dg.Simplex()}
TIGHT = {"tolerance": 1e-5, "chunk": 10}  # 10 does not divide 23


class Plain(nn.Module):
    """It knows nothing of deepgames."""

    @nn.compact
    def __call__(self, x):
        hidden = nn.relu(nn.Dense(2)(x))
        return nn.Dense(3)(hidden)


def apply(params, x):
    return Plain().apply({"params": params}, x)


def forward(weights):
    return with_ones(np.maximum(with_ones(X) @ weights["Dense_0"], 0)) @ weights["Dense_1"]


def tree(weights):
    return {name: as_layer(matrix) for name, matrix in weights.items()}


def best_gain(weights, layer, units, kind, size=2.0, penalty=lambda w: 0, forward=forward):
    own, outputs = solves.frozen_outputs(forward, weights, layer, units)

    def loss(w):
        return solves.cross_entropy(outputs(w), LABELS).mean() + penalty(w)

    return loss(own) - solves.least(loss, len(own), kind, size)


def kkt_gap(grads, params, within):
    return jax.device_get(quick_jit(dg.kkt_gap)(grads, params, within))


PROBLEM = apply, dg.errors.cross_entropy, tree(WEIGHTS), (X, LABELS)


@pytest.mark.parametrize("kind", SETS)
def test_kkt_and_nash_gaps_of_an_unmodified_model_match_scipy(kind):
    weights = WEIGHTS
    if kind == "simplex":
        weights = {name: abs(w) / abs(w).sum(axis=0) for name, w in WEIGHTS.items()}
    problem = apply, dg.errors.cross_entropy, tree(weights), (X, LABELS)
    kkt = kkt_gap(dg.full_gradient(*problem, chunk=10), tree(weights), SETS[kind])["Dense_0"]
    nash = dg.nash_gap(*problem, SETS[kind], units={"Dense_0": "all"}, **TIGHT)["Dense_0"]
    assert_closed_around(nash, [best_gain(weights, "Dense_0", [j], kind) for j in range(2)])
    for unit in range(2):
        own, outputs = solves.frozen_outputs(forward, weights, "Dense_0", [unit])
        g = solves.slopes(lambda w, f=outputs: solves.cross_entropy(f(w), LABELS).mean(), own)
        assert kkt[unit] == pytest.approx(g @ own - solves.least(g.dot, 4, kind, 2.0), rel=1e-6)
    assert np.all(0 < nash.lower) and np.all(nash.lower <= kkt)


def test_a_layer_as_one_player_and_what_the_true_loss_then_does():
    units = {"Dense_0": "layer", "Dense_1": [2, 0]}
    found = dg.nash_gap(*PROBLEM, dg.Box(2.0), units=units, **TIGHT)
    assert_closed_around(found["Dense_0"], best_gain(WEIGHTS, "Dense_0", [0, 1], "box"))
    assert_closed_around(
        found["Dense_1"], [best_gain(WEIGHTS, "Dense_1", [j], "box") for j in (2, 0)]
    )
    true = dg.true_gain(*PROBLEM, found, chunk=10)
    moved = WEIGHTS | {"Dense_0": np.asarray(found["Dense_0"].weights)}
    before, after = (solves.cross_entropy(forward(w), LABELS).mean() for w in (WEIGHTS, moved))
    np.testing.assert_allclose(true["Dense_0"], [before - after], rtol=1e-9)
    assert abs(true["Dense_0"][0] - found["Dense_0"].lower[0]) > 1e-3  # gates moved
    np.testing.assert_allclose(true["Dense_1"], found["Dense_1"].lower, rtol=1e-9)  # none to move


def test_a_penalty_counts_and_with_no_set_the_ball_is_the_units_own():
    def penalty(w):
        return 0.01 * w @ w

    radii = {"Dense_0": np.array([0.0, 3.0])}
    found = dg.nash_gap(
        *PROBLEM, None, units={"Dense_0": "all"}, penalty=penalty, radii=radii, **TIGHT
    )
    sizes = np.linalg.norm(WEIGHTS["Dense_0"][:, 0]), 3.0
    truth = [best_gain(WEIGHTS, "Dense_0", [j], "l2", sizes[j], penalty) for j in range(2)]
    assert_closed_around(found["Dense_0"], truth)


def test_a_pooled_filter_matches_scipy():
    class Convnet(nn.Module):
        @nn.compact
        def __call__(self, x):
            gates = [dg.gates.relu(), dg.gates.max_pool(2), dg.gates.dropout(0.5)]
            x = dg.Layer(nn.Conv(2, (2,), padding="VALID"), gates, name="conv")(x)
            return nn.Dense(3, name="out")(x.reshape(len(x), -1))

    rng = np.random.default_rng(1)
    x, weights = rng.normal(size=(23, 5, 1)), {"conv": rng.uniform(-1, 1, (3, 2))}
    weights["out"] = rng.uniform(-1, 1, (5, 3))

    def by_hand(weights):
        z = with_ones(np.concatenate([x[:, :-1], x[:, 1:]], axis=2)) @ weights["conv"]
        pooled = np.maximum(z, 0).reshape(23, 2, 2, 2).max(axis=2)
        return with_ones(pooled.reshape(23, 4)) @ weights["out"]

    params = tree(weights)
    params["conv"]["kernel"] = params["conv"]["kernel"].reshape(2, 1, 2)
    problem = lambda p, x: Convnet().apply({"params": p}, x), dg.errors.cross_entropy, params
    found = dg.nash_gap(*problem, (x, LABELS), dg.Box(2.0), units={"conv": "all"}, **TIGHT)
    truth = [best_gain(weights, "conv", [j], "box", forward=by_hand) for j in range(2)]
    assert_closed_around(found["conv"], truth)


@pytest.mark.parametrize("classes", ["one of three", "three signs"])
def test_hinge_brackets_close_on_the_linear_programs_answer(classes):
    y = LABELS if classes == "one of three" else np.sign(TARGETS)
    problem = apply, dg.errors.hinge, tree(WEIGHTS), (X, y)
    found = dg.nash_gap(*problem, dg.Box(2.0), units={"Dense_0": "all"}, iterations=5000)
    truth = []
    for unit in range(2):
        own, outputs = solves.frozen_outputs(forward, WEIGHTS, "Dense_0", [unit])

        def margins(w, outputs=outputs):
            if y is LABELS:
                return outputs(w) + 1 - np.eye(3)[y] - outputs(w)[np.arange(23), y, None]
            return np.c_[1 - (y * outputs(w)).ravel(), np.zeros(69)]

        terms = len(margins(own)) / 23
        truth += [terms * (margins(own).max(axis=1).mean() - solves.least_hinge(margins, 4, 2.0))]
    assert_closed_around(found["Dense_0"], truth, tolerance=1e-3)


def test_an_unconverged_bracket_is_wide_says_so_and_holds_the_answer():
    found = dg.nash_gap(*PROBLEM, dg.Box(2.0), units={"Dense_0": [0]}, iterations=1)["Dense_0"]
    truth = best_gain(WEIGHTS, "Dense_0", [0], "box")
    assert not found.closed[0]
    assert found.lower[0] + 1e-3 < truth < found.upper[0] - 1e-3


def largest_gaps(apply, error, params, data, within):
    kkt = kkt_gap(dg.full_gradient(apply, error, params, data), params, within)
    nash = dg.nash_gap(apply, error, params, data, within).values()
    ends = [np.concatenate([getattr(b, end) for b in nash]).max() for end in ("lower", "upper")]
    return *ends, np.concatenate(list(kkt.values())).max()


def test_gaps_vanish_at_scikit_learns_optimum_and_not_elsewhere():
    y = (TARGETS[:, 0] + X[:, 0] > 0).astype(int)
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(X, y)
    best = np.r_[fit.coef_[0], fit.intercept_][:, None]
    assert np.linalg.norm(best) < 5

    def gaps(w):
        return largest_gaps(
            lambda p, x: x @ p["a"]["kernel"] + p["a"]["bias"],
            dg.errors.logistic,
            {"a": as_layer(w)},
            (X, y),
            dg.L2Ball(5.0),
        )

    assert max(gaps(best)) < 1e-9
    assert min(gaps(0.8 * best)) > 1e-3


def test_gaps_vanish_at_a_kkt_point_of_a_softplus_network():
    inputs, y = with_ones(X), 3 * TARGETS[:, :1]

    def loss_and_gradient(w):
        a, b = w[:8].reshape(4, 2), w[8:, None]
        hidden = with_ones(np.logaddexp(0, inputs @ a))
        delta = 2 * (hidden @ b - y) / 23
        inward = inputs.T @ (delta * b[:2].T * expit(inputs @ a))
        return np.mean((hidden @ b - y) ** 2), np.r_[inward.ravel(), (hidden.T @ delta).ravel()]

    start, options = np.linspace(-0.5, 0.6, 11), {"ftol": 0, "gtol": 1e-12}
    w = minimize(loss_and_gradient, start, jac=True, bounds=[(-1, 1)] * 11, options=options).x
    assert np.any(abs(w) == 1) and np.any(abs(w) < 0.99)  # some constraints bind, and some do not

    def softplus_network(p, x):
        return (
            nn.softplus(x @ p["a"]["kernel"] + p["a"]["bias"]) @ p["b"]["kernel"] + p["b"]["bias"]
        )

    params = tree({"a": w[:8].reshape(4, 2), "b": w[8:, None]})
    assert (
        max(largest_gaps(softplus_network, dg.errors.squared, params, (X, y), dg.Box(1.0))) < 1e-6
    )


def test_a_unit_outside_its_set_has_no_gap():
    within = dg.Box(float(np.abs(WEIGHTS["Dense_0"]).max(axis=0).mean()))
    outside = np.abs(WEIGHTS["Dense_0"]).max(axis=0) > within.bound
    kkt = kkt_gap(tree(WEIGHTS), tree(WEIGHTS), within)["Dense_0"]
    nash = dg.nash_gap(*PROBLEM, within, units={"Dense_0": "all"})["Dense_0"]
    for flags in (np.isnan(kkt), np.isnan(nash.lower), np.isnan(nash.upper), ~nash.closed):
        np.testing.assert_array_equal(flags, outside)


def test_the_zannis_gap_counts_the_gates_that_they_hold_wrongly():
    model = nn.Sequential([dg.Layer(nn.Dense(2), [dg.gates.relu()])])
    old, new = WEIGHTS["Dense_0"], WEIGHTS["Dense_0"] + 0.3

    @quick_jit
    def gap(now):
        frozen = dg.freeze(model, tree({"layers_0": old}), X)
        return dg.zanni_gap(frozen.replace(params=tree({"layers_0": now})))["layers_0"]

    wrong = np.sum((with_ones(X) @ old > 0) != (with_ones(X) @ new > 0))
    assert gap(old) == 0 < wrong
    assert gap(new) == pytest.approx(wrong / 23)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"units": {"Dense_9": "all"}}, "Dense_9"),
        ({"units": {"Dense_0": [2]}}, "unit"),
        ({"units": {"Dense_0": [1, 1]}}, "twice"),
        ({"units": "every"}, "every"),
        ({"chunk": 0}, "chunk"),
        ({"iterations": 0}, "iterations"),
        ({"tolerance": -1.0}, "tolerance"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        dg.nash_gap(*PROBLEM, dg.Box(2.0), **arguments)


def test_unequal_data_are_refused():
    with pytest.raises(ValueError, match="same number of examples"):
        dg.full_gradient(*PROBLEM[:3], (X, LABELS[1:]))


def test_with_no_room_for_slopes_the_same_gaps_come_from_products(monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "0.0000001")
    monkeypatch.delattr("deepgames.analysis.responses.slopes_of")
    units = {"Dense_0": "all", "Dense_1": "layer"}
    nash = dg.nash_gap(*PROBLEM, dg.Box(2.0), units=units, **TIGHT)
    truth = [best_gain(WEIGHTS, "Dense_0", [j], "box") for j in range(2)]
    assert_closed_around(nash["Dense_0"], truth)
    assert_closed_around(nash["Dense_1"], best_gain(WEIGHTS, "Dense_1", [0, 1, 2], "box"))


def test_the_full_gradient_works_under_jit():
    def loss(w):
        return solves.cross_entropy(forward(WEIGHTS | {"Dense_0": w.reshape(4, 2)}), LABELS).mean()

    truth = solves.slopes(loss, WEIGHTS["Dense_0"].ravel()).reshape(4, 2)
    jitted = jax.jit(dg.full_gradient, static_argnums=(0, 1), static_argnames="chunk")
    for found in (jitted(*PROBLEM, chunk=10), jax.jit(lambda: dg.full_gradient(*PROBLEM))()):
        np.testing.assert_allclose(solves.columns(found["Dense_0"]), truth, atol=1e-8)
