"""Running a player's move so that the CPU makes no more passes over memory than plain optax does.

Rewrites of the traced move, none of which changes an awake unit's numbers:

- Choosing between old and new state after the move leaves the update reading the old state, so
  XLA copies each array before overwriting it. Here the choice is made as each array is computed.
- No choice can be fused into a C++ kernel. If it `idles_on_zero`, a sleeper gives it zero instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.jaxprs import Equation, bind, evaluate

_IDLES = "idles_on_zero"


def idles_on_zero(function: Callable[[PyTree, Array], PyTree]) -> Callable[[PyTree, Array], PyTree]:
    """Marks `function(arrays, g) -> (arrays, ...)` as changing no bit of them when g is zero.

    A sleeper is then given a zero, and its arrays need no choosing.
    """

    def marked(arrays: PyTree, g: Array) -> PyTree:
        return function(arrays, g)

    marked.__name__ = _IDLES
    return jax.jit(marked)


def _select(is_awake: Array, new: Array, old: Array) -> Array:
    is_key = jnp.issubdtype(old.dtype, jax.dtypes.prng_key)
    return jnp.where(is_awake, new if is_key else jnp.asarray(new, old.dtype), old)


def _chooses_early() -> bool:
    return jax.default_backend() == "cpu"  # no gain has been measured elsewhere


def _inlined(eqn: Equation, inputs: list[Any]) -> list[Any]:
    is_call = eqn.primitive.name == "jit"
    return evaluate(eqn.params["jaxpr"], inputs, _inlined) if is_call else bind(eqn, inputs)


def move_if_awake(
    move: Callable[[PyTree], tuple[Array, PyTree]],
    old: PyTree,
    is_awake: Array,
    cuts: Sequence[slice],
) -> tuple[list[Array], PyTree]:
    """`move(old)` is (update, state). Returns the update's `cuts`, and the state.

    Asleep, the state is `old` and the update is -0.0, the only number whose addition changes no
    bit of any weight.
    """
    program, shapes = jax.make_jaxpr(lambda: move(old), return_shape=True)()
    if len({jax.tree.structure(shapes[1]), jax.tree.structure(old)}) > 1:
        raise ValueError("The player's state changes structure in update. Try dg.check_player.")
    if getattr(shapes[0], "shape", ())[:1] != (cuts[-1].stop,):
        raise ValueError(f"The player's update is {shapes[0]}, not a vector of {cuts[-1].stop}.")
    outputs, before = program.jaxpr.outvars, jax.tree.leaves(old)
    early = {
        id(var): value
        for var, value in zip(outputs[1:], before, strict=True)
        # Scalars cost nothing to copy, and may steer loops, which should see what they expect.
        if value.ndim
        and _chooses_early()
        and (var.aval.shape, var.aval.dtype) == (value.shape, value.dtype)
        and sum(var is other for other in outputs) == 1
    }
    chosen = set()

    def choose_early(var: object, value: Array) -> Array:
        if id(var) not in early or id(var) in chosen:
            return value
        chosen.add(id(var))
        return _select(is_awake, value, early[id(var)])

    def apply(eqn: Equation, inputs: list[Any]) -> list[Any]:
        if eqn.params.get("name") == _IDLES:
            *arrays, g = inputs
            pairs = zip(eqn.outvars, arrays, strict=False)
            chosen.update(id(var) for var, array in pairs if early.get(id(var)) is array)
            inputs = [*arrays, jnp.where(is_awake, g, 0)]
        return list(map(choose_early, eqn.outvars, _inlined(eqn, inputs)))

    update, *new = evaluate(program, (), apply)
    after = [
        value if id(var) in chosen else _select(is_awake, value, kept)
        for var, value, kept in zip(outputs[1:], new, before, strict=True)
    ]
    pieces = [jnp.where(is_awake, update[cut], -0.0) for cut in cuts]
    return pieces, jax.tree.unflatten(jax.tree.structure(old), after)


def move_units(
    move: Callable[..., Any], in_axes: PyTree, out_axes: PyTree, by_columns: bool
) -> Any:
    """`jax.vmap(move)` over units; or `move` itself, for a rule that takes a column a unit.

    Such a rule sums over rows as `inner` does, which `vmap` would turn into slower products.
    """
    return (
        move if by_columns and jax.default_backend() == "cpu" else jax.vmap(move, in_axes, out_axes)
    )


T = TypeVar("T")


def not_before(earlier: PyTree[Array], tree: T) -> T:
    """`tree` as it is, but made to wait for the arrays in `earlier`.

    XLA overwrites an array in place only if all that reads it is certain to come first. An
    `optimization_barrier` is gone by the time that it decides, so this is a real dependence.
    """

    def waiting(earlier: PyTree[Array], tree: T) -> T:
        is_negative = sum(jnp.sum(leaf) for leaf in jax.tree.leaves(earlier)) < 0
        is_true = is_negative | ~is_negative
        return jax.tree.map(lambda value: jnp.where(is_true, value, 0), tree)

    return jax.lax.platform_dependent(earlier, tree, cpu=waiting, default=lambda _, same: same)
