"""Running a graph, with its scans and remats rebuilt so that what happens inside can be watched."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from deepgames._xla.jaxprs import bind
from deepgames.reading.graph import Graph, Node, Value, scan_parts

Arrays = MutableMapping[Value, Any]


class Notes(NamedTuple):
    """What a watcher carries through a run. Keys are the watcher's own."""

    sums: dict[str, Array]  # carried through the turns of a scan
    kept: dict[str, Array]  # stacked over them
    probes: dict[str, Array]  # sliced by them


class Runner:
    """It runs the graph as it is. A subclass watches, or changes, what happens."""

    watched: frozenset[Value] = frozenset()  # values that `finish` needs

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def constant(self, known: Any) -> Any:
        return known

    def apply(
        self, node: Node, inputs: list[Any], notes: Notes, turns: Mapping[Node, Array]
    ) -> Sequence[Any]:
        return bind(node.eqn, inputs)

    def finish(
        self, scans: tuple[Node, ...], arrays: Arrays, notes: Notes, turns: Mapping[Node, Array]
    ) -> Notes:
        """Called after each turn of the innermost of `scans`; or with none, at the very end."""
        return notes

    def inside(self, scan: Node, key: str) -> bool:
        """Whether a scan's turns need the sum, or the probe, of that key."""
        return False

    def run(self, inputs: Sequence[Any], notes: Notes) -> tuple[list[Any], Notes]:
        arrays = {value: self.constant(known) for value, known in self.graph.constants.items()}
        arrays.update(zip(self.graph.top.inputs, inputs, strict=True))
        notes = self.finish((), arrays, self._run(self.graph.top.nodes, arrays, notes, {}), {})
        return [arrays[value] for value in self.graph.top.outputs], notes

    def _run(
        self, nodes: list[Node], arrays: Arrays, notes: Notes, turns: Mapping[Node, Array]
    ) -> Notes:
        for node in nodes:
            if node.name == "scan":
                notes = self._scan(node, arrays, notes, turns)
            elif node.name == "remat":
                notes = self._remat(node, arrays, notes, turns)
            else:
                results = self.apply(node, [arrays[value] for value in node.inputs], notes, turns)
                arrays.update(zip(node.outputs, results, strict=True))
        return notes

    def _remat(
        self, node: Node, arrays: Arrays, notes: Notes, turns: Mapping[Node, Array]
    ) -> Notes:
        made: list[Value] = []

        def body() -> tuple[list[Any], Notes]:
            assert node.body is not None
            local: dict[Value, Any] = {}
            after = self._run(node.body.nodes, ChainMap(local, arrays), notes, turns)
            made[:] = [value for value in local if value in self.watched or value in node.outputs]
            return [local[value] for value in made], after._replace(probes={})

        options = {"policy": node.params["policy"], "prevent_cse": bool(node.params["prevent_cse"])}
        results, after = jax.checkpoint(body, **options)()
        arrays.update(zip(made, results, strict=True))
        return after._replace(probes=notes.probes)

    def _scan(self, node: Node, arrays: Arrays, notes: Notes, turns: Mapping[Node, Array]) -> Notes:
        body, (shared, carried) = node.body, scan_parts(node)
        given = [arrays[value] for value in node.inputs]
        assert body is not None

        def turn(carry: Any, sliced: Any) -> Any:
            (state, sums), (xs, probes, number) = carry, sliced
            inputs = dict(zip(body.inputs, [*given[:shared], *state, *xs], strict=True))
            local, now = ChainMap(inputs, arrays), {**turns, node: number}
            after = self._run(body.nodes, local, Notes(sums, {}, notes.probes | probes), now)
            after = self.finish((*node.scans, node), local, after, now)
            results = [local[value] for value in body.outputs]
            return (results[:carried], after.sums), (results[carried:], after.kept)

        sums, probes = (
            {key: array for key, array in each.items() if self.inside(node, key)}
            for each in (notes.sums, notes.probes)
        )
        (state, sums), (stacked, kept) = jax.lax.scan(
            turn,
            (given[shared : shared + carried], sums),
            (given[shared + carried :], probes, jnp.arange(node.params["length"])),
            reverse=node.params["reverse"],
            unroll=node.params["unroll"],
        )
        arrays.update(zip(node.outputs, [*state, *stacked], strict=True))
        return Notes(notes.sums | sums, notes.kept | kept, notes.probes)
