"""Naming monitors in a config, and the two presets that use them."""

import jax
import numpy as np
import pytest

from deepgames import lab, monitors
from deepgames.lab.store.checkpoints import read_checkpoint
from tests.lab.runs import experiment_of

PLUGIN = """
import jax
import jax.numpy as jnp
from deepgames.monitors import Monitor, sample

def stubborn(arm=0):
    def choose(state, context, key):
        return sample(jax.nn.one_hot(arm, len(state[0])), key)

    def learn(state, context, choice, loss):
        return state[0].at[choice.arm].add(1), state[1] + loss

    return Monitor(lambda arms, features: (jnp.zeros(arms), 0.0), choose, learn)

def first(context):
    return context.features[0] > 0

def brightness(inputs, preactivations, weights):
    return inputs.mean()
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return tmp_path / "mine.py"


def config(gate):
    return {
        "network": [{"dense": "outputs", "init": "zeros", "init_bias": 1, "gates": [gate]}],
        "error": "mistake",
        "player": "still",
        "train": {"epochs": 1, "batch_size": 500, "log_every": 3},
    }


@pytest.mark.slow
def test_a_plugin_monitor_plays_and_its_state_is_in_the_checkpoint(plugin, tmp_path):
    own = {"blocks": 10, "monitor": {"name": "mine.stubborn", "arm": 7}}
    run = lab.run(config({"wake_block": own}), out=tmp_path / "run", plugins=[plugin])
    experiment = experiment_of(run.folder / "config.yaml", plugins=[plugin])
    state = read_checkpoint(run.folder).state(experiment.check())
    counts, losses = state.variables["monitors"]["dense1"]["gate0"].states
    train, test = (
        experiment.source.resident[1][experiment.source.splits[part]] for part in ("train", "test")
    )
    assert counts.tolist() == [(len(train) * np.eye(10)[7]).tolist()]
    assert losses.tolist() == [np.sum(train != 7)]
    assert run.summary["test_error"] == pytest.approx(np.mean(test != 7))


NEEDED = {
    "from_rule": {"monitor": "linucb", "examples": 100},
    "square_cb": {"regressor": {"name": "optax.sgd", "learning_rate": 0.1}},
    "exp4": {"policies": ["mine.first"], "loss_range": [0, 2]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", monitors.RULES)
def test_every_monitor_can_be_named(name, plugin):
    own = {"monitor": {"name": name, **NEEDED.get(name, {})}, "context": "mine.brightness"}
    state = experiment_of(config({"adaptive_relu": own}), plugins=[plugin]).check()
    shapes = [leaf.shape for leaf in jax.tree.leaves(state.variables["monitors"])]
    assert {shape[0] for shape in shapes} == {10}
    assert max(shape[-1] for shape in shapes if len(shape) > 1) == 2  # arms, or a feature and bias


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        ({"adaptive_relu": "linucbb"}, "Did you mean 'linucb'"),
        ({"adaptive_relu": "mine.stubborn"}, "pass --plugin mine.py"),
        ({"adaptive_relu": {"price": 1}}, r"gates\.0\.monitor: adaptive_relu needs this key"),
        ({"adaptive_relu": {"monitor": {"name": "exp3", "exploration": 2}}}, "a probability"),
        ({"wake_block": {"monitor": "exp3", "blocks": 1}}, "number of arms"),
        ({"wake_block": {"monitor": "exp3", "blocks": 3}}, "3 blocks do not divide"),
        ({"wake_block": {"monitor": "apple_tasting", "blocks": 5}}, "two arms"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(gate, reason, tmp_path):
    with pytest.raises(lab.BadInput, match=reason):
        lab.run(config(gate), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_bandit_digits_makes_few_mistakes(tmp_path):
    summary = lab.run("bandit-digits", out=tmp_path / "run").summary
    assert summary["rounds"] == 10_000
    assert summary["online_loss"] <= 0.055
