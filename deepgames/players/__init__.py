"""Learning rules. Each is an optax transformation, most of them on one vector."""

from deepgames.players.adagrad import adagrad
from deepgames.players.affine_maps import affine_maps
from deepgames.players.blum_mansour import blum_mansour
from deepgames.players.coin_betting import coin_betting
from deepgames.players.combinators import average, average_play, chain, clip, project
from deepgames.players.exponential_weights import exponential_weights
from deepgames.players.first_order import adamw, prodigy, schedule_free_adamw, sgd
from deepgames.players.muon import muon, muonh, normuon
from deepgames.players.nprop import exp_concavity, nprop, nprop_theorem
from deepgames.players.nprop_shared import nprop_shared
from deepgames.players.nprop_spectral import nprop_spectral
from deepgames.players.ogd import ogd, ogd_adaptive, ogd_sqrt
from deepgames.players.one_sided_shampoo import one_sided_shampoo
from deepgames.players.optimistic_ogd import optimistic_ogd
from deepgames.players.regret_matching import (
    discounted_regret_matching_plus,
    predictive_regret_matching_plus,
    regret_matching,
    regret_matching_plus,
)
from deepgames.players.soap import soap

__all__ = [
    "adagrad",
    "adamw",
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
    "muon",
    "muonh",
    "normuon",
    "nprop",
    "nprop_shared",
    "nprop_spectral",
    "nprop_theorem",
    "ogd",
    "ogd_adaptive",
    "ogd_sqrt",
    "one_sided_shampoo",
    "optimistic_ogd",
    "predictive_regret_matching_plus",
    "prodigy",
    "project",
    "regret_matching",
    "regret_matching_plus",
    "schedule_free_adamw",
    "sgd",
    "soap",
]

_NOT_RULES = ("average", "average_play", "chain", "clip", "exp_concavity", "project")
# A config can name these. The rivals are plain optimisers for a whole model.
RIVALS = ["adamw", "sgd", "muon", "muonh", "normuon", "soap", "schedule_free_adamw", "prodigy"]
RULES = [name for name in __all__ if name not in (*_NOT_RULES, *RIVALS)]
