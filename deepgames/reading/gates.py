"""Which components of a value pass the gates that follow it.

This is a backward pass of flags in place of gradients. It stops at the next product, so that a unit
is judged by its own gates, and goes further only to a choice among experts. A first pass, before
any number is known, finds the values that always pass, and those cost nothing in a round.
"""

import enum
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from deepgames._xla.jaxprs import bind
from deepgames.reading import operations as ops
from deepgames.reading.graph import CARRY, CROSSINGS, Arrays, Graph, Node, Value
from deepgames.reading.origins import CHOICES, Origins, Provenance, is_own_gate, spreads


class Paths(enum.Enum):
    """The paths that count."""

    ALL = enum.auto()  # for sleep: one open path is enough to carry a gradient
    DIRECT = enum.auto()  # for shares: not those through a normalisation's statistics
    ROUTES = enum.auto()  # all, but shut only by a choice among experts


class Open(NamedTuple):
    """Every component has an open path, whatever the numbers."""

    why: str
    is_known: bool = True  # if not, a gate may be hidden beyond what was read


class Step(NamedTuple):
    """A way on from a value, along which some components may be shut."""

    node: Node
    place: int
    paths: Paths  # that count from the node's results on
    is_gate: bool


# A value with no path to the loss has an empty list of steps.
Fate = Open | list[Step]
Flags = dict[tuple[Value, Paths], Array]  # for each component of a value, whether it passes

NO_GATE = Open("no gate follows it")
_SMOOTH = Open("only smooth functions follow it, and those never shut")
_LEAKY = Open("its gate lets something through on both sides")
_MIXED = Open("a normalisation mixes it with other units before its gate")
_ACROSS = Open("its gate is on the other side of a loop's edge", is_known=False)


