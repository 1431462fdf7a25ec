"""From each leaf's uses to layers: the axes that count units, the bias, and who can sleep."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from deepgames.reading import operations as ops
from deepgames.reading.gates import Gates, Open, Paths
from deepgames.reading.graph import Node, Value
from deepgames.reading.origins import Origins, Provenance
from deepgames.reading.uses import Use, Uses
from deepgames.reading.views import Pick, View, moved, placed, varying

_BIAS_REACH = 8  # operations between a product and its bias, as in x @ W + h @ U + b


@dataclasses.dataclass(eq=False)
class ReadLayer:
    leaf: int
    shape: tuple[int, ...]
    kind: str
    unit_axes: tuple[int, ...]
    uses: list[Use]  # in which its units are those of `unit_axes`
    bias: int | None = None
    why_awake: str | None = None  # if its units can never sleep
    is_tied: bool = False  # to a use other than those that are counted, or its bias is

    @property
    def units(self) -> int:
        return math.prod(self.shape[axis] for axis in self.unit_axes)

    @property
    def unit_strides(self) -> np.ndarray:
        return strides(self.shape, self.unit_axes)

    @property
    def counted(self) -> list[Use]:
        """The uses whose components make its shares. A tied table's are those of its product."""
        return [use for use in self.uses if use.kind != "embedding"] or self.uses


def strides(shape: tuple[int, ...], axes: Sequence[int]) -> np.ndarray:
    """What turns an index into a leaf into a number, counting along `axes` alone."""
    found = np.zeros(len(shape), np.int64)
    for at, axis in enumerate(axes):
        found[axis] = math.prod(shape[later] for later in axes[at + 1 :])
    return found


def index_source(pick: Pick) -> Value:
    """The indices as they were before JAX wrapped negative ones and gave them another shape."""
    value, plumbing = pick.indices, ops.MOVING - {"gather"} | {"select_n", "lt"}
    while value.maker and value.maker.name in plumbing:
        place = (pick.column or 0) if value.maker.name == "concatenate" else 0
        value = value.maker.inputs[place]
    return value


def _numbered_alike(units: View, by_unit: np.ndarray, bias: View, by_entry: np.ndarray) -> bool:
    """Whether each component gets the entry of the bias that has its own unit's number."""

    def numbers(view: View, steps: np.ndarray) -> list[object]:
        first = (view.base + sum(table[0] for table in view.tables)) @ steps
        turns = [(scan, (table @ steps).tolist()) for scan, table in view.turns if table.any()]
        picks = [(index_source(p), (p.table @ steps).tolist()) for p in view.picks]
        along = [((table - table[0]) @ steps).tolist() for table in view.tables]
        return [first, view.corner, turns, picks, along]

    return numbers(units, by_unit) == numbers(bias, by_entry)


def _additions(use: Use) -> Iterator[tuple[int, Node, int, View]]:
    """Each addition to a use's result, by distance, with the other operand's place."""
    waiting = [(1, use.output, use.result)]
    for distance, value, view in waiting:
        for node, place in value.readers if distance <= _BIAS_REACH else ():
            if node.name == "add" and node.outputs[0].shape == value.shape:
                yield distance, node, 1 - place, view
                waiting.append((distance + 1, node.outputs[0], view))
            elif node.name in ops.UNCHANGED | ops.RESHAPING:
                waiting += [(distance + 1, *after) for after in moved(view, node, place)]


def _join_biases(
    layers: dict[int, ReadLayer], uses: Uses, leaves: Sequence[Value], paths: Sequence[str]
) -> None:
    found = []
    for layer in layers.values():
        for use in layer.counted if layer.counted[0].kind in ("dense", "convolution") else ():
            for distance, node, place, units in _additions(use):
                for view in uses.views.get(node.inputs[place], ()):
                    shape = leaves[view.leaf].shape
                    by_entry = strides(shape, range(len(shape)))
                    fits = math.prod(shape) == layer.units and not view.is_bent
                    if fits and _numbered_alike(
                        units, layer.unit_strides, placed(view, node, place), by_entry
                    ):
                        homes = {paths[leaf].rpartition("/")[0] for leaf in (layer.leaf, view.leaf)}
                        found.append((len(homes), distance, layer, view, use, node))
    owners: dict[int, ReadLayer] = {}
    joints = set()
    for *_, layer, view, use, node in sorted(found, key=lambda each: each[:2]):
        is_free = view.leaf not in layers or layers[view.leaf].kind not in ("dense", "convolution")
        if layer.bias is None and is_free and owners.setdefault(view.leaf, layer) is layer:
            layer.bias = view.leaf
        if layer.bias == view.leaf:
            use.biased = use.biased or node.outputs[0]
            # Its inputs times its δ are its gradient only if no path goes round the bias.
            is_sole = len(use.output.readers) == 1
            use.weights = use.weights.but(is_exact=use.weights.is_exact & view.is_exact & is_sole)
            joints |= {
                (view.leaf, joint) for joint in [node, *(pick.lookup for pick in view.picks)]
            }
    for bias, layer in owners.items():
        layers.pop(bias, None)
        if bias in uses.lost or any((bias, use.node) not in joints for use in uses.of[bias]):
            layer.why_awake = layer.why_awake or "its bias is used elsewhere too"
            layer.is_tied = True


