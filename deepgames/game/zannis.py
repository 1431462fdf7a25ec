"""The zanni game, in which a network's activations are players too.

Protagonists choose the weights. A zanni stands for an activation: for each example it plays an
affine map, and does best by playing the tangent. An antagonist does the same for the error. As in
Zinkevich and Schuurmans, "Formalizing Anthropomorphism: A Study in Deep Neural Networks" (2017),
utilities are sums over the examples.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from deepgames.game.batches import Penalties
from deepgames.game.game import Game
from deepgames.game.state import GameState, round_keys
from deepgames.network.frozen import Frozen, freeze
from deepgames.network.layer import Moves
from deepgames.network.zanni import Move
from deepgames.units.fitness import require_fit
from deepgames.units.layout import Layout, by_layer, layout_of, roster
from deepgames.units.player import Rule
from deepgames.units.trees import Batch, Error, OptState, Params, Targets

__all__ = ["Move", "ZanniGame", "antagonist", "protagonist_utilities", "zanni_utilities"]


def _is_move(node: object) -> bool:
    return isinstance(node, Move)


def _utility(played: Move, best: Move) -> Array:
    offsets = [0.0 if move.offset is None else move.offset for move in (played, best)]
    return -jnp.sum((played.slope - best.slope) ** 2) - jnp.sum((offsets[0] - offsets[1]) ** 2)


def zanni_utilities(frozen: Frozen) -> dict[str, PyTree[Array]]:
    """Each zanni's utility: minus the squared distance of its move from the gate's tangent.

    Args:
        frozen: a network from `freeze`, perhaps with other weights or moves put in since.

    Returns:
        The utilities, indexed by layer, by call of that layer, and by gate.

    >>> import deepgames as dg, flax.linen as nn
    >>> layer = dg.Layer(nn.Dense(1, use_bias=False), [dg.gates.relu()])
    >>> frozen = dg.freeze(layer, {"kernel": jnp.array([[2.0]])}, jnp.ones((1, 1)))
    >>> stale = frozen.replace(params={"kernel": jnp.array([[-2.0]])})  # the tangent is now flat
    >>> zanni_utilities(stale)[""][0][0].item()
    -1.0
    """
    return jax.tree.map(_utility, frozen.moves, frozen.best_responses(), is_leaf=_is_move)


def protagonist_utilities(
    frozen: Frozen,
    error: Error,
    y: Targets,
    *,
    penalty: Penalties = None,
    layout: Layout | None = None,
) -> dict[str, Array]:
    """Each protagonist's utility: minus the total error, less its own penalty on each example.

    This is the paper's equation 11.

    Args:
        frozen: a network from `freeze`.
        error: takes outputs and targets, and gives one loss for each example.
        y: the targets.
        penalty: a function of one unit's vector, or a mapping from layers' names to those.
        layout: how weights divide into units. `{"*": ()}` makes each layer one protagonist, as the
            paper does.

    Returns:
        A mapping from each layer's name to an array with one utility for each protagonist.

    >>> import deepgames as dg, flax.linen as nn
    >>> layer = dg.Layer(nn.Dense(1, use_bias=False), [dg.gates.relu()])
    >>> frozen = dg.freeze(layer, {"kernel": jnp.array([[2.0]])}, jnp.ones((1, 1)))
    >>> protagonist_utilities(frozen, dg.errors.squared, jnp.array([5.0]))[""].tolist()
    [-9.0]
    """
    losses = error(frozen.outputs(), y)
    weights = roster(frozen.params, layout=layout_of(frozen, layout)).split(frozen.params)
    utilities = {name: jnp.full(w.shape[1], -jnp.sum(losses)) for name, w in weights.items()}
    for name, charge in by_layer(penalty, weights, "penalty").items():
        if charge is not None:
            utilities[name] -= len(losses) * jax.vmap(charge, 1)(weights[name])
    return utilities


def antagonist(frozen: Frozen, error: Error, y: Targets) -> Error:
    """The antagonist's best response: the error's tangent at the outputs, as an error itself.

    Against it, a protagonist's error is its gradient times its weights, plus a constant.

    Args:
        frozen: a network from `freeze`.
        error: takes outputs and targets, and gives one loss for each example.
        y: the targets.

    Returns:
        An error that is affine in the outputs, and that ignores the targets given to it.

    >>> import deepgames as dg, flax.linen as nn
    >>> layer = dg.Layer(nn.Dense(1, use_bias=False), [dg.gates.relu()])
    >>> frozen = dg.freeze(layer, {"kernel": jnp.array([[2.0]])}, jnp.ones((1, 1)))
    >>> tangent = antagonist(frozen, dg.errors.squared, jnp.array([5.0]))
    >>> tangent(jnp.array([[3.0]]), None).tolist()  # 9 at the output 2, with a slope of -6
    [3.0]
    """
    outputs = frozen.outputs()
    losses, tangent = jax.linearize(lambda values: error(values, y), outputs)
    return lambda values, _: losses + tangent(jax.tree.map(jnp.subtract, values, outputs))


class ZanniState(NamedTuple):
    protagonists: GameState
    moves: dict[str, tuple[Moves, ...]]
    learners: list[OptState]

    @property
    def params(self) -> Params:
        return self.protagonists.params


class ZanniGame:
    """A game on one fixed data set, in which the zannis learn their moves as the units do.

    Each zanni starts at the tangent. All moves are simultaneous, so with `optax.sgd(0.5)` a zanni
    plays its best response to the round before.

    Args:
        game: the protagonists' game.
        player: the zannis' rule: an optax transformation on one flat vector, which holds a zanni's
            slopes and offsets for all examples.
        batch: the inputs and targets of every round.

    >>> import deepgames as dg, flax.linen as nn, optax
    >>> game = dg.Game(dg.Layer(nn.Dense(1), [dg.gates.tanh()]), dg.errors.squared, optax.sgd(0.1))
    >>> learning = ZanniGame(game, optax.sgd(0.5), (jnp.ones((1, 1)), jnp.zeros(1)))
    >>> _, metrics = jax.jit(lambda key: learning.step(learning.init(key)))(jax.random.key(0))
    >>> abs(metrics["zanni_utility"].item()) < 1e-9  # in the first round, it plays the tangent
    True
    """

    def __init__(self, game: Game, player: Rule, batch: Batch) -> None:
        require_fit(player, "unit")
        self.game, self.player, self.batch = game, player, batch

    def _best_responding(self, state: GameState) -> Frozen:
        frozen = freeze(
            self.game.model,
            state.params,
            self.batch[0],
            key=round_keys(state)[0],
            collections=state.collections,
            kwargs=self.game.train_kwargs,
        )
        if frozen.refusal:
            raise ValueError(frozen.refusal)
        return frozen

    def init(self, key: Array, params: Params | None = None) -> ZanniState:
        """The first state, from a random `key` and, if they are given, the weights `params`."""
        state = self.game.init(key, self.batch[0], params)
        moves = self._best_responding(state).moves
        flat = [ravel_pytree(move)[0] for move in jax.tree.leaves(moves, is_leaf=_is_move)]
        return ZanniState(state, moves, [self.player.init(vector) for vector in flat])

    def frozen(self, state: ZanniState) -> Frozen:
        """The network as everybody plays it at `state`."""
        return self._best_responding(state.protagonists).replace(moves=state.moves)

    def step(self, state: ZanniState) -> tuple[ZanniState, dict[str, PyTree[Array]]]:
        """One round from `state`. It adds the zannis' total "zanni_utility" to the metrics."""
        ideal = self._best_responding(state.protagonists)
        observed = self.game.observe(state.protagonists, self.batch, moves=state.moves)
        protagonists, metrics = self.game.move(state.protagonists, observed), dict(observed.metrics)
        played, structure = jax.tree.flatten(state.moves, is_leaf=_is_move)
        targets = jax.tree.leaves(ideal.moves, is_leaf=_is_move)
        moves, learners = [], []
        for move, best, learner in zip(played, targets, state.learners, strict=True):
            vector, rebuild = ravel_pytree(move)
            gradient = 2 * (vector - ravel_pytree(best)[0])
            update, learner = self.player.update(gradient, learner, vector)
            moves.append(rebuild(vector + update))
            learners.append(learner)
        metrics["zanni_utility"] = sum(map(_utility, played, targets), jnp.zeros(()))
        return ZanniState(protagonists, jax.tree.unflatten(structure, moves), learners), metrics
