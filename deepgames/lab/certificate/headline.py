"""The figures that a certificate leads with, in the loss's own units, and its verdict."""

from typing import Any

import numpy as np

from deepgames.analysis.search import IF_CONVEX, LOWER_ONLY, PROVED
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.certificate.now import Now
from deepgames.lab.certificate.past import Past
from deepgames.lab.certificate.sentences import NO_SET, Terms
from deepgames.lab.store.formatting import at_least, at_most, bracket, number
from deepgames.units.checks import is_known_convex

SETTLED = 0.01  # the share of the training loss that no single unit can save once it has settled
LAYERS_SHOWN = 8
SAVINGS = ("could_have_saved", "could_save_now")


def _named(leader: tuple[str, int] | None) -> dict[str, Any] | None:
    return leader and {"layer": leader[0], "unit": leader[1]}  # type: ignore[return-value]


def _verdict(now: Now, loss: float) -> dict[str, Any]:
    """A unit with no set may be growing, so the larger moves count too."""
    (found, bound), leader = now.contest.best(), now.contest.leader()
    layer, is_within_set = leader and leader[0], True
    if np.isinf(now.moves[-1]["size"]):
        bound, largest = np.max([bound, now.moves[-2]["upper"]]), now.moves[-1]
        if largest["lower"] > max(found, SETTLED * abs(loss)) * 1.05:
            found, layer, is_within_set = largest["lower"], largest["layer"], False
    rivals = [name for name in now.contest.upper if not now.contest.ends(name)[1] <= found]
    settled = None
    if found > SETTLED * abs(loss) or bound <= SETTLED * abs(loss):
        settled = bool(bound <= SETTLED * abs(loss) and not found > SETTLED * abs(loss))
    return {
        "settled": settled,
        "largest_saving_found": found,
        "largest_saving_is_within_set": is_within_set,
        "largest_saving_possible": np.max([bound, found]),
        "furthest_layer": layer,
        "furthest_layer_is_certain": is_within_set and set(rivals) <= {layer},
    }


def headline(
    experiment: Experiment, now: Now, past: Past, online_loss: float, train_loss: float
) -> dict[str, Any]:
    (least_then, most_then), (least_now, most_now) = past.contest.best(), now.contest.best()
    leader, layers = past.contest.leader(), {}
    for name in experiment.players:
        ends = *past.contest.ends(name), *now.contest.ends(name)
        keys = [key + end for key in SAVINGS for end in ("_at_least", "")]
        layers[name] = dict(zip(keys, ends, strict=True))
    if estimate := past.estimate:
        leader = estimate["layer"], estimate["unit"]
        least_then = min(estimate["interval"][0], past.contest.ends(estimate["layer"])[1])
    holds = PROVED if is_known_convex(experiment.game.error) else IF_CONVEX
    return {
        "online_loss": online_loss,
        "could_have_saved": most_then,
        "could_have_saved_at_least": least_then,
        "could_have_saved_by": _named(leader),
        "could_have_saved_estimate": estimate,
        "train_loss": train_loss,
        "could_save_now": most_now,
        "could_save_now_at_least": least_now,
        "could_save_now_by": _named(now.contest.leader()),
        "could_save_now_estimate": now.elsewhere,
        **_verdict(now, train_loss),
        "holds": LOWER_ONLY if now.contest.doubt else holds,
        "reason": now.contest.doubt,
        "layers": layers,
    }


def _share(part: float, loss: float) -> str:
    return f"{float(f'{100 * part / abs(loss):.2g}'):g}%" if loss else number(part)


def _verdict_in_words(figures: dict[str, Any], terms: Terms) -> str:
    loss, found = figures["train_loss"], figures["largest_saving_found"]
    most = figures["largest_saving_possible"]
    penalty = ", counting its penalty" if terms.penalised else ""
    caution = " More training may still lower the loss a lot, since it moves all units together."
    if loss is None or found is None:
        return "Whether training has settled is unknown, as the training loss is not finite."
    if figures["settled"]:
        text = f"Training has settled: no single unit can save {SETTLED:.0%} of the training loss."
        text += caution
    elif figures["settled"] is False:
        text = (
            f"Training has not settled: one unit alone could save {_share(found, loss)} of the "
            f"training loss{penalty}"
        )
        text += (
            "." if figures["largest_saving_is_within_set"] else ", by leaving the ball named below."
        )
    elif figures["furthest_layer"] is None:
        text = (
            "Whether training has settled is unknown: no better move was found, or none was sought."
        )
    else:
        allowed = (
            "more is not ruled out"
            if most is None
            else f"up to {_share(most, loss)} is not ruled out"
        )
        text = (
            f"Training looks settled unit by unit, though that is not proved: the best move found "
            f"for one unit saves {_share(found, loss)} of the training loss{penalty}, and "
            f"{allowed}.{caution}"
        )
    if figures["furthest_layer"] is not None:
        doubt = "" if figures["furthest_layer_is_certain"] else ", as far as the search could tell"
        text += f"\nThe layer with most left to gain is {figures['furthest_layer']}{doubt}."
    return text


def qualifiers(figures: dict[str, Any], key: str) -> list[str]:
    """What must be said beside one of the two savings. An older certificate may lack the keys."""
    notes = []
    if figures.get(f"{key}_estimate"):
        notes.append("an estimate")
    if figures.get("holds") == IF_CONVEX:
        notes.append("if the error is convex")
    return notes


