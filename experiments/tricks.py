"""What each of the faster forms in `_xla` buys: a game with it, raced against the same without."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from benchmark import noise
from common import print_table
from contestants import Contestant, ConvNet, Mlp, game
from threadpoolctl import threadpool_limits

import deepgames as dg
from deepgames import lab

SWITCH = "DEEPGAMES_PLAIN_JAX"
WORK: dict[str, Callable[[], Contestant]] = {
    "wide, sleeping Adam": lambda: game(Mlp((1024, 1024)), optax.adam(1e-3), noise(16, 100, 784)),
    "mnist-rm": lambda: game(
        Mlp((256, 256)), dg.players.regret_matching(dg.L1Ball(10.0)), noise(32, 100, 784)
    ),
    "mnist-nprop": lambda: game(
        Mlp((256, 256)), dg.players.nprop_shared(0.04, 0.01, rank=16), noise(32, 100, 784)
    ),
    "exact NProp": lambda: game(Mlp((64, 32)), dg.players.nprop(0.08, 0.06), noise(256, 16, 196)),
    "784-128-10, sleeping Adam": lambda: game(Mlp((128,)), optax.adam(1e-3), noise(128, 32, 784)),
    "mnist-conv": lambda: game(ConvNet(), optax.adam(1e-3), noise(2, 100, 28, 28, 1)),
    "digits": lambda: game(
        Mlp((32, 32)), dg.players.nprop(0.3, 1.0, dg.L2Ball(10.0)), noise(256, 1, 64)
    ),
    "tiny, sleeping Adam": lambda: game(Mlp((32, 32)), optax.adam(1e-3), noise(4000, 1, 64)),
}
RACES = {
    "wide, sleeping Adam": ["early_choice", "cpu_precision"],
    "784-128-10, sleeping Adam": ["unmasked_stores", "ordering"],
    "exact NProp": ["joint_gradient"],
    "mnist-rm": ["columns", "slab_sums"],
    "mnist-conv": ["patches"],
    "digits": ["nprop_kernel"],
    "tiny, sleeping Adam": ["one_kernel"],
}


@contextlib.contextmanager
def without(trick: str) -> Iterator[None]:
    os.environ[SWITCH] = trick
    jax.clear_caches()  # the switch is read when a function is traced
    try:
        yield
    finally:
        del os.environ[SWITCH]


def row(trick: str, work: str, ratios: Any) -> list[str]:
    low, ratio, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return [trick, work, f"{ratio:.3g} ({low:.3g} to {high:.3g})"]


def race_in_rounds(work: str, tricks: list[str], turns: int) -> Iterator[list[str]]:
    field = []
    for trick in ["0", *tricks]:
        with without(trick):
            field.append(WORK[work]())
    with threadpool_limits(1, "blas"):
        seconds = np.array([[one.seconds() for one in field] for _ in range(turns + 1)])[1:]
    for trick, own in zip(tricks, seconds.T[1:], strict=True):
        yield row(trick, work, own / seconds[:, 0])


def race_in_the_runner(turns: int) -> Iterator[list[str]]:
    """These two act on a whole command, not on a round."""

    def training(trick: str) -> float:
        with tempfile.TemporaryDirectory() as scratch, without(trick):
            x, y = (np.asarray(values[0]) for values in noise(1, 14_000, 784))
            config = {"data.name": None, "train.epochs": 3}
            return lab.run("mnist-nprop", config, data=(x, y), out=scratch).summary["train_seconds"]

    def first_run(trick: str) -> float:
        code = "import sys, time; from deepgames import lab; began = time.perf_counter(); "
        code += "lab.run('digits', out=sys.argv[1]); print(time.perf_counter() - began)"
        with tempfile.TemporaryDirectory() as out:
            command, settings = [sys.executable, "-c", code, out], os.environ | {SWITCH: trick}
            return float(subprocess.check_output(command, env=settings))

    for trick, work, seconds in [
        ("one_lapack_thread", "mnist-nprop", training),
        ("quick_compile", "a run of digits", first_run),
    ]:
        yield row(trick, work, [seconds(trick) / seconds("0") for _ in range(turns)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--command-turns", type=int, default=1, help="0 leaves commands out")
    parser.add_argument("--only", nargs=2, action="append", metavar=("WORK", "TRICK,TRICK"))
    options = parser.parse_args()
    races = {work: tricks.split(",") for work, tricks in options.only or ()} or RACES
    rows = [r for work in races for r in race_in_rounds(work, races[work], options.turns)]
    if options.command_turns:
        rows += race_in_the_runner(options.command_turns)
    print(f"JAX {jax.__version__}")
    print_table(["trick", "work", "time without it over time with it (quartiles)"], rows)


if __name__ == "__main__":
    main()
