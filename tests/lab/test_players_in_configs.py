"""Naming players in a config, and what a run reports about them."""

import inspect

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

import deepgames as dg
from deepgames import lab, players
from deepgames.lab.config.catalogue import BUILT_INS
from tests.lab.runs import experiment_of

BASE = {
    "data": {"name": "digits"},
    "network": [{"dense": "outputs", "init": "zeros"}],
    "train": {"epochs": 1, "batch_size": 100},
}
L1, L2 = {"name": "l1_ball", "radius": 2}, {"name": "l2_ball", "radius": 2}
NEEDED = {
    "learning_rate": 0.1,
    "epsilon": 1,
    "gradient_bound": 10,
    "alpha": 0.1,
    "player": "regret_matching",
}


def needed(name):
    found = inspect.signature(BUILT_INS["player"][name]).parameters.items()
    return {k: NEEDED[k] for k, p in found if p.default is p.empty and k in NEEDED}


def prepared(player, within):
    return experiment_of(BASE | {"player": player, "within": within})


@pytest.mark.parametrize("name", players.RULES)
def test_each_player_can_be_named_and_gets_the_configs_set(name):
    on_l2 = name == "affine_maps"
    game = prepared({"name": name} | needed(name), L2 if on_l2 else L1).game
    if name == "nprop_spectral":  # which takes no set, so the referee keeps it in
        assert game.player.within is None
        assert game.within == {"dense1": dg.L1Ball(2)}
    else:
        assert game.player.within == (dg.L2Ball(2) if on_l2 else dg.L1Ball(2))


def test_clipping_and_averaging_match_a_replay(tmp_path):
    config = BASE | {"player": {"name": "ogd", "learning_rate": 2.0, "clip": 0.1}}
    run = lab.run(config, {"train.average": True}, out=tmp_path / "run")
    experiment = experiment_of(config)
    x, y = (
        np.c_[experiment.source.resident[0].reshape(1797, 64), np.ones(1797)],
        experiment.source.resident[1],
    )
    plays = [np.zeros((65, 10))]
    for rows in experiment.rows_for(0, experiment.rounds):
        rows = rows[rows >= 0]
        g = x[rows].T @ (softmax(x[rows] @ plays[-1], 1) - np.eye(10)[y[rows]]) / len(rows)
        plays.append(plays[-1] - 2 * g * np.minimum(1, 0.1 / np.linalg.norm(g, axis=0)))
    rows = experiment.source.splits["test"]
    for figure, w in {"test_loss": plays[-1], "average_test_loss": np.mean(plays[:-1], 0)}.items():
        loss = -log_softmax(x[rows] @ w, 1)[np.arange(len(rows)), y[rows]].mean()
        assert run.summary[figure] == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_units_csv_has_each_bound_beside_the_regret_of_its_kind(tmp_path):
    swapping = {"name": "blum_mansour", "player": {"name": "regret_matching", "first_step": 1}}
    network = [
        {"name": "external", "dense": 3, "player": "regret_matching"},
        {"name": "swap", "dense": 3, "player": swapping},
        {"name": "unbounded", "dense": "outputs"},
    ]
    player = {"name": "optax.rprop", "learning_rate": 0.01}
    config = BASE | {"network": network, "player": player, "within": L1}
    run = lab.run(config, {"train.average": True, "train.batch_size": 5}, out=tmp_path / "run")
    units = pd.read_csv(run.folder / "units.csv")
    layers = dict(list(units.groupby("layer")))
    assert layers.pop("unbounded")[["bound", "bounded_regret"]].isna().all(axis=None)
    for kind, layer in layers.items():
        assert (layer["bounded_regret"] <= layer["bound"]).all()
        if kind == "external":
            assert (layer["bounded_regret"] == layer["regret"]).all()
        else:
            assert (layer["bounded_regret"] >= layer["regret"] - 1e-6).all()
    assert (layers["swap"]["bounded_regret"] > 1.001 * layers["swap"]["regret"]).any()


@pytest.mark.parametrize(
    ("player", "within", "message"),
    [
        ("regret_matching", L2, "corners of an L1Ball or a Simplex"),
        ("regret_matching", None, "within: regret_matching needs this key"),
        ({"name": "ogd", "learning_rate": 0}, None, "player.learning_rate: .* above 0"),
        ({"name": "optax.adam", "learning_rate": -1}, None, "player.learning_rate: .* above 0"),
        ({"name": "ogd", "learning_rate": 1, "clip": 0}, None, "player.clip"),
        ("optax.lbfgs", None, "value function"),
        ({"name": "blum_mansour", "player": "adagrad"}, L1, "a player over corners"),
    ],
)
def test_bad_players_are_refused(player, within, message):
    with pytest.raises(lab.BadInput, match=message):
        prepared(player, within)
