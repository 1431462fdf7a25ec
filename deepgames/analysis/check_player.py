"""Trying a rule on random, drifting and adversarial losses, and saying what is wrong with it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from deepgames.game.rules import agreed_set, needs_reading
from deepgames.reading.reading import Reading, read
from deepgames.units.alarm import Seen
from deepgames.units.checks import require_count, unknown
from deepgames.units.fitness import require_fit
from deepgames.units.player import Rule, describe_early
from deepgames.units.population import per_unit
from deepgames.units.sets import ActionSet, norm, require_set
from deepgames.units.trees import OptState, Params, Updates

STREAMS = ("random", "drifting", "adversarial")


class Trial(NamedTuple):
    regret: Array  # per round, as a share of the stream's scale
    escape: Array  # the furthest that a play was from the set, as a share of the diameter
    is_finite: Array


class _Progress(NamedTuple):
    w: Array
    state: OptState
    total: Array  # the player's loss so far, without the terms y² of a squared error
    first: Array  # Σ x for linear losses, and Σ y x for squared errors
    second: Array  # Σ x xᵀ
    escape: Array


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
        # A squared error is steep far from its target, so the target is kept near the centre even
        # in a large set.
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
        """The least total loss of any fixed play. Like the player's total, it leaves out Σ y²."""
        if self.is_linear:
            return -self.within.support(-first)

        def descend(_: Array, u: Array) -> Array:
            return self.within.project(u - (second @ u - first) / jnp.trace(second))

        u = jax.lax.fori_loop(0, 100 * len(first), descend, self.centre)
        return u @ second @ u - 2 * first @ u

    def run(
        self,
        player: optax.GradientTransformationExtraArgs,
        stream: Array,
        rounds: Array,
        refereed: bool,
    ) -> Trial:
        """Play `STREAMS[stream]`. If `refereed`, each play is projected back into the set."""

        def play(t: Array, now: _Progress) -> _Progress:
            w = now.w
            x, y = self._loss(stream, t, rounds, w)
            g = x if self.is_linear else 2 * (x @ w - y) * x
            total = now.total + (x @ w if self.is_linear else (x @ w) * (x @ w - 2 * y))
            key = jax.random.fold_in(jax.random.key(0), t)
            update, state = player.update(g, now.state, w, key=key)
            w = optax.apply_updates(w, update)
            inside = self.within.project(w)
            return _Progress(
                w=inside if refereed else w,
                state=state,
                total=total,
                first=now.first + (x if self.is_linear else y * x),
                second=now.second + jnp.outer(x, x),
                escape=jnp.fmax(now.escape, norm(inside - w) / self.diameter),
            )

        zero, w = jnp.zeros_like(self.start), self.start
        start = _Progress(
            w,
            player.init(w),
            total=zero[0],
            first=zero,
            second=jnp.outer(zero, zero),
            escape=zero[0],
        )
        end = jax.lax.fori_loop(0, rounds, play, start)
        regret = (end.total - self._best(end.first, end.second)) / rounds / self.scale
        return Trial(regret, end.escape, jnp.isfinite(end.w).all() & jnp.isfinite(end.total))


# Regret passes if ten times the rounds cut it to this share (1/√T would give 0.32)...
FALL = 0.6
# ...or if it is this small anyway: a fixed step levels off, at a height that the step sets.
SMALL = 0.05


