"""Replaying a run from its seed, for the measures that need its past rounds."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from deepgames._xla.compiling import compiled, quick_jit
from deepgames.analysis.gaps import chosen_units
from deepgames.analysis.monitor_regret import Evaluator, MonitorRegret
from deepgames.analysis.recording import Cases, Recording, Round, Tape
from deepgames.game.game import as_each_layer_saw_it
from deepgames.game.rules import as_one_round
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.config.bad_input import blame
from deepgames.lab.train.engine import Engine
from deepgames.units.layout import Roster, by_layer
from deepgames.units.ledger import LedgerState, accounts, waking_regret
from deepgames.units.maps import track_linear_regret, track_maps
from deepgames.units.memory import size_in_bytes
from deepgames.units.trees import OptState, Params

# By default a layer's solve handles about this many (example, output, unit) triples an iteration.
WORK = 4_000_000
DEFAULT_MOMENT_ENTRIES = 1_000_000  # linear maps are tracked unasked in layers this small
SMALL_MODEL_BYTES = 100_000  # to watch every round of a larger `model` would double the cost
BLOCK_BYTES = 32_000_000  # of the states that are held for the watcher at once


def resolve_units(choice: Any, layers: Roster, key: str, ranking: Mapping[str, Any]) -> Any:
    """A config's choice for the library. A count takes the units that `ranking` puts highest."""
    with blame(key):
        resolved = {
            name: np.sort(np.argsort(-np.asarray(ranking[name]), kind="stable")[:wanted])
            if isinstance(wanted, int)
            else wanted
            for name, wanted in by_layer(choice, layers, "units").items()
        }
        chosen_units(resolved, layers)
    return resolved


def _round_at(experiment: Experiment, state: GameState, played: int) -> Round:
    rows = experiment.rows_for(played, played + 1)[0]
    return Round(state, experiment.source.on_host(rows, played), experiment.source.mask(rows))


