"""A small weighted graph written out by hand (Definitions 3 and 4), as a frozen network."""

import graphlib
from collections.abc import Collection, Mapping

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from deepgames.network.frozen import Frozen, freeze
from deepgames.network.gates import relu
from deepgames.network.layer import Layer
from deepgames.network.zanni import Gate, Move
from deepgames.units.checks import unknown


class _Dag(nn.Module):
    sources: tuple[str, ...]
    parents: tuple[tuple[str, tuple[str, ...]], ...]
    gated: frozenset[str]
    outputs: tuple[str, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        values = {}
        for index, name in enumerate(self.sources):
            values[name] = Layer(None, self._gates(name), name=name)(x[:, index : index + 1])
        for name, parents in self.parents:
            inputs = jnp.concatenate([values[parent] for parent in parents], axis=1)
            affine = nn.Dense(1, use_bias=False, precision="highest", parent=None)
            values[name] = Layer(affine, self._gates(name), name=name)(inputs)
        return jnp.concatenate([values[name] for name in self.outputs], axis=1)

    def _gates(self, name: str) -> tuple[Gate, ...]:
        return (relu(),) if name in self.gated else ()


def dag(
    sources: Mapping[str, ArrayLike],
    edges: Mapping[tuple[str, str], ArrayLike],
    *,
    rectifiers: Collection[str] = (),
    among: Collection[str] | None = None,
) -> Frozen:
    """Build a small network from a list of weighted edges, for the other functions of `paths`.

    Each node becomes a layer of one unit, unit 0, under the node's name. The outputs are the nodes
    with no edge out, in the order in which `edges` first leads into them. Values and weights may be
    traced.

    Args:
        sources: {name: value} for the input nodes, which have no edge in.
        edges: {(start, end): weight}, with no cycle.
        rectifiers: The nodes that apply max(0, z), and so sleep unless z is above 0. The others are
            linear.
        among: The nodes, sources included, that paths may use. It takes the place of the set of
            awake nodes, and is the set W of Definition 3.

    Returns:
        A frozen network (one whose gates are held fixed) on a batch of one example.

    >>> from deepgames import paths
    >>> edges = {("x", "a"): 3.0, ("x", "b"): -1.0, ("a", "y"): 0.5, ("b", "y"): 7.0}
    >>> graph = paths.dag({"x": 2.0}, edges, rectifiers=["a", "b"])
    >>> paths.forward(graph).item()  # b sleeps, which leaves 2 * 3 * 0.5
    3.0

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Definitions 3 and 4.
    """
    parents: dict[str, list[str]] = {}
    for start, end in edges:
        parents.setdefault(end, []).append(start)
    nodes = [*sources, *parents]
    for name in [*(start for start, _ in edges), *rectifiers, *(among or ())]:
        if name not in nodes:
            raise ValueError(f"{unknown('node', name, nodes)} A node with no edge in is a source.")
    if not edges or any(not isinstance(name, str) or "/" in name or not name for name in nodes):
        raise ValueError("A graph needs an edge, and its nodes need names: text with no '/'.")
    if misused := [name for name in sources if name in parents or name in rectifiers]:
        raise ValueError(f"Source {misused[0]!r} can have no edge into it, and is not a rectifier.")
    try:
        order = [n for n in graphlib.TopologicalSorter(parents).static_order() if n in parents]
    except graphlib.CycleError as error:
        raise ValueError(f"The graph has a cycle: {' -> '.join(error.args[1])}.") from error
    graph = _Dag(
        tuple(sources),
        tuple((name, tuple(parents[name])) for name in order),
        frozenset(rectifiers if among is None else nodes),
        tuple(name for name in parents if all(name != start for start, _ in edges)),
    )
    params = {
        name: {"kernel": jnp.array([[edges[start, name]] for start in starts], float)}
        for name, starts in parents.items()
    }
    frozen = freeze(graph, params, jnp.array([list(sources.values())], float))
    if among is None:
        return frozen
    return frozen.replace(moves={n: ((Move(jnp.full((1, 1), n in among, float)),),) for n in nodes})
