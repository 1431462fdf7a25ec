"""Passes over a whole data set, in chunks of one shape."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames.game.batches import one_loss_an_example
from deepgames.units.checks import require_count
from deepgames.units.trees import Apply, Batch, Error, Params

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
