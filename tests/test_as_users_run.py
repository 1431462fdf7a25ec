"""Short games at the optimisation level and matmul precision that users get.

The other tests turn XLA's optimisations down and its precision up, so they would miss a fault that
only fusion or reordering brings out. Here a new process, with none of those settings, runs this
file as a script and saves each game's plays. The tests then check them in NumPy.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from scipy.optimize import brentq

import deepgames as dg

pytestmark = pytest.mark.slow

TEST_SETTINGS = ("XLA_FLAGS", "JAX_DEFAULT_MATMUL_PRECISION", "JAX_DISABLE_MOST_OPTIMIZATIONS")
ROUNDS, INPUTS, CLASSES = 80, 10, 3  # enough rounds for shared NProp to refresh its matrix twice
L1_RADIUS, L2_RADIUS, RATE, EPSILON = 3.0, 1.0, 0.3, 1.0


class Dense(nn.Module):
    width: int = 12

    @nn.compact
    def __call__(self, x):
        x = dg.Layer(nn.Dense(self.width), [dg.gates.relu()], name="hidden")(x)
        return dg.Layer(nn.Dense(CLASSES), name="out")(x)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        gates = [dg.gates.relu(), dg.gates.max_pool(2)]
        x = dg.Layer(nn.Conv(4, (3, 3), padding="VALID"), gates, name="hidden")(x)
        return dg.Layer(nn.Dense(CLASSES), name="out")(x.reshape(len(x), -1))


class Monitored(nn.Module):
    @nn.compact
    def __call__(self, x):
        gate = dg.gates.wake_block(dg.monitors.exp3(loss_range=(0, 3)), blocks=2)
        x = dg.Layer(nn.Dense(12), [gate, dg.gates.relu()], name="hidden")(x)
        return dg.Layer(nn.Dense(CLASSES), name="out")(x)


class Case(NamedTuple):
    model: nn.Module
    player: Any
    shape: tuple[int, ...] = (2, INPUTS)  # of a round's inputs
    error: Any = dg.errors.cross_entropy


CASES = {
    # At this size, `game.play` compiles the whole scan as one kernel.
    "adam": Case(Dense(), optax.adam(0.02), (1, INPUTS)),
    "wide_adam": Case(Dense(300), optax.adam(0.005), (4, INPUTS)),
    "regret_matching": Case(Dense(), dg.players.regret_matching(dg.L1Ball(L1_RADIUS))),
    "nprop": Case(Dense(), dg.players.nprop(RATE, EPSILON, dg.L2Ball(L2_RADIUS))),
    "nprop_shared": Case(Dense(), dg.players.nprop_shared(RATE, EPSILON, rank=4)),
    "convolution": Case(Convolutional(), optax.sgd(0.05), (2, 6, 6, 2)),
    "hinge": Case(Dense(), optax.sgd(0.05), error=dg.errors.hinge),
    "monitor": Case(Monitored(), optax.adam(0.02)),
}


def batches_of(name):
    """Three clusters, which every one of the games can learn to tell apart."""
    rng, (batch, *shape) = np.random.default_rng(0), CASES[name].shape
    centres, y = rng.normal(size=(CLASSES, *shape)), rng.integers(CLASSES, size=(ROUNDS, batch))
    return (centres[y] + rng.normal(size=(ROUNDS, batch, *shape))).astype(np.float32), y


def play(name):
    """Plays a game by `lax.scan`, which shows the weights of every round."""
    case, (x, y) = CASES[name], batches_of(name)
    game = dg.Game(case.model, case.error, case.player)

    def step(state, batch):
        after, metrics = game.step(state, batch)
        return after, (state.params, metrics)

    @jax.jit
    def scanned(start, batches):
        end, (plays, metrics) = jax.lax.scan(step, start, batches)
        found = {"end": end.variables, "regret": dg.waking_regret(end)}
        return found | {"plays": plays, "metrics": metrics}

    start = jax.jit(game.init)(jax.random.key(0), x[0])
    found = scanned(start, (x, y))
    if name == "adam":
        end, metrics = jax.jit(game.play)(start, (x, y))
        found["by_play"] = end.params, dg.waking_regret(end), metrics["loss"]
    return jax.device_get(found)


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    path = tmp_path_factory.mktemp("games") / "games.pickle"
    environment = {k: v for k, v in os.environ.items() if k not in TEST_SETTINGS}
    # A GPU's default precision is too coarse for these tolerances.
    environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, __file__, path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return pickle.loads(path.read_bytes())


def weights_of(game, layer):
    """[rounds + 1, weights, units]: every play and then the last weights, with the bias last."""
    plays, end = game["plays"][layer], game["end"]["params"][layer]
    kernel, bias = (np.concatenate([plays[k], end[k][None]]) for k in ("kernel", "bias"))
    kernel = kernel.reshape(ROUNDS + 1, -1, kernel.shape[-1])
    return np.concatenate([kernel, bias[:, None]], axis=1).astype(np.float64)


def with_ones(x):
    return np.concatenate([x, np.ones((*x.shape[:-1], 1))], axis=-1)


def windows(x):
    """[example, pool, place in the pool, input]: the patches of a 3 x 3 filter on 6 x 6 images."""
    pairs = [(0, 0), (0, 1), (1, 0), (1, 1)]
    corners = [(2 * i + k, 2 * j + m) for i, j in pairs for k, m in pairs]
    patches = np.stack([x[:, i : i + 3, j : j + 3] for i, j in corners], axis=1)
    return patches.reshape(len(x), 4, 4, -1)


def error_and_slope(name, outputs, y):
    right = np.eye(CLASSES)[y]
    if name == "hinge":
        margins = outputs + 1 - right - (outputs * right).sum(axis=1, keepdims=True)
        return margins.max(axis=1), np.eye(CLASSES)[margins.argmax(axis=1)] - right
    chances = np.exp(outputs) / np.exp(outputs).sum(axis=1, keepdims=True)
    return -np.log((chances * right).sum(axis=1)), chances - right


def recomputed(name, game):
    """Each round's loss, and by layer its gradients and who was awake, from the plays alone."""
    hidden, out, rounds = weights_of(game, "hidden"), weights_of(game, "out"), []
    for t, (x, y) in enumerate(zip(*batches_of(name), strict=True)):
        # A dense layer is a convolution with one pool, which has one place.
        inputs = with_ones(windows(x) if name == "convolution" else x[:, None, None])
        sums = inputs @ hidden[t]
        gate = (sums > 0) & (sums == sums.max(axis=2, keepdims=True))
        if name == "monitor":
            (choice,) = game["metrics"]["choices"]["hidden"]
            gate &= np.arange(12) // 6 == choice.arm[t].reshape(-1, 1, 1, 1)
        features = with_ones((sums * gate).sum(axis=2).reshape(len(x), -1))
        losses, slope = error_and_slope(name, features @ out[t], y)
        back = (slope @ out[t, :-1].T).reshape(len(x), -1, 1, sums.shape[-1]) * gate
        below = np.einsum("bpqi,bpqu->iu", inputs, back) / len(x)
        rounds.append((losses.mean(), below, features.T @ slope / len(x), gate.any(axis=(0, 1, 2))))
    losses, below, above, awake = map(np.array, zip(*rounds, strict=True))
    always = np.ones((ROUNDS, CLASSES), bool)
    return losses, {"hidden": below, "out": above}, {"hidden": awake, "out": always}


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_losses_match_numpy_and_fall_and_nothing_is_nan(games, name):
    losses, _, _ = recomputed(name, games[name])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(games[name]))
    close(games[name]["metrics"]["loss"], losses)
    assert losses[-30:].mean() < losses[:10].mean()


