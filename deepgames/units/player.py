"""Players: optax transformations, and reading what any of them says about itself."""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from deepgames.units.description import (
    ByLayer,
    DescribedState,
    Description,
    Figure,
    Guarantee,
    Scope,
    described_nodes,
    read_descriptions,
    rewrapped,
    unwrapped,
)
from deepgames.units.layout import EVERY_OTHER_LAYER
from deepgames.units.sets import ActionSet, require_set
from deepgames.units.trees import OptState, Params, Updates

Rule: TypeAlias = optax.GradientTransformation
Shapes: TypeAlias = Mapping[Scope, Params]  # what a player of each scope would be given

MADE_UP: Shapes = {
    "unit": jax.ShapeDtypeStruct((3,), jnp.float32),
    "layer": jax.ShapeDtypeStruct((3, 2), jnp.float32),
    "whole": jax.ShapeDtypeStruct((3,), jnp.float32),
}
_PROBING = contextvars.ContextVar("probing", default=False)


class Player(optax.GradientTransformationExtraArgs):
    """An optax transformation that knows its whole description, bound included.

    Attributes:
        within: the action set that it plays in, or None.
        bound: a function of one unit's state and weights that bounds its total regret, or None.
        bound_on: the kind of regret that `bound` is about.
        measured: like `bound`, the total regret of that kind, where the ledger does not keep it.
        losses: the class of losses on which it claims to have no regret.
    """

    description: Description | None = None  # None in a copy made by `_replace`

    @staticmethod
    def of(
        init: optax.TransformInitFn,
        update: optax.TransformUpdateExtraArgsFn,
        description: Description,
    ) -> "Player":
        player = Player(init, update)
        player.description = description
        return player

    @property
    def within(self) -> ActionSet | None:
        return describe_early(self).within

    @property
    def bound(self) -> Figure | None:
        guarantee = describe_early(self).guarantee
        return None if guarantee is None else guarantee.bound

    @property
    def bound_on(self) -> str:
        guarantee = describe_early(self).guarantee
        return "external" if guarantee is None else guarantee.kind

    @property
    def measured(self) -> Figure | None:
        guarantee = describe_early(self).guarantee
        return None if guarantee is None else guarantee.measured

    @property
    def losses(self) -> str:
        return describe_early(self).losses


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Our own players pass any tree through untouched, so that other links can be tried."""
    token = _PROBING.set(True)
    try:
        yield
    finally:
        _PROBING.reset(token)


def is_probing() -> bool:
    return _PROBING.get()


def _is_vector(weights: Params) -> bool:
    return getattr(weights, "ndim", None) == 1


def vector_player(
    start: Callable[[Array], OptState],
    move: Callable[[Array, OptState, Array], tuple[Array, OptState]],
    within: ActionSet | None,
    *,
    bound: Figure | None = None,
    bound_on: str = "external",
    measured: Figure | None = None,
    losses: str = "linear",
    metric: Literal["euclidean", "own"] = "euclidean",
    needs: Collection[str] = (),
    **facts: Any,
) -> Player:
    """Make a player for one unit, which tells a game its action set and its regret bound.

    Args:
        start: gives the first state, from the unit's weight vector.
        move: takes the gradient, the state and the weights. It gives the change to the weights and
            the next state, and must leave the weights in `within`.
        within: the set that it plays in, or None.
        bound: takes the state and the weights, and bounds the unit's total regret so far.
        bound_on: the kind of regret that is bounded. "external" is against fixed weights.
        measured: for any other kind, the total regret of that kind, with the arguments of `bound`.
        losses: "linear" or "exp-concave": the losses on which `check_player` tries it.
        metric: "own" if a Euclidean projection would be wrong for it, as for a Newton step.
        needs: keywords of `update`, such as "key", that are passed on to `move`.
        **facts: further attributes for the result.

    Returns:
        An optax transformation. Its set and its scope survive any composition; its bound does not.

    >>> import deepgames as dg
    >>> box = dg.Box(1.0)
    >>> leap = vector_player(lambda w: (), lambda g, state, w: (-jnp.sign(g) - w, state), box)
    >>> w = jnp.zeros(2)
    >>> leap.update(jnp.array([3.0, -2.0]), leap.init(w), w)[0].tolist()
    [-1.0, 1.0]
    """
    if within is not None:
        require_set(within)

    def of_inner(figure: Figure) -> Figure:
        return lambda state, w: figure(unwrapped(state), w)

    description = Description(
        scope="unit",
        within=within,
        metric=metric,
        needs=frozenset(needs),
        losses=losses,
        role=facts.pop("role", "learns"),
        guarantee=bound and Guarantee(of_inner(bound), bound_on, measured and of_inner(measured)),
        stays_within=within is not None,
        by_columns=facts.pop("by_columns", False),
    )

    def init(params: Params) -> OptState:
        if _is_vector(params):
            return DescribedState.of(start(jnp.asarray(params)), {EVERY_OTHER_LAYER: description})
        if is_probing():
            return ()
        raise ValueError(
            "This player takes one unit's vector. For a matrix or a tree of parameters, "
            "use dg.per_unit(player)."
        )

    def update(
        updates: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OptState]:
        if params is None:
            raise ValueError("This player needs its weights: call update(grads, state, params).")
        if is_probing() and not _is_vector(params):
            return updates, state
        asked = needed(description, extra)
        step, after = move(jnp.asarray(updates), unwrapped(state), jnp.asarray(params), **asked)
        return step, rewrapped(after, state)

    player = Player.of(init, update, description)
    for name, fact in facts.items():
        setattr(player, name, fact)
    return player


def needed(description: Description, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that a player asks for, from those that its `update` was given."""
    if missing := sorted(name for name in description.needs if given.get(name) is None):
        raise ValueError(f"This player needs {missing[0]}=, but its update was not given that.")
    return {name: given[name] for name in description.needs}


