"""Streams of losses that a no-regret player should master: random, drifting and adversarial."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from deepgames.units.sets import ActionSet, norm

STREAMS = ("random", "drifting", "adversarial")


class Trial(NamedTuple):
    regret: Array  # per round, as a share of the stream's scale
    escape: Array  # the furthest that a play was from the set, as a share of the diameter
    is_finite: Array


class Arena:
    """Linear losses with ‖g‖ <= 1, or squared errors, which are exp-concave, in `d` dimensions."""

    def __init__(self, within: ActionSet, d: int, losses: str, rounds: int) -> None:
        rng = np.random.default_rng(0)
        noise = rng.normal(size=(rounds + 2, d))
        noise /= np.linalg.norm(noise, axis=1, keepdims=True)
        self.within, self.is_linear = within, losses == "linear"
        self.noise, self.pull = jnp.asarray(noise[2:], float), jnp.asarray(noise[0], float)
        self.jitter = jnp.asarray(rng.uniform(-0.1, 0.1, rounds), float)
        self.diameter = float(within.diameter(d))
        far = self.diameter * jnp.concatenate([jnp.eye(d), -jnp.eye(d)])
        self.centre = jnp.mean(jax.vmap(within.project)(far), axis=0)
        # Squared errors are steeper far from their target, so it stays near even in a large set.
        self.reach = min(1.0, self.diameter / 2)
        self.start = within.project(self.centre + 0.1 * self.reach * jnp.asarray(noise[1], float))
        self.scale = self.diameter if self.is_linear else self.reach**2 / d

    def _loss(self, stream: Array, t: Array, rounds: Array, w: Array) -> tuple[Array, Array]:
        """(x, y), for the loss <x, w> or (<x, w> - y)²."""
        pull = jnp.where((stream == 1) & (3 * t < rounds), -self.pull, self.pull)
        away, x = w - self.centre, self.noise[t]
        if self.is_linear:
            punishing = jnp.where(norm(away) > 0, away / norm(away), x)
            return jnp.where(stream == 2, punishing, (pull + x) / 2), jnp.zeros((), w.dtype)
        target = self.within.project(self.centre + self.reach * pull)
        contrary = x @ self.centre - jnp.where(x @ away > 0, 0.5, -0.5) * self.reach
        return x, jnp.where(stream == 2, contrary, x @ target + self.reach * self.jitter[t])

    def _best(self, first: Array, second: Array) -> Array:
        """The least total loss of a fixed play, less the constant that the player's also omits."""
        if self.is_linear:
            return -self.within.support(-first)

        def descend(_: Any, u: Array) -> Array:
            return self.within.project(u - (second @ u - first) / jnp.trace(second))

        u = jax.lax.fori_loop(0, 100 * len(first), descend, self.centre)
        return u @ second @ u - 2 * first @ u

    def run(self, player: Any, stream: Array, rounds: Array, refereed: bool) -> Trial:
        def play(t: Array, carry: Any) -> Any:
            w, state, total, first, second, escape = carry
            x, y = self._loss(stream, t, rounds, w)
            g = x if self.is_linear else 2 * (x @ w - y) * x
            total += x @ w if self.is_linear else (x @ w) * (x @ w - 2 * y)
            key = jax.random.fold_in(jax.random.key(0), t)
            update, state = player.update(g, state, w, key=key)
            w = optax.apply_updates(w, update)
            inside = self.within.project(w)
            escape = jnp.fmax(escape, norm(inside - w) / self.diameter)
            sums = first + (x if self.is_linear else y * x), second + jnp.outer(x, x)
            return inside if refereed else w, state, total, *sums, escape

        zero, w = jnp.zeros_like(self.start), self.start
        start = w, player.init(w), zero[0], zero, jnp.outer(zero, zero), zero[0]
        w, _, total, first, second, escape = jax.lax.fori_loop(0, rounds, play, start)
        regret = (total - self._best(first, second)) / rounds / self.scale
        return Trial(regret, escape, jnp.isfinite(w).all() & jnp.isfinite(total))
