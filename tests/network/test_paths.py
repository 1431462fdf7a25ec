"""Path sums against an enumeration of paths, on random networks that mix all gates."""

import functools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deepgames as dg
from deepgames import paths
from deepgames.network.architecture import Network, Wiring
from deepgames.network.layer import run_pass
from tests.network.enumeration import SMOOTH, Graph

pytestmark = pytest.mark.usefixtures("x64")
close = functools.partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

SEEDS, DRAWS, BATCH, K = range(6), 4, 2, 6
WATCHED = ("a", "c")
RELU, LEAKY, MAXOUT = ("relu",), ("leaky_relu", 0.25), ("maxout", 2)
DROPOUT, DROPCONNECT = ("dropout", 0.5), ("dropconnect", 0.5)
# The axes of space and the first layer's gates. Its weights, and the inputs, are multiples of 1/2,
# so sums are exact and ties are common.
FIRST = [
    (2, [RELU, ("max_pool", 2, 1, "valid"), DROPCONNECT]),
    (1, [("max_pool", 3, 2, "same"), MAXOUT, DROPOUT]),
    (0, [MAXOUT, RELU]),
    (2, [LEAKY, MAXOUT, ("avg_pool", 2, 2, "same")]),
    (1, [RELU, ("avg_pool", 2, 1, "valid"), ("max_pool", 2, 2, "same")]),
    (0, [RELU, DROPOUT, DROPCONNECT]),
]
LATER = [RELU, LEAKY, DROPOUT, DROPCONNECT, ("noisy_relu",), *[(name,) for name in SMOOTH]]


