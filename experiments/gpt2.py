"""What training costs at GPT-2-small's sizes, beside plain optax.

On an accelerator it is timed. On the CPU, XLA's plans for the full-size step stand in for that.
"""

import argparse
import collections
import functools
import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import print_table

import deepgames as dg
from deepgames import lab
from deepgames.network.stock.gpt import GPT

ADAMW, IN_A_LOOP = "optax AdamW", "the runner's step, in a loop"
RATE = 1e-3
NPROP = functools.partial(dg.nprop_optimiser, rounds=5000)  # as in the preset
# Dense bfloat16 TFLOP/s of the SXM boards, from NVIDIA's data sheets.
PEAK_TFLOPS = {"H100 80GB HBM3": 989, "H200": 989, "A100-SXM": 312}


class Work(NamedTuple):
    model: GPT
    batch: int
    context: int

    @property
    def tokens(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.context + 1), np.int32)

    @property
    def flops_a_token(self) -> float:
        """The model's own, counted as by Chowdhery et al., "PaLM", 2022, appendix B."""
        width, depth = self.model.width, self.model.depth
        multiplied = 12 * depth * width**2 + width * self.model.vocabulary
        return 6 * multiplied + 12 * depth * width * self.context

    def first_weights(self) -> Any:
        return self.model.init(jax.random.key(0), jnp.zeros((1, self.context), int))

    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        logits = self.model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


class Loop(NamedTuple):
    start: Callable[[], Any]
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array]]


def plain_loop(work: Work, tx: optax.GradientTransformation) -> Loop:
    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        value, grads = jax.value_and_grad(work.loss)(state[0], tokens)
        updates, after = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), after), value

    return Loop(lambda: (params := work.first_weights(), tx.init(params)), step)


def lean_muon() -> optax.GradientTransformation:
    """Muon as a speed-minded user would write it: matrices of one shape at once, in bfloat16."""

    def orthogonal(matrices: list[jax.Array]) -> list[jax.Array]:
        x = jnp.stack([m.T if len(m) > m.shape[1] else m for m in matrices]).astype(jnp.bfloat16)
        x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-7
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return [own.T if own.shape != m.shape else own for own, m in zip(x, matrices, strict=True)]

    def direction(updates: Any, _: None) -> Any:
        leaves, structure = jax.tree.flatten(updates)
        by_shape = collections.defaultdict(list)
        for at, leaf in enumerate(leaves):
            by_shape[tuple(sorted(leaf.shape))].append(at)
        for places in by_shape.values():
            for at, step in zip(places, orthogonal([leaves[at] for at in places]), strict=True):
                leaves[at] = -RATE * step.astype(jnp.float32)
        return structure.unflatten(leaves)

    def is_hidden(path: Any, leaf: jax.Array) -> bool:
        return leaf.ndim == 2 and "block" in jax.tree_util.keystr(path)

    muon = optax.chain(optax.trace(0.95, nesterov=True), optax.stateless(direction))
    return optax.partition(
        {True: muon, False: optax.adamw(RATE)}, lambda w: jax.tree.map_with_path(is_hidden, w)
    )


def own_loop(work: Work, player: Callable[[dg.Reading], Any]) -> Loop:
    """A user's loop, with the ledger."""
    reading = dg.read(work.loss, jax.eval_shape(work.first_weights), work.tokens)
    tx = optax.chain(dg.track_regret(layout=reading), player(reading))

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        value, grads, seen = reading.observe(state[0], tokens)
        updates, after = tx.update(grads, state[1], state[0], seen=seen)
        return (optax.apply_updates(state[0], updates), after), value

    return Loop(lambda: (params := work.first_weights(), tx.init(params)), step)


def game_loop(work: Work) -> Loop:
    game = dg.Game(work.model, dg.errors.sequence_cross_entropy, NPROP)

    def step(state: dg.GameState, tokens: jax.Array) -> tuple[dg.GameState, jax.Array]:
        state, metrics = game.step(state, (tokens[:, :-1], tokens[:, 1:]))
        return state, metrics["loss"]

    return Loop(lambda: game.init(jax.random.key(0), jnp.zeros((1, work.context), int)), step)


def loops(work: Work) -> dict[str, Loop]:
    return {
        ADAMW: plain_loop(work, optax.adamw(RATE)),
        "lean Muon": plain_loop(work, lean_muon()),
        "sleeping Adam, with the ledger": own_loop(
            work, lambda reading: dg.per_unit(optax.adam(RATE), layout=reading)
        ),
        "Muon, with the ledger": own_loop(work, lambda reading: dg.players.muon(reading, RATE)),
        "NProp, with the ledger": own_loop(work, NPROP),
        IN_A_LOOP: game_loop(work),
    }


def compiled(loop: Loop, work: Work) -> tuple[Any, float]:
    """The step, and the seconds that tracing and compiling it took."""
    state, began = jax.eval_shape(loop.start), time.perf_counter()
    program = jax.jit(loop.step, donate_argnums=0).lower(state, work.tokens).compile()
    return program, time.perf_counter() - began


def peak_bytes(program: Any) -> int:
    plan = program.memory_analysis()
    results = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.argument_size_in_bytes + plan.temp_size_in_bytes + results


