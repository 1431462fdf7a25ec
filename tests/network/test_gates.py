"""Each gate against plain JAX or values worked out on paper: output, gradient and alarm."""

import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg
from deepgames import gates, paths

pytestmark = pytest.mark.usefixtures("x64")
close = functools.partial(np.testing.assert_allclose, rtol=1e-12, atol=1e-12)
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def normalise(z):
    return z / jnp.linalg.norm(z, axis=-1, keepdims=True)


def shrink(z):
    return jnp.sign(z) * jnp.maximum(abs(z) - 1, 0)


def lead(z):
    """The largest unit's lead over the first."""
    return jnp.where(z == z.max(-1, keepdims=True), z - z[..., :1], 0)


PLAIN = {
    "relu": (gates.relu(), jax.nn.relu),
    "leaky_relu": (gates.leaky_relu(0.2), lambda z: jax.nn.leaky_relu(z, 0.2)),
    "sigmoid": (gates.sigmoid(), jax.nn.sigmoid),
    "tanh": (gates.tanh(), jnp.tanh),
    "softplus": (gates.softplus(), jax.nn.softplus),
    "gelu": (gates.gelu(), nn.gelu),
    "softmax": (gates.softmax(), jax.nn.softmax),
    "own": (gates.smooth(jnp.sin), jnp.sin),
    "own, mixing": (gates.smooth(normalise), normalise),
    "own, narrowing": (gates.smooth(jax.nn.glu), jax.nn.glu),
    "own, shutting": (gates.smooth(shrink, shuts=True), shrink),
    "own, mixing and shutting": (gates.smooth(lead, shuts=True), lead),
    "maxout": (gates.maxout(3), lambda z: z.reshape(2, 5, 4, 2, 3).max(-1)),
    "max_pool": (gates.max_pool(2), lambda z: nn.max_pool(z, (2, 2), (2, 2))),
    "overlapping": (
        gates.max_pool((3, 2), (2, 1), "same"),
        lambda z: nn.max_pool(z, (3, 2), (2, 1), "SAME"),
    ),
    "avg_pool": (gates.avg_pool(3, 2, "same"), lambda z: nn.avg_pool(z, (3, 3), (2, 2), "SAME")),
    "global": (gates.avg_pool(None), lambda z: z.mean((1, 2), keepdims=True)),
    "noise is off": (gates.noisy_relu(), jax.nn.relu),
    "dropout is off": (gates.dropout(), lambda z: z),
}


def through_units(chain, z, key=None):
    """The outputs and the alarm of units whose pre-activations are `z`."""
    layer = dg.Layer(nn.Dense(z.shape[-1], use_bias=False), chain)
    frozen = dg.freeze(layer, {"kernel": np.eye(z.shape[-1])}, z, key=key)
    return frozen.outputs(), paths.awake(frozen, "").reshape(z.shape)


def value_and_pull(function, *arguments):
    out, pull = jax.vjp(function, *arguments)
    return out, *pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape))


@pytest.mark.parametrize("name", PLAIN)
def test_a_gate_and_its_frozen_move_match_plain_jax(name):
    (gate, plain), z = PLAIN[name], np.random.default_rng(0).normal(size=(2, 5, 4, 6))
    layer = dg.Layer(None, [gate])

    @quick_jit
    def found(z):
        frozen = dg.freeze(layer, {}, z)
        functions = plain, lambda v: layer.apply({}, v), lambda v: frozen.replace(x=v).outputs()
        return [value_and_pull(f, z) for f in functions], through_units([gate], z)[1]

    (want, true, frozen), awake = found(z)
    jax.tree.map(close, (true, frozen), (want, want))
    np.testing.assert_array_equal(awake, want[1] != 0)