def _any_over(flags: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    flags = jnp.any(flags, axis=tuple(range(flags.ndim - len(shape))))
    return jnp.any(flags, axis=[a for a, size in enumerate(shape) if size == 1], keepdims=True)


def _back_along_axes(node: Node, place: int, flags: Array) -> Array:
    """Flags for an operand of a product: set where any result that it goes into has its flag."""
    shape = node.inputs[place].shape
    kept = {after: a for a in range(len(shape)) for after in ops.axes_after(node, place, a)}
    flags = jnp.any(flags, axis=[axis for axis in range(flags.ndim) if axis not in kept])
    origins = [kept[after] for after in sorted(kept)]
    flags = jnp.transpose(flags, sorted(range(len(origins)), key=origins.__getitem__))
    return jax.lax.broadcast_in_dim(flags, shape, sorted(origins))


def _through_kernel(step: Step, met: set[str], after: Open | None) -> Step | Open:
    """The way through a fused kernel, in which an operand has `met` those operations.

    `after` is the fate of its results, if they are all open.
    """
    node, plain = step.node, ops.ELEMENTWISE | ops.MEMORY | {"broadcast_in_dim", "result"}
    is_alike = all(value.shape == node.inputs[step.place].shape for value in node.outputs)
    has_choice = bool(met & ops.CHOOSING) and step.paths is not Paths.ROUTES
    if "result" in met and met <= plain and is_alike and (has_choice or after is None):
        return step  # no terms can cancel in its derivative, which so says what passes
    # A softmax takes away the largest value, which shuts nothing.
    smooth = (
        plain
        | ops.RESHAPING
        | ops.SUMS
        | ({"reduce_max", "stop_gradient"} if "exp" in met else set())
    )
    if has_choice or not met <= smooth or after is None:
        return Open("the kernel that follows it cannot be read", step.paths is Paths.ROUTES)
    return NO_GATE if "result" not in met else after


class Gates:
    def __init__(self, graph: Graph, origins: Origins, ends: Collection[Value]) -> None:
        self._origins, self._ends = origins, ends
        self._fates: dict[tuple[Value, Paths], Fate] = {}
        made = [v for node in graph.order if node.name != CARRY for v in node.outputs]
        values = [v for v in [*graph.top.inputs, *made] if Provenance.WEIGHTS in origins[v]]
        kinds = [Paths.ROUTES] * origins.has_routing + [Paths.ALL, Paths.DIRECT]
        # What is carried round a scan counts as open, until a second sweep knows better.
        for _ in range(1 + any(node.name == CARRY for node in graph.order)):
            for value in reversed(values):
                for paths in kinds:
                    self._fates[value, paths] = self._fate(value, paths)

    def fate(self, value: Value, paths: Paths = Paths.ALL) -> Fate:
        if not value.is_float or Provenance.WEIGHTS not in self._origins[value]:
            return []
        if paths is Paths.ROUTES and not self._origins.has_routing:
            return self.fate(value) and NO_GATE
        return self._fates.get((value, paths), NO_GATE)

    def carries_a_gradient(self, node: Node) -> bool:
        return node.name not in ops.STEPS and any(self.fate(value) for value in node.outputs)

    def _fate(self, value: Value, paths: Paths) -> Fate:
        if value in self._ends:
            return NO_GATE
        steps, opens, parts = [], [], []
        for node, place in value.readers if value.is_float else ():
            way = self._way(node, place, paths)
            if isinstance(way, Step):
                steps.append(way)
            elif way is not None and node.name in ops.CUTTING:  # it opens only part of the value
                parts.append((way, Step(node, place, paths, False)))
            elif way is not None:
                opens.append(way)
        opens += [] if steps else [way for way, _ in parts]
        if opens:
            return max(opens, key=lambda way: (way.is_known, way != NO_GATE))
        return steps + [step for _, step in parts]

    def _is_bent(self, select: Node) -> bool:
        """Whether it chooses between a value and a function of it, as a leaky rectifier does."""

        def lineage(value: Value) -> Iterator[Value]:
            yield value
            if (node := value.maker) and node.name in ops.ARITHMETIC | ops.SMOOTH | {"select_n"}:
                moving = [
                    v for v in node.inputs if v.is_float and Provenance.WEIGHTS in self._origins[v]
                ]
                is_zeroed = node.name == "mul" and any(
                    self._origins[v] & (CHOICES | Provenance.ZERO) for v in node.inputs
                )
                if len(moving) == 1 and not is_zeroed:
                    yield from lineage(moving[0])

        cases = select.inputs[1:]
        return any(all(root in lineage(case) for case in cases) for root in cases)

    def _chooses(self, node: Node, place: int, paths: Paths) -> bool:
        """Whether the node shuts some components of that operand."""
        others = [self._origins[v] for at, v in enumerate(node.inputs) if at != place]
        if node.name in ("dot_general", "gather", "dynamic_slice"):
            return any(
                Provenance.ROUTED in origin and Provenance.FLOOR not in origin for origin in others
            )
        if node.name == "select_n" and self._is_bent(node):
            return False
        if node.name in ("mul", "select_n"):
            kinds = Provenance.ROUTED if paths is Paths.ROUTES else CHOICES
            return bool(others[0] & kinds) and Provenance.FLOOR not in others[0]
        is_gate = node.name in ops.CHOOSING | ops.EXTREMES or is_own_gate(node)
        return is_gate and paths is not Paths.ROUTES

    def _way(self, node: Node, place: int, paths: Paths) -> Step | Open | None:
        name, origin = node.name, self._origins[node.inputs[place]]
        met = ops.met_in_kernel(node, place)
        is_product = name in ops.PRODUCTS or (met is not None and "result" not in met)
        onward = Paths.ROUTES if is_product else paths
        fates = [fate for value in node.outputs if (fate := self.fate(value, onward))]
        if name in ops.STEPS or not fates:
            return None
        if Provenance.STATISTIC in origin and spreads(node, place):
            if paths is Paths.DIRECT:
                return None
            if paths is Paths.ALL and Provenance.MIXED in origin:
                return _MIXED
        if self._chooses(node, place, paths):
            return Step(node, place, onward, True)
        opens = [fate for fate in fates if isinstance(fate, Open)]
        is_open = len(opens) == len(fates)
        if name in CROSSINGS:
            return opens[0] if is_open else _ACROSS
        if name == "exp":  # a softmax, after which a choice is of other units too
            return _SMOOTH
        if met is not None:
            return _through_kernel(
                Step(node, place, paths, True), met, opens[0] if is_open else None
            )
        inner = ops.inner_operations(node)
        known = ops.ELEMENTWISE | ops.MOVING | ops.SUMS | ops.EXTREMES | ops.PRODUCTS | {"sort"}
        if name not in known and inner is None:
            return Open(f"what follows it, {name}, cannot be read", paths is Paths.ROUTES)
        if not is_open:
            return Step(node, place, onward, False)
        if name in ops.PRODUCTS:
            return NO_GATE if opens[0].is_known else opens[0]
        if name == "select_n" and opens[0].is_known and self._is_bent(node):
            return _LEAKY
        return _SMOOTH if (inner or {name}) & ops.SMOOTH and opens[0].is_known else opens[0]

    def _onward(self, value: Value, paths: Paths) -> Iterator[Fate]:
        """The fate of a value, and of all that it goes into until its paths are open."""
        seen, waiting = set[tuple[Value, Paths]](), [(value, paths)]
        while waiting:
            yield (fate := self.fate(*waiting.pop()))
            for step in fate if isinstance(fate, list) else ():
                onward = {(result, step.paths) for result in step.node.outputs} - seen
                seen |= onward
                waiting += onward

    def watched(self, value: Value, paths: Paths) -> set[Value]:
        """The values that `passing` needs."""
        steps = (s for fate in self._onward(value, paths) if isinstance(fate, list) for s in fate)
        return {operand for step in steps for operand in step.node.inputs}

    def is_known(self, value: Value, paths: Paths) -> bool:
        """Whether no gate can be hidden beyond those that were read."""
        return all(fate.is_known for fate in self._onward(value, paths) if isinstance(fate, Open))

    def passing(self, value: Value, paths: Paths, arrays: Arrays, known: Flags) -> Array:
        """A flag for each component of a value. `known` keeps flags from one call to the next."""
        fate = self.fate(value, paths)
        if isinstance(fate, Open) or not fate:
            return jnp.full(value.shape, bool(fate))
        if (value, paths) not in known:
            flags = [self._back(step, arrays, known) for step in fate]
            known[value, paths] = jnp.broadcast_to(sum(flags[1:], flags[0]), value.shape)
        return known[value, paths]

    def _back(self, step: Step, arrays: Arrays, known: Flags) -> Array:
        node, place, operand = step.node, step.place, step.node.inputs[step.place]
        after = [self.passing(value, step.paths, arrays, known) for value in node.outputs]
        if node.name in ops.PRODUCTS and not step.is_gate:
            return _back_along_axes(node, place, after[0])
        is_elementwise = node.name in ops.ELEMENTWISE or ops.inner_operations(node) is not None
        if is_elementwise and not step.is_gate and len(node.outputs) == 1:
            return _any_over(after[0], operand.shape)
        if node.name in ops.EXTREMES and not step.is_gate:
            return (
                _back_along_axes(node, place, after[0]) if "axes" in node.params else after[0].any()
            )
        inputs = [jax.lax.stop_gradient(arrays[value]) for value in node.inputs]
        if node.name in ("mul", "dot_general"):  # so that no two terms can cancel
            inputs = [
                jnp.asarray(x != 0, v.dtype) for x, v in zip(inputs, node.inputs, strict=True)
            ]

        # The operation's own derivative says what passes, so a straight-through one shuts nothing.
        def results(varied: Array) -> list[Array]:
            made = bind(node.eqn, [*inputs[:place], varied, *inputs[place + 1 :]])
            return [x for x, value in zip(made, node.outputs, strict=True) if value.is_float]

        pairs = zip(after, node.outputs, strict=True)
        flags = [passed.astype(value.dtype) for passed, value in pairs if value.is_float]
        return jax.vjp(results, inputs[place])[1](flags)[0] != 0
