"""Running a player's move so that XLA makes no more passes over memory than plain optax does.

Two rewrites of the traced move, neither of which changes an awake unit's numbers:

- Choosing between old and new state after the move leaves the update reading the old state, so
  XLA copies each array before overwriting it. Here the choice is made as each array is computed.
- An update that is cut into kernel and bias afterwards is first written out whole. Here the cuts
  move up through elementwise operations, so that each piece fuses with adding it to the weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

_ELEMENTWISE = frozenset(
    "abs add convert_element_type div integer_pow max min mul neg rsqrt select_n sign sqrt "
    "sub".split()
)


def _select(is_awake: Array, new: Array, old: Array) -> Array:
    is_key = jnp.issubdtype(old.dtype, jax.dtypes.prng_key)
    return jnp.where(is_awake, new if is_key else jnp.asarray(new, old.dtype), old)


def _bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


class _Replay:
    """Evaluates a jaxpr, calls inlined, and remembers how its elementwise values were made."""

    def __init__(self) -> None:
        self.recipes: dict[int, tuple[Any, list[Any], Any]] = {}

    def run(self, program: Any, arguments: Sequence[Any], amend: Callable[..., Any]) -> list[Any]:
        jaxpr = program.jaxpr
        names, given = [*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments]
        values = dict(zip(names, given, strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            inputs = [read(var) for var in eqn.invars]
            if eqn.primitive.name == "jit":
                results = self.run(eqn.params["jaxpr"], inputs, lambda _, value: value)
            else:
                results = _bind(eqn, inputs)
                if eqn.primitive.name in _ELEMENTWISE:  # the result is held so that its id lasts
                    self.recipes[id(results[0])] = eqn, inputs, results[0]
            values.update((v, amend(v, r)) for v, r in zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def rows(self, whole: Array, cut: slice) -> Array:
        @functools.cache
        def remake(made: int) -> Array:
            eqn, inputs, _ = self.recipes[made]
            return _bind(eqn, [part(value) for value in inputs])[0]

        def part(value: Any) -> Any:
            if jnp.shape(value)[:1] != whole.shape[:1]:  # a scalar, or an axis that broadcasts
                return value
            return remake(id(value)) if id(value) in self.recipes else value[cut]

        return part(whole)


def move_if_awake(
    move: Callable[[Any], tuple[Array, Any]], old: Any, is_awake: Array, cuts: Sequence[slice]
) -> tuple[list[Array], Any]:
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
        and (var.aval.shape, var.aval.dtype) == (value.shape, value.dtype)
        and sum(var is other for other in outputs) == 1
    }
    chosen = set()

    def choose_early(var: Any, value: Array) -> Array:
        if id(var) not in early:
            return value
        chosen.add(id(var))
        return _select(is_awake, value, early[id(var)])

    replay = _Replay()
    update, *new = replay.run(program, (), choose_early)
    after = [
        value if id(var) in chosen else _select(is_awake, value, kept)
        for var, value, kept in zip(outputs[1:], new, before, strict=True)
    ]
    pieces = [jnp.where(is_awake, replay.rows(update, cut), -0.0) for cut in cuts]
    return pieces, jax.tree.unflatten(jax.tree.structure(old), after)
