"""Walking a network's awake paths: counting them, and finding the heaviest."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from deepgames._xla.jaxprs import Equation, bind
from deepgames.network.frozen import (
    PRODUCTS,
    REARRANGEMENTS,
    UNCHANGED,
    Frozen,
    Signal,
    follow,
    frozen_pass,
)
from deepgames.network.layer import script_of
from deepgames.units.checks import require_count
from deepgames.units.layout import roster
from deepgames.units.trees import Index, Outputs, batch_size


class PathStart(NamedTuple):
    name: str
    weights: Array
    present: Array  # an offset of 0 starts no path; an input or a bias of 0 does


def linear_program(frozen: Frozen) -> tuple[ClosedJaxpr, list[PathStart], PyTreeDef]:
    """The jaxpr, the sources that are its arguments, and the structure of its outputs."""
    layers = roster(frozen.params)
    groups = layers.group(frozen.params)
    inputs, structure = jax.tree.flatten(frozen.x)
    biased = [name for name in layers if layers[name].leaves[-1].role == "bias"]
    offsets = {
        (name, call, gate): move.offset
        for name, calls in frozen.moves.items()
        for call, moves in enumerate(calls)
        for gate, move in enumerate(moves)
        if move is not None and move.offset is not None
    }
    named = [("input" if len(inputs) == 1 else f"input{i}", x) for i, x in enumerate(inputs)]
    named += [(f"{name}/bias", groups[name][-1]) for name in biased]
    sources = [PathStart(name, value, jnp.ones(value.shape, bool)) for name, value in named]
    sources += [PathStart(f"{at[0]}/offset", value, value != 0) for at, value in offsets.items()]

    def outputs(*values: Array) -> Outputs:
        supply = iter(values)
        x = jax.tree.unflatten(structure, [next(supply) for _ in inputs])
        params = layers.ungroup(groups | {name: [groups[name][0], next(supply)] for name in biased})
        script = script_of(frozen.moves, spell_out=True)
        for name, call, gate in offsets:
            moves: Any = list(script[name][call].moves or ())
            moves[gate] = moves[gate]._replace(offset=next(supply))
            script[name][call] = script[name][call]._replace(moves=tuple(moves))
        return frozen_pass(frozen.replace(x=x, params=params), script).outputs

    program, shapes = jax.make_jaxpr(outputs, return_shape=True)(*(s.weights for s in sources))
    return program, sources, jax.tree.structure(shapes)


def refuse_stray_sources(values: list[Any]) -> None:
    """Refuse a sum with a constant that may not be 0: it would start paths at no named source."""
    for value in values:
        if not isinstance(value, Signal) and (isinstance(value, jax.core.Tracer) or np.any(value)):
            raise ValueError(
                "This model adds a constant outside any layer, which would start paths of its "
                "own. Move it into a bias or into the inputs."
            )


def _count_through(eqn: Any, inputs: list[Any]) -> list[Any]:
    """Run one operation on counts of paths: constant factors become 1, and subtraction adds."""
    name, dtype = eqn.primitive.name, jnp.result_type(float)
    if name in UNCHANGED or name == "neg":
        return [inputs[0].content]
    if name in ("add", "add_any", "sub"):
        refuse_stray_sources(inputs)
    values = range(len(inputs))[REARRANGEMENTS.get(name, slice(None))]
    for index in values:
        value = inputs[index]
        constant = jnp.full(eqn.invars[index].aval.shape, name in PRODUCTS, dtype)
        inputs[index] = value.content if isinstance(value, Signal) else constant
    if name == "sub":
        return [inputs[0] + inputs[1]]
    if "precision" in eqn.params:
        exact = (jax.lax.Precision.HIGHEST,) * 2
        return bind(eqn, inputs, precision=exact, preferred_element_type=dtype)
    return bind(eqn, inputs)


def count(frozen: Frozen) -> Outputs:
    """Count the awake paths that end at each output, for each example.

    A path is awake if every gate on it is open. An edge of weight 0 still counts. A model that adds
    a constant outside any layer is refused.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.

    Returns:
        The counts, in the shape of the outputs. They are floats: exact up to 2^24 in float32, and
        up to 2^53 in JAX's 64-bit mode.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): 3.0, ("a", "y"): 5.0, ("x", "y"): 1.0})
    >>> dg.paths.count(graph).item()
    2.0

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definition 3.
    """
    program, sources, structure = linear_program(frozen)
    starts = [Signal(source.present.astype(float)) for source in sources]
    return structure.unflatten([out.content for out in follow(program, starts, _count_through)])


Place = tuple[str, tuple[int, ...]]


class Heaviest(struct.PyTreeNode):
    """The paths that `heaviest` found. `routes` gives them in a readable form.

    Attributes:
        weights: Each path's signed weight, or NaN if there are not that many paths.
        trails: `trails[i, s]` is path i's flat index in `stops[s]`, or -1 if it does not go there.
        stops: The (name, shape) of each array that a path can visit.
    """

    weights: Array
    trails: Array
    stops: tuple[Place, ...] = struct.field(pytree_node=False)

    def routes(self) -> list[tuple[float, list[Place]]]:
        """Each path as (weight, [(name, index), ...]): its source, components and output."""
        return [
            (
                weight,
                [
                    (name, tuple(map(int, np.unravel_index(at, shape))))
                    for at, (name, shape) in zip(trail, self.stops, strict=True)
                    if at >= 0
                ],
            )
            for weight, trail in zip(self.weights.tolist(), self.trails.tolist(), strict=True)
            if not math.isnan(weight)
        ]


class _Best(NamedTuple):
    """The best paths into each element of a flattened value."""

    weights: Array  # [elements, k]; NaN for no path
    trails: Array  # [elements, k, stops so far], with 0 for a stop missed and else 1 + its index


def _merge(best: _Best, index: Array, edges: ArrayLike, k: int) -> _Best:
    """Element e of the result takes the paths into `index[e, :]`, along edges `edges[e, :]`."""
    weights = (best.weights[index] * jnp.asarray(edges)[..., None]).reshape(len(index), -1)
    size = jnp.where(jnp.isnan(weights), -1, jnp.abs(weights))
    winners = jax.lax.top_k(size, min(k, size.shape[1]))[1]
    member, rank = jnp.divmod(winners, best.weights.shape[1])
    trails = best.trails[jnp.take_along_axis(index, member, axis=1), rank]
    return _Best(jnp.take_along_axis(weights, winners, axis=1), trails)


class _Viterbi:
    def __init__(self, k: int) -> None:
        self.k = k
        self.stops: list[Place] = []

    def stamp(self, best: _Best, name: str, shape: tuple[int, ...]) -> _Best:
        """Add a stop called `name`, and note in each path which of its elements the path visits."""
        missed = len(self.stops) - best.trails.shape[-1]
        self.stops.append((name, shape))
        trails = jnp.pad(best.trails, [(0, 0), (0, 0), (0, missed + 1)])
        here = jnp.arange(1, len(trails) + 1, dtype=trails.dtype)[:, None]
        return _Best(best.weights, trails.at[..., -1].set(here))

    def pool(self, values: list[Any], shapes: list[tuple[int, ...]]) -> tuple[_Best, list[Array]]:
        """Join the paths of all signals among `values` into one table, whose row 0 means no path.

        Also returns, for each value, the row of each of its elements.
        """
        tables = [_Best(jnp.full((1, 1), jnp.nan), jnp.zeros((1, 1, 0), jnp.int32))]
        places = []
        for value, shape in zip(values, shapes, strict=True):
            place = jnp.zeros(shape, jnp.int32)
            if isinstance(value, Signal):
                first = sum(len(table.weights) for table in tables)
                place = first + jnp.arange(place.size, dtype=jnp.int32).reshape(shape)
                tables.append(value.content)
            places.append(place)

        def widened(table: _Best) -> _Best:
            ranks, stops = self.k - table.weights.shape[1], len(self.stops) - table.trails.shape[-1]
            weights = jnp.pad(table.weights, [(0, 0), (0, ranks)], constant_values=jnp.nan)
            return _Best(weights, jnp.pad(table.trails, [(0, 0), (0, ranks), (0, stops)]))

        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(widened, tables)), places

    def through(self, eqn: Any, inputs: list[Any]) -> list[_Best]:
        name, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
        if name == "name":
            return [self.stamp(inputs[0].content, eqn.params["name"].partition(":")[2], shape[1:])]
        if name in UNCHANGED:
            return [inputs[0].content]
        best, places = self.pool(inputs, [var.aval.shape for var in eqn.invars])
        if name in REARRANGEMENTS:
            inputs[REARRANGEMENTS[name]] = places[REARRANGEMENTS[name]]
            moved = bind(eqn, inputs, **({"fill_value": 0} if name == "gather" else {}))
            return [_Best(best.weights[at.ravel()], best.trails[at.ravel()]) for at in moved]
        index, edges = jnp.broadcast_arrays(*_edges(eqn, inputs, places))
        elements = math.prod(shape)
        return [_merge(best, index.reshape(elements, -1), edges.reshape(elements, -1), self.k)]


def _edges(eqn: Equation, inputs: list[Any], places: list[Array]) -> tuple[Array, Array]:
    """For each output element, along a last axis: the elements that feed it, and their weights."""
    name, signal = eqn.primitive.name, int(not isinstance(inputs[0], Signal))
    if name in ("add", "add_any", "sub"):
        refuse_stray_sources(inputs)
        signs = jnp.array([1.0, -1.0 if name == "sub" else 1.0])
        return jnp.stack(jnp.broadcast_arrays(*places), axis=-1), signs
    if name in ("mul", "div", "neg"):
        factor = jnp.asarray(-1.0 if name == "neg" else inputs[1 - signal])
        return places[signal][..., None], (1 / factor if name == "div" else factor)[..., None]
    if name == "reduce_sum":
        axes = eqn.params["axes"]
        return jnp.moveaxis(places[0], axes, range(-len(axes), 0)), jnp.ones(())
    if name != "dot_general":
        raise ValueError(
            f"heaviest cannot follow paths through {name!r}. Use dg.Layer with nn.Dense or an "
            f"ungrouped nn.Conv, and the pools of dg.gates."
        )
    sides = []
    for side, (summed, batch) in enumerate(zip(*eqn.params["dimension_numbers"], strict=True)):
        operand = places[side] if side == signal else jnp.asarray(inputs[side])
        free = [axis for axis in range(operand.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(operand.shape[a] for a in axes) for axes in (batch, free, summed)]
        grouped = jnp.transpose(operand, [*batch, *free, *summed]).reshape(sizes)
        sides.append(jnp.expand_dims(grouped, 2 - side))
    return sides[signal], sides[1 - signal]


def _without_chance(eqn: Equation, inputs: list[Any]) -> list[Any]:
    """Run an operation on constants, but refuse one that draws random numbers.

    Only the gates' draws are recorded. Any other would differ when one example is run alone.
    """
    if eqn.primitive.name == "random_bits":
        raise ValueError(
            "heaviest cannot single out an example of a model that draws random numbers outside "
            "its gates. Use dg.gates.dropout in a dg.Layer, or freeze that example alone."
        )
    return bind(eqn, inputs)


def heaviest(frozen: Frozen, k: int = 5, example: Index = 0) -> Heaviest:
    """Find the `k` awake paths of largest absolute weight, for one example.

    A path is awake if every gate on it is open. Its weight is the product of its source's value and
    of the weights and slopes along it. Two paths that differ only in which of two overlapping
    pooling windows they cross have the same route.

    Args:
        frozen: A network whose gates are held fixed, from `dg.freeze` or `dag`.
        k: How many paths to find.
        example: The example's index in the frozen batch.

    Returns:
        The paths, heaviest first. `weights` holds their signed weights, with NaN where there are
        fewer than `k`. `routes()` lists each as (weight, [(name, index), ...]), from its source to
        its output.

    >>> import deepgames as dg
    >>> graph = dg.paths.dag({"x": 2.0}, {("x", "a"): 3.0, ("a", "y"): 5.0, ("x", "y"): 1.0})
    >>> jax.jit(dg.paths.heaviest, static_argnames="k")(graph, k=1).routes()
    [(30.0, [('input', (0,)), ('a', (0,)), ('y', (0,)), ('output', (0,))])]

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definition 3.
    """
    require_count("k", k)
    examples = batch_size(frozen.x)
    if not isinstance(example, jax.core.Tracer) and not 0 <= example < examples:
        raise ValueError(f"example must be from 0 to {examples - 1}, but got {example!r}.")
    x, moves = jax.tree.map(lambda values: values[example][None], (frozen.x, frozen.moves))
    program, sources, _ = linear_program(frozen.replace(x=x, moves=moves))
    search, starts = _Viterbi(k), []
    for name, weights, present in sources:
        column = jnp.where(present, weights, jnp.nan).reshape(-1, 1)
        shape = weights.shape if name.endswith("/bias") else weights.shape[1:]
        empty = jnp.zeros((len(column), 1, 0), jnp.int32)
        starts.append(Signal(search.stamp(_Best(column, empty), name, shape)))
    ends, on_constants = [], _without_chance if examples > 1 else bind
    for index, end in enumerate(follow(program, starts, search.through, on_constants)):
        name = "output" if len(program.out_avals) == 1 else f"output{index}"
        ends.append(Signal(search.stamp(end.content, name, program.out_avals[index].shape[1:])))
    best, places = search.pool(ends, [(len(end.content.weights),) for end in ends])
    everywhere = jnp.concatenate(places)[None]
    weights, trails = _merge(best, everywhere, jnp.ones(everywhere.shape), k)
    trails = jnp.where(jnp.isnan(weights[0])[:, None], -1, trails[0] - 1)
    return Heaviest(weights[0], trails, tuple(search.stops))
