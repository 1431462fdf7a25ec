"""Circadian games (Balduzzi 2015, Definition 2) with no network: convex and finite games too."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import optax
from jax import Array
from jax.typing import ArrayLike

from deepgames.game.rules import agreed_sets, check_early
from deepgames.units.assignment import Players, assign_players
from deepgames.units.checks import is_traced, unknown
from deepgames.units.layout import roster
from deepgames.units.ledger import track_regret
from deepgames.units.linear_maps import track_linear_regret
from deepgames.units.population import per_unit
from deepgames.units.referee import Sets, referee, start_within
from deepgames.units.sets import ActionSet, Simplex
from deepgames.units.trees import Inputs, OptState, Params

Actions = dict[str, Array]
ByPlayer = Callable[[Actions, Inputs], Mapping[str, ArrayLike]]
Metrics = dict[str, dict[str, Array]]  # {figure: {player: value}}


class CircadianState(NamedTuple):
    """`params` is each player's action. The rest is private."""

    params: Actions
    links: OptState  # of the chain: regret's sums, the players, and the projection
    key: Array
    rounds: Array


def turns(in_turn: bool | Sequence[str], names: Collection[str]) -> list[list[str]]:
    """The groups of players that move together, in their order within a round."""
    if not in_turn:
        return [list(names)]
    if not isinstance(in_turn, Sequence):  # JAX sorts a dict's keys, so their own order is lost
        return [[n] for n in sorted(names, key=lambda n: (len(n) if n.isdigit() else np.inf, n))]
    if sorted(in_turn) != sorted(names):
        raise ValueError(f"in_turn must list each of {list(names)} once, but got {list(in_turn)}.")
    return [[name] for name in in_turn]


class CircadianGame:
    """A repeated game between named players, some of whom may sleep in a round. It has no network.

    Each player's action is a vector, and its loss is convex in that action. In each round a
    function called the alarm says who is awake. A sleeping player has no loss and does not learn.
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
        if not isinstance(in_turn, bool | list | tuple):
            raise ValueError(
                f"in_turn must be True, False or a list of names, but got {in_turn!r}."
            )
        check_early(player, within, bool(in_turn))
        self.losses, self.player, self.within, self.alarm = losses, player, within, alarm
        self.in_turn = in_turn
        self.payoffs: list[Array] | None = None  # of a finite game
        self._watchers = list(track)
        self._population = per_unit(player)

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
            if (given := {name: action.shape for name, action in actions.items()}) != wanted:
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
        return agreed_sets(
            assign_players(self.player, roster(actions), actions), self.within, roster(actions)
        )

    def _links(self, actions: Actions) -> optax.GradientTransformationExtraArgs:
        sets = self.action_sets(actions)
        ledger = track_regret(within=sets)
        return optax.chain(ledger, *self._watchers, self._population, referee(sets))

    def init(
        self, actions: Mapping[str, npt.ArrayLike], key: Array | None = None
    ) -> CircadianState:
        """The state before the first round.

        Args:
            actions: {name: first action}. An action outside its set is brought inside.
            key: A random key, for players that are random.
        """
        first = {name: jnp.atleast_1d(jnp.asarray(a, float)) for name, a in actions.items()}
        if not_flat := [name for name, action in first.items() if action.ndim > 1]:
            raise ValueError(f"The action of {not_flat[0]!r} must be a vector. Flatten it.")
        if set(roster(first)) != set(first):
            raise ValueError(f"Players need text names other than 'kernel', but got {list(first)}.")
        turns(self.in_turn, first)  # it refuses a bad order
        first = start_within(first, self.action_sets(first))
        key = jax.random.key(0) if key is None else key
        return CircadianState(first, self._links(first).init(first), key, jnp.zeros((), jnp.int32))

    def step(self, state: CircadianState, context: Inputs = None) -> tuple[CircadianState, Metrics]:
        """Play one round.

        Args:
            state: The state from `init`, or from the last round. Its `params` are the actions.
            context: Anything, to be passed to `losses` and `alarm`.

        Returns:
            The next state, and this round's "actions", "awake" and "loss", each by player. A
            sleeping player's loss is 0. If players take turns, each meets the "next_actions" of
            those before it, which are given too. Its alarm and its loss are those of that meeting.
        """
        actions, links = state.params, self._links(state.params)
        key = jax.random.fold_in(state.key, state.rounds)
        awake = {name: jnp.array(False) for name in actions}
        grads, losses, current = jax.tree.map(jnp.zeros_like, actions), {}, actions
        for movers in turns(self.in_turn, actions):
            alarm = self._who_is_awake(current, context)
            for name in movers:
                both = jax.value_and_grad(self.own_loss)(actions[name], name, current, context)
                awake[name] = alarm[name]
                losses[name], grads[name] = (jnp.where(awake[name], value, 0) for value in both)
            # Each turn starts again from the round's first state, with the gradients known so far.
            # So every player and every sum advances once, and the last turn gives the whole round.
            flags = {name: flag[None] for name, flag in awake.items()}
            updates, after = links.update(grads, state.links, actions, awake=flags, key=key)
            moved: Params = optax.apply_updates(actions, updates)
            current = current | {name: moved[name] for name in movers}
        metrics = {"actions": actions, "awake": awake, "loss": losses}
        metrics |= {"next_actions": current} if self.in_turn else {}
        return CircadianState(
            current, after, state.key, optax.safe_increment(state.rounds)
        ), metrics

    def _who_is_awake(self, actions: Actions, context: Inputs) -> dict[str, Array]:
        rung = dict(self.alarm(actions, context)) if self.alarm else {}
        if strangers := [name for name in rung if name not in actions]:
            raise ValueError(f"alarm: {unknown('player', strangers[0], actions)}")
        return {name: jnp.asarray(rung.get(name, True), bool).reshape(()) for name in actions}

    def own_loss(self, action: Array, name: str, actions: Actions, context: Inputs = None) -> Array:
        """The loss of the player `name` if it played `action`, and the others played `actions`."""
        losses = self.losses(actions | {name: action}, context)
        if name not in losses or jnp.size(losses[name]) != 1:
            raise ValueError(f"losses must give one number for each of {list(actions)}.")
        return jnp.asarray(losses[name], action.dtype).reshape(())

    def play(
        self, state: CircadianState, contexts: Inputs = None, *, rounds: int | None = None
    ) -> tuple[CircadianState, Metrics]:
        """Run `step` along the first axis of `contexts`, or for `rounds`. Metrics are stacked."""
        if contexts is None and rounds is None:
            raise ValueError("play needs contexts or rounds, to know how long to go on.")
        return jax.lax.scan(self.step, state, contexts, length=rounds)
