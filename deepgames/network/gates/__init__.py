"""Gates, to be listed in a `Layer`. Each is a zanni."""

from deepgames.network.gates.chance import dropconnect, dropout
from deepgames.network.gates.monitored import (
    adaptive_maxout,
    adaptive_relu,
    wake_block,
    wake_subset,
)
from deepgames.network.gates.pools import avg_pool, max_pool, maxout
from deepgames.network.gates.rectifiers import leaky_relu, noisy_relu, relu
from deepgames.network.gates.tangents import gelu, sigmoid, smooth, softmax, softplus, tanh

__all__ = [
    "adaptive_maxout",
    "adaptive_relu",
    "avg_pool",
    "dropconnect",
    "dropout",
    "gelu",
    "leaky_relu",
    "max_pool",
    "maxout",
    "noisy_relu",
    "relu",
    "sigmoid",
    "smooth",
    "softmax",
    "softplus",
    "tanh",
    "wake_block",
    "wake_subset",
]
