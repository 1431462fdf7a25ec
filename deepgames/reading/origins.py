"""What each value of a graph is made from: weights, data, chance, or a choice that can be zero."""

import collections
import enum
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from deepgames.reading import graph as crossings
from deepgames.reading import operations as ops
from deepgames.reading.graph import Graph, Node, Value

# As a `checkpoint_name`, it marks flags as a gate's, wherever they are from.
GATE = "deepgames gate"


class Provenance(enum.Flag):
    NONE = 0
    WEIGHTS = enum.auto()
    DATA = enum.auto()
    CHANCE = enum.auto()
    SCORED = enum.auto()  # it comes after a product, if only with weights that are frozen
    RANK = enum.auto()  # it is, or says which is, among the largest of something learnt
    NORMALISED = enum.auto()  # since the last product, it has been divided by a square root
    STATISTIC = enum.auto()  # a function of sums or extremes alone, as a mean or a variance is
    MIXED = enum.auto()  # a statistic over several units
    ZERO = enum.auto()
    FLOOR = enum.auto()  # so far below zero that its exponential is zero, in places
    # Flags that a choice has set, or numbers that such flags make exactly zero in places.
    GATED = enum.auto()
    ROUTED = enum.auto()


SOURCES = Provenance.WEIGHTS | Provenance.DATA | Provenance.CHANCE
CHOICES = Provenance.GATED | Provenance.ROUTED
_LEARNT = Provenance.WEIGHTS | Provenance.SCORED
_EXACT = CHOICES | Provenance.ZERO | Provenance.FLOOR


def _union(origins: Sequence[Provenance]) -> Provenance:
    found = Provenance.NONE
    for origin in origins:
        found |= origin
    return found


def _of_constant(value: Value, known: object) -> Provenance:
    if value.size > 1:
        return Provenance.DATA
    is_number = value.is_real or jnp.issubdtype(value.dtype, jnp.integer)
    if isinstance(known, jax.core.Tracer) or not is_number or not value.size:
        return Provenance.NONE
    number = float(np.asarray(known).item())
    return (
        Provenance.ZERO if number == 0 else Provenance.FLOOR if number <= -1e4 else Provenance.NONE
    )


def _choice(node: Node, given: list[Provenance]) -> Provenance:
    """For flags and indices. Those that come from data alone are a mask, and no gate."""
    every = _union(given)
    if node.name == "name" and node.params["name"] == GATE:
        return Provenance.GATED
    if Provenance.RANK in every or (node.name in ops.RANKING and every & _LEARNT):
        return Provenance.ROUTED
    is_decided = every & (Provenance.WEIGHTS | Provenance.CHANCE) and node.name in ops.COMPARISONS
    return every & CHOICES or (Provenance.GATED if is_decided else Provenance.NONE)


def _exactness(node: Node, given: list[Provenance]) -> Provenance:
    """For numbers: whether a choice makes some of them exactly zero."""
    name, every = node.name, _union(given)
    if name == "select_n":
        cases = _union(given[1:]) & _EXACT
        return cases & ~Provenance.ZERO | given[0] & CHOICES if cases else Provenance.NONE
    if name.startswith("scatter"):
        return every & CHOICES if given[0] & _EXACT else Provenance.NONE
    if name in ops.MOVING | {"neg", "stop_gradient", "div", crossings.SHARE, crossings.SLICE}:
        return given[0] & _EXACT
    if name in ("mul", "dot_general"):
        return _union([origin for origin in given if Provenance.FLOOR not in origin]) & CHOICES
    if name in ("add", "sub") and Provenance.FLOOR in every:
        return every & (CHOICES | Provenance.FLOOR)
    if name == "exp":
        return every & CHOICES if Provenance.FLOOR in every else Provenance.NONE
    if name in ops.SUMS | {"add", "add_any", "sub", "reduce_max"}:
        return every & CHOICES if all(origin & _EXACT for origin in given) else Provenance.NONE
    if (name == "max" and Provenance.ZERO in every) or is_own_gate(node):
        return Provenance.GATED
    return Provenance.NONE


def _meets_an_input(node: Node, given: list[Provenance]) -> bool:
    """Whether weights meet inputs that the loss makes itself, such as a generator's noise."""
    if node.name == "gather":
        return Provenance.WEIGHTS in given[0] and Provenance.CHANCE in given[1]
    has_weights = [Provenance.WEIGHTS in origin for origin in given[:2]]
    return node.name in ops.PRODUCTS and any(has_weights) and not all(has_weights)


def is_own_gate(node: Node) -> bool:
    """Whether it is a function such as relu: flat in places, and with its own derivative."""
    inner = ops.inner_operations(node)
    return inner is not None and bool(inner & ops.CHOOSING) and not inner & ops.SMOOTH


