"""In training, a layer's Dense has the derivatives of Linen's own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deepgames as dg

X = np.random.default_rng(0).normal(size=(7, 5))


@pytest.mark.parametrize(
    "dense",
    [
        nn.Dense(3, bias_init=nn.initializers.normal(1.0), param_dtype=float),
        nn.Dense(3, use_bias=False, param_dtype=float),
        nn.Dense(3, dot_general=lambda a, b, *_, **__: 2 * a @ b, param_dtype=float),
    ],
    ids=["plain", "no bias", "own product"],
)
def test_first_and_second_derivatives_are_linens(dense, x64):
    params = dense.init(jax.random.key(0), X)["params"]

    def derivatives(module):
        def loss(params, x):
            outputs = module.apply({"params": params}, x, rngs={"gates": jax.random.key(0)})
            return jnp.sum(jnp.sin(outputs))

        by_leaf = [jax.grad(lambda v, n=n: loss(params | {n: v}, X))(params[n]) for n in params]
        return jax.value_and_grad(loss, (0, 1))(params, X), jax.hessian(loss)(params, X), by_leaf

    found, wanted = (jax.jit(derivatives, static_argnums=0)(m) for m in (dg.Layer(dense), dense))
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-12)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU gains by it")
def test_a_round_neither_joins_gradients_nor_copies_weights():
    game = dg.Game(dg.Layer(nn.Dense(40)), dg.errors.cross_entropy, optax.adam(0.1))
    batch = np.ones((9, 300), np.float32), np.zeros(9, np.int32)
    state = jax.eval_shape(game.init, jax.random.key(0), batch[0])
    lines = jax.jit(game.step, donate_argnums=0).lower(state, batch).compile().as_text().split("\n")
    assert any("= f32[301,40]" in line for line in lines)
    assert not [line for line in lines if "= f32[301,40]" in line and " concatenate(" in line]
    assert not [line for line in lines if "= f32[300,40]{1,0} copy(%state" in line]
