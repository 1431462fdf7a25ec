"""Three ways to play a run's rounds again while a watcher takes notes.

A network of `dg.Layer`s has many small rounds, so it is replayed `in_blocks`. A `model` must repeat
its bits, so it is played by the run's own program: `round_by_round`, or if possible `unwatched`.
Each may use up the state that it is given. Whether it repeats the run is for `certify` to check.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.compiling import compiled, quick_jit
from deepgames.analysis.recording import Tape
from deepgames.game.batches import Penalties
from deepgames.game.state import GameState
from deepgames.lab.train.engine import Engine
from deepgames.units.layout import Roster, by_layer
from deepgames.units.ledger import accounts
from deepgames.units.memory import size_in_bytes
from deepgames.units.sums import Sum
from deepgames.units.trees import OptState, Params


class Tally(NamedTuple):
    online: Sum  # of every example's loss
    losses: dict[str, Sum]  # of the round's loss
    penalties: dict[str, tuple[Sum, Sum, Sum]]  # of the penalty p, of ∇p, and of <∇p, w>

    @staticmethod
    def empty(layers: Roster, penalty: Penalties) -> "Tally":
        def zeros(*shape: int) -> Sum:
            return Sum.zeros(shape, jnp.result_type(float))

        charged = [
            layers[n] for n, charge in by_layer(penalty, layers, "penalty").items() if charge
        ]
        return Tally(
            zeros(),
            {name: zeros(layer.units) for name, layer in layers.items()},
            {
                la.name: (zeros(la.units), zeros(la.size, la.units), zeros(la.units))
                for la in charged
            },
        )

    def after(
        self,
        layers: Roster,
        penalty: Penalties,
        params: Params,
        awake: Mapping[str, Array],
        losses: Mapping[str, Array],
        total: Array,
    ) -> "Tally":
        """`losses` are the round's as each layer saw it. `total` is the sum over its examples."""

        def add(name: str, sums: Sum, term: Array) -> Sum:
            return sums.add(jnp.where(awake[name], term, 0))

        penalties, charges = {}, by_layer(penalty, layers, "penalty")
        for name, sums in self.penalties.items():
            w = layers.split(params)[name]
            paid, pull = jax.vmap(jax.value_and_grad(charges[name]), 1, (0, 1))(w)
            terms = zip(sums, (paid, pull, jnp.sum(pull * w, axis=0)), strict=True)
            paid, pulls, pulled = (add(name, *pair) for pair in terms)
            penalties[name] = paid, pulls, pulled
        waking = {name: add(name, sums, losses[name]) for name, sums in self.losses.items()}
        return Tally(self.online.add(total), waking, penalties)


class ReplayNotes(NamedTuple):
    """What a replay keeps of the rounds so far."""

    tracked: OptState  # of the trackers of regret against maps
    tape: Tape
    monitors: PyTree
    tally: Tally


Watch = Callable[
    [PyTree, ReplayNotes, GameState, Array], ReplayNotes
]  # (arrays, notes, state, rows)
Replay = Callable[
    [GameState, ReplayNotes, int, int], tuple[GameState, ReplayNotes]
]  # rounds [first, stop)
BLOCK_BYTES = 32_000_000


def in_blocks(engine: Engine, watch: Watch) -> Replay:
    """A scan stacks some rounds' states, and the watcher, compiled apart, goes through them."""
    game = engine.experiment.game

    def seen(state: GameState) -> dict[str, Any]:
        fields = ["params", "collections", "rounds"]
        if game.in_turn:  # a layer sees the moves of those before it, so their players are needed
            fields.append("links")
        return {name: getattr(state, name) for name in fields}

    fitting = BLOCK_BYTES // size_in_bytes(seen(engine.experiment.shapes))
    block, programs = max(min(fitting, engine.feed.table_rounds), 1), list[Any]()

    @jax.jit
    def play(state: GameState, arrays: PyTree, table: Array, count: Array) -> PyTree:
        def keep(stack: PyTree, now: GameState, _: PyTree) -> PyTree:
            at = now.rounds - state.rounds
            return jax.tree.map(lambda old, new: old.at[at].set(new), stack, seen(now))

        stack = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (block, *leaf.shape)), seen(state))
        return engine.scan_rounds(game, (state, stack), arrays, table[:block], count, keep)[0]

    @functools.partial(quick_jit, brief=False, donate_argnums=0)
    def look(
        notes: ReplayNotes,
        state: GameState,
        stack: PyTree,
        arrays: PyTree,
        table: Array,
        count: Array,
    ) -> PyTree:
        def one_round(at: Array, notes: ReplayNotes) -> PyTree:
            then = state.replace(**jax.tree.map(lambda leaf: leaf[at], stack))
            return watch(arrays, notes, then, table[at])

        return jax.lax.fori_loop(0, count, one_round, notes)

    def replay(
        state: GameState, notes: ReplayNotes, first: int, stop: int
    ) -> tuple[GameState, ReplayNotes]:
        while first < stop:
            arrays, (table,), count = engine.feed.piece(first, min(first + block, stop))
            if not programs:
                programs.append(compiled(play, engine.options, state, arrays, table, count))
            state, stack = programs[0](state, arrays, table, count)
            notes = look(jax.block_until_ready(notes), state, stack, arrays, table, count)
            first += int(count)
        return state, notes

    return replay


def round_by_round(engine: Engine, watch: Watch) -> Replay:
    """Compiled in another scan, a large model's step may be fused, and so rounded, differently."""
    watch = quick_jit(watch, brief=False, donate_argnums=1)

    def replay(
        state: GameState, notes: ReplayNotes, first: int, stop: int
    ) -> tuple[GameState, ReplayNotes]:
        for played in range(first, stop):
            arrays, (table,), _ = engine.feed.piece(played, played + 1)
            notes = watch(arrays, jax.block_until_ready(notes), state, table[0])
            state = engine.play(state, played, played + 1)[0]
        return state, notes

    return replay


def unwatched(engine: Engine) -> Replay:
    """For a game with no penalty, and nothing to keep but the tally. It costs what training did.

    The ledger says how often a unit woke in a stretch, and not when. So the unit is taken to have
    met the largest losses, which can only raise its bound.
    """

    def replay(
        state: GameState, notes: ReplayNotes, first: int, stop: int
    ) -> tuple[GameState, ReplayNotes]:
        if first == stop:
            return state, notes
        online, met, penalties = notes.tally
        before = {name: np.array(account.rounds) for name, account in accounts(state).items()}
        after, losses, _ = engine.play(state, first, stop)
        largest = np.append(0, np.sort(losses)[::-1].cumsum(dtype=float))
        woke = {
            name: np.subtract(account.rounds, before[name])
            for name, account in accounts(after).items()
        }
        terms = losses @ engine.source.round_sizes(first, stop), {n: largest[woke[n]] for n in met}
        online, met = add((online, met), terms)
        return after, notes._replace(tally=Tally(online, met, penalties))

    @quick_jit
    def add(sums: PyTree, terms: PyTree) -> PyTree:
        return jax.tree.map(lambda term, total: total.add(term), terms, sums)

    return replay
