"""Which weight of a leaf stands at each place of a value, through reshapes, slices and lookups."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from deepgames.reading import graph
from deepgames.reading import operations as ops
from deepgames.reading.graph import Node, Value

Table = np.ndarray  # [places along an axis, axes of the leaf]: what each adds to the leaf's index


class Pick(NamedTuple):
    """An axis that is looked up by indices which are known only when the function runs."""

    lookup: Node
    indices: Value
    column: int | None  # of the indices' last axis
    table: Table
    axes: tuple[int, ...]  # of the value, for the indices' other axes


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The leaf's index at a place is `base`, plus a row of each table, turn and pick."""

    leaf: int
    base: np.ndarray
    tables: tuple[Table, ...]
    corner: tuple[int, ...]  # where it starts, in a value that several leaves are joined into
    turns: tuple[tuple[Node, Table], ...] = ()  # of the scans that slice it
    picks: tuple[Pick, ...] = ()
    summed: frozenset[int] = frozenset()  # the leaf's axes that a product with a weight has summed
    is_exact: bool = True  # no arithmetic has been done on it
    is_bent: bool = False  # it has been through a function other than arithmetic, such as tanh

    @staticmethod
    def of(leaf: int, shape: tuple[int, ...]) -> "View":
        steps = np.eye(len(shape), dtype=np.int64)
        tables = tuple(np.arange(size)[:, None] * steps[axis] for axis, size in enumerate(shape))
        return View(leaf, np.zeros(len(shape), np.int64), tables, (0,) * len(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.tables))

    @property
    def window(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.corner, self.shape, strict=True))

    @property
    def is_matrix(self) -> bool:
        return len(self.leaf_axes(range(len(self.tables))) | self.summed) > 1

    def coincides(self, other: "View") -> bool:
        """Whether the same weights stand at the same places in both."""

        def places(view: View) -> list[object]:
            loops = [scan for scan, _ in view.turns] + [pick.lookup for pick in view.picks]
            tables = [table.tobytes() for table in (view.base, *view.tables)]
            return [view.leaf, view.corner, view.summed, loops, tables]

        return places(self) == places(other)

    def but(self, **changed: object) -> "View":
        return dataclasses.replace(self, **changed)  # type: ignore[arg-type]

    def leaf_axes(self, axes: Sequence[int]) -> frozenset[int]:
        """Those along which the leaf is run through by these axes of the value."""
        return frozenset(a for axis in axes for a in varying(self.tables[axis]))

    def onto(self, shape: Sequence[int], places: dict[int, int]) -> "View":
        """In a value of `shape`, with its axes at `places`. It is repeated along the rest."""
        tables, corner = (
            [0 * self.base + np.zeros((n, 1), np.int64) for n in shape],
            [0] * len(shape),
        )
        base = self.base + sum(t[0] for axis, t in enumerate(self.tables) if axis not in places)
        for axis, place in places.items():
            is_repeated = len(self.tables[axis]) == 1 and not self.corner[axis]
            tables[place] = tables[place] + self.tables[axis] if is_repeated else self.tables[axis]
            corner[place] = self.corner[axis]
        picks = [p._replace(axes=tuple(places.get(a, -1) for a in p.axes)) for p in self.picks]
        return self.but(base=base, tables=tuple(tables), corner=tuple(corner), picks=tuple(picks))


def varying(table: Table) -> list[int]:
    return np.flatnonzero((table != table[:1]).any(axis=0)).tolist()


