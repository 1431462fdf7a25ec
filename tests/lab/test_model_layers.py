"""The gpt2 preset, roles in a config, and the depths of a scanned stack."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deepgames as dg
from deepgames.lab.certificate.sentences import Terms
from deepgames.lab.train.summaries import unit_table
from deepgames.report import ledger
from tests.lab.runs import experiment_of


@pytest.mark.parametrize("name", ["ids.npy", "ids.bin"])
def test_the_gpt2_preset_and_a_role_from_a_config(name, tmp_path):
    ids = (np.arange(40_000) * 7 % 50_257).astype(np.uint16)
    np.save(tmp_path / "ids.npy", ids)
    ids.tofile(tmp_path / "ids.bin")
    overrides = {"data.path": str(tmp_path / name), "model.depth": 1}
    experiment = experiment_of("gpt2", overrides | {"layers": {"head": {"role": "hidden"}}})
    assert experiment.sample(2)[0].shape == (2, 1024)
    assert experiment.setup.model.dtype == jnp.bfloat16
    assert experiment.setup.eval_kwargs == {"train": False}
    layers = experiment.game.roster(experiment.shapes)
    assert (layers["head"].role, layers["head"].size) == ("hidden", 768)


class Stack(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(2, name="first")(x.reshape(len(x), -1))
        stack = self.param("stack", nn.initializers.normal(), (3, 2, 2))
        x = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]
        return nn.Dense(self.outputs, name="head")(x)


def test_a_run_names_a_stacks_units_by_depth():
    config = {"model": "given.model", "player": {"name": "optax.sgd", "learning_rate": 0.1}}
    experiment = experiment_of(config, model=Stack)
    terms = Terms.of(experiment)
    assert terms.who("stack", 3) == "stack unit 3 at depth 1"
    assert terms.who("head", 3) == "head unit 3"
    shapes = jax.eval_shape(lambda state: dg.standings(experiment.game, state), experiment.shapes)
    standings = jax.tree.map(lambda like: np.zeros(like.shape), shapes)
    dead = {name: own["regret"] > 0 for name, own in standings.items()}
    table = unit_table(experiment, standings, dead)
    assert table[table.layer == "stack"].depth.tolist() == [0, 0, 1, 1, 2, 2]
    assert table[table.layer != "stack"].depth.isna().all()


def test_a_loops_report_is_given_the_depths(tmp_path, monkeypatch):
    x = jnp.ones((1, 2))
    params = jax.jit(Stack(1).init)(jax.random.key(0), x)
    reading = dg.read(lambda params, x: Stack(1).apply(params, x).sum(), params, x)
    monkeypatch.setattr(ledger, "write_page", lambda page, _: page)
    state = jax.jit(dg.track_regret(layout=reading).init)(params)
    page = ledger.write_ledger_report({1: state}, tmp_path / "report.html", layout=reading)
    expected = [np.nan, np.nan, 0, 0, 1, 1, 2, 2, np.nan]
    np.testing.assert_array_equal(page.units.now.figures["depth"], expected)
