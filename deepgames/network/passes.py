"""One forward pass of any Linen model, with what its layers did."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from deepgames.network.layer import GATE_STREAM, RECORD, SCRIPT, Call, Cue, Moves, in_training
from deepgames.units.trees import Inputs, Outputs, Variables

Calls = dict[str, tuple[Call, ...]]
Script = Mapping[str, Sequence[Cue]]


class Pass(NamedTuple):
    outputs: Outputs
    calls: Calls
    collections: Variables  # those that were mutable, afterwards


def script_of(
    moves: Mapping[str, Sequence[Moves]] | None, spell_out: bool = False
) -> dict[str, list[Cue]]:
    """A script tells each call of a layer what to do otherwise. This one has it play `moves`."""
    return {
        name: [Cue(played, spell_out=spell_out) for played in calls]
        for name, calls in (moves or {}).items()
    }


def random_streams(key: Array | None) -> dict[str, Array]:
    """Linen draws any stream that it is not given from "params". With no key, gates are off."""
    if key is None:
        return {"params": jax.random.key(0)}
    names = ("params", "dropout", GATE_STREAM)
    return {name: jax.random.fold_in(key, index) for index, name in enumerate(names)}


def _watch_batch_norm(mask: Array | None, per_example: str | None) -> AbstractContextManager[None]:
    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if isinstance(module, nn.BatchNorm) and context.method_name == "__call__":
            asked = kwargs.get("use_running_average", args[1] if len(args) > 1 else None)
            if not (module.use_running_average if asked is None else asked):
                if per_example:
                    raise ValueError(
                        f"Layer {'/'.join(module.path)!r} is batch normalisation in training "
                        f"mode. It mixes examples, so {per_example} would be wrong. Use its "
                        f"running averages, or a normalisation that treats examples apart."
                    )
                if mask is not None:  # padding must stay out of the statistics
                    real = jnp.expand_dims(mask, range(1, args[0].ndim))
                    real = real if kwargs.get("mask") is None else real & kwargs["mask"]
                    kwargs = kwargs | {"mask": jnp.broadcast_to(real, args[0].shape)}
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)


def run_pass(
    model: nn.Module,
    variables: Mapping[str, Any],
    x: Inputs,
    *,
    key: Array | None = None,
    script: Script | None = None,
    mutable: Sequence[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    mask: Array | None = None,
    per_example: str | None = None,
) -> Pass:
    """`per_example` names a quantity that the caller needs examples kept apart for."""
    if script:
        flat = {(*filter(None, name.split("/")), "cues"): tuple(c) for name, c in script.items()}
        variables = {**variables, SCRIPT: traverse_util.unflatten_dict(flat)}
    with _watch_batch_norm(mask, per_example), in_training(key is not None):
        outputs, after = model.apply(
            variables, x, rngs=random_streams(key), mutable=[RECORD, *mutable], **(kwargs or {})
        )
    collections = dict(after)
    record = traverse_util.flatten_dict(collections.pop(RECORD, {}))
    return Pass(
        outputs, {"/".join(path[:-1]): calls for path, calls in record.items()}, collections
    )
