"""Networks that play each other. Each team plays the usual game, on a loss of its own.

To a team, the others' weights are data. Its own tree has a `MaskedNode` for each of them, as a part
of `optax.partition` does, so that its layers keep their full names.
"""

import fnmatch
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from deepgames.game.game import Game, Losses
from deepgames.game.rules import check_early, counted, needs_reading, require_order, turns
from deepgames.game.state import GameState, Observation
from deepgames.network.layer import Moves
from deepgames.network.models import BareLoss
from deepgames.reading.reading import Found
from deepgames.units.alarm import Seen
from deepgames.units.checks import require_count, unknown
from deepgames.units.layout import EVERY_OTHER_LAYER, KINDS, UnitLayout
from deepgames.units.referee import Sets
from deepgames.units.sets import ActionSet
from deepgames.units.sums import Sum, wide
from deepgames.units.trees import Batch, Params, Variables

AVERAGE = "/average"  # the link that sums past play. No team's name has a slash


def for_team(choice: Any, team: str, teams: Collection[str], what: str) -> Any:
    """Of a mapping by team or layer, one choice for all of `team`, or a mapping by its layers."""
    if not isinstance(choice, Mapping):
        return choice
    chosen = {}
    # From the general to the particular, so that the latter wins.
    for key in sorted(choice, key=lambda key: (key != EVERY_OTHER_LAYER, key in teams)):
        first, slash, _ = str(key).partition("/")
        if key in KINDS and key not in teams:
            chosen[key] = choice[key]
        elif team in (owners := [t for t in teams if t == first or fnmatch.fnmatchcase(t, first)]):
            chosen[key if slash else EVERY_OTHER_LAYER] = choice[key]
        elif not owners:
            advice = "A layer's name begins with its team's."
            raise ValueError(f"{what}: {unknown('team', first, teams)} {advice}")
    return chosen if chosen.keys() - {EVERY_OTHER_LAYER} else chosen.get(EVERY_OTHER_LAYER)


def _only(team: str, tree: Params) -> Params:
    return jax.tree.map(lambda _: optax.MaskedNode(), tree) | {team: tree[team]}


