"""Brackets on a small transformer, against the same network written in NumPy and SciPy's solver."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, softmax

import deepgames as dg
from deepgames.network.stock.transformer import Transformer
from tests.analysis import solves

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

MODEL, RADIUS = Transformer(vocabulary=5, context=4, width=4, depth=1, heads=2), 3.0
TEXT = np.random.default_rng(0).integers(5, size=(12, 5))
DATA = TEXT[:, :-1], TEXT[:, 1:]
# For one unit of each kind of layer: its number, and where its weights are.
UNITS = {
    "tokens/embedding": (2, [("tokens/embedding", np.s_[2])]),
    "block0/attention/query": (3, [("block0/attention/query/kernel", np.s_[:, 1, 1])]),
    "block0/up": (0, [("block0/up/kernel", np.s_[:, 0]), ("block0/up/bias", np.s_[:1])]),
    "block0/norm1/scale": (0, [("block0/norm1/scale", np.s_[:])]),
    "head": (1, [("head/kernel", np.s_[:, 1]), ("head/bias", np.s_[1:2])]),
}


def apply(params, x):
    return MODEL.apply({"params": params}, x).astype(float)


def flat(params):
    leaves = jax.tree.leaves_with_path(params)
    return {"/".join(key.key for key in path): np.array(leaf, float) for path, leaf in leaves}


def logits(w, tokens):
    def normalised(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * w[f"{name}/scale"] + w[f"{name}/bias"]

    def dense(x, name):
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    x = w["tokens/embedding"][tokens] + w["places/embedding"]
    q, k, v = (
        np.einsum("btw,whd->bhtd", normalised(x, "block0/norm1"), w[f"block0/attention/{n}/kernel"])
        for n in ("query", "key", "value")
    )
    scores = np.where(np.tri(4), q @ k.swapaxes(2, 3) / np.sqrt(2), -np.inf)
    x = x + np.einsum("bhtd,hdw->btw", softmax(scores, -1) @ v, w["block0/attention/out/kernel"])
    x = x + dense(np.maximum(dense(normalised(x, "block0/norm2"), "block0/up"), 0), "block0/down")
    return dense(normalised(x, "norm"), "head")


def frozen_loss(w, places, tokens, targets):
    """The unit's own weights, and the loss of any others on the tangent of the logits."""

    def at(vector):
        moved = {name: values.copy() for name, values in w.items()}
        for (name, where), part in zip(places, np.split(vector, [4]), strict=False):
            moved[name][where] = part
        return logits(moved, tokens)

    own = np.concatenate([w[name][where] for name, where in places])
    now, slopes = at(own), solves.slopes(at, own)

    def loss(vector):
        chances = log_softmax(now + slopes @ (vector - own), -1)
        return -np.take_along_axis(chances, targets[..., None], -1).mean()

    return own, loss


def best_gain(rounds, places):
    each = [frozen_loss(flat(params), places, *batch) for params, batch in rounds]
    least = solves.least(lambda w: np.mean([f(w) for _, f in each]), len(each[0][0]), "l2", RADIUS)
    return np.mean([loss(own) for own, loss in each]) - least


@pytest.fixture
def params():
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), DATA[0])["params"]
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape), shapes)


def check(found, rounds):
    assert found.keys() == UNITS.keys()
    for name, (_, places) in UNITS.items():
        truth = best_gain(rounds, places)
        assert truth > 1e-3 and found[name].holds == "proved", name
        # The model gives its logits in single precision.
        solves.assert_closed_around(found[name], truth, tolerance=1e-3, oracle_error=1e-6)


CHOSEN = {"units": {name: [unit] for name, (unit, _) in UNITS.items()}, "tolerance": 1e-4}


def test_nash_gaps(params):
    error = dg.errors.sequence_cross_entropy
    reading = dg.read(lambda p: error(apply(p, DATA[0]), DATA[1]).mean(), params)
    within = dict.fromkeys(UNITS, dg.L2Ball(RADIUS))
    found = dg.nash_gap(apply, error, params, DATA, within, layout=reading, chunk=5, **CHOSEN)
    check(found, [(params, DATA)])


def test_regret_in_hindsight_by_products(params):
    within = dict.fromkeys(UNITS, dg.L2Ball(RADIUS))
    game = dg.Game(MODEL, dg.errors.sequence_cross_entropy, optax.sgd(0.05), within)
    batches = [(part[:, :-1], part[:, 1:]) for part in np.split(TEXT, 2)]
    rounds = list(dg.replay(game, game.init(jax.random.key(0), DATA[0], params), batches))
    found = dg.hindsight_regret(game, rounds, examples=12, **CHOSEN)
    check(found, [(played.state.params, played.batch) for played in rounds])
