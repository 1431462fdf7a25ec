"""A certificate in plain sentences. Each names its loss, and what a player is compared with."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from deepgames.analysis.search import PROVED
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.build.task import TOKENS
from deepgames.lab.store.formatting import at_most, bracket, number
from deepgames.units.layout import LayerEntry
from deepgames.units.sets import BUILT_IN, ActionSet, Box, L1Ball, L2Ball

SHOWN = 3
MOSTLY_DEAD = 0.5
NO_SET = "the L2 ball whose radius is the largest norm that it has played"
_ERRORS = {
    "cross_entropy": "cross-entropy",
    "squared": "squared error",
    "logistic": "logistic loss",
    "hinge": "hinge loss",
    "mistake": "share of mistakes",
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
    layers: Mapping[str, LayerEntry] = {}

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
        return Terms(error, game.penalty is not None, frozenset(game.layout or ()), layers)

    def who(self, layer: str, unit: int) -> str:
        if layer in self.single_players:
            return f"{layer} as one player"
        depth = self.layers[layer].depths[unit] if layer in self.layers else np.nan
        return f"{layer} unit {unit}" + ("" if np.isnan(depth) else f" at depth {depth:.0f}")

    def loss(self, name: str) -> str:
        return f"{name} plus its own penalty" if self.penalised else name


def _furthest(measure: dict[str, Any], key: str) -> list[tuple[str, int, dict[str, Any]]]:
    """The units of largest figure. One whose figure is unknown may be the largest, so it leads."""

    def worth(layer: dict[str, Any], unit: int) -> float:
        return layer["wake_rate"][unit] if "wake_rate" in layer else 1

    units = [
        (np.inf if value is None else value * worth(layer, unit), name, unit)
        for name, layer in measure["layers"].items()
        for unit, value in enumerate(layer[key])
        if "solved" not in layer or layer["solved"][unit]
    ]
    return [(name, unit, measure["layers"][name]) for _, name, unit in sorted(units)[::-1][:SHOWN]]


def _bracket_lines(title: str, measure: dict[str, Any], terms: Terms, key: str) -> str:
    def line(who: str, row: dict[str, Any]) -> str:
        text = f"  {who}: {bracket(row['lower'], row['upper'], 'from')}"
        if not row["closed"] and row["upper"] is not None:
            text += " (not converged)"
        if (gain := row.get("true_gain")) is not None:
            change = f"{'falls' if gain >= 0 else 'rises'} by {abs(gain):.3g}"
            loss = "the training loss" + (" without the penalty" if terms.penalised else "")
            text += f"; with the gates free to move, {loss} {change}"
        return text

    layers = measure["layers"]
    solved = [flag for layer in layers.values() for flag in layer["solved"]]
    lines = [f"{title} This was solved for {sum(solved)} of {len(solved)} players."]
    if any(solved):
        lines[0] += " Those of them with most to gain in all:"
    for name, unit, layer in _furthest(measure, "lower"):
        row = {key: values[unit] for key, values in layer.items() if isinstance(values, list)}
        lines.append(line(terms.who(name, unit), row))
    together = {
        n: layer["as_one_player"] for n, layer in layers.items() if "as_one_player" in layer
    }
    if not any(solved) and not together:
        lines[0] += f" To choose some, set {key}."
    return "\n".join(lines + [line(f"{name} as one player", row) for name, row in together.items()])


def health_warnings(gates: dict[str, Any], error: float | None, trivial_error: float) -> list[str]:
    """Low regret is not low loss, so these come before any figure."""
    warnings = [
        f"Warning: {len(layer['dead_units'])} of the {len(layer['values'])} units of {name} are "
        f"dead. While its gate stays shut, a dead unit cannot change the error, so small figures "
        f"here are no success."
        for name, layer in gates.items()
        if len(layer["dead_units"]) > MOSTLY_DEAD * len(layer["values"])
    ]
    if error is None or not np.isfinite(error) or error >= 0.95 * trivial_error:
        warnings.append(
            "Warning: the network has collapsed or not learned: on its training data it does "
            "about as well as a constant prediction, or worse. Equilibrium is then no success."
        )
    return warnings


def _where_it_stands(certificate: dict[str, Any], terms: Terms) -> str:
    gates, error = certificate["measures"]["gates"], certificate["train_error"]
    dead = sum(len(layer["dead_units"]) for layer in gates.values())
    shares = np.concatenate([np.array(layer["values"], float) for layer in gates.values()])
    known = shares[~np.isnan(shares)]
    deaths = f"{dead} of the {len(known)} units are dead: no training example wakes them."
    if not dead:
        deaths = "No unit is dead."
    if unknown := len(shares) - len(known):
        deaths = f"{dead} of the {len(known)} units whose gates are known are dead. "
        deaths += f"That is unknown for {unknown} more."
    return (
        f"After {certificate['at_round']:,} rounds the training loss is "
        f"{number(certificate['train_loss'])}{'' if error is None else f' (error {error:.2%})'}. "
        f"That is the mean {terms.error} on the training data, with any random gates off"
        f"{' and no penalty' if terms.penalised else ''}. On average a unit is awake for "
        f"{known.mean() if len(known) else np.nan:.0%} of its inputs. {deaths}"
    )


def _what_is_compared(sets: dict[str, str], terms: Terms) -> str:
    text = "Below, a player is a unit"
    if terms.single_players:
        text += " or a layer that plays as one"
    if len(set(sets.values())) == 1:
        text += f", and its set is {next(iter(sets.values()))}."
    else:
        text += ". Its set is: " + "; ".join(f"in {n}, {words}" for n, words in sets.items()) + "."
    if NO_SET in sets.values():
        text += (
            " That ball stands in for an action set, which was not given. A player whose weights "
            "are still growing may gain far more outside it, and no figure here bounds that."
        )
    return text


def _regrets(found: dict[str, Any], terms: Terms) -> list[str]:
    epsilon = found["equilibrium"]
    name, unit, _ = _furthest(found["external_regret"], "values")[0]
    linearised = (
        f"With the best fixed weights in its set, no player would have lowered the tangent of "
        f"{terms.loss('the loss')} by more than ε = {at_most(epsilon['coarse'])} a round, over "
        f"the rounds in which it was awake, however few. That is the exact PS-Grad regret of "
        f"{terms.who(name, unit)}, and makes the play a coarse correlated equilibrium to within ε."
    )
    if epsilon["linear"] is not None:
        linearised += f" Against linear maps of its set too, ε = {at_most(epsilon['linear'])}."
    title = (
        f"By how much a player's best fixed weights in its set would have lowered "
        f"{terms.loss('the loss')} in a waking round, with the gates and all others as they were "
        f"(PS-Pred regret)."
    )
    name, unit, layer = _furthest(found["relative_regret"], "values")[0]
    linearised += (
        f" Summed over all players, the regrets come to {number(epsilon['sum_of_regrets'])}."
    )
    if (multiple := layer["values"][unit]) is not None:
        linearised += (
            f" No player's regret is more than {at_most(multiple)} times the no-regret rate, which "
            f"is what gradient descent with its best fixed step ensures ({terms.who(name, unit)})."
        )
    said = [
        linearised,
        _bracket_lines(title, found["hindsight_regret"], terms, "certify.hindsight"),
    ]
    for name, monitored in found.get("monitor_regret", {}).get("layers", {}).items():
        regrets = [regret for gate in monitored for regret in gate["regret"]]
        said.append(
            f"Against the hard-wired rule, constant arms and any policies given, the largest "
            f"regret in the loss plus prices, among {len(regrets)} of the monitors of {name}, is "
            f"{number(None if None in regrets else max(regrets))} an example."
        )
    return said


def _gaps(found: dict[str, Any], terms: Terms, holds: str) -> list[str]:
    name, unit, layer = _furthest(found["kkt_gap"], "values")[0]
    loss, gap = terms.loss("the training loss"), layer["values"][unit]
    bounded = loss if holds == PROVED else f"the tangent of {loss}"
    bound = (
        f"With the gates held fixed, and moving within its set, no player alone can lower "
        f"{bounded} by more than {at_most(gap)}. That is the "
        f"exact KKT gap of {terms.who(name, unit)}."
        if gap is not None
        else f"How far one player could lower {loss} is unknown: {terms.who(name, unit)} is "
        f"outside its set, or its gradient is not finite."
    )
    title = (
        f"By how much a player's best weights in its set would lower {loss}, with the gates and "
        f"all others held fixed (its Nash gap)."
    )
    return [bound, _bracket_lines(title, found["nash_gap"], terms, "certify.nash")]


def sentences(certificate: dict[str, Any], terms: Terms) -> list[str]:
    return [
        _where_it_stands(certificate, terms),
        _what_is_compared(certificate["sets"], terms),
        *_regrets(certificate["measures"], terms),
        *_gaps(certificate["measures"], terms, certificate["headline"]["holds"]),
    ]
