"""A traced function as one graph of values, through its calls, remats and scans."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from deepgames._xla.jaxprs import Equation, Program, called, evaluate

# Steps that are no operations: a value's way into a scan, out of it, and round to its next turn.
SHARE, START, SLICE, END, STACK, CARRY = "share start slice_in end stack_out carry".split()
CROSSINGS = frozenset([SHARE, START, SLICE, END, STACK, CARRY])
CUSTOM = frozenset(["custom_jvp_call", "custom_vjp_call"])


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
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


def _like(aval: Any) -> Value:
    return Value(tuple(getattr(aval, "shape", ())), getattr(aval, "dtype", bool))


class Graph:
    """`top` is the program to run. `order` has every step that reads a value, first to last."""

    def __init__(self, program: core.ClosedJaxpr) -> None:
        self.constants: dict[Value, Any] = {}
        self.order: list[Node] = []
        inputs, nodes = list(map(_like, program.in_avals)), list[Node]()
        self.top = Body(inputs, self._inline(program, inputs, nodes, ()), nodes)

    def _value(self, given: Any, aval: Any) -> Value:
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
        self, program: Program, inputs: Sequence[Value], nodes: list[Node], scans: tuple[Node, ...]
    ) -> list[Value]:
        def add(eqn: Equation, given: list[Any]) -> list[Value]:
            values = [self._value(v, var.aval) for v, var in zip(given, eqn.invars, strict=True)]
            name, inner = eqn.primitive.name, called(eqn)
            if inner is not None and name not in CUSTOM and "policy" not in eqn.params:
                return self._inline(inner, values, nodes, scans)
            outputs = [_like(var.aval) for var in eqn.outvars]
            nodes.append(node := Node(name, eqn.params, values, outputs, scans, eqn))
            if name == "scan":
                self._open_scan(node)
            elif inner is not None and name not in CUSTOM:  # a remat, which shares its values
                node.name, node.body = "remat", Body(values, [], [])
                node.outputs = self._inline(inner, values, node.body.nodes, scans)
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
        body.outputs = self._inline(program, body.inputs, body.nodes, scans)
        for place, (inner, outer) in enumerate(zip(body.outputs, scan.outputs, strict=True)):
            cross(END if place < carried else STACK, inner, outer)
            if place < carried:
                cross(CARRY, inner, body.inputs[shared + place])
