"""What must be kept of past rounds to find some units' regret in hindsight, and finding it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.convexity import doubt_about_error
from deepgames.analysis.gaps import Units, chosen_units
from deepgames.analysis.products import Case, Products
from deepgames.analysis.search import Bracket, Goal, Room, joined, solve
from deepgames.analysis.slopes import cost_by_slopes, has_slopes, slopes_of
from deepgames.game.batches import without_padding
from deepgames.game.game import Game, as_each_layer_saw_it, parts_of_round, training_pass
from deepgames.game.state import GameState
from deepgames.network.models import BareLoss
from deepgames.units.layout import by_layer, matrix_of
from deepgames.units.memory import readable, size_in_bytes
from deepgames.units.sums import inner
from deepgames.units.trees import Batch, Inputs, Outputs, Params, batch_size

Cases = dict[str, list[Case]]  # one round as each layer saw it, with a case for each of its parts


class Round(NamedTuple):
    """The arguments of `game.step`."""

    state: GameState
    batch: Batch
    mask: Array | None = None


class Tape(NamedTuple):
    rows: dict[str, PyTree]  # by example: any slopes and targets, and each player's share
    totals: dict[str, PyTree]  # each player's waking rounds, penalty paid and largest ‖w‖²
    filled: Array


class Recording:
    """What chosen units need of each round. Its size is known from a first round, before play."""

    def __init__(self, game: Game, first: Round, examples: int) -> None:
        if isinstance(game.adapter, BareLoss):
            raise ValueError(f"There is no regret in hindsight (PS-Pred) here: {BareLoss.WHY}.")
        self.game, self.first, self.examples = game, first, examples
        self.layers, self.sets = game.roster(first.state), game.action_sets(first.state)
        self.penalties = by_layer(game.penalty, self.layers, "penalty")
        self.products = Products(self._forward, game.error, self.layers)
        views = len(self.layers) if game.in_turn else 1
        self.round_bytes = views * size_in_bytes((first.state.variables, first.batch))
        self.is_dense: Callable[[str], bool] = functools.cache(self._is_dense)
        self._views = quick_jit(self._views_of)

    def choose(self, units: Units | Mapping[str, Units]) -> None:
        self.chosen = chosen_units(units, self.layers)
        if self.game.sown_losses and self.chosen:
            raise ValueError(
                "Regret in hindsight is about the error alone, but this game adds sown losses, "
                "which need not be convex in a unit's weights. dg.waking_regret counts them."
            )
        self.by_products = [name for name in self.chosen if not self.is_dense(name)]
        self._shapes = jax.eval_shape(lambda played: self._notes(played), self.first)
        size = size_in_bytes(self._shapes[0]) + (self.round_bytes if self.by_products else 0)
        self.size = size * self.examples // batch_size(self.first.batch)

    def require_budget(self, budget_mb: float, key: str = "budget_mb") -> None:
        if self.size > budget_mb * 1e6:
            raise ValueError(
                f"Recording these units needs {readable(self.size)}, over the budget of "
                f"{readable(budget_mb * 1e6)}. Choose fewer units or layers, or raise {key}."
            )

    def _forward(self, params: Params, context: tuple[GameState, Inputs, Array | None]) -> Outputs:
        state, x, mask = context
        return training_pass(self.game, state.replace(params=params), x, mask).outputs

    def _is_dense(self, name: str) -> bool:
        state, (x, _), _ = self.first
        forward = functools.partial(self._forward, context=(state, x, None))
        return has_slopes(forward, state.params, self.layers, name)

    def _parts(self, played: Round) -> list[Case]:
        """Their shares sum to 1. They leave out the weights, which are the same for all."""
        cases, examples = [], jnp.maximum(without_padding(*played[1:])[2].sum(), 1)
        for state, batch, mask in parts_of_round(self.game, *played):
            x, y, real = without_padding(batch, mask)
            rest = state.replace(params=None, links={}, examples=None, awake_examples=None)
            cases.append(Case(None, (rest, x, mask), y, real.astype(float) / examples))
        return cases

    def _notes(self, played: Round) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        """A round's rows of the tape, and its terms of the totals."""
        turns = as_each_layer_saw_it(self.game, *played) if self.chosen else {}
        rows, terms = {}, {}
        for name, (units, together) in self.chosen.items():
            state, woke = turns[name][0], turns[name][1].awake[name][units]
            w, penalty = self.layers.split(state.params)[name][:, units], self.penalties[name]
            paid = jnp.zeros(len(units)) if penalty is None else jax.vmap(penalty, 1)(w)
            reach, parts = jnp.where(woke, inner(w, w), 0), []
            if together:
                woke, paid = woke.any(keepdims=True), paid.sum(keepdims=True)
            for _, context, y, shares in self._parts(played._replace(state=state)):
                kept = None
                if name not in self.by_products:
                    forward = functools.partial(self._forward, context=context)
                    kept = slopes_of(forward, state.params, self.layers, name, units), y
                parts.append((kept, shares[:, None] * woke))
            rows[name] = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
            terms[name] = woke.astype(jnp.int32), paid * woke, reach
        return rows, terms

    def empty(self) -> Tape:
        """Allocate the whole recording."""
        rows, totals = self._shapes
        rows = jax.tree.map(lambda v: jnp.zeros((self.examples, *v.shape[1:]), v.dtype), rows)
        return Tape(rows, jax.tree.map(jnp.zeros_like, totals), jnp.zeros((), jnp.int32))

    def record(self, tape: Tape, played: Round) -> Tape:
        """Pure, so that it can run in a scan. Donate `tape`, or each round copies it."""
        with jax.default_matmul_precision("highest"):
            rows, terms = self._notes(played)
        totals = {}
        for name, (woke, paid, reach) in terms.items():
            rounds, spent, largest = tape.totals[name]
            totals[name] = rounds + woke, spent + paid, jnp.maximum(largest, reach)
        write = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=tape.filled, axis=0
        )
        filled = tape.filled + batch_size(played.batch)
        return Tape(jax.tree.map(write, tape.rows, rows), totals, filled)

    def _views_of(self, played: Round) -> list[tuple[Params, list[Case]]]:
        """One for all layers; or if they move in turn, one for each."""
        states = [played.state]
        if self.game.in_turn:
            turns = as_each_layer_saw_it(self.game, *played)
            states = [turns[name][0] for name in self.layers]
        return [(state.params, self._parts(played._replace(state=state))) for state in states]

    def cases(self, played: Round) -> Cases:
        """A round as `products` takes it, on the host."""
        views = [
            [case._replace(params=params) for case in parts]
            for params, parts in jax.device_get(self._views(played))
        ]
        return {name: views[at % len(views)] for at, name in enumerate(self.layers)}

    def solve(
        self, tape: Tape, rounds: Sequence[Cases], name: str, start: Params, goal: Goal
    ) -> Bracket:
        """The regret, per waking round, of a layer's chosen units.

        The search begins at the weights `start`. A layer that is not dense needs all the `rounds`.
        """
        units, (kept, shares) = self.chosen[name][0], tape.rows[name]
        waking, paid, reach = jax.device_get(tape.totals[name])
        waking = np.maximum(waking, 1).astype(shares.dtype)
        shares, paid = np.asarray(shares) / waking, paid / waking
        weights, woke = matrix_of(self.layers[name], start)[:, units], np.any(shares > 0, axis=0)
        rules = self.game.error, self.sets[name], self.penalties[name]
        if kept is not None:
            (slopes, y), room = kept, Room(weights, reach, paid, woke)
            doubt = doubt_about_error(self.game.error, slopes.outputs, y)
            cost = cost_by_slopes(self.game.error, slopes, y, shares)
            return solve(cost, units, *rules, room, goal, doubt)
        cases = [case for played in rounds for case in played[name]]
        found, ends = [], np.cumsum([len(case.shares) for case in cases])[:-1]
        for player, at in enumerate(np.split(np.arange(len(units)), len(paid))):
            parts = zip(cases, np.split(shares[:, player], ends), strict=True)
            awake = [case._replace(shares=part) for case, part in parts if part.any()]
            awake = awake or [cases[0]._replace(shares=0 * cases[0].shares)]
            room = Room(weights[:, at], reach[at], paid[[player]], woke[[player]])
            cost = functools.partial(self.products.cost, awake, name, units[at])
            found.append(solve(cost, units[at], *rules, room, goal, self.products.doubt(cases[0])))
        return joined(found)