def random_layers(seed):
    rng, (axes, first) = np.random.default_rng(seed), FIRST[seed]
    deck = np.random.default_rng(0).permutation(len(LATER))
    later = [LATER[deck[(3 * seed + i) % len(deck)]] for i in range(3)]
    a = {"name": "a", "from": ["input"], "units": 4}
    a["gates"] = [first[i] for i in rng.permutation(len(first))]
    if axes:
        a["conv"] = (2, 1 + seed // 3, "same" if seed else "valid")
    layers = [
        a,
        {"name": "b", "from": ["a"], "units": 2, "gates": later[:1]},
        {"name": "c", "from": ["b"], "units": 2, "gates": later[1:]},
        {"name": "s", "from": ["b", "c"], "gates": [RELU] * (seed == 2)},
        {"name": "d", "from": ["s", "a"], "units": 2, "gates": [], "bias": seed != 1},
    ]
    if seed % 2:
        layers[2]["plus"] = "b"
    return layers, ["d", "c"][: 1 + (seed % 3 == 0)], [(3,), (5, 2), (3, 3, 1)][axes]


def as_module(layers, outputs, axes):
    def node(layer):
        affine, common = None, {"use_bias": layer.get("bias", True), "param_dtype": jnp.float64}
        if "conv" in layer:
            size, stride, padding = layer["conv"]
            affine = nn.Conv(layer["units"], (size,) * axes, stride, padding.upper(), **common)
        elif "units" in layer:
            affine = nn.Dense(layer["units"], **common)
        gates = tuple(getattr(dg.gates, name)(*rest) for name, *rest in layer["gates"])
        sources = tuple(layer["from"])
        return Wiring(layer["name"], sources, affine, gates, affine is None, layer.get("plus"))

    return Network(tuple(map(node, layers)), tuple(outputs))


def measure(model, params, x, y, key):
    frozen = dg.freeze(model, params, x, key=key)

    def loss(outputs):
        return dg.errors.squared(outputs, y).sum()

    def true(p):
        return run_pass(model, {"params": p}, x, key=key).outputs

    found = {
        "moves": frozen.moves,
        "true": true(params),
        "forward": paths.forward(frozen),
        "count": paths.count(frozen),
        "heaviest": paths.heaviest(frozen, K, example=1),
        "true_grads": jax.grad(lambda p: loss(true(p)))(params),
        "frozen_grads": jax.grad(lambda p: loss(frozen.outputs(p)))(params),
    }
    for name in WATCHED:
        units = jnp.arange(len(params[name]["bias"]))
        found[name] = {
            "awake": paths.awake(frozen, name),
            "path_sum": paths.path_sum(frozen, name),
            "onward": jax.vmap(functools.partial(paths.onward, frozen, name), 0, 1)(units),
            "avoiding": jax.vmap(functools.partial(paths.avoiding, frozen, name), 0, 1)(units),
            "delta": paths.backpropagated_error(frozen, dg.errors.squared, y, name),
        }
    return found


def pick(tree, index):
    return jax.tree.map(lambda values: values[index], tree)


@functools.cache
def trials(seed):
    """One network under one `jit`, vmapped over draws of its weights, inputs and random gates."""
    rng, (layers, outputs, shape) = np.random.default_rng([1, seed]), random_layers(seed)
    model = as_module(layers, outputs, len(shape) - 1)

    def draw(path, leaf):
        size = (DRAWS, *leaf.shape)
        if path[0].key == "a":
            return rng.integers(-1, 3, size) / 2
        return rng.normal(size=size) * (rng.random(size) < 0.85) / 2

    xs = rng.integers(-1, 2, (DRAWS, BATCH, *shape)) / 2
    out, shapes = jax.eval_shape(model.init_with_output, jax.random.key(0), xs[0])
    params, ys = (
        jax.tree.map_with_path(draw, shapes["params"]),
        rng.normal(size=(DRAWS, *out.shape)),
    )
    keys = jax.random.split(jax.random.key(seed), DRAWS)
    measured = quick_jit(jax.vmap(functools.partial(measure, model)))(params, xs, ys, keys)
    results = []
    for index in range(DRAWS):
        got, own = pick(jax.device_get(measured), index), pick(params, index)
        draws = {name: calls[0] for name, calls in got["moves"].items()}
        graphs = [Graph(layers, outputs, own, x, pick(draws, e)) for e, x in enumerate(xs[index])]
        want = [graph.tally(WATCHED) for graph in graphs]
        results.append(
            types.SimpleNamespace(got=got, want=want, graphs=graphs, params=own, y=ys[index])
        )
    return results


every_network = pytest.mark.parametrize("seed", SEEDS)


@every_network
@pytest.mark.slow
def test_path_sums_equal_an_enumeration_of_paths(seed):
    for trial in trials(seed):
        for e, want in enumerate(trial.want):
            close(trial.got["forward"][e], want["forward"])
            np.testing.assert_array_equal(trial.got["count"][e], want["count"])
            for layer in WATCHED:
                for what, expected in want[layer].items():
                    got = trial.got[layer][what][e]
                    assert got.shape == expected.shape
                    close(got * 1.0, expected * 1.0, err_msg=f"{what} of {layer}")


@pytest.mark.slow
def test_the_random_networks_hold_every_gate_and_ties_and_zeros():
    used = {g[0] for seed in SEEDS for layer in random_layers(seed)[0] for g in layer["gates"]}
    hard_wired = {name for name in dg.gates.__all__ if not name.startswith(("adaptive_", "wake_"))}
    assert used == hard_wired - {"smooth"}
    graphs = [graph for seed in SEEDS for trial in trials(seed) for graph in trial.graphs]
    assert sum(graph.ties for graph in graphs) > 50
    assert sum(graph.zeros for graph in graphs) > 20


@every_network
@pytest.mark.slow
def test_the_heaviest_paths_are_the_heaviest_of_all(seed):
    for trial in trials(seed):
        routes, left = trial.got["heaviest"].routes(), list(trial.want[1]["paths"])
        close([abs(w) for w, _ in routes], sorted((abs(w) for w, _ in left), reverse=True)[:K])
        for weight, route in routes:  # each is a real path, and none is listed twice
            matches = [p for p in left if p[1] == route and abs(p[0] - weight) < 1e-11]
            assert matches, route
            left.remove(matches[0])


@every_network
@pytest.mark.slow
def test_lemma_2(seed):
    for trial in trials(seed):
        out = trial.got["true"]
        g = 2 * (out - trial.y)
        close(out, [want["forward"] for want in trial.want])  # part 1
        for layer in WATCHED:
            got, grads, w = trial.got[layer], trial.got["true_grads"][layer], trial.params[layer]
            through = np.einsum("bupo,bpu->buo", got["onward"], got["path_sum"])
            close(through + got["avoiding"], np.broadcast_to(out[:, None], through.shape))  # part 2
            close(got["delta"], np.einsum("bo,bupo->bpu", g, got["onward"]))  # part 3
            close(got["delta"].sum((0, 1)), grads["bias"])
            assert not got["delta"][~got["awake"]].any()
            played = (grads["kernel"] * w["kernel"]).reshape(-1, len(w["bias"])).sum(0)
            played = played + grads["bias"] * w["bias"]
            close(played, np.sum(got["delta"] * got["path_sum"], axis=(0, 1)))  # part 4
            close(played, np.einsum("bo,buo->u", g, out[:, None] - got["avoiding"]))


@every_network
@pytest.mark.slow
def test_the_frozen_network_matches_in_value_and_gradient(seed):
    """Equations 8 and 9 of Zinkevich and Schuurmans."""
    for trial in trials(seed):
        close(trial.got["forward"], trial.got["true"])
        jax.tree.map(close, trial.got["frozen_grads"], trial.got["true_grads"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_every_units_loss_is_convex_frozen_and_not_unfrozen(seed):
    rng, (layers, outputs, shape) = np.random.default_rng(seed), random_layers(seed)
    model, key = as_module(layers, outputs, len(shape) - 1), jax.random.key(seed)
    params, x = trials(seed)[0].params, rng.normal(size=(BATCH, *shape))
    y = 5 * trials(seed)[0].y

    @quick_jit
    @jax.vmap
    def losses(tried):
        frozen = dg.freeze(model, params, x, key=key).outputs(tried)
        true = run_pass(model, {"params": tried}, x, key=key).outputs
        return jnp.stack([dg.errors.squared(out, y).mean() for out in (frozen, true)])

    def deviation(layer, unit, direction):
        moved = jax.tree.map(np.copy, params)
        for name, values in direction.items():
            moved[layer][name][..., unit] += values
        return moved

    tried = []
    for layer, own in params.items():
        for unit in list(range(own["kernel"].shape[-1])) * 8:
            ends = [{n: rng.normal(size=v.shape[:-1]) for n, v in own.items()} for _ in range(2)]
            middle = {name: (ends[0][name] + ends[1][name]) / 2 for name in own}
            tried += [deviation(layer, unit, d) for d in (ends[0], middle, ends[1])]
    found = np.reshape(losses(jax.tree.map(lambda *v: np.stack(v), *tried)), (-1, 3, 2))
    frozen_slack, true_slack = ((found[:, 0] + found[:, 2]) / 2 - found[:, 1]).T
    assert frozen_slack.min() > -1e-11 and frozen_slack.max() > 0.01
    assert true_slack.min() < -0.01


# x -> a -> c -> y, with b a rectifier that sleeps, and an edge that skips from x to y.
SOURCES = {"x": 2.0, "one": 1.0}
EDGES = {
    ("x", "a"): 3.0,
    ("one", "a"): -1.0,
    ("x", "b"): -1.0,
    ("a", "c"): 0.5,
    ("b", "c"): 7.0,
    ("c", "y"): -4.0,
    ("x", "y"): 0.25,
}


def test_a_graph_by_hand():
    @quick_jit
    def found():
        graph = paths.dag(SOURCES, EDGES, rectifiers=["a", "b"])
        sums = [
            f(graph, n, 0) for n in "ab" for f in (paths.path_sum, paths.onward, paths.avoiding)
        ]
        return paths.forward(graph), paths.count(graph), sums, paths.heaviest(graph, 5)

    out, count, sums, heaviest = found()
    assert (out.item(), count.item()) == (-9.5, 3)
    assert [value.item() for value in sums] == [5, -2, 0.5, 0, 0, -9.5]
    assert [(w, [name for name, _ in route]) for w, route in heaviest.routes()] == [
        (-12, ["input", "a", "c", "y", "output"]),
        (2, ["input", "a", "c", "y", "output"]),
        (0.5, ["input", "y", "output"]),
    ]
    assert np.isnan(heaviest.weights[3:]).all() and (heaviest.trails[3:] == -1).all()


@pytest.mark.parametrize(
    ("among", "total", "count"), [("x b c y", 56.5, 2), ("one a c y", 2, 1), ("x a b c", 0, 0)]
)
def test_definition_3_sums_the_paths_within_any_set(among, total, count):
    graph = quick_jit(lambda: paths.dag(SOURCES, EDGES, among=among.split()))()
    found = quick_jit(lambda: (paths.forward(graph), paths.count(graph)))()
    assert [value.item() for value in found] == [total, count]


def test_a_graphs_weights_may_be_traced_and_zero_is_an_edge_but_wakes_no_rectifier():
    def found(w):
        graph = paths.dag(
            {"x": 2.0}, {("x", "a"): w, ("x", "y"): w, ("a", "z"): 3.0}, rectifiers="a"
        )
        return paths.forward(graph)[0], paths.count(graph)[0]

    out, count = quick_jit(jax.vmap(found))(jnp.array([-1.0, 0.0, 1.0]))
    assert out.tolist() == [[-2, 0], [0, 0], [2, 6]]
    assert count.tolist() == [[1, 0], [1, 0], [1, 1]]


def test_paths_are_counted_without_being_listed():
    model = nn.Sequential([dg.Layer(nn.Dense(32, use_bias=False)) for _ in range(9)])
    params = {f"layers_{i}": {"kernel": np.zeros((32, 32))} for i in range(9)}
    count = quick_jit(lambda p: paths.count(dg.freeze(model, p, np.ones((1, 32)))))(params)
    np.testing.assert_array_equal(count, np.full((1, 32), 32.0**9))


def two_layers(outputs):
    rng = np.random.default_rng(0)
    model = nn.Sequential([dg.Layer(nn.Dense(3), [dg.gates.relu()]), dg.Layer(nn.Dense(outputs))])
    params = {
        name: {"kernel": rng.normal(size=(3, n)), "bias": rng.normal(size=n)}
        for name, n in {"layers_0": 3, "layers_1": outputs}.items()
    }
    return model, params, rng.normal(size=(12, 3)), rng.normal(size=(12, outputs))


@pytest.mark.parametrize("outputs", [1, 3])
def test_example_2_a_unit_regresses_on_its_residue(outputs):
    model, params, x, y = two_layers(outputs)
    influence, residue = quick_jit(
        lambda: paths.influence_and_residue(dg.freeze(model, params, x), y, "layers_0", 1)
    )()
    first, second = params.values()
    z = x @ first["kernel"] + first["bias"]
    awake, hidden = z[:, 1] > 0, np.maximum(z, 0)
    assert awake.any() and not awake.all()
    close(influence, awake * np.sum(second["kernel"][1] ** 2))
    assert not residue[~awake].any()
    constants = []
    for tried in (z[:, 1], -3.0, 0.7):
        hidden[:, 1] = tried
        error = np.sum((hidden @ second["kernel"] + second["bias"] - y) ** 2, axis=1)
        constants.append((error - influence * (tried - residue) ** 2)[awake])
    close(constants, np.tile(constants[0] * (outputs > 1), (3, 1)))


class Wrapped(nn.Module):
    """A rectifier layer, and then anything."""

    then: object

    @nn.compact
    def __call__(self, x):
        return self.then(dg.Layer(nn.Dense(2), [dg.gates.relu()], name="a")(x))


ONES = {"a": {"kernel": np.ones((2, 2)), "bias": np.ones(2)}}
ROWS = np.arange(1.0, 9.0).reshape(4, 2)


def test_a_layer_called_twice_has_components_for_each_call():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = dg.Layer(nn.Dense(1, use_bias=False), [dg.gates.relu()], name="a")
            return layer(x) - layer(-x) * 2

    @quick_jit
    def found(x):
        frozen = dg.freeze(Twice(), {"a": {"kernel": np.array([[3.0]])}}, x)
        sums = [f(frozen, "a", 0) for f in (paths.path_sum, paths.onward)]
        return *sums, paths.count(frozen), paths.heaviest(frozen, 2, 1).weights

    into, onward, count, weights = found(np.array([[1.0], [-2.0]]))
    assert into.tolist() == [[3, 0], [0, 6]] and onward[..., 0].tolist() == [[1, 0], [0, -2]]
    assert count.tolist() == [[1], [1]]
    np.testing.assert_array_equal(weights, [-12, np.nan])


@pytest.mark.parametrize(
    ("then", "ask", "message"),
    [
        (jnp.tanh, paths.count, "not affine: it applies 'tanh'"),
        (lambda h: h.astype(int) * 1.0, paths.heaviest, "not affine"),
        (lambda h: h * h, lambda f: f.best_responses(), "not affine"),
        (lambda h: h - h.mean(0), paths.forward, "mixes examples"),
        (lambda h: h + 1, paths.count, "adds a constant"),
        (lambda h: h + 1, paths.heaviest, "adds a constant"),
        (lambda h: nn.Dropout(0.5, deterministic=False)(h), paths.heaviest, "dg.gates.dropout"),
        (jnp.negative, lambda f: paths.path_sum(f, "b", 0), "'b'.*'a'"),
        (jnp.negative, lambda f: paths.onward(f, "a", 2), "'a'.*0 to 1"),
        (jnp.negative, lambda f: paths.avoiding(f, "a", -1), "'a'.*0 to 1"),
        (jnp.negative, lambda f: paths.heaviest(f, 0), "k must be"),
        (jnp.negative, lambda f: paths.heaviest(f, 1, 4), "from 0 to 3"),
        (jnp.negative, lambda f: paths.influence_and_residue(f, ROWS[0], "a", 0), r"shape \(2,\)"),
    ],
)
def test_what_would_be_wrong_is_refused(then, ask, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(ask, dg.freeze(Wrapped(then), ONES, ROWS))


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ({("x", "a"): 1, ("a", "b"): 1, ("b", "a"): 1}, {}, "cycle"),
        ({("q", "a"): 1}, {}, "'q'"),
        ({("x", "a"): 1}, {"rectifiers": ["x"]}, "Source 'x'"),
        ({("x", "a/b"): 1}, {}, "no '/'"),
        ({}, {}, "needs an edge"),
    ],
)
def test_a_bad_graph_is_refused(edges, options, message):
    with pytest.raises(ValueError, match=message):
        paths.dag({"x": 1.0}, edges, **options)
