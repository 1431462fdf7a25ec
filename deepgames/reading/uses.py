"""Following each leaf to the products and lookups that use it."""

import collections
import dataclasses
import math
from collections.abc import Sequence

from deepgames.reading import graph as crossings
from deepgames.reading import operations as ops
from deepgames.reading.gates import Gates
from deepgames.reading.graph import Graph, Node, Value
from deepgames.reading.origins import SOURCES, Origins, Provenance
from deepgames.reading.views import Pick, View, moved, placed, varying

_HIDING = {
    "while": "a while_loop",
    "cond": "a cond or a switch",
    "shard_map": "a shard_map",
    "pallas_call": "a Pallas kernel",
    "custom_linear_solve": "a linear solve",
} | dict.fromkeys(crossings.CUSTOM, "a function with a custom derivative")
_STATISTICS = frozenset(["reduce_sum", "reduce_max", "reduce_min"])


@dataclasses.dataclass(eq=False)
class Use:
    """A product, a lookup or an elementwise operation, on a leaf and on something else."""

    kind: str  # "dense", "convolution", "embedding" or "elementwise"
    node: Node
    place: int  # of the leaf among the node's operands
    weights: View  # of that operand
    result: View  # of the node's result: the unit that each of its components belongs to
    summed: frozenset[int]  # the leaf's axes that run over one unit's weights
    biased: Value | None = None  # the result once a bias has been added

    @property
    def output(self) -> Value:
        return self.node.outputs[0]

    @property
    def is_merged(self) -> bool:
        """Whether its units were summed in a product with other weights, as A's are in A @ B."""
        return bool(self.weights.summed - self.summed)

    def is_picked_in_turn(self, origins: Origins) -> bool:
        """Whether a loop's counter picks its weights, which is no choice among them."""
        found = [origins[pick.indices] for pick in self.result.picks]
        return self.kind != "embedding" and bool(found) and not any(o & SOURCES for o in found)


