"""Replaying a run from its seed, for the measures that need its past rounds."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.monitor_regret import Evaluator, MonitorRegret
from deepgames.analysis.recording import Recording, Round, Tape
from deepgames.analysis.streamed import Case
from deepgames.game.accumulation import NOT_IN_PARTS
from deepgames.game.game import as_each_layer_saw_it
from deepgames.game.rules import as_one_round
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.certificate import replays
from deepgames.lab.certificate.contest import WORK, is_dense, resolve_units
from deepgames.lab.certificate.replays import ReplayNotes, Tally
from deepgames.lab.certificate.scouting import RoundSample
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.train.engine import Engine
from deepgames.units.custom_maps import track_maps
from deepgames.units.ledger import LedgerState, accounts, waking_regret
from deepgames.units.linear_maps import track_linear_regret
from deepgames.units.memory import readable
from deepgames.units.trees import OptState, Params

DEFAULT_MOMENT_ENTRIES = 1_000_000  # linear maps are tracked unasked in layers this small
FEWEST_SAMPLED = 16  # rounds


def _round_at(experiment: Experiment, state: GameState, played: int) -> Round:
    rows = experiment.rows_for(played, played + 1)[0]
    return Round(state, experiment.source.on_host(rows, played), experiment.source.mask(rows))


def plan_recording(experiment: Experiment, state: GameState, rounds: int) -> Recording:
    """Units are ranked by the ledger of `state`."""
    options, game = experiment.config.certify, experiment.game
    layers, examples = game.roster(state), rounds * experiment.source.batch_size
    choice, outputs = options.hindsight, experiment.output_size
    setup = experiment.setup
    plain = [
        name for name in experiment.players if name in setup.plain_dense and is_dense(layers[name])
    ]
    regret = jax.device_get(quick_jit(waking_regret)(state.links["ledger"]))
    if choice is None:  # the likeliest units of each dense layer that fits, from the output back
        regret = {
            n: regret[n] * np.asarray(account.rounds) for n, account in accounts(state).items()
        }
        room, choice = options.budget_mb * 1e6, {}
        for name in reversed(plain):
            count = min(max(WORK // (examples * outputs), 2), layers[name].units)
            if (size := 4 * examples * (layers[name].size + (outputs + 2) * (count + 1))) <= room:
                choice[name], room = count, room - size
    units = resolve_units(choice, layers, "certify.hindsight", regret.__getitem__)
    recording = Recording(game, _round_at(experiment, state, 0), units, examples, plain)
    if options.hindsight is not None:
        with blame("certify.hindsight"):
            recording.require_budget(options.budget_mb, "certify.budget_mb")
    return recording


def why_no_search(experiment: Experiment) -> str | None:
    """Why rounds cannot be played again from their weights alone, if they cannot."""
    if experiment.game.accumulate > 1:
        return NOT_IN_PARTS
    if experiment.game.sown_losses:
        return "the losses that the model sows need not be convex"
    if experiment.game.in_turn:
        return "each layer saw weights of its own, as they moved in turn"
    return None


def _sample(experiment: Experiment, recording: Recording, rounds: int) -> RoundSample | None:
    """The rounds whose weights are kept."""
    options = experiment.config.certify
    if options.hindsight is not None:
        return RoundSample.draw(rounds, rounds) if recording.streamed else None
    if why_no_search(experiment) or len(recording.chosen) == len(experiment.players):
        return None
    room = int(options.budget_mb * 1e6 - recording.size) // recording.case_size
    if options.sample_rounds is None:
        outputs = experiment.source.batch_size * experiment.output_size
        count = min(int(np.clip(4 * WORK // outputs, 72, 512)), room, rounds)
        return RoundSample.draw(rounds, count) if count >= min(FEWEST_SAMPLED, rounds) else None
    count = rounds if options.sample_rounds == "all" else min(options.sample_rounds, rounds)
    if count > room:
        raise BadInput(
            f"certify.sample_rounds: {count:,} rounds need {readable(count * recording.case_size)}"
            f". Keep at most {room:,}, or raise certify.budget_mb."
        )
    return RoundSample.draw(rounds, count)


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

    def any_order(name: str) -> np.ndarray:
        return np.zeros(layers[name].units)

    _trackers(experiment, params)
    resolve_units(options.nash, layers, "certify.nash", any_order)
    if with_hindsight and options.hindsight is not None:
        state = quick_jit(lambda: experiment.start(experiment.game, 0))()
        plan_recording(experiment, state, experiment.rounds)


@dataclasses.dataclass
class Rerun:
    ends: list[int]  # of the windows, starting with 0
    ledgers: list[LedgerState]  # at those rounds
    variables: list[dict[str, Any]]
    tracked: OptState
    recording: Recording
    tape: Tape
    final: GameState
    monitors: dict[str, list[MonitorRegret]]
    tally: Tally
    sample: RoundSample | None
    cases: dict[int, Case]  # its rounds

    @property
    def online_loss(self) -> float:
        return float(self.tally.online.value / self.final.examples.value)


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


def rerun(engine: Engine, rounds: int, recording: Recording) -> Rerun:
    """Play the first `rounds` again from the seed. Their rounding may not be the run's."""
    experiment, game, source = engine.experiment, engine.experiment.game, engine.source
    state = engine.start()
    trackers, options = _trackers(experiment, state.params), experiment.config.certify
    with blame("certify.policies"):
        policies = {name: experiment.catalogue.find("map", name) for name in options.policies}
    evaluator = Evaluator(game, _round_at(experiment, state, 0), policies, options.monitors)
    layers = game.roster(state)

    def watch(arrays: PyTree, notes: ReplayNotes, state: GameState, rows: jax.Array) -> ReplayNotes:
        played = Round(state, source.batch(arrays, rows, state.rounds), source.mask(rows))
        turns = as_each_layer_saw_it(game, *played)
        grads, awake = as_one_round(layers, turns)
        _, tracked = trackers.update(grads, notes.tracked, state.params, awake=awake)
        losses = {name: seen.loss for name, (_, seen) in turns.items()}
        first = turns[state.division.order[0]][1]
        tally = notes.tally.after(
            layers, game.penalty, state.params, awake, losses, first.loss * first.examples
        )
        tape = recording.record(notes.tape, played)
        return ReplayNotes(tracked, tape, evaluator.record(notes.monitors, played), tally)

    def no_notes(params: Params) -> ReplayNotes:
        tally = Tally.empty(layers, game.penalty)
        return ReplayNotes(trackers.init(params), recording.empty(), evaluator.empty(), tally)

    notes = quick_jit(no_notes)(state.params)
    asked = recording.chosen, notes.tracked[0].moments, options.maps, evaluator.gates
    if experiment.config.model is None:
        replay = replays.in_blocks(engine, watch)
    elif game.in_turn or game.penalty is not None or any(asked):
        replay = replays.round_by_round(engine, watch)
    else:
        replay = replays.unwatched(engine)
    even = np.linspace(0, rounds, options.windows + 1).round().astype(int)
    ends = {*even.tolist(), *(r for r in source.changes if r < rounds)}
    sample = _sample(experiment, recording, rounds)
    kept = set(sample.rounds if sample else ())
    stops, ledgers, variables, cases = sorted(ends | kept), [], [], {}
    for start, stop in zip([0, *stops], stops, strict=False):
        state, notes = replay(state, notes, start, stop)
        held = jax.device_put(state, may_alias=False)  # since the next rounds take its memory
        if stop in ends:
            ledgers.append(held.links["ledger"])
            variables.append(held.variables)
        if stop in kept:
            cases[stop] = recording.case(_round_at(experiment, held, stop))
    tracked, tape, monitors, tally = notes
    kept_up = evaluator.regrets(monitors), jax.device_get(tally), sample, cases
    return Rerun(sorted(ends), ledgers, variables, tracked, recording, tape, state, *kept_up)
