"""One unit's rule turned into a population of sleepy players (Balduzzi 2015, Metatheorem 1)."""

import dataclasses
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from deepgames._xla.batching import map_layers
from deepgames._xla.in_place import move_if_awake, move_units
from deepgames.units.alarm import (
    SIGNALS,
    Awake,
    Seen,
    is_accumulating,
    refuse_misspelt_awake,
    told_awake,
    who_is_awake,
)
from deepgames.units.assignment import Assignment, Players, as_subtree, assign_players, for_the_part
from deepgames.units.description import (
    DescribedState,
    Description,
    rewrapped,
    unwrapped,
    without_descriptions,
)
from deepgames.units.fitness import require_fit
from deepgames.units.layout import LayerEntry, Layout, Matrix, Roster, roster
from deepgames.units.memory import require_device_memory, size_in_bytes
from deepgames.units.player import Rule
from deepgames.units.stacks import Leaves, Stack, opened, stacks_of, unstacked
from deepgames.units.sums import wide
from deepgames.units.trees import OptState, Params, Updates, is_key


class PopulationState(NamedTuple):
    """Each stack's state. Where a layer's units play apart, theirs lie along `unit_axes`."""

    layers: dict[str, OptState]

    def by_layer(self) -> dict[str, OptState]:
        return unstacked(self.layers)


def unit_axes(stacked_state: OptState) -> PyTree[int]:
    """Scalars and vectors stack on the last axis, where they run fastest; matrices on the first."""
    return jax.tree.map(lambda leaf: leaf.ndim - 1 if leaf.ndim <= 2 else 0, stacked_state)


def _numbers(stack: Stack) -> Array:
    """A number for each layer, from its name, which gives it random keys of its own."""
    numbers = [zlib.crc32(name.encode()) >> 1 for name in stack.names]
    return jnp.asarray(np.reshape(numbers, stack.axes), jnp.uint32)


def _is_one_key(leaf: Array) -> bool:
    is_raw = leaf.dtype == jnp.uint32 and leaf.shape == (2,)
    return is_raw or (is_key(leaf) and leaf.ndim == 0)


def _widened(matrix: Matrix) -> Matrix:
    return matrix.astype(wide(matrix.dtype))


def _first_state(player: Rule, weights: Array, layer: Array, unit: Array | int) -> OptState:
    def personalise(leaf: ArrayLike) -> Array:
        leaf = jnp.asarray(leaf)
        if _is_one_key(leaf):
            return jax.random.fold_in(jax.random.fold_in(leaf, layer), unit)
        return leaf.astype(leaf.dtype)  # a weak type would recompile after one update

    return jax.tree.map(personalise, without_descriptions(player.init(weights)))


def _start_units(player: Rule, weights: Matrix, layer: Array) -> OptState:
    units = jnp.arange(weights.shape[1])
    stacked = jax.vmap(lambda w, unit: _first_state(player, w, layer, unit), (1, 0))(weights, units)
    return jax.tree.map(lambda leaf, to: jnp.moveaxis(leaf, 0, to), stacked, unit_axes(stacked))


def _move_units(
    player: Rule,
    description: Description,
    grads: Matrix,
    state: OptState,
    weights: Matrix | None,
    awake: Array,
    extra: dict[str, Any],
    cuts: list[slice],
    is_grouped: bool,
) -> tuple[list[Matrix], OptState]:
    unit_axis, extra = {"key": 0, "deltas": -1}, dict(extra)
    for name in set(SIGNALS) & set(extra) if is_grouped else ():
        groups, each = len(extra[name]), len(awake) // len(extra[name])
        if name == "deltas":
            extra[name] = jnp.moveaxis(extra[name], 0, 1).reshape(-1, len(awake))
        else:
            extra[name], unit_axis[name] = extra[name][jnp.arange(groups).repeat(each)], 0
    by_unit = {name: extra[name] for name in unit_axis if name in extra}
    if "key" in by_unit:
        by_unit["key"] = jax.random.split(by_unit["key"], len(awake))

    def move(
        g: Array, old: OptState, w: Array | None, is_awake: Array, by_unit: dict[str, Array]
    ) -> tuple[list[Array], OptState]:
        return move_if_awake(
            lambda s: player.update(g, s, w, **(extra | by_unit)), old, is_awake, cuts
        )

    # `optax.tree.set` puts one number in place of every unit's.
    state = jax.tree.map(lambda v: v if jnp.ndim(v) else jnp.broadcast_to(v, awake.shape), state)
    axes = unit_axes(state)
    in_axes = (1, axes, 1, 0, {name: unit_axis[name] for name in by_unit})
    moves = move_units(move, in_axes, (1, axes), description.by_columns)
    return moves(grads, state, weights, awake, by_unit)


