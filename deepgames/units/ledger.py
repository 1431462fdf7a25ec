"""Exact external waking regret of every unit in the PS-Grad game, from running sums."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from deepgames._xla.batching import only_if
from deepgames.units.alarm import (
    Awake,
    Seen,
    is_accumulating,
    refuse_misspelt_awake,
    told_awake,
    who_is_awake,
)
from deepgames.units.layout import NORMALISATION, Layout, Matrix, Roster, roster
from deepgames.units.population import PopulationState
from deepgames.units.referee import Sets, sets_by_layer
from deepgames.units.sets import BUILT_IN, ActionSet, L2Ball, norm
from deepgames.units.stacks import (
    Leaves,
    Stack,
    Stacked,
    opened,
    packed,
    stacks_of,
    unpacked,
    unstacked,
)
from deepgames.units.sums import Sum, inner, wide
from deepgames.units.trees import OptState, Params, Tracked, Updates, find_states

# Keeping Σ g is bound by memory traffic, so its compensation is settled only now and then.
SETTLE_EVERY = 16
Matrices = dict[str, Matrix]  # by layer


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class ByIdentity:
    """Carries an object that is neither a pytree nor hashable, like a user's set, through `jit`."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Normalisation(NamedTuple):
    """Marks the account of a normalisation's scale or bias, which a set for all layers spares."""


class Account(NamedTuple):
    """One layer's sums over each unit's waking rounds."""

    rounds: Array  # T_j
    gradients: Sum  # Σ g
    played: Sum  # Σ <g, w>
    squares: Sum  # Σ ‖g‖²; NaN for a run that began before it was kept
    reach: Array  # the largest ‖w‖² played; kept only where there is no set
    skipped: Array  # rounds left out as not finite
    within: Any
    mark: Normalisation | None = None

    @property
    def kind(self) -> str | None:
        return None if self.mark is None else NORMALISATION

    @property
    def action_set(self) -> ActionSet | None:
        return self.within.value if isinstance(self.within, ByIdentity) else self.within

    def judged_in(self, within: ActionSet | None) -> "Account":
        return self._replace(within=_carried(within, self.reach.dtype))


def _carried(within: ActionSet | None, dtype: DTypeLike) -> Any:
    if isinstance(within, BUILT_IN):
        return jax.tree.map(lambda size: jnp.asarray(size, dtype), within)
    return None if within is None else ByIdentity(within)


class Page(NamedTuple):
    """The part of an account that is kept by layer."""

    gradients: Sum
    within: Any
    mark: Normalisation | None


class LedgerState(NamedTuple):
    """Read it with `accounts`. Its vectors are `packed`, with an entry for every unit."""

    pages: dict[str, Page | Stacked]
    rounds: Array
    played: Sum
    squares: Sum
    reach: Array
    clock: Array  # rounds since Σ g was last settled
    skipped: Array  # a float, so that NaN can mean unknown
    # Its structure differs inside optax.MultiSteps, so jit cannot reuse an update traced outside.
    accumulating: tuple[()] | None = None

    def by_layer(self) -> dict[str, Account]:
        pages = unstacked(self.pages, axis=self.rounds.ndim - 1)
        units = {name: page.gradients.total.shape[-1] for name, page in pages.items()}
        rounds, reach, played, squares = jax.tree.map(
            lambda values: unpacked(values, units),
            (self.rounds, self.reach, self.played, self.squares),
        )
        return {
            name: Account(
                rounds[name],
                gradients,
                Sum(*(part[name] for part in played)),
                Sum(*(part[name] for part in squares)),
                reach[name],
                self.skipped,
                *rest,
            )
            for name, (gradients, *rest) in pages.items()
        }


class _Round(NamedTuple):
    """A round, as the ledger and each link that keeps sums beside it reads it."""

    layers: Roster
    awake: dict[str, Array]
    grads: Leaves
    weights: Leaves

    @staticmethod
    def of(
        updates: Updates,
        params: Params | None,
        awake: Awake | None,
        seen: Seen | None,
        layout: Layout | None,
    ) -> "_Round":
        if params is None:
            raise ValueError("The ledger needs the weights: call update(grads, state, params).")
        layers = roster(updates, layout=layout)
        alarm = who_is_awake(layers, updates, told_awake(awake, seen, layout, layers))
        return _Round(layers, alarm, layers.group(updates), layers.group(params))


def _inners(stack: Stack, a: Array, b: Array) -> Array:
    """Each unit's inner product, leaf by leaf, so that XLA need not join a kernel to its bias."""

    def of_a_layer(a: Matrix, b: Matrix) -> Array:
        pairs = (
            [matrix[cut].astype(wide(matrix.dtype)) for matrix in (a, b)]
            for cut in stack.layers[0].cuts
        )
        parts = [x[0] * y[0] if len(x) == 1 else inner(x, y) for x, y in pairs]
        return sum(parts[1:], parts[0])

    return stack.map(of_a_layer)(a, b)