@pytest.mark.parametrize(
    ("chain", "z", "out", "awake", "gradient"),
    [
        ([gates.relu()], [-1, 0, 2], [0, 0, 2], [0, 0, 1], [0, 0, 1]),
        ([gates.leaky_relu(0.5)], [-1, 0, 2], [-0.5, 0, 2], [1, 1, 1], [0.5, 0.5, 1]),
        ([gates.tanh()], [1000], [1], [1], [0]),
        ([gates.max_pool(2)], [3, 3, 0, 0, 9], [3, 0], [1, 0, 1, 0, 0], [1, 0, 1, 0, 0]),
        ([gates.max_pool(2, 1)], [1, 5, 5, 2], [5, 5, 5], [0, 1, 1, 0], [0, 2, 1, 0]),
        ([gates.max_pool(3, 1, "same")], [-2, -2], [-2, -2], [1, 0], [2, 0]),
        ([gates.avg_pool(2)], [1, 3, 9], [2], [1, 1, 0], [0.5, 0.5, 0]),
        ([gates.relu(), gates.max_pool(2)], [-3, -1, 1, 2], [0, 2], [0, 0, 0, 1], [0, 0, 0, 1]),
    ],
)
def test_ties_wake_the_first_and_zero_wakes_no_rectifier(chain, z, out, awake, gradient):
    layer = dg.Layer(None, chain)

    @quick_jit
    def found(z):
        slopes = jax.grad(lambda v: layer.apply({}, v).sum())(z)
        return *through_units(chain, z), slopes

    got = found(np.array(z, float).reshape(1, -1, 1))
    assert [values.ravel().tolist() for values in got] == [out, awake, gradient]


@pytest.mark.parametrize("gate", [gates.relu(), gates.maxout(2), gates.max_pool(2)])
def test_a_nan_is_never_gated_away(gate):
    z = np.array([[[1.0, 2.0], [3.0, np.nan]]])
    assert np.isnan(quick_jit(dg.Layer(None, [gate]).apply)({}, z)).any()


class AboveOne(dg.Gate):
    def respond(self, z, key):
        return dg.zannis.Move((z > 1).astype(z.dtype))


@pytest.mark.parametrize(
    ("gate", "awake"),
    [(AboveOne(), [0, 0, 1]), (gates.smooth(shrink, False, shuts=True), [1, 0, 1])],
)
def test_a_game_and_path_sums_agree_on_who_sleeps_under_a_users_gate(gate, awake):
    layer, x = dg.Layer(nn.Dense(3, use_bias=False), [gate]), np.ones((1, 1))
    game, params = dg.Game(layer, dg.errors.squared, optax.sgd(0.1)), {"kernel": x * [-2, 0.5, 2]}

    @quick_jit
    def found(params):
        state = game.init(jax.random.key(0), x, params)
        alarm = paths.awake(dg.freeze(layer, params, x), "")[0, 0]
        return game.observe(state, (x, np.zeros((1, 3)))).awake[""], alarm

    np.testing.assert_array_equal(found(params), [awake, awake])


def test_smooth_warns_of_a_flat_function_unless_told_whether_it_shuts():
    def trace(gate):
        jax.eval_shape(lambda z: dg.Layer(None, [gate]).apply({}, z), np.ones((1, 2)))

    with pytest.warns(UserWarning, match="flat in places.*shuts=True"):
        trace(gates.smooth(lambda z: z * (z > 0.5), mixes=False))
    with warnings.catch_warnings(action="error"):
        trace(gates.smooth(lambda z: z * (z > 0.5), mixes=False, shuts=False))
        trace(gates.smooth(jnp.tanh, mixes=False))  # in float32 it is flat too, but only far out
        jax.eval_shape(lambda a: trace(gates.smooth(lambda z: a * z, mixes=False)), 2.0)


def played(chain, z, seeds):
    draws = quick_jit(jax.vmap(lambda seed: through_units(chain, z, jax.random.key(seed))))
    return jax.device_get(draws(np.array(seeds)))


def test_dropout_follows_the_key_and_keeps_the_mean():
    out, awake = played([gates.dropout(0.2)], np.ones((100, 100)), [0, 0, 1])
    close(out, awake * 1.25)
    assert abs(awake[0].mean() - 0.8) < 0.016  # four standard errors
    assert (awake[0] == awake[1]).all() and (awake[0] != awake[2]).any()


def test_dropconnect_drops_edges_by_example_but_no_bias_and_no_unit():
    layer, x = dg.Layer(nn.Dense(2), [gates.dropconnect(0.5)]), np.ones((2000, 3))
    params = {"kernel": np.array([[1.0, 1], [2, 2], [4, 4]]), "bias": np.array([100.0, 100])}

    @quick_jit
    def found(key):
        frozen = dg.freeze(layer, params, x, key=key)
        return frozen.outputs(), paths.awake(frozen, "")

    out, awake = jax.device_get(found(jax.random.key(0)))
    kept = (out - 100) / 2  # its binary digits are the edges kept
    assert len({tuple(row) for row in kept}) == 64 and set(kept.ravel()) == set(range(8))
    assert awake.all()
    close(layer.apply({"params": params}, x[:1]), [[107, 107]])


