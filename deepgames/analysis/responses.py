"""Units' best responses at one set of weights, on one data set, with the gates held fixed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames._xla.compiling import is_brief, quick_jit
from deepgames._xla.products import inner
from deepgames.analysis.linearised import (
    MOST_FACTORED_OUTPUTS,
    Linearised,
    can_factor,
    linearise,
    room_for_slopes,
)
from deepgames.analysis.search import Bracket, Goal, Room, joined
from deepgames.analysis.solver import Problem, solve
from deepgames.analysis.streamed import (
    Case,
    Products,
    chunk_size,
    chunks,
    count_examples,
    count_outputs,
    solve_streamed,
    weighted_loss,
)
from deepgames.units.layout import Layout, Matrix, by_layer, roster, with_units
from deepgames.units.memory import device_memory
from deepgames.units.referee import Sets, sets_by_layer
from deepgames.units.sets import ActionSet, is_outside
from deepgames.units.trees import Apply, Batch, Error, Inputs, Params, Penalty

Radii = Mapping[str, Array | np.ndarray] | None


def squared_reach(weights: Matrix, radii: Radii, layer: str) -> Array:
    """The squared radius of the L2 ball with which each unit is compared if it has no set."""
    given = 0 if radii is None or layer not in radii else jnp.square(radii[layer])
    return jnp.maximum(inner(weights, weights), given)


def outside(within: ActionSet | None, weights: Matrix) -> Array:
    if within is None:
        return jnp.zeros(weights.shape[1], bool)
    return jax.vmap(functools.partial(is_outside, within), 1)(weights)


class Position(NamedTuple):
    """Where a layer's units stand."""

    weights: np.ndarray
    paid: np.ndarray  # each one's penalty
    reach: np.ndarray
    is_outside: np.ndarray