@contextlib.contextmanager
def _fails(where: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise ValueError(f"The player fails {where} ({cause}). {advice}") from error


def _layout(tree: PyTree) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(jax.eval_shape(lambda: tree))
    described = {jax.tree_util.keystr(p): f"{v.dtype}{list(v.shape)}" for p, v in leaves}
    return described | {" (its structure)": str(jax.tree.structure(tree))}


def _check_mechanics(player: Rule, w: Params, g: Updates, **extra: Seen) -> None:
    key = jax.random.key(0)

    def first_round(g: Updates, w: Params) -> tuple[OptState, Updates, OptState]:
        state = player.init(w)
        return state, *player.update(g, state, w, key=key, **extra)

    advice = "Use jnp.where for `if`, jnp for NumPy, and no float() or .item() on arrays."
    with _fails("under jit", advice):
        compiled = jax.jit(first_round)
        before, update, after = compiled(g, w)
    with _fails("under vmap", "Use only JAX operations that can be batched, and no callbacks."):
        jax.eval_shape(jax.vmap(first_round), *jax.tree.map(lambda v: jnp.stack([v, v]), (g, w)))
    if _layout(update) != _layout(w):
        raise ValueError(
            f"The player's update has the wrong shape or dtype: {list(_layout(update).values())[0]}"
            f" for weights of {list(_layout(w).values())[0]}. Return the change to the weights."
        )
    old, new = _layout(before), _layout(after)
    for name in old:
        if old[name] != new.get(name):
            raise ValueError(
                f"The player's state changes shape or dtype: state{name} goes from {old[name]} to "
                f"{new.get(name, 'nothing')}. Have init make it as update leaves it."
            )
    results = jax.tree.leaves(compiled(optax.tree.zeros_like(g), w)[1:])
    has_nan = any(jnp.isnan(v).any() for v in results if jnp.issubdtype(v.dtype, jnp.floating))
    if has_nan or not jnp.isfinite(results[0]).all():
        raise ValueError(
            "The player gives NaN on a zero gradient, which an awake unit can get. Guard each "
            "division, as in g / jnp.where(size > 0, size, 1)."
        )


def _check_timetable(player: Rule, w: Array, gradients: Array) -> None:
    def one_round(state: OptState, g: Array) -> tuple[OptState, Array]:
        update, state = player.update(g, state, w, key=jax.random.key(0))
        return state, jnp.any(update != 0)

    moved = jax.jit(lambda: jax.lax.scan(one_round, player.init(w), gradients)[1])()
    gaps = np.diff(np.flatnonzero(moved))
    if len(gaps) > 2 and gaps.min() == gaps.max() > 1:
        raise ValueError(
            f"The player moves only once in {gaps[0]} rounds. Units sleep in some rounds, so what "
            f"it saves up would be late or lost. Accumulate gradients outside the units."
        )


def _check_on_a_model(player: Rule | Callable[[Reading], Rule], rounds: int) -> tuple[float, float]:
    """The loss of a small network after a tenth of the rounds and after all, over its first."""

    def loss(w: Params, x: Array) -> Array:
        hidden = jax.nn.relu(x @ w["hidden"]["kernel"] + w["hidden"]["bias"])
        return jnp.mean((hidden @ w["head"]["kernel"] - jnp.abs(x[:, :2])) ** 2)

    rng = np.random.default_rng(0)
    x, hidden, head = (jnp.asarray(rng.normal(size=s), float) for s in [(32, 4), (4, 8), (8, 2)])
    w = {"hidden": {"kernel": hidden / 2, "bias": jnp.zeros(8)}, "head": {"kernel": head / 3}}
    reading = read(loss, w, x)
    tx = per_unit(player(reading) if needs_reading(player) else player, layout=reading)  # type: ignore[operator]
    _, grads, seen = reading.observe(w, x, needs=tx)
    _check_mechanics(tx, w, grads, seen=seen)

    def one_round(carry: tuple[Params, OptState], key: Array) -> tuple[PyTree, Array]:
        value, grads, seen = reading.observe(carry[0], x, needs=tx)
        updates, state = tx.update(grads, carry[1], carry[0], seen=seen, key=key)
        return (optax.apply_updates(carry[0], updates), state), value

    keys = jax.random.split(jax.random.key(0), rounds)
    losses = np.asarray(jax.jit(lambda: jax.lax.scan(one_round, (w, tx.init(w)), keys)[1])())
    short, long = (losses[[rounds // 10, -1]] / losses[0]).tolist()
    if not long < FALL:
        raise ValueError(
            f"The player does not train a small network: after {rounds:,} rounds its loss is "
            f"{long:.3g} times the first. Check that it moves against the gradient, and its rate."
        )
    return short, long


def check_player(
    player: Rule | Callable[[Reading], Rule],
    within: ActionSet | None = None,
    *,
    losses: str | None = None,
    refereed: bool = False,
    d: int = 4,
    rounds: int = 10_000,
) -> dict[str, tuple[float, float]]:
    """Try a rule, and say what to change if it is unfit. Passing is evidence, not proof.

    It raises a `ValueError` if the rule fails under `jit` or `vmap`, or gives NaN. A rule for one
    unit then meets streams of losses, and fails if it leaves its set or its regret does not fall.
    A rule for a layer or a whole model must train a small network instead.

    Args:
        player: an optax transformation on one vector; one made by `per_layer` or `whole`; or a
            function that takes a reading and gives one, such as `nprop_optimiser`.
        within: the action set. It defaults to the player's own.
        losses: the class on which it claims to have no regret, "linear" or "exp-concave". It
            defaults to the player's `losses` attribute, or else to "linear".
        refereed: whether it may leave the set and be projected back, as in a game.
        d: the number of weights.
        rounds: the length of the longer of two runs. The shorter is a tenth of it.

    Returns:
        For each stream, the regret per round in the shorter and in the longer run, as a share of
        the losses' scale. Or for "network", its loss after each, as a share of its first.

    >>> import deepgames as dg
    >>> check_player(optax.sgd(0.1), dg.L2Ball(1.0))
    Traceback (most recent call last):
    ValueError: The player leaves the set on random losses. End its chain with
    dg.players.project(within), or pass refereed=True to rely on a game's referee.
    """
    require_count("d", d, 2)
    require_count("rounds", rounds, 100)
    if needs_reading(player) or describe_early(player).scope in ("layer", "whole"):
        return {"network": _check_on_a_model(player, rounds)}
    require_fit(player)
    description = describe_early(player)
    chosen: Any = agreed_set(description, within)
    require_set(chosen)
    losses = losses or str(getattr(player, "losses", description.losses))
    if losses not in ("linear", "exp-concave"):
        raise ValueError(unknown("class of losses", losses, ["linear", "exp-concave"]))
    tx, arena = optax.with_extra_args_support(player), Arena(chosen, d, losses, rounds)
    _check_mechanics(tx, arena.start, arena.pull)
    _check_timetable(tx, arena.start, arena.noise)
    run = jax.jit(lambda stream, length: arena.run(tx, stream, length, refereed))
    regrets = {}
    for index, stream in enumerate(STREAMS):
        short, long = (jax.device_get(run(index, length)) for length in (rounds // 10, rounds))
        if not refereed and max(short.escape, long.escape) > 1e-4:
            raise ValueError(
                f"The player leaves the set on {stream} losses. End its chain with "
                f"dg.players.project(within), or pass refereed=True to rely on a game's referee."
            )
        if not np.all([short.is_finite, long.is_finite]):
            raise ValueError(f"The player reaches NaN on {stream} losses. Guard its divisions.")
        if long.regret > max(FALL * short.regret, SMALL):
            raise ValueError(
                f"The player's regret does not fall on {stream} {losses} losses: it is "
                f"{short.regret:.0%} of their scale a round over {rounds // 10:,} rounds, and "
                f"{long.regret:.0%} over {rounds:,}. "
                + (
                    "Its plays swing too far: regularise it, or shrink its steps."
                    if stream == "adversarial"
                    else "Check that it moves against the gradient, far enough to cross the set."
                )
            )
        regrets[stream] = float(short.regret), float(long.regret)
    return regrets
