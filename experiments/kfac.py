"""K-FAC (Martens and Grosse 2015) for a rectifier MLP, as a baseline.

kfac-jax 0.0.8 does not run on the versions of JAX that deepgames needs, hence this small one:
sampled labels, factored damping, momentum, a cap on each step's norm, and cosine decay.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import deepgames as dg

MEASURE_EVERY, INVERT_EVERY, MEMORY, MOMENTUM, NORM_CAP = 4, 32, 0.95, 0.9, 1e-3


def _forward(weights: list[jax.Array], nudges: list[Any], x: jax.Array) -> Any:
    inputs = []
    for index, (w, nudge) in enumerate(zip(weights, nudges, strict=True)):
        inputs.append(jnp.pad(jax.nn.relu(x) if index else x, [(0, 0), (0, 1)], constant_values=1))
        x = inputs[-1] @ w + nudge
    return x, inputs


def _inverses(factors: list[jax.Array], damping: jax.Array) -> list[jax.Array]:
    balance = jnp.sqrt(jnp.diag(factors[0]).mean() / jnp.diag(factors[1]).mean())
    ridges = jnp.sqrt(damping) * balance, jnp.sqrt(damping) / balance
    return [jnp.linalg.inv(f + r * jnp.eye(len(f))) for f, r in zip(factors, ridges, strict=True)]


@jax.jit
def train(setting: tuple[Any, Any], params: Any, data: Any, table: jax.Array) -> Any:
    """`setting` is the rate and the damping; `table` has a row of examples for each round."""
    schedule, layers = optax.cosine_decay_schedule(setting[0], len(table)), dg.roster(params)

    def step(carry: Any, numbered: Any) -> Any:
        (weights, velocity, factors, inverses), (t, rows) = carry, numbered
        zeros = [jnp.zeros((len(rows), w.shape[1])) for w in weights]
        logits, pull, inputs = jax.vjp(
            lambda n: _forward(weights, n, data[0][rows]), zeros, has_aux=True
        )

        def deltas(labels: jax.Array) -> list[jax.Array]:
            return pull(jax.nn.softmax(logits) - jax.nn.one_hot(labels, logits.shape[1]))[0]

        def measured() -> Any:
            sampled = deltas(jax.random.categorical(jax.random.key(t), logits))
            fresh = [[v.T @ v / len(v) for v in pair] for pair in zip(inputs, sampled, strict=True)]
            return optax.incremental_update(
                fresh, factors, jnp.maximum(1 - MEMORY, 1 / (t / MEASURE_EVERY + 1))
            )

        factors = jax.lax.cond(t % MEASURE_EVERY == 0, measured, lambda: factors)
        inverses = jax.lax.cond(
            t % INVERT_EVERY == 0,
            lambda: [_inverses(f, setting[1]) for f in factors],
            lambda: inverses,
        )
        parts = list(zip(inputs, deltas(data[1][rows]), inverses, strict=True))
        natural = [(x @ left).T @ (delta @ right) / len(x) for x, delta, (left, right) in parts]
        size = sum(
            jnp.sum(v * (x.T @ delta)) / len(x)
            for v, (x, delta, _) in zip(natural, parts, strict=True)
        )
        rate = jnp.minimum(schedule(t), jnp.sqrt(NORM_CAP / size))
        velocity = jax.tree.map(lambda v, g: MOMENTUM * v - rate * g, velocity, natural)
        return (optax.apply_updates(weights, velocity), velocity, factors, inverses), None

    weights = list(layers.split(params).values())
    factors = [[jnp.eye(side) for side in w.shape] for w in weights]
    start = weights, [0 * w for w in weights], factors, factors
    weights = jax.lax.scan(step, start, (jnp.arange(len(table)), table))[0][0]
    return layers.join(dict(zip(layers, weights, strict=True)))
