"""Learning rules. Each is a plain optax transformation on one vector."""

from deepgames.players.adaptive_gradient import adagrad
from deepgames.players.affine_maps import affine_maps
from deepgames.players.coin import coin_betting
from deepgames.players.combinators import average, average_play, chain, clip, project
from deepgames.players.gradient_descent import ogd, ogd_adaptive, ogd_sqrt
from deepgames.players.hedge import exponential_weights
from deepgames.players.matching import (
    discounted_regret_matching_plus,
    predictive_regret_matching_plus,
    regret_matching,
    regret_matching_plus,
)
from deepgames.players.newton import exp_concavity, nprop, nprop_theorem
from deepgames.players.optimism import optimistic_ogd
from deepgames.players.shared_newton import nprop_shared
from deepgames.players.swap import blum_mansour

__all__ = [
    "adagrad",
    "affine_maps",
    "average",
    "average_play",
    "blum_mansour",
    "chain",
    "clip",
    "coin_betting",
    "discounted_regret_matching_plus",
    "exp_concavity",
    "exponential_weights",
    "nprop",
    "nprop_shared",
    "nprop_theorem",
    "ogd",
    "ogd_adaptive",
    "ogd_sqrt",
    "optimistic_ogd",
    "predictive_regret_matching_plus",
    "project",
    "regret_matching",
    "regret_matching_plus",
]

_NOT_RULES = ("average", "average_play", "chain", "clip", "exp_concavity", "project")
RULES = [name for name in __all__ if name not in _NOT_RULES]  # what a config can name
