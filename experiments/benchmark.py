"""What playing the game costs beside ordinary training: interleaved, with compilation apart."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import contestants
import jax
import numpy as np
import optax
import pandas as pd
from common import print_table
from contestants import Batches, Contestant, ConvNet, Mlp, game, plain_adam
from threadpoolctl import threadpool_limits

import deepgames as dg
from deepgames.network.stock.transformer import Transformer

SCAN, PYTHON, SLEEPING = "optax Adam, scanned", "optax Adam, from Python", "sleeping Adam"
Race = tuple[int, dict[str, Contestant]]  # rounds a turn; the first contestant is the baseline


def noise(rounds: int, batch: int, *shape: int) -> Batches:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rounds, batch, *shape), np.float32)
    return jax.device_put((x, rng.integers(0, 10, (rounds, batch), np.int32)))


def _adams(widths: tuple[int, ...], data: Batches) -> dict[str, Contestant]:
    return {
        SCAN: plain_adam(Mlp(widths, gated=False), data, scanned=True),
        PYTHON: plain_adam(Mlp(widths, gated=False), data, scanned=False),
        SLEEPING: game(Mlp(widths), optax.adam(1e-3), data),
    }


def wide(width: int = 1024, batch: int = 100) -> Race:
    widths, data = (width, width), noise(32, batch, 784)
    field = _adams(widths, data)
    field["regret matching"] = game(Mlp(widths), dg.players.regret_matching(dg.L1Ball(10.0)), data)
    shared = dg.players.nprop_shared(0.01, 0.01, rank=16)
    field["shared NProp, rank 16"] = game(Mlp(widths), shared, data)
    if contestants.is_installed("torch"):
        field["PyTorch, fused Adam"] = contestants.torch_adam(widths, data)
    if contestants.is_installed("kfac_jax"):
        try:
            (rival := contestants.kfac(Mlp(widths, gated=False), data)).seconds()
            field["kfac-jax"] = rival
        except Exception as error:  # it leans on JAX's internals, and lags behind them
            print(f"kfac-jax is left out, as it fails with JAX {jax.__version__}: {error!r}")
    return 32, field


def convolution() -> Race:
    data = noise(4, 100, 28, 28, 1)
    return 4, {
        PYTHON: plain_adam(ConvNet(gated=False), data, scanned=False),
        SCAN: plain_adam(ConvNet(gated=False), data, scanned=True),
        SLEEPING: game(ConvNet(), optax.adam(1e-3), data),
    }


def tiny() -> Race:
    field = _adams((32, 32), noise(2000, 1, 64))
    return 2000, {PYTHON: field.pop(PYTHON), **field}


def exact_nprop() -> Race:
    data = noise(256, 16, 196)
    field = _adams((64, 32), data)
    return 256, field | {"exact NProp": game(Mlp((64, 32)), dg.players.nprop(0.08, 0.06), data)}


def transformer(width: int = 128, depth: int = 2, batch: int = 16, context: int = 64) -> Race:
    """The stock transformer, whose feed-forward layers are rectifiers, on bytes."""
    model = Transformer(256, context, width, depth)
    tokens = np.random.default_rng(0).integers(0, 256, (4, batch, context + 1), np.int32)
    data = jax.device_put((tokens[..., :-1], tokens[..., 1:]))
    return 4, {
        PYTHON: plain_adam(model, data, scanned=False),
        SCAN: plain_adam(model, data, scanned=True),
        "plain Adam, in a game": game(model, dg.whole(optax.adam(1e-3)), data),
        SLEEPING: game(model, optax.adam(1e-3), data),
    }


def whole_model_rules(width: int = 256, batch: int = 128, context: int = 64) -> Race:
    """A turn has as many rounds as NProp's refresh, so that each turn holds one of those."""
    model, rounds = Transformer(256, context, width, 2), 32
    tokens = np.random.default_rng(0).integers(0, 256, (rounds, batch, context + 1), np.int32)
    data = jax.device_put((tokens[..., :-1], tokens[..., 1:]))
    rules = {"AdamW": dg.players.adamw, "NProp": dg.nprop_optimiser}
    return rounds, {f"{name}, in a game": game(model, rule, data) for name, rule in rules.items()}


