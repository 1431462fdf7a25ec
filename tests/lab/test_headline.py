"""The figures that a certificate leads with, for units that sleep, against NumPy and SciPy."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

from deepgames import lab
from deepgames.lab.build.experiment import prepare
from deepgames.lab.certificate.headline import verdict, without_old_verdict
from deepgames.lab.certificate.layer_moves import Move
from deepgames.lab.config.catalogue import Catalogue
from tests.analysis import solves
from tests.analysis.solves import with_ones

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Objects have no hash")]

RATE, ROUNDS, BOUND = 0.02, 60, 1.5
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2)).astype("float32")
Y = (abs(X[:, :1]) - X[:, 1:] / 2).astype("float32")
DATA = {"x_train": X[:30], "y_train": Y[:30], "x_test": X[30:], "y_test": Y[30:]}
CONFIG = {
    "data": {"validation": 0, "scale": False},
    "error": "squared",
    "player": {"name": "ogd", "learning_rate": RATE},
    "within": {"name": "box", "bound": BOUND},
    "train": {"rounds": ROUNDS, "batch_size": 1},
}
NETWORK = {"network": [{"name": "a", "dense": 3, "gates": ["relu"]}, {"name": "b", "dense": 1}]}
UNITS = [("a", 0), ("a", 1), ("a", 2), ("b", 0)]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="b")(nn.relu(nn.Dense(3, name="a")(x)))


def outputs(w, x):
    return with_ones(np.maximum(with_ones(x) @ w["a"], 0)) @ w["b"]


def features(w, x, layer, unit):
    """With the gates fixed, the output's slopes in the unit's weights."""
    hidden = np.maximum(with_ones(x) @ w["a"], 0)
    if layer == "b":
        return with_ones(hidden)
    return with_ones(x) * (hidden[:, [unit]] > 0) * w["b"][unit]


def play(first, order):
    w, rounds = {name: solves.columns(own) for name, own in first.items()}, []
    for rows in order:
        rounds.append((w, x := X[rows], y := Y[rows]))
        miss, moved = (outputs(w, x) - y).item(), {name: own.copy() for name, own in w.items()}
        for layer, unit in UNITS:
            moved[layer][:, unit] -= RATE * 2 * miss * features(w, x, layer, unit)[0]
        w = {name: np.clip(own, -BOUND, BOUND) for name, own in moved.items()}
    return rounds, (w, X[:30], Y[:30])


def saving(rounds, layer, unit):
    """A round, over all of them. A sleeper's slopes are zero, so it gains nothing."""
    slopes = np.vstack([features(w, x, layer, unit) for w, x, _ in rounds])
    misses = np.concatenate([(outputs(w, x) - y)[:, 0] for w, x, y in rounds])
    played = np.concatenate([features(w, x, layer, unit) @ w[layer][:, unit] for w, x, _ in rounds])
    own = rounds[-1][0][layer][:, unit]
    best = minimize(
        lambda v: np.mean((misses + slopes @ v - played) ** 2),
        own,
        method="SLSQP",
        bounds=[(-BOUND, BOUND)] * len(own),
        tol=1e-13,
    )
    return np.mean(misses**2) - best.fun, best.x


def made(folder, config, **objects):
    lab.run(config, data=DATA, out=folder, **objects)
    catalogue = Catalogue((), None, objects)
    experiment = prepare(folder / "config.yaml", {}, catalogue)
    return play(experiment.start(experiment.game, 0).params, experiment.rows_for(0, ROUNDS))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    rounds, last = made(folder, CONFIG | NETWORK)
    return folder, lab.certify(folder), rounds, last


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, *made(folder, CONFIG, model=Net())


def check_saving(own, key, rounds, slack=1.1):
    truth = {unit: saving(rounds, *unit)[0] for unit in UNITS}
    lower, by = own[f"{key}_at_least"], own[f"{key}_by"]
    assert 0 < lower <= truth[by["layer"], by["unit"]] + 1e-6
    assert max(truth.values()) <= own[key] + 1e-6 and own[key] <= slack * lower
    for name, layer in own["layers"].items():
        best = max(gain for (one, _), gain in truth.items() if one == name)
        assert (layer[f"{key}_at_least"] or -np.inf) - 1e-6 <= best <= layer[key] + 1e-6
    return max(truth, key=truth.get)


def test_the_two_savings_and_the_verdict(network):
    _, certificate, rounds, last = network
    own, layers = certificate["headline"], certificate["measures"]["hindsight_regret"]["layers"]
    assert max(layers["a"]["wake_rate"]) < 0.9
    online = np.mean([(outputs(w, x) - y) ** 2 for w, x, y in rounds])
    assert own["online_loss"] == pytest.approx(online, rel=1e-5)
    check_saving(own, "could_have_saved", rounds)
    check_saving(own, "could_save_now", [last])
    assert (own["verdict"], own["settled"], own["holds"]) == ("not settled", False, "proved")
    said, move = certificate["sentences"], own["move"]
    assert said[0].startswith("Not settled") and f" {move['layer']}" in said[0]
    assert f"{own['train_loss']:.3g}" in said[1] and f"{online:.3g}" in said[2]
    assert own["largest_saving_is_within_set"]
    assert own["largest_saving_found"] == max(each["saving"] for each in own["moves"])


def test_a_units_move_is_tried_in_the_real_network(network):
    _, certificate, _, (w, x, y) = network
    (move,) = [each for each in certificate["headline"]["moves"] if each["unit"] is not None]
    layer, unit = move["layer"], move["unit"]
    best, real = saving([(w, x, y)], layer, unit)[1], []
    for share in 0.5 ** np.arange(5):
        moved = {name: own.copy() for name, own in w.items()}
        moved[layer][:, unit] += share * (best - w[layer][:, unit])
        real.append(np.mean((outputs(w, x) - y) ** 2) - np.mean((outputs(moved, x) - y) ** 2))
    assert move["interval"] is None and move["saving"] == pytest.approx(max(real), rel=0.05)
    gap = certificate["measures"]["nash_gap"]["layers"][layer]
    assert gap["true_gain"][unit] == pytest.approx(real[0], rel=0.05)


