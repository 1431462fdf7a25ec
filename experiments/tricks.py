"""What each of the CPU's faster forms gains: a game is timed with it and without it, in turns."""

import argparse
import contextlib
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
import optax
from benchmark import noise
from common import print_table
from contestants import Contestant, ConvNet, Mlp, game
from threadpoolctl import threadpool_limits

import deepgames as dg

WORK: dict[str, Callable[[], Contestant]] = {
    "exact NProp": lambda: game(Mlp((64, 32)), dg.players.nprop(0.08, 0.06), noise(256, 16, 196)),
    "mnist-rm": lambda: game(
        Mlp((256, 256)), dg.players.regret_matching(dg.L1Ball(10.0)), noise(32, 100, 784)
    ),
    "mnist-conv": lambda: game(ConvNet(), optax.adam(1e-3), noise(2, 100, 28, 28, 1)),
    "digits": lambda: game(
        Mlp((32, 32)), dg.players.nprop(0.3, 1.0, dg.L2Ball(10.0)), noise(256, 1, 64)
    ),
}
# For each form: its work, the function in deepgames that applies it, and a plain one in its place.
FORMS = {
    "early choice": ("exact NProp", "_xla.in_place._chooses_early", lambda: False),
    "ordering": ("exact NProp", "game.rules.not_before", lambda earlier, tree: tree),
    "columns": (
        "mnist-rm",
        "units.population.move_units",
        lambda move, in_axes, out_axes, by_columns: jax.vmap(move, in_axes, out_axes),
    ),
    "patches": ("mnist-conv", "_xla.windows.jax.default_backend", lambda: "gpu"),
    "NProp's kernel": ("digits", "_xla.nprop_kernel.cpu_kernel", lambda name: None),
}


def ratios(form: str, turns: int) -> np.ndarray:
    work, place, plain = FORMS[form]
    field = []
    for context in (contextlib.nullcontext(), mock.patch(f"deepgames.{place}", plain)):
        jax.clear_caches()  # a form is chosen when a function is traced
        with context:
            field.append(WORK[work]())
    with threadpool_limits(1, "blas"):
        seconds = np.array([[one.seconds() for one in field] for _ in range(turns + 1)])[1:]
    return seconds[:, 1] / seconds[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--forms", nargs="+", choices=list(FORMS), default=list(FORMS))
    options, rows = parser.parse_args(), []
    for form in options.forms:
        low, ratio, high = np.quantile(ratios(form, options.turns), [0.25, 0.5, 0.75])
        rows.append([form, FORMS[form][0], f"{ratio:.3g} ({low:.3g} to {high:.3g})"])
    print(f"JAX {jax.__version__}")
    print_table(["form", "work", "time without it over time with it (quartiles)"], rows)


if __name__ == "__main__":
    main()
