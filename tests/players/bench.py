"""The table of every player, and one compiled run for each player and set. A player is one row."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import deepgames as dg
from deepgames import players as p
from tests.players import oracles as o

D, ROUNDS = 3, 1000
SETS = {"l2": dg.L2Ball(1.5), "l1": dg.L1Ball(1.5), "box": dg.Box(0.5), "simplex": dg.Simplex()}
PLAIN = {"l2": ("l2", 1.5), "l1": ("l1", 1.5), "box": ("box", 0.5), "simplex": ("simplex", 1.0)}


class Row(NamedTuple):
    sets: str  # check_player tries the first
    make: Callable  # set -> player
    oracle: Callable  # first play, plain set -> rule
    bound_on: str | None = "external"


def _matching(**options):
    return lambda w, s: o.over_corners(w, s, lambda q: o.matching(q, s[1] ** 2 / 0.3, **options))


def _swapping(learner):
    return lambda w, s: o.over_corners(w, s, lambda q: o.blum_mansour(q, lambda q: learner(q, s)))


def _theorem(w, s):
    beta = min(1 / (4 * 2.5 * o.diameter(s, D)), 0.5) / 2
    return o.nprop(w, s, 1 / beta, 1 / (beta * o.diameter(s, D)) ** 2)


PLAYERS = {
    "ogd": Row("box l1", lambda s: p.ogd(0.05, s), lambda w, s: o.ogd(w, s, lambda *_: 0.05)),
    "ogd_sqrt": Row(
        "l2", lambda s: p.ogd_sqrt(1.0, s), lambda w, s: o.ogd(w, s, lambda t, _: t**-0.5)
    ),
    "ogd_adaptive": Row(
        "l2 simplex",
        lambda s: p.ogd_adaptive(within=s),
        lambda w, s: o.ogd(w, s, lambda _, squares: o.diameter(s, D) / np.sqrt(2 * squares)),
    ),
    "optimistic_ogd": Row(
        "box l2", lambda s: p.optimistic_ogd(0.02, s), lambda w, s: o.optimistic_ogd(w, s, 0.02)
    ),
    "adagrad": Row("box l2 l1 simplex", lambda s: p.adagrad(within=s), o.adagrad),
    "coin_betting": Row("l2 box", p.coin_betting, o.coin_betting, None),
    "regret_matching": Row("l1 simplex", p.regret_matching, _matching()),
    "regret_matching_plus": Row("simplex l1", p.regret_matching_plus, _matching(plus=True)),
    "predictive_regret_matching_plus": Row(
        "l1 simplex", p.predictive_regret_matching_plus, _matching(plus=True, predictive=True)
    ),
    "discounted_regret_matching_plus": Row(
        "simplex l1",
        p.discounted_regret_matching_plus,
        _matching(plus=True, discount=0.9999),
        None,
    ),
    "exponential_weights": Row(
        "l1 simplex",
        lambda s: p.exponential_weights(s, 0.1),
        lambda w, s: o.over_corners(w, s, lambda q: o.hedge(q, 0.1)),
    ),
    "blum_mansour": Row(
        "simplex l1",
        lambda s: p.blum_mansour(p.regret_matching_plus(s)),
        _swapping(lambda q, s: o.matching(q, s[1] ** 2 / 0.3, plus=True)),
        "swap",
    ),
    "blum_mansour/hedge": Row(
        "l1",
        lambda s: p.blum_mansour(p.exponential_weights(s, 0.3)),
        _swapping(lambda q, _: o.hedge(q, 0.3)),
        "swap",
    ),
    "affine_maps": Row("l2", p.affine_maps, o.affine_maps, "affine"),
    "nprop": Row(
        "l2 l1 box simplex",
        lambda s: p.nprop(1.0, 0.5, s),
        lambda w, s: o.nprop(w, s, 1.0, 0.5),
        None,
    ),
    "nprop_theorem": Row("l2", lambda s: p.nprop_theorem(s, 2.5, 0.5), _theorem, "ps_pred"),
}
CASES = [(name, kind) for name, row in PLAYERS.items() for kind in row.sets.split()]


def first_play(kind):
    return np.array([0.6, 0.3, 0.1] if kind == "simplex" else [0.4, -0.3, 0.1])


def _streams():
    """{name: (given, push)}. The gradient is `given`, plus `push` times a unit vector at w."""
    rng, t = np.random.default_rng(0), np.arange(ROUNDS)[:, None]
    noise, pull = rng.uniform(-1, 1, (ROUNDS, D)), np.array([0.4, -0.3, 0.35])
    random = (noise + pull) * (t % 7 != 0)  # zero gradients, the first among them
    return {
        "random": (random, 0.0),
        "alternating": (pull * np.where(t == 0, 0.5, (-1.0) ** t), 0.0),
        "switching": (np.where(t < ROUNDS // 3, pull, -pull), 0.0),
        "growing": (noise * 1.01**t / 100, 0.0),
        "sparse": (noise * (t % 50 == np.arange(D)) * [1, 1e-6, 0], 0.0),
        "punishing": (0.01 * noise, 1.0),
    }


STREAMS = _streams()


class Run(NamedTuple):
    gradients: np.ndarray
    plays: np.ndarray  # one more than there are gradients
    bounds: np.ndarray | None  # after each round
    measured: np.ndarray | None


@functools.cache
def runs(name, kind):
    """{stream: Run}, in float64."""
    with jax.enable_x64(True):
        player, first = PLAYERS[name].make(SETS[kind]), jnp.asarray(first_play(kind))

        @jax.jit
        def play(given, push):
            def step(carry, g):
                w, state = carry
                away = w - (1 / D if kind == "simplex" else 0)
                g = g + push * away / (jnp.linalg.norm(away) + 1e-30)
                update, state = player.update(g, state, w)
                w = w + update
                figures = [f and f(state, w) for f in (player.bound, player.measured)]
                return (w, state), Run(g, w, *figures)

            run = jax.lax.scan(step, (first, player.init(first)), given)[1]
            return run._replace(plays=jnp.concatenate([first[None], run.plays]))

        return {stream: jax.device_get(play(*losses)) for stream, losses in STREAMS.items()}
