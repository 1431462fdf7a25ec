"""Naming the layers that were read, and dividing the rest by the names of their leaves."""

import dataclasses
from collections.abc import Collection
from typing import get_args

import jax
import numpy as np

from deepgames.reading.layers import ReadLayer
from deepgames.reading.operations import dot_axes
from deepgames.reading.roles import find_roles
from deepgames.reading.trace import Trace
from deepgames.reading.views import varying
from deepgames.units.checks import unknown
from deepgames.units.layout import (
    EVERY_OTHER_LAYER,
    LayerEntry,
    Leaf,
    Overrides,
    Role,
    Roles,
    UnitLayout,
    by_layer,
    entry_by_names,
    joined,
    layer_names,
    split_overrides,
    with_unit_axes,
)
from deepgames.units.trees import Params


def _groups(layer: ReadLayer) -> tuple[int, ...]:
    """The axes along which a product's units have different inputs."""
    axes = set[int]()
    for use in layer.uses if layer.kind in ("dense", "convolution") else ():
        tables = [table for _, table in use.weights.turns] + [p.table for p in use.result.picks]
        axes |= {axis for table in tables for axis in varying(table)}
        if use.node.name == "dot_general":
            axes |= use.weights.leaf_axes(dot_axes(use.node, use.place)[0])
    return tuple(axis for axis in layer.unit_axes if axis in axes)


def _depth_axes(layer: ReadLayer, trace: Trace) -> tuple[int, ...]:
    """The axes that a scan slices, or that a loop's counter picks from."""
    tables = [table for use in layer.uses for _, table in use.weights.turns]
    for use in layer.uses:
        tables += [pick.table for pick in use.result.picks if use.is_picked_in_turn(trace.origins)]
    return tuple(sorted({axis for table in tables for axis in varying(table)}))


def _with_role(entry: LayerEntry, role: Role | None) -> LayerEntry:
    if role is None:
        return entry
    if role not in get_args(Role):
        raise ValueError(f"roles: {unknown('role', str(role), get_args(Role))}")
    if role == "hidden" != entry.role and (entry.units == 1 or entry.kind == "normalisation"):
        raise ValueError(
            f"roles: a hidden layer is a matrix, but {entry.name!r} is {entry.kind}, with "
            f"{entry.units} unit(s). Leave its role as it is, or name its unit axes in layout=."
        )
    return dataclasses.replace(entry, role=role)


def _read_entries(trace: Trace, params: Params, apart: Collection[str]) -> dict[str, LayerEntry]:
    values, names = jax.tree.leaves(params), layer_names(params)
    biases = {layer.bias for layer in trace.layers.values()}
    entries: dict[str, LayerEntry] = {}
    roles = find_roles(trace)

    def leaf(index: int, role: str, axes: tuple[int, ...]) -> Leaf:
        return Leaf.of(role, index, trace.paths[index], values[index], axes)

    def own_name(index: int) -> str:
        """A `bias` has its kernel's name only while it is joined to that kernel."""
        return trace.paths[index] if names[index][1] == "bias" else names[index][0]

    for index, (name, role) in enumerate(names):
        if (layer := trace.layers.get(index)) is None:
            continue
        is_kernel = role == "kernel" or layer.kind in ("dense", "convolution")
        leaves = [leaf(index, "kernel" if is_kernel else "leaf", layer.unit_axes)]
        if (bias := layer.bias) is not None and names[bias][0] != name and names[bias][0] in apart:
            alone = (leaf(bias, "leaf", ()),)
            entries[own_name(bias)] = LayerEntry(own_name(bias), alone, "elementwise", role="other")
        elif bias is not None:
            leaves.append(leaf(bias, "bias", tuple(range(np.ndim(values[bias])))))
        name = own_name(index)
        entries[name] = LayerEntry(
            name,
            tuple(leaves),
            layer.kind,
            layer.why_awake,
            _groups(layer),
            roles[index],
            _depth_axes(layer, trace),
        )
    unread = [index for index in trace.unread if index not in biases]
    for name in dict.fromkeys(names[index][0] for index in unread):
        by_role = {names[i][1]: leaf(i, names[i][1], ()) for i in unread if names[i][0] == name}
        if list(by_role) == ["bias"]:
            name, by_role = (
                by_role["bias"].path,
                {"leaf": dataclasses.replace(by_role["bias"], role="leaf")},
            )
        try:
            entry = entry_by_names(name, by_role, None)
        except ValueError:  # the names do not say what its units are either
            entry = entry_by_names(name, by_role, ())
        entries[name] = dataclasses.replace(entry, kind="unread", role="other")
    return dict(sorted(entries.items(), key=lambda item: item[1].leaves[0].index))


def divide(
    trace: Trace,
    params: Params,
    layout: Overrides | None,
    named: Collection[str] = (),
    roles: Roles | None = None,
) -> UnitLayout:
    """A bias that is among the layers `named` stays a layer of its own, as it is by its name."""
    axes, joins = split_overrides(layout)
    entries = _read_entries(trace, params, {*named, *axes} - {EVERY_OTHER_LAYER})
    chosen = by_layer(axes, entries, "layout")
    for name, entry in entries.items():
        if chosen[name] is not None:
            changed = with_unit_axes(entry, chosen[name])
            is_same = changed.units == entry.units
            entries[name] = changed if is_same else dataclasses.replace(changed, why_awake=None)
    unread = tuple((trace.paths[index], why) for index, why in trace.unread.items())
    entries = joined(entries, joins)
    given = by_layer(roles, entries, "roles")
    entries = {name: _with_role(entry, given[name]) for name, entry in entries.items()}
    steps = {path: step for step, path in enumerate(trace.in_order_of_use())}
    order = sorted(entries, key=lambda name: steps.get(entries[name].leaves[0].path, len(steps)))
    return UnitLayout(tuple(entries.values()), unread, tuple(order))
