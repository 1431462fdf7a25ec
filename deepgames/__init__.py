"""Train a neural network as a game between its units, and measure that game."""

from deepgames import players
from deepgames.analysis.check_player import check_player
from deepgames.game import zannis
from deepgames.game.circadian import CircadianGame
from deepgames.game.forecaster import SleepyForecaster
from deepgames.game.gain import gain
from deepgames.game.game import Game
from deepgames.game.losses import layer_loss, unit_loss, unit_losses
from deepgames.game.standings import standings
from deepgames.network import errors, gates, paths
from deepgames.network.frozen import freeze
from deepgames.network.layer import Layer
from deepgames.units.layout import roster
from deepgames.units.ledger import track_regret, waking_regret
from deepgames.units.linear_maps import linear_regret, track_linear_regret
from deepgames.units.player import whole
from deepgames.units.population import per_unit
from deepgames.units.referee import start_within
from deepgames.units.sets import Box, L1Ball, L2Ball, Simplex

__all__ = [
    "Box",
    "CircadianGame",
    "Game",
    "L1Ball",
    "L2Ball",
    "Layer",
    "Simplex",
    "SleepyForecaster",
    "check_player",
    "errors",
    "freeze",
    "gain",
    "gates",
    "layer_loss",
    "linear_regret",
    "paths",
    "per_unit",
    "players",
    "roster",
    "standings",
    "start_within",
    "track_linear_regret",
    "track_regret",
    "unit_loss",
    "unit_losses",
    "waking_regret",
    "whole",
    "zannis",
]
