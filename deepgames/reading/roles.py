"""Each layer's role: hidden, output or embedding, from where its results go.

An output layer's results reach the loss, and go into no further layer, trained or frozen, unless
that leads back to it. So a penalty, which only adds a way to the loss, changes no role.
"""

import collections
from collections.abc import Iterator, Mapping

from deepgames.reading import operations as ops
from deepgames.reading.graph import Node, Value
from deepgames.reading.origins import Provenance
from deepgames.reading.trace import Trace
from deepgames.reading.uses import Use
from deepgames.units.layout import Role

_PRODUCTS = ("dense", "convolution")
_LOSS, _NOT_READ = -1, -2  # where results may go besides a leaf: the latter is frozen, or unread
_SCALING = ops.UNCHANGED | ops.RESHAPING | {"mul", "div"}


def _is_frozen_layer(node: Node, place: int, trace: Trace) -> bool:
    """Whether it multiplies that operand by a matrix which no product has made from the data."""
    if node.name not in ops.PRODUCTS or place > 1:
        return False
    if ops.hot_axis(node.inputs[1 - place]) is not None:  # labels that pick out their scores
        return False
    has_units = node.name != "dot_general" or bool(ops.dot_axes(node, 1 - place)[1])
    return (
        has_units
        and Provenance.SCORED | Provenance.DATA not in trace.origins[node.inputs[1 - place]]
    )


def _destinations(use: Use, trace: Trace, owners: Mapping[Node, list[int]]) -> Iterator[int]:
    """The first layer on each path that a gradient comes back along, or else the loss."""
    units = frozenset(a for a in range(len(use.result.shape)) if use.result.leaf_axes([a]))
    waiting, seen = [(use.output, units)], {use.output}
    for value, axes in waiting:
        if value in trace.ends:
            yield _LOSS
        for node, place in value.readers:
            if not trace.gates.carries_a_gradient(node):
                continue
            after = frozenset(a for axis in axes for a in ops.axes_after(node, place, axis))
            if node in owners:
                yield from owners[node]
            # A fixed matrix that keeps units apart, as a graph's adjacency does, is no layer.
            elif node in trace.uses.hiding or (not after and _is_frozen_layer(node, place, trace)):
                yield _NOT_READ
            else:
                for result in node.outputs:
                    if result not in seen and trace.gates.fate(result):
                        seen.add(result)
                        waiting.append(
                            (result, frozenset(a for a in after if a < len(result.shape)))
                        )


def _is_low_rank_factor(use: Use, trace: Trace, owners: Mapping[Node, list[int]]) -> bool:
    """As B is in x @ (W + A @ B), and in x @ W + x @ A @ B."""
    if use.weights.summed:
        return True
    source: Value = use.node.inputs[1 - use.place]
    while source.maker and source.maker.name in _SCALING:
        source = max(
            source.maker.inputs, key=lambda value: Provenance.SCORED in trace.origins[value]
        )
    waiting = [use.output] if source.maker in owners else []
    for value in waiting:
        for node, place in value.readers:
            if node.name == "add" and Provenance.SCORED in trace.origins[node.inputs[1 - place]]:
                return True
            waiting += node.outputs if node.name in _SCALING else []
    return False


def _reached(leaf: int, feeds: Mapping[int, set[int]]) -> set[int]:
    found, waiting = set[int](), [leaf]
    while waiting:
        more = feeds.get(waiting.pop(), set()) - found
        found |= more
        waiting += more
    return found


def find_roles(trace: Trace) -> dict[int, Role]:
    """By each layer's leaf."""
    products = {
        leaf: [use for use in trace.uses.of[leaf] if use.kind in _PRODUCTS] for leaf in trace.layers
    }
    owners = collections.defaultdict[Node, list[int]](list)
    for leaf, uses in products.items():
        for use in uses:
            owners[use.node].append(leaf)
    for leaf, uses in products.items():
        # A gradient penalty runs the layers backwards too, which says nothing of their places.
        products[leaf] = [use for use in uses if not use.node.is_backward]
    feeds = {
        leaf: {to for use in uses for to in _destinations(use, trace, owners)}
        for leaf, uses in products.items()
    }

    def role(leaf: int, kind: str) -> Role:
        if kind not in _PRODUCTS:
            return "embedding" if kind == "embedding" else "other"
        is_last = _LOSS in feeds[leaf] and all(
            leaf in _reached(later, feeds) for later in feeds[leaf] - {_LOSS}
        )
        is_factor = is_last and any(_is_low_rank_factor(u, trace, owners) for u in products[leaf])
        return "output" if is_last and not is_factor else "hidden"

    return {leaf: role(leaf, layer.kind) for leaf, layer in trace.layers.items()}
