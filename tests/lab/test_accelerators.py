"""Every preset's step lowers for accelerators, whether or not there is one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deepgames as dg
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.loading import load_config, presets
from tests.lab.runs import experiment_of, on_arrays


def experiment_for(preset, overrides=None):
    config = load_config(preset, overrides or {}, Catalogue())
    if config.teams:
        return experiment_of(preset, overrides or {})
    if config.data.tokens == "ids":  # this file's bytes serve as ids
        small = {"data.tokens": "bytes", "data.dtype": None, "data.vocabulary": None}
        small |= {"data.context": 64, "train.batch_size": 32, "model.depth": 1}
        overrides = small | (overrides or {})
    if config.data.format == "text":
        return experiment_of(preset, {"data.path": __file__} | (overrides or {}))
    if config.data.name not in ("mnist", "fashion-mnist", None):
        return experiment_of(preset, overrides or {})
    shape = (28, 28, 1) if config.data.name else (11,)
    x, y = np.zeros((100, *shape), np.float32), np.arange(100, dtype=np.int32) % 10
    return on_arrays(config, x, y, 10)


def lowered(experiment):
    batch = experiment.sample(experiment.source.batch_size)

    def step(leaves, batch):
        state = jax.tree.unflatten(jax.tree.structure(experiment.shapes), leaves)
        return jax.tree.leaves(experiment.game.step(state, batch))

    export = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])
    return export(jax.tree.leaves(experiment.shapes), batch).mlir_module()


def faults(module):
    code = "\n".join(line for line in module.splitlines() if not line.startswith("#loc"))
    return re.findall(r"[<x]f64>|custom_call @\w*callback|stablehlo\.(?:send|outfeed)", code)


@pytest.mark.parametrize("preset", presets())
@pytest.mark.slow
def test_a_presets_step_has_no_host_callback(preset, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # so that layers take that path
    module = lowered(experiment_for(preset))
    assert "dot_general" in module
    assert faults(module) == []


def test_the_search_for_faults_finds_them(x64):
    def faulty(x):
        return jax.pure_callback(np.sin, x, x) + x

    found = faults(jax.jit(faulty).lower(jnp.ones(2, jnp.float64)).as_text())
    assert "xf64>" in found
    assert any("callback" in fault for fault in found)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_ledger_leaves_an_accelerator_no_product_to_round(platform):
    tx, params = dg.track_regret(), {"kernel": jnp.ones((5, 3))}
    update = jax.jit(lambda: jax.tree.leaves(tx.update(params, tx.init(params), params)))
    with jax.default_matmul_precision("bfloat16"):
        module = jax.export.export(update, platforms=[platform])().mlir_module()
    assert "stablehlo.reduce" in module and "dot_general" not in module


@pytest.mark.slow
def test_bfloat16_is_for_the_network_and_not_for_players_or_ledger():
    experiment = experiment_for("digits-maxout", {"train.precision": "bfloat16"})
    products = [line for line in lowered(experiment).splitlines() if "dot_general" in line]
    # On each of two platforms: 3 products forward, 3 for the weights and 2 backward.
    assert sum("bf16" in line for line in products) == 2 * 8

    rows = experiment.rows_for(0, 120)
    batches = experiment.source.resident[0][rows], experiment.source.resident[1][rows]
    (state, metrics), (_, exact) = (
        jax.jit(lambda game=game: game.play(experiment.start(game, 0), batches))()
        for game in (experiment.game, experiment_for("digits-maxout").game)
    )
    assert not np.array_equal(metrics["loss"], exact["loss"])
    assert metrics["loss"].mean().item() == pytest.approx(exact["loss"].mean().item(), rel=0.03)
    floats = {v.dtype for v in jax.tree.leaves(state) if jnp.issubdtype(v.dtype, jnp.floating)}
    assert floats == {jnp.dtype("float32")}
