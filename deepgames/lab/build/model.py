"""From a config's `model` to a module of any library, how to call it, and in what precision."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import Call, TrainConfig
from deepgames.network.models import Model

# The usual names of the flag that a module is called with, and its value in training.
_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
RANDOM = frozenset(["key", "rngs"])  # the arguments by which a model's function takes the seed


def build_model(
    choice: Call, facts: Mapping[str, Any], key: Array, catalogue: Catalogue, rounds: int
) -> Any:
    """Its function is given those of the `facts`, and of `key` and `rngs`, that it names."""
    takes, offers = catalogue.parameters("model", choice.name, "model"), {**facts, "key": key}
    if "rngs" in takes and "flax.nnx" in sys.modules:
        offers["rngs"] = sys.modules["flax.nnx"].Rngs(key)
    if facts.get("dtype") == jnp.bfloat16 and "dtype" not in takes:
        raise BadInput(f"train.precision: for bfloat16, {choice.name} must take a `dtype`.")
    return catalogue.call(
        "model", choice.name, choice.arguments, "model", rounds=rounds, offers=offers
    )


def mode_flags(model: Any, is_training: bool) -> dict[str, bool]:
    """The keywords that put a module in training or evaluation mode, if it has the usual ones."""
    takes = inspect.signature(type(model).__call__).parameters if callable(model) else {}
    return {
        name: in_training == is_training
        for name, in_training in _FLAGS.items()
        # An NNX module's own `eval` sets those of its parts.
        if name in takes and (isinstance(model, nn.Module) or in_training)
    }


class AtPrecision:
    """A model whose matrix products have one precision, whatever its caller has set."""

    def __init__(self, adapter: Model, precision: str) -> None:
        self.start, self.takes_padding = adapter.start, adapter.takes_padding
        self.train = jax.default_matmul_precision(precision)(adapter.train)
        self.evaluate = jax.default_matmul_precision(precision)(adapter.evaluate)


_SETTINGS = {"float32": "highest", "tensorfloat32": "high", "bfloat16": "default"}
# What JAX's settings mean for float32 arrays. A CPU has only full float32.
_MEANINGS = {
    "gpu": {"highest": "float32", "high": "tensorfloat32", "default": "tensorfloat32"},
    "tpu": {"highest": "float32", "high": "three passes of bfloat16", "default": "bfloat16"},
}


def matmul_precision(train: TrainConfig) -> str:
    """The setting for the network's own products. Given there, no later context can change it."""
    # A CPU gains nothing from "highest", which can slow it down.
    if jax.default_backend() == "cpu":
        return "default"
    asked = jax.default_matmul_precision.value if train.precision is None else train.precision
    return _SETTINGS.get(asked, asked or "default")


def precision_that_runs(train: TrainConfig) -> str:
    if train.precision == "bfloat16":
        return "bfloat16"
    if jax.default_backend() == "cpu":
        return "float32"
    setting = matmul_precision(train)
    return _MEANINGS.get(jax.default_backend(), {}).get(setting, setting)
