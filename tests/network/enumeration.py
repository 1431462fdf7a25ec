"""The oracle for path sums: one example's network as an explicit graph, walked path by path.

It decides every gate itself, from sums of paths. Only the random gates' draws are given to it.
An input or a bias of 0 starts a path, an offset of 0 does not, and an edge of weight 0 is an edge.
"""

import math

import numpy as np


def _sigmoid(z):
    return 1 / (1 + np.exp(-z))


def _gelu(z):
    c = math.sqrt(2 / math.pi)
    t = np.tanh(c * (z + 0.044715 * z**3))
    return z * (1 + t) / 2, np.diag((1 + t) / 2 + z * (1 - t**2) * c * (1 + 0.134145 * z**2) / 2)


def _softmax(z):
    p = np.exp(z) / np.exp(z).sum()
    return p, np.diag(p) - np.outer(p, p)


# A vector's value and Jacobian.
SMOOTH = {
    "sigmoid": lambda z: (_sigmoid(z), np.diag(_sigmoid(z) * _sigmoid(-z))),
    "tanh": lambda z: (np.tanh(z), np.diag(np.cosh(z) ** -2)),
    "softplus": lambda z: (np.logaddexp(0, z), np.diag(_sigmoid(z))),
    "gelu": _gelu,
    "softmax": _softmax,
}


class Vertex:
    def __init__(self, edges=(), source=None, label=None):
        self.edges, self.source, self.label = list(edges), source, label
        self.value = math.fsum([source or 0, *(w * v.value for v, w in self.edges)])


def walks(vertex, weight=1.0, route=()):
    """Every path that ends at `vertex`: its first vertex, its edges' product, and its labels."""
    route = route if vertex.label is None else (vertex.label, *route)
    yield vertex, weight, route
    for parent, edge in vertex.edges:
        yield from walks(parent, weight * edge, route)


def paths_to(vertex):
    """Those that start at a source, as (weight, labels)."""
    return [(w * v.source, route) for v, w, route in walks(vertex) if v.source is not None]


def _grid(shape, make):
    grid = np.empty(shape, object)
    for at in np.ndindex(*shape):
        grid[at] = make(at)
    return grid


def _sum(grids):
    return _grid(grids[0].shape, lambda at: Vertex((grid[at], 1) for grid in grids))


