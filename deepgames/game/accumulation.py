"""Gradient accumulation: a round's batch is observed in parts, and the findings are added up."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames.game.state import GameState, Observation, round_keys
from deepgames.reading.pooling import why_not_a_mean
from deepgames.reading.signals import rows_together, sampled
from deepgames.reading.trace import Trace
from deepgames.units.alarm import Seen
from deepgames.units.sums import wide
from deepgames.units.trees import Batch, Params, Updates, Variables, is_key

Observe = Callable[[GameState, Batch, Array | None], Observation]


class _Means(NamedTuple):
    """The findings that, for a round, are a weighted mean of its parts'."""

    of_the_loss: tuple[dict[str, Array], Updates]  # the losses, and the gradients
    shares: dict[str, Array]
    input_moments: dict[str, Array]
    delta_moments: dict[str, Array]


class _Carry(NamedTuple):
    collections: Variables
    awake: dict[str, Array]
    sums: _Means  # each part's, times its weight
    sample: dict[str, Array]  # filled as the parts come, since all of theirs could take gigabytes


def _count_parts(batch: Batch, most: int) -> int:
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(lengths) != 1 or () in lengths:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(batch)]
        raise ValueError(
            f"To accumulate, every array of a batch needs the examples on its first axis, but "
            f"their shapes are {shapes}."
        )
    ((size,),) = lengths
    if size % min(most, size):
        raise ValueError(
            f"accumulate={most} does not divide a batch of {size} examples. Choose a number that "
            f"does, or pad the batch and pass a mask."
        )
    return min(most, size)


def require_a_mean(
    loss: Callable[[Params, Batch], PyTree], params: Params, batch: Batch, most: int
) -> None:
    """Refuse a bare loss that gives no count, unless its parts' mean is the whole batch's."""
    parts = _count_parts(batch, most)
    if parts == 1:
        return
    part = jax.tree.map(lambda v: v[::parts], batch)
    traces = [Trace(lambda *given: (loss(*given), None), params, b, True) for b in (part, batch)]
    if not isinstance(traces[0].shapes[0], tuple) and (
        why := why_not_a_mean(traces[0], traces[1], parts)
    ):
        raise ValueError(
            f"With accumulate, this loss would differ from the whole batch's, as {why}. If it is a "
            f"mean over some tokens or examples, return the pair (mean, their count). If it is a "
            f"sum, take the mean. If it compares examples, it needs accumulate=1."
        )


def _dealt(tree: PyTree, parts: int) -> PyTree:
    """Examples are dealt out in turn, so that each part of a sharded batch is on every device."""
    return jax.tree.map(lambda v: jnp.reshape(v, (-1, parts, *v.shape[1:])).swapaxes(0, 1), tree)


def _undealt(values: Array, examples: int) -> Array:
    """[parts, a part's `examples` x positions, ...] in the order of the batch."""
    by_example = values.reshape(len(values), examples, -1, *values.shape[2:])
    return by_example.swapaxes(0, 1).reshape(-1, *values.shape[2:])


def _count(part: Observation) -> Array:
    """What its loss is the mean of: its examples, unless the loss has counted something else."""
    return part.metrics.get("count", part.examples)


def _weighted(part: Observation) -> _Means:
    """A part that has nothing to count may have found NaN, and must add nothing."""

    def times(weight: Array, tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda v: jnp.where(weight > 0, weight * v.astype(wide(v.dtype)), 0), tree
        )

    losses = {name: value for name, value in part.metrics.items() if name.endswith("loss")}
    return _Means(
        times(_count(part), (losses, part.grads)),
        times(part.examples, part.seen.shares),
        times(part.examples, part.seen.input_moments),
        # A part's δ is the slope of its own mean loss, which has only a share in the round's.
        times(part.examples * _count(part) ** 2, part.seen.delta_moments),
    )


def _either(flag: Array, new: Array, old: Array) -> Array:
    return jax.lax.select(flag, new, old) if is_key(old) else jnp.where(flag, new, old)


