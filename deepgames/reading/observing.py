"""One watched pass, forward and back, with its findings put by layer."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.jaxprs import Rule, bind
from deepgames.reading.dividing import divide
from deepgames.reading.graph import Notes
from deepgames.reading.layers import ReadLayer
from deepgames.reading.trace import Trace, arrays_in
from deepgames.reading.watching import Watcher
from deepgames.units.alarm import Seen, has_a_gradient
from deepgames.units.layout import LayerEntry, Layout, Leaf, UnitLayout, roster
from deepgames.units.trees import Apply, Inputs, Outputs, Params, Updates


class Findings(NamedTuple):
    value: Array
    aux: PyTree
    grads: Updates
    seen: Seen


def _as_divided(values: Array, layer: ReadLayer, leaf: Leaf) -> Array | None:
    """[units as read] as [parts, units as divided]; None unless the latter are unions of them."""
    wanted = [axis for axis in leaf.unit_axes if layer.shape[axis] > 1]
    if not set(wanted) <= set(layer.unit_axes):
        return None
    places = [layer.unit_axes.index(axis) for axis in wanted]
    values = values.reshape([layer.shape[axis] for axis in layer.unit_axes])
    values = jnp.moveaxis(values, places, range(-len(places), 0))
    return values.reshape(-1, leaf.units)


def _read_layers(entry: LayerEntry, trace: Trace) -> list[tuple[ReadLayer, Leaf]] | None:
    """The layers, as read, that make up an entry; None if they leave any of its leaves out."""
    by_path = {trace.paths[leaf]: layer for leaf, layer in trace.layers.items()}
    found = [(by_path[leaf.path], leaf) for leaf in entry.leaves if leaf.path in by_path]
    covered = {
        trace.paths[at] for layer, _ in found for at in (layer.leaf, layer.bias) if at is not None
    }
    return found if all(leaf.path in covered for leaf in entry.leaves) else None


def _is_as_read(entry: LayerEntry, layer: ReadLayer, leaf: Leaf) -> bool:
    axes = tuple(axis for axis in leaf.unit_axes if layer.shape[axis] > 1)
    return axes == layer.unit_axes and len(entry.leaves) == 1 + (layer.bias is not None)


def _gating(entry: LayerEntry, watcher: Watcher, notes: Notes) -> tuple[Array, Array] | None:
    """Whether each unit is awake, and its share; or None if the entry was not read."""
    read = _read_layers(entry, watcher.trace) or []
    parts = [[_as_divided(v, *pair) for v in watcher.gating(pair[0], notes)] for pair in read]
    if not parts or any(woke is None for woke, _ in parts):
        return None
    woke, shares = (jnp.concatenate(each) for each in zip(*parts, strict=True))
    if len(woke) == 1:
        return woke.ravel(), shares.ravel()
    return woke.any(axis=0), shares.mean(axis=0)


def with_shares(
    apply: Apply, params: Params, x: Inputs, layout: Layout | None, kind: type[Watcher] = Watcher
) -> tuple[Outputs, dict[str, Array]]:
    """A forward pass alone: its outputs, and each unit's share of components that pass."""
    trace = Trace(lambda params, x: (apply(params, x), None), params, x, is_batch=True)
    if layout is None or isinstance(layout, Mapping):
        layout = divide(trace, params, layout)
    watcher = kind(trace, (), None)
    outputs, notes = watcher.run(jax.tree.leaves(params) + arrays_in(x), watcher.start())
    shares = {}
    for name, entry in roster(params, layout=layout).items():
        found = _gating(entry, watcher, notes)
        shares[name] = jnp.full(entry.units, jnp.nan) if found is None else found[1]
    return trace.results(outputs)[0], shares


def observe(
    trace: Trace,
    division: UnitLayout,
    objective: Callable[[PyTree, PyTree], tuple[Array, PyTree]],
    params: Params,
    data: PyTree,
    needs: Collection[str] = (),
    real: Array | None = None,
    run_one: Rule = bind,
) -> Findings:
    """`objective` turns the traced function's two results into a loss and anything else."""
    watcher, leaves = (
        Watcher(trace, needs, real, run_one),
        list(map(jnp.asarray, jax.tree.leaves(params))),
    )
    start = watcher.start()
    floats = [at for at, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.inexact)]

    def watched(weights: dict[int, Array], probes: dict[str, Array]) -> tuple[Array, Any]:
        inputs = [weights.get(at, leaf) for at, leaf in enumerate(leaves)] + arrays_in(data)
        outputs, notes = watcher.run(inputs, start._replace(probes=probes))
        value, aux = objective(*trace.results(outputs))
        return value, (aux, notes._replace(probes={}))

    differentiate = jax.value_and_grad(watched, (0, 1), has_aux=True)
    (value, (aux, notes)), (slopes, probes) = differentiate(
        {at: leaves[at] for at in floats}, start.probes
    )
    flat = [slopes[at] if at in slopes else jnp.zeros_like(leaf) for at, leaf in enumerate(leaves)]
    grads = jax.tree.unflatten(jax.tree.structure(params), flat)
    seen, layers = Seen(*({} for _ in Seen._fields)), roster(grads, layout=division)
    has_examples = True if real is None else real.any()

    @functools.cache  # so that such layers add nothing to a program, however many there are
    def all_open(units: int) -> tuple[Array, Array]:
        return jnp.full(units, has_examples), jnp.ones(units, jnp.float32)

    for name, entry in layers.items():
        if (found := _gating(entry, watcher, notes)) is None:
            seen.awake[name] = has_a_gradient(entry.to_matrix(layers.group(grads)[name]))
            seen.shares[name] = jnp.full(entry.units, jnp.nan, jnp.float32)
            continue
        read = _read_layers(entry, trace) or []
        if all(watcher.is_always_open(layer) for layer, _ in read):
            seen.awake[name], seen.shares[name] = all_open(entry.units)
        else:
            seen.awake[name], seen.shares[name] = found[0] & has_examples, found[1]
        if _is_as_read(entry, *read[0]):
            for kind, values in watcher.signals(read[0][0], notes, probes).items():
                getattr(seen, kind)[name] = values
    return Findings(value, aux, grads, seen)
