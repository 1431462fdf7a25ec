"""The figures that a certificate leads with, in the loss's own units, and its verdict."""

import math
import re
from collections.abc import Mapping
from typing import Any

from deepgames.analysis.search import IF_CONVEX, LOWER_ONLY, PROVED
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.certificate.layer_moves import Move
from deepgames.lab.certificate.unit_moves import Savings
from deepgames.units.checks import is_known_convex

USEFUL = 0.01  # the share of the training loss that a move must save to show that it is not settled
NOT_SETTLED, SETTLED, NONE_FOUND = "not settled", "settled", "no useful move found"
NO_SET = "the L2 ball whose radius is the largest norm that it has played"
SAVINGS = ("could_have_saved", "could_save_now")
_OLD_VERDICT = re.compile(r"Training (looks|has) settled.*(\nThe layer with most left.*)?")


def _named(leader: tuple[str, int] | None) -> dict[str, Any] | None:
    return {"layer": leader[0], "unit": leader[1]} if leader else None


def verdict(moves: list[Move], bound: float, is_proof: bool, loss: float) -> dict[str, Any]:
    """`bound` is on what one unit can save with the gates held fixed."""
    moves = sorted((m for m in moves if math.isfinite(m.saving)), key=lambda move: -move.saving)
    useful = USEFUL * abs(loss)
    shown = [move for move in moves if move.at_least > useful]
    word = NOT_SETTLED if shown else SETTLED if is_proof and bound <= useful else NONE_FOUND
    move = next(iter(shown or moves), None)
    layer = next((move for move in moves if move.unit is None), None)
    found = max([0.0, *(move.saving for move in moves)])
    others = [other for other in moves if move and other.layer != move.layer]
    return {
        "verdict": word,
        "settled": {NOT_SETTLED: False, SETTLED: True}.get(word),
        "move": move._asdict() if move else None,
        "moves": [move._asdict() for move in moves],
        "furthest_layer": move.layer if move else None,
        "furthest_layer_is_certain": bool(
            move and all(move.at_least > other.at_most for other in others)
        ),
        "largest_saving_found": found,
        "largest_saving_possible": bound if bound >= found else None,
        "layer": layer.layer if layer else None,
        "layer_could_save": layer.saving if layer else None,
        "layer_could_save_interval": layer.interval if layer else None,
    }


def headline(
    experiment: Experiment,
    now: Savings,
    past: Savings,
    moves: list[Move],
    sets: Mapping[str, str],
    online_loss: float,
    train_loss: float,
) -> dict[str, Any]:
    (least_then, most_then), (least_now, most_now) = past.best(), now.best()
    keys = [key + end for key in SAVINGS for end in ("_at_least", "")]
    layers = {
        name: dict(zip(keys, (*past.ends(name), *now.ends(name)), strict=True))
        for name in experiment.players
    }
    source = experiment.source
    sample: dict[str, Any] | None = None
    if (used := len(source.evaluated["train"])) < len(source.splits["train"]):
        sample = {"examples": used, "of": len(source.splits["train"]), "interval": None}
        for move in moves:
            if move.unit is not None:
                sample |= {"interval": move.interval, "other_examples": move.examples}
    holds = PROVED if is_known_convex(experiment.game.error) else IF_CONVEX
    found = verdict(moves, most_now, holds == PROVED and not sample, train_loss)
    # A unit with no set keeps to its ball, but a layer with none moves freely.
    largest = next(iter(found["moves"]), None)
    is_free = largest and largest["unit"] is None and sets[largest["layer"]] == NO_SET
    return {
        **found,
        "largest_saving_is_within_set": not is_free,
        "online_loss": online_loss,
        "could_have_saved": most_then,
        "could_have_saved_at_least": least_then,
        "could_have_saved_by": _named(past.leader()),
        "could_have_saved_estimate": None,  # the run's figures never rest on a sample
        "train_loss": train_loss,
        "could_save_now": most_now,
        "could_save_now_at_least": least_now,
        "could_save_now_by": _named(now.leader()),
        "could_save_now_estimate": sample,
        "holds": LOWER_ONLY if now.doubt else holds,
        "reason": now.doubt,
        "layers": layers,
    }


def qualifiers(figures: dict[str, Any], key: str) -> list[str]:
    """What must be said beside one of the two savings. An older certificate may lack the keys."""
    notes = []
    if figures.get(f"{key}_estimate"):
        notes.append("an estimate")
    if figures.get("holds") == IF_CONVEX:
        notes.append("if the error is convex")
    return notes


def without_old_verdict(certificate: dict[str, Any]) -> dict[str, Any]:
    """Release 0.2 called a run settled without a proof, or without saying for which moves."""
    figures = certificate.get("headline")
    if not figures or "verdict" in figures or figures.get("settled") is False:
        return certificate
    instead = (
        "No useful move was found, but this certificate is from an earlier release, which tried "
        "only single units. Certify the run again to try whole layers."
    )
    sentences = [_OLD_VERDICT.sub(instead, text) for text in certificate["sentences"]]
    withdrawn = {"verdict": NONE_FOUND, "settled": None, "furthest_layer": None}
    return certificate | {"sentences": sentences, "headline": figures | withdrawn}