class Uses:
    """Each leaf's uses, and what else it goes into that was not understood."""

    def __init__(
        self, graph: Graph, leaves: Sequence[Value], origins: Origins, gates: Gates
    ) -> None:
        self._origins, self._leaves = origins, leaves
        self.views: dict[Value, list[View]] = collections.defaultdict(list)
        self.of: dict[int, list[Use]] = {leaf: [] for leaf in range(len(leaves))}
        self.lost: dict[int, str] = {}
        self.hiding: set[Node] = set()  # those that a matrix is lost in
        self._bends: set[Use] = set()  # which are uses only if no product or lookup follows
        for leaf, value in enumerate(leaves):
            if value.is_real and value.size > 0:
                self.views[value] = [View.of(leaf, value.shape)]
        for node in filter(gates.carries_a_gradient, graph.order):
            for place, value in enumerate(node.inputs):
                for view in self.views.get(value, ()):
                    self._follow(view, node, place)
        self.of = {leaf: self._settled(found) for leaf, found in self.of.items()}
        for leaf, found in self.of.items():
            if all(use.kind == "elementwise" for use in found) and any(map(self._strays, found)):
                self.lost.setdefault(leaf, "its way to a product or a lookup cannot be followed")
            products = [use for use in found if use.kind != "elementwise"]
            if products and all(use.node.is_backward for use in products):
                self.lost.setdefault(leaf, "it is used only inside a backward pass")

    def _settled(self, found: list[Use]) -> list[Use]:
        """A leaf's uses, once it is known which of them only prepare it for a product."""
        if any(use.weights.is_bent and use.kind != "elementwise" for use in found):
            found = [use for use in found if use not in self._bends]
        else:
            found = [use for use in found if not use.weights.is_bent]
        changed = [u for u in found if u.kind != "elementwise" and not u.weights.is_exact]
        before = _ancestors([use.node.inputs[use.place] for use in changed])
        has_more_than_squares = not all(map(self._is_a_square, found))
        for use in found:
            is_a_penalty = has_more_than_squares and self._is_a_square(use)
            is_a_norm = use.output in before  # such as a spectral one
            if use.kind == "dense" and (is_a_penalty or is_a_norm):
                use.kind = "elementwise"
        return found

    def _is_a_square(self, use: Use) -> bool:
        """Whether it is a product of the leaf with itself, as vdot(w, w) and w @ w.T are."""
        if use.kind != "dense":
            return False
        other, leaf = use.node.inputs[1 - use.place], use.weights.leaf
        if Provenance.DATA in self._origins[other]:  # as w - w0 is
            return any(view.leaf == leaf and not view.picks for view in self.views.get(other, ()))
        return self._leaves[leaf] in {other} | _ancestors([other], ops.PRODUCTS)

    def _strays(self, use: Use) -> bool:
        """Whether a matrix was lost from view, as in a QR, and yet meets the data as weights."""
        waiting = [use.node.inputs[use.place]] if use.weights.is_matrix else []
        for value in waiting:
            for node, _ in value.readers if Provenance.DATA not in self._origins[value] else ():
                has_data = any(Provenance.DATA in self._origins[v] for v in node.inputs)
                if has_data and node.name in ops.PRODUCTS | {"gather"}:
                    return True
                waiting += [result for result in node.outputs if result not in waiting]
        return False

    def _go_on(self, view: View, node: Node, place: int) -> None:
        """Two ways from a leaf may meet again, as in w * sigmoid(w), and are then one."""
        after, known = placed(view, node, place).but(is_exact=False), self.views[node.outputs[0]]
        same = [other for other in known if after.coincides(other)]
        known[:] = [other for other in known if other not in same]
        known.append(after.but(is_bent=any(way.is_bent for way in [after, *same])))

    def _follow(self, view: View, node: Node, place: int) -> None:
        name = node.name
        if onward := moved(view, node, place):
            for value, after in onward:
                self.views[value].append(after)
            if (after := onward[0][1]).picks and not view.picks:
                looked_up = {axis for pick in after.picks for axis in varying(pick.table)}
                within = (
                    after.leaf_axes(range(len(after.tables)))
                    - looked_up
                    - view.leaf_axes(_batching_axes(node))
                )
                self.of[view.leaf].append(Use("embedding", node, place, view, after, within))
        elif name == "select_n" and view.picks:  # a lookup that fills in for a bad index
            self.views[node.outputs[0]].append(view)
        elif name in ops.PRODUCTS and place < 2 and self._is_the_weight(view, node, place):
            self._multiply(view, node, place)
        elif name in ops.ARITHMETIC and self._is_still_a_weight(view, node, place):
            self._go_on(view, node, place)
        elif _bends(node, place) and self._is_still_a_weight(view, node, place):
            self._go_on(view.but(is_bent=True), node, place)
            use = self._use_elementwise(view, node, place)
            if name in ops.ELEMENTWISE | ops.UPDATING or ops.inner_operations(node) is not None:
                self._bends.add(use)  # but statistics would take a gradient to sleepers
        elif name in _HIDING and not view.picks and (view.is_matrix or not view.is_bent):
            self.lost.setdefault(view.leaf, f"it is used inside {_HIDING[name]}")
            if view.is_matrix:
                self.hiding.add(node)
        else:
            self._use_elementwise(view, node, place)

    def _use_elementwise(self, view: View, node: Node, place: int) -> Use:
        fits = node.name in ops.ELEMENTWISE or node.name == "dot_general"
        result = placed(view, node, place) if fits else view
        self.of[view.leaf].append(use := Use("elementwise", node, place, view, result, frozenset()))
        return use

    def _is_the_weight(self, view: View, node: Node, place: int) -> bool:
        """Rows that were looked up, or that data were added to, are the input to a product."""
        origin, other = (self._origins[node.inputs[at]] for at in (place, 1 - place))
        if view.picks:
            return view.is_matrix and Provenance.DATA in other
        return Provenance.DATA not in origin or Provenance.DATA in other

    def _is_still_a_weight(self, view: View, node: Node, place: int) -> bool:
        """As it is once it has been scaled or masked, or once frozen weights are added to it."""
        is_expert = view.is_matrix and not any(_batching_axes(pick.lookup) for pick in view.picks)
        if view.shape != node.inputs[place].shape or (view.picks and not is_expert):
            return False
        others = [other for at, other in enumerate(node.inputs) if at != place]
        return all(self._leaves_it_a_weight(other, view, node) for other in others)

    def _leaves_it_a_weight(self, other: Value, view: View, node: Node) -> bool:
        origin = self._origins[other]
        if Provenance.DATA not in origin or other.size == 1 and Provenance.WEIGHTS not in origin:
            return True
        if not view.is_matrix:
            return False
        if other.size == 1 or self.views.get(other):  # such as its spectral norm, or a factor
            return True
        if Provenance.WEIGHTS not in origin:  # a mask, or frozen weights
            return node.name in ops.UPDATING | {"mul"} or other.shape == view.shape
        # It is made from masked weights, as their norm is, and not from what they compute.
        made_of = {other} | _ancestors([other], ops.PRODUCTS)
        products = [v for v in made_of if v.maker and v.maker.name in ops.PRODUCTS]
        leaves = {view.leaf for value in made_of for view in self.views.get(value, ())}
        return not view.picks and view.leaf in leaves and all(map(self.views.get, products))

    def _look_up(self, view: View, node: Node, place: int, axis: int) -> None:
        """A product with one-hot rows is a lookup."""
        flags, table = node.inputs[1 - place], view.tables[axis]
        after = (ops.axes_after(node, 1 - place, a) for a in range(len(flags.shape)))
        pick = Pick(node, flags, None, table - table[0], tuple(a[0] if a else -1 for a in after))
        rows = placed(view, node, place).but(picks=(pick,))
        within = rows.leaf_axes(range(len(rows.tables)))
        self.of[view.leaf].append(Use("embedding", node, place, view, rows, within))

    def _multiply(self, view: View, node: Node, place: int) -> None:
        shape, kind = node.outputs[0].shape, "dense"
        if _is_a_lookup(view, node, place):
            self._look_up(view, node, place, ops.dot_axes(node, place)[2][0])
            return
        if node.name == "dot_general":
            summed, result = ops.dot_axes(node, place)[2], placed(view, node, place)
        elif node.name == "conv_general_dilated" and place == 1:
            numbers, kind = node.params["dimension_numbers"], "convolution"
            summed = list(numbers.rhs_spec[1:])
            result = view.onto(shape, {numbers.rhs_spec[0]: numbers.out_spec[1]})
        elif place == 1 and len(view.tables) == 3 and len(shape) == 2:  # rows in ragged groups
            summed, result = [1], view.onto(shape, {2: 1})
            groups = Pick(node, node.inputs[2], None, view.tables[0] - view.tables[0][0], (0,))
            result = result.but(picks=(groups,))
        else:
            self.lost.setdefault(view.leaf, f"it is not the kernel of its {node.name}")
            return
        inputs = view.leaf_axes(summed)
        is_repeated = not view.summed and math.prod(view.shape[axis] for axis in summed) > 1
        is_gain = not inputs and (is_repeated or len(self._leaves[view.leaf].shape) < 2)
        if inputs & result.leaf_axes(range(len(shape))):
            self.lost.setdefault(view.leaf, "its units do not lie along whole axes of it")
        elif is_gain and not view.is_exact:
            gain = Use("elementwise", node, place, view, result, frozenset())  # on other weights
            self.of[view.leaf].append(gain)
        elif self._is_between_weights(node):  # as the factors of a low-rank matrix are
            self.views[node.outputs[0]].append(
                result.but(summed=view.summed | inputs, is_exact=False)
            )
        else:
            use = Use(kind, node, place, view, result, inputs or view.summed)
            picked = {pick.lookup for pick in view.picks}
            self.of[view.leaf] = [u for u in self.of[view.leaf] if u.node not in picked] + [use]

    def _is_between_weights(self, node: Node) -> bool:
        """And whether its result goes on to be a product's weights, not part of the loss."""
        if any(Provenance.DATA in self._origins[value] for value in node.inputs):
            return False
        waiting = list(node.outputs)
        for value in waiting:
            for reader, _ in value.readers:
                if reader.name in ops.PRODUCTS:
                    return all(self.views.get(value) for value in node.inputs)
                is_masked = reader.name == "select_n" and (
                    Provenance.WEIGHTS not in self._origins[reader.inputs[0]]
                )
                if is_masked or reader.name in ops.ARITHMETIC | ops.UNCHANGED | ops.RESHAPING:
                    waiting += reader.outputs
        return False


