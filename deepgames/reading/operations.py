"""Kinds of JAX's operations, and where each takes the axes of its operands."""

import math
from collections.abc import Collection

from jax.extend import core

from deepgames._xla.jaxprs import Program, called, operations
from deepgames.reading import graph
from deepgames.reading.graph import Node, Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNCHANGED = _names(
    "convert_element_type copy copy_p name sharding_constraint reshard reduce_precision device_put "
    "optimization_barrier pvary"
)
RESHAPING = _names("broadcast_in_dim reshape squeeze transpose rev")
CUTTING = _names("slice split unstack dynamic_slice gather")  # each result is part of the operand
UPDATING = _names("dynamic_update_slice scatter scatter-add scatter_add")  # of the first operand
JOINING = UPDATING | _names("concatenate stack pad tile")
MOVING = UNCHANGED | RESHAPING | CUTTING | JOINING
ARITHMETIC = _names("add add_any sub mul div neg")
SMOOTH = _names(
    "abs acos asin asinh atan atan2 atanh cbrt cos cosh erf erf_inv erfc exp exp2 expm1 "
    "integer_pow log log1p logistic one_minus_square pow rem rsqrt sin sinh sqrt square tan tanh "
    "complex conj imag real"
)
CHOOSING = _names("max min clamp select_n")
COMPARISONS = _names("eq ne lt le gt ge")
ELEMENTWISE = ARITHMETIC | SMOOTH | CHOOSING | COMPARISONS | UNCHANGED | _names("and or not xor")
SUMS = _names("reduce_sum reduce_window_sum cumsum")
EXTREMES = _names("reduce_max reduce_min reduce_window_max reduce_window_min top_k")
RANKING = _names("argmax argmin top_k approx_top_k sort reduce_max reduce_min")
PRODUCTS = _names("dot_general conv_general_dilated ragged_dot_general")
STEPS = _names("stop_gradient sign floor ceil round")  # whose derivative is zero
MEMORY = _names("get swap masked_load masked_swap addupdate")  # a Pallas kernel's reads and writes
_FUSED_ATTENTION = "dot_product_attention"  # how the names of cuDNN's operations begin


def inner_operations(node: Node, also: frozenset[str] = frozenset()) -> set[str] | None:
    """For a function with its own derivative, such as relu, what it is made of.

    It is None unless all of that is elementwise, or is among the operations that are `also` let in.
    """
    if node.name not in graph.CUSTOM or len(node.outputs) != 1:
        return None
    program = called(node.eqn)
    assert program is not None
    names = set(operations(program)) - {"jit", "broadcast_in_dim", *graph.CUSTOM}
    return names if names <= ELEMENTWISE | STEPS | {"is_finite"} | also else None


def met_in_kernel(node: Node, place: int) -> set[str] | None:
    """What an operand goes through in a fused kernel, as far as the first product on each path.

    "result" stands for a path that leaves with no product. It is None if the node is no kernel.
    """
    program = called(node.eqn) if node.name in graph.CUSTOM else None
    if program is None or not any(map(_is_kernel, operations(program))):
        return None
    met = set[str]()
    return met | {"result"} if _spread(program, [place], met) else met


def _is_kernel(name: str) -> bool:
    return name == "pallas_call" or name.startswith(_FUSED_ATTENTION)


def _spread(program: Program, places: Collection[int], met: set[str]) -> bool:
    """Note what the inputs at `places` go into. Say whether they get out, or are stored."""
    jaxpr = program.jaxpr if isinstance(program, core.ClosedJaxpr) else program
    reached, is_stored = {id(jaxpr.invars[place]) for place in places}, False
    for eqn in jaxpr.eqns:
        name, inners = eqn.primitive.name, list(core.jaxprs_in_params(eqn.params))
        entered = [at for at, var in enumerate(eqn.invars) if id(var) in reached]
        if not entered or name in PRODUCTS or name.startswith(_FUSED_ATTENTION):
            continue
        goes_on = not inners
        for inner in inners:
            if name == "while" or eqn.params.get("input_output_aliases"):
                met.add(name)  # its operands are not followed, so it stays unknown
            elif name == "pallas_call":  # the sizes of a dynamic grid come first
                skipped = eqn.params["grid_mapping"].num_dynamic_grid_bounds
                goes_on |= _spread(inner, [at - skipped for at in entered], met)
            else:  # a cond's index comes first
                skipped = len(eqn.invars) - len(inner.invars)
                goes_on |= _spread(inner, [at - skipped for at in entered if at >= skipped], met)
        numbers = [var.val for var in eqn.invars if isinstance(var, core.Literal)]
        if not inners and not (name == "max" and numbers == [-math.inf]):  # as in a softmax
            met.add(name)
        if goes_on:
            # What is stored may be read back from any buffer that the operation was given.
            buffers = [var for var in eqn.invars if hasattr(var.aval, "inner_aval")]
            writes = name not in ("get", "masked_load") and bool(buffers)
            reached.update(map(id, [*eqn.outvars, *(buffers if writes else [])]))
            is_stored |= writes
    return is_stored or any(id(var) in reached for var in jaxpr.outvars)


