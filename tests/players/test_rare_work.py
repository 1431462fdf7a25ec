"""In the program that XLA has optimised, factorisations are still behind their guards."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deepgames as dg

FACTORISATION = re.compile(r'custom_call_target="[^"]*(potrf|trsm|syev|geqrf|orgqr|gesdd)')
PLAYERS = {
    "soap": dg.players.soap,
    "nprop": dg.nprop_optimiser,
    "shared": dg.players.nprop_shared(0.1, 1.0),
    "low rank": dg.players.nprop_shared(0.1, 1.0, rank=2),
}


def guarded_and_not(text):
    """How many computations that factorise are reached only through a branch, and how many not."""
    blocks = re.findall(r"^(ENTRY )?%([\w.-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)
    bodies = {name: body for _, name, body in blocks}
    always = [name for entry, name, _ in blocks if entry]
    for name in always:
        called = re.findall(r"(?:calls|to_apply|body|condition)=%([\w.-]+)", bodies[name])
        always += [own for own in called if own not in always]
    found = {name for name, body in bodies.items() if FACTORISATION.search(body)}
    return len(found - set(always)), len(found & set(always))


def compiled(player, seeds):
    def loss(w, x, key):
        return jnp.sum(jnp.tanh(jnp.tanh(x @ w["a"]) @ w["b"]) @ w["c"])

    w, x = {n: np.ones((4, 4), "f") for n in "abc"}, np.ones((3, 5, 4), "f")
    game = dg.Game.from_loss(loss, player)
    start = jax.vmap(lambda key: game.init(key, x[0], w))
    states = jax.eval_shape(start, jax.random.split(jax.random.key(0), seeds))
    return jax.jit(jax.vmap(lambda s: jax.lax.scan(game.step, s, x))).lower(states).compile()


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it looks for LAPACK's names")
@pytest.mark.parametrize("name", PLAYERS)
def test_no_round_factorises_unless_that_is_due(name):
    guarded, always = guarded_and_not(compiled(PLAYERS[name], 2).as_text())
    assert guarded and not always


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it looks for LAPACK's names")
def test_a_rule_that_always_factorises_is_found_out():
    assert guarded_and_not(compiled(dg.players.one_sided_shampoo(0.1), 1).as_text())[1]