@pytest.mark.parametrize("name", CASES)
def test_regret_matches_numpy(games, name):
    _, gradients, awake = recomputed(name, games[name])
    for layer, g in gradients.items():
        w, total = weights_of(games[name], layer)[:-1], g.sum(axis=0)
        if name == "regret_matching":
            best = -L1_RADIUS * np.abs(total).max(axis=0)
        else:  # with no set, the comparators are the ball of the largest norm played awake
            largest = (np.linalg.norm(w, axis=1) * awake[layer]).max(axis=0)
            best = -(L2_RADIUS if name == "nprop" else largest) * np.linalg.norm(total, axis=0)
        regret = ((g * w).sum(axis=(0, 1)) - best) / np.maximum(awake[layer].sum(axis=0), 1)
        close(games[name]["regret"][layer], regret)


@pytest.mark.parametrize("name", [name for name in CASES if name != "convolution"])
def test_sleepers_keep_their_weights_bit_for_bit(games, name):
    asleep = ~recomputed(name, games[name])[2]["hidden"]
    bits = weights_of(games[name], "hidden").view(np.int64)
    moved = (bits[1:] != bits[:-1]).any(axis=1)
    assert asleep.any() and moved.any()
    assert not (moved & asleep).any()


@pytest.mark.parametrize("name", ["convolution", "hinge"])
def test_sgd_steps_along_numpys_gradient(games, name):
    for layer, g in recomputed(name, games[name])[1].items():
        close(np.diff(weights_of(games[name], layer), axis=0), -0.05 * g)


