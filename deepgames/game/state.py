"""What a game carries from round to round, and what it sees in one."""

from typing import Any

import jax
from flax import struct
from jax import Array
from jaxtyping import PyTree

from deepgames.network.layer import Moves
from deepgames.units.alarm import Seen
from deepgames.units.layout import UnitLayout
from deepgames.units.sums import Sum
from deepgames.units.trees import Batch, OptState, Params, Updates, Variables


class GameState(struct.PyTreeNode):
    """A game between two rounds. It is a pytree, and `replace` gives a changed copy.

    Attributes:
        params: the weights: the tree that Linen keeps under "params", NNX's `Param`s as a `State`,
            or an Equinox module with None for all but its arrays of floats.
        collections: the model's other variables, such as batch statistics.
        division: the layers that were read from the model. So a state serves as a `layout`.
        rounds: how many rounds have been played.
        links, key, examples, awake_examples: running sums and the players' states. Their form may
            change, so read them with `waking_regret`, `standings` and their like.
    """

    params: Params
    collections: Variables
    links: dict[str, OptState]  # of the ledger, any other trackers, the players and the referee
    key: Array
    rounds: Array
    examples: Sum
    awake_examples: Sum  # Σ over examples of the share of a unit's components awake; packed
    division: UnitLayout = struct.field(pytree_node=False)

    @property
    def variables(self) -> Variables:
        """`params` with the model's other collections, as Linen's `apply` takes them."""
        return {"params": self.params, **self.collections}


class Observation(struct.PyTreeNode):
    """What a round shows before anybody moves. It is a pytree, and `replace` gives a changed copy.

    Attributes:
        loss: the mean error over the batch; or in a game of teams, {team: its loss}.
        grads: the gradients that the players will be given, with penalties and sown losses.
        awake: for each layer, a flag for each unit.
        seen: the shares awake, and whatever of the layers' inputs and δ the players ask for.
        metrics: the figures that `Game.step` returns.
        examples, collections, batch, mask, moves: what else `Game.move` needs.
            Their form may change.
    """

    loss: PyTree[Array]
    grads: Updates
    awake: dict[str, Array]
    seen: Seen
    metrics: dict[str, Any]
    examples: Array
    collections: Variables  # as this round leaves them
    # Layers that move in turn look at the round again.
    batch: Batch
    mask: Array | None
    moves: dict[str, tuple[Moves, ...]] | None


def round_keys(state: GameState) -> Array:
    """This round's random keys: one for the model, and one for the players."""
    return jax.random.split(jax.random.fold_in(state.key, state.rounds))
