"""A network with its zannis' moves recorded and held."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.core import FrozenDict
from jax import Array

from deepgames.network.affinity import require_affine
from deepgames.network.layer import Cue, Moves
from deepgames.network.passes import Pass, run_pass
from deepgames.units.checks import is_traced, unknown

_PER_EXAMPLE = "zannis' moves and path sums"


class Frozen(struct.PyTreeNode):
    """A network on a batch `x`, affine in each layer's weights. It is a pytree.

    `moves[layer][call][gate]` is a `Move`, or None for a random gate that sat out. Use
    `replace(moves=...)` or `replace(params=...)` to have anybody deviate.
    """

    params: Any
    x: Any
    moves: dict[str, tuple[Moves, ...]]
    collections: dict[str, Any]
    key: Array | None
    model: nn.Module = struct.field(pytree_node=False)
    kwargs: Mapping[str, Any] = struct.field(pytree_node=False)

    def outputs(self, params: Any = None) -> Any:
        """The outputs at any weights, by default its own. No gate opens or shuts."""
        return self.replace(params=self.params if params is None else params)._run().outputs

    def best_responses(self) -> dict[str, tuple[Moves, ...]]:
        """The tangents at the true network's pre-activations, for the weights in `params`."""
        calls = self.replace(moves={})._run().calls
        return {name: tuple(call.moves for call in made) for name, made in calls.items()}

    def _script(self, spell_out: bool = False) -> dict[str, list[Cue]]:
        return {
            name: [Cue(moves, spell_out=spell_out) for moves in calls]
            for name, calls in self.moves.items()
        }

    def _run(self, script: Mapping[str, list[Cue]] | None = None) -> Pass:
        return run_pass(
            self.model,
            {"params": self.params, **self.collections},
            self.x,
            key=self.key,
            script=script or self._script(),
            kwargs=self.kwargs,
            per_example=_PER_EXAMPLE,
        )

    def _require_layer(self, layer: str) -> None:
        if layer not in self.moves:
            raise ValueError(unknown("dg.Layer", layer, self.moves))


def _refuse_mixing(frozen: Frozen) -> None:
    """Replace the first example by the last: if the others notice, examples are mixed."""
    changed = jax.tree.map(lambda values: values.at[0].set(2 * values[-1]), frozen.x)
    before, after = frozen.outputs(), frozen.replace(x=changed).outputs()
    for one, other in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        if not is_traced(one) and not jnp.array_equal(one[1:], other[1:], equal_nan=True):
            raise ValueError(f"This model mixes examples, so {_PER_EXAMPLE} would be wrong.")


def freeze(
    model: nn.Module,
    params: Any,
    x: Any,
    *,
    key: Array | None = None,
    collections: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Frozen:
    """Record every zanni's best response on the batch `x`. Random gates are on if given a `key`.

    The model's nonlinearities must all be gates of `Layer`s; otherwise it is refused.

    >>> import deepgames as dg
    >>> layer = dg.Layer(nn.Dense(1, use_bias=False), [dg.gates.relu()])
    >>> frozen = freeze(layer, {"kernel": jnp.array([[2.0]])}, jnp.array([[1.0], [-1.0]]))
    >>> frozen.outputs({"kernel": jnp.array([[-3.0]])}).ravel().tolist()
    [-3.0, 0.0]
    """
    x = jax.tree.map(jnp.asarray, x)
    frozen = Frozen(params, x, {}, dict(collections or {}), key, model, FrozenDict(kwargs or {}))
    frozen = frozen.replace(moves=frozen.best_responses())
    require_affine(lambda x: frozen.replace(x=x)._run(frozen._script(True)).outputs, x)
    if not is_traced(frozen):
        _refuse_mixing(frozen)
    return frozen
