"""A generative adversarial network (GAN) on a ring of eight Gaussians in the plane.

The maker turns noise into points, and the critic learns to tell them from real ones. The losses are
the non-saturating ones of Goodfellow et al., "Generative Adversarial Nets", 2014.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deepgames.units.checks import require_count, require_positive
from deepgames.units.trees import Params

MODES, RADIUS, NOISE = 8, 2.0, 4  # the last is the size of the maker's input
_ANGLES = 2 * np.pi * np.arange(MODES) / MODES
CENTRES = RADIUS * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).astype(np.float32)
SCORED, DRAWN = 2500, 500  # points


def scores(points: Array, spread: float) -> dict[str, Array]:
    """A point is good if it lies within three deviations of a centre, as 98.9% of real ones do.

    A mode is found if its good points are at least a fifth of its due. `coverage` is the share of
    points that are good, counting none beyond a mode's due, so a collapse cannot score well.
    """
    distances = jnp.linalg.norm(points[:, None] - CENTRES, axis=-1)
    is_nearest = jax.nn.one_hot(distances.argmin(axis=1), MODES)
    shares = jnp.mean(is_nearest * (distances <= 3 * spread), axis=0)
    return {
        "modes": jnp.sum(shares >= 0.2 / MODES, dtype=float),
        "good_samples": jnp.sum(shares),
        "coverage": jnp.sum(jnp.minimum(shares, 1 / MODES)),
    }


class Perceptron(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for name in ("hidden1", "hidden2"):
            x = nn.relu(nn.Dense(self.width, name=name)(x))
        return nn.Dense(self.outputs, name="out")(x)


def ring_gan(width: int = 32, spread: float = 0.05) -> dict[str, Any]:
    """The teams of the preset. `spread` is each Gaussian's standard deviation."""
    require_count("width", width)
    require_positive("spread", spread)
    critic, maker = Perceptron(width, 1), Perceptron(width, 2)

    def init(key: Array) -> Params:
        first, second = jax.random.split(key)
        return {
            "critic": critic.init(first, jnp.zeros((1, 2)))["params"],
            "maker": maker.init(second, jnp.zeros((1, NOISE)))["params"],
        }

    def sample(params: Params, key: Array) -> Array:
        mode, offset = jax.random.split(key)
        return jax.random.choice(mode, CENTRES) + spread * jax.random.normal(offset, (2,))

    def made(params: Params, key: Array, count: int) -> Any:
        return maker.apply({"params": params["maker"]}, jax.random.normal(key, (count, NOISE)))

    def losses(params: Params, real: Array, key: Array) -> dict[str, Array]:
        def judged(points: Array) -> Any:
            return critic.apply({"params": params["critic"]}, points)

        on_real, on_made = judged(real), judged(made(params, key, len(real)))
        return {
            "critic": jnp.mean(nn.softplus(-on_real) + nn.softplus(on_made)),
            "maker": jnp.mean(nn.softplus(-on_made)),
        }

    def metrics(params: Params, real: Array, key: Array) -> dict[str, Array]:
        return scores(made(params, key, SCORED), spread)

    def picture(params: Params, real: Array, key: Array) -> dict[str, Array]:
        return {"data": real[:DRAWN], "made": made(params, key, DRAWN)}

    return {
        "init": init,
        "losses": losses,
        "sample": sample,
        "metrics": metrics,
        "picture": picture,
    }
