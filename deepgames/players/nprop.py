"""NProp (Balduzzi 2015, Algorithm 2): the Online Newton Step as a unit's rule.

Its matrix A = εI + Σ g gᵀ is kept as the factors of its inverse, A⁻¹ = Lᵀ diag(1/pivots) L.
Updating A⁻¹ itself loses definiteness in float32. Here the pivots only grow, so it cannot. L is
lower triangular with ones on its diagonal. It is padded to a multiple of 8 and cut into tiles of 4
rows and 8 columns. Tiles that are all zero are left out, and the rest are kept in reading order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from deepgames._xla.in_place import not_before
from deepgames._xla.nprop_kernel import with_kernel
from deepgames.players.metric_projection import Product, project_in_metric
from deepgames.players.ogd import rate_at
from deepgames.units.checks import require, require_positive, require_rate, unknown
from deepgames.units.player import Player, vector_player
from deepgames.units.sets import ActionSet, require_set
from deepgames.units.sums import inner, times, wide

ROWS, COLUMNS = 4, 8


class Factors(NamedTuple):
    tiles: Float[Array, "tiles 4 8"]
    pivots: Float[Array, "bands 4"]  # a band is a row of tiles


def _padded(d: int) -> int:
    return d + -d % COLUMNS


def _kept(size: int) -> np.ndarray:
    """bool[bands, tiles across]"""
    return np.tri(size // COLUMNS, dtype=bool).repeat(COLUMNS // ROWS, axis=0)


def _grid(by_tile: Array, size: int) -> Array:
    """A value for each tile, set out as [bands, tiles across, ...] with zeros for the rest."""
    kept, zero = _kept(size), jnp.zeros_like(by_tile[:1])
    return jnp.concatenate([zero, by_tile])[kept * kept.cumsum().reshape(kept.shape)]


def scaled_identity(d: int, scale: float | Array, dtype: DTypeLike) -> Factors:
    """For A = scale I."""
    size = _padded(d)
    band, across = (jnp.asarray(index)[:, None, None] for index in np.nonzero(_kept(size)))
    row, column = ROWS * band + jnp.arange(ROWS)[:, None], COLUMNS * across + jnp.arange(COLUMNS)
    return Factors((row == column).astype(dtype), jnp.full((size // ROWS, ROWS), scale, dtype))


def inverse_root(factors: Factors, d: int) -> Float[Array, "d d"]:
    """T, with A⁻¹ = TᵀT."""
    size = factors.pivots.size
    lower = _grid(factors.tiles, size).swapaxes(1, 2).reshape(size, size)
    return (lower * jax.lax.rsqrt(factors.pivots.reshape(size, 1)))[:d, :d]


def _portable_update(factors: Factors, g: Array) -> tuple[Factors, Array]:
    """Bierman's update (Factorization Methods for Discrete Sequential Estimation, 1977).

    With f = Lg, v = f/pivots and α_j = 1 + Σ_{i<j} f_i v_i, pivot j gains f_j²/α_j, and row j of L
    loses (f_j/α_j) Σ_{i<j} v_i L_i.
    """
    (tiles, pivots), size = factors, factors.pivots.size
    band, across = np.nonzero(_kept(size))
    facing = jnp.pad(g, (0, size - g.size)).reshape(-1, COLUMNS)[across]
    products = [tiles[..., k] * facing[:, k, None] for k in range(COLUMNS)]  # `sum` is slower
    f = _grid(sum(products[1:], products[0]), size).sum(axis=1)
    v = f / pivots
    alpha = jnp.cumsum(jnp.pad((f * v).ravel(), (1, 0), constant_values=1))
    pull = f / alpha[:-1].reshape(f.shape)
    terms = [tiles[:, k] * v[band, k, None] for k in range(ROWS)]
    # Sums over earlier bands, as a product: `cumsum` down a matrix is very slow on the CPU.
    of_bands = _grid(sum(terms[1:], terms[0]), size).reshape(len(f), size)
    pushed = times(jnp.tri(len(f) + 1, len(f), -1, g.dtype), of_bands)
    earlier = pushed.reshape(len(pushed), -1, 1, COLUMNS)[band, across]
    for k, term in enumerate(terms[:-1]):
        earlier += jnp.where(jnp.arange(ROWS)[:, None] > k, term[:, None], 0)
    tiles = jnp.where(jnp.any(g != 0), tiles - pull[band, :, None] * earlier, tiles)
    return Factors(tiles, pivots + f * pull), pushed[-1, : g.size] / alpha[-1]


_update = with_kernel(_portable_update)


def add_outer(factors: Factors, g: Array) -> tuple[Factors, Array]:
    """The factors for A + g gᵀ, and (A + g gᵀ)⁻¹g."""
    # The kernel finds each unit's memory from the gradient's size.
    size = _padded(g.size)
    shapes = (int(_kept(size).sum()), ROWS, COLUMNS), (size // ROWS, ROWS)
    if g.ndim != 1 or (factors.tiles.shape, factors.pivots.shape) != shapes:
        raise ValueError(f"NProp's state was not made for a gradient of shape {g.shape}.")
    return _update(factors, g.astype(factors.tiles.dtype))


class NPropState(NamedTuple):
    rounds: Array
    factors: Factors
    largest_square: Array | None  # of a gradient's norm, which Theorem 6 takes to be bounded


def nprop(
    learning_rate: optax.ScalarOrSchedule, epsilon: float, within: ActionSet | None = None
) -> Player:
    """NProp: each unit takes the Online Newton Step, with a curvature matrix of its own.

    The matrix A starts at epsilon times the identity, and gains g gᵀ in each waking round. The step
    is -learning_rate A⁻¹g, projected in the norm of A. A unit of d weights holds d²/2 numbers.

    Args:
        learning_rate: a number, or an optax schedule over the rounds in which the unit is awake.
        epsilon: the starting curvature. A larger one makes the first steps smaller.
        within: the action set to stay in, if any. Give it here, as only NProp can project in its
            norm.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> player, w = nprop(1.0, epsilon=3.0), jnp.zeros(1)
    >>> round(jax.jit(player.update)(jnp.ones(1), player.init(w), w)[0].item(), 6)  # -1 / (3 + 1)
    -0.25

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Algorithm 2.
    """
    require_rate("learning_rate", learning_rate)
    require_positive("epsilon", epsilon)
    return _newton(lambda _: (learning_rate, epsilon), within)


def _project(within: ActionSet, w: Array, factors: Factors) -> Array:
    def root_products(w: Array) -> tuple[Product, Product]:
        # Tied to w, or XLA would unpack the factors in every round, not only those that project.
        root = inverse_root(not_before(w, factors), w.size)
        return (lambda v: times(v, root)), (lambda v: times(root, v))

    return project_in_metric(within, w, root_products)


def _newton(
    constants: Callable[[int], tuple[Any, Any]], within: ActionSet | None, **facts: Any
) -> Player:
    """`constants(d)` is the learning rate and epsilon."""

    def start(w: Array) -> NPropState:
        factors = scaled_identity(w.size, constants(w.size)[1], wide(w.dtype))
        largest = jnp.zeros((), w.dtype) if "bound" in facts else None
        return NPropState(jnp.zeros((), jnp.int32), factors, largest)

    def move(g: Array, state: NPropState, w: Array) -> tuple[Array, NPropState]:
        factors, direction = add_outer(state.factors, g)
        step = -jnp.asarray(rate_at(constants(w.size)[0], state.rounds), w.dtype) * direction
        if within is not None:
            step = _project(within, w + step, factors) - w
        largest = jax.tree.map(lambda most: jnp.maximum(most, inner(g, g)), state.largest_square)
        rounds = optax.safe_increment(state.rounds)
        return step.astype(w.dtype), NPropState(rounds, factors, largest)

    return vector_player(start, move, within, losses="exp-concave", metric="own", **facts)


def nprop_theorem(within: ActionSet, gradient_bound: float, alpha: float) -> Player:
    """NProp with the constants for which it has logarithmic regret. They are too cautious to train.

    In a set of diameter D, with β = ½ min(1/(4LD), α), the rate is 1/β and epsilon is 1/(βD)².
    After T waking rounds, a unit of d weights then has regret in the error itself (PS-Pred) of at
    most 5 d (1/α + LD) ln T. `bound` is NaN where the theorem does not apply: before the second
    waking round, or once a gradient has passed L.

    Args:
        within: the action set.
        gradient_bound: L, a bound on the norm of every gradient.
        alpha: α, such that exp(-α loss) is concave on the set. `exp_concavity` gives it.

    Returns:
        A player: an optax transformation on one unit's vector.

    >>> import deepgames as dg
    >>> nprop_theorem(dg.L2Ball(1.0), gradient_bound=4.0, alpha=0.125).bound_on
    'ps_pred'

    Reference: Balduzzi, "Deep Online Convex Optimization by Putting Forecaster to Sleep", 2015,
    Theorem 6.
    """
    require_set(within)
    require_positive("gradient_bound", gradient_bound)
    require_positive("alpha", alpha)

    def constants(d: int) -> tuple[Any, Any]:
        diameter = within.diameter(d)
        beta = jnp.minimum(1 / (4 * gradient_bound * diameter), alpha) / 2
        return 1 / beta, 1 / (beta * diameter) ** 2

    def bound(state: NPropState, w: Array) -> Array:
        factor = 5 * w.size * (1 / alpha + gradient_bound * within.diameter(w.size))
        assert state.largest_square is not None
        within_limit = state.largest_square <= gradient_bound**2 * (1 + 8 * jnp.finfo(w.dtype).eps)
        rounds = state.rounds.astype(w.dtype)
        return jnp.where((rounds >= 2) & within_limit, factor * jnp.log(rounds), jnp.nan)

    return _newton(constants, within, bound=bound, bound_on="ps_pred")


def exp_concavity(loss: str, output_bound: float, target_bound: float | None = None) -> Any:
    """The largest α for which exp(-α loss) is concave, which `nprop_theorem` needs.

    It is the least value of ℓ''/ℓ'² on the outputs that can occur.

    Args:
        loss: "squared" for ‖output - y‖², "logistic" for log(1 + exp(-y output)) with one output,
            or "log" for -log(output).
        output_bound: a bound on the outputs' norm. It must hold for all weights in the unit's set,
            and not only for those played.
        target_bound: for the squared loss, a bound on the norm of y.

    Returns:
        The number α.

    >>> exp_concavity("squared", output_bound=1.0, target_bound=1.0)
    0.125
    """
    require_positive("output_bound", output_bound)
    if loss == "squared":
        require("target_bound", target_bound, lambda value: value >= 0, "0 or more")
        assert target_bound is not None
        return 1 / (2 * (output_bound + target_bound) ** 2)
    if loss == "logistic":
        return jnp.exp(-output_bound)
    if loss == "log":
        return 1.0
    why = "The hinge is not exp-concave. " if loss == "hinge" else ""
    raise ValueError(why + unknown("loss", loss, ["squared", "logistic", "log"]))
