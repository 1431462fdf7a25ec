"""The certificate's sentences, read as a reader would read them, against SciPy's solver.

The networks are linear, so no gate has to be held fixed, and NumPy replays them.
"""

import re

import numpy as np
import pytest
from scipy.optimize import minimize

from deepgames import lab
from deepgames.lab.store.formatting import at_most
from tests.lab.runs import experiment_of

RATE, ROUNDS = 0.05, 6
CONFIG = {
    "data": {"name": "regimes", "examples": 40},
    "network": [{"name": "a", "dense": 2}, {"name": "b", "dense": "outputs"}],
    "player": {"name": "ogd", "learning_rate": RATE},
    "train": {"rounds": ROUNDS, "batch_size": 7},
    "certify": {"nash": "all", "hindsight": "all", "windows": 1, "tolerance": 1e-4},
}
OPTIONS = {
    "no set": {},
    "a box, and a penalty": {"within": {"name": "box", "bound": 0.4}, "penalty": {"l2": 0.3}},
    "a ball, in turn, and a layer as one player": {
        "within": {"name": "l2_ball", "radius": 0.9},
        "train.in_turn": True,
        "network.0.protagonist": "layer",
    },
}
NUMBER = r"(-?\d[\d.]*(?:e[-+]\d+)?)"


def with_ones(x):
    return np.c_[x, np.ones(len(x))]


def error(w, x, y):
    return np.mean((with_ones(with_ones(x) @ w["a"]) @ w["b"] - y) ** 2)


def gradient(w, x, y, layer):
    hidden = with_ones(with_ones(x) @ w["a"])
    delta = 2 * (hidden @ w["b"] - y) / len(x)
    return hidden.T @ delta if layer == "b" else with_ones(x).T @ (delta @ w["b"][:-1].T)


def replay(options, players):
    """What each layer saw in each round, the last weights, and the training data."""
    experiment = experiment_of(CONFIG, options)
    (x, y), l2 = experiment.source.resident, options.get("penalty", {}).get("l2", 0)
    first = experiment.start(experiment.game, 0).params
    w = {name: np.vstack([own["kernel"], own["bias"]]).astype(float) for name, own in first.items()}
    seen, within = {"a": [], "b": []}, options.get("within", {})
    for rows in experiment.rows_for(0, ROUNDS):
        before, rows = w, rows[rows >= 0]
        for layer in "ab":
            view = (w if options.get("train.in_turn") else before), x[rows], y[rows]
            seen[layer].append(view)
            moved = w[layer] - RATE * (gradient(*view, layer) + 2 * l2 * w[layer])
            for columns in (c for name, c in players.values() if name == layer):
                size = np.linalg.norm(moved[:, columns]) / within.get("radius", np.inf)
                moved[:, columns] /= max(size, 1)
            w = w | {layer: np.clip(moved, -within.get("bound", np.inf), within.get("bound"))}
    rows = experiment.source.splits["train"]
    return seen, (w, x[rows], y[rows]), l2


def best_gain(views, layer, columns, l2, within, radius, tangent=False):
    def loss(fixed):
        total = 0
        for w, x, y in views:
            own = w[layer].copy()
            own[:, columns] = own[:, columns] if fixed is None else fixed.reshape(len(own), -1)
            if tangent:
                total += np.sum((gradient(w, x, y, layer) + 2 * l2 * w[layer]) * own)
            else:
                total += error(w | {layer: own}, x, y) + l2 * np.sum(own[:, columns] ** 2)
        return total / len(views)

    start, radius = np.zeros(views[0][0][layer][:, columns].size), within.get("radius", radius)
    limits = {"constraints": {"type": "ineq", "fun": lambda v: radius**2 - v @ v}}
    if "bound" in within:
        limits = {"bounds": [(-within["bound"], within["bound"])] * len(start)}
    return loss(None) - minimize(loss, start, method="SLSQP", tol=1e-12, **limits).fun


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_every_figure_in_the_sentences_is_true_of_the_loss_and_the_set_that_they_name(
    name, tmp_path
):
    options, players = OPTIONS[name], {"b unit 0": ("b", [0])}
    is_single = "network.0.protagonist" in options
    players |= (
        {"a as one player": ("a", [0, 1])}
        if is_single
        else {f"a unit {u}": ("a", [u]) for u in (0, 1)}
    )
    lab.run(CONFIG, options, out=tmp_path)
    certificate = lab.certify(tmp_path)
    _, standing, frozen, _ = certificate["sentences"][-4:]
    sets, nash, hindsight, tangents = frozen.splitlines()
    seen, last, l2 = replay(options, players)

    def gains(views_of, with_last=False, tangent=False):
        found = {}
        for who, (layer, columns) in players.items():
            played = seen[layer] + [last] * with_last
            radius = max(np.linalg.norm(w[layer][:, columns]) for w, _, _ in played)
            within = options.get("within", {})
            found[who] = best_gain(views_of(layer), layer, columns, l2, within, radius, tangent)
        return found

    loss = float(re.search(f"squared error.*?, is {NUMBER}\\.", standing)[1])
    assert loss == pytest.approx(error(*last), rel=5e-3) and "mean squared error" in standing
    named = {
        "no set": "largest norm",
        "a box": "from -0.4 to 0.4",
        "a ball": "L2 ball of radius 0.9",
    }
    assert re.search(named[name.partition(",")[0]], sets)
    assert ("counts that" in standing) == bool(l2)
    regret = max(gains(seen.get, tangent=True).values())
    assert regret <= float(re.search(f"above ε = {NUMBER} for", tangents)[1]) <= 1.011 * regret
    now = gains(lambda _: [last], with_last=True)
    brackets = [
        (hindsight, "could have saved", "hindsight_regret", gains(seen.get)),
        (nash, "could save", "nash_gap", now),
    ]
    for sentence, words, measure, truth in brackets:
        claim = f", ([^,]*) {words} at least {NUMBER}, and no unit {words} more than {NUMBER}\\."
        who, lower, upper = re.search(claim, sentence).groups()
        assert float(lower) - 1e-7 <= truth[who] == max(truth.values()) <= float(upper) + 1e-7
        for who, (layer, columns) in players.items():
            row = certificate["measures"][measure]["layers"][layer]
            lower, upper = row["lower"][columns[0]], row["upper"][columns[0]]
            assert lower - 1e-7 <= truth[who] <= upper + 1e-7
            assert upper - lower < 0.03 * abs(truth[who]) + 1e-3


def test_an_upper_end_is_never_rounded_down():
    assert [at_most(v) for v in (0.12301, 0.123, -0.12399, 0.0)] == [
        "0.124",
        "0.123",
        "-0.123",
        "0",
    ]