def _packed(stacks: Sequence[Stack], figures: Sequence[Array]) -> Array:
    """Several figures for each unit, from [figures, layers, units] by stack to [figures, all]."""
    by_layer: dict[str, Array] = {}
    for stack, of_stack in zip(stacks, figures, strict=True):
        parts = jnp.split(of_stack.reshape(len(of_stack), -1), len(stack.layers), axis=1)
        by_layer.update(zip(stack.names, parts, strict=True))
    return packed(by_layer)


def _counts(awake: Array, losses: Array) -> Array:
    """A round in which any awake unit's loss is not finite is left out, for every unit.

    `optax.apply_if_finite` skips such a round as a whole, and one would spoil the sums for ever.
    """
    return jnp.isfinite(jnp.where(awake, losses, 0)).all()


def beside_the_ledger(
    start: Callable[[Roster], OptState],
    enter: Callable[[OptState, Matrices, Matrices, Awake], OptState],
    layout: Layout | None,
) -> optax.GradientTransformationExtraArgs:
    """A link that keeps further sums, and passes gradients on unchanged.

    `enter` takes its state, and by layer the gradients, the weights, and flags for the units whose
    round the ledger counts.
    """

    def update(
        updates: Updates,
        state: OptState,
        params: Params | None = None,
        *,
        awake: Awake | None = None,
        seen: Seen | None = None,
        **_: object,
    ) -> tuple[Updates, OptState]:
        now, counts = _Round.of(updates, params, awake, seen, layout), jnp.array(True)
        for stack in stacks_of(now.layers.values(), lambda _: None):
            losses = _inners(stack, stack.matrices(now.grads), stack.matrices(now.weights))
            counts &= _counts(stack.join(now.awake), losses)
        counted = {name: flags & counts for name, flags in now.awake.items()}
        return updates, enter(state, now.layers.split(updates), now.layers.split(params), counted)

    return optax.GradientTransformationExtraArgs(
        lambda params: start(roster(params, layout=layout)), update
    )


def _entered(ledger: LedgerState, now: _Round) -> LedgerState:
    if not now.layers:  # as in the part of an `optax.partition` that has no weights
        return ledger
    stacks, pages = zip(*opened(ledger.pages, now.layers), strict=True)
    grads, figures = [stack.matrices(now.grads) for stack in stacks], []
    for stack, page, g in zip(stacks, pages, grads, strict=True):
        w = stack.matrices(now.weights)
        losses = _inners(stack, g, w)
        norms = _inners(stack, w, w) if page.within is None else jnp.zeros_like(losses)
        figures.append(jnp.stack([losses, _inners(stack, g, g), norms]))
    by_unit, awake = _packed(stacks, figures), packed(now.awake, bool)
    is_finite = _counts(awake, by_unit[0])
    awake &= is_finite
    losses, squares, norms = jnp.where(awake, by_unit, 0)
    sums = []
    for stack, page, g in zip(stacks, pages, grads, strict=True):
        term = g.astype(page.gradients.total.dtype)
        counted = (stack.join(now.awake) & is_finite)[..., None, :]
        sums.append(page.gradients.defer(jnp.where(counted, term, 0)))
    clock = ledger.clock + jnp.any(awake).astype(jnp.int32)
    sums = only_if(clock >= SETTLE_EVERY, lambda sums: [s.add(jnp.zeros(())) for s in sums], sums)
    return LedgerState(
        {
            stack.name: stack.kept(page._replace(gradients=total))
            for stack, page, total in zip(stacks, pages, sums, strict=True)
        },
        ledger.rounds + awake.astype(jnp.int32),
        ledger.played.add(losses),
        ledger.squares.add(squares),
        jnp.maximum(ledger.reach, norms),
        clock % SETTLE_EVERY,
        ledger.skipped + ~is_finite,
        ledger.accumulating,
    )


def support_by_unit(within: ActionSet | None, directions: Matrix, reach: Array) -> Array:
    """h(v) for each column. With no set, a unit's is the L2 ball of the largest norm it played."""
    if within is None:
        return jnp.sqrt(reach) * jax.vmap(norm, 1)(directions)
    return jax.vmap(within.support, 1)(directions)


def per_waking_round(total: Array, rounds: Array) -> Array:
    return jnp.where(rounds > 0, total / jnp.maximum(rounds, 1).astype(total.dtype), 0)


