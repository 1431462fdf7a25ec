"""A traced function as one graph of values, through its calls, remats and scans; and running it."""

import dataclasses
import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.typing import DTypeLike
from jaxtyping import PyTree

from deepgames._xla.jaxprs import Equation, Program, bind, called, evaluate

# Steps that are no operations: a value's way into a scan, out of it, and round to its next turn.
SHARE, START, SLICE, END, STACK, CARRY = "share start slice_in end stack_out carry".split()
CROSSINGS = frozenset([SHARE, START, SLICE, END, STACK, CARRY])
CUSTOM = frozenset(["custom_jvp_call", "custom_vjp_call"])


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    shape: tuple[int, ...]
    dtype: DTypeLike
    maker: "Node | None" = None
    readers: list[tuple["Node", int]] = dataclasses.field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        """Real or complex, so that a gradient can pass through it."""
        return jnp.issubdtype(self.dtype, jnp.inexact)

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    name: str
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    scans: tuple["Node", ...]  # that it is inside, from the outermost
    eqn: Any = None
    body: "Body | None" = None  # of a scan or a remat
    is_backward: bool = False  # whether it is in a backward pass that the function itself makes


@dataclasses.dataclass(eq=False, repr=False)
class Body:
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]


def scan_parts(node: Node) -> tuple[int, int]:
    """How many of a scan's inputs are shared by its turns, and how many are carried.

    JAX's versions record this differently, but only what is sliced or stacked changes rank.
    """
    assert node.body is not None
    kept, carried = (
        sum(len(one.shape) == len(other.shape) for one, other in zip(outer, inner, strict=True))
        for outer, inner in [(node.inputs, node.body.inputs), (node.outputs, node.body.outputs)]
    )
    return kept - carried, carried


def _like(aval: jax.core.AbstractValue) -> Value:
    return Value(tuple(getattr(aval, "shape", ())), getattr(aval, "dtype", bool))


class Graph:
    """`top` is the program to run. `order` has every step that reads a value, first to last."""

    def __init__(self, program: core.ClosedJaxpr) -> None:
        self.constants: Arrays = {}
        self.order: list[Node] = []
        inputs, nodes = list(map(_like, program.in_avals)), list[Node]()
        self.top = Body(inputs, self._inline(program, inputs, nodes, ()), nodes)

    def _value(self, given: Any, aval: jax.core.AbstractValue) -> Value:
        if isinstance(given, Value):
            return given
        self.constants[value := _like(aval)] = given
        return value

    def _link(self, node: Node) -> None:
        self.order.append(node)
        for place, value in enumerate(node.inputs):
            value.readers.append((node, place))
        for value in node.outputs:
            value.maker = value.maker or node

    def _inline(
        self,
        program: Program,
        inputs: Sequence[Value],
        nodes: list[Node],
        scans: tuple[Node, ...],
        is_backward: bool = False,
    ) -> list[Value]:
        def add(eqn: Equation, given: list[Any]) -> list[Value]:
            values = [self._value(v, var.aval) for v, var in zip(given, eqn.invars, strict=True)]
            name, inner = eqn.primitive.name, called(eqn)
            turned = is_backward or "transpose(" in str(eqn.source_info.name_stack)
            if inner is not None and name not in CUSTOM and "policy" not in eqn.params:
                return self._inline(inner, values, nodes, scans, turned)
            outputs = [_like(var.aval) for var in eqn.outvars]
            nodes.append(node := Node(name, eqn.params, values, outputs, scans, eqn, None, turned))
            if name == "scan":
                self._open_scan(node)
            elif inner is not None and name not in CUSTOM:  # a remat, which shares its values
                node.name, node.body = "remat", Body(values, [], [])
                node.outputs = self._inline(inner, values, node.body.nodes, scans, turned)
            else:
                self._link(node)
            return node.outputs

        results, jaxpr = evaluate(program, inputs, add), getattr(program, "jaxpr", program)
        return [self._value(v, var.aval) for v, var in zip(results, jaxpr.outvars, strict=True)]

    def _open_scan(self, scan: Node) -> None:
        program, scans = scan.params["jaxpr"], (*scan.scans, scan)
        body = scan.body = Body(list(map(_like, program.in_avals)), [], [])
        body.outputs = list(map(_like, program.out_avals))
        shared, carried = scan_parts(scan)

        def cross(name: str, source: Value, target: Value) -> None:
            self._link(Node(name, {}, [source], [target], scans))

        for place, pair in enumerate(zip(scan.inputs, body.inputs, strict=True)):
            cross(SHARE if place < shared else START if place < shared + carried else SLICE, *pair)
        body.outputs = self._inline(program, body.inputs, body.nodes, scans, scan.is_backward)
        for place, (inner, outer) in enumerate(zip(body.outputs, scan.outputs, strict=True)):
            cross(END if place < carried else STACK, inner, outer)
            if place < carried:
                cross(CARRY, inner, body.inputs[shared + place])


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
            local: Arrays = {}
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

        def turn(carry: PyTree, sliced: PyTree) -> PyTree:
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
