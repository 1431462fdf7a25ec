"""What must be kept of past rounds to find some units' regret in hindsight, and finding it."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.products import inner
from deepgames.analysis.gaps import Units, chosen_units
from deepgames.analysis.linearised import (
    MOST_FACTORED_OUTPUTS,
    Forward,
    can_factor,
    linearise,
    room_for_slopes,
    write_rows,
)
from deepgames.analysis.search import Bracket, Goal, Room, joined
from deepgames.analysis.solver import Problem, solve
from deepgames.analysis.streamed import Case, Products, solve_streamed
from deepgames.game.accumulation import NOT_IN_PARTS
from deepgames.game.batches import without_padding
from deepgames.game.game import Game, as_each_layer_saw_it, training_pass
from deepgames.game.state import GameState
from deepgames.network.models import BareLoss
from deepgames.units.layout import by_layer, matrix_of
from deepgames.units.memory import readable, size_in_bytes
from deepgames.units.trees import Batch, Inputs, Outputs, Params, batch_size


class Round(NamedTuple):
    """The arguments of `game.step`."""

    state: GameState
    batch: Batch
    mask: Array | None = None


class Tape(NamedTuple):
    rows: dict[str, PyTree]
    totals: dict[str, PyTree]  # each player's waking rounds, penalty paid and largest ‖w‖²
    filled: Array


class Recording:
    """What chosen units need of each round. Its size is known from a first round, before play."""

    def __init__(
        self,
        game: Game,
        first: Round,
        units: Units | Mapping[str, Units],
        examples: int,
        factored: Collection[str] = (),
    ) -> None:
        if isinstance(game.adapter, BareLoss):
            raise ValueError(f"There is no regret in hindsight (PS-Pred) here: {BareLoss.WHY}.")
        self.game, self.layers = game, game.roster(first.state)
        self.chosen = chosen_units(units, self.layers)
        if game.sown_losses and self.chosen:
            raise ValueError(
                "Regret in hindsight is about the error alone, but this game adds sown losses, "
                "which need not be convex in a unit's weights. dg.waking_regret counts them."
            )
        if game.accumulate > 1 and self.chosen:
            raise ValueError(f"Regret in hindsight needs accumulate=1: {NOT_IN_PARTS}.")
        self.penalties = by_layer(game.penalty, self.layers, "penalty")
        self.examples, self.sets = examples, game.action_sets(first.state)
        self.streamed: set[str] = set()  # layers solved from each round's weights, and not slopes
        self.factored: dict[str, bool] = {}
        self.case_size = size_in_bytes((first.state.variables, first.batch))
        round_size = batch_size(first.batch)
        if self.chosen:
            self._choose_forms(first, factored)
        self._shapes = jax.eval_shape(self._rows, *first)
        rows = [by_example for by_example, _ in self._shapes.values()]
        round_bytes = size_in_bytes(rows) + (self.case_size if self.streamed else 0)
        self.size = round_bytes * examples // round_size

    def _choose_forms(self, first: Round, factored: Collection[str]) -> None:
        forward, params = self._forward(first.state, first.batch[0], None), first.state.params
        outputs = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(forward, params)))
        round_size = batch_size(first.batch)
        for name, (units, _) in self.chosen.items():
            self.factored[name] = name in factored or (
                outputs <= MOST_FACTORED_OUTPUTS * round_size
                and can_factor(forward, params, self.layers, name)
            )
            slopes = outputs * len(units) * self.layers[name].size  # of a round
            is_large = slopes * self.examples > room_for_slopes() * round_size
            # Layers that move in turn each see weights of their own.
            is_cheaper = self.case_size < 4 * slopes and not self.game.in_turn
            if is_large and is_cheaper and not self.factored[name]:
                self.streamed.add(name)

    def require_budget(self, budget_mb: float, key: str = "budget_mb") -> None:
        if self.size > budget_mb * 1e6:
            raise ValueError(
                f"Recording these units needs {readable(self.size)}, over the budget of "
                f"{readable(budget_mb * 1e6)}. Choose fewer units or layers, or raise {key}."
            )

    def _forward(self, state: GameState, x: Inputs, mask: Array | None) -> Forward:
        return lambda params: (
            training_pass(self.game, state.replace(params=params), x, mask).outputs
        )

    def _rows(self, state: GameState, batch: Batch, mask: Array | None) -> dict[str, PyTree]:
        if not self.chosen:
            return {}
        turns = as_each_layer_saw_it(self.game, state, batch, mask)
        x, y, is_real = without_padding(batch, mask)
        real = is_real.astype(float)
        rows = {}
        for name, (units, together) in self.chosen.items():
            state, awake = turns[name][0], turns[name][1].awake
            forward = self._forward(state, x, mask)
            played, woke = self.layers.split(state.params)[name][:, units], awake[name][units]
            penalty = self.penalties[name]
            paid = jnp.zeros(len(units)) if penalty is None else jax.vmap(penalty, 1)(played)
            squares = inner(played, played)
            if together:
                woke, paid = woke.any(keepdims=True), paid.sum(keepdims=True)
            examples = (
                None
                if name in self.streamed
                else linearise(forward, state.params, self.layers, name, units, self.factored[name])
            )
            shares = (real / jnp.maximum(real.sum(), 1))[:, None] * woke
            reach = jnp.where(awake[name][units], squares, 0)
            rows[name] = (
                (examples, examples and y, shares),
                (woke.astype(jnp.int32), paid * woke, reach),
            )
        return rows

    def empty(self) -> Tape:
        """Allocate the whole recording."""
        rows, totals = (
            {name: both[part] for name, both in self._shapes.items()} for part in (0, 1)
        )
        rows = jax.tree.map(lambda v: jnp.zeros((self.examples, *v.shape[1:]), v.dtype), rows)
        return Tape(rows, jax.tree.map(jnp.zeros_like, totals), jnp.zeros((), jnp.int32))

    def record(self, tape: Tape, played: Round) -> Tape:
        """Pure, so that it can run in a scan. Donate `tape`, or each round copies it."""
        with jax.default_matmul_precision("highest"):
            found = self._rows(*played)
        totals = {}
        for name, (_, (woke, paid, reach)) in found.items():
            rounds, spent, largest = tape.totals[name]
            totals[name] = rounds + woke, spent + paid, jnp.maximum(largest, reach)
        rows = write_rows(tape.rows, {name: both[0] for name, both in found.items()}, tape.filled)
        return Tape(rows, totals, tape.filled + batch_size(played.batch))

    def case(self, played: Round) -> Case:
        """A round as `products` takes it, on the host."""
        state = played.state
        mask: Any = None if played.mask is None else np.asarray(played.mask, bool)
        x, y, real = jax.device_get(without_padding(played.batch, mask))
        rest = state.replace(params=None, links={}, examples=None, awake_examples=None)
        params, rest = jax.device_get((state.params, rest))
        return Case(params, (rest, x, mask), y, real / max(real.sum(), 1))

    @functools.cached_property
    def products(self) -> Products:
        def forward(params: Params, context: tuple[GameState, Inputs, Array | None]) -> Outputs:
            return self._forward(*context)(params)

        return Products(forward, self.game.error, self.layers)

    def solve(
        self,
        tape: Tape,
        cases: Sequence[Case],
        name: str,
        start: Params,
        goal: Goal,
        places: np.ndarray | None = None,
    ) -> Bracket:
        """The regret, per waking round, of a layer's chosen units, or those at `places` among them.

        The search begins at the weights `start`. A streamed layer needs every round's `case`.
        """
        (units, together), (examples, y, shares) = self.chosen[name], tape.rows[name]
        rounds, paid, reach = jax.device_get(tape.totals[name])
        rounds, shares = np.maximum(rounds, 1).astype(shares.dtype), np.asarray(shares)
        if places is not None:
            units, rounds, paid, reach = (v[places] for v in (units, rounds, paid, reach))
            examples, shares = examples and examples.of_units(places), shares[:, places]
        shares, paid = shares / rounds, paid / rounds
        weights = matrix_of(self.layers[name], start)[:, units]
        woke = np.any(shares > 0, axis=0)
        rules = self.sets[name], self.penalties[name]
        if name not in self.streamed:
            problem = Problem(examples, y, shares, Room(weights, reach, paid, woke))
            return joined([solve(problem, units, self.game.error, *rules, goal, together=together)])
        found, ends = [], np.cumsum([len(case.shares) for case in cases])[:-1]
        for player, at in enumerate(np.split(np.arange(len(units)), len(paid))):
            parts = zip(cases, np.split(shares[:, player], ends), strict=True)
            waking = [case._replace(shares=part) for case, part in parts if part.any()]
            waking = waking or [cases[0]._replace(shares=0 * cases[0].shares)]
            room = Room(weights[:, at], reach[at], paid[[player]], woke[[player]])
            found.append(solve_streamed(self.products, waking, name, units[at], *rules, room, goal))
        return joined(found)
