"""What would make NProp and its rivals slow on an accelerator, looked for in its programs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames.network.stock.transformer import Transformer
from deepgames.players.muon import newton_schulz
from tests.lab.test_accelerators import experiment_for

pytestmark = pytest.mark.slow
FACTORISATION = re.compile("cholesky|triangular_solve|potrf|trsm|syev|eigh|geqrf|qr|svd", re.I)


def factorisations(experiment, platform):
    """For each one in a round, whether it is inside a branch."""
    batch = experiment.sample(experiment.source.batch_size)
    traced = jax.jit(experiment.game.step).trace(experiment.shapes, batch)
    module = traced.lower(lowering_platforms=(platform,)).compiler_ir()
    functions = {function.sym_name.value: function for function in module.body.operations}

    def inside(op):
        return [own.operation for region in op.regions for block in region for own in block]

    def walk(op, is_guarded):
        attributes = op.attributes
        target = attributes["call_target_name"].value if "call_target_name" in attributes else ""
        if FACTORISATION.search(f"{op.name.replace('sqrt', '')} {target}"):
            yield is_guarded
        is_guarded |= op.name == "stablehlo.case" and len(op.regions) > 1
        if op.name == "func.call":
            op = functions[attributes["callee"].value].operation
        for own in inside(op):
            yield from walk(own, is_guarded)

    return list(walk(functions["main"].operation, False))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_factorises_only_in_the_rounds_that_refresh(platform):
    small = {"model.depth": 1}
    assert set(factorisations(experiment_for("text-nprop", small), platform)) == {True}
    every_round = {"player": {"name": "one_sided_shampoo", "learning_rate": 0.1}}
    assert False in factorisations(experiment_for("digits-maxout", every_round), platform)


def lowered(step, *arguments):
    return jax.jit(step).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def game_step(model, player, tokens):
    game = dg.Game(model, dg.errors.sequence_cross_entropy, player)
    state = jax.eval_shape(game.init, jax.random.key(0), tokens)
    return lowered(game.step, state, (tokens, tokens))


def test_a_deep_models_step_has_few_more_operations_than_optaxs_adamw():
    model, tokens = Transformer(50257, 1024, 768, 12, 12), np.zeros((8, 1024), np.int32)
    tx, params = optax.adamw(1e-3), jax.eval_shape(model.init, jax.random.key(0), tokens)

    def loss(params, tokens):
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    def plain_step(params, state, tokens):
        updates, state = tx.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    plain = lowered(plain_step, params, jax.eval_shape(tx.init, params), tokens)
    nprop, sleeping = (game_step(model, p, tokens) for p in (dg.nprop_optimiser, optax.adam(1e-3)))
    assert nprop.count("stablehlo.") <= 1.3 * plain.count("stablehlo.")
    assert nprop.count("stablehlo.while") <= 16
    assert sleeping.count("stablehlo.") <= 1.5 * plain.count("stablehlo.")
    # One call for all the 768-wide layers of attention, one for those up, and one for those down.
    assert len(re.findall(r"custom_call @\w*potrf|stablehlo.cholesky", nprop)) <= 3
    assert re.search(r"(potrf|cholesky).*tensor<48x1x1x768x768xf32>", nprop)  # and not in a loop


@pytest.mark.parametrize("rule", [dg.nprop_optimiser, dg.players.muon, dg.players.soap])
def test_the_matrix_rules_follow_one_policy_for_precision(rule):
    w, x = [np.ones((6, 4), "f"), np.ones((4, 2), "f")], np.ones((9, 6), "f")
    with jax.default_matmul_precision(None):
        reading = dg.read(lambda w, x: jax.numpy.tanh(x @ w[0]).dot(w[1]).sum(), w, x)
        tx, (_, grads, seen) = rule(reading), reading.observe(w, x)
        text = lowered(lambda g, s, seen: tx.update(g, s, w, seen=seen), grads, tx.init(w), seen)
    products = [line for line in text.splitlines() if "dot_general" in line]
    kinds = {"half" if "bf16" in p else "full" if "HIGHEST" in p else "usual" for p in products}
    # Newton-Schulz is in half precision, moments are in full, and applying them is as usual.
    wanted = {"muon": {"half"}, "soap": {"full", "usual"}, "nprop": {"half", "full", "usual"}}
    assert kinds == wanted[rule.__name__.split("_")[0]]
    assert not any("bf16" in p and "HIGHEST" in p for p in products)


def test_newton_schulz_in_bfloat16_still_brings_singular_values_near_to_one(monkeypatch):
    stack = np.random.default_rng(0).normal(size=(2, 96, 32)).astype("f")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *v, cpu, default: default(*v))
    found = np.asarray(newton_schulz(stack, 5))
    left, _, right = np.linalg.svd(stack, full_matrices=False)
    in_the_same_bases = left.mT @ found @ right.mT
    values = np.diagonal(in_the_same_bases, axis1=1, axis2=2)
    assert 0.6 < values.min() and values.max() < 1.25
    assert 1e-4 < np.abs(in_the_same_bases - values[..., None] * np.eye(32)).max() < 0.1


def test_a_round_at_gpt2s_size_has_few_more_flops_than_adamws():
    model, tokens = Transformer(50257, 1024, 768, 12, 12), np.zeros((32, 1024), np.int32)

    def flops(player):
        game = dg.Game(model, dg.errors.sequence_cross_entropy, player)
        state = jax.eval_shape(game.init, jax.random.key(0), tokens)
        return jax.jit(game.step).lower(state, (tokens, tokens)).cost_analysis()["flops"]

    ratio = flops(dg.nprop_optimiser) / flops(dg.players.adamw)
    print(f"NProp's flops over AdamW's, in a round that refreshes: {ratio:.3f}")
    assert 1 < ratio < 1.1


GATHERS = """
import json
from deepgames.lab.train.engine import Engine
from tests.lab.test_accelerators import experiment_for

counts = {}
for shard in ("batch", "units"):
    engine = Engine(experiment_for("text-nprop", {"train.shard": shard, "model.depth": 1}))
    engine.device_bytes()
    (program,) = (own for name, own in engine._compiled.items() if name.startswith("_chunk"))
    counts[shard] = program.as_text().count(" all-gather(")
print(json.dumps(counts))
"""


def test_nothing_is_gathered_when_devices_divide_the_batch():
    two = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command, root = [sys.executable, "-c", GATHERS], Path(__file__).parents[2]
    counts = json.loads(subprocess.check_output(command, env=two, cwd=root))
    assert counts["batch"] == 0 < counts["units"]