class Responses:
    """It solves from kept slopes where those are few, and otherwise by products."""

    def __init__(
        self,
        apply: Apply,
        error: Error,
        params: Params,
        data: Batch,
        within: Sets = None,
        *,
        penalty: Penalty | Mapping[str, Penalty | None] | None = None,
        radii: Radii = None,
        layout: Layout | None = None,
        chunk: int = 1000,
    ) -> None:
        self.apply, self.error, self.params, self._radii = apply, error, params, radii
        self.layers = roster(params, layout=layout)
        self.sets = sets_by_layer(within, self.layers)
        self.penalties = by_layer(penalty, self.layers, "penalty")
        self.examples, self.outputs = count_examples(data), count_outputs(apply, params, data)
        self.chunk = chunk_size(chunk, self.outputs)
        self.cases = [Case(params, *batch, shares) for batch, shares in chunks(data, self.chunk)]
        self.products = Products(apply, error, self.layers)
        brief = is_brief(data, self.examples * self.outputs)
        self._loss = quick_jit(functools.partial(weighted_loss, apply, error), brief=brief)
        self._slopes = quick_jit(self._slopes_of, brief=brief, static_argnums=0)
        self.is_factored: Callable[[str], bool] = functools.cache(self._is_factored)

    @functools.cached_property
    def positions(self) -> dict[str, Position]:
        def of_layer(name: str, w: Matrix) -> tuple[Matrix, Array, Array, Array]:
            penalty = self.penalties[name]
            paid = jnp.zeros_like(w[0]) if penalty is None else jax.vmap(penalty, 1)(w)
            return w, paid, squared_reach(w, self._radii, name), outside(self.sets[name], w)

        find = quick_jit(lambda p: {n: of_layer(n, w) for n, w in self.layers.split(p).items()})
        return {name: Position(*found) for name, found in jax.device_get(find(self.params)).items()}

    def _is_factored(self, name: str) -> bool:
        x = jax.tree.map(lambda values: values[:64], self.cases[0].context)
        return self.outputs <= MOST_FACTORED_OUTPUTS and can_factor(
            lambda params: self.apply(params, x), self.params, self.layers, name
        )

    def units_at_once(self, name: str) -> int:
        """For how many of the layer's units the slopes can be kept. It may be none."""
        count, size = room_for_slopes() // (self.examples * self.outputs), self.layers[name].size
        inputs_fit = self.examples * size * 16 <= device_memory()
        return count if count and inputs_fit and self.is_factored(name) else count // size

    def _slopes_of(self, name: str, params: Params, x: Inputs, units: Array) -> Linearised:
        factored = self.is_factored(name)

        def of(x: Inputs) -> Linearised:
            return linearise(lambda p: self.apply(p, x), params, self.layers, name, units, factored)

        def alone(x: Inputs) -> Linearised:
            # A whole batch would need a backward pass for each output of each example. One example
            # at a time needs only one for each output.
            return jax.tree.map(lambda v: v[0], of(jax.tree.map(lambda v: v[None], x)))

        return of(x) if factored else jax.lax.map(alone, x, batch_size=32)

    def _from_slopes(
        self, name: str, units: np.ndarray, room: Room, goal: Goal, together: bool
    ) -> Bracket:
        with jax.default_matmul_precision("highest"):
            parts = [
                (self._slopes(name, self.params, case.context, units), case.y, case.shares)
                for case in self.cases
            ]
        examples, y, shares = jax.tree.map(lambda *each: np.concatenate(each), *parts)
        del parts
        shares = np.tile(shares.astype(room.start.dtype)[:, None], (1, len(room.paid)))
        rules = self.error, self.sets[name], self.penalties[name]
        return solve(Problem(examples, y, shares, room), units, *rules, goal, together=together)

    def room(self, name: str, units: np.ndarray, limit: np.ndarray | None = None) -> Room:
        """A `limit`, given for all the layer's units, replaces the ball of one with no set."""
        w, paid, reach, _ = (values[..., units] for values in self.positions[name])
        if limit is not None:
            limit = limit[units].astype(w.dtype)
            reach = np.where(np.isfinite(limit), np.inf, reach).astype(reach.dtype)
        return Room(w, reach, paid, np.ones(len(units), bool), limit)

    def _solve_group(
        self, name: str, units: np.ndarray, goal: Goal, together: bool, limit: np.ndarray | None
    ) -> Bracket:
        room, is_out = self.room(name, units, limit), self.positions[name].is_outside[units]
        if together:
            room = room._replace(paid=room.paid.sum(keepdims=True), woke=room.woke[:1])
            is_out = is_out.any(keepdims=True)
        if len(units) <= self.units_at_once(name):
            found = self._from_slopes(name, units, room, goal, together)
        else:
            rules = self.sets[name], self.penalties[name]
            found = solve_streamed(self.products, self.cases, name, units, *rules, room, goal)
        found = jax.device_get(found)
        return found.replace(
            lower=np.where(is_out, np.nan, np.maximum(found.lower, 0)),
            upper=np.where(is_out, np.nan, found.upper),
            closed=found.closed & ~is_out,
        )

    def solve(
        self,
        name: str,
        units: np.ndarray,
        goal: Goal,
        *,
        together: bool = False,
        limit: np.ndarray | None = None,
    ) -> Bracket:
        """Each unit's Nash gap, in NumPy; or the gap of the `units` `together`."""
        groups = 1 if together else -(-len(units) // max(self.units_at_once(name), 1))
        parts = np.array_split(units, groups)
        return joined([self._solve_group(name, part, goal, together, limit) for part in parts])

    def _mean_loss(self, params: Params) -> float:
        params = jax.device_put(params)
        with jax.default_matmul_precision("highest"):
            parts = [self._loss(params, (case.context, case.y), case.shares) for case in self.cases]
        return float(np.sum(jax.device_get(parts), dtype=np.float64))

    @functools.cached_property
    def loss(self) -> float:
        return self._mean_loss(self.params)

    def true_fall(self, name: str, units: Sequence[int] | np.ndarray, weights: np.ndarray) -> float:
        """How far the real network's error falls, its gates free, if `units` play `weights`."""
        moved = with_units(self.layers[name], self.params, units, weights)
        return self.loss - self._mean_loss(moved)

    def true_falls(self, name: str, found: Bracket) -> np.ndarray:
        units, weights = np.asarray(found.units), np.asarray(found.weights)
        groups = np.split(np.arange(len(units)), len(found.lower))
        return np.array([self.true_fall(name, units[g], weights[:, g]) for g in groups])