def gan(in_turn: bool, width: int = 512, batch: int = 256) -> Race:
    """Two teams. The maker is 64-512-512-784, and the critic 784-512-512-1."""
    data = noise(8, batch, 64)[0], noise(8, batch, 784)[0]
    return 8, {
        PYTHON: contestants.plain_gan(width, data, in_turn=in_turn, scanned=False),
        SCAN: contestants.plain_gan(width, data, in_turn=in_turn, scanned=True),
        "plain Adam, in a game": contestants.gan_game(
            width, dg.whole(optax.adam(1e-4)), data, in_turn=in_turn
        ),
        SLEEPING: contestants.gan_game(width, optax.adam(1e-4), data, in_turn=in_turn),
    }


def reading_seconds() -> float:
    """How long `read` takes on a transformer of distilgpt2's shapes, for 1,024 tokens."""
    model, tokens = Transformer(50257, 1024, 768, 6, 12), np.zeros((1, 1024), np.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    began = time.perf_counter()
    dg.read(lambda variables, x: model.apply(variables, x).mean(), variables, tokens)
    return time.perf_counter() - began


def tenfold() -> Race:
    """Times are for a whole turn here, as the turns differ in length."""
    sizes = {
        "784-128-10, batch 32, 64 rounds": (64, 32, 128),
        "ten times the rounds": (640, 32, 128),
        "ten times the examples a round": (64, 320, 128),
        "ten times the units": (64, 32, 1280),
    }
    return 1, {
        name: game(Mlp((units,)), optax.adam(1e-3), noise(rounds, batch, 784))
        for name, (rounds, batch, units) in sizes.items()
    }


RACES = {
    "wide": ("784-1024-1024-10, batch 100", wide),
    "conv": ("mnist-conv, batch 100", convolution),
    "tiny": ("64-32-32-10, batch 1", tiny),
    "nprop": ("196-64-32-10, batch 16", exact_nprop),
    "transformer": ("transformer of width 128, 1,024 tokens", transformer),
    "optimiser": ("transformer of width 256, 8,192 tokens", whole_model_rules),
    "gan": ("GAN of width 512, batch 256, in turn", lambda: gan(in_turn=True)),
    "gan-at-once": ("GAN of width 512, batch 256, at once", lambda: gan(in_turn=False)),
    "tenfold": ("sleeping Adam, whole turns", tenfold),
    "accelerator": ("784-4096-4096-10, batch 1024", lambda: wide(4096, 1024)),
}


def run_race(work: str, race: Race, turns: int) -> Iterator[dict[str, Any]]:
    rounds, field = race
    seconds = np.array([[one.seconds() for one in field.values()] for _ in range(turns + 1)])[1:]
    for (name, one), own in zip(field.items(), seconds.T, strict=True):
        low, ratio, high = np.quantile(own / seconds[:, 0], [0.25, 0.5, 0.75])  # turn by turn
        yield {
            "work": work,
            "contestant": name,
            "median_ms": 1e3 * np.median(own) / rounds,
            "ratio": ratio,
            "ratio_q1": low,
            "ratio_q3": high,
            "compile_seconds": one.compile_seconds,
            "peak_mb": one.peak_bytes / 1e6,
        }


@threadpool_limits.wrap(1, "blas")  # as in the runner; PyTorch loads later, so keeps its own
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=list(RACES))
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark.csv"))
    options = parser.parse_args()
    names = options.races or list(RACES)[: -1 if jax.default_backend() == "cpu" else None]
    table = pd.DataFrame(
        row for name in names for row in run_race(RACES[name][0], RACES[name][1](), options.turns)
    )
    options.out.parent.mkdir(parents=True, exist_ok=True)
    table.assign(jax=jax.__version__, device=jax.devices()[0].device_kind).to_csv(
        options.out, index=False
    )
    rows = [
        [
            row.work,
            row.contestant,
            f"{row.median_ms:.3g}",
            f"{row.ratio:.3g} ({row.ratio_q1:.3g} to {row.ratio_q3:.3g})",
            *(f"{value:.3g}".replace("nan", "-") for value in (row.compile_seconds, row.peak_mb)),
        ]
        for row in table.itertuples()
    ]
    print_table(["work", "contestant", "ms", "ratio (quartiles)", "compile, s", "peak MB"], rows)
    if "transformer" in names:
        print(f"Reading a transformer of distilgpt2's shapes took {reading_seconds():.2g} s.")
    print(f"Written to {options.out}")


if __name__ == "__main__":
    main()