def each_part(
    observe: Observe, state: GameState, batch: Batch, mask: Array | None, most: int
) -> list[tuple[GameState, Batch, Array | None]]:
    """The state, the examples and the mask with which `observe_in_parts` looks at each part."""
    parts, found = _count_parts(batch, most), []
    dealt = _dealt(jax.tree.map(jnp.asarray, (batch, mask)), parts)
    for number, key in enumerate(jax.random.split(round_keys(state)[0], parts)):
        examples, real = jax.tree.map(itemgetter(number), dealt)
        found.append((state.replace(key=key), examples, real))
        if state.collections:
            part = observe(*found[-1])
            keep = functools.partial(_either, part.examples > 0)
            state = state.replace(
                collections=jax.tree.map(keep, part.collections, state.collections)
            )
    return found


def observe_in_parts(
    observe: Observe, state: GameState, batch: Batch, mask: Array | None, most: int, is_bare: bool
) -> Observation:
    """What `observe` would find of the whole batch, from a scan over at most `most` parts.

    A bare loss cannot say how many examples it saw, so each of its parts counts as one.
    """
    parts = _count_parts(batch, most)
    dealt = _dealt(jax.tree.map(jnp.asarray, (batch, mask)), parts)
    keys = jax.random.split(round_keys(state)[0], parts)

    def add_part(carry: _Carry, dealt: PyTree) -> tuple[_Carry, PyTree]:
        number, key, (examples, real) = dealt
        part = observe(state.replace(key=key, collections=carry.collections), examples, real)
        is_real, count = part.examples > 0, _count(part)
        inputs, sample = jax.tree.map(
            lambda v: jnp.where(is_real, v, 0), (part.seen.inputs, part.seen.input_sample)
        )
        after = _Carry(
            jax.tree.map(functools.partial(_either, is_real), part.collections, carry.collections),
            {name: woke | (is_real & part.awake[name]) for name, woke in carry.awake.items()},
            jax.tree.map(jnp.add, carry.sums, _weighted(part)),
            {n: sampled(so_far, sample[n], number, parts) for n, so_far in carry.sample.items()},
        )
        deltas = jax.tree.map(lambda v: jnp.where(count > 0, count * v, 0), part.seen.deltas)
        return after, (part.examples, count, inputs, deltas, part.metrics["choices"])

    def first_findings() -> tuple[Observation, _Carry]:
        part = observe(state, *jax.tree.map(lambda v: v[0], dealt))
        sample = jax.tree.map(lambda v: sampled(0, v, 0, parts), part.seen.input_sample)
        return part, _Carry({}, part.awake, _weighted(part), sample)

    like, blank = jax.eval_shape(first_findings)
    start = jax.tree.map(jnp.zeros_like, blank)._replace(collections=state.collections)
    end, stacked = jax.lax.scan(add_part, start, (jnp.arange(parts), keys, dealt))
    examples, counts, inputs, deltas, choices = stacked
    seen_in, counted = jnp.maximum(examples.sum(), 1), jnp.where(counts.any(), counts.sum(), 1)

    def over(divisor: Array, sums: PyTree, like: PyTree) -> PyTree:
        return jax.tree.map(lambda v, array: (v / divisor).astype(array.dtype), sums, like)

    losses, grads = end.sums.of_the_loss
    losses = over(counted, losses, {name: like.metrics[name] for name in losses})
    # XLA divides by multiplying, which would make all of something 0.99999994.
    shares = {n: jnp.where(v == seen_in, 1, v / seen_in) for n, v in end.sums.shares.items()}
    seen = Seen(
        end.awake,
        shares,
        over(seen_in, end.sums.input_moments, like.seen.input_moments),
        jax.tree.map(rows_together, inputs),
        over(counted, jax.tree.map(rows_together, deltas), like.seen.deltas),
        over(seen_in * counted**2, end.sums.delta_moments, like.seen.delta_moments),
        end.sample,
    )
    each = jax.tree.leaves(dealt)[0].shape[1]
    metrics = {
        "awake": {name: jnp.mean(share) for name, share in shares.items()},
        "choices": jax.tree.map(lambda v: _undealt(v, each), choices),
    }
    return Observation(
        loss=losses["loss"],
        grads=over(counted, grads, like.grads),
        awake=end.awake,
        seen=seen,
        metrics=losses | metrics | ({"count": counts.sum()} if "count" in like.metrics else {}),
        examples=jnp.float32(1) if is_bare else examples.sum(),
        collections=end.collections,
        batch=batch,
        mask=mask,
        moves=None,
    )
