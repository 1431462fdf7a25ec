"""What a player may say about itself. Any optax transformation is a player without it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.units.sets import ActionSet, require_set


class Described(optax.GradientTransformationExtraArgs):
    """An optax transformation with attributes.

    within: the set that it keeps itself in.
    bound: (state, weights) -> a bound on its total regret so far.
    bound_on: the kind of regret that `bound` is about.
    measured: (state, weights) -> its total regret of that kind, where the ledger lacks it.
    losses: the class of losses on which it claims to have no regret.
    stays_within: it ends each round in `within`, so that the referee need not look.
    by_columns: its `update` also takes a matrix, a column a unit, which beats `vmap` on the CPU.
    is_whole: it takes a layer or a network, not one unit, and never sleeps.
    """

    within: ActionSet | None = None
    bound: Callable[[Any, Array], Array] | None = None
    bound_on: str = "external"
    measured: Callable[[Any, Array], Array] | None = None
    losses: str = "linear"
    stays_within: bool = False
    by_columns: bool = False
    is_whole: bool = False


class Unconfined(NamedTuple):
    """Marks the state of a player that has a metric of its own and no set.

    The referee's Euclidean projection would be wrong for it. The mark is in the state because
    `optax.chain` drops attributes.
    """


def is_unconfined(player: Any) -> bool:
    with contextlib.suppress(Exception):  # a rule may well fail on the made-up vector
        state = jax.eval_shape(player.init, jax.ShapeDtypeStruct((3,), jnp.float32))
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Unconfined))
        return any(isinstance(node, Unconfined) for node in nodes)
    return False


def describe(init: Callable[..., Any], update: Callable[..., Any], **facts: Any) -> Described:
    player = Described(init, update)
    player.__dict__.update(facts)
    return player


def vector_player(
    start: Callable[[Array], Any],
    move: Callable[[Array, Any, Array], tuple[Array, Any]],
    within: ActionSet | None,
    **facts: Any,
) -> Described:
    """A player from `start(w) -> state` and `move(g, state, w) -> (update, state)`."""
    if within is not None:
        require_set(within)

    def init(params: Any) -> Any:
        if getattr(params, "ndim", None) != 1:
            raise ValueError(
                "This player takes one unit's vector. For a matrix or a tree of parameters, "
                "use dg.per_unit(player)."
            )
        return start(jnp.asarray(params))

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Array, Any]:
        if params is None:
            raise ValueError("This player needs its weights: call update(grads, state, params).")
        return move(jnp.asarray(updates), state, jnp.asarray(params))

    return describe(init, update, within=within, stays_within=within is not None, **facts)


def whole(tx: optax.GradientTransformation) -> Described:
    """Run `tx` as it is on a whole layer or network: no vmap over units, and no sleeping.

    `whole(optax.adam(1e-3))` is plain Adam. `optax.adam(1e-3)` as a player is sleeping Adam, in
    which each unit has its own clock and stands still while asleep.
    """
    require_player(tx, is_whole=True)
    facts = getattr(tx, "__dict__", {}) | {"is_whole": True}
    return describe(*optax.with_extra_args_support(tx), **facts)


def is_whole(player: Any) -> bool:
    return getattr(player, "is_whole", False)


def require_player(player: Any, *, is_whole: bool = False) -> None:
    """Refuse what is no transformation, or an optax rule that cannot work as a player."""
    if not (hasattr(player, "init") and hasattr(player, "update")):
        raise ValueError(
            f"A player is an optax transformation such as optax.sgd(0.1), but got {player!r}."
        )
    tx, w = optax.with_extra_args_support(player), jax.ShapeDtypeStruct((3,), jnp.float32)
    state, missing = None, ""
    # A rule may well fail on the made-up vector, so only the two known faults count here.
    with contextlib.suppress(Exception):
        state = jax.eval_shape(tx.init, w)
        try:
            jax.eval_shape(tx.update, w, state, w)
        except (TypeError, ValueError) as error:
            missing = str(error)
    if "obj_fn" in missing or "missing" in missing and "'value" in missing:
        raise ValueError(
            "This optimiser needs the loss's value or a value function (a line search, L-BFGS, "
            "a Polyak step), but a player is given only gradients and weights."
        )
    if "DifferentiallyPrivateAggregateState" in str(jax.tree.structure(state)):
        raise ValueError("This optimiser needs each example's gradient, but is given their mean.")
    if not is_whole and "MuonState" in str(jax.tree.structure(state)):
        raise ValueError(
            "Muon works on matrices, and on one unit's vector would silently be Adam. "
            "Use dg.whole(...), or `whole: true` in a config."
        )
