"""Whether a loss is a mean over its examples, so that it can be found a part at a time."""

import itertools
import math

import numpy as np

from deepgames.reading import graph as crossings
from deepgames.reading import operations as ops
from deepgames.reading.graph import Node, Value
from deepgames.reading.trace import Trace
from deepgames.units.checks import is_traced

_REDUCING = ("reduce_", "arg", "cum", "sort")
_ADDING = frozenset("add add_any sub neg reduce_sum stack concatenate slice".split())
_LINEAR = _ADDING | ops.UNCHANGED | ops.RESHAPING | crossings.CROSSINGS


def _pools(node: Node, trace: Trace) -> bool:
    """Whether it runs along the axis that counts examples."""
    axes = [trace.origins.example_axis.get(value) for value in node.inputs]
    if node.name == "reduce_sum" and node.outputs[0].size == 1:
        return True
    if node.name == "dot_general":
        return any(axes[place] in ops.dot_axes(node, place)[2] for place in (0, 1))
    along = node.params.get("axes", [node.params.get("axis", node.params.get("dimension", -1))])
    return node.name.startswith(_REDUCING) and axes[0] in along


def _pairs(node: Node, trace: Trace) -> bool:
    """Whether each example meets each other one in it, as in a contrastive loss."""
    if node.name not in ops.ELEMENTWISE | {"dot_general"}:
        return False
    axes = [trace.origins.example_axis.get(value) for value in node.inputs]
    after = (ops.axes_after(node, at, axis) for at, axis in enumerate(axes) if axis is not None)
    return len({axis for results in after for axis in results}) > 1


def _mixes_examples(trace: Trace) -> str | None:
    """The first operation on the way to the loss that is not linear in the examples' sums."""
    top = trace.graph.top
    of_data, pooled, faults = set(top.inputs[len(trace.paths) :]), set[Value](), dict[Value, str]()
    for node in trace.graph.order:
        sources = [value for value in node.inputs if value in of_data]
        if not sources:
            continue
        of_data.update(node.outputs)
        fault = next((faults[value] for value in sources if value in faults), None)
        if _pairs(node, trace):
            fault = fault or node.name
        elif pooled.intersection(sources):
            pooled.update(node.outputs)
            is_divided = node.name == "div" and sources == node.inputs[:1]
            is_scaled = len(sources) == 1 and (is_divided or node.name in ("mul", "dot_general"))
            if not (is_scaled or node.name in _LINEAR and pooled.issuperset(sources)):
                fault = fault or node.name
        elif _pools(node, trace):
            pooled.update(node.outputs)
            fault = fault or (None if node.name in ("reduce_sum", "dot_general") else node.name)
        if fault:
            faults.update(dict.fromkeys(node.outputs, fault))
    return faults.get(top.outputs[0])


def _factors(trace: Trace) -> dict[Node, float]:
    """The size of what each product or quotient multiplies by, where that is a plain number."""
    found = {}
    for node in trace.graph.order:
        for place, value in enumerate(node.inputs if node.name in ("mul", "div") else ()):
            number = trace.graph.constants.get(_source(value))
            if number is not None and not is_traced(number) and np.size(number) == 1:
                if 0 < (factor := abs(np.asarray(number).item())) < math.inf:
                    found[node] = 1 / factor if (node.name, place) == ("div", 1) else factor
    return found


def _growths(whole: Trace, rescaled: dict[Node, float], parts: int) -> set[float]:
    """For each term of the loss, how many times larger it is on the whole batch than on a part.

    `rescaled` says the same of each of its `_factors`.
    """
    top, pooled = whole.graph.top, set[Value]()
    growths = {value: {1.0} for value in top.inputs[len(whole.paths) :]}
    for node in whole.graph.order:
        if sources := [value for value in node.inputs if value in growths]:
            is_pooled = not pooled.isdisjoint(sources)
            pools = not is_pooled and _pools(node, whole)
            pooled.update(node.outputs if is_pooled or pools else ())
            factor = rescaled.get(node, 1.0) * (parts if pools else 1)
            terms = {growth for value in sources for growth in growths[value]}
            if node.name == "mul":
                terms = set(map(math.prod, itertools.product(*(growths[v] for v in sources))))
            growths.update(dict.fromkeys(node.outputs, {factor * term for term in terms}))
    return growths.get(top.outputs[0], {1.0})


def _source(value: Value) -> Value:
    while value.maker and value.maker.name in ops.UNCHANGED | ops.RESHAPING:
        value = value.maker.inputs[0]
    return value


def why_not_a_mean(part: Trace, whole: Trace, parts: int) -> str | None:
    """From a loss's traces on one of a batch's `parts` and on all of it. None if it is one."""
    if operation := _mixes_examples(whole):
        what = "divides by" if operation == "div" else f"takes the {operation} of"
        return f"it {what} something that depends on the whole batch"
    before, after = list(_factors(part).values()), _factors(whole)
    if before == list(after.values()):
        return "it never divides by the number of examples"
    if len(before) != len(after):  # as with a Python loop over the examples
        return None
    rescaled = {node: after[node] / old for node, old in zip(after, before, strict=True)}
    if not np.allclose(list(_growths(whole, rescaled, parts)), 1):
        return "one of its terms is not divided just once by the number of examples"
    return None
