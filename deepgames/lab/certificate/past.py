"""What one unit could have saved over the whole run, had it played fixed weights."""

from typing import Any, NamedTuple

import jax
import numpy as np

from deepgames._xla.compiling import quick_jit
from deepgames.analysis.search import Goal, Room
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.certificate.contest import SLACK, Contest, default_iterations
from deepgames.lab.certificate.rerun import Rerun
from deepgames.lab.certificate.scouting import Prospect, RoundSample, scout
from deepgames.units.checks import least_value
from deepgames.units.layout import by_layer, matrix_of
from deepgames.units.ledger import Account, accounts, relative_regret, waking_regret

WAVE, WAVES = 4, 8  # units that are solved at once, and how often that is done in one layer
SCOUTED_LAYERS, JUDGED = 5, 2


class Past(NamedTuple):
    contest: Contest  # by waking round, and worth the share of rounds in which each unit woke
    estimate: dict[str, Any] | None = None  # of a lower end, where that beats the contest's


def _contest(
    experiment: Experiment, state: GameState, losses: dict[str, Any], online_loss: float
) -> Contest:
    """`losses` has, for each unit, at least the sum of its loss and penalty while it was awake."""
    game, books = experiment.game, jax.device_get(accounts(state))
    on_tangent = jax.device_get(quick_jit(waking_regret)(state.links["ledger"]))
    penalties = by_layer(game.penalty, game.roster(state), "penalty")
    floors, ceilings, worth = {}, {}, {}
    for name in experiment.players:
        rounds = books[name].rounds
        least = least_value(game.error) + least_value(penalties[name])
        there_was = losses[name] * (1 + 1e-6) / np.maximum(rounds, 1) - least
        ceilings[name] = np.fmin(on_tangent[name], np.inf if game.sown_losses else there_was)
        floors[name], worth[name] = np.where(rounds > 0, -np.inf, 0), rounds / int(state.rounds)
    return Contest(floors, ceilings, online_loss, worth)


def from_checkpoint(experiment: Experiment, state: GameState, online_loss: float) -> Past:
    """Upper ends alone, which need no replay."""
    game, source = experiment.game, experiment.source
    rounds = int(state.rounds)
    smallest = source.round_sizes(0, min(rounds, source.rounds_per_epoch)).min()
    total = online_loss * float(state.examples.value) / smallest
    is_all = game.penalty is None and not game.in_turn  # that the units' losses came to
    losses = dict.fromkeys(experiment.players, total if is_all else np.inf)
    return Past(_contest(experiment, state, losses, online_loss))


def _solve_leaders(contest: Contest, run: Rerun, goal: Goal) -> None:
    """Solve recorded units a few at a time, until none that is left could lead."""
    recording, waves = run.recording, dict.fromkeys(run.recording.chosen, 0)

    def waiting(name: str) -> np.ndarray:
        units = contest.waiting(name) if waves[name] else contest.ranked(name)
        return units[np.isin(units, recording.chosen[name][0])]

    while layers := [name for name in waves if waves[name] < WAVES and len(waiting(name))]:
        name = max(layers, key=lambda name: contest.upper_bounds(name)[waiting(name)[0]])
        recorded = recording.chosen[name][0]
        # A short wave repeats its units, so that nothing recompiles.
        units = np.resize(waiting(name), min(WAVE, len(recorded)))
        hurried = {"bar": contest.best()[0], "slack": SLACK, "worth": contest.worth[name][units]}
        wave_goal, places = goal._replace(**hurried), np.searchsorted(recorded, units)  # type: ignore
        contest.enter(
            name, recording.solve(run.tape, [], name, run.final.params, wave_goal, places)
        )
        waves[name] += 1


