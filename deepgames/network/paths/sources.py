"""A frozen network as a linear function of its sources: inputs, biases and gates' offsets."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from deepgames.network.affinity import Signal
from deepgames.network.frozen import Frozen, frozen_pass
from deepgames.network.passes import script_of
from deepgames.units.layout import roster
from deepgames.units.trees import Outputs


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
