"""A certificate in words: the one screen that `certify` prints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from deepgames.analysis.search import IF_CONVEX, LOWER_ONLY
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.build.task import TOKENS
from deepgames.lab.certificate.headline import NO_SET, NOT_SETTLED, SETTLED, USEFUL
from deepgames.lab.store.formatting import at_least, at_most, counted, number
from deepgames.units.layout import LayerEntry
from deepgames.units.sets import BUILT_IN, ActionSet, Box, L1Ball, L2Ball

Figures = dict[str, Any]  # a certificate, or a part of one
MOSTLY_DEAD = 0.5
_ERRORS = {
    "cross_entropy": "cross-entropy",
    "squared": "squared error",
    "logistic": "logistic loss",
    "hinge": "hinge loss",
    "mistake": "of 1 less the right class's output",
}


def _set_in_words(within: ActionSet | None) -> str:
    if within is None:
        return NO_SET
    if isinstance(within, L1Ball | L2Ball):
        return f"the {type(within).__name__[:2]} ball of radius {within.radius:g}"
    if isinstance(within, Box):
        return f"the box of weights from {-within.bound:g} to {within.bound:g}"
    return "the simplex" if isinstance(within, BUILT_IN) else f"its set, a {type(within).__name__}"


def comparators(experiment: Experiment, state: GameState) -> dict[str, str]:
    """For each layer, the weights with which each of its players is compared."""
    sets = experiment.game.action_sets(state)
    return {name: _set_in_words(sets[name]) for name in experiment.players}


class Terms(NamedTuple):
    """How a run's options change what its figures are about."""

    error: str
    penalised: bool
    single_players: frozenset[str]  # layers that play as one
    layers: Mapping[str, LayerEntry]
    sample: str | None = None  # the training examples that were measured, unless that is all

    @staticmethod
    def of(experiment: Experiment) -> "Terms":
        task, game = experiment.setup.task, experiment.game
        error = _ERRORS.get(task.error_name, f"of {task.error_name}")
        if task.labels == TOKENS and task.own_error is None:
            error += " a token"
        if (
            experiment.source.preprocessing.get("target")
            and experiment.config.data.scale is not False
        ):
            error += " of the standardised target"
        layers = game.roster(experiment.shapes)
        used, train = experiment.source.evaluated["train"], experiment.source.splits["train"]
        sample = f"a fixed sample of {len(used):,} of the {len(train):,} training examples"
        rules = game.penalty is not None, frozenset(game.layout or ())
        return Terms(error, *rules, layers, sample if len(used) < len(train) else None)

    def who(self, layer: str, unit: int | None) -> str:
        if unit is None:
            return f"layer {layer}"
        if layer in self.single_players:
            return f"{layer} as one player"
        depth = self.layers[layer].depths[unit]
        return f"{layer} unit {unit}" + ("" if np.isnan(depth) else f" at depth {depth:.0f}")


def health_warnings(gates: Figures, terms: Terms, beats_a_constant: bool) -> list[str]:
    """Low regret is not low loss, so these come before any figure."""
    warnings = []
    mostly_asleep = [  # a table's rows for tokens that never come are dead, and that is no fault
        f"{len(layer['asleep_units'])} of the {len(layer['values'])} units of {name}"
        for name, layer in gates.items()
        if len(layer["asleep_units"]) > MOSTLY_DEAD * len(layer["values"])
        and terms.layers[name].kind != "embedding"
    ]
    if mostly_asleep:
        more = len(mostly_asleep) - 1
        others = f", like most in {counted(more, 'other layer')}" if more else ""
        warnings.append(
            f"Warning: {mostly_asleep[0]} "
            f"{'wake for no example that was measured' if terms.sample else 'are dead'}"
            f"{others}. Such units have nothing to save, which is no success."
        )
    if not beats_a_constant:
        warnings.append(
            "Warning: the network has collapsed or not learned: it fits its training data hardly "
            "better than a constant, or worse. Equilibrium is then no success."
        )
    return warnings


def _share(part: float, loss: float) -> str:
    return f"{float(f'{100 * part / abs(loss):.2g}'):g}%" if loss else number(part)


def _allowed(sets: dict[str, str]) -> str:
    kinds = set(sets.values())
    if len(kinds) == 1:
        return f"within {kinds.pop()}"
    return "within its set" + (f", or with none, {NO_SET}" if NO_SET in kinds else "")


