"""Solving for one player of any model, by Jacobian-vector products, a batch at a time.

No slope is kept, so memory is that of one batch's pass. The price is a pass over every batch in
each step of the search.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.convexity import doubt_about_error, doubt_about_penalty
from deepgames.analysis.search import Bracket, Cost, Goal, Room, Search, SearchState, as_bracket
from deepgames.game.batches import one_loss_an_example
from deepgames.units.checks import is_known_convex, require_count
from deepgames.units.layout import Matrix, Roster, matrix_of, with_units
from deepgames.units.ledger import ByIdentity
from deepgames.units.sets import ActionSet
from deepgames.units.trees import (
    Apply,
    Batch,
    Error,
    Inputs,
    Outputs,
    Params,
    Penalty,
    Targets,
    Updates,
)

CHUNK_OUTPUTS = 2**18  # a chunk is cut down to about this many outputs, as of a language model


def count_examples(data: Batch) -> int:
    sizes = {len(values) for values in jax.tree.leaves(data)}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(f"x and y need the same number of examples, but have {sorted(sizes)}.")
    return sizes.pop()


def count_outputs(apply: Apply, params: Params, data: Batch) -> int:
    """How many numbers the model gives for one example."""
    count_examples(data)
    one = jax.tree.map(lambda v: jax.ShapeDtypeStruct((1, *v.shape[1:]), v.dtype), data[0])
    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(apply, params, one)))


def chunk_size(most: int, outputs: int) -> int:
    require_count("chunk", most)
    return min(most, max(CHUNK_OUTPUTS // max(outputs, 1), 1))


def chunk_table(examples: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """A row for each chunk: its examples, and their weights in the mean.

    The last chunk is filled up with repeated examples, whose weight is 0.
    """
    count = -(-examples // most)
    rows = np.arange(count * -(-examples // count)).reshape(count, -1)
    return rows % examples, (rows < examples) / examples


def chunks(data: Batch, most: int) -> Iterator[tuple[Batch, np.ndarray]]:
    """Each chunk, on the host, with its examples' weights in the mean."""
    data = jax.device_get(data)

    def cut(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        is_in_order = rows[-1] - rows[0] == len(rows) - 1  # then a view will do
        return values[rows[0] : rows[-1] + 1] if is_in_order else values[rows]

    for rows, shares in zip(*chunk_table(count_examples(data), most), strict=True):
        yield jax.tree.map(lambda values, rows=rows: cut(values, rows), data), shares


def weighted_loss(apply: Apply, error: Error, params: Params, batch: Batch, shares: Array) -> Array:
    losses = one_loss_an_example(error, apply(params, batch[0]), batch[1], len(shares))
    return jnp.sum(shares * losses)


class Case(NamedTuple):
    """A batch, and the weights at which the network is frozen for it."""

    params: Params
    context: Inputs  # whatever else the forward pass needs
    y: Targets
    shares: np.ndarray  # each example's weight in the loss


class Change(NamedTuple):
    """What a move adds to the error of some cases, weighted by their shares."""

    cost: Cost
    by_example: list[np.ndarray]  # for each case, and not weighted


class Products:
    """One compiled pass that serves every unit of every layer."""

    def __init__(
        self, forward: Callable[[Params, Inputs], Outputs], error: Error, layers: Roster
    ) -> None:
        self.forward, self.error, self.layers = forward, error, layers
        self._compiled, self._doubts = quick_jit(self._pass, brief=False), list[str | None]()

    def _pass(
        self, case: Case, move: Params, smoothing: Array, tangents: Array
    ) -> tuple[Updates, Array, Array]:
        outputs, pull = jax.vjp(lambda params: self.forward(params, case.context), case.params)
        # Transposing the backward pass, unlike `jax.jvp`, also works through a `custom_vjp`.
        change = jax.vjp(pull, jax.tree.map(jnp.zeros_like, outputs))[1]((move,))[0]
        before, pull_error = jax.vjp(lambda values: self.error(values, case.y), outputs)
        slopes = jax.tree.leaves(pull_error(jnp.ones_like(before)))
        smoothed = getattr(self.error, "smoothed", None)

        def costs(change: Outputs) -> tuple[Array, Array]:
            moved = jax.tree.map(jnp.add, outputs, change)
            pairs = zip(slopes, jax.tree.leaves(change), strict=True)
            linear = sum((a * b).reshape(len(before), -1).sum(axis=1) for a, b in pairs)
            true = self.error(moved, case.y)
            both = jnp.stack(
                [true if smoothed is None else smoothed(moved, case.y, smoothing), true]
            )
            both = jnp.where(case.shares > 0, both - before - tangents * linear, 0)
            return jnp.sum(case.shares * both[0]), both

        slope, both = jax.grad(costs, has_aux=True)(change)
        return pull(slope)[0], both, jnp.where(case.shares > 0, jnp.abs(before), 0)

    def change(
        self,
        cases: Sequence[Case],
        name: str,
        units: np.ndarray,
        w: np.ndarray,
        smoothing: float = 1.0,
        *,
        above_tangent: bool = False,
    ) -> Change:
        """What playing `w` adds to the error; or how far that is `above_tangent`."""
        layer, gradient = self.layers[name], np.zeros(w.shape)
        zeros = jax.tree.map(lambda v: np.zeros(v.shape, v.dtype), cases[0].params)
        totals, by_example = np.zeros(3), []
        for case in cases:
            move = with_units(layer, zeros, units, w - matrix_of(layer, case.params)[:, units])
            with jax.default_matmul_precision("highest"):
                found = self._compiled(case, move, np.float32(smoothing), np.float32(above_tangent))
            gradient += matrix_of(layer, found[0])[:, units]
            figures = np.vstack(found[1:]).astype(float)
            totals += figures @ case.shares
            by_example.append(figures[1])
        totals[2] *= 8 * jnp.finfo(w.dtype).eps
        cost: Any = gradient.astype(w.dtype), *totals[:, None].astype(w.dtype)
        return Change(Cost(*cost), by_example)

    def doubt(self, case: Case) -> str | None:
        """What a probe, made once, saw against the error's convexity."""
        if not self._doubts and not is_known_convex(self.error):
            outputs = quick_jit(self.forward)(case.params, case.context)
            self._doubts.append(doubt_about_error(self.error, outputs, case.y))
        return self._doubts[0] if self._doubts else None


def _turn(
    rules: tuple[ByIdentity, ...],
    together: bool,
    room: Room,
    goal: Goal,
    last: tuple[SearchState, Matrix, Cost] | None,
) -> tuple[SearchState, Matrix, Array, tuple[Array, ...]]:
    within, penalty = (rule.value for rule in rules)
    search = Search(within, penalty, together, room, goal)
    s = search.first() if last is None else search.absorb(*last)
    return s, search.propose(s), search.is_open(s), search.ends(s)


@functools.cache
def _compiled() -> Callable[..., tuple[SearchState, np.ndarray, Array, tuple[Array, ...]]]:
    return quick_jit(_turn, static_argnames="together")


def search_by(
    cost: Callable[[np.ndarray, float], Cost],
    within: ActionSet | None,
    penalty: Penalty | None,
    room: Room,
    goal: Goal,
) -> tuple[Array, ...]:
    """Search for one player's best weights, given the `cost` of weights at a smoothing."""
    rules, together, last = (ByIdentity(within), ByIdentity(penalty)), room.start.shape[1] > 1, None
    while True:
        s, w, is_open, ends = jax.device_get(_compiled()(rules, together, room, goal, last))
        if not is_open:
            return ends
        last = s, w, cost(w, s.smoothing[0])


def solve_streamed(
    products: Products,
    cases: Sequence[Case],
    name: str,
    units: np.ndarray,
    within: ActionSet | None,
    penalty: Penalty | None,
    room: Room,
    goal: Goal,
) -> Bracket:
    """Bracket the largest gain of `units`, as one player, over `cases`."""

    def cost(w: np.ndarray, smoothing: float) -> Cost:
        return products.change(cases, name, units, w, smoothing).cost

    ends = search_by(cost, within, penalty, room, goal)
    doubt = products.doubt(cases[0]) or doubt_about_penalty(penalty, room.start, within)
    return as_bracket(units, ends, products.error, penalty, doubt)
