"""One way to start and to call a model, whether it is Linen's, NNX's, Equinox's or a bare loss."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import flax.errors
import flax.linen as nn
import jax
from jax import Array

from deepgames.network.layer import Pass, Script, random_streams, run_pass
from deepgames.units.trees import Inputs, Outputs, Params, Variables, batch_size

STATE = "state"  # the one collection of an NNX or Equinox model: all that changes but its weights


@runtime_checkable
class Model(Protocol):
    takes_padding: bool  # whether it can keep a batch's padding out of its statistics

    def start(self, key: Array, x: Inputs) -> tuple[Params | None, Variables]:
        """The first weights, if it can make any, and its other collections."""

    def train(
        self,
        params: Params,
        collections: Variables,
        x: Inputs,
        key: Array,
        mask: Array | None,
        script: Script | None,
    ) -> Pass: ...

    def evaluate(self, params: Params, collections: Variables, x: Inputs) -> Outputs: ...


class Linen:
    takes_padding = True

    def __init__(
        self,
        module: nn.Module,
        train_kwargs: Mapping[str, Any],
        eval_kwargs: Mapping[str, Any] | None,
        sown: Sequence[str],
    ) -> None:
        self.module, self.sown = module, sown
        self.train_kwargs, self.eval_kwargs = train_kwargs, eval_kwargs

    def start(self, key: Array, x: Inputs) -> tuple[Params, Variables]:
        variables = dict(self.module.init(random_streams(key), x, **self.train_kwargs))
        return variables.pop("params"), variables

    def train(
        self,
        params: Params,
        collections: Variables,
        x: Inputs,
        key: Array,
        mask: Array | None,
        script: Script | None,
    ) -> Pass:
        return run_pass(
            self.module,
            {"params": params, **collections},
            x,
            key=key,
            script=script,
            mutable=[*collections, *self.sown],
            kwargs=self.train_kwargs,
            mask=mask,
        )

    def evaluate(self, params: Params, collections: Variables, x: Inputs) -> Outputs:
        variables, kwargs = {"params": params, **collections}, self.eval_kwargs or {}
        try:
            return self.module.apply(variables, x, **kwargs)
        except flax.errors.InvalidRngError:
            is_forgotten = self.eval_kwargs is None
        warnings.warn(
            "The model draws random numbers at evaluation. "
            + ("With no eval_kwargs, its dropout is turned off. " if is_forgotten else "")
            + "Whatever it still draws comes from one fixed key. Pass eval_kwargs that turn that "
            "off, such as {'train': False}.",
            stacklevel=3,
        )

        def without_dropout(call: Any, args: Any, given: Any, context: Any) -> Any:
            drops = isinstance(context.module, nn.Dropout | nn.MultiHeadDotProductAttention)
            if is_forgotten and drops and context.method_name == "__call__":
                object.__setattr__(context.module, "deterministic", None)  # or it is given twice
                args = args[:1] if isinstance(context.module, nn.Dropout) else args
                given = given | {"deterministic": True}
            return call(*args, **given)

        with nn.intercept_methods(without_dropout):
            return run_pass(self.module, variables, x, kwargs=kwargs).outputs


def _refuse_padding(mask: Array | None, library: str) -> None:
    if mask is not None:
        raise ValueError(
            f"Padding would enter this {library} model's batch statistics. Give it whole batches, "
            f"with no mask."
        )


class Nnx:
    """The module is never changed. It trains in the mode that it is in, with its own `Rngs`."""

    def __init__(
        self, module: Any, train_kwargs: Mapping[str, Any], eval_kwargs: Mapping[str, Any] | None
    ) -> None:
        self.nnx = nnx = sys.modules["flax.nnx"]
        self.train_kwargs, self.eval_kwargs = train_kwargs, eval_kwargs or {}
        self.graph, self.params, self.rest = nnx.split(nnx.clone(module), nnx.Param, ...)
        self.takes_padding = not jax.tree.leaves(nnx.filter_state(self.rest, nnx.BatchStat))

    def start(self, key: Array, x: Inputs) -> tuple[Params, Variables]:
        return self.params, {STATE: self.rest} if jax.tree.leaves(self.rest) else {}

    def _module(self, params: Params, collections: Variables) -> Any:
        return self.nnx.merge(self.graph, params, collections.get(STATE, self.rest), copy=True)

    def train(
        self,
        params: Params,
        collections: Variables,
        x: Inputs,
        key: Array,
        mask: Array | None,
        script: Script | None,
    ) -> Pass:
        if not self.takes_padding:
            _refuse_padding(mask, "NNX")
        outputs = (module := self._module(params, collections))(x, **self.train_kwargs)
        kept = {path for path, _ in self.nnx.to_flat_state(self.rest)}
        if sown := self.nnx.to_flat_state(
            self.nnx.state(
                module, lambda at, v: at not in kept and not isinstance(v, self.nnx.Param)
            )
        ):
            warnings.warn(
                f"The model sows {sown.paths[0]}, which the game ignores. To add a loss of the "
                f"model's own, write the whole loss for Game.from_loss.",
                stacklevel=1,
            )
        after = self.nnx.state(module, lambda path, _: path in kept)
        return Pass(outputs, {}, {STATE: after} if collections else {})

    def evaluate(self, params: Params, collections: Variables, x: Inputs) -> Outputs:
        (module := self._module(params, collections)).eval()
        return module(x, **self.eval_kwargs)


class Equinox:
    """As is usual in Equinox, the module takes one example, and perhaps a `state` and a `key`.

    It may come in a pair with its state, as `make_with_state` gives them.
    """

    def __init__(
        self, module: Any, train_kwargs: Mapping[str, Any], eval_kwargs: Mapping[str, Any] | None
    ) -> None:
        self.eqx = eqx = sys.modules["equinox"]
        self.train_kwargs, self.eval_kwargs = train_kwargs, eval_kwargs or {}
        module, self.state = module if isinstance(module, tuple) else (module, None)
        self.takes_key = "key" in inspect.signature(module.__call__).parameters
        self.indices = self._parts(module, eqx.nn.StateIndex)
        self.axis = next((norm.axis_name for norm in self._parts(module, eqx.nn.BatchNorm)), None)
        self.takes_padding = self.axis is None
        if self.indices and self.state is None:
            # This names each part of the state by its place, so that it is the same in every build.
            with contextlib.suppress(ValueError):  # it was taken out, and comes in `collections`
                module, self.state = eqx.nn.make_with_state(lambda: module)()
        self.params, self.static = eqx.partition(module, eqx.is_inexact_array)

    @staticmethod
    def _parts(module: Any, kind: type) -> list[Any]:
        nodes = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, kind))
        return [node for node in nodes if isinstance(node, kind)]

    def start(self, key: Array, x: Inputs) -> tuple[Params, Variables]:
        return self.params, {} if self.state is None else {STATE: self.state}

    def _call(
        self, module: Any, collections: Variables, x: Inputs, key: Array | None, kwargs: Any
    ) -> Pass:
        if self.indices and STATE not in collections:
            raise ValueError(
                f"This model has state. Give it to init, as collections={{{STATE!r}: state}}."
            )
        # A copy, since Equinox spoils a `State` once a module has updated it.
        state = [jax.tree.map(lambda leaf: leaf, collections[STATE])] if self.indices else []
        drawn = (
            {"key": jax.random.split(key, batch_size(x))}
            if self.takes_key and key is not None
            else {}
        )

        def one(x: Inputs, drawn: Any) -> Any:
            unkeyed = {"key": None} if self.takes_key else {}
            result = module(x, *state, **unkeyed | drawn | kwargs)
            return result if state else (result, None)

        outputs, after = jax.vmap(one, out_axes=(0, None), axis_name=self.axis)(x, drawn)
        return Pass(outputs, {}, {STATE: after} if state else {})

    def train(
        self,
        params: Params,
        collections: Variables,
        x: Inputs,
        key: Array,
        mask: Array | None,
        script: Script | None,
    ) -> Pass:
        if not self.takes_padding:
            _refuse_padding(mask, "Equinox")
        return self._call(
            self.eqx.combine(params, self.static), collections, x, key, self.train_kwargs
        )

    def evaluate(self, params: Params, collections: Variables, x: Inputs) -> Outputs:
        module = self.eqx.nn.inference_mode(self.eqx.combine(params, self.static))
        return self._call(module, collections, x, None, self.eval_kwargs).outputs


class BareLoss:
    """Its one output is the loss, and its input is the whole batch."""

    takes_padding = False
    WHY = "a game made by from_loss cannot tell the model's outputs from the error"

    def __init__(self, loss: Callable[[Params, Inputs, Array], Outputs]) -> None:
        self.loss = loss

    def start(self, key: Array, x: Inputs) -> tuple[Params | None, Variables]:
        return None, {}

    def train(
        self,
        params: Params,
        collections: Variables,
        x: Inputs,
        key: Array,
        mask: Array | None,
        script: Script | None,
    ) -> Pass:
        return Pass(self.loss(params, x, key), {}, {})

    def evaluate(self, params: Params, collections: Variables, x: Inputs) -> Outputs:
        raise ValueError(f"There is nothing to apply: {self.WHY}. Call your model on state.params.")


def as_model(
    model: Any,
    train_kwargs: Mapping[str, Any],
    eval_kwargs: Mapping[str, Any] | None,
    sown: Sequence[str],
) -> Model:
    """NNX and Equinox are not imported here: a module of theirs comes with its library loaded."""
    if isinstance(model, Model) and not callable(model):  # an adapter already
        return model
    if isinstance(model, nn.Module):
        return Linen(model, train_kwargs, eval_kwargs, sown)
    if sown:
        raise ValueError("sown_losses names Linen's collections. Else, use Game.from_loss.")
    adapters: dict[str, Callable[..., Model]] = {"flax.nnx": Nnx, "equinox": Equinox}
    for library, adapter in adapters.items():
        module = model[0] if isinstance(model, tuple) and library == "equinox" else model
        if isinstance(module, getattr(sys.modules.get(library), "Module", ())):
            return adapter(model, train_kwargs, eval_kwargs)
    raise ValueError(
        f"Game takes a Linen, NNX or Equinox module, but got {type(model).__name__}. For a plain "
        f"function, use Game.from_loss."
    )
