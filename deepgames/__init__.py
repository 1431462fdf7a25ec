"""Train a neural network as a game between its units, and measure that game."""

from importlib import metadata

from deepgames import monitors, players
from deepgames.analysis.check_player import check_player
from deepgames.analysis.circadian_hindsight import true_regret
from deepgames.analysis.drift import switching_regret, window_regret
from deepgames.analysis.equilibrium import equilibrium
from deepgames.analysis.finite_games import exploitability, joint_play
from deepgames.analysis.gaps import full_gradient, kkt_gap, nash_gap, true_gain, zanni_gap
from deepgames.analysis.gating import gate_switches, wake_shares
from deepgames.analysis.hindsight import hindsight_regret, replay
from deepgames.analysis.monitor_regret import monitor_regret
from deepgames.game import zannis
from deepgames.game.circadian import CircadianGame
from deepgames.game.forecaster import SleepyForecaster
from deepgames.game.gain import gain
from deepgames.game.game import Game
from deepgames.game.losses import layer_loss, unit_loss, unit_losses
from deepgames.game.standings import standings
from deepgames.game.state import GameState, Observation
from deepgames.network import errors, gates, paths
from deepgames.network.frozen import freeze
from deepgames.network.layer import Layer
from deepgames.network.zanni import Gate
from deepgames.players.nprop_optimiser import nprop_optimiser
from deepgames.players.search_space import search_space
from deepgames.reading.reading import Reading, read
from deepgames.reading.signals import merge_seen
from deepgames.units.alarm import Seen
from deepgames.units.layout import roster
from deepgames.units.ledger import relative_regret, skipped_rounds, track_regret, waking_regret
from deepgames.units.maps import linear_regret, map_regret, track_linear_regret, track_maps
from deepgames.units.player import vector_player
from deepgames.units.population import per_unit
from deepgames.units.referee import start_within
from deepgames.units.scopes import per_layer, whole
from deepgames.units.sets import ActionSet, Box, L1Ball, L2Ball, Simplex

__version__ = metadata.version("deepgames")
__all__ = [
    "ActionSet",
    "Box",
    "CircadianGame",
    "Game",
    "GameState",
    "Gate",
    "L1Ball",
    "L2Ball",
    "Layer",
    "Observation",
    "Reading",
    "Seen",
    "Simplex",
    "SleepyForecaster",
    "check_player",
    "equilibrium",
    "errors",
    "exploitability",
    "freeze",
    "full_gradient",
    "gain",
    "gate_switches",
    "gates",
    "hindsight_regret",
    "joint_play",
    "kkt_gap",
    "layer_loss",
    "linear_regret",
    "map_regret",
    "merge_seen",
    "monitor_regret",
    "monitors",
    "nash_gap",
    "nprop_optimiser",
    "paths",
    "per_layer",
    "per_unit",
    "players",
    "read",
    "relative_regret",
    "replay",
    "roster",
    "search_space",
    "skipped_rounds",
    "standings",
    "start_within",
    "switching_regret",
    "track_linear_regret",
    "track_maps",
    "track_regret",
    "true_gain",
    "true_regret",
    "unit_loss",
    "unit_losses",
    "vector_player",
    "wake_shares",
    "waking_regret",
    "whole",
    "window_regret",
    "zanni_gap",
    "zannis",
]
