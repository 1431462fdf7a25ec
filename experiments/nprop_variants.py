"""Ways to make NProp cheaper, tried on the first layer of 196-64-32-10 in one pass over MNIST.

The layers above keep exact NProp. The variants defined here did not earn a place in the library.
"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import arguments, print_table
from contestants import Mlp
from threadpoolctl import threadpool_limits

import deepgames as dg
from deepgames import lab

DELAY, RANK, BLOCKS = 16, 8, 4
UPPER = 0.08, 0.06  # rate and epsilon above the first layer
GRID = [(0.04, 0.06), (0.08, 0.06), (0.16, 0.25)]


def _by_unit(start: Any, move: Any) -> Any:
    """A layer's rule from `move(g, state, round)` on [units, d], with one clock for all units.

    A shared clock flatters the delayed variants: true sleepers would each need their own.
    """

    def init(params: Any) -> Any:
        (w,) = dg.roster(params).split(params).values()
        return start(*w.T.shape), jnp.zeros((), int)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        layers = dg.roster(grads)
        step, after = move(layers.split(grads)[""].T, *state)
        return layers.join({"": step.T}), (after, state[1] + 1)

    return dg.whole(optax.GradientTransformation(init, update))


def _every(period: int, played: jax.Array, change: Any, state: Any) -> Any:
    return jax.lax.fori_loop(
        0, ((played + 1) % period == 0).astype(int), lambda _, s: change(s), state
    )


def delayed(rate: Any, epsilon: Any) -> Any:
    """Exact. A⁻¹ = P - VᵀV is read once a round, and P is rewritten only every DELAY rounds.

    This form can lose definiteness in float32, which the library's factors cannot.
    """

    def start(units: int, d: int) -> Any:
        return jnp.tile(jnp.eye(d) / epsilon, (units, 1, 1)), jnp.zeros((units, DELAY, d))

    def move(g: jax.Array, state: Any, played: jax.Array) -> Any:
        inverse, pending = state
        pushed = jnp.matvec(inverse, g) - jnp.vecmat(jnp.matvec(pending, g), pending)
        c = 1 + jnp.sum(g * pushed, axis=1, keepdims=True)
        state = inverse, pending.at[:, played % DELAY].set(pushed / jnp.sqrt(c))
        return -rate * pushed / c, _every(
            DELAY, played, lambda s: (s[0] - s[1].mT @ s[1], 0 * s[1]), state
        )

    return _by_unit(start, move)


def sketched(rate: Any, epsilon: Any) -> Any:
    """Sketched Online Newton (Luo et al. 2016): A = εI + BᵀB, B kept by Frequent Directions."""

    def shrink(sketch: jax.Array) -> jax.Array:
        values, vectors = jnp.linalg.eigh(sketch @ sketch.mT)
        values, vectors = values[:, ::-1], vectors[:, :, ::-1]
        kept = jnp.sqrt(
            jax.nn.relu(1 - jax.nn.relu(values[:, RANK, None]) / jnp.maximum(values, 1e-20))
        )
        return (kept * (jnp.arange(2 * RANK) < RANK))[..., None] * (vectors.mT @ sketch)

    def move(g: jax.Array, sketch: jax.Array, played: jax.Array) -> Any:
        sketch = sketch.at[:, RANK + played % RANK].set(g)
        small = epsilon * jnp.eye(2 * RANK) + sketch @ sketch.mT
        solved = jnp.linalg.solve(small, jnp.matvec(sketch, g)[..., None])[..., 0]
        return -rate * (g - jnp.vecmat(solved, sketch)) / epsilon, _every(
            RANK, played, shrink, sketch
        )

    return _by_unit(lambda units, d: jnp.zeros((units, 2 * RANK, d)), move)


def block_diagonal(rate: Any, epsilon: Any) -> Any:
    """Exact NProp on each of BLOCKS runs of a unit's weights."""
    inner = dg.players.nprop(rate, epsilon)

    def blocks(v: jax.Array) -> jax.Array:
        return jnp.pad(v, (0, -v.size % BLOCKS)).reshape(BLOCKS, -1)

    def move(g: jax.Array, state: Any, _: jax.Array) -> Any:
        steps, state = jax.vmap(jax.vmap(inner.update))(split := jax.vmap(blocks)(g), state, split)
        return steps.reshape(len(g), -1)[:, : g.shape[1]], state

    return _by_unit(
        lambda *shape: jax.vmap(jax.vmap(inner.init))(jax.vmap(blocks)(jnp.zeros(shape))), move
    )


VARIANTS = {
    "exact": dg.players.nprop,
    "exact, delayed updates": delayed,
    "sketch of rank 8": sketched,
    "4 diagonal blocks": block_diagonal,
    "shared": dg.players.nprop_shared,
    "shared, rank 16": functools.partial(dg.players.nprop_shared, rank=16),
}


def play(variant: Any, setting: jax.Array, batches: Any, validation: Any) -> Any:
    players = {"Layer_0": variant(*setting), "*": dg.players.nprop(*UPPER)}
    game = dg.Game(Mlp((64, 32)), dg.errors.cross_entropy, players)
    state, metrics = game.play(game.init(jax.random.key(0), validation[0]), batches)
    return metrics["loss"].mean(), (
        game.apply(state, validation[0]).argmax(1) != validation[1]
    ).mean()


@threadpool_limits.wrap(1, "blas")
def main() -> None:
    data = lab.load_data(name="mnist", path=arguments(__doc__).parse_args().data, pool=2)
    order = np.random.default_rng(0).permutation(data.rows["train"])[:54_992].reshape(-1, 16)
    x = data.x.reshape(len(data.x), -1)
    inputs = jax.device_put([(x[rows], data.y[rows]) for rows in (order, data.rows["validation"])])
    rows = []
    for name, variant in VARIANTS.items():
        compiled, tried = (
            jax.jit(functools.partial(play, variant)).lower(jnp.zeros(2), *inputs).compile(),
            [],
        )
        for setting in (
            GRID[1:2] if "exact," in name else GRID
        ):  # the exact ones differ only in speed
            began = time.perf_counter()
            loss, error = map(float, compiled(jnp.array(setting), *inputs))
            tried.append(
                (np.nan_to_num(loss, nan=np.inf), error, time.perf_counter() - began, setting)
            )
        loss, error, seconds, setting = min(tried)
        rows.append(
            [name, setting, f"{loss:.3f}", f"{error:.2%}", f"{1e3 * seconds / len(order):.2f}"]
        )
    print_table(["first layer", "rate, ε", "online loss", "validation error", "ms a round"], rows)


if __name__ == "__main__":
    main()