def _reshaped(view: View, node: Node) -> View | None:
    """None if the new axes cut across the leaf's."""
    shape, base, tables = node.outputs[0].shape, view.base, list[Table]()
    waiting, merged = list(view.tables), np.zeros((1, len(base)), np.int64)
    for size in shape:
        while len(merged) % size:
            merged = (merged[:, None] + waiting.pop(0)).reshape(-1, len(base))
        grid = merged.reshape(size, len(merged) // size, len(base))
        tables.append(grid[:, 0] - grid[0, 0])
        if (grid != tables[-1][:, None] + grid[:1]).any():
            return None
        merged = grid[0]
    base = base + merged[0] + sum(table[0] for table in waiting)
    picks = []
    for pick in view.picks:
        after = [ops.axes_after(node, 0, axis) if axis >= 0 else [] for axis in pick.axes]
        sizes = [[shape[a] for a in targets] for targets in after]
        if sizes != [[size] if size > 1 else [] for size in pick.indices.shape[: len(pick.axes)]]:
            return None
        picks.append(pick._replace(axes=tuple(targets[0] if targets else -1 for targets in after)))
    return view.but(base=base, tables=tuple(tables), corner=(0,) * len(shape), picks=tuple(picks))


def _cut(view: View, axis: int, part: slice) -> View:
    return view.but(tables=tuple(t[part] if a == axis else t for a, t in enumerate(view.tables)))


def _looked_up(view: View, node: Node) -> View | None:
    """None unless each axis is taken whole, or one entry at a time."""
    sizes, shape = node.params["slice_sizes"], node.outputs[0].shape
    sources: dict[int, tuple[Value, int | None]]
    if node.name == "gather":
        places, axes = ops.gather_axes(node)
        numbers = node.params["dimension_numbers"]
        sources = {axis: (node.inputs[1], at) for at, axis in enumerate(numbers.start_index_map)}
    else:
        places, axes = {axis: axis for axis in range(len(shape))}, []
        sources = {axis: (start, None) for axis, start in enumerate(node.inputs[1:])}
    picked = [axis for axis in sources if sizes[axis] < view.shape[axis]]
    if view.picks or any(sizes[axis] != 1 for axis in picked):
        return None
    picks = [
        Pick(node, *sources[a], view.tables[a] - view.tables[a][0], tuple(axes)) for a in picked
    ]
    for axis in range(len(sizes)):
        view = _cut(view, axis, slice(shape[places[axis]] if axis in places else 1))
    return view.onto(shape, places).but(picks=tuple(picks))


def _sliced(view: View, node: Node) -> Iterator[tuple[Value, View]]:
    params, axis = node.params, node.params.get("axis", 0)
    if node.name == "slice":
        steps = params["strides"] or [1] * len(view.tables)
        cuts = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
        for axis, cut in enumerate(cuts):
            view = _cut(view, axis, slice(*cut))
        yield node.outputs[0], view
        return
    ends = np.cumsum(params.get("sizes", [1] * len(node.outputs)))
    for result, start, stop in zip(node.outputs, [0, *ends], ends, strict=False):
        part = _cut(view, axis, slice(start, stop))
        yield result, part if node.name == "split" else placed(part, node, 0)


def placed(view: View, node: Node, place: int) -> View:
    """As a view of the node's result, with each axis where the node takes it."""
    after = {axis: ops.axes_after(node, place, axis) for axis in range(len(view.tables))}
    return view.onto(
        node.outputs[0].shape, {axis: targets[0] for axis, targets in after.items() if targets}
    )


def _keeps_axes(node: Node) -> bool:
    """Whether it only reorders axes, or adds or drops some."""
    if node.name == "reshape" and not node.params.get("dimensions"):
        old, new = ([n for n in v.shape if n > 1] for v in (node.inputs[0], node.outputs[0]))
        return old == new
    return node.name in ("transpose", "squeeze", "broadcast_in_dim")


def moved(view: View, node: Node, place: int) -> list[tuple[Value, View]]:
    """The view in each result of a node that only moves numbers about. None, if it is lost."""
    name, result = node.name, node.outputs[0]
    is_whole, found = view.shape == node.inputs[place].shape, None
    if name in ops.UNCHANGED or name == graph.SHARE:
        return [(node.outputs[place], view)]
    if name in ("concatenate", "stack") and not view.picks:
        axis = node.params["dimension" if name == "concatenate" else "axis"]
        view = view if name == "concatenate" else _cut(placed(view, node, place), axis, slice(1))
        before = sum(v.shape[axis] if name == "concatenate" else 1 for v in node.inputs[:place])
        found = view.but(
            corner=tuple(at + before if a == axis else at for a, at in enumerate(view.corner))
        )
    elif _keeps_axes(node):
        found = placed(view, node, place)
        for axis, size in enumerate(node.inputs[place].shape):
            if is_whole or size <= 1:
                continue
            for after in ops.axes_after(node, place, axis):  # a piece is not repeated
                found = _cut(found, after, slice(view.shape[axis]))
    elif not is_whole or place:
        return []
    elif name == "reshape" and not node.params.get("dimensions"):
        found = _reshaped(view, node)
    elif name in ("gather", "dynamic_slice"):
        found = _looked_up(view, node)
    elif view.picks:
        return []
    elif name == "pad" and all(min(pad) >= 0 == pad[2] for pad in node.params["padding_config"]):
        found = view.but(corner=tuple(before for before, *_ in node.params["padding_config"]))
    elif name == graph.SLICE:
        turn = node.scans[-1], view.tables[0] - view.tables[0][0]
        found = placed(view, node, place).but(turns=(*view.turns, turn))
    elif name in ("slice", "split", "unstack"):
        return list(_sliced(view, node))
    elif name == "rev":
        found = view
        for axis in node.params["dimensions"]:
            found = _cut(found, axis, slice(None, None, -1))
    return [] if found is None else [(result, found)]
