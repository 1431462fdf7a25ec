"""What each ingredient of untuned NProp gives, by length, and what it does to trained weights."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import optax
from common import interval, print_table
from jaxtyping import PyTree
from threadpoolctl import threadpool_limits

import deepgames as dg
from deepgames.lab.config.built_ins import warmup_decay
from deepgames.network.stock.transformer import Transformer
from deepgames.players import balls

BATCH, CONTEXT, HELD_OUT, CHUNK = 16, 32, 1024, 25
MODEL = Transformer(256, CONTEXT, width=64, depth=2, heads=2)
Maker = Callable[[dg.Reading, jax.Array, PyTree], optax.GradientTransformation]


class Recipe(NamedTuple):
    """These are traced, so that one compilation serves every variant."""

    damping: float = 0.1
    radius: float = balls.HIDDEN.radius
    first_pace: float = balls.FIRST_PACE
    momentum: float = np.nan  # which leaves it to the number of rounds


NO_PACE = "The full step from the first round"
VARIANTS = {
    "No whitening": Recipe(damping=1e6),
    "No balls for hidden units": Recipe(radius=1e6),
    "Momentum 0.9 at every length": Recipe(momentum=0.9),
    NO_PACE: Recipe(first_pace=1.0),
}


def loss(params: PyTree, tokens: jax.Array) -> jax.Array:
    logits = MODEL.apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def nprop(reading: dg.Reading, rounds: jax.Array, recipe: Recipe) -> optax.GradientTransformation:
    is_set = recipe.momentum > 0
    momentum = jax.numpy.where(is_set, recipe.momentum, balls.momentum_for(rounds))
    tx = dg.nprop_optimiser(reading, rounds=rounds, damping=recipe.damping, momentum=momentum)

    def init(params: PyTree) -> optax.OptState:
        """The first state holds the radii and the pace."""
        hidden = balls.HIDDEN._replace(radius=recipe.radius)
        with mock.patch.multiple(balls, HIDDEN=hidden, FIRST_PACE=recipe.first_pace):
            return dg.nprop_optimiser(reading, rounds=rounds).init(params)

    return optax.GradientTransformationExtraArgs(init, tx.update)


def adamw(reading: dg.Reading, rounds: jax.Array, rate: float) -> optax.GradientTransformation:
    return dg.players.adamw(reading, warmup_decay(rate, rounds))


def windows_of(path: Path) -> np.ndarray:
    """They do not overlap, and are shuffled once. The first are held out."""
    text = np.fromfile(path, np.uint8)
    windows = text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return np.random.default_rng(0).permutation(windows).astype(np.int32)


@jax.jit
def first_weights(seed: int) -> PyTree:
    return MODEL.init(jax.random.key(seed), np.zeros((1, CONTEXT), np.int32))


@jax.jit
def score(params: PyTree, held_out: jax.Array) -> jax.Array:
    return jax.lax.map(
        lambda batch: loss(params, batch), held_out.reshape(-1, 32, CONTEXT + 1)
    ).mean()


def trainer(make: Maker) -> Callable[[PyTree, np.ndarray, PyTree], PyTree]:
    """A function from first weights, all the batches and a setting, to the last weights."""
    reading = dg.read(loss, first_weights(0), np.zeros((BATCH, CONTEXT + 1), np.int32))
    start = jax.jit(lambda params, *given: (params, make(reading, *given).init(params)))

    @jax.jit
    def play(carry: PyTree, batches: jax.Array, *given: PyTree) -> PyTree:
        def step(carry: PyTree, batch: jax.Array) -> tuple[PyTree, None]:
            _, grads, seen = reading.observe(carry[0], batch)
            updates, state = make(reading, *given).update(grads, carry[1], carry[0], seen=seen)
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, carry, batches)[0]

    def train(params: PyTree, batches: np.ndarray, setting: PyTree) -> PyTree:
        carry = start(params, len(batches), setting)
        for chunk in batches.reshape(-1, CHUNK, *batches.shape[1:]):
            carry = play(carry, chunk, len(batches), setting)
        return carry[0]

    return train


def batches_of(windows: np.ndarray, seed: int, first: int, stop: int) -> np.ndarray:
    if len(windows) < HELD_OUT + stop * BATCH:
        raise SystemExit(f"That text is too short to play {stop} rounds with no repeat.")
    order = np.random.default_rng(seed).permutation(windows[HELD_OUT:])
    return order[first * BATCH : stop * BATCH].reshape(-1, BATCH, CONTEXT + 1)


@threadpool_limits.wrap(1, "blas")
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file to train on")
    parser.add_argument("other", type=Path, help="another, on which to go on training")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    lengths, more = ([CHUNK], CHUNK) if options.quick else ([75, 300, 1200], 100)
    seeds, windows = range(1, options.seeds + 1), windows_of(options.text)
    by_nprop, by_adamw = trainer(nprop), trainer(adamw)

    def trained(recipe: Recipe, rounds: int) -> list[PyTree]:
        return [
            by_nprop(first_weights(s), batches_of(windows, s, 0, rounds), recipe) for s in seeds
        ]

    def scores(weights: list[PyTree], text: np.ndarray = windows) -> np.ndarray:
        return np.array([score(params, text[:HELD_OUT]) for params in weights])

    whole = {rounds: trained(Recipe(), rounds) for rounds in lengths}
    rows = [["Loss with all of them", *(interval(scores(w), ".3f") for w in whole.values())]]
    for name, recipe in VARIANTS.items():
        gaps = (scores(trained(recipe, rounds)) - scores(whole[rounds]) for rounds in lengths)
        rows.append([name, *(interval(gap, ".3f") for gap in gaps)])
    print_table(["Ingredients", *(f"{rounds:,} rounds" for rounds in lengths)], rows)

    def tuned_further(text: np.ndarray) -> list[np.ndarray]:
        def losses(train: Callable[..., PyTree], setting: PyTree, count: int) -> np.ndarray:
            later = (batches_of(text, s, lengths[-1], lengths[-1] + more) for s in seeds[:count])
            pairs = zip(whole[lengths[-1]], later, strict=False)
            return scores([train(params, batches, setting) for params, batches in pairs], text)

        rate = min(3e-5 * 3.0 ** np.arange(7), key=lambda rate: losses(by_adamw, rate, 1)[0])
        players = (by_adamw, rate), (by_nprop, Recipe()), (by_nprop, VARIANTS[NO_PACE])
        return [scores(whole[lengths[-1]], text), *(losses(*one, len(seeds)) for one in players)]

    texts = {"More of the same text": windows, "Another text": windows_of(options.other)}
    rows = [[n, *(interval(own, ".3f") for own in tuned_further(t))] for n, t in texts.items()]
    print_table([f"{more} more rounds", "Before", "Tuned AdamW", "NProp", NO_PACE], rows)


if __name__ == "__main__":
    main()
