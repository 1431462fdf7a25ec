"""What one unit could save with the gates held fixed: now, and over the whole run.

Every unit starts with an upper end from the loss's tangent. Units are ranked by it, and the first
few are solved: many at once in a dense layer, and elsewhere one at a time, for a few passes.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from deepgames._xla.compiling import quick_jit
from deepgames.analysis import gaps
from deepgames.analysis.responses import Responses
from deepgames.analysis.search import LOWER_ONLY, Bracket, Goal
from deepgames.game.batches import with_penalties
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.certificate.replay import WORK, Replay, resolve_units
from deepgames.units.checks import least_value
from deepgames.units.ledger import accounts, waking_regret
from deepgames.units.trees import Params, Updates

PASSES = 180  # over a chunk or a round, spent unasked on units of layers that are not dense


class Savings:
    """Every unit's bracket. Its figure counts `worth` times when units are compared."""

    def __init__(
        self,
        floors: Mapping[str, np.ndarray],
        ceilings: Mapping[str, np.ndarray],
        worth: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.lower = {name: np.array(ends, float) for name, ends in floors.items()}
        self.upper = {name: np.array(ends, float) for name, ends in ceilings.items()}
        self.worth = worth or {name: np.ones(len(ends)) for name, ends in ceilings.items()}
        self.solved = {name: np.zeros(len(ends), bool) for name, ends in ceilings.items()}
        self.closed = {name: flags.copy() for name, flags in self.solved.items()}
        self.found: dict[str, Bracket] = {}  # by layer, with the weights that attain the lower ends
        self.doubt: str | None = None  # what shows that the loss is not convex

    def enter(self, name: str, found: Bracket) -> None:
        self.found[name], units = found, np.asarray(found.units)
        self.doubt = self.doubt or (found.reason if found.holds == LOWER_ONLY else None)
        if len(found.lower) == len(units):  # a layer as one player does not compete with units
            self.lower[name][units] = lower = np.fmax(self.lower[name][units], found.lower)
            tighter = np.minimum(self.upper[name][units], found.upper)
            self.upper[name][units] = np.maximum(tighter, lower)
            self.solved[name][units], self.closed[name][units] = True, found.closed

    def ends(self, name: str) -> tuple[float, float]:
        """A bracket on the gain of the layer's best unit."""
        worth = self.worth[name]
        lower, upper = (
            np.where(worth > 0, ends[name], 0) * worth for ends in (self.lower, self.upper)
        )
        return float(lower.max()), np.inf if self.doubt else float(upper.max())

    def best(self) -> tuple[float, float]:
        lower, upper = np.max([self.ends(name) for name in self.upper], axis=0).tolist()
        return lower, upper

    def leader(self) -> tuple[str, int] | None:
        """The solved unit that attains the best lower end, unless that is 0."""
        for name, solved in self.solved.items():
            for unit in np.flatnonzero(solved).tolist():
                if 0 != self.worth[name][unit] * self.lower[name][unit] == self.best()[0]:
                    return name, unit
        return None

    def as_layers(self) -> dict[str, dict[str, Any]]:
        layers, unbounded = {}, np.inf if self.doubt else 0
        for name, lower in self.lower.items():
            upper, closed = self.upper[name] + unbounded, self.closed[name] & (not self.doubt)
            layers[name] = {"max_lower": lower.max(), "max_upper": upper.max(), "lower": lower}
            layers[name] |= {"upper": upper, "closed": closed, "solved": self.solved[name]}
            if (found := self.found.get(name)) and len(found.lower) < len(found.units):
                layers[name]["as_one_player"] = {
                    "lower": found.lower[0],
                    "upper": found.upper[0] + unbounded,
                    "closed": found.closed[0] and not self.doubt,
                }
        return layers


def _goal(experiment: Experiment, examples: int, cases: int | None) -> Goal:
    """For a solve by products that nobody asked for, `cases` is the length of a pass."""
    options = experiment.config.certify
    usual = (
        np.clip(PASSES // (3 * cases), 2, 20) if cases else np.clip(3 * WORK // examples, 40, 250)
    )
    return Goal(options.iterations or int(usual), options.tolerance)


def savings_now(
    experiment: Experiment, responses: Responses, radii: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], Savings]:
    """Every unit's KKT gap, and its Nash gap as far as that is solved."""
    layers, choice = responses.layers, experiment.config.certify.nash

    def first_order(grads: Updates, params: Params) -> dict[str, jax.Array]:
        everyone: Any = {name: np.ones(layer.units, bool) for name, layer in layers.items()}
        grads = with_penalties(experiment.game.penalty, layers, grads, params, everyone)
        return gaps.kkt_gap(grads, params, responses.sets, radii=radii, layout=experiment.shapes)

    grads = gaps.full_gradient(responses.apply, responses.error, responses.params, responses.data)
    kkt = jax.device_get(quick_jit(first_order)(grads, responses.params))
    ceilings = {
        name: np.minimum(kkt[name], responses.most_to_save(name, responses.positions[name].paid))
        for name in experiment.players
    }
    savings = Savings({name: np.zeros(len(ends)) for name, ends in ceilings.items()}, ceilings)
    few = max(WORK // (responses.examples * responses.outputs), 4)
    if is_unasked := choice is None:
        choice = {name: min(few, responses.units_at_once(name)) for name in layers}
        others = sorted((n for n in layers if not choice[n]), key=lambda n: -kkt[n].max())
        choice |= dict.fromkeys(others[: np.clip(PASSES // (3 * len(responses.cases)), 1, 3)], 1)
    chosen = resolve_units(choice, layers, "certify.nash", kkt)
    for name, (units, together) in gaps.chosen_units(chosen, layers).items():
        is_brief = is_unasked and not responses.units_at_once(name)
        goal = _goal(experiment, responses.examples, len(responses.cases) if is_brief else None)
        savings.enter(name, responses.solve(name, units, goal, together=together))
    savings.doubt = savings.doubt or responses.products.doubt(responses.cases[0])
    return kkt, savings


def savings_by_ledger(experiment: Experiment, state: GameState, summed_losses: float) -> Savings:
    """Upper ends alone, for each waking round. `summed_losses` is at least that of all rounds."""
    game, books = experiment.game, jax.device_get(accounts(state))
    on_tangent = jax.device_get(quick_jit(waking_regret)(state.links["ledger"]))
    is_all = game.penalty is None and not game.in_turn and not game.sown_losses  # that units lost
    there_was = summed_losses * (1 + 1e-6) if is_all and least_value(game.error) == 0 else np.inf
    rounds = {name: books[name].rounds for name in experiment.players}
    return Savings(
        {name: np.where(woke > 0, -np.inf, 0) for name, woke in rounds.items()},
        {n: np.fmin(on_tangent[n], there_was / np.maximum(woke, 1)) for n, woke in rounds.items()},
        {name: woke / int(state.rounds) for name, woke in rounds.items()},
    )


def savings_by_replay(experiment: Experiment, run: Replay) -> Savings:
    savings = savings_by_ledger(experiment, run.final, run.losses.sum(dtype=float))
    recording, is_unasked = run.recording, experiment.config.certify.hindsight is None
    for name in recording.chosen:
        is_brief = is_unasked and name in recording.by_products
        goal = _goal(experiment, recording.examples, len(run.cases) if is_brief else None)
        savings.enter(name, recording.solve(run.tape, run.cases, name, run.final.params, goal))
    return savings
