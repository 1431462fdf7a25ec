"""What one unit could save at one set of weights, on the training data, in evaluation mode."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from deepgames._xla.compiling import quick_jit
from deepgames.analysis import gaps
from deepgames.analysis.gating import shares_on
from deepgames.analysis.responses import Responses
from deepgames.analysis.search import Goal
from deepgames.analysis.streamed import Case, chunks
from deepgames.game.batches import with_penalties
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.certificate.contest import (
    SLACK,
    WORK,
    Contest,
    default_iterations,
    resolve_units,
)
from deepgames.lab.certificate.scouting import Prospect, interval, scout
from deepgames.lab.data.source import rows_at
from deepgames.units.checks import least_value
from deepgames.units.layout import matrix_of
from deepgames.units.ledger import accounts
from deepgames.units.trees import Inputs, Outputs, Params, Updates

SIZES = (0.001, 0.01, 0.1, 1.0)  # of moves, as shares of the diameter of a unit's set
FAR = 1000  # diameters: how far a search with no limit may go
WAVES = 3  # of solves in one layer
MOVE_ITERATIONS = 60
SCOUTED_LAYERS, SCOUTED_CHUNKS, JUDGED = 12, 3, 3


class Now(NamedTuple):
    contest: Contest
    kkt: dict[str, np.ndarray]
    true_gains: dict[str, np.ndarray]  # for each layer that was solved as one player, one figure
    moves: list[dict[str, Any]]
    shares: dict[str, np.ndarray]
    elsewhere: dict[str, Any] | None  # the best move on other examples, if these are a sample


class _Gaps:
    def __init__(self, experiment: Experiment, state: GameState) -> None:
        self.experiment, self.options, game = experiment, experiment.config.certify, experiment.game
        self.played, source = int(state.rounds) - 1, experiment.source
        self.data = source.on_host(source.evaluated["train"], self.played)
        radii = {name: np.sqrt(account.reach) for name, account in accounts(state).items()}

        def apply(params: Params, x: Inputs) -> Outputs:
            return experiment.setup.evaluate(state.replace(params=params).variables, x)

        problem, layout = (apply, game.error, state.params, self.data), experiment.shapes
        self.responses = responses = Responses(
            *problem, game.action_sets(state), penalty=game.penalty, radii=radii, layout=layout
        )

        def first_order(grads: Updates, params: Params) -> tuple[dict[str, jax.Array], ...]:
            everyone: Any = {name: np.ones(la.units, bool) for name, la in responses.layers.items()}
            grads = with_penalties(game.penalty, responses.layers, grads, params, everyone)
            slopes = {
                n: jax.numpy.linalg.norm(g, axis=0)
                for n, g in responses.layers.split(grads).items()
            }
            return gaps.kkt_gap(grads, params, responses.sets, radii=radii, layout=layout), slopes

        self.grads = gaps.full_gradient(*problem)
        self.kkt, self.slopes = jax.device_get(quick_jit(first_order)(self.grads, state.params))
        iterations = self.options.iterations or default_iterations(responses.examples)
        self.goal = Goal(iterations, self.options.tolerance)
        # The groups of units that are solved at once keep their size, so that nothing recompiles.
        self.groups: dict[str, int] = {}

    def _all_there_is(self, name: str) -> np.ndarray:
        """No unit can save more of a loss than there is. One outside its set has no figure."""
        responses = self.responses
        least = least_value(responses.error) + least_value(responses.penalties[name])
        there_is = (responses.loss + responses.positions[name].paid - least) * (1 + 1e-6)
        return np.where(np.isnan(self.kkt[name]), np.nan, there_is)

    def _contest(self, ceilings: Callable[[str], np.ndarray]) -> Contest:
        bounds = {
            n: np.minimum(ceilings(n), self._all_there_is(n)) for n in self.experiment.players
        }
        return Contest(dict.fromkeys(bounds, 0.0), bounds, self.responses.loss)

    def _no_limit(self, name: str) -> np.ndarray:
        return np.full(len(self.kkt[name]), np.inf)

    def _solve_next(
        self, contest: Contest, name: str, goal: Goal, limit: np.ndarray, is_whole: bool = True
    ) -> None:
        order = contest.ranked(name)
        order = order[np.argsort(contest.solved[name][order], kind="stable")]
        found = self.responses.solve(name, np.sort(order[: self.groups[name]]), goal, limit=limit)
        contest.enter(name, found, is_whole=is_whole)

    def _prospect(self, name: str, unit: int, limit: np.ndarray | None = None) -> Prospect:
        responses = self.responses
        room = responses.room(
            name, np.array([unit]), self._no_limit(name) if limit is None else limit
        )
        gradient = matrix_of(responses.layers[name], self.grads)[:, [unit]].astype(float)
        played = float(np.sum(gradient * room.start))
        return Prospect(
            name, unit, gradient, played, room, responses.sets[name], responses.penalties[name]
        )

    def _scout(self, prospect: Prospect) -> tuple[float, np.ndarray]:
        cases = self.responses.cases
        stride = -(-len(cases) // SCOUTED_CHUNKS)
        few = cases[stride // 2 :: stride]
        return scout(self.responses.products, few, prospect)

    def _judge(self, contest: Contest, prospect: Prospect, w: np.ndarray) -> None:
        """Try `w` on all the data. If it overshot, go back to where a parabola would peak."""
        responses, start = self.responses, np.asarray(prospect.room.start)
        for _ in range(2):
            rises = zip(
                prospect.rise(responses.products, responses.cases, w), responses.cases, strict=True
            )
            rise = sum(values @ case.shares for values, case in rises)
            hoped = prospect.gain_on_tangent(w) - 8 * np.finfo(np.float32).eps * abs(responses.loss)
            contest.attain(prospect.layer, prospect.unit, float(hoped - rise), w[:, 0])
            if not 0 < hoped < 1.3 * rise:
                return
            w = (start + hoped / (2 * rise) * (w - start)).astype(w.dtype)

    def _by_default(self, contest: Contest) -> None:
        responses, triples = self.responses, self.responses.examples * self.responses.outputs
        for name in self.experiment.players:
            room, layer = responses.units_at_once(name), responses.layers[name]
            is_factored = room > 0 and responses.is_factored(name)
            count = max(WORK // triples, 4) if is_factored else 10 * WORK // (triples * layer.size)
            if count := min(count, room, layer.units):
                self.groups[name] = count
                self._solve_next(contest, name, self.goal, self._no_limit(name))
        for _, name in itertools.product(range(WAVES - 1), self.groups):
            if len(contest.waiting(name)):
                goal = self.goal._replace(bar=contest.bar, slack=SLACK)
                self._solve_next(contest, name, goal, self._no_limit(name))
        others = [n for n in self.experiment.players if n not in self.groups]
        others = [name for name in others if contest.upper_bounds(name).max() > contest.best()[0]]
        others = sorted(others, key=lambda n: -contest.upper_bounds(n).max())[:SCOUTED_LAYERS]
        prospects = [self._prospect(name, contest.ranked(name)[0].item()) for name in others]
        found = sorted(
            ((*self._scout(one), one) for one in prospects), key=lambda scouted: -scouted[0]
        )
        for promised, w, prospect in found[:JUDGED]:
            if promised > contest.best()[0]:
                self._judge(contest, prospect, w)

    def in_own_sets(self) -> Contest:
        contest, layers = self._contest(self.kkt.__getitem__), self.responses.layers
        if self.options.nash is None:
            self._by_default(contest)
            return contest
        chosen = resolve_units(self.options.nash, layers, "certify.nash", self.kkt.__getitem__)
        for name, (units, together) in gaps.chosen_units(chosen, layers).items():
            limit = None if together else self._no_limit(name)
            found = self.responses.solve(name, units, self.goal, together=together, limit=limit)
            contest.enter(name, found)
            if not together and (room := self.responses.units_at_once(name)):
                self.groups[name] = min(len(units), room)
        return contest

    def _limit(self, name: str, size: float) -> np.ndarray:
        within, position = self.responses.sets[name], self.responses.positions[name]
        if within is not None:
            diameter = float(within.diameter(len(position.weights)))
            return np.full(len(position.reach), size * diameter if size < 1 else np.inf)
        diameter = 2 * np.sqrt(position.reach, dtype=float)
        return size * diameter if np.isfinite(size) else FAR * np.maximum(diameter, 1)

    def _within_size(self, size: float, whole: Contest, smaller: Iterable[Contest]) -> Contest:
        responses, is_whole = self.responses, bool(np.isfinite(size))
        limits = {name: self._limit(name, size) for name in self.experiment.players}

        def ceilings(name: str) -> np.ndarray:
            slopes, has_set = self.slopes[name], responses.sets[name] is not None
            on_tangent = np.where(slopes > 0, limits[name] if is_whole else np.inf, 0) * slopes
            return np.minimum(on_tangent * (1 + 1e-5), whole.upper[name] if has_set else np.inf)

        contest = self._contest(ceilings)
        for known in (whole, *smaller):
            for (name, unit), w in known.weights.items():
                if (
                    np.linalg.norm(w - responses.positions[name].weights[:, unit])
                    <= limits[name][unit]
                ):
                    contest.attain(name, unit, known.lower[name][unit], w)
        leader, effort = whole.leader(), min(self.goal.iterations, MOVE_ITERATIONS)
        for name, count in self.groups.items():
            is_cheap = count == responses.layers[name].units or (leader and leader[0] == name)
            if is_cheap and np.isfinite(limits[name]).all() and len(contest.waiting(name)):
                goal = self.goal._replace(iterations=effort, bar=contest.best()[0], slack=SLACK)
                self._solve_next(contest, name, goal, limits[name], is_whole)
        if leader and leader[0] not in self.groups and np.isfinite(limits[leader[0]]).all():
            prospect = self._prospect(*leader, limits[leader[0]])
            promised, w = self._scout(prospect)
            if promised > 1.25 * contest.best()[0]:
                self._judge(contest, prospect, w)
        whole.doubt = whole.doubt or contest.doubt
        return contest

    def _true_gain(self, contest: Contest, name: str, unit: int) -> float:
        """With the gates free to move, and with what it saves in penalty."""
        w = contest.weights[name, unit]
        fall = self.responses.true_fall(name, [unit], w[:, None])
        return fall + self._penalty_saved(name, unit, w)

    def _penalty_saved(self, name: str, unit: int, w: np.ndarray) -> float:
        if (penalty := self.responses.penalties[name]) is None:
            return 0.0
        return self.responses.positions[name].paid[unit] - float(penalty(w))

    def moves(self, whole: Contest) -> list[dict[str, Any]]:
        """The best unit's gain against the size of its move."""
        sizes = (*SIZES, np.inf) if None in self.responses.sets.values() else SIZES
        contests: list[Contest] = []
        for size in sizes:
            contests.append(self._within_size(size, whole, contests))
        uppers = np.minimum.accumulate([contest.best()[1] for contest in contests[::-1]])[::-1]
        rows = []
        for size, contest, upper in zip(sizes, contests, uppers, strict=True):
            leader = contest.leader()
            row = {"size": size, "lower": contest.best()[0], "upper": upper}
            row |= dict(zip(("layer", "unit"), leader or (None, None), strict=True))
            rows.append(row | {"true_gain": leader and self._true_gain(contest, *leader)})
        return rows

    def true_gains(self, contest: Contest) -> dict[str, np.ndarray]:
        found = {name: np.full(len(ends), np.nan) for name, ends in contest.lower.items()}
        for (name, unit), w in contest.weights.items():
            found[name][unit] = self.responses.true_fall(name, [unit], w[:, None])
        return found | {
            n: self.responses.true_falls(n, solved) for n, solved in contest.together.items()
        }

    def elsewhere(self, contest: Contest) -> dict[str, Any] | None:
        """If the data are a sample: what the best move saves on as many other training examples."""
        responses, source = self.responses, self.experiment.source
        used, train = source.evaluated["train"], source.splits["train"]
        if len(used) == len(train):
            return None
        found: dict[str, Any] = {"examples": len(used), "of": len(train), "interval": None}
        if (leader := contest.leader()) is None:
            return found
        places = np.random.default_rng(0).choice(len(train), min(2 * len(used), len(train)), False)
        rows = np.setdiff1d(rows_at(train, places), used, assume_unique=True)[: len(used)]
        fresh = chunks(source.on_host(rows, self.played), responses.chunk)
        cases = [Case(responses.params, *batch, shares) for batch, shares in fresh]
        (name, unit), w = leader, contest.weights[leader][:, None]
        costs = np.concatenate(
            responses.products.change(cases, name, np.array([unit]), w).by_example
        )
        saved = self._penalty_saved(name, unit, w[:, 0])
        return found | {
            "other_examples": len(rows),
            "interval": interval(saved - costs[: len(rows)]),
        }


def what_could_be_saved(experiment: Experiment, state: GameState) -> Now:
    found = _Gaps(experiment, state)
    responses, contest = found.responses, found.in_own_sets()
    contest.doubt = contest.doubt or responses.products.doubt(responses.cases[0])
    shares = shares_on(
        responses.apply, responses.params, found.data[0], experiment.shapes, responses.chunk
    )
    moves = found.moves(contest)
    return Now(
        contest, found.kkt, found.true_gains(contest), moves, shares, found.elsewhere(contest)
    )