def _move_layer(
    player: Rule,
    description: Description,
    grads: Matrix,
    state: OptState,
    weights: Matrix | None,
    awake: Array,
    extra: dict[str, Any],
    cuts: list[slice],
) -> tuple[list[Matrix], OptState]:
    grads = grads if description.ignores_sleepers else jnp.where(awake, grads, 0)
    step, state = player.update(grads, state, weights, awake=awake, **extra)
    if jnp.shape(step) != grads.shape:
        raise ValueError(f"The player's update has shape {jnp.shape(step)}, not {grads.shape}.")
    # -0.0 is the only number whose addition changes no bit of any weight.
    return [jnp.where(awake, step[cut], -0.0) for cut in cuts], state


def _signals_for(
    layer: LayerEntry, description: Description, seen: Seen | None, extra: Mapping[str, Any]
) -> dict[str, Array]:
    """Of what was seen of a layer, only what its player asks for."""
    name, signals = layer.name, {}
    for key in SIGNALS:
        asks = seen is not None and key in description.needs | description.takes
        if name in (by_layer := extra.get(key) or (getattr(seen, key) if asks else {})):
            signals[key] = _for_the_rows_of(layer, key, by_layer[name])
        elif key in description.needs:
            raise ValueError(
                f"The player of layer {name!r} needs {key}=, which it was not given. Call "
                f"reading.observe(..., needs=tx), and pass seen=. An embedding, a normalisation or "
                f"a layer that was not read has none, and needs another player."
            )
    if (of_all := signals.keys() - {"input_sample"}) and is_accumulating():
        raise ValueError(
            f"The player of layer {name!r} uses {min(of_all)}=, but optax.MultiSteps passes on "
            f"only those of the last batch. Scan over the batches and call dg.merge_seen, or give "
            f"a game accumulate=."
        )
    return signals


def _for_the_rows_of(layer: LayerEntry, key: str, values: Array) -> Array:
    """Where a mask hides a layer's bias or its kernel, their inputs are hidden too."""
    if not key.startswith("input") or values.shape[-1] <= layer.size:
        return values
    rows = slice(-1, None) if layer.leaves[0].role == "bias" else slice(layer.size)
    return values[..., rows, rows] if key == "input_moments" else values[..., rows]


def _stacks(layers: Roster, assignment: Assignment) -> list[Stack]:
    def alike(layer: LayerEntry) -> Hashable:
        # A whole player sees leaves as they are, and not as a matrix.
        is_whole = assignment.descriptions[layer.name].scope == "whole"
        leaves = tuple((leaf.role, leaf.shape, leaf.unit_axes) for leaf in layer.leaves)
        return id(assignment.players[layer.name]), leaves if is_whole else None

    return stacks_of(layers.values(), alike)


def _start_stack(stack: Stack, assignment: Assignment, weights: Leaves) -> OptState:
    layer, rule = stack.layers[0], assignment.players[stack.name]
    scope = assignment.descriptions[stack.name].scope

    def start(matrix: Matrix, number: Array) -> OptState:
        if scope == "whole":
            return without_descriptions(rule.init(as_subtree(layer, layer.from_matrix(matrix))))
        if scope == "layer":
            return _first_state(rule, _widened(matrix), number, 0)
        return _start_units(rule, _widened(matrix), number)

    return (map_layers(start) if stack.axes else start)(stack.matrices(weights), _numbers(stack))