def _merged(parts: Collection[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: value for part in parts for name, value in part.items()}


def loss_of(team: str, losses: Losses, others: Params, moving: Params, *given: PyTree) -> PyTree:
    found = losses(others | {team: moving[team]}, *given)
    if not isinstance(found, Mapping):
        raise ValueError(
            f"losses must give {{team: loss}} for {list(others)}, but gave a "
            f"{type(found).__name__}. For one loss, use Game.from_loss."
        )
    if strangers := [name for name in found if name not in others]:
        raise ValueError(
            f"There is a loss for {strangers[0]!r}, which has no weights. params has the teams "
            f"{list(others)}."
        )
    if idle := [name for name in others if name not in found]:
        raise ValueError(
            f"Team {idle[0]!r} has weights but no loss: losses gave {list(found)}. Give it one. "
            f"Weights that are to stay fixed belong inside the losses, and not in params."
        )
    return found[team]


def zero_sums(like: PyTree) -> PyTree[Sum]:
    return jax.tree.map(lambda leaf: Sum.zeros(leaf.shape, wide(leaf.dtype)), like)


def _by_team(each: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The teams' metrics as one round's."""
    return {
        "loss": {team: metrics["loss"] for team, metrics in each.items()},
        "awake": _merged([metrics["awake"] for metrics in each.values()]),
    }


class Teams(Game):
    """What `Game.from_losses` makes. Its state's `links` hold the state of each team's game."""

    def __init__(
        self,
        losses: Losses,
        player: Any,
        within: Sets,
        order: bool | Sequence[str],
        steps: Mapping[str, int] | None,
        average: bool | Callable[[Params], PyTree],
        **options: Any,
    ) -> None:
        super().__init__(BareLoss(losses), lambda value, _: value, optax.identity(), **options)
        require_order(order)
        for rule in player.values() if isinstance(player, Mapping) else [player]:
            check_early(rule, None)
        if not isinstance(steps, Mapping | None):
            raise ValueError(f"steps must be {{team: number of steps}}, but got {steps!r}.")
        for team, count in (steps or {}).items():
            require_count(f"steps[{team!r}]", count)
        self.losses, self.player, self.within = losses, player, within
        self.order, self.in_turn, self.steps = order, bool(order), dict(steps or {})
        self.averaged = (lambda params: params) if average is True else average or None

    def _game_of(self, team: str, params: Params) -> Game:
        """The team's game against the other teams' `params`."""

        def its_share(choice: Any, what: str) -> Any:
            return for_team(choice, team, list(params), what)

        def read_player(reading: Found) -> Any:
            return its_share(chosen(reading), "player")

        if (chosen := its_share(self.player, "player")) is None:
            raise ValueError(f"No player for team {team!r}. Name it, or give '*' for the rest.")
        return Game.from_loss(
            functools.partial(loss_of, team, self.losses, params),
            read_player if needs_reading(chosen) else chosen,
            **{
                key: its_share(getattr(self, key), key)
                for key in ("within", "layout", "roles", "penalty")
            },
            accumulate=self.accumulate,
            track=self.track,
        )

    def _side(self, state: GameState, team: str) -> tuple[Game, GameState]:
        side = state.links[team].replace(params=_only(team, state.params))
        return self._game_of(team, state.params), side

    def _ready(self, state: GameState, team: str) -> tuple[Game, GameState]:
        """With a key. Teams of one pace meet the same draws, so a zero-sum game stays one."""
        game, side = self._side(state, team)
        return game, side.replace(key=jax.random.fold_in(state.key, self.steps.get(team, 1)))

    def sides(self, state: GameState) -> list[tuple[Game, GameState]]:
        return [self._side(state, team) for team in state.params]

    def action_sets(self, state: GameState) -> dict[str, ActionSet | None]:
        return _merged([game.action_sets(side) for game, side in self.sides(state)])

    def init(
        self,
        key: Array,
        x: PyTree,
        params: Params | None = None,
        *,
        collections: Variables | None = None,
    ) -> GameState:
        if not isinstance(params, Mapping) or not params or collections:
            raise ValueError("Call init(key, batch, params={team: its weights}).")
        params = dict(params)
        for team, weights in params.items():
            if not isinstance(team, str) or not team or "/" in team:
                raise ValueError(f"A team's name must be text with no '/', but got {team!r}.")
            if not jax.tree.leaves(weights):
                raise ValueError(f"Team {team!r} has no weights.")
        if strangers := [team for team in self.steps if team not in params]:
            raise ValueError(f"steps: {unknown('team', strangers[0], params)}")
        sides = {
            team: self._game_of(team, params).init(key, x, _only(team, params))
            for movers in turns(self.order or True, params)
            for team in movers
        }
        parts = [side.division for side in sides.values()]
        params = {team: sides[team].params[team] for team in params}
        sums = {AVERAGE: zero_sums(jax.eval_shape(self.averaged, params))} if self.averaged else {}
        return next(iter(sides.values())).replace(
            params=params,
            links={team: side.replace(params=None, key=None) for team, side in sides.items()}
            | sums,
            # Arrays of their own, since one that is in a state twice cannot be donated.
            rounds=jnp.zeros((), jnp.int32),
            examples=Sum.zeros((), jnp.float32),
            awake_examples=Sum.zeros((0,), jnp.float32),
            division=UnitLayout(
                tuple(layer for part in parts for layer in part.layers),
                tuple(leaf for part in parts for leaf in part.unread),
                tuple(name for part in parts for name in part.order),
            ),
        )

    def observe(
        self,
        state: GameState,
        batch: Batch,
        mask: Array | None = None,
        *,
        moves: dict[str, tuple[Moves, ...]] | None = None,
    ) -> Observation:
        ready = {team: self._ready(state, team) for team in state.params}
        each = {
            t: game.observe(side, batch, mask, moves=moves) for t, (game, side) in ready.items()
        }
        seen = Seen(*map(_merged, zip(*(one.seen for one in each.values()), strict=True)))
        metrics = _by_team({team: one.metrics for team, one in each.items()})
        return next(iter(each.values())).replace(
            loss=metrics["loss"],
            grads={team: one.grads[team] for team, one in each.items()},
            awake=seen.awake,
            seen=seen,
            metrics=metrics,
        )

    def move(self, state: GameState, observed: Observation) -> GameState:
        return self._round(state, observed.batch, None, observed)[0]

    def step(
        self, state: GameState, batch: Batch, mask: Array | None = None
    ) -> tuple[GameState, dict[str, PyTree[Array]]]:
        return self._round(state, batch, mask, None)

    def _round(
        self, state: GameState, batch: Batch, mask: Array | None, observed: Observation | None
    ) -> tuple[GameState, dict[str, PyTree[Array]]]:
        """What was `observed` at `state` serves for the first step of those who move first."""
        now, metrics = state, {}
        for movers in turns(self.order, state.params):
            met = now
            for team in movers:
                game, side = self._ready(met, team)
                if observed is not None and met is state:
                    first = _share_of(observed, team, side.division.order)
                else:
                    first = game.observe(side, batch, mask)
                side, metrics[team] = game.move(side, first), first.metrics
                if more := self.steps.get(team, 1) - 1:
                    side = _repeated(game, side, batch, more)
                now = now.replace(
                    params=now.params | {team: side.params[team]},
                    links=now.links | {team: side.replace(params=None, key=None)},
                )
        if self.averaged:
            play, sums = self.averaged(state.params), state.links[AVERAGE]
            sums = jax.tree.map(lambda value, total: total.add(value), play, sums)
            now = now.replace(links=now.links | {AVERAGE: sums})
        return counted(now, jnp.float32(1), {}), _by_team(metrics)

    def average(self, state: GameState) -> PyTree:
        """The mean, over the rounds so far, of the weights or of `average(weights)`."""
        if not self.averaged:
            raise ValueError("This game keeps no average. Make it with average=True.")
        if state.rounds.ndim:  # the states of a vmapped run
            return jax.vmap(self.average)(state)
        return jax.tree.map(
            lambda now, total: jnp.where(state.rounds > 0, total.value / state.rounds, now),
            self.averaged(state.params),
            state.links[AVERAGE],
        )


def _repeated(game: Game, state: GameState, batch: Batch, steps: int) -> GameState:
    return jax.lax.scan(lambda state, _: game.step(state, batch), state, length=steps)[0]


def _share_of(observed: Observation, team: str, layers: Collection[str]) -> Observation:
    def of_its_layers(by_layer: Mapping[str, Array]) -> dict[str, Array]:
        return {name: values for name, values in by_layer.items() if name in layers}

    return observed.replace(
        grads=_only(team, observed.grads),
        awake=of_its_layers(observed.awake),
        seen=Seen(*map(of_its_layers, observed.seen)),
    )
