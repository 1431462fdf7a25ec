"""From the `network` section of a config to a Linen module."""

import collections
from collections.abc import Sequence
from typing import Any

import flax.linen as nn

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import LayerConfig
from deepgames.network.architecture import INPUT, Network, Wiring
from deepgames.network.zanni import Gate
from deepgames.units.checks import unknown

_INITIALISERS = {
    "lecun": nn.initializers.lecun_normal(),
    "he": nn.initializers.he_normal(),
    "glorot": nn.initializers.glorot_uniform(),
    "zeros": nn.initializers.zeros_init(),
}


def with_names(layers: Sequence[LayerConfig]) -> list[LayerConfig]:
    """Unnamed layers become dense1, dense2, conv1 and so on."""
    counts: collections.Counter[str] = collections.Counter()
    named: dict[str, LayerConfig] = {}
    for index, layer in enumerate(layers):
        counts[layer.kind] += 1
        name = layer.name or f"{layer.kind}{counts[layer.kind]}"
        if name in named or name == INPUT:
            raise BadInput(f"network.{index}.name: {name!r} is taken. Choose another.")
        named[name] = layer.model_copy(update={"name": name})
    return list(named.values())


def _gate(entry: str | dict[str, Any], key: str, catalogue: Catalogue, rounds: int) -> Gate:
    """`relu`, `{dropout: 0.5}` for the first argument, or `{max_pool: {window: 3, stride: 2}}`."""
    entry = {entry: {}} if isinstance(entry, str) else entry
    if len(entry) != 1:
        raise BadInput(
            f"{key}: write a gate as relu, {{dropout: 0.5}} or {{NAME: {{KEY: VALUE}}}}."
        )
    ((name, arguments),) = entry.items()
    if not isinstance(arguments, dict):
        with blame(key):
            first = next(iter(catalogue.parameters("gate", name)), None)
        if first is None:
            raise BadInput(f"{key}: {name} takes no argument. Write just {name}.")
        arguments = {first: arguments}
    return catalogue.call("gate", name, arguments, key, rounds=rounds)


def _affine(layer: LayerConfig, outputs: int, space_axes: int) -> nn.Module | None:
    if not layer.has_units:
        return None
    width = layer.dense or layer.conv
    common: dict[str, Any] = {
        "features": outputs if width == "outputs" else width,
        "use_bias": layer.bias,
        "bias_init": nn.initializers.constant(layer.init_bias),
        "kernel_init": lambda *args: layer.init_scale * _INITIALISERS[layer.init](*args),
    }
    if layer.dense:
        return nn.Dense(**common)
    kernel = layer.kernel if isinstance(layer.kernel, list) else [layer.kernel or 1] * space_axes
    stride = layer.stride if isinstance(layer.stride, list) else [layer.stride or 1] * len(kernel)
    if not len(kernel) == len(stride) == space_axes or not space_axes:
        raise BadInput(
            f"Layer {layer.name!r}: a kernel of shape {tuple(kernel)} with strides {tuple(stride)} "
            f"does not fit data with {space_axes} axes of space before the channels."
        )
    padding = layer.padding if isinstance(layer.padding, int) else (layer.padding or "same").upper()
    return nn.Conv(kernel_size=tuple(kernel), strides=tuple(stride), padding=padding, **common)


def _check_wiring(nodes: dict[str, Wiring], outputs: list[str]) -> None:
    uses = collections.Counter(n for node in nodes.values() for n in (*node.sources, node.plus))
    uses.update(outputs)
    for index, (name, node) in enumerate(nodes.items()):
        if not uses[name]:
            raise BadInput(f"network.{index}: nothing uses {name!r}. Use it, or set output: true.")
        only = nodes.get(node.sources[0]) if len(node.sources) == 1 and not node.plus else None
        if node.affine is None and only and only.affine is not None and uses[only.name] == 1:
            raise BadInput(
                f"network.{index}: these gates act on the units of {only.name!r}. List them in "
                f"that layer's gates, so that its alarm counts them."
            )
    if all(node.affine is None for node in nodes.values()):
        raise BadInput("network: there are no players. Add a dense or conv layer.")


def build_network(
    layers: Sequence[LayerConfig], outputs: int, space_axes: int, catalogue: Catalogue, rounds: int
) -> Network:
    nodes: dict[str, Wiring] = {}
    for index, layer in enumerate(layers):
        earlier, key = [INPUT, *nodes], f"network.{index}"
        sources = tuple(layer.sum or layer.concat or layer.source or earlier[-1:])
        for source in filter(None, (*sources, layer.plus)):
            if source not in earlier:
                raise BadInput(f"{key}: {unknown('earlier layer', source, earlier)}")
        gates = [_gate(g, f"{key}.gates.{i}", catalogue, rounds) for i, g in enumerate(layer.gates)]
        affine, name = _affine(layer, outputs, space_axes), str(layer.name)
        nodes[name] = Wiring(name, sources, affine, tuple(gates), bool(layer.sum), layer.plus)
    marked = [str(layer.name) for layer in layers if layer.output] or list(nodes)[-1:]
    _check_wiring(nodes, marked)
    return Network(tuple(nodes.values()), tuple(marked))