class _Shown(NamedTuple):
    """What a round gives the players, by layer; and the keywords that are the same for all."""

    grads: Leaves
    weights: Leaves | None
    awake: dict[str, Array]
    signals: dict[str, dict[str, Array]]
    keywords: dict[str, Any]
    is_seen: bool  # whether the signals are a reading's, in which a third axis counts groups


def _move_alike(
    stack: Stack, assignment: Assignment, state: OptState, shown: _Shown
) -> tuple[Leaves, OptState]:
    layer, description = stack.layers[0], assignment.descriptions[stack.name]
    tx = optax.with_extra_args_support(assignment.players[stack.name])

    def move(
        g: Matrix,
        old: OptState,
        w: Matrix | None,
        awake: Array,
        signals: dict[str, Array],
        number: Array,
    ) -> tuple[list[Matrix], OptState]:
        keywords = shown.keywords | signals
        if (key := keywords.pop("key", None)) is not None:
            keywords["key"] = jax.random.fold_in(key, number)
        if description.scope == "whole":
            grads, weights = jax.tree.map(lambda v: as_subtree(layer, layer.from_matrix(v)), (g, w))
            steps, after = tx.update(grads, old, weights, **keywords)
            return [leaf.as_rows(steps[leaf.role]) for leaf in layer.leaves], after
        matrix = None if w is None else _widened(w)
        given = tx, description, _widened(g), old, matrix, awake, keywords, layer.cuts
        if description.scope == "layer":
            return _move_layer(*given)
        return _move_units(*given, shown.is_seen and any(v.ndim == 3 for v in signals.values()))

    if stack.axes:  # `optax.tree.set` puts one number in place of every layer's
        state = jax.tree.map(lambda v: v if jnp.ndim(v) else jnp.broadcast_to(v, stack.axes), state)
    blocks, state = (map_layers(move) if stack.axes else move)(
        stack.matrices(shown.grads),
        state,
        None if shown.weights is None else stack.matrices(shown.weights),
        stack.join(shown.awake),
        stack.join(shown.signals),
        _numbers(stack),
    )
    return stack.leaves(blocks), state


def _move_stack(
    stack: Stack, assignment: Assignment, state: OptState, shown: _Shown
) -> tuple[Leaves, OptState]:
    """Layers of one shape may still be shown signals of different shapes, and then move apart."""
    parts = stacks_of(
        stack.layers, lambda layer: str(jax.tree.map(jnp.shape, shown.signals[layer.name]))
    )
    if len(parts) == 1:
        return _move_alike(stack, assignment, state, shown)
    moves, before, after = dict[str, Sequence[Array]](), unstacked({"": stack.kept(state)}), {}
    for part in parts:
        steps, moved = _move_alike(part, assignment, part.join(before), shown)
        moves |= steps
        after[part.name] = part.kept(moved)
    return moves, stack.join(unstacked(after))


