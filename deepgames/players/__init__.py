"""Learning rules. Each is a plain optax transformation on one vector."""

from deepgames.players.gradient_descent import ogd
from deepgames.players.matching import regret_matching
from deepgames.players.newton import nprop

__all__ = ["nprop", "ogd", "regret_matching"]