def test_a_windows_median_is_over_the_units_that_woke_in_it(network):
    folder, _, rounds, _ = network
    found = lab.certify(folder, {"certify.windows": ROUNDS, "certify.nash": {}})["measures"]
    windows, some_slept = found["window_regret"]["layers"]["a"], False
    for (w, x, _), values, median in zip(rounds, windows["values"], windows["median"], strict=True):
        woke = (with_ones(x) @ w["a"] > 0)[0]
        assert median == (pytest.approx(np.median(np.array(values)[woke])) if woke.any() else None)
        some_slept |= woke.sum() == 1
    assert some_slept


SURE, UNSURE = Move("a", None, 0.03, (0.02, 0.04), 99), Move("b", None, 0.05, (0.0, 0.1), 99)


@pytest.mark.parametrize(
    ("moves", "bound", "is_proof", "word", "layer"),
    [
        ([SURE, UNSURE], 0.001, True, "not settled", "a"),  # a layer outweighs a proof for units
        ([Move("c", 0, 0.02, None, 99)], 0.5, False, "not settled", "c"),
        ([UNSURE], 0.5, True, "no useful move found", "b"),
        ([], 0.001, False, "no useful move found", None),
        ([], np.nan, True, "no useful move found", None),
        ([], 0.001, True, "settled", None),
    ],
)
def test_a_verdict_needs_a_sure_move_or_a_proof(moves, bound, is_proof, word, layer):
    found = verdict(moves, bound, is_proof, loss=1.0)
    assert (found["verdict"], found["furthest_layer"]) == (word, layer)
    assert found["furthest_layer_is_certain"] == (len(moves) == 1)  # the two moves' ends overlap


@pytest.mark.parametrize(("settled", "words"), [(None, "looks settled"), (True, "has settled")])
def test_an_old_certificate_does_not_call_a_run_settled(settled, words):
    text = f"Training {words}: so.\nThe layer with most left to gain is norm.\nNow: the loss is 2."
    found = without_old_verdict({"headline": {"settled": settled}, "sentences": [text]})
    first, rest = found["sentences"][0].splitlines()
    assert first.startswith("No useful move was found") and rest == "Now: the loss is 2."
    assert found["headline"]["settled"] is None


def test_relative_regret_and_the_sum_of_regrets(network):
    _, certificate, rounds, _ = network
    found, regrets = certificate["measures"], []
    for layer, unit in UNITS:
        slopes = np.vstack([features(w, x, layer, unit) for w, x, _ in rounds])
        grads = 2 * slopes * np.vstack([outputs(w, x) - y for w, x, y in rounds])
        played = np.sum(grads * [w[layer][:, unit] for w, _, _ in rounds])
        regret = played + BOUND * abs(grads.sum(axis=0)).sum()
        rate = 2 * BOUND * np.sqrt(grads.shape[1] * np.sum(grads**2))
        multiple = found["relative_regret"]["layers"][layer]["values"][unit]
        assert multiple == pytest.approx(regret / rate, rel=1e-3)
        regrets.append(regret / slopes.any(axis=1).sum())
    assert found["equilibrium"]["sum_of_regrets"] == pytest.approx(sum(regrets), rel=1e-3)


def test_with_no_replay_the_run_has_an_upper_end_alone(network, monkeypatch):
    folder, replayed, rounds, _ = network
    monkeypatch.delattr("deepgames.lab.train.engine.Engine.start")
    certificate = lab.certify(folder, {"certify.replay": False, "certify.nash": {}})
    own = certificate["headline"]
    assert own["could_have_saved_at_least"] is None and certificate["replay_is_identical"] is None
    assert max(saving(rounds, *unit)[0] for unit in UNITS) <= own["could_have_saved"]
    assert own["could_have_saved"] <= own["online_loss"] * (1 + 1e-5)
    assert certificate["measures"]["external_regret"] == replayed["measures"]["external_regret"]
    assert own["settled"] is not True


def test_a_model_with_no_dense_layer_is_solved_by_products(model, monkeypatch):
    folder, rounds, last = model
    monkeypatch.setattr("deepgames.analysis.slopes.MOST_OUTPUTS", 0)
    certificate = lab.certify(folder, {"certify.sample_rounds": "all"}, model=Net())
    own = certificate["headline"]
    assert certificate["replay_is_identical"]
    check_saving(own, "could_have_saved", rounds, slack=np.inf)
    check_saving(own, "could_save_now", [last], slack=np.inf)
    assert own["could_have_saved"] <= own["online_loss"] * (1 + 1e-5)


def test_an_error_that_is_not_convex_leaves_no_upper_end_and_no_claim_to_have_settled(tmp_path):
    def capped(outputs, y):
        return 1 - jnp.exp(-jnp.square(outputs - y)[:, 0])

    config = {key: value for key, value in CONFIG.items() if key != "error"} | NETWORK
    lab.run(config, data=DATA, out=tmp_path, error=capped)
    certificate = lab.certify(tmp_path, error=capped)
    own, said = certificate["headline"], "\n".join(certificate["sentences"])
    assert own["holds"] == "lower end only" and own["settled"] is not True
    assert own["could_save_now"] is own["could_have_saved"] is None
    assert certificate["measures"]["nash_gap"]["layers"]["a"]["max_upper"] is None
    assert "There are no upper bounds on savings, since the error is not convex" in said
    assert "could save at least" in said and "could save more than" not in said
