"""A small weighted graph written out by hand (Definitions 3 and 4), as a frozen network."""

import graphlib
from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from deepgames.network.frozen import Frozen, freeze
from deepgames.network.gates import relu
from deepgames.network.layer import Layer
from deepgames.network.zanni import Move
from deepgames.units.checks import unknown


class _Graph(nn.Module):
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

    def _gates(self, name: str) -> tuple[Any, ...]:
        return (relu(),) if name in self.gated else ()


def dag(
    sources: Mapping[str, Any],
    edges: Mapping[tuple[str, str], Any],
    *,
    rectifiers: Collection[str] = (),
    among: Collection[str] | None = None,
) -> Frozen:
    """A graph for the other functions of `paths`, with each node a layer of one unit, unit 0.

    Nodes are linear unless listed in `rectifiers`. `among` gives Definition 3's set W outright, in
    place of the awake set. The outputs are the nodes with no edge out, in the order that `edges`
    first names them. Weights may be traced.

    >>> from deepgames import paths
    >>> edges = {("x", "a"): 3.0, ("x", "b"): -1.0, ("a", "y"): 0.5, ("b", "y"): 7.0}
    >>> graph = dag({"x": 2.0}, edges, rectifiers=["a", "b"])
    >>> paths.forward(graph).item(), paths.count(graph).item()
    (3.0, 1.0)
    >>> paths.heaviest(graph).routes()
    [(3.0, [('input', (0,)), ('a', (0,)), ('y', (0,)), ('output', (0,))])]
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
    for name in sources.keys() & {*parents, *rectifiers}:
        raise ValueError(f"Source {name!r} can have no edge into it, and is not a rectifier.")
    try:
        order = [n for n in graphlib.TopologicalSorter(parents).static_order() if n in parents]
    except graphlib.CycleError as error:
        raise ValueError(f"The graph has a cycle: {' -> '.join(error.args[1])}.") from error
    graph = _Graph(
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
