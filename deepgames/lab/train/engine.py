"""The compiled parts of a run. Rounds run in scanned chunks, on examples that a feed supplies."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from deepgames._xla.compiling import compiled, quick_options
from deepgames.game.game import Game
from deepgames.game.standings import standings
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.config.flat_keys import Key, number_at, with_numbers
from deepgames.lab.data.dataset import SPLITS
from deepgames.lab.train import feeding
from deepgames.lab.train.placement import Placement
from deepgames.lab.train.summaries import round_norms
from deepgames.players.combinators import average_play
from deepgames.reading.observing import with_shares
from deepgames.units.memory import size_in_bytes
from deepgames.units.stand_ins import evaluation_weights, has_evaluation_weights
from deepgames.units.trees import Params, Variables

MOST_EVALUATED = 250  # examples at once
EVALUATION_BYTES = 32_000_000  # of one activation, in a batch that is larger than training's
# It hears of each chunk's losses and whether all is finite, and gives the most rounds for the next.
OnChunk = Callable[[np.ndarray, np.ndarray], int]
Traced = Callable[..., PyTree]  # of a game, and then of arrays


def _one_ahead(sent: Iterable[PyTree]) -> Iterator[PyTree]:
    """Fetch each result once the next has been sent, so that the device always has work.

    Sending further ahead would only fill its memory with examples that wait.
    """
    for result, _ in itertools.pairwise(itertools.chain(sent, [None])):
        yield jax.device_get(result)


def _widest(program: core.Jaxpr, examples: int) -> int:
    """The bytes for one example, in the largest array whose size is a multiple of `examples`."""
    found = [0]
    for eqn in program.eqns:
        arrays = [var.aval for var in eqn.outvars if isinstance(var.aval, jax.core.ShapedArray)]
        found += [
            size_in_bytes(array) // examples for array in arrays if array.size % examples == 0
        ]
        found += [_widest(inner, examples) for inner in core.jaxprs_in_params(eqn.params)]
    return max(found)


def evaluation_size(experiment: Experiment, budget: int = EVALUATION_BYTES) -> int:
    """As many examples as training holds at once, or more if their activations are small."""
    source, prime = experiment.source, 251  # so that no other axis is taken for the examples'
    if experiment.config.teams:
        return max(map(len, source.evaluated.values()))
    most = min(MOST_EVALUATED, max(map(len, source.evaluated.values())))
    part = max(source.batch_size // experiment.config.train.accumulate, 1)
    if part >= most:
        return most
    x = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((prime, *leaf.shape[1:]), leaf.dtype),
        experiment.sample(1)[0],
    )
    forward = jax.make_jaxpr(experiment.setup.evaluate)(experiment.shapes.variables, x)
    return int(np.clip(budget // max(_widest(forward.jaxpr, prime), 1), part, most))


def _member_of(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda values: values[index], tree)


def _with_member(state: GameState, index: int, member: GameState) -> GameState:
    return jax.tree.map(lambda values, value: values.at[index].set(value), state, member)


class Evaluation(NamedTuple):
    means: dict[str, float]  # of "loss", and of each of the setup's metrics
    dead: dict[str, np.ndarray]  # 1 for a unit whose gates no example passes; NaN if unknown


class Engine:
    """It plays one experiment, or under `vmap` a group that differ only in seed and in `traced`.

    For a group, states and results have the members on a first axis; `member` picks one out.
    """

    def __init__(
        self,
        *members: Experiment,
        traced: Sequence[Key] = (),
        evaluation_bytes: int = EVALUATION_BYTES,
    ) -> None:
        self.experiment, self.traced, self.is_group = members[0], traced, len(members) > 1
        self.placement = Placement(self.experiment.config.train.shard)
        self.source = self.experiment.source
        sharing = self.placement.devices if self.placement.splits_batch else 1
        size = evaluation_size(self.experiment, evaluation_bytes)
        self.evaluation_batch = -(-size // sharing) * sharing
        self._state_sharding = self.placement.of_state(self.experiment.shapes, self.is_group)
        self._compiled: dict[str, Any] = {}
        self.options = quick_options() if self.experiment.config.train.quick_compile else {}
        self.compile_seconds, self.train_seconds = 0.0, 0.0  # since they were last handed over
        self.feed = feeding.feed_for(members, self.placement)
        one = self.placement.of_state(self.experiment.shapes, False)
        self._pick = jax.jit(_member_of, out_shardings=one)
        self._put = jax.jit(_with_member, out_shardings=self._state_sharding, donate_argnums=0)
        self.take_up(members)

    def hand_over_seconds(self) -> tuple[float, float]:
        """The time spent compiling, and training, since this was last called."""
        spent = self.compile_seconds, self.train_seconds
        self.compile_seconds, self.train_seconds = 0.0, 0.0
        return spent

    def take_up(self, members: Sequence[Experiment]) -> None:
        """Go on to another group of the same size and structure, with nothing to compile."""
        self.members = members
        self.feed.take_up(members)
        self._numbers = {
            key: self.stack([np.float32(number_at(one.config, key)) for one in members])
            for key in self.traced
        }

    def stack(self, trees: Sequence[PyTree]) -> PyTree:
        return jax.tree.map(lambda *each: np.stack(each), *trees) if self.is_group else trees[0]

    def member(self, tree: PyTree, index: int) -> PyTree:
        return _member_of(tree, index) if self.is_group else tree

    def _call(
        self, function: Traced, per_member: PyTree, *shared: PyTree, **options: Any
    ) -> PyTree:
        """Call `function(game, *per_member, *shared)`, which cannot recompile unnoticed."""
        program = self._program(function, per_member, *shared, **options)
        return program(self._numbers, per_member[0], per_member[1:], shared)

    def _program(
        self,
        function: Traced,
        per_member: PyTree,
        *shared: PyTree,
        out: PyTree = None,
        brief: bool = False,
        donate: bool = False,
        size: int | None = None,
    ) -> Any:
        """What is `brief` runs once, or seldom, and would take longer to optimise than to run.

        To `donate` is to give up the memory of `per_member[0]` to the results. A function that
        takes batches of several sizes has a program for each `size`.
        """

        def one(numbers: dict[Key, Array], head: PyTree, rest: PyTree, shared: PyTree) -> PyTree:
            first = self.experiment
            game = first.build(with_numbers(first.config, numbers))[1] if numbers else first.game
            return function(game, head, *rest, *shared)

        name = f"{function.__name__} {size}"
        arguments = (self._numbers, per_member[0], per_member[1:], shared)
        if name not in self._compiled:
            began = time.perf_counter()
            batched = jax.vmap(one, (0, 0, 0, None)) if self.is_group else one
            shardings: dict[str, Any] = (
                {"out_shardings": out or self.placement.along()} if self.placement.mesh else {}
            )
            options = self.options or (quick_options() if brief else {})
            jitted = jax.jit(batched, donate_argnums=(1,) if donate else (), **shardings)
            self._compiled[name] = compiled(jitted, options, *arguments)
            self.compile_seconds += time.perf_counter() - began
        return self._compiled[name]

    def device_bytes(self) -> int:
        """The most that one device holds at once, as XLA plans it. Nothing is allocated."""
        group = (len(self.members),) if self.is_group else ()
        everywhere = self.placement.along()
        state = self.placement.placed(self.experiment.shapes, self._state_sharding, group)
        arrays, scored = self.feed.stand_in(), self.feed.stand_in(self.evaluation_batch)
        table = np.zeros((*group, self.feed.table_rounds, self.source.batch_size), np.int32)
        out = self._state_sharding, everywhere, everywhere
        rows = np.zeros(self.evaluation_batch, np.int32)
        if self.experiment.config.teams:
            scorer = self._program(
                self._score_teams, [state], scored, rows, np.uint32(0), size=len(rows)
            )
        else:
            scorer = self._program(self._score, [state.variables, state.rounds], scored, rows)
        playing, scoring = (
            program.memory_analysis()
            for program in (
                self._program(
                    self._chunk, [state, table], arrays, np.int32(0), out=out, donate=True
                ),
                scorer,
            )
        )
        if playing is None:  # a backend need not say
            return size_in_bytes((state, state, arrays))
        busiest = max(
            plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
            for plan in (playing, scoring)
        )
        return playing.argument_size_in_bytes + busiest

    def start(self) -> GameState:
        seeds = self.stack([np.uint32(one.config.seed) for one in self.members])
        return self._call(self.experiment.start, [seeds], out=self._state_sharding, brief=True)

    def pick(self, state: GameState, index: int) -> GameState:
        """A member's state, spread over the devices as a single run's would be."""
        return self._pick(state, index) if self.is_group else state

    def put(self, state: GameState, index: int, member: GameState) -> GameState:
        """`state`, which is donated, with `member` in the place `index`."""
        return self._put(state, index, member) if self.is_group else member

    def _chunk(
        self, game: Game, state: GameState, table: Array, arrays: PyTree, rounds: Array
    ) -> tuple[GameState, Array, Array]:
        (state, _), losses = self.scan_rounds(game, (state, None), arrays, table, rounds)
        finite = [jnp.isfinite(values).all() for values in [losses, *jax.tree.leaves(state.params)]]
        return state, losses, jnp.stack(finite).all()

    def scan_rounds(
        self,
        game: Game,
        start: PyTree,
        arrays: PyTree,
        table: Array,
        rounds: Array,
        watch: Callable[[PyTree, GameState, Array], PyTree] | None = None,
    ) -> PyTree:
        """Scan (state, notes) over the table's first `rounds` rows. Returns those and the losses.

        `watch(notes, state, rows)` sees each round first, in a loop of its own, so that the step
        compiles as it does unwatched.
        """
        source = self.source

        def scan_round(carry: PyTree, row: tuple[Array, Array]) -> tuple[PyTree, Array]:
            (state, notes), (index, rows) = carry, row

            def play(_: PyTree, carry: tuple[GameState, Array]) -> tuple[GameState, Array]:
                batch = source.batch(arrays, rows, carry[0].rounds)
                batch = self.placement.of_batch(batch, is_streamed=source.resident is None)
                after, metrics = game.step(carry[0], batch, source.mask(rows))
                # The sum of teams' losses serves only to show whether they are all finite.
                return after, optax.tree.sum(metrics["loss"]).astype(jnp.float32)

            # A loop of one turn or none lets one compilation serve chunks of any length, without
            # the copies of the state that a `cond` would make.
            turns = (index < rounds).astype(jnp.int32)
            if watch is not None:
                notes = jax.lax.fori_loop(0, turns, lambda _, n: watch(n, state, rows), notes)
            state, loss = jax.lax.fori_loop(0, turns, play, (state, jnp.zeros((), jnp.float32)))
            return (state, notes), loss

        return jax.lax.scan(scan_round, start, (jnp.arange(len(table)), table))

    def play(
        self,
        state: GameState,
        first: int,
        stop: int,
        most: int = feeding.CHUNK_ROUNDS,
        on_chunk: OnChunk | None = None,
    ) -> tuple[GameState, np.ndarray, np.ndarray]:
        """Rounds [first, stop), `most` at a time. `state` is donated, and cannot be used again.

        If `on_chunk` gives 0, play ends with the chunk that has already been sent. Returns the
        state, each round's loss, and whether all is finite.
        """
        out = self._state_sharding, self.placement.along(), self.placement.along()
        began, compiling = time.perf_counter(), self.compile_seconds

        def send() -> Iterator[tuple[Array, Array, np.int32]]:
            nonlocal state, first
            while first < stop and most:
                arrays, tables, rounds = self.feed.piece(first, min(first + most, stop))
                per_member = [state, self.stack(tables)]
                state, losses, finite = self._call(
                    self._chunk, per_member, arrays, rounds, out=out, donate=True
                )
                first += int(rounds)
                yield losses, finite, rounds

        losses, flags = [], []
        for padded, finite, rounds in _one_ahead(send()):
            losses.append(padded[..., :rounds])
            flags.append(finite)
            most = on_chunk(losses[-1], finite) if on_chunk else most
        self.train_seconds += time.perf_counter() - began - (self.compile_seconds - compiling)
        return state, np.concatenate(losses, axis=-1), np.all(flags, axis=0)

    def _score(
        self, game: Game, variables: Variables, played: Array, arrays: PyTree, rows: Array
    ) -> PyTree:
        x, y = self.placement.of_batch(self.source.batch(arrays, rows, played - 1))
        setup = self.experiment.setup
        collections = {name: tree for name, tree in variables.items() if name != "params"}
        outputs, shares = with_shares(
            lambda params, x: game.adapter.evaluate(params, collections, x),
            variables["params"],
            x,
            self.experiment.shapes,
        )
        figures = {"loss": game.error, **setup.metrics}
        return {name: figure(outputs, y) for name, figure in figures.items()}, shares

    def _score_teams(
        self, game: Game, state: GameState, arrays: PyTree, rows: Array, draw: Array
    ) -> PyTree:
        batch = self.source.batch(arrays, rows, state.rounds - 1)
        figures, shares = self.experiment.score_teams(game, state, batch, draw)
        return figures | dict.fromkeys(["loss", "error"], jnp.nan), shares

    def evaluate(self, state: GameState, split: str) -> Evaluation:
        """A split's mean loss and metrics at `state.params`, in evaluation mode; NaN if empty."""
        rows = self.source.evaluated[split]
        if not len(rows):
            unknown = dict.fromkeys(["loss", "error", *self.experiment.metrics], np.nan)
            return self.stack([Evaluation(unknown, {})] * len(self.members))
        if self.experiment.config.teams:  # whose metrics, such as modes found, are not means
            (batch,), draw = self.feed.batches(rows[None]), np.uint32(SPLITS.index(split))
            scored = self._call(self._score_teams, [state], *batch, draw, size=len(rows))
            means, shares = jax.tree.map(lambda v: np.asarray(v, float)[()], jax.device_get(scored))
            return Evaluation(means, jax.tree.map(lambda share: 1.0 - np.sign(share), shares))
        # The last batch is filled with repeats, which the means leave out.
        batches = np.resize(rows, (-(-len(rows) // self.evaluation_batch), self.evaluation_batch))
        per_member = [state.variables, state.rounds]
        scores = (
            self._call(self._score, per_member, *batch) for batch in self.feed.batches(batches)
        )
        figures, most_awake = [], dict[str, np.ndarray]()
        for found, shares in _one_ahead(scores):
            figures.append(found)
            most_awake = jax.tree.map(np.maximum, shares, most_awake or shares)

        def mean(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate(parts, axis=-1)[..., : len(rows)].mean(axis=-1, dtype=np.float64)

        dead = jax.tree.map(lambda share: 1.0 - np.sign(share), most_awake)
        return Evaluation(jax.tree.map(mean, *figures), dead)

    def standings(self, state: GameState) -> dict[str, dict[str, np.ndarray]]:
        return jax.device_get(self._call(standings, [state], brief=True))

    def round_norms(self, state: GameState, before: PyTree) -> dict[str, np.ndarray]:
        return jax.device_get(self._call(round_norms, [state, *before], brief=True))

    def evaluated(self, state: GameState) -> GameState:
        """The state with the weights that the network is to be judged by."""

        def evaluate(game: Game, state: GameState) -> Params:
            return evaluation_weights(state, state.params, state)

        return self._with_weights(evaluate, state) if has_evaluation_weights(state) else state

    def averaged(self, state: GameState) -> GameState:
        """The state with each unit playing the average of its waking plays."""

        def average(game: Game, state: GameState) -> Params:
            return average_play(state, state.params, layout=state)

        return self._with_weights(average, state)

    def _with_weights(
        self, weights: Callable[[Game, GameState], Params], state: GameState
    ) -> GameState:
        out = getattr(self._state_sharding, "params", self._state_sharding)
        return state.replace(params=self._call(weights, [state], out=out))