@pytest.mark.parametrize(("std", "spread"), [(0.3, 0.3), (None, 0.5**0.5)])
def test_a_noisy_rectifier_at_zero_is_half_a_gaussian(std, spread):
    out, awake = played([gates.noisy_relu(std)], np.zeros((200, 200)), [0])
    np.testing.assert_array_equal(awake, out > 0)
    assert abs(awake.mean() - 0.5) < 0.01  # four standard errors, as below
    assert abs(np.sqrt(np.mean(out[awake] ** 2)) / spread - 1) < 0.02


@pytest.mark.parametrize(
    ("space", "options"),
    [
        ((7,), {"kernel_size": 3, "strides": 2}),
        ((7,), {"kernel_size": (3,), "padding": "CAUSAL", "kernel_dilation": 2}),
        ((5, 6), {"kernel_size": (2, 3), "strides": (2, 1), "padding": "VALID"}),
        ((5, 6), {"kernel_size": (3, 2), "strides": 3, "padding": ((2, 0), (1, 1))}),
        ((4, 7, 5), {"kernel_size": (2, 3, 2), "strides": (1, 2, 3), "kernel_dilation": (3, 2, 1)}),
        ((4, 4), {"kernel_size": (2, 2), "padding": "CIRCULAR"}),
        ((4, 4), {"kernel_size": (2, 2), "feature_group_count": 2}),
    ],
)
def test_a_convolution_is_flaxs_own(space, options):
    rng, conv = np.random.default_rng(0), nn.Conv(4, **options)
    x = rng.normal(size=(2, *space, 2))
    shapes = jax.eval_shape(conv.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)
    both = quick_jit(
        lambda: [value_and_pull(m.apply, variables, x) for m in (dg.Layer(conv), conv)]
    )
    jax.tree.map(close, *both())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gates.dropout(1.0), "below 1"),
        (lambda: gates.dropconnect(-0.1), "at least 0"),
        (lambda: gates.leaky_relu(0), "that is relu"),
        (lambda: gates.noisy_relu(0), "std"),
        (lambda: gates.maxout(1), "at least 2"),
        (lambda: gates.max_pool(0), "window"),
        (lambda: gates.avg_pool(2, 1.5), "stride"),
        (lambda: gates.max_pool(padding="full"), "'valid' or 'same'"),
        (lambda: gates.smooth("tanh"), "must be a function"),
        (lambda: gates.smooth(shrink, shuts="no"), "True, False or None"),
    ],
)
def test_a_bad_argument_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("affine", "gate", "shape", "message"),
    [
        (nn.Dense(5), gates.maxout(2), (1, 3), r"\(2,\).*\(1, 5\)"),
        (nn.Dense(5), gates.max_pool(2), (1, 3), r"shape 2.*\(1, 5\)"),
        (None, gates.max_pool(4), (1, 3, 2), r"\(4,\).*\(1, 3, 2\)"),
        (nn.Conv(1, (3, 3)), gates.relu(), (1, 3, 2), r"\(3, 3\).*\(1, 3, 2\)"),
        (nn.Dense(5), jax.nn.relu, (1, 3), "not a gate.*shuts=True"),
        (None, gates.dropconnect(), (1, 3), "nn.Dense"),
    ],
)
def test_what_does_not_fit_names_the_layer_and_both_shapes(affine, gate, shape, message):
    model = nn.Sequential([dg.Layer(affine, [gate])])
    with pytest.raises(ValueError, match=f"Layer 'layers_0': .*{message}"):
        jax.eval_shape(model.init, jax.random.key(0), np.ones(shape))


def test_inputs_that_do_not_fit_the_weights_name_the_layer_and_both_shapes():
    model = nn.Sequential([dg.Layer(nn.Dense(2, use_bias=False))])
    with pytest.raises(ValueError, match=r"'layers_0'.*\(3, 2\).*\(1, 4\)"):
        paths.forward(dg.freeze(model, {"layers_0": {"kernel": np.ones((3, 2))}}, np.ones((1, 4))))