def keywords_of(rule: Rule) -> tuple[dict[str, bool], bool]:
    """Each keyword that its `update` names, with whether it is required; and if it takes any."""
    found = list(inspect.signature(rule.update).parameters.values())
    named = {
        argument.name: argument.default is argument.empty
        for place, argument in enumerate(found)
        if argument.kind is argument.KEYWORD_ONLY
        or (place > 2 and argument.kind is argument.POSITIONAL_OR_KEYWORD)
    }
    return named, any(argument.kind is argument.VAR_KEYWORD for argument in found)


def with_keywords(description: Description, rule: Rule) -> Description:
    named = keywords_of(rule)[0]
    needs = description.needs | {name for name, is_required in named.items() if is_required}
    return dataclasses.replace(description, needs=needs, takes=description.takes | set(named))


def require_transformation(player: object) -> None:
    if not (hasattr(player, "init") and hasattr(player, "update")):
        raise ValueError(
            f"A player is an optax transformation such as optax.sgd(0.1), but got {player!r}."
        )


class CannotStart(ValueError):
    """A player's `init` failed on the weights that it was given."""


def _described_part(player: Rule, like: Params, scope: Scope) -> list[DescribedState]:
    """Traced and not run, but for any radius that is an array."""

    def start() -> list[DescribedState]:
        state = player.init(jax.tree.map(jnp.zeros_like, like))
        return [rewrapped(None, node) for node in described_nodes(state)]

    try:
        nodes = jax.eval_shape(start)
    except Exception as error:  # a user's rule can fail in any way
        hint = " If it is meant for a whole tree, use dg.whole(...)." if scope != "whole" else ""
        raise CannotStart(f"The player cannot start: {error}{hint}") from error
    return jax.jit(start)() if jax.tree.leaves(nodes) else nodes


def describe(player: Rule, shapes: Shapes) -> ByLayer:
    """What any transformation says about itself. One that says nothing plays as a unit."""
    stated = getattr(player, "description", None)
    if stated is not None and (stated.scope == "layer" or stated.guarantee or stated.stays_within):
        return {EVERY_OTHER_LAYER: stated}
    failures: dict[Scope, CannotStart] = {}
    for tried, like in shapes.items():  # its scope is not yet known, nor so what it will accept
        try:
            nodes = _described_part(player, like, tried)
        except CannotStart as failure:
            failures[tried] = failure
            continue
        scope = read_descriptions(nodes)[EVERY_OTHER_LAYER].scope or "unit"
        if scope in failures:
            raise failures[scope]
        nodes = nodes if scope == tried else _described_part(player, shapes[scope], scope)
        found = read_descriptions(nodes, scope)
        return {name: with_keywords(each, player) for name, each in found.items()}
    raise failures[stated.scope if stated is not None and stated.scope else "unit"]


def describe_early(player: Rule) -> Description:
    """The description before any weights are known. It is read again once they are."""
    if (stated := getattr(player, "description", None)) is not None:
        return stated
    try:
        nodes = _described_part(player, MADE_UP["unit"], "unit")
    except CannotStart:  # it may well need weights of another shape
        return Description()
    found = read_descriptions(nodes)
    return found.get("", found[EVERY_OTHER_LAYER])  # a bare vector is the layer with no name