def _verdict(certificate: Figures, terms: Terms) -> str:
    figures = certificate["headline"]
    loss, move = figures["train_loss"], figures["move"]
    if loss is None:
        return "No useful move was found, as the training loss is not finite."
    if figures["verdict"] == NOT_SETTLED:
        who, share = terms.who(move["layer"], move["unit"]), _share(move["saving"], loss)
        return f"Not settled: {who}, moving alone, saves {share} of the training loss."
    if figures["verdict"] == SETTLED:
        return (
            f"Settled for single units: it is proved that none can save {USEFUL:.0%} of the "
            f"training loss by moving {_allowed(certificate['sets'])}, with the gates held fixed. "
            f"Many units moving together may still save more."
        )
    return (
        f"No useful move was found: no layer or unit was shown to save {USEFUL:.0%} of the "
        f"training loss. That does not prove that none can."
    )


def _moves(certificate: Figures, terms: Terms) -> str:
    figures, error = certificate["headline"], certificate["train_error"]
    loss, moves = figures["train_loss"], figures["moves"]
    text = (
        f"After {counted(certificate['at_round'], 'round')} the training loss, the mean "
        f"{terms.error}, is {number(loss)}{'' if error is None else f' (error {error:.2%})'}"
        f"{f', on {terms.sample}' if terms.sample else ''}."
    )
    if terms.penalised:
        text += " It leaves out the penalty, but every saving counts that."
    if not moves or loss is None:
        return text
    rows = [("move", "saves", "share", "95% interval")]
    for move in moves:
        interval = " to ".join(_share(end, loss) for end in move["interval"] or ()) or "exact"
        who = terms.who(move["layer"], move["unit"])
        rows.append((who, number(move["saving"]), _share(move["saving"], loss), interval))
    text += " These are the best moves found, each tried alone in the real network."
    if any(move["interval"] for move in moves):
        text += " An interval is from training examples that the search did not see."
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows)
    return "\n".join([text, *lines])


def _bracket(figures: Figures, key: str, verb: str, terms: Terms) -> str:
    lower, upper, by = figures[f"{key}_at_least"], figures[key], figures[f"{key}_by"]
    clauses = []
    if by and lower is not None:
        clauses.append(f"{terms.who(**by)} {verb} at least {at_least(lower)}")
    if upper is not None:
        clauses.append(f"no unit {verb} more than {at_most(upper)}")
    return ", and ".join(clauses) or f"it is unknown what one unit {verb}"


def _with_gates_fixed(certificate: Figures, terms: Terms) -> str:
    figures, epsilon = certificate["headline"], certificate["measures"]["equilibrium"]["coarse"]
    lines = [
        f"The next figures hold fixed the gates, which decide what is awake for each example, and "
        f"keep a unit {_allowed(certificate['sets'])}.",
        f"Now{', on that sample' if terms.sample else ''}, "
        f"{_bracket(figures, 'could_save_now', 'could save', terms)}.",
        f"Over the run, the mean loss a round was {number(figures['online_loss'])}. With fixed "
        f"weights, {_bracket(figures, 'could_have_saved', 'could have saved', terms)}.",
        f"Going by its gradients, no unit's regret is above ε = {at_most(epsilon)} for each round "
        f"in which it woke, so the play is a coarse correlated equilibrium to within ε.",
    ]
    if figures["holds"] == LOWER_ONLY:
        lines.append(f"There are no upper bounds on savings, since {figures['reason']}.")
    if figures["holds"] == IF_CONVEX:
        lines.append("The error is your own, so upper bounds hold only if it is convex.")
    return "\n".join(lines)


def _deaths(gates: Figures, terms: Terms) -> str:
    asleep = sum(len(layer["asleep_units"]) for layer in gates.values())
    shares = [share for layer in gates.values() for share in layer["values"]]
    known = len(shares) - shares.count(None)
    which = " whose gates are known" if known < len(shares) else ""
    units = counted(known, "unit") + which
    if not asleep:
        return f"No unit{which} is dead."
    if terms.sample:
        return f"Nothing in the sample wakes {asleep:,} of the {units}, though other examples may."
    return f"No training example wakes {asleep:,} of the {units}, which makes them dead."


def screen(certificate: Figures, terms: Terms) -> list[str]:
    """The verdict, and then the paragraphs of figures."""
    return [
        _verdict(certificate, terms),
        _moves(certificate, terms),
        _with_gates_fixed(certificate, terms),
        _deaths(certificate["measures"]["gates"], terms),
    ]
