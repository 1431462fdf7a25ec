"""All that is known of a function of weights once it has been traced, before it is run."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames.reading.gates import Gates
from deepgames.reading.graph import Graph
from deepgames.reading.layers import find_layers
from deepgames.reading.origins import Origins
from deepgames.reading.uses import Uses
from deepgames.units.layout import leaf_paths
from deepgames.units.trees import Params

# Of weights and data. It gives the results that gradients flow from, and anything else.
Forward = Callable[[Params, PyTree], tuple[PyTree, PyTree]]


def is_array(leaf: object) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def arrays_in(tree: PyTree) -> list[Array]:
    return list(filter(is_array, jax.tree.leaves(tree)))


def _with_arrays(tree: PyTree, arrays: list[Array]) -> PyTree:
    supply = iter(arrays)
    return jax.tree.map(lambda leaf: next(supply) if is_array(leaf) else leaf, tree)


class Trace:
    """Whatever in `data` is not an array, such as a flag, is fixed as it is.

    `is_batch` says that every array of `data` counts examples on its first axis.
    """

    def __init__(self, forward: Forward, params: Params, data: PyTree, is_batch: bool) -> None:
        self.paths = leaf_paths(params)
        for path, leaf in zip(self.paths, jax.tree.leaves(params), strict=True):
            if not is_array(leaf) and not isinstance(leaf, int | float):
                raise ValueError(
                    f"params must hold only arrays, but {path!r} is {leaf!r}. With Equinox, pass "
                    f"the first part of eqx.partition(model, eqx.is_inexact_array)."
                )

        if {leaf.shape[0] for leaf in arrays_in(data) if leaf.shape} == {0}:
            raise ValueError("The batch is empty: its arrays have no examples.")

        def of_arrays(params: Params, arrays: list[Array]) -> tuple[PyTree, PyTree]:
            return forward(params, _with_arrays(data, arrays))

        program, self.shapes = jax.make_jaxpr(of_arrays, return_shape=True)(params, arrays_in(data))
        self.graph = graph = Graph(program)
        leaves, given = graph.top.inputs[: len(self.paths)], graph.top.inputs[len(self.paths) :]
        self.ends = set(graph.top.outputs[: len(jax.tree.leaves(self.shapes[0]))])
        self.origins = Origins(graph, set(leaves), given if is_batch else [])
        self.gates = Gates(graph, self.origins, self.ends)
        self.uses = uses = Uses(graph, leaves, self.origins, self.gates)
        self.layers, self.unread = find_layers(leaves, self.paths, uses, self.origins, self.gates)

    def results(self, outputs: list[Array]) -> tuple[PyTree, PyTree]:
        return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)

    def in_order_of_use(self) -> list[str]:
        """The paths of the leaves that were read, from input to output."""
        steps = {node: step for step, node in enumerate(self.graph.order)}
        layers = sorted(self.layers.values(), key=lambda layer: steps[layer.uses[0].node])
        return [self.paths[layer.leaf] for layer in layers]
