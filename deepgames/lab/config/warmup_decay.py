"""A schedule whose phases are shares of the run, so that it suits a run of any length."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from deepgames.units.checks import is_traced, require_count


def warmup_decay(
    peak_value: float, steps: int, warmup: float = 0.05, decay: float = 0.5
) -> optax.Schedule:
    """It rises in a line to `peak_value` over the share `warmup` of the steps, stays there, and
    falls in a line over the last share `decay`. The first and last steps still move."""
    if not is_traced(steps):  # as it is in a race, whose schedules share one compilation
        require_count("steps", steps)
    if not (is_traced(warmup) or is_traced(decay)) and not 0 <= warmup <= warmup + decay <= 1:
        raise ValueError("warmup and decay are shares of the steps, whose sum is at most 1.")

    def schedule(count: ArrayLike) -> jax.Array:
        rising = (count + 1) / jnp.maximum(warmup * steps, 1)
        falling = (steps - count) / jnp.maximum(decay * steps, 1)
        return peak_value * jnp.clip(jnp.minimum(rising, falling), 0, 1)

    return schedule
