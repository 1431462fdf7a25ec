"""Gates, to be listed in a `Layer`. Each is a zanni."""

from deepgames.network.gates.chance import dropconnect, dropout
from deepgames.network.gates.pools import avg_pool, max_pool, maxout
from deepgames.network.gates.rectifiers import leaky_relu, noisy_relu, relu
from deepgames.network.gates.tangents import gelu, sigmoid, smooth, softmax, softplus, tanh

__all__ = [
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
]
