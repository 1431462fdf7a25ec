"""What was seen in the parts of a batch, put together as if it had been seen at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from deepgames.reading.signals import SAMPLE_ROWS, spread
from deepgames.units.alarm import Seen


def rows_together(values: Array) -> Array:
    """[parts, ..., components, columns] as [..., all components, columns]."""
    return jnp.moveaxis(values, 0, -3).reshape(*values.shape[1:-2], -1, values.shape[-1])


def sampled(so_far: ArrayLike, rows: Array, part: ArrayLike, parts: int) -> Array:
    """A sample of the `rows` of all the parts, with those of one `part` put in."""
    owners, places = np.divmod(spread(parts * rows.shape[-2], SAMPLE_ROWS), rows.shape[-2])
    return jnp.where(jnp.equal(owners[:, None], part), rows[..., places, :], so_far)


def merge_seen(parts: Seen, weights: ArrayLike | None = None) -> Seen:
    """What one pass over several micro-batches would have shown, from what each of them did.

    A unit is awake if it woke in any of them. Pass the result as `seen=`, with the mean of their
    gradients.

    Args:
        parts: a `Seen` with the micro-batches on the first axis of each array, as `lax.scan` or
            `vmap` of `reading.observe` gives it.
        weights: each one's weight in the mean of the gradients, such as its count of real tokens.
            By default they are equal.

    Returns:
        A `Seen`.

    >>> import deepgames as dg
    >>> table, ids = jnp.ones((4, 2)), jnp.array([[0], [2]])  # two micro-batches of one token
    >>> reading = dg.read(lambda table, ids: table[ids].mean(), table, ids[0])
    >>> _, grads, parts = jax.lax.map(lambda own: reading.observe(table, own), ids)
    >>> merge_seen(parts).awake[""].tolist()
    [True, False, True, False]
    """
    if any(flags.ndim != 2 for flags in parts.awake.values()):
        raise ValueError("merge_seen needs micro-batches on a first axis, as lax.scan stacks them.")
    count = len(jax.tree.leaves(parts)[0])
    weights = jnp.ones(count) if weights is None else jnp.asarray(weights, float)
    if weights.shape != (count,):
        raise ValueError(f"weights needs one number for each of {count} micro-batches.")

    def scaled(values: Array, power: int) -> Array:
        """A part's δ is the slope of its own loss, which has only a share in the mean."""
        share = (weights / weights.sum()).reshape(-1, *[1] * (values.ndim - 1))
        return jnp.where(share > 0, share**power * values, 0).astype(values.dtype)

    def sample(rows: Array) -> Array:
        return rows[..., spread(rows.shape[-2], SAMPLE_ROWS), :]

    return Seen(
        {name: by_part.any(axis=0) for name, by_part in parts.awake.items()},
        {name: by_part.mean(axis=0) for name, by_part in parts.shares.items()},
        {name: by_part.mean(axis=0) for name, by_part in parts.input_moments.items()},
        {name: rows_together(by_part) for name, by_part in parts.inputs.items()},
        {name: rows_together(scaled(by_part, 1)) for name, by_part in parts.deltas.items()},
        {name: scaled(by_part, 2).mean(axis=0) for name, by_part in parts.delta_moments.items()},
        {name: sample(rows_together(by_part)) for name, by_part in parts.input_sample.items()},
    )
