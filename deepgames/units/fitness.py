"""Refusing optax rules that would do something other than their user meant, by what they do."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend import core

from deepgames._xla.jaxprs import operations
from deepgames.units.description import Scope
from deepgames.units.player import (
    MADE_UP,
    Rule,
    describe_early,
    probing,
    require_transformation,
)
from deepgames.units.trees import Params, find_states

_A_LAYER = {"layer": {"kernel": np.zeros((6, 5)), "bias": np.zeros(5)}}
# These only move numbers about, so a vector and a matrix may well need different ones.
_REARRANGING = frozenset(
    "broadcast_in_dim concatenate convert_element_type copy jit reshape slice split squeeze "
    "transpose".split()
)


def _first_round(rule: Rule, like: Params, with_loss: bool = False) -> core.ClosedJaxpr | None:
    """The traced program whose results are a first update, or None if the rule fails on `like`."""

    def loss(params: Params, key: object = None, obj_fn: object = None) -> Array:
        # A line search insists that its value function names every other keyword.
        return optax.tree.vdot(params, params)

    def first_round(g: Params, w: Params) -> Params:
        extra = {"value": loss(w), "grad": g, "value_fn": loss, "obj_fn": loss} if with_loss else {}
        tx = optax.with_extra_args_support(rule)
        return tx.update(g, tx.init(w), w, key=jax.random.key(0), **extra)[0]

    like = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, jnp.result_type(float)), like)
    try:
        with probing():
            return jax.make_jaxpr(first_round)(like, like)
    except Exception:  # no verdict: if it fails on real weights too, the user sees that error
        return None


def _require_only_gradients(rule: Rule, like: Params) -> None:
    program = _first_round(rule, [like])
    if program is None and _first_round(rule, [like], with_loss=True) is not None:
        raise ValueError(
            "This optimiser needs the loss's value or a value function (a line search, L-BFGS, "
            "a Polyak step), but a player is given only gradients and weights. Run it in your own "
            "loop, as optax.chain(dg.track_regret(), optimiser)."
        )
    if program is not None and [out.shape for out in program.out_avals] == [like.shape[1:]]:
        raise ValueError(
            "This optimiser sums its gradient over the first axis, as if it held each example's "
            "gradient, but a player is given their mean. Run it in your own loop, followed by "
            "dg.track_regret()."
        )


def _arithmetic(rule: Rule, like: Params) -> collections.Counter[str] | None:
    if (program := _first_round(rule, like)) is None:
        return None
    return collections.Counter(name for name in operations(program) if name not in _REARRANGING)


def _require_blind_to_shapes(rule: Rule, params: Params) -> None:
    """A unit's vector has no name and one axis, so a rule must not choose what to do by either."""
    # A leaf of each name and rank, and large enough that Adafactor would factor it.
    named = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((160, 150, 4, 3, 2, 2)[: np.ndim(leaf)], jnp.float32),
        params,
    )
    vectors = [jax.ShapeDtypeStruct((leaf.size,), leaf.dtype) for leaf in jax.tree.leaves(named)]
    on_a_model = _arithmetic(rule, named)
    if on_a_model is not None and on_a_model != _arithmetic(rule, vectors):
        raise ValueError(
            "This optimiser treats weights by their shape or their name: it works on matrices, as "
            "Muon and Adafactor do, or it has a mask. On one unit's vector it would silently be "
            "another rule. Use dg.whole(optimiser), or `whole: true` in a config. With no mask, "
            "dg.per_layer(optimiser) gives it each layer's matrix and lets units sleep. If you do "
            "mean its rule for vectors, use optax.flatten(optimiser)."
        )


def saves_gradients_up(rule: Rule, like: Params) -> bool:
    """Whether it holds one of optax's links that move only every few rounds."""
    kinds = optax.MultiStepsState, optax.ApplyEvery
    try:
        with probing():
            state = jax.eval_shape(rule.init, like)
    except Exception:  # no verdict, as above
        return False
    return bool(find_states(state, kinds))


def require_fit(rule: Rule, scope: Scope | None = None, params: Params | None = None) -> None:
    """Refuse a rule that cannot play in `scope`, by default its own. `params` gives real names."""
    require_transformation(rule)
    scope = scope or describe_early(rule).scope or "unit"
    _require_only_gradients(rule, MADE_UP[scope])
    if scope == "whole":
        return
    if scope == "unit":
        _require_blind_to_shapes(rule, _A_LAYER if params is None else params)
    if params is None and saves_gradients_up(rule, [MADE_UP[scope]]):
        raise ValueError(
            "This optimiser saves gradients up and moves only every few rounds, as "
            "optax.MultiSteps does. Units sleep in some rounds, so their updates would be late or "
            "lost. Put it outside the units: dg.whole(optax.MultiSteps(dg.per_unit(rule), k))."
        )