def operations(loop: Loop, work: Work) -> collections.Counter[str]:
    """Those of the step as it is lowered for CUDA. A function counts each time it is called."""
    traced = jax.jit(loop.step).trace(jax.eval_shape(loop.start), work.tokens)
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {function.sym_name.value: function for function in module.body.operations}

    def count(op: Any) -> collections.Counter[str]:
        if op.name == "func.call":
            return count(functions[op.attributes["callee"].value].operation)
        inside = (own.operation for region in op.regions for block in region for own in block)
        return sum(map(count, inside), collections.Counter([op.name] * ("func." not in op.name)))

    return count(functions["main"].operation)


def estimates(work: Work) -> None:
    figures, while_loops = {}, {}
    for name, loop in loops(work).items():
        program, seconds = compiled(loop, work)
        counts, flops = operations(loop, work), program.cost_analysis()["flops"]
        figures[name] = np.array([flops / 1e12, peak_bytes(program) / 1e9, counts.total(), seconds])
        while_loops[name] = str(counts["stablehlo.while"])

    def cells(own: np.ndarray) -> list[str]:
        columns = zip(own, own / figures[ADAMW], [1, 1, 0, 1], strict=True)
        return [f"{value:,.{digits}f} ({ratio:.2f})" for value, ratio, digits in columns]

    headers = ["TFLOP, estimated", "peak GB, estimated", "operations", "compile, s", "loops"]
    rows = [[name, *cells(own), while_loops[name]] for name, own in figures.items()]
    print_table(["step", *headers], rows)


def time_the_runner(work: Work, rounds: int) -> tuple[float, float, float]:
    """A round's seconds by the wall's clock once it is under way, peak bytes, and compile time."""
    model, marks = work.model, list[tuple[int, float]]()
    with tempfile.TemporaryDirectory() as folder:
        count = 2 * rounds * work.batch * work.context
        ids = np.random.default_rng(0).integers(0, model.vocabulary, count, np.uint16)
        np.save(path := Path(folder) / "tokens.npy", ids)
        config = {
            "data": {"path": str(path), "format": "text", "context": work.context}
            | {"vocabulary": model.vocabulary, "evaluated": work.batch},
            "model": {"name": "gpt", "width": model.width, "depth": model.depth},
            "player": "nprop_optimiser",
            "train": {"rounds": rounds, "batch_size": work.batch, "precision": "bfloat16"}
            | {"log_every": rounds // 4},
        }
        run = lab.run(
            config,
            {"model.heads": model.heads},
            out=Path(folder) / "run",
            on_progress=lambda played, *_: marks.append((played, time.perf_counter())),
        )
    # By the first row of metrics, all that it runs again and again has been compiled.
    (first, began), *_, (last, ended) = (mark for mark in marks if mark[0] > rounds // 4)
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", np.nan)
    return (ended - began) / (last - first), peak, run.summary["compile_seconds"]


def timings(work: Work, rounds: int, turns: int, peak_flops: float) -> None:
    runner = time_the_runner(work, 4 * rounds * turns)  # first, so that the peak is its own
    gc.collect()
    tokens = jax.random.randint(jax.random.key(0), work.tokens.shape, 0, work.model.vocabulary)
    field = loops(work)
    programs = {name: compiled(loop, work) for name, loop in field.items()}
    states = {name: jax.jit(loop.start)() for name, loop in field.items()}

    def turn(name: str) -> float:
        began = time.perf_counter()
        for _ in range(rounds):
            states[name], _ = programs[name][0](states[name], tokens)
        jax.block_until_ready(states[name])
        return (time.perf_counter() - began) / rounds

    seconds = np.median([[turn(name) for name in field] for _ in range(turns + 1)][1:], axis=0)
    found = {
        name: (own, peak_bytes(program), compiling)
        for own, (name, (program, compiling)) in zip(seconds, programs.items(), strict=True)
    }
    rows = []
    for name, (own, peak, compiling) in (found | {"the runner": runner}).items():
        speed = work.batch * work.context / own
        cells = [
            f"{speed:,.0f}",
            f"{own / found[ADAMW][0]:.3f}",
            f"{speed * work.flops_a_token / peak_flops:.1%}",
            f"{peak / 1e9:.2f}",
            f"{compiling:.1f}",
        ]
        rows.append([name, *("-" if "nan" in cell else cell for cell in cells)])
    headers = ["tokens a second", "time over AdamW's", "share of peak", "peak GB", "compile, s"]
    print_table(["loop", *headers], rows)
    print(f"The runner takes {runner[0] / found[IN_A_LOOP][0]:.3f} times its step in a loop.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32, help="windows in a round")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--peak-tflops", type=float, help="the device's, in dense bfloat16")
    parser.add_argument("--small", action="store_true", help="time a small model, on any device")
    options, device = parser.parse_args(), jax.devices()[0]
    work = Work(GPT(50304, dtype=jnp.bfloat16), options.batch, 1024)
    if options.small:
        work = Work(GPT(256, width=64, depth=2, heads=2, dtype=jnp.bfloat16), options.batch, 32)
    print(
        f"{work.batch * work.context:,} tokens a round; {device.device_kind}; JAX {jax.__version__}"
    )
    if device.platform == "cpu" and not options.small:
        return estimates(work)
    known = [peak for kind, peak in PEAK_TFLOPS.items() if kind in device.device_kind]
    # A turn is as long as NProp's refresh, so that each holds one of those.
    timings(work, 32, options.turns, 1e12 * (options.peak_tflops or [*known, np.nan][0]))


if __name__ == "__main__":
    main()
