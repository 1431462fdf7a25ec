"""Solving for one player of any model, by Jacobian-vector products, a batch at a time.

No slope is kept, so memory is that of one batch's pass. The price is a pass over every batch in
each step of the search.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.convexity import doubt_about_error
from deepgames.analysis.search import Cost, added_error
from deepgames.game.batches import one_loss_an_example
from deepgames.units.checks import is_known_convex, require_count
from deepgames.units.layout import Matrix, Roster, matrix_of, with_units
from deepgames.units.trees import (
    Apply,
    Batch,
    Error,
    Inputs,
    Outputs,
    Params,
    Targets,
    Updates,
    batch_size,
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


def example_losses(apply: Apply, error: Error, params: Params, batch: Batch) -> Array:
    return one_loss_an_example(error, apply(params, batch[0]), batch[1], batch_size(batch[0]))


class Case(NamedTuple):
    """A batch, and the weights at which the network is frozen for it."""

    params: Params
    context: Inputs  # whatever else the forward pass needs
    y: Targets
    shares: Array | np.ndarray  # each example's weight in the loss


class Products:
    """One compiled pass that serves every unit of every layer."""

    def __init__(
        self, forward: Callable[[Params, Inputs], Outputs], error: Error, layers: Roster
    ) -> None:
        self.forward, self.error, self.layers = forward, error, layers
        self._compiled, self._doubts = quick_jit(self._pass, brief=False), list[str | None]()

    def _pass(self, case: Case, move: Params, smoothing: Array) -> tuple[Updates, Array]:
        outputs, pull = jax.vjp(lambda params: self.forward(params, case.context), case.params)
        # Transposing the backward pass, unlike `jax.jvp`, also works through a `custom_vjp`.
        change = jax.vjp(pull, jax.tree.map(jnp.zeros_like, outputs))[1]((move,))[0]

        def costs(change: Outputs) -> tuple[Array, Array]:
            moved, shares = jax.tree.map(jnp.add, outputs, change), jnp.asarray(case.shares)
            figures = added_error(self.error, outputs, moved, case.y, shares, smoothing[0])
            return figures[0], figures

        slope, figures = jax.grad(costs, has_aux=True)(change)
        return pull(slope)[0], figures

    def cost(
        self, cases: Sequence[Case], name: str, units: np.ndarray, w: Matrix, smoothing: Array
    ) -> Cost:
        """What `units`, as one player, add to the error of `cases` by playing `w`."""
        layer, gradient, totals = self.layers[name], np.zeros(w.shape), np.zeros(3)
        zeros = jax.tree.map(lambda v: np.zeros(v.shape, v.dtype), cases[0].params)
        for case in cases:
            move = np.asarray(w) - matrix_of(layer, case.params)[:, units]
            grads, figures = self._compiled(case, with_units(layer, zeros, units, move), smoothing)
            gradient += matrix_of(layer, grads)[:, units]
            totals += np.asarray(figures)
        cost: Any = gradient.astype(w.dtype), *totals[:, None].astype(w.dtype)
        return Cost(*cost)

    def doubt(self, case: Case) -> str | None:
        """What a probe, made once, saw against the error's convexity."""
        if not self._doubts and not is_known_convex(self.error):
            outputs = quick_jit(self.forward)(case.params, case.context)
            self._doubts.append(doubt_about_error(self.error, outputs, case.y))
        return self._doubts[0] if self._doubts else None
