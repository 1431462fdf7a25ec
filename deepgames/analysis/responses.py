"""Units' best responses at one set of weights, on one data set, with the gates held fixed."""

import functools
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames._xla.compiling import is_brief, quick_jit
from deepgames.analysis.products import (
    Case,
    Products,
    chunk_size,
    chunks,
    count_examples,
    count_outputs,
    example_losses,
)
from deepgames.analysis.search import Bracket, Cost, Goal, Room, joined, solve
from deepgames.analysis.slopes import Slopes, cost_by_slopes, has_slopes, slopes_of
from deepgames.units.checks import least_value
from deepgames.units.layout import Layout, Matrix, by_layer, roster, with_units
from deepgames.units.memory import device_memory
from deepgames.units.referee import Sets, sets_by_layer
from deepgames.units.sets import ActionSet, is_outside
from deepgames.units.sums import inner
from deepgames.units.trees import Apply, Batch, Error, Inputs, Params, Penalty

Radii = Mapping[str, Array | np.ndarray] | None
MOST_SLOPES = 16_000_000  # that a solve keeps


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
    """It solves a dense layer from kept slopes if they fit, and any other by products."""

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
        self.data = data = jax.device_get(data)
        self.cases = [Case(params, *batch, shares) for batch, shares in chunks(data, self.chunk)]
        self.products = Products(apply, error, self.layers)
        brief = is_brief(data, self.examples * self.outputs)
        self._losses = quick_jit(functools.partial(example_losses, apply, error), brief=brief)
        self._slopes = quick_jit(self._slopes_of, brief=brief, static_argnums=0)
        self.units_at_once: Callable[[str], int] = functools.cache(self._units_at_once)

    @functools.cached_property
    def positions(self) -> dict[str, Position]:
        def of_layer(name: str, w: Matrix) -> tuple[Matrix, Array, Array, Array]:
            penalty = self.penalties[name]
            paid = jnp.zeros_like(w[0]) if penalty is None else jax.vmap(penalty, 1)(w)
            return w, paid, squared_reach(w, self._radii, name), outside(self.sets[name], w)

        find = quick_jit(lambda p: {n: of_layer(n, w) for n, w in self.layers.split(p).items()})
        return {name: Position(*found) for name, found in jax.device_get(find(self.params)).items()}

    def _units_at_once(self, name: str) -> int:
        """For how many of the layer's units the slopes can be kept. It may be none."""
        # A solve's working arrays take some dozens of bytes for each slope.
        count = min(MOST_SLOPES, device_memory() // 100) // (self.examples * self.outputs)
        if not count or self.examples * self.layers[name].size * 16 > device_memory():
            return 0
        x = jax.tree.map(lambda values: values[:64], self.cases[0].context)
        is_dense = has_slopes(lambda params: self.apply(params, x), self.params, self.layers, name)
        return count if is_dense else 0

    def _slopes_of(self, name: str, params: Params, x: Inputs, units: Array) -> Slopes | None:
        return slopes_of(lambda moved: self.apply(moved, x), params, self.layers, name, units)

    def _solve_group(self, name: str, units: np.ndarray, goal: Goal, together: bool) -> Bracket:
        w, paid, reach, is_out = (values[..., units] for values in self.positions[name])
        room = Room(w, reach, paid, np.ones(len(units), bool))
        if together:
            room = room._replace(paid=room.paid.sum(keepdims=True), woke=room.woke[:1])
            is_out = np.atleast_1d(is_out.any())
        cost: Callable[..., Cost] = functools.partial(self.products.cost, self.cases, name, units)
        if len(units) <= self.units_at_once(name):
            with jax.default_matmul_precision("highest"):
                parts = [
                    (self._slopes(name, self.params, case.context, units), case.y, case.shares)
                    for case in self.cases
                ]
            examples, y, shares = jax.tree.map(lambda *each: np.concatenate(each), *parts)
            del parts
            shares = np.tile(shares.astype(room.start.dtype)[:, None], (1, len(room.paid)))
            cost = cost_by_slopes(self.error, examples, y, shares)
        rules = self.error, self.sets[name], self.penalties[name]
        found = solve(cost, units, *rules, room, goal, self.products.doubt(self.cases[0]))
        return found.replace(
            lower=np.where(is_out, np.nan, np.maximum(found.lower, 0)),
            upper=np.where(is_out, np.nan, found.upper),
            closed=found.closed & ~is_out,
        )

    def solve(self, name: str, units: np.ndarray, goal: Goal, *, together: bool = False) -> Bracket:
        """Each unit's Nash gap, in NumPy; or the gap of the `units` `together`."""
        groups = 1 if together else -(-len(units) // max(self.units_at_once(name), 1))
        parts = np.array_split(units, groups)
        return joined([self._solve_group(name, part, goal, together) for part in parts])

    def losses(self, params: Params, data: Batch) -> np.ndarray:
        """Each example's error in the real network, whose gates are free."""
        params, examples = jax.device_put(params), count_examples(data)
        size = len(self.cases[0].shares)  # so that nothing compiles again
        table = np.resize(np.arange(examples), (-(-examples // size), size))
        with jax.default_matmul_precision("highest"):
            parts = [
                jax.device_get(self._losses(params, jax.tree.map(itemgetter(rows), data)))
                for rows in table
            ]
        return np.concatenate(parts, dtype=float)[:examples]

    @functools.cached_property
    def loss(self) -> float:
        return float(self.losses(self.params, self.data).mean())

    def most_to_save(self, name: str, paid: np.ndarray) -> np.ndarray:
        """Players that have `paid` so much penalty cannot save more of a loss than there is."""
        least = least_value(self.error) + least_value(self.penalties[name])
        return (self.loss + paid - least) * (1 + 1e-6)

    def true_falls(self, name: str, found: Bracket) -> np.ndarray:
        """How far the real network's error falls if each player of `found` makes its move."""
        units, weights = np.asarray(found.units), np.asarray(found.weights)
        moved = (
            with_units(self.layers[name], self.params, units[group], weights[:, group])
            for group in np.split(np.arange(len(units)), len(found.lower))
        )
        return np.array([self.loss - float(self.losses(w, self.data).mean()) for w in moved])
