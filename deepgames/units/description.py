"""What a player says about itself, and how that travels through optax's combinators.

`optax.chain` and its like keep a transformation's state and drop everything else. So a player's
`init` wraps its state in a `DescribedState`, and any composition can be read from its first state.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from flax import serialization
from jax import Array

from deepgames.units.alarm import is_accumulating
from deepgames.units.layout import EVERY_OTHER_LAYER
from deepgames.units.sets import BUILT_IN, ActionSet, same_set
from deepgames.units.trees import OptState

Scope: TypeAlias = Literal["unit", "layer", "whole"]
Figure: TypeAlias = Callable[[OptState, Array], Array]  # of one unit's state and weights

_SEES = {
    "unit": "one unit's vector",
    "layer": "one layer's matrix (dg.per_layer)",
    "whole": "all the weights (dg.whole or dg.per_unit)",
}


class Guarantee(NamedTuple):
    bound: Figure  # on the unit's total regret so far
    kind: str  # of the regret that is bounded
    measured: Figure | None  # the total regret of that kind, where the ledger does not keep it


@dataclasses.dataclass(frozen=True)
class Description:
    """The defaults describe a plain optax transformation, which says nothing."""

    scope: Scope | None = None  # what it is given to move; None suits any scope
    within: ActionSet | None = None
    metric: Literal["euclidean", "own"] = "euclidean"  # the norm in which it must be projected
    needs: frozenset[str] = frozenset()  # keywords that its `update` must be given
    takes: frozenset[str] = frozenset()  # keywords that it would use, but can do without
    losses: str = "linear"  # the class of losses on which it claims to have no regret
    role: Literal["learns", "projects", "watches"] = "learns"
    # These hold only for the player alone.
    guarantee: Guarantee | None = None
    stays_within: bool = False  # it ends each round in its set, so the referee need not look
    by_columns: bool = False  # its `update` also takes a matrix, with a column for each unit
    ignores_sleepers: bool = False  # as a layer's player, it need not be given zeros for them

    def composed(self) -> "Description":
        """What is still true once other links change its gradients or its moves."""
        return dataclasses.replace(
            self, guarantee=None, stays_within=False, by_columns=False, ignores_sleepers=False
        )

    @property
    def cannot_be_projected(self) -> bool:
        """Only the player itself can project in its own metric, and it was given no set."""
        return self.metric == "own" and self.within is None


ByLayer: TypeAlias = dict[str, Description]  # with "*" for the layers not named


def combine(links: Iterable[Description]) -> Description:
    """The description of a composition, from those of its links in order."""
    links = list(links)
    scopes = list(dict.fromkeys(link.scope for link in links if link.scope))
    if len(scopes) > 1:
        raise ValueError(
            f"This player joins links of different scopes: one moves {_SEES[scopes[0]]}, and "
            f"another {_SEES[scopes[1]]}. Compose plain optax links first, and give the result one "
            f"scope, as in dg.whole(optax.chain(...)). To keep it in a set, pass within= to the "
            f"game."
        )
    within = None
    for link in links:
        if link.within is None:
            continue
        if within is not None and link.role != "projects" and not same_set(within, link.within):
            raise ValueError(
                f"This player joins links with different sets, {within} and {link.within}. "
                f"Give them the same one."
            )
        within = link.within
    if within is not None and any(link.cannot_be_projected for link in links):
        raise ValueError(
            "This chain projects a player that has a metric of its own in the wrong norm. "
            "Pass within= to the player, and drop the projection."
        )
    return Description(
        scope=scopes[0] if scopes else None,
        within=within,
        metric="own" if any(link.metric == "own" for link in links) else "euclidean",
        needs=frozenset().union(*(link.needs for link in links)),
        takes=frozenset().union(*(link.takes for link in links)),
        losses=next((link.losses for link in links if link.losses != "linear"), "linear"),
    )


def _holds_arrays(within: ActionSet | None) -> bool:
    return any(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(within))


@dataclasses.dataclass(frozen=True)
class _Static:
    """Descriptions as part of a tree's structure. A user's set need not be hashable."""

    key: tuple[tuple[str, Description], ...]
    descriptions: ByLayer = dataclasses.field(compare=False)
    # So that inside optax.MultiSteps, jit cannot reuse an update that it traced outside.
    is_accumulating: bool = dataclasses.field(default_factory=is_accumulating)

    @staticmethod
    def of(descriptions: ByLayer) -> "_Static":
        def hashable(about: Description) -> Description:
            stand_in: Any = (
                about.within if isinstance(about.within, BUILT_IN) else type(about.within)
            )
            return dataclasses.replace(about, within=stand_in)

        return _Static(
            tuple((n, hashable(about)) for n, about in descriptions.items()), descriptions
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DescribedState:
    """A player's state, `inner`, with what survives composition of its description.

    It adds no array to the state, unless a set's radius is an array. That may be traced, and a
    tracer must be a leaf. Attributes and indices reach through to `inner`.
    """

    inner: OptState
    array_sets: dict[str, ActionSet]
    static: _Static = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(inner: OptState, descriptions: ByLayer) -> "DescribedState":
        sets: Any = {
            n: about.within for n, about in descriptions.items() if _holds_arrays(about.within)
        }
        static = {
            name: dataclasses.replace(
                about.composed(), within=None if name in sets else about.within
            )
            for name, about in descriptions.items()
        }
        return DescribedState(inner, sets, _Static.of(static))

    def descriptions(self) -> ByLayer:
        return {
            name: dataclasses.replace(about, within=self.array_sets.get(name, about.within))
            for name, about in self.static.descriptions.items()
        }

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":  # or it would pass for a named tuple
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getitem__(self, index: Any) -> Any:
        return self.inner[index]


serialization.register_serialization_state(
    DescribedState,
    lambda state: serialization.to_state_dict(state.inner),
    lambda like, stored: rewrapped(serialization.from_state_dict(like.inner, stored), like),
)


def _is_described(node: object) -> bool:
    return isinstance(node, DescribedState)


def unwrapped(state: OptState) -> OptState:
    return state.inner if _is_described(state) else state


def rewrapped(inner: OptState, like: OptState) -> OptState:
    return dataclasses.replace(like, inner=inner) if _is_described(like) else inner


def without_descriptions(state: OptState) -> OptState:
    """The arrays alone, for a holder that has read the descriptions. Players take either form."""
    return jax.tree.map(
        lambda node: without_descriptions(node.inner) if _is_described(node) else node,
        state,
        is_leaf=_is_described,
    )


def described_nodes(state: OptState) -> list[DescribedState]:
    """The outermost ones, in the order of a chain. Each speaks for those inside it."""
    return list(filter(_is_described, jax.tree.leaves(state, is_leaf=_is_described)))


def read_descriptions(state: OptState, scope: Scope | None = None) -> ByLayer:
    """The description of the composition whose state this is. `scope` overrides its links'."""
    links = [node.descriptions() for node in described_nodes(state)]
    names = dict.fromkeys([EVERY_OTHER_LAYER, *(name for link in links for name in link)])

    def at(link: Mapping[str, Description], name: str) -> Description:
        silent = Description(scope=next((about.scope for about in link.values()), None))
        about = link.get(name, link.get(EVERY_OTHER_LAYER, silent))
        return dataclasses.replace(about, scope=scope or about.scope)

    return {n: combine([Description(scope), *(at(link, n) for link in links)]) for n in names}
