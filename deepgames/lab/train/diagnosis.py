"""How far each of a run's layers moved, and the warnings about those that stand out."""

import math

from deepgames.analysis.movement import Suspect, layer_norms, movements, suspects
from deepgames.lab.build.experiment import Experiment
from deepgames.units.trees import Params

MOST_NAMES = 5


def first_norms(experiment: Experiment, first: Params) -> dict[str, float]:
    """What a checkpoint keeps of the first weights: enough to know them when they are redrawn."""
    return layer_norms(experiment.game.roster(experiment.shapes), first)


def known_movements(
    experiment: Experiment, first: Params, last: Params, recorded: dict[str, float]
) -> dict[str, float]:
    """All are NaN unless `first` has the norms `recorded` when the run began.

    Format 1 recorded none, and a run can be resumed with a model that draws other weights.
    """
    norms = first_norms(experiment, first)
    if all(math.isclose(norms[n], recorded.get(n, math.nan), rel_tol=1e-5) for n in norms):
        return movements(experiment.game.roster(experiment.shapes), first, last)
    return dict.fromkeys(norms, math.nan)


def _stood_still(names: list[str]) -> str:
    listed = ", ".join(names[:MOST_NAMES])
    if len(names) > MOST_NAMES:
        listed += f" and {len(names) - MOST_NAMES} more"
    noun, whose, whom = ("Layers", "their", "them") if len(names) > 1 else ("Layer", "its", "it")
    return (
        f"{noun} {listed} did not move, though others did: {whose} weights ended as they "
        f"began. If you did not mean to freeze {whom}, check that {whose} learning rate is not 0, "
        f"and that gradients reach {whom}."
    )


def _out_of_step(suspect: Suspect) -> str:
    times, way, advice = (
        (suspect.factor, "further", "a lower learning rate for it, or larger")
        if suspect.factor > 1
        else (1 / suspect.factor, "less", "a higher learning rate for it, or smaller")
    )
    return (
        f"Layer {suspect.layer} moved {times:,.0f} times {way} than is typical of the other "
        f"layers, each against the size of its first weights. If you did not mean that, try "
        f"{advice} first weights."
    )


def movement_warnings(
    experiment: Experiment, moved: dict[str, float], rounds: int, status: str
) -> list[str]:
    if status == "diverged":  # every layer may have been thrown, whichever began it
        return []
    layers = experiment.game.roster(experiment.shapes)
    found = suspects(layers, {name: moved[name] for name in experiment.players}, rounds)
    still = [suspect.layer for suspect in found if not suspect.factor]
    if experiment.origin is not None:  # freezing layers is the usual way to fine-tune
        still = [name for name in still if experiment.players[name] != "still"]
    said = [_stood_still(still)] if still else []
    if experiment.origin is None:  # a fresh layer is meant to move further than trained ones
        said += [_out_of_step(suspect) for suspect in found if suspect.factor]
    return said