def spreads(node: Node, place: int) -> bool:
    """Whether it repeats an operand, as a normalisation spreads its statistics."""
    is_broadcast = node.name in ops.ELEMENTWISE | {"broadcast_in_dim"}
    return is_broadcast and node.inputs[place].size < node.outputs[0].size


class Origins:
    """`examples` are the inputs whose first axis counts examples."""

    def __init__(self, graph: Graph, weights: Collection[Value], examples: Sequence[Value]) -> None:
        self._found = {
            v: Provenance.WEIGHTS if v in weights else Provenance.DATA for v in graph.top.inputs
        }
        self._found |= {v: _of_constant(v, known) for v, known in graph.constants.items()}
        self._unit_axes: dict[Value, set[int]] = collections.defaultdict(set)
        # The axis that counts examples. Each may take several entries in a row, after a reshape.
        self.example_axis = {value: 0 for value in examples if value.shape}
        self.examples = next((value.shape[0] for value in self.example_axis), 1)
        for node in graph.order:
            if node.name != crossings.CARRY:
                self._follow_axes(node)
                self._found |= {value: self._made_by(node, value) for value in node.outputs}
        if any(node.name == crossings.CARRY for node in graph.order):
            # A carry that starts as zeros has examples by its next turn.
            for node in graph.order * 2:
                self._follow_axes(node)
        self.has_routing = any(Provenance.ROUTED in origin for origin in self._found.values())

    def __getitem__(self, value: Value) -> Provenance:
        return self._found[value]

    def _follow_axes(self, node: Node) -> None:
        if not node.outputs:
            return
        result, units = node.outputs[0], set[int]()
        for place, value in enumerate(node.inputs):
            if node.name not in ops.PRODUCTS:
                units.update(*(ops.axes_after(node, place, a) for a in self._unit_axes[value]))
            elif place < 2 and self[value] & SOURCES == Provenance.WEIGHTS:
                axes = (ops.axes_after(node, place, a) for a in range(len(value.shape)))
                is_conv = node.name == "conv_general_dilated"
                units.update(
                    *([[node.params["dimension_numbers"].out_spec[1]]] if is_conv else axes)
                )
            if (axis := self.example_axis.get(value)) is not None:
                for after in ops.axes_after(node, place, axis)[:1]:
                    if self._keeps_examples(node, value, axis, after):
                        self.example_axis.setdefault(result, after)
        for value in node.outputs:
            self._unit_axes[value] = {axis for axis in units if axis < len(value.shape)}
            if result in self.example_axis and len(value.shape) == len(result.shape):
                self.example_axis[value] = self.example_axis[result]

    def _keeps_examples(self, node: Node, value: Value, axis: int, after: int) -> bool:
        old, new = value.shape, node.outputs[0].shape
        if node.name == "sort" and node.params["dimension"] == axis:  # as tokens are, by expert
            return False
        if node.name != "reshape":
            return after < len(new) and old[axis] == new[after]
        return np.prod(old[:axis]) == np.prod(new[:after]) and new[after] % self.examples == 0

    def _made_by(self, node: Node, value: Value) -> Provenance:
        name, given = node.name, [self[each] for each in node.inputs]
        every = _union(given)
        if name == "random_bits":
            return Provenance.CHANCE
        if name == crossings.START:  # by its next turn it may be made from anything
            return SOURCES if value.is_float else every & SOURCES
        if not value.is_float:
            return every & SOURCES | _choice(node, given)
        origin = every & SOURCES | _exactness(node, given)
        if name in ops.PRODUCTS or Provenance.SCORED in every:
            origin |= Provenance.SCORED
        if _meets_an_input(node, given):
            origin |= Provenance.DATA
        if name in ops.RANKING and every & _LEARNT:
            origin |= Provenance.RANK
        if name in ops.MOVING | {"stop_gradient"}:
            origin |= every & Provenance.RANK
        is_a_spread = name in ("rsqrt", "sqrt") and every & SOURCES  # unlike the root of a width
        if is_a_spread or name not in ops.PRODUCTS and Provenance.NORMALISED in every:
            origin |= Provenance.NORMALISED
        return origin | self._statistic(node, given)

    def _statistic(self, node: Node, given: list[Provenance]) -> Provenance:
        if node.name in ("reduce_sum", "reduce_max", "reduce_min"):
            mixes = self._unit_axes[node.inputs[0]] & set(node.params["axes"])
            return Provenance.STATISTIC | (Provenance.MIXED if mixes else Provenance.NONE)
        if node.name not in ops.ELEMENTWISE | ops.RESHAPING:
            return Provenance.NONE
        signals = [
            place
            for place, origin in enumerate(given)
            if Provenance.WEIGHTS | Provenance.DATA in origin
        ]
        if not all(Provenance.STATISTIC in given[at] and not spreads(node, at) for at in signals):
            return Provenance.NONE
        return _union(given) & (Provenance.STATISTIC | Provenance.MIXED)