def hot_axis(value: Value, is_compared: bool = False) -> int | None:
    """The axis along which a value is one-hot, if it is: a count along it was compared with ids."""
    if (node := value.maker) is None:
        return None
    if node.name == "iota" and is_compared:
        return int(node.params["dimension"])
    passes = node.name in UNCHANGED | RESHAPING | {graph.SHARE, graph.SLICE}
    if not (passes or node.name in ("eq", "mul") and not is_compared):
        return None
    for place, operand in enumerate(node.inputs):
        if (axis := hot_axis(operand, is_compared or node.name == "eq")) is None:
            continue
        ids = node.inputs[1 - place].shape if node.name == "eq" else ()
        after = axes_after(node, place, axis)
        if [value.shape[a] for a in after] == [operand.shape[axis]] and (not ids or ids[axis] == 1):
            return after[0]
    return None


def dot_axes(node: Node, place: int) -> tuple[list[int], list[int], list[int]]:
    """One operand's batch, free and summed axes."""
    summed, batch = (list(pair[place]) for pair in node.params["dimension_numbers"])
    rank = len(node.inputs[place].shape)
    return batch, [axis for axis in range(rank) if axis not in summed + batch], summed


def _after_dot(node: Node, place: int, axis: int) -> list[int]:
    batch, free, _ = dot_axes(node, place)
    if axis in batch:
        return [batch.index(axis)]
    before = len(batch) + place * len(dot_axes(node, 0)[1])
    return [before + free.index(axis)] if axis in free else []


def _after_reshape(old: tuple[int, ...], new: tuple[int, ...], axis: int) -> list[int]:
    def span(shape: tuple[int, ...], at: int) -> tuple[int, int]:
        return math.prod(shape[:at]), math.prod(shape[: at + 1])

    first, last = span(old, axis)
    spans = [span(new, at) for at in range(len(new))]
    return [at for at, (start, stop) in enumerate(spans) if max(start, first) < min(stop, last)]


def gather_axes(node: Node) -> tuple[dict[int, int], list[int]]:
    """The result's axis for each of the operand's that is kept, and for each of the indices'."""
    numbers, rank = node.params["dimension_numbers"], len(node.outputs[0].shape)
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(node.inputs[0].shape)) if axis not in gone]
    of_indices = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    batched = {axis: of_indices[other] for axis, other in pairs}
    return dict(zip(kept, numbers.offset_dims, strict=True)) | batched, of_indices


def axes_after(node: Node, place: int, axis: int) -> list[int]:
    """The axes of the first result along which an axis of operand `place` goes on, if any."""
    name, params = node.name, node.params
    old, new = node.inputs[place].shape, node.outputs[0].shape
    if name == "dot_general":
        return _after_dot(node, place, axis)
    if name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        return [numbers.out_spec[0]] if (place, axis) == (0, numbers.lhs_spec[0]) else []
    if name == "ragged_dot_general":
        return [0] if (place, axis) == (0, 0) else []
    if name == "reshape":
        return [] if params.get("dimensions") else _after_reshape(old, new, axis)
    if name == "transpose":
        return [list(params["permutation"]).index(axis)]
    if name == "broadcast_in_dim":
        return [params["broadcast_dimensions"][axis]]
    if name == "gather":
        kept, of_indices = gather_axes(node)
        return of_indices[axis : axis + 1] if place else [kept[axis]] if axis in kept else []
    if name in ("stack", graph.STACK):
        return [axis + (axis >= params.get("axis", 0))]
    if len(new) < len(old):
        gone = params.get("axes", params.get("dimensions", [params.get("axis", 0)]))
        return [] if axis in gone else [axis - sum(other < axis for other in gone)]
    return [axis] if len(new) == len(old) else []