def _first_few(experiment: Experiment, recording: Recording, regret: Mapping[str, Any]) -> Any:
    """How many units of each layer to record, as far as the budget goes, from the output back."""
    options, examples, outputs = (
        experiment.config.certify,
        recording.examples,
        experiment.output_size,
    )
    rounds, room, counts = examples // experiment.source.batch_size, options.budget_mb * 1e6, {}
    is_small = size_in_bytes(experiment.shapes.params) <= SMALL_MODEL_BYTES
    for name in reversed(experiment.players) if is_small or not experiment.config.model else ():
        count = min(max(WORK // (8 * examples * outputs), 2), recording.layers[name].units)
        size = 4 * examples * (recording.layers[name].size + (outputs + 2) * (count + 1))
        if size <= room and recording.is_dense(name):
            counts[name], room = count, room - size
    others = [name for name in regret if name not in counts]
    if others and (options.sample_rounds == "all" or rounds <= int(options.sample_rounds or 0)):
        counts[max(others, key=lambda name: regret[name].max())] = 1
    return {} if experiment.game.sown_losses else counts


def plan_recording(experiment: Experiment, state: GameState, rounds: int) -> Recording:
    """Units are ranked by the ledger of `state`."""
    options, examples = experiment.config.certify, rounds * experiment.source.batch_size
    recording = Recording(experiment.game, _round_at(experiment, state, 0), examples)
    regret = jax.device_get(quick_jit(waking_regret)(state.links["ledger"]))
    if (choice := options.hindsight) is None:
        regret = {n: regret[n] * np.asarray(book.rounds) for n, book in accounts(state).items()}
        choice = _first_few(experiment, recording, regret)
    units = resolve_units(choice, recording.layers, "certify.hindsight", regret)
    with blame("certify.hindsight"):
        recording.choose(units)
        if options.hindsight is not None or recording.by_products:
            recording.require_budget(options.budget_mb, "certify.budget_mb")
    return recording


def _trackers(experiment: Experiment, params: Params) -> optax.GradientTransformationExtraArgs:
    options, layout = experiment.config.certify, experiment.shapes.division
    layers = experiment.game.roster(experiment.shapes)
    chosen = list(layers) if options.linear_maps == "all" else options.linear_maps
    if chosen is None:  # for a `model`, they would double the replay's cost
        small = [n for n, la in layers.items() if la.units * la.size**2 <= DEFAULT_MOMENT_ENTRIES]
        chosen = small if experiment.config.model is None else []
    links = [track_linear_regret(chosen, layout=layout)]
    with blame("certify.linear_maps"):
        jax.eval_shape(links[0].init, params)
    if options.maps:
        with blame("certify.maps", Exception):
            maps = [experiment.catalogue.find("map", name) for name in options.maps]
            links.append(track_maps(maps, layout=layout))
            jax.eval_shape(lambda w: links[1].update(w, links[1].init(w), w, awake={}), params)
    return optax.chain(*links)


def check_recording(experiment: Experiment, with_hindsight: bool = True) -> None:
    """Refuse, before the run, measures that its config asks for and could not have."""
    options = experiment.config.certify
    params = experiment.shapes.params
    layers = experiment.game.roster(experiment.shapes)
    any_order = {name: np.zeros(layer.units) for name, layer in layers.items()}
    _trackers(experiment, params)
    resolve_units(options.nash, layers, "certify.nash", any_order)
    if with_hindsight and options.hindsight is not None:
        state = quick_jit(lambda: experiment.start(experiment.game, 0))()
        plan_recording(experiment, state, experiment.rounds)


def difference(experiment: Experiment, replayed: GameState, stored: GameState) -> float:
    """How far a replay is from the run, as a share of the run's figures, in the worst layer.

    Weights alone would not do, since two plays can reach the same weights by different ways.
    """
    layers, regret = experiment.game.roster(stored), quick_jit(waking_regret)

    def figures(state: GameState) -> list[list[jax.Array]]:
        regrets = regret(state.links["ledger"]).values()
        return [*layers.group(state.params).values(), *([values] for values in regrets)]

    def apart(mine: list[jax.Array], theirs: list[jax.Array]) -> float:
        a, b = (
            np.concatenate([np.ravel(v) for v in arrays], dtype=float) for arrays in (mine, theirs)
        )
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if not differs.any():
            return 0.0
        with np.errstate(all="ignore"):
            share = np.linalg.norm(a[differs] - b[differs]) / np.linalg.norm(b[np.isfinite(b)])
        return np.inf if np.isnan(share) else float(share)

    return max(map(apart, figures(replayed), figures(stored)))


class Notes(NamedTuple):
    """What a replay's watcher keeps of the rounds so far."""

    tracked: OptState  # of the trackers of regret against maps
    tape: Tape
    monitors: PyTree


@dataclasses.dataclass
class Replay:
    ends: list[int]  # of the windows, starting with 0
    ledgers: list[LedgerState]  # at those rounds
    variables: list[dict[str, Any]]
    final: GameState
    losses: np.ndarray  # of every round
    tracked: OptState
    monitors: dict[str, list[MonitorRegret]]
    recording: Recording
    tape: Tape
    cases: list[Cases]  # of every round, if some units are solved by products


def _watching(
    engine: Engine, watch: Callable[[Notes, Round], Notes]
) -> Callable[[GameState, Notes, int, int], tuple[GameState, Notes, np.ndarray]]:
    """A function that plays a block of rounds, and then lets `watch` go through their states.

    The two are compiled apart, so that the step is rounded as nearly as it can be like the run's.
    """
    game, source, programs = engine.experiment.game, engine.source, list[Any]()
    # A layer that moves in turn sees the moves of those before it, so their players are needed.
    fields = ["params", "collections", "rounds", *(["links"] if game.in_turn else [])]

    def seen(state: GameState) -> dict[str, Any]:
        return {name: getattr(state, name) for name in fields}

    fitting = BLOCK_BYTES // size_in_bytes(seen(engine.experiment.shapes))
    block = max(min(fitting, engine.feed.table_rounds), 1)

    @jax.jit
    def play(state: GameState, arrays: PyTree, table: Array, count: Array) -> PyTree:
        def keep(stack: PyTree, now: GameState, _: PyTree) -> PyTree:
            at = now.rounds - state.rounds
            return jax.tree.map(lambda old, new: old.at[at].set(new), stack, seen(now))

        stack = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (block, *leaf.shape)), seen(state))
        return engine.scan_rounds(game, (state, stack), arrays, table[:block], count, keep)

    @functools.partial(quick_jit, brief=False, donate_argnums=0)
    def look(notes: Notes, after: PyTree, arrays: PyTree, table: Array, count: Array) -> Notes:
        def one_round(at: Array, notes: Notes) -> Notes:
            then = after[0].replace(**jax.tree.map(lambda leaf: leaf[at], after[1]))
            batch = source.batch(arrays, table[at], then.rounds)
            return watch(notes, Round(then, batch, source.mask(table[at])))

        return jax.lax.fori_loop(0, count, one_round, notes)

    def advance(
        state: GameState, notes: Notes, first: int, stop: int
    ) -> tuple[GameState, Notes, np.ndarray]:
        arrays, (table,), count = engine.feed.piece(first, min(first + block, stop))
        if not programs:
            programs.append(compiled(play, engine.options, state, arrays, table, count))
        after, losses = programs[0](state, arrays, table, count)
        notes = look(jax.block_until_ready(notes), after, arrays, table, count)
        return after[0], notes, np.asarray(losses)[:count]

    return advance


