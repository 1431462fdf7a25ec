"""Circadian games (Balduzzi 2015, Definition 2) with no network: convex and finite games too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import PyTree

from deepgames.game.rules import (
    agreed_sets,
    check_early,
    counted,
    first_state,
    links_of,
    move_at_once,
    move_in_turn,
    require_order,
    turns,
)
from deepgames.game.state import GameState, Observation
from deepgames.units.alarm import Seen
from deepgames.units.assignment import Players, assign_players
from deepgames.units.checks import is_traced, unknown
from deepgames.units.layout import LayerEntry, Leaf, UnitLayout, leaf_paths, roster
from deepgames.units.maps import track_linear_regret
from deepgames.units.player import Rule
from deepgames.units.referee import Sets
from deepgames.units.sets import ActionSet, Simplex
from deepgames.units.trees import Inputs, OptState

Actions = dict[str, PyTree[Array]]
ByPlayer = Callable[[Actions, Inputs], Mapping[str, ArrayLike]]
Metrics = dict[str, dict[str, PyTree[Array]]]  # {figure: {player: value}}


def _as_action(name: str, given: PyTree) -> PyTree[Array]:
    """A plain list of numbers is a vector, and so is an action that is one number."""

    def is_vector(node: object) -> bool:
        is_plain = isinstance(node, list | tuple) and type(node) in (list, tuple)
        return is_plain and all(np.isscalar(v) or getattr(v, "ndim", 1) == 0 for v in node)  # type: ignore[attr-defined]

    try:
        action = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), given, is_leaf=is_vector)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The action of {name!r} must hold only numbers: {error}") from error
    if not optax.tree.size(action):
        raise ValueError(f"The action of {name!r} holds no number.")
    return jnp.atleast_1d(action) if isinstance(action, Array) else action


def _division(actions: Actions, in_turn: bool | Sequence[str]) -> UnitLayout:
    """Each player is a layer of one unit, whose vector is all the numbers of its action."""
    layers = []
    for name in sorted(actions):
        leaves = zip(leaf_paths({name: actions[name]}), jax.tree.leaves(actions[name]), strict=True)
        # A leaf's index is found again from its path, whenever the layout is used.
        parts = [Leaf.of("leaf" if at == name else at, 0, at, value, ()) for at, value in leaves]
        layers.append(LayerEntry(name, tuple(parts)))
    return UnitLayout(
        tuple(layers), (), tuple(n for group in turns(in_turn, actions) for n in group)
    )


def _on_vectors(tracker: Rule) -> Rule:
    """A tracker knows layers by their names alone, so it is shown each action as one vector."""

    def flat(actions: Actions) -> Actions:
        return {name: ravel_pytree(action)[0] for name, action in actions.items()}

    def update(grads: Actions, state: OptState, actions: Actions, **extra: Any) -> PyTree:
        link = optax.with_extra_args_support(tracker)
        return grads, link.update(flat(grads), state, flat(actions), **extra)[1]

    return optax.GradientTransformationExtraArgs(
        lambda actions: tracker.init(flat(actions)), update
    )


class CircadianGame:
    """A repeated game between named players, some of whom may sleep in a round. It has no network.

    Each player's action is a vector, or any pytree of arrays, whose numbers count as one vector.
    Its loss is convex in that action. In each round a function called the alarm says who is awake.
    A sleeping player has no loss and does not learn.
    `dg.true_regret` gives regret in these losses. `dg.waking_regret` and `dg.equilibrium` read the
    game's state, and are about the losses' tangents, so they can be larger.

    Args:
        losses: (actions, context) -> {name: loss}. The context is whatever is given to `step`.
        player: The optax transformation with which every player learns, or {name: transformation}.
        within: The action set, which holds the actions that a player may choose, or {name: set}. It
            defaults to each transformation's own.
        alarm: (actions, context) -> {name: is awake}. Whoever it leaves out is awake, so with no
            alarm this is an ordinary convex game.
        in_turn: Whether players update one after another, each seeing the updates before its own.
            With True they go in the order of their names. A list of names gives another order.
        track: Optax transformations that keep further sums, such as `dg.track_linear_regret()`.

    In matching pennies, average play approaches the equilibrium:

    >>> import deepgames as dg
    >>> pennies = jnp.array([[1.0, -1.0], [-1.0, 1.0]])
    >>> player = dg.players.regret_matching(dg.Simplex())
    >>> game = dg.CircadianGame.finite([pennies, -pennies], player)
    >>> state, history = game.play(game.init({"0": [0.9, 0.1], "1": [0.2, 0.8]}), rounds=5000)
    >>> [round(share, 1) for share in history["actions"]["0"].mean(axis=0).tolist()]
    [0.5, 0.5]

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definitions 1 and 2.
    """

    def __init__(
        self,
        losses: ByPlayer,
        player: Players,
        within: Sets = None,
        *,
        alarm: ByPlayer | None = None,
        in_turn: bool | Sequence[str] = False,
        track: Sequence[optax.GradientTransformation] = (),
    ) -> None:
        require_order(in_turn)
        check_early(player, within, bool(in_turn))
        self.losses, self.player, self.within, self.alarm = losses, player, within, alarm
        self.in_turn = in_turn
        self.payoffs: list[Array] | None = None  # of a finite game
        self.track = tuple(map(_on_vectors, track))

    @classmethod
    def finite(
        cls,
        payoffs: Sequence[npt.ArrayLike],
        player: Players,
        *,
        alarm: ByPlayer | None = None,
        in_turn: bool | Sequence[str] = False,
    ) -> "CircadianGame":
        """A game with finitely many moves, in which an action is a probability for each move.

        The players are named "0", "1" and so on, and each sees its expected payoffs. Swap regret,
        the gain from replacing each move by another, is tracked: read it with `dg.linear_regret`.
        `dg.exploitability` and `dg.joint_play` measure the game too.

        Args:
            payoffs: `payoffs[i]` is what player i gains, as an array with an axis for each player.
            player: The optax transformation with which all learn, or {name: transformation}.
            alarm: (actions, context) -> {name: is awake}. By default all are. A sleeper's action
                still counts in the others' payoffs.
            in_turn: Whether players update one after another, from "0" on, or a list of their names
                in another order. This is also called alternation.

        Returns:
            The game.
        """
        tables = [jnp.asarray(table, float) for table in payoffs]
        if not tables or not (is_traced(tables) or all(np.isfinite(t).all() for t in tables)):
            raise ValueError("payoffs must be at least one array, of finite numbers.")
        if {(t.ndim, t.shape) for t in tables} != {(len(tables), tables[0].shape)}:
            raise ValueError(
                f"{len(tables)} players need {len(tables)} payoff arrays of one shape, with an "
                f"axis for each player, but got shapes {[table.shape for table in tables]}."
            )

        def losses(actions: Actions, _: Inputs) -> dict[str, Array]:
            wanted = {str(i): (moves,) for i, moves in enumerate(tables[0].shape)}
            if (given := jax.tree.map(jnp.shape, actions)) != wanted:
                raise ValueError(f"The payoffs need actions of shapes {wanted}, but got {given}.")
            joint = jnp.ones(())
            for name in wanted:
                joint = joint[..., None] * actions[name]
            return {str(i): -jnp.sum(joint * table) for i, table in enumerate(tables)}

        track = [track_linear_regret()]
        game = cls(losses, player, Simplex(), alarm=alarm, in_turn=in_turn, track=track)
        game.payoffs = tables
        return game

    def action_sets(self, actions: Actions) -> dict[str, ActionSet | None]:
        """The set in which each player of `actions` plays, or None if it has none."""
        layers = roster(actions, layout=_division(actions, False))
        return agreed_sets(assign_players(self.player, layers, actions), self.within, layers)

    def init(self, actions: Mapping[str, PyTree], key: Array | None = None) -> GameState:
        """The state before the first round.

        Args:
            actions: {name: first action}. An action outside its set is brought inside.
            key: A random key, for players that are random.
        """
        if not actions or not all(isinstance(n, str) and n not in ("", "kernel") for n in actions):
            raise ValueError(
                f"Players need text names other than 'kernel', but got {list(actions)}."
            )
        first = {name: _as_action(name, action) for name, action in actions.items()}
        key = jax.random.key(0) if key is None else key
        return first_state(self, first, {}, key, _division(first, self.in_turn))

    def step(self, state: GameState, context: Inputs = None) -> tuple[GameState, Metrics]:
        """Play one round.

        Args:
            state: The state from `init`, or from the last round. Its `params` are the actions.
            context: Anything, to be passed to `losses` and `alarm`.

        Returns:
            The next state, and this round's "actions", "awake" and "loss", each by player. A
            sleeping player's loss is 0. If players take turns, each meets the "next_actions" of
            those before it, which are given too. Its alarm and its loss are those of that meeting.
        """
        chain, names = links_of(self, state), state.division.order
        if self.in_turn:

            def look(now: GameState, name: str) -> Observation:
                return self._observe(now.params, context, [name])

            moved, views = move_in_turn(chain, look, state, look(state, names[0]))
            met = {name: observed for name, (_, observed) in views.items()}
        else:
            met = dict.fromkeys(names, self._observe(state.params, context, names))
            moved = move_at_once(chain, state, met[names[0]])
        metrics = {
            "actions": state.params,
            "awake": {name: met[name].awake[name][0] for name in names},
            "loss": {name: met[name].loss[name] for name in names},
        }
        metrics |= {"next_actions": moved.params} if self.in_turn else {}
        shares = {name: met[name].seen.shares[name] for name in names}
        return counted(moved, jnp.float32(1), shares), metrics

    def _observe(self, actions: Actions, context: Inputs, movers: Sequence[str]) -> Observation:
        """Players other than the `movers` count as asleep."""
        alarm = self._who_is_awake(actions, context)
        awake = {name: (alarm[name] & (name in movers))[None] for name in actions}
        grads, losses = jax.tree.map(jnp.zeros_like, actions), {}
        for name in movers:
            both = jax.value_and_grad(self.own_loss)(actions[name], name, actions, context)
            # A sleeper's loss may be NaN.
            losses[name], grads[name] = optax.tree.where(
                alarm[name], both, optax.tree.zeros_like(both)
            )
        seen = Seen(awake, optax.tree.cast(awake, jnp.float32), {}, {}, {}, {}, {})
        return Observation(losses, grads, awake, seen, {}, jnp.float32(1), {}, context, None, None)

    def _who_is_awake(self, actions: Actions, context: Inputs) -> dict[str, Array]:
        rung = dict(self.alarm(actions, context)) if self.alarm else {}
        if strangers := [name for name in rung if name not in actions]:
            raise ValueError(f"alarm: {unknown('player', strangers[0], actions)}")
        return {name: jnp.asarray(rung.get(name, True), bool).reshape(()) for name in actions}

    def own_loss(
        self, action: PyTree, name: str, actions: Actions, context: Inputs = None
    ) -> Array:
        """The loss of the player `name` if it played `action`, and the others played `actions`."""
        losses = self.losses(actions | {name: action}, context)
        if name not in losses or jnp.size(losses[name]) != 1:
            raise ValueError(f"losses must give one number for each of {list(actions)}.")
        return jnp.asarray(losses[name], jax.tree.leaves(action)[0].dtype).reshape(())

    def play(
        self, state: GameState, contexts: Inputs = None, *, rounds: int | None = None
    ) -> tuple[GameState, Metrics]:
        """Run `step` along the first axis of `contexts`, or for `rounds`. Metrics are stacked."""
        if contexts is None and rounds is None:
            raise ValueError("play needs contexts or rounds, to know how long to go on.")
        return jax.lax.scan(self.step, state, contexts, length=rounds)
