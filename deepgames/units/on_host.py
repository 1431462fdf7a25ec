"""A layer's matrix of weights in NumPy, for code that must not compile anything for each layer."""

from collections.abc import Sequence

import jax
import numpy as np

from deepgames.units.layout import LayerEntry
from deepgames.units.trees import Params


def matrix_of(layer: LayerEntry, tree: Params) -> np.ndarray:
    """As `layer.to_matrix`, from the whole `tree`."""
    values = jax.tree.leaves(tree)
    return np.concatenate(
        [
            np.asarray(values[leaf.index]).transpose(leaf.order).reshape(leaf.rows, leaf.units)
            for leaf in layer.leaves
        ]
    )


def with_units(
    layer: LayerEntry, tree: Params, units: Sequence[int] | np.ndarray, columns: np.ndarray
) -> Params:
    """`tree`, with `columns` for the weights of some of the layer's `units`."""
    (values, structure), matrix = jax.tree.flatten(tree), matrix_of(layer, tree)
    matrix[:, units] = columns
    for leaf, cut in zip(layer.leaves, layer.cuts, strict=True):
        block = matrix[cut].reshape([leaf.shape[axis] for axis in leaf.order])
        values[leaf.index] = block.transpose(np.argsort(leaf.order)).astype(leaf.dtype)
    return jax.tree.unflatten(structure, values)
