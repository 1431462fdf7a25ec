"""Freezing layers in a config, under players that read the model."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from deepgames import lab
from deepgames.lab.config.plugins import naming
from tests.lab.runs import experiment_of


class Adapted(nn.Module):
    outputs: int
    rank: int = 2

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        hidden = nn.Dense(8, name="hidden")(x)
        if self.rank:
            low = nn.Dense(self.rank, use_bias=False, name="lora_down")(x)
            hidden += nn.Dense(8, False, kernel_init=nn.initializers.zeros, name="lora_up")(low)
        return nn.Dense(self.outputs, name="head")(nn.LayerNorm(name="norm")(nn.relu(hidden)))


def after_three_rounds(config):
    objects = {"model": Adapted}
    config = {"data": {"name": "parity", "bits": 4}, "train": {"batch_size": 8}} | config
    experiment = experiment_of(config, naming(objects), **(objects))
    game, batch = experiment.game, experiment.sample(8)

    def play():
        state = experiment.start(game, 0)
        return state.params, jax.lax.scan(lambda s, _: game.step(s, batch), state, length=3)[
            0
        ].params

    return jax.jit(play)()


def moved(first, last):
    return {n for n in first if not jax.tree.all(jax.tree.map(np.array_equal, first[n], last[n]))}


@pytest.mark.parametrize(
    "name",
    ["nprop_optimiser", *(pytest.param(n, marks=pytest.mark.slow) for n in ["adamw", "muon"])],
)
def test_layers_are_frozen_by_name_by_kind_and_by_pattern(name):
    layers = dict.fromkeys(["head", "normalisation", "hid*"], {"player": "still"})
    assert moved(*after_three_rounds({"player": name, "layers": layers})) == {
        "lora_down",
        "lora_up",
    }


@pytest.mark.slow
def test_a_player_that_reads_the_model_is_one_for_all_its_layers():
    player = {"name": "adamw", "clip": 1e-7}  # so near to eps that the step shows what is clipped
    shared = {
        "player": player,
        "layers": {"head": {}, "hidden": {"within": {"name": "box", "bound": 99}}},
    }
    jax.tree.map(
        lambda got, wanted: np.testing.assert_allclose(got, wanted, atol=1e-6),
        after_three_rounds(shared),
        after_three_rounds({"player": player}),
    )


@pytest.mark.slow
def test_lora_is_one_short_config(tmp_path):
    short = {"rounds": 60, "batch_size": 32, "log_every": 60, "quick_compile": True}
    base = {"player": "adamw", "train": short}
    before = lab.run(base, {"model.rank": 0}, model=Adapted, out=tmp_path / "base")
    tuned = {
        "player": "still",
        "layers": {"*lora*": {"player": "nprop_optimiser"}},
        "train": short | {"start_from": before.folder, "start_afresh": "*lora*"},
    }
    after = lab.run(tuned, model=Adapted, out=tmp_path / "tuned")
    old, new = (
        load_file(lab.export(r.folder, r.folder / "w.safetensors")) for r in (before, after)
    )
    assert all(np.array_equal(old[name], new[name]) for name in old)
    assert after.summary["train_loss"] < before.summary["train_loss"]
    assert after.summary["warnings"] == []
