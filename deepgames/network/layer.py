"""The thin layer that ties a Flax affine module to its gates, and a model's pass through them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from deepgames._xla.windows import convolution_by, patches_are_faster
from deepgames.monitors.interface import Context
from deepgames.network.gates.chance import DropConnect, Dropout
from deepgames.network.gates.monitored import Decision, Monitored
from deepgames.network.gates.rectifiers import NoisyRectifier
from deepgames.network.zanni import OWN_GATE, Gate, Move
from deepgames.units.trees import Inputs, Outputs, Variables

GATE_STREAM = "gates"  # random gates are on exactly when the model is given this stream
SCRIPT, RECORD = "zanni_script", "zanni_record"  # Linen collections, into and out of a pass

MONITORS = "monitors"  # the collection of Sleep Monitors' states

Moves = tuple[Move | None, ...]
_IS_TRAINING = contextvars.ContextVar("is_training", default=False)


@contextlib.contextmanager
def in_training(is_training: bool) -> Iterator[None]:
    """Tells layers inside `nn.scan` or `nn.vmap`, which pass on only the streams that they list."""
    token = _IS_TRAINING.set(is_training)
    try:
        yield
    finally:
        _IS_TRAINING.reset(token)


def monitor_slot(gate: int) -> str:
    return f"gate{gate}"


class Override(NamedTuple):
    """One monitor of one gate follows `policy` in place of its own choice."""

    gate: int
    monitor: Array
    policy: Callable[[Context], Array]


class Cue(NamedTuple):
    """What one call of a layer is told to do otherwise."""

    moves: Moves | None = None  # played in place of the best responses
    nudge: Array | None = None  # added to the pre-activations, to find the slope in them
    spell_out: bool = False  # name the components and show every edge, for `paths`
    override: Override | None = None


class Call(NamedTuple):
    """What happened in one call of a layer."""

    preactivations: Array
    moves: Moves
    decisions: dict[int, Decision]  # by the place of each monitored gate


def _is_plain_convolution(affine: nn.Module | None) -> bool:
    return (
        type(affine) is nn.Conv
        and affine.feature_group_count == 1
        and np.all(np.asarray(affine.input_dilation or 1) == 1).item()
        and affine.conv_general_dilated is affine.conv_general_dilated_cls is None
    )


class Layer(nn.Module):
    """A Flax affine module with the gates on its units, so that those gates are players too.

    Its `kernel` and `bias` sit directly under the layer's name. Call it with its inputs, and
    optionally with `plus`, values that are added before the gates as in a residual block.

    Args:
        affine: a module such as `nn.Dense` or `nn.Conv`. With None, the gates act on values that
            are no unit's own, such as the network's input or a sum of other layers' outputs.
        gates: gates from `dg.gates`, applied in order.

    >>> from deepgames import gates
    >>> layer = Layer(nn.Dense(3), [gates.relu(), gates.dropout(0.5)])
    >>> sorted(layer.init(jax.random.key(0), jnp.ones((1, 2)))["params"])
    ['bias', 'kernel']
    """

    affine: nn.Module | None
    gates: Sequence[Gate] = ()

    @nn.compact
    def __call__(self, x: Array, plus: Array | None = None) -> Array:
        try:
            return self._play(jnp.asarray(x), plus)
        except ValueError as error:
            raise ValueError(f"Layer {'/'.join(self.path)!r}: {error}") from error
        except nn.module.errors.ScopeParamShapeError as error:
            kernel = jax.tree.leaves(self.get_variable("params", "kernel"))[0]
            raise ValueError(
                f"Layer {'/'.join(self.path)!r}: a kernel of shape {kernel.shape} does not fit "
                f"inputs of shape {x.shape} and this layer's width."
            ) from error

    @nn.nowrap
    def _play(self, x: Array, plus: Array | None) -> Array:
        for gate in self.gates:
            if not isinstance(gate, Gate):
                raise ValueError(
                    f"{gate!r} is not a gate. Call one of dg.gates, as in dg.gates.relu(). "
                    f"{OWN_GATE}"
                )
        call = len(self.get_variable(RECORD, "calls", ()))
        script = self.get_variable(SCRIPT, "cues", ())
        cue = script[call] if script else Cue()
        moves: dict[int, Move | None] = {}
        decisions: dict[int, Decision] = {}

        def move_of(index: int, values: Array) -> Move | None:
            if cue.moves is not None:
                return moves.setdefault(index, cue.moves[index])
            key = self._key(self.gates[index])
            gate, values = self.gates[index], jax.lax.stop_gradient(values)
            if isinstance(gate, Monitored):
                moves[index], decisions[index] = self._consult(gate, index, seen, values, key, cue)
            else:
                moves[index] = gate.respond(values, key)
            return moves[index]

        z, seen = self._preactivations(x, move_of, cue.spell_out)
        if plus is not None and plus.shape != z.shape:
            raise ValueError(f"cannot add values of shape {plus.shape} to its own, {z.shape}.")
        if cue.spell_out and self.affine is not None:
            z = checkpoint_name(z, f"{call}:{'/'.join(self.path)}")
        z = z if plus is None else z + plus
        out = z = z if cue.nudge is None else z + cue.nudge
        for index, gate in enumerate(self.gates):
            if not isinstance(gate, DropConnect) and (move := move_of(index, out)) is not None:
                out = gate.play_best(move, out) if cue.moves is None else gate.play(move, out)
        if self.is_mutable_collection(RECORD) and not self.is_initializing():
            self.sow(RECORD, "calls", Call(z, tuple(moves[i] for i in sorted(moves)), decisions))
        return out

    @nn.nowrap
    def _key(self, gate: Gate) -> Array | None:
        if self.has_rng(GATE_STREAM):
            return self.make_rng(GATE_STREAM)
        if _IS_TRAINING.get() and (self.has_rng("dropout") or self.has_rng("params")):
            return self.make_rng("dropout")  # just as `nn.Dropout` would draw it
        if _IS_TRAINING.get() and isinstance(gate, Dropout | NoisyRectifier | Monitored):
            raise ValueError(f"its gate needs a key. Add {GATE_STREAM!r}: True to split_rngs.")
        return None

    @nn.nowrap
    def _consult(
        self, gate: Monitored, index: int, inputs: Array, z: Array, key: Array | None, cue: Cue
    ) -> tuple[Move, Decision]:
        params: list[Array | None] = [
            self.get_variable("params", role) for role in ("kernel", "bias")
        ]
        rows = [leaf.reshape(-1, leaf.shape[-1]) for leaf in jax.tree.leaves(params)]
        weights = jnp.concatenate(rows or [jnp.zeros((0, z.shape[-1]))])
        context = jax.lax.stop_gradient(gate.contexts(inputs, z, weights))
        if self.is_initializing():
            self.put_variable(MONITORS, monitor_slot(index), gate.start(context, z.shape[-1]))
        if not self.has_variable(MONITORS, monitor_slot(index)):
            raise ValueError("its monitors have no state. Pass the collection 'monitors' too.")
        choice = gate.choose(self.get_variable(MONITORS, monitor_slot(index)), context, key)
        if (override := cue.override) is not None and override.gate == index:
            arms = jax.vmap(override.policy)(
                jax.tree.map(lambda v: v[:, override.monitor], context)
            )
            choice = choice._replace(arm=choice.arm.at[:, override.monitor].set(arms))
        return gate.carry_out(context, choice, z)

    @nn.nowrap
    def _preactivations(
        self, x: Array, move_of: Callable[[int, Array], Move | None], spell_out: bool
    ) -> tuple[Array, Array]:
        """With what each component sees: a convolution's patches, or else the inputs."""
        on_edges = [i for i, gate in enumerate(self.gates) if isinstance(gate, DropConnect)]
        affine = self.affine
        is_dense, is_conv = type(affine) is nn.Dense, _is_plain_convolution(affine)
        if len(on_edges) > (is_dense or is_conv):
            raise ValueError("dropconnect goes, once, on an nn.Dense or an ungrouped nn.Conv.")
        if affine is None:
            return x, x
        if isinstance(affine, nn.Conv) and x.ndim < np.size(affine.kernel_size) + 2:
            raise ValueError(
                f"a kernel of shape {affine.kernel_size} needs inputs of shape "
                f"[batch, *space, channels] with as many axes of space, but got shape {x.shape}."
            )

        seen = [x]

        def product(inputs: Array, kernel: Array, *_: Any, **__: Any) -> Array:
            seen.append(inputs)
            edges = jnp.broadcast_to(kernel, (len(inputs), *kernel.shape))
            move = move_of(on_edges[0], edges) if on_edges else None
            if move is None:
                return jnp.matmul(inputs, kernel, precision=affine.precision)
            if not spell_out:
                weights = move.slope * kernel
                return jnp.einsum("b...i,biu->b...u", inputs, weights, precision=affine.precision)
            slope = jnp.expand_dims(move.slope, range(1, inputs.ndim - 1))
            # The `where` blocks a path in a count. It is not marked as a gate, as `weigh` would do,
            # since a dropped edge puts no unit to sleep.
            carried = slope * jnp.where(slope != 0, inputs[..., None], 0)
            return jnp.einsum("...iu,iu->...u", carried, kernel, precision=affine.precision)

        hooks: dict[str, Any] = {}
        if is_dense and on_edges:
            hooks["dot_general"] = product
        is_monitored = any(isinstance(gate, Monitored) for gate in self.gates)
        if is_conv and (on_edges or spell_out or is_monitored or patches_are_faster()):
            hooks["conv_general_dilated"] = convolution_by(product)
        return affine.clone(parent=self.scope, name=None, **hooks)(x), seen[-1]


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