@pytest.mark.parametrize(("name", "rate"), [("adam", 0.02), ("wide_adam", 0.005)])
def test_each_unit_runs_adam_on_its_waking_rounds_alone(games, name, rate):
    _, gradients, awake = recomputed(name, games[name])
    steps = np.diff(weights_of(games[name], "hidden"), axis=0)
    for unit, woke in enumerate(awake["hidden"].T):
        mean, square, wanted = 0, 0, []
        for count, g in enumerate(gradients["hidden"][woke, :, unit], 1):
            mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g**2
            scale = np.sqrt(square / (1 - 0.999**count)) + 1e-8
            wanted.append(-rate * mean / (1 - 0.9**count) / scale)
        close(steps[woke, :, unit].ravel(), np.ravel(wanted))


def test_play_ends_where_the_scan_does(games):
    game = games["adam"]
    scanned = game["end"]["params"], game["regret"], game["metrics"]["loss"]
    jax.tree.map(close, game["by_play"], scanned)


def test_regret_matching_plays_corners_in_proportion_to_their_regrets(games):
    game = games["regret_matching"]
    for layer, g in recomputed("regret_matching", game)[1].items():
        w = weights_of(game, layer)
        # The starting regrets are those whose mixture is the first play, for a first step of 0.3.
        slack = (1 - np.abs(w[0]).sum(axis=0) / L1_RADIUS) / (2 * len(w[0]))
        start = L1_RADIUS**2 / 0.3 * (np.maximum([w[0], -w[0]], 0) / L1_RADIUS + slack)
        own = (g * w[:-1]).sum(axis=1, keepdims=True)
        gains = np.array([own - L1_RADIUS * g, own + L1_RADIUS * g])
        plus, minus = np.maximum(start[:, None] + gains.cumsum(axis=1), 0)
        close(w[1:], L1_RADIUS * (plus - minus) / (plus + minus).sum(axis=1, keepdims=True))


def test_nprop_takes_newton_steps_and_projects_in_its_own_metric(games):
    def projected(point, matrix):
        def pulled_in(multiplier):
            return np.linalg.solve(matrix + multiplier * np.eye(len(point)), matrix @ point)

        return pulled_in(brentq(lambda m: np.linalg.norm(pulled_in(m)) - L2_RADIUS, 0, 1e6))

    was_outside = []
    for layer, gradients in recomputed("nprop", games["nprop"])[1].items():
        weights = weights_of(games["nprop"], layer)
        for w, own in zip(weights.transpose(2, 0, 1), gradients.transpose(2, 0, 1), strict=True):
            matrix = EPSILON * np.eye(w.shape[1])
            for t, g in enumerate(own):
                matrix += np.outer(g, g)
                point = w[t] - RATE * np.linalg.solve(matrix, g)
                was_outside.append(np.linalg.norm(point) > L2_RADIUS + 1e-9)
                close(w[t + 1], projected(point, matrix) if was_outside[-1] else point)
    assert 0.05 < np.mean(was_outside) < 0.95


def test_shared_nprop_starts_as_nprop_and_always_steps_downhill(games):
    game = games["nprop_shared"]
    for layer, g in recomputed("nprop_shared", game)[1].items():
        steps = np.diff(weights_of(game, layer), axis=0)
        close(steps[0], -RATE * g[0] / (EPSILON + (g[0] ** 2).sum(axis=0)))
        has_gradient = np.linalg.norm(g, axis=1) > 1e-3
        assert ((steps * g).sum(axis=1)[has_gradient] < 0).all()


def test_the_monitor_tries_both_blocks_and_changes_its_odds(games):
    (choice,) = games["monitor"]["metrics"]["choices"]["hidden"]
    assert set(choice.arm.ravel()) == {0, 1}
    close(choice.probabilities.sum(axis=-1), 1)
    assert np.ptp(choice.probabilities[..., 0]) > 0.01


if __name__ == "__main__":
    assert jax.config.jax_default_matmul_precision is None
    Path(sys.argv[1]).write_bytes(pickle.dumps({name: play(name) for name in CASES}))
