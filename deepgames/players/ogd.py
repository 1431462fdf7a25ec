"""Online gradient descent (Zinkevich 2003), which in a network is backpropagation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from deepgames.units.checks import require_positive, require_rate
from deepgames.units.player import Player, vector_player
from deepgames.units.sets import ActionSet
from deepgames.units.sums import Sum, inner


class DescentState(NamedTuple):
    rounds: Array
    squares: Sum  # Σ ‖g‖²
    weighted_squares: Sum  # Σ η ‖g‖²
    inverse_rate: Array  # 1/η of the last round
    inverse_rate_falls: Array  # how far 1/η has fallen in all: 0 for non-increasing steps


def rate_at(learning_rate: optax.ScalarOrSchedule, rounds: Array) -> Any:
    return learning_rate(rounds) if callable(learning_rate) else learning_rate


def projected_step(within: ActionSet | None, w: Array, step: Array) -> Array:
    return step if within is None else within.project(w + step) - w


def _descent(rate: Callable[[Array, Array, int], Any], within: ActionSet | None) -> Player:
    """OGD whose step is `rate(earlier rounds, Σ‖g‖² with this round's, d)`."""

    def start(w: Array) -> DescentState:
        empty = [Sum.zeros((), w.dtype) for _ in range(3)]
        return DescentState(jnp.zeros((), jnp.int32), empty[0], empty[1], *empty[2])

    def move(g: Array, state: DescentState, w: Array) -> tuple[Array, DescentState]:
        square = inner(g, g)
        squares = state.squares.add(square)
        eta = jnp.asarray(rate(state.rounds, squares.value, w.size), state.inverse_rate.dtype)
        # A zero gradient adds no regret and moves nothing, so its step size is not in the bound.
        inverse = jnp.where(jnp.any(g != 0), 1 / eta, state.inverse_rate)
        falls = state.inverse_rate_falls + jnp.fmax(state.inverse_rate - inverse, 0)
        weighted = state.weighted_squares.add(eta * square)
        state = DescentState(optax.safe_increment(state.rounds), squares, weighted, inverse, falls)
        return projected_step(within, w, -eta.astype(g.dtype) * g), state

    def bound(state: DescentState, w: Array) -> Array:
        assert within is not None
        rises = state.inverse_rate + state.inverse_rate_falls
        return (within.diameter(w.size) ** 2 * rises + state.weighted_squares.value) / 2

    return vector_player(start, move, within, bound=None if within is None else bound)


def ogd(learning_rate: optax.ScalarOrSchedule, within: ActionSet | None = None) -> Player:
    """Online gradient descent: step against the gradient, then project back onto the set.

    In a set of diameter D, with rates η that never grow, total regret is at most
    D²/(2η_T) + ½ Σ η_t ‖g_t‖². Where rates do grow, `bound` has the sum of all rises of 1/η in
    place of 1/η_T.

    Args:
        learning_rate: a number, or an optax schedule over the rounds in which the unit is awake.
        within: the action set to stay in. With none, it does not project and has no bound.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> import jax
    >>> player, w = ogd(0.5), jnp.array([1.0, 2.0])
    >>> update, _ = jax.jit(player.update)(jnp.array([2.0, 0.0]), player.init(w), w)
    >>> [round(v, 3) for v in (w + update).tolist()]
    [0.0, 2.0]

    Reference: Zinkevich, "Online Convex Programming and Generalized Infinitesimal Gradient Ascent",
    2003.
    """
    require_rate("learning_rate", learning_rate)
    return _descent(lambda rounds, *_: rate_at(learning_rate, rounds), within)


def ogd_sqrt(learning_rate: float, within: ActionSet | None = None) -> Player:
    """Online gradient descent whose rate falls as 1/√t, in a unit's t-th waking round.

    Its bound is that of `ogd`.

    Args:
        learning_rate: the rate in the first round.
        within: the action set to stay in. With none, it does not project and has no bound.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> import jax
    >>> player, w = ogd_sqrt(0.5), jnp.array([1.0, 2.0])
    >>> update, _ = jax.jit(player.update)(jnp.array([2.0, 0.0]), player.init(w), w)
    >>> [round(v, 3) for v in (w + update).tolist()]
    [0.0, 2.0]

    Reference: Zinkevich, "Online Convex Programming and Generalized Infinitesimal Gradient Ascent",
    2003.
    """
    require_positive("learning_rate", learning_rate)
    return _descent(
        lambda rounds, squares, _: learning_rate / jnp.sqrt(rounds.astype(squares.dtype) + 1),
        within,
    )


def ogd_adaptive(learning_rate: float | None = None, within: ActionSet | None = None) -> Player:
    """Online gradient descent whose rate is divided by √(Σ‖g‖²), over the gradients so far.

    Its bound is that of `ogd`.

    Args:
        learning_rate: the length of the first step. In a set of diameter D it defaults to D/√2, for
            which total regret is at most D √(2 Σ‖g‖²), at any scale of the losses.
        within: the action set to stay in. With none, it does not project and has no bound.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> import jax
    >>> player, w = ogd_adaptive(1.0), jnp.array([0.0, 0.0])
    >>> update, _ = jax.jit(player.update)(jnp.array([30.0, 40.0]), player.init(w), w)
    >>> [round(v, 3) for v in (w + update).tolist()]
    [-0.6, -0.8]
    """
    require_rate_or_set(learning_rate, within)

    def rate(_: Array, squares: Array, d: int) -> Array:
        scale: Any = (
            within.diameter(d) / 2**0.5 if within and learning_rate is None else learning_rate
        )
        return scale / jnp.sqrt(jnp.where(squares > 0, squares, 1))

    return _descent(rate, within)


def require_rate_or_set(learning_rate: float | None, within: ActionSet | None) -> None:
    if learning_rate is not None:
        require_positive("learning_rate", learning_rate)
    elif within is None:
        raise ValueError("Give a learning_rate, or a set (within) whose size can decide it.")