def _prospect(run: Rerun, account: Account, name: str, unit: int) -> Prospect:
    recording, rounds, tally = run.recording, int(account.rounds[unit]), run.tally
    gradient, played = account.gradients.value.astype(float), account.played.value.astype(float)
    paid: Any = np.zeros_like(account.reach)
    if name in tally.penalties:  # the ledger's gradients are of the error and the penalty together
        paid, pulls, pulled = (total.value for total in tally.penalties[name])
        gradient, played = gradient - pulls, played - pulled
    start = matrix_of(recording.layers[name], run.final.params)[:, [unit]]
    figures: Any = start, account.reach[[unit]], paid[[unit]] / np.float32(rounds), np.ones(1, bool)
    rules = recording.sets[name], recording.penalties[name]
    tangent = np.asarray(gradient[:, [unit]] / rounds), float(played[unit] / rounds)
    return Prospect(name, unit, *tangent, Room(*figures), *rules, run.ends[-1] / rounds)


def _prospects(contest: Contest, run: Rerun) -> list[Prospect]:
    """The likeliest unit of each of the likeliest layers that were not recorded.

    Regret on the tangent is a poor guide alone, as the loss soon curves away. It curves less for a
    unit whose gradients are small and steady, which is one with a large relative regret.
    """
    books = jax.device_get(accounts(run.final))
    relative = jax.device_get(quick_jit(relative_regret)(run.final.links["ledger"]))
    promise = {}
    for name in contest.upper:
        could_lead = contest.upper_bounds(name) > max(contest.best()[0], 0)
        if could_lead.any() and name not in run.recording.chosen:
            guess = contest.upper_bounds(name) * np.nan_to_num(relative[name]) ** 2
            promise[name] = np.where(could_lead, guess, -np.inf)
    layers = sorted(promise, key=lambda name: -promise[name].max())[:SCOUTED_LAYERS]
    return [_prospect(run, books[name], name, promise[name].argmax().item()) for name in layers]


def _scout_the_rest(contest: Contest, run: Rerun, sample: RoundSample) -> dict[str, Any] | None:
    """With every round kept, what it finds is proved. From a sample of them, it is an estimate."""
    products, cases = run.recording.products, run.cases
    few = [cases[at]._replace(shares=cases[at].shares * n) for at, n in sample.steering.items()]
    found = [(*scout(products, few, one), one) for one in _prospects(contest, run)]
    estimates: list[dict[str, Any]] = []
    for _, w, prospect in sorted(found, key=lambda scouted: -scouted[0] / scouted[2].scale)[
        :JUDGED
    ]:
        rises = zip(cases, prospect.rise(products, list(cases.values()), w), strict=True)
        hoped = prospect.gain_on_tangent(w) / prospect.scale
        gains = {at: hoped - values @ cases[at].shares for at, values in rises}
        if sample.is_all:
            mean = sum(gains.values()) / sample.total
            contest.attain(prospect.layer, prospect.unit, mean * prospect.scale, w[:, 0])
        elif np.isfinite(list(gains.values())).all():
            size = {"rounds": len(cases), "of": sample.total}
            who = {"layer": prospect.layer, "unit": prospect.unit}
            estimates.append(who | size | {"interval": sample.interval(gains, JUDGED)})
    best = max(estimates, key=lambda estimate: estimate["interval"][0], default=None)
    return best if best and best["interval"][0] > contest.best()[0] else None


def from_replay(experiment: Experiment, run: Rerun) -> Past:
    options, tally = experiment.config.certify, run.tally
    losses = {name: total.value.astype(float) for name, total in tally.losses.items()}
    for name, (paid, *_) in tally.penalties.items():
        losses[name] += paid.value
    contest = _contest(experiment, run.final, losses, run.online_loss)
    iterations = default_iterations(run.ends[-1] * experiment.source.batch_size)
    goal = Goal(options.iterations or iterations, options.tolerance)
    if options.hindsight is not None:
        for name in run.recording.chosen:
            cases = list(run.cases.values())
            contest.enter(name, run.recording.solve(run.tape, cases, name, run.final.params, goal))
        return Past(contest)
    _solve_leaders(contest, run, goal)
    return Past(contest, _scout_the_rest(contest, run, run.sample) if run.sample else None)