def _bends(node: Node, place: int) -> bool:
    """Whether each number of an operand is changed where it stands, as by tanh or a quantiser."""
    if node.name in ops.UPDATING:
        return place == 0
    is_own = ops.inner_operations(node, _STATISTICS) is not None
    return (
        node.name in ops.ELEMENTWISE or is_own and node.inputs[place].shape == node.outputs[0].shape
    )


def _is_a_lookup(view: View, node: Node, place: int) -> bool:
    if node.name != "dot_general" or view.picks or view.summed:
        return False
    batch, free, summed = ops.dot_axes(node, place)
    is_table = not batch and len(free) <= 1 and bool(view.leaf_axes(summed))
    return is_table and [ops.hot_axis(node.inputs[1 - place])] == ops.dot_axes(node, 1 - place)[2]


def _ancestors(values: list[Value], stops: frozenset[str] = frozenset()) -> set[Value]:
    """All that the values are made from, back to the operations that are `stops`."""
    found, waiting = set[Value](), list(values)
    while waiting:
        if (maker := waiting.pop().maker) and maker.name not in stops:
            waiting += set(maker.inputs) - found
            found.update(maker.inputs)
    return found


def _batching_axes(node: Node) -> tuple[int, ...]:
    numbers = node.params.get("dimension_numbers")
    return tuple(numbers.operand_batching_dims) if numbers else ()