def external_regret(account: Account, within: ActionSet | None = None) -> Array:
    """(Σ<g,w> + h(-Σg)) / T_j for each unit."""
    if account.rounds.ndim > 1:  # the states of a vmapped run
        return jax.vmap(lambda one: external_regret(one, within))(account)
    within = account.action_set if within is None else within
    best = support_by_unit(within, -account.gradients.value, account.reach)
    return per_waking_round(account.played.value + best, account.rounds)


def diameter_by_unit(within: ActionSet | None, size: int, reach: Array) -> Array:
    """With no set, that of the L2 ball of the largest norm that each unit played."""
    return 2 * jnp.sqrt(reach) if within is None else jnp.full_like(reach, within.diameter(size))


def no_regret_rate(account: Account, within: ActionSet | None = None) -> Array:
    """D √(Σ‖g‖²) / T_j for each unit: what gradient descent ensures with its best fixed step."""
    if account.rounds.ndim > 1:
        return jax.vmap(lambda one: no_regret_rate(one, within))(account)
    within = account.action_set if within is None else within
    diameter = diameter_by_unit(within, len(account.gradients.total), account.reach)
    return per_waking_round(diameter * jnp.sqrt(account.squares.value), account.rounds)


def regret_multiple(account: Account, within: ActionSet | None = None) -> Array:
    """External regret over the no-regret rate. It is 0 for a unit that never had a gradient."""
    rate = no_regret_rate(account, within)
    return jnp.where(rate == 0, 0, external_regret(account, within) / jnp.where(rate == 0, 1, rate))


def track_regret(
    *, within: Sets = None, layout: Layout | None = None
) -> optax.GradientTransformationExtraArgs:
    """An optax link that keeps the ledger: the running sums from which `waking_regret` is read.

    Put it first in the chain. It passes gradients on unchanged. Its memory is twice that of the
    parameters, however long the run. A round in which an awake unit's gradient or weights are not
    finite is left out for every unit, and `skipped_rounds` counts those.

    Args:
        within: the action set in which regret is judged, or a mapping from layers' names to sets.
        layout: how weights divide into units, as for `roster`.

    Returns:
        An optax transformation. Its `update` needs the weights, and takes `awake` and `seen` as
        that of `per_unit` does.

    >>> from deepgames import L2Ball
    >>> params, grads = {"w": jnp.array([1.0, 0.0])}, {"w": jnp.array([3.0, 4.0])}
    >>> tx = optax.chain(track_regret(), optax.adam(1e-3))
    >>> _, state = tx.update(grads, tx.init(params), params)
    >>> waking_regret(state, L2Ball(2.0))["w"].tolist()
    [13.0]
    """

    def init(params: Params) -> LedgerState:
        layers = roster(params, layout=layout)
        sets, marks = sets_by_layer(within, layers), {NORMALISATION: Normalisation()}
        notes = {
            name: (_carried(sets[name], wide(layer.dtype)), marks.get(str(layer.kind)))
            for name, layer in layers.items()
        }
        pages = {}
        for stack in stacks_of(
            layers.values(), lambda layer: jax.tree.structure(notes[layer.name])
        ):
            shape = *stack.axes, stack.layers[0].size, stack.layers[0].units
            page = Page(Sum.zeros(shape, stack.layers[0].dtype), *stack.join(notes))
            pages[stack.name] = stack.kept(page)
        units = sum(layer.units for layer in layers.values())
        types = [wide(layer.dtype) for layer in layers.values()]
        zeros = jnp.zeros(units, jnp.result_type(jnp.float32, *types))
        counts = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
        played, squares = (Sum.zeros(zeros.shape, zeros.dtype) for _ in range(2))
        mark = () if is_accumulating() else None
        return LedgerState(pages, zeros.astype(jnp.int32), played, squares, zeros, *counts, mark)

    def update(
        updates: Updates,
        state: LedgerState,
        params: Params | None = None,
        *,
        awake: Awake | None = None,
        seen: Seen | None = None,
        **extra: Any,
    ) -> tuple[Updates, LedgerState]:
        refuse_misspelt_awake(extra)
        return updates, _entered(state, _Round.of(updates, params, awake, seen, layout))

    return optax.GradientTransformationExtraArgs(init, update)


class OwnBall(NamedTuple):
    """In a layer's state, the L2 ball that its player chose from its first weights."""

    radius: Array


def own_balls(state: Tracked, axis: int = 0) -> dict[str, ActionSet]:
    """By layer. `axis` counts the axes that a `vmap` has put first."""
    radii = {
        name: kept.replace(inner=ball.radius) if isinstance(kept, Stacked) else ball.radius
        for players in find_states(state, PopulationState)
        for name, kept in players.layers.items()
        for ball in _unboxed(find_states(kept, OwnBall))
    }
    like = jax.tree.structure(L2Ball(1.0))  # its own check is for one number
    return {
        name: jax.tree.unflatten(like, [radius]) for name, radius in unstacked(radii, axis).items()
    }