def population(player: Players, layout: Layout | None) -> optax.GradientTransformationExtraArgs:
    """`per_unit`, with no check of the players, and with arrays alone in its state."""

    def init(params: Params) -> OptState:
        layers = roster(params, layout=layout)
        assignment = assign_players(for_the_part(player, layers, layout), layers, params)
        if assignment.is_one_whole:
            return without_descriptions(player.init(params))  # type: ignore[union-attr]
        stacks = _stacks(layers, assignment)

        def start(weights: Leaves) -> dict[str, OptState]:
            return {
                stack.name: stack.kept(_start_stack(stack, assignment, weights)) for stack in stacks
            }

        weights = layers.group(params)
        sizes = {
            name: size_in_bytes(state) for name, state in jax.eval_shape(start, weights).items()
        }
        largest = max(sizes, key=sizes.__getitem__, default="")
        advice = f"Most is in layer {largest!r}: narrow it, or give it a lighter player."
        require_device_memory(
            "The players' state", sum(sizes.values()), 2, advice, may_be_sharded=True
        )
        return PopulationState(start(weights))

    def update(
        updates: Updates,
        state: OptState,
        params: Params | None = None,
        *,
        awake: Awake | None = None,
        seen: Seen | None = None,
        **extra: Any,
    ) -> tuple[Updates, OptState]:
        refuse_misspelt_awake(extra)
        layers = roster(updates, layout=layout)
        assignment = assign_players(for_the_part(player, layers, layout), layers, updates)
        if assignment.is_one_whole:
            tx = optax.with_extra_args_support(player)
            told = {} if seen is None else {"seen": seen}
            return tx.update(updates, state, params, awake=awake, **told, **extra)
        shown = _Shown(
            layers.group(updates),
            None if params is None else layers.group(params),
            who_is_awake(layers, updates, told_awake(awake, seen, layout, layers)),
            {
                n: _signals_for(layers[n], about, seen, extra)
                for n, about in assignment.descriptions.items()
            },
            {key: value for key, value in extra.items() if key not in SIGNALS},
            is_seen=seen is not None,
        )
        moves, states = dict[str, Sequence[Array]](), {}
        for stack, old in opened(state.layers, layers):
            steps, after = _move_stack(stack, assignment, old, shown)
            moves |= steps
            states[stack.name] = stack.kept(after)
        return layers.ungroup(moves), PopulationState(states)

    return optax.GradientTransformationExtraArgs(init, update)


def require_fit_for(assignment: Assignment, params: Params) -> None:
    """Try each unit's rule again, now that the weights' names are known."""
    by_unit = [
        assignment.players[n]
        for n, about in assignment.descriptions.items()
        if about.scope == "unit"
    ]
    for rule in {id(rule): rule for rule in by_unit}.values():
        require_fit(rule, "unit", params)


def per_unit(
    player: Players, *, layout: Layout | None = None
) -> optax.GradientTransformationExtraArgs:
    """Have every unit of a parameter tree play a rule, with its own state, clock and randomness.

    A unit that is asleep in a round does not change by one bit, in its weights or in its state.
    A player made with `per_layer` or `whole` keeps that scope.

    Args:
        player: an optax transformation on one unit's vector; or a mapping from layers' names to
            such players, with "*" for the layers not named.
        layout: how weights divide into units, as for `roster`.

    Returns:
        An optax transformation on the whole tree. With a `Reading` as `layout`, its `update` needs
        `seen`, from `reading.observe`. Otherwise it takes `awake`, a mapping from layers' names to
        a flag for each unit. In a layer that this leaves out, a unit is awake when its gradient is
        not all zero. Inside `optax.MultiSteps`, any unit with a gradient is awake, since it woke
        in an earlier batch.

    >>> params = {"layer": {"kernel": jnp.ones((1, 2))}}
    >>> tx = per_unit(optax.sgd(0.5))
    >>> awake = {"layer": jnp.array([True, False])}
    >>> updates, _ = tx.update(params, tx.init(params), params, awake=awake)
    >>> optax.apply_updates(params, updates)["layer"]["kernel"].tolist()
    [[0.5, 1.0]]
    """
    rules = list(player.values()) if isinstance(player, Mapping) else [player]
    rules = list({id(rule): rule for rule in rules}.values())
    for rule in rules:
        require_fit(rule)
    players = population(player, layout)

    def init(params: Params) -> OptState:
        layers = roster(params, layout=layout)
        assignment = assign_players(for_the_part(player, layers, layout), layers, params)
        require_fit_for(assignment, params)
        descriptions = {
            name: dataclasses.replace(about, scope="whole", needs=about.needs | {"awake"})
            for name, about in assignment.descriptions.items()
        }
        return DescribedState.of(players.init(params), descriptions)

    def update(
        updates: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OptState]:
        updates, after = players.update(updates, unwrapped(state), params, **extra)
        return updates, rewrapped(after, state)

    return optax.GradientTransformationExtraArgs(init, update)