def _savings(figures: dict[str, Any], key: str, verb: str, terms: Terms) -> str:
    lower, upper, by = figures[f"{key}_at_least"], figures[key], figures[f"{key}_by"]
    clauses = []
    if lower is not None and (by or lower):  # that some unit could save 0 says nothing
        who = terms.who(by["layer"], by["unit"]) if by else "the best unit"
        clauses.append(f"{who} {verb} at least {at_least(lower)}")
    if upper is not None:
        clauses.append(f"no unit {verb} more than {at_most(upper)}")
    text = ", and ".join(clauses) or f"it is unknown what one unit {verb}"
    notes = "; ".join(qualifiers(figures, key))
    return f"{text} ({notes})" if notes else text


def _conditions(certificate: dict[str, Any], terms: Terms) -> str:
    sets = set(certificate["sets"].values())
    within = f"within {sets.pop()}" if len(sets) == 1 else "within its set of allowed weights"
    penalty = "They count what it saves in penalty. " if terms.penalised else ""
    return (
        f"Both figures hold fixed all other units, and the gates, which decide what is awake for "
        f"each example. They keep the unit {within}. "
        f"{penalty}"
        f"A round in which it slept counts as no gain."
    )


def _how_sure(figures: dict[str, Any]) -> list[str]:
    said = []
    if figures["holds"] == LOWER_ONLY:
        said.append(f"There are no upper ends, since {figures['reason']}.")
    if figures["holds"] == IF_CONVEX:
        said.append(
            "The error is your own, so upper ends hold only if it is convex in the model's "
            "outputs. It was probed, and nothing was seen against that."
        )
    if sample := figures["could_save_now_estimate"]:
        said.append(
            f"The figures for now are of a fixed sample of {sample['examples']:,} of the "
            f"{sample['of']:,} training examples (data.evaluated), and a unit can fit a sample "
            f"better than the whole."
        )
        if sample["interval"]:
            low, high = sample["interval"]
            said[-1] += (
                f" On {sample['other_examples']:,} others, the same move saves "
                f"{bracket(low, high, 'from')}, with 95% confidence."
            )
    if sample := figures["could_have_saved_estimate"]:
        low, high = sample["interval"]
        said.append(
            f"The lower end for the run is from a sample of {sample['rounds']:,} of its "
            f"{sample['of']:,} rounds (certify.sample_rounds): the weights found would have saved "
            f"{bracket(low, high, 'from')} a round, with 95% confidence."
        )
    return said


def _table(title: str, rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows)
    return "\n".join([title, *lines])


def _cell(layer: dict[str, Any], key: str) -> str:
    lower, upper = layer[f"{key}_at_least"], layer[key]
    return bracket(None if lower == 0 and upper else lower, upper)


def _by_layer(certificate: dict[str, Any]) -> str:
    layers, measures = certificate["headline"]["layers"], certificate["measures"]

    def promise(name: str) -> list[float]:
        return [-(layers[name][key] or 0) for key in ("could_save_now_at_least", "could_save_now")]

    rows = [
        (
            name,
            _cell(layers[name], "could_save_now"),
            _cell(layers[name], "could_have_saved"),
            number(measures["relative_regret"]["layers"][name]["median"]),
        )
        for name in sorted(layers, key=promise)[:LAYERS_SHOWN]
    ]
    which = f"{len(rows)} of the {len(layers)} layers" if len(rows) < len(layers) else "each layer"
    title = (
        f"The same for the best unit of {which}. The last column is the median regret of the units "
        f"that ever woke, as a multiple of what gradient descent with its best fixed step is sure "
        f"to stay below."
    )
    return _table(title, [("layer", "could save now", "could have saved", "regret"), *rows])


def _by_move(certificate: dict[str, Any], terms: Terms) -> str:
    has_sets = NO_SET not in certificate["sets"].values()

    def size(share: float | None) -> str:
        if share is None:
            return "no limit"
        return "its whole set" if share == 1 and has_sets else f"up to {100 * share:g}%"

    rows = [
        (
            size(row["size"]),
            bracket(row["lower"], row["upper"]),
            "" if row["layer"] is None else number(row["true_gain"]),
            "" if row["layer"] is None else terms.who(row["layer"], row["unit"]),
        )
        for row in certificate["measures"]["gap_by_move"]["sizes"]
    ]
    no_set = "" if has_sets else " One with no set may leave its ball here."
    penalty = ", and it too counts the penalty" if terms.penalised else ""
    title = (
        f"What the best unit could save now, by the size of its move, as a share of its set's "
        f"diameter.{no_set} The real saving is that of the best move found, with the gates free"
        f"{penalty}. Where it is far from the lower end, the figures with gates fixed no longer "
        f"describe the real network."
    )
    return _table(title, [("move", "with gates fixed", "real saving", "by"), *rows])


def headline_sentences(certificate: dict[str, Any], terms: Terms) -> list[str]:
    """The verdict with the two savings, and then the tables that take them apart."""
    figures = certificate["headline"]
    lines = [
        _verdict_in_words(figures, terms),
        f"Now: the training loss is {number(figures['train_loss'])}. Moving alone, "
        f"{_savings(figures, 'could_save_now', 'could save', terms)}.",
        f"Over the run: the mean loss a round (the online loss) was "
        f"{number(figures['online_loss'])}. "
        f"With fixed weights, {_savings(figures, 'could_have_saved', 'could have saved', terms)}.",
        _conditions(certificate, terms),
        *_how_sure(figures),
    ]
    return ["\n".join(lines), _by_layer(certificate), _by_move(certificate, terms)]