def replay(engine: Engine, rounds: int, recording: Recording) -> Replay:
    """Play the first `rounds` again from the seed. Their rounding may not be the run's."""
    experiment, game, state = engine.experiment, engine.experiment.game, engine.start()
    trackers, options = _trackers(experiment, state.params), experiment.config.certify
    with blame("certify.policies"):
        policies = {name: experiment.catalogue.find("map", name) for name in options.policies}
    evaluator = Evaluator(game, _round_at(experiment, state, 0), policies, options.monitors)

    def watch(notes: Notes, played: Round) -> Notes:
        grads, awake = as_one_round(recording.layers, as_each_layer_saw_it(game, *played))
        _, tracked = trackers.update(grads, notes.tracked, played.state.params, awake=awake)
        tape = recording.record(notes.tape, played)
        return Notes(tracked, tape, evaluator.record(notes.monitors, played))

    blank = quick_jit(lambda w: Notes(trackers.init(w), recording.empty(), evaluator.empty()))
    notes, advance = blank(state.params), _watching(engine, watch)
    is_watched = any([recording.chosen, notes.tracked[0].moments, options.maps, evaluator.gates])
    even = np.linspace(0, rounds, options.windows + 1).round().astype(int)
    ends = {*even.tolist(), *(at for at in engine.source.changes if at < rounds)}
    kept = set(range(rounds) if recording.by_products else ())
    played, losses, ledgers, variables, cases = 0, [], [], [], []
    for stop in sorted(ends | kept):
        while played < stop:
            if is_watched:
                state, notes, lost = advance(state, notes, played, stop)
            else:
                state, lost, _ = engine.play(state, played, stop)
            played += len(lost)
            losses.append(lost)
        held = jax.device_put(state, may_alias=False)  # since the next rounds take its memory
        if stop in ends:
            ledgers.append(held.links["ledger"])
            variables.append(held.variables)
        if stop in kept:
            cases.append(recording.cases(_round_at(experiment, held, stop)))
    whole_run = state, np.concatenate(losses), notes.tracked, evaluator.regrets(notes.monitors)
    return Replay(sorted(ends), ledgers, variables, *whole_run, recording, notes.tape, cases)