def _unboxed(states: list[Any]) -> list[Any]:
    """nnx.Optimizer keeps each array of its state in a Variable."""
    return jax.tree.map(lambda v: v.get_value() if _is_boxed(v) else v, states, is_leaf=_is_boxed)


def _is_boxed(node: object) -> bool:
    return hasattr(node, "get_value")


def accounts(state: Tracked) -> dict[str, Account]:
    """The accounts of every ledger in `state`; `optax.partition` can make several."""
    ledgers = _unboxed(find_states(state, LedgerState))
    if not ledgers:
        raise ValueError("This state has no ledger. Put dg.track_regret() first in the chain.")
    each = [ledger.by_layer() for ledger in ledgers]
    merged = {name: account for found in each for name, account in found.items()}
    if len(merged) < sum(map(len, each)):
        raise ValueError("Two ledgers track the same layer. Keep one dg.track_regret() for it.")
    for name, ball in own_balls(state, ledgers[0].rounds.ndim - 1).items():
        if name in merged and merged[name].within is None:
            # A mask may have hidden part of each unit from the player that chose the ball.
            widened = functools.partial(jnp.maximum, jnp.sqrt(merged[name].reach.max(axis=-1)))
            merged[name] = merged[name].judged_in(jax.tree.map(widened, ball))
    return merged


def waking_regret(state: Tracked, within: Sets = None) -> dict[str, Array]:
    """Each unit's regret: how much lower its loss would have been with the best fixed weights.

    A unit's loss in a round is <g, w>, its gradient times its weights (the papers' PS-Grad game).
    The figure is exact, and is averaged over the rounds in which the unit was awake. If gradients
    may have overflowed, read `skipped_rounds` beside it.

    Args:
        state: a game's state, or an optax state that holds `track_regret`.
        within: the set from which the fixed weights come, or a mapping from layers' names to sets.
            By default it is the ledger's own, or else the ball that `nprop_optimiser` chose. With
            neither, it is the L2 ball whose radius is the largest norm that the unit has played.

    Returns:
        A mapping from each layer's name to an array with one figure for each unit.

    >>> from deepgames import Box
    >>> tx, params = track_regret(), {"w": jnp.array([0.5])}
    >>> _, state = tx.update({"w": jnp.array([2.0])}, tx.init(params), params)
    >>> waking_regret(state, Box(1.0))["w"].tolist()  # it lost 1, and w = -1 would have lost -2
    [3.0]
    """
    found = accounts(state)
    sets = sets_by_layer(within, found)
    return {name: external_regret(account, sets[name]) for name, account in found.items()}


def relative_regret(state: Tracked, within: Sets = None) -> dict[str, Array]:
    """Each unit's total regret as a multiple of the no-regret rate, D √(Σ‖g‖²).

    D is the diameter of the unit's set, and the sum is over its waking rounds. Gradient descent
    with the best fixed step keeps the multiple at 1 or below, whatever the data. It depends on
    neither the size of the weights nor that of the gradients, so layers and runs can be compared.

    Args:
        state: a game's state, or an optax state that holds `track_regret`.
        within: as for `waking_regret`.

    Returns:
        A mapping from each layer's name to an array with one figure for each unit. They are NaN
        for a run that began in release 0.1, which did not keep the sum.

    >>> from deepgames import L2Ball
    >>> tx, params = track_regret(within=L2Ball(1.0)), {"w": jnp.zeros(1)}
    >>> state = tx.init(params)
    >>> for _ in range(16):  # it never moves, so its regret of 16 outgrows the rate of 2 √16
    ...     _, state = tx.update({"w": jnp.ones(1)}, state, params)
    >>> relative_regret(state)["w"].tolist()
    [2.0]
    """
    found = accounts(state)
    sets = sets_by_layer(within, found)
    return {name: regret_multiple(account, sets[name]) for name, account in found.items()}


def skipped_rounds(state: Tracked) -> Array:
    """How many rounds the ledger left out of every regret, because they were not finite.

    Args:
        state: a game's state, or an optax state that holds `track_regret`.

    Returns:
        The count, as a float. It is NaN for a run that began before rounds were counted.

    >>> tx, params = track_regret(), {"w": jnp.ones(1)}
    >>> _, state = tx.update({"w": jnp.array([jnp.inf])}, tx.init(params), params)
    >>> skipped_rounds(state).item(), waking_regret(state)["w"].tolist()
    (1.0, [0.0])
    """
    return jnp.max(jnp.stack([account.skipped for account in accounts(state).values()]), axis=0)