def _windows(space, size, stride, padding):
    """The output's shape, and for a position its (place in the window, position in the input)."""
    if padding == "same":
        shape = [-(-n // stride) for n in space]
        before = [
            max((m - 1) * stride + size - n, 0) // 2 for m, n in zip(shape, space, strict=True)
        ]
    else:
        shape, before = [(n - size) // stride + 1 for n in space], [0] * len(space)

    def members(position):
        for place, step in enumerate(np.ndindex(*[size] * len(space))):
            at = np.array(position) * stride + step - before
            if np.all((at >= 0) & (at < space)):
                yield place, tuple(at)

    return shape, members


class Graph:
    """`draws[layer][gate]` is this example's (slope, offset) for each random gate."""

    def __init__(self, layers, outputs, params, x, draws):
        self.ties = self.zeros = 0
        self.components, self.awake, self.inputs = {}, {}, {}
        values = {"input": _grid(x.shape, lambda at: Vertex(source=x[at], label=("input", at)))}
        for layer in layers:
            name, given = layer["name"], [values[source] for source in layer["from"]]
            if "units" in layer:
                z = self._affine(layer, given, params, draws)
            else:
                z = _sum(given)
            self.components[name] = z
            out = _sum([z, values[layer["plus"]]]) if "plus" in layer else z
            for index, (gate, *arguments) in enumerate(layer["gates"]):
                out = self._gate(name, gate, arguments, out, draws[name][index])
            values[name] = out
        # A component is awake if a path leads from it to an output, or to the next weights.
        weighed = {*outputs, *(n for layer in layers if "units" in layer for n in layer["from"])}
        for name, z in self.components.items():
            sums = [n["name"] for n in layers if "units" not in n and name in n["from"]]
            ends = [end for n in weighed & {name, *sums} for end in values[n].flat]
            passed = {id(v) for end in ends for v, _, _ in walks(end)}
            self.awake[name] = np.array([id(v) in passed for v in z.flat]).reshape(z.shape)
        self.outputs = [vertex for name in outputs for vertex in values[name].flat]

    def _affine(self, layer, given, params, draws):
        name, units = layer["name"], layer["units"]
        kernel = params[name]["kernel"].reshape(-1, units)
        slopes = np.ones(kernel.shape)
        for index, gate in enumerate(layer["gates"]):
            if gate[0] == "dropconnect":
                slopes = (draws[name][index][0] != 0) / (1 - gate[1])
        if "conv" in layer:
            (x,) = given
            shape, members = _windows(x.shape[:-1], *layer["conv"])
            channels = x.shape[-1]

            def rows(at):
                return [
                    (p * channels + c, x[i][c]) for p, i in members(at) for c in range(channels)
                ]
        else:
            shape = ()

            def rows(at):
                return list(enumerate(vertex for values in given for vertex in values.flat))

        def component(at):
            u = at[-1]
            edges = [(v, kernel[r, u] * slopes[r, u]) for r, v in rows(at[:-1]) if slopes[r, u]]
            if "bias" in params[name]:
                bias = Vertex(source=params[name]["bias"][u], label=(f"{name}/bias", (u,)))
                edges.append((bias, 1))
            return Vertex(edges, label=(name, at))

        return _grid((*shape, units), component)

    def _first_largest(self, group):
        values = [vertex.value for vertex in group]
        self.ties += values.count(max(values)) > 1
        return Vertex([(group[values.index(max(values))], 1)])

    def _gate(self, layer, gate, arguments, z, draw):
        def offset(at, value):
            return [(Vertex(source=value, label=(f"{layer}/offset", at)), 1)] if value else []

        def pooled(at):
            group = [z[i][at[-1]] for _, i in members(at[:-1])]
            if gate == "max_pool":
                return self._first_largest(group)
            return Vertex((vertex, 1 / arguments[0] ** (z.ndim - 1)) for vertex in group)

        def tangent(at):
            row, j = z[at[:-1]], at[-1]
            point = np.array([vertex.value for vertex in row])
            value, slope = SMOOTH[gate](point)
            edges = [(row[i], slope[j, i]) for i in range(len(row)) if i == j or gate == "softmax"]
            return Vertex(edges + offset(at, value[j] - slope[j] @ point))

        def single(at):
            vertex = z[at]
            if gate == "relu":
                self.zeros += vertex.value == 0
                return Vertex([(vertex, 1)] if vertex.value > 0 else [])
            if gate == "leaky_relu":
                return Vertex([(vertex, 1 if vertex.value > 0 else arguments[0])])
            if not draw[0][at]:
                return Vertex()
            if gate == "dropout":
                return Vertex([(vertex, 1 / (1 - arguments[0]))])
            assert gate == "noisy_relu" and vertex.value + draw[1][at] > 0
            return Vertex([(vertex, 1), *offset(at, draw[1][at])])

        if gate == "dropconnect":
            return z
        if gate == "maxout":
            groups = z.reshape(*z.shape[:-1], -1, arguments[0])
            return _grid(groups.shape[:-1], lambda at: self._first_largest(list(groups[at])))
        if gate in ("max_pool", "avg_pool"):
            shape, members = _windows(z.shape[:-1], *arguments)
            return _grid((*shape, z.shape[-1]), pooled)
        return _grid(z.shape, tangent if gate in SMOOTH else single)

    def tally(self, watched):
        """The outputs' sums, counts and paths, and each watched layer's sums by unit."""
        ends = len(self.outputs)
        found = {"forward": np.zeros(ends), "count": np.zeros(ends), "paths": []}
        onward = {name: np.zeros((*self.components[name].shape, ends)) for name in watched}
        avoiding = {name: np.zeros((self.components[name].shape[-1], ends)) for name in watched}
        for o, end in enumerate(self.outputs):
            for first, weight, route in walks(end):
                if first.label is not None and first.label[0] in watched:
                    onward[first.label[0]][first.label[1]][o] += weight
                if first.source is None:
                    continue
                weight *= first.source
                found["forward"][o] += weight
                found["count"][o] += 1
                found["paths"].append((weight, [*route, ("output", (o,))]))
                met = {name: at[-1] for name, at in route}
                for name, sums in avoiding.items():
                    for unit in range(len(sums)):
                        sums[unit, o] += weight * (met.get(name) != unit)
        for name in watched:
            z, units = self.components[name], self.components[name].shape[-1]
            awake = self.awake[name].reshape(-1, units)
            into = np.reshape([sum(w for w, _ in paths_to(v)) for v in z.flat], awake.shape)
            found[name] = {
                "awake": awake,
                "path_sum": np.where(awake, into, 0),
                "onward": onward[name].reshape(-1, units, ends).swapaxes(0, 1),
                "avoiding": avoiding[name],
            }
        return found
