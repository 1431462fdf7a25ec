"""The precision that a run's network multiplies in, which is not the same on every device."""

import jax

from deepgames.lab.config.schema import TrainConfig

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
