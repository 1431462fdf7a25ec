"""A network given as a list of nodes: any directed acyclic graph of layers."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from deepgames.network.layer import Layer
from deepgames.network.zanni import Gate

INPUT = "input"


@dataclasses.dataclass(frozen=True)
class Wiring:
    """Joins its sources, applies `affine` if it has one, adds `plus`, and then its gates."""

    name: str
    sources: tuple[str, ...]
    affine: nn.Module | None = None
    gates: tuple[Gate, ...] = ()
    summed: bool = False  # sources are otherwise concatenated
    plus: str | None = None


def _flat(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _join(node: Wiring, values: list[Array]) -> Array:
    values = [_flat(v) for v in values] if isinstance(node.affine, nn.Dense) else values
    if len(values) == 1:
        return values[0]
    if len({v.shape if node.summed else v.shape[:-1] for v in values}) > 1:
        shapes = " and ".join(f"{n!r} {v.shape}" for n, v in zip(node.sources, values, strict=True))
        verb = "sum" if node.summed else "concatenate"
        raise ValueError(f"Layer {node.name!r}: cannot {verb} {shapes}.")
    return sum(values[1:], values[0]) if node.summed else jnp.concatenate(values, axis=-1)


class Network(nn.Module):
    """Its output is the nodes named in `outputs`, flattened and side by side."""

    nodes: Sequence[Wiring]
    outputs: Sequence[str]
    dtype: DTypeLike | None = None  # in which to compute; parameters and outputs keep their own
    precision: str | None = None  # of the layers' matrix products

    @nn.compact
    def __call__(self, x: Array) -> Array:
        values = {INPUT: x if self.dtype is None else x.astype(self.dtype)}
        for node in self.nodes:
            joined = _join(node, [values[source] for source in node.sources])
            affine = node.affine and node.affine.clone(dtype=self.dtype, precision=self.precision)
            layer = Layer(affine, node.gates, name=node.name)
            values[node.name] = layer(joined, None if node.plus is None else values[node.plus])
        outputs = jnp.concatenate([_flat(values[name]) for name in self.outputs], axis=-1)
        return outputs if self.dtype is None else outputs.astype(x.dtype)