def _layer(leaf: int, shape: tuple[int, ...], found: list[Use], origins: Origins) -> ReadLayer:
    def unit_axes(use: Use) -> tuple[int, ...]:
        return tuple(a for a, size in enumerate(shape) if size > 1 and a not in use.summed)

    main = [use for use in found if use.kind != "elementwise"]
    if not main:
        operands = [value for use in found for value in use.node.inputs]
        near = [*operands, *(v for use in found for r, _ in use.output.readers for v in r.inputs)]
        is_vector = all(len(u.weights.leaf_axes(range(len(u.weights.tables)))) <= 1 for u in found)
        is_norm = is_vector and any(_is_normalised(value, origins) for value in near)
        stacked = {
            axis for use in found for _, table in use.weights.turns for axis in varying(table)
        }
        axes = tuple(sorted(stacked)) if all(use.weights.turns for use in found) else ()
        return ReadLayer(leaf, shape, "normalisation" if is_norm else "elementwise", axes, found)
    # A gradient penalty also uses a kernel backwards, and may come first.
    first = min(main, key=lambda use: (use.kind != "embedding", use.node.is_backward))
    layer = ReadLayer(leaf, shape, first.kind, unit_axes(first), [])
    layer.uses = [use for use in main if unit_axes(use) == layer.unit_axes]
    # Rows that were looked up go on as activations, and what is done to those is no further use.
    others = [use for use in found if use not in layer.uses and not use.weights.picks]
    layer.is_tied = layer.counted != main
    if others:
        layer.why_awake = (
            f"it is also used in another way ({others[0].node.name}), which no gate shuts"
        )
    elif any(use.is_merged for use in layer.uses):
        layer.why_awake = "it is multiplied into other weights before it meets the data"
    return layer


def _is_normalised(value: Value, origins: Origins) -> bool:
    return Provenance.NORMALISED | Provenance.DATA in origins[value]


def _why_open(layer: ReadLayer, gates: Gates) -> str | None:
    """Why one of its uses is always open, if one is."""
    for use in layer.uses:
        fate = gates.fate(use.output)
        if not use.result.picks and isinstance(fate, Open):
            direct = gates.fate(use.output, Paths.DIRECT)
            why = direct.why if isinstance(direct, Open) else fate.why
            is_tied = layer.kind == "embedding"
            return f"the table is tied to a product, where {why}" if is_tied else why
    return None


def find_layers(
    leaves: Sequence[Value], paths: Sequence[str], uses: Uses, origins: Origins, gates: Gates
) -> tuple[dict[int, ReadLayer], dict[int, str]]:
    """Layers by their kernel's leaf, and the reason for each leaf that could not be read."""
    layers, unread = {}, {}
    for leaf, value in enumerate(leaves):
        if not value.is_real:
            unread[leaf] = f"it is of type {value.dtype}, which has no real gradient"
        elif leaf in uses.lost:
            unread[leaf] = uses.lost[leaf]
        elif uses.of[leaf]:
            layers[leaf] = _layer(leaf, value.shape, uses.of[leaf], origins)
        elif gates.fate(value):
            unread[leaf] = "it is a result itself, and no input meets it"
        elif value.readers:
            unread[leaf] = "no gradient reaches it, as when it is frozen by stop_gradient"
        else:
            unread[leaf] = "it is never used"
    _join_biases(layers, uses, leaves, paths)
    for layer in layers.values():
        if layer.kind in ("normalisation", "elementwise"):
            layer.why_awake = "it is one player, with a weight for many units"
        layer.why_awake = layer.why_awake or _why_open(layer, gates)
    return layers, unread
