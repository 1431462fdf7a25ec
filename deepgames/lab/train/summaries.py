"""What a run's summary says: units' figures, why it stopped, and layers that stand out."""

import importlib.metadata
import math
import platform
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from deepgames.analysis.movement import Suspect, layer_norms, movements, suspects
from deepgames.game.game import Game
from deepgames.game.standings import guarantees
from deepgames.game.state import GameState
from deepgames.game.teams import Teams
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import TrainConfig
from deepgames.lab.store.results import Criterion, layer_quantile
from deepgames.units.ledger import LedgerState, accounts
from deepgames.units.sums import Sum, wide
from deepgames.units.trees import Params, find_states

Standings = dict[str, dict[str, np.ndarray]]
ROUND_NORMS = ("gradient_norm", "step_norm", "weight_norm")


def unit_table(
    experiment: Experiment, standings: Standings, dead: dict[str, np.ndarray]
) -> pd.DataFrame:
    """A row for each unit, in the network's order."""
    promised = guarantees(experiment.game, experiment.shapes)
    kinds = {name: guarantee and guarantee.kind for name, guarantee in promised.items()}
    layers = experiment.game.roster(experiment.shapes)
    first = ["waking_rounds", "wake_rate", "awake_share", "regret", "bounded_regret", "bound"]
    return pd.concat(
        pd.DataFrame(
            {"layer": name, "unit": np.arange(len(dead[name])), "player": player}
            | {key: standings[name][key] for key in first}
            | {"bound_on": kinds[name]}
            | standings[name]
            | {"dead": pd.array(dead[name], "boolean")}
            | {"depth": pd.array(layers[name].depths, "Int64")}
        )
        for name, player in experiment.players.items()
    )


def layer_figures(units: dict[str, np.ndarray]) -> dict[str, Any]:
    """One layer's standings summed up. A NaN in any unit makes the figure NaN."""
    regret, rounds = units["regret"], units["waking_rounds"]
    return {
        "units": len(regret),
        "regret_max": regret.max(),
        "regret_p90": layer_quantile(regret, rounds, 0.9),
        "regret_median": layer_quantile(regret, rounds),
        "regret_p10": layer_quantile(regret, rounds, 0.1),
        "total_regret_median": layer_quantile(regret * rounds, rounds),
        "bound_max": units["bound"].max(),
        "wake_rate": units["wake_rate"].mean(),
        "awake_share": units["awake_share"].mean(),
        "zero_weights": units["zero_weights"].mean(),
    }


def before_round(state: GameState) -> tuple[Params, list[Sum]]:
    """What `round_norms` needs of the state before the round: its weights, and Σ‖g‖² by unit."""
    return state.params, [ledger.squares for ledger in find_states(state, LedgerState)]


def round_norms(
    game: Game, state: GameState, params: Params, squares: list[Sum]
) -> dict[str, jax.Array]:
    """Each layer's `ROUND_NORMS`, in the one round that led to `state`.

    For a team that takes several steps in a round, they are those of an average step.
    """
    layers, found, steps = game.roster(state), {}, dict[str, int]()
    if isinstance(game, Teams):
        for team, (its_game, side) in zip(state.params, game.sides(state), strict=True):
            steps |= dict.fromkeys(its_game.roster(side), game.steps.get(team, 1))
    old, new = (
        layers.group(jax.tree.map(lambda leaf: leaf.astype(wide(leaf.dtype)), weights))
        for weights in (params, state.params)
    )
    ledgers = zip(find_states(state, LedgerState), squares, strict=True)
    earlier = accounts([ledger._replace(squares=sums) for ledger, sums in ledgers])
    for name, account in accounts(state).items():
        then, now = earlier[name].squares, account.squares
        # Part by part, so that a small gradient is not lost beside the sum of all before it.
        gradient = ((now.total - then.total) - (now.excess - then.excess)).sum()
        step = sum(jnp.square(b - a).sum() for a, b in zip(old[name], new[name], strict=True))
        weights = sum(jnp.square(leaf).sum() for leaf in old[name])
        count = steps.get(name, 1)
        squared = [jnp.maximum(gradient, 0) / count, step / count**2, weights]
        found[name] = jnp.sqrt(jnp.stack(squared))
    return found


def network_figures(units: pd.DataFrame) -> dict[str, Any]:
    return {
        "zero_weights": np.average(units["zero_weights"], weights=units["weights"]),
        "dead_units": units["dead"].astype(float).mean(skipna=False),
        "max_regret": units["regret"].max(skipna=False),
        "skipped_rounds": units["skipped_rounds"].max(skipna=False),
    }


def collapse_warnings(dead: dict[str, np.ndarray]) -> list[str]:
    return [
        f"Every unit of layer {name} is dead: none of the training examples that were scored wakes "
        f"it, so nothing passes through it, and its low regret is no success. Try a smaller step."
        for name, flags in dead.items()
        if np.all(flags == 1)
    ]


def unread_warnings(experiment: Experiment) -> list[str]:
    return [
        f"{path} could not be read, as {why}. It is divided into units by its name and shape, and "
        f"its awake share is unknown."
        for path, why in experiment.shapes.division.unread
    ]


def first_layer_images(experiment: Experiment, params: Params) -> np.ndarray | None:
    """The first 64 units' weights as [units, height, width, channels], if inputs are images."""
    shape = list(experiment.source.preprocessing["shape"] or ())
    layer = experiment.game.roster(experiment.shapes)[next(iter(experiment.players))]
    kernel = np.asarray(jax.tree.leaves(params)[layer.leaves[0].index], np.float32)
    is_dense = kernel.ndim == 2 and len(kernel) == np.prod(shape)
    if len(shape) != 3 or not (is_dense or (kernel.ndim == 4 and kernel.shape[2] == shape[2])):
        return None
    kernel = kernel if kernel.ndim == 4 else kernel.reshape(*shape, -1)
    return np.moveaxis(kernel, -1, 0)[:64]


def environment() -> dict[str, Any]:
    packages = ("deepgames", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    versions = {name: importlib.metadata.version(name) for name in packages}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "device": jax.devices()[0].device_kind,
        "hosts": jax.process_count(),
    }


class Best(NamedTuple):
    """The first row of metrics with the best validation figure so far, which `loss` signs."""

    round: int | None = None
    loss: float = math.inf
    rows_since: int = 0

    def after(self, rounds: int, loss: float) -> "Best":
        """With one more row. A loss that is not finite is never the best."""
        if math.isfinite(loss) and loss < self.loss:
            return Best(rounds, float(loss))
        return self._replace(rows_since=self.rows_since + 1)

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.rows_since >= patience


def follows_validation(train: TrainConfig) -> bool:
    return train.patience is not None or train.keep_best


def require_a_figure(experiment: Experiment, chooser: str) -> None:
    train = experiment.config.train
    if experiment.config.teams and not (train.minimise or train.maximise):
        raise BadInput(
            f"{chooser} needs a figure to choose by, and teams have no one loss. Set "
            f"train.minimise or train.maximise to one of {experiment.metrics}."
        )


def require_validation(experiment: Experiment) -> None:
    train = experiment.config.train
    key = "train.keep_best" if train.patience is None else "train.patience"
    if follows_validation(train):
        require_a_figure(experiment, key)
    if follows_validation(train) and not len(experiment.source.splits["validation"]):
        raise BadInput(
            f"{key} goes by the validation {Criterion.of(dict(train)).name}, but there are no "
            f"validation data. Give data.validation a share above 0, or unset {key}."
        )


def stopping_figures(
    train: TrainConfig, best: Best, rounds: int, has_stopped: bool
) -> dict[str, Any]:
    """For the summary of a run that follows its validation loss, or another figure."""
    figure, sign = Criterion.of(dict(train))
    stayed = f"stayed at or {'above' if sign > 0 else 'below'} round {best.round}'s"
    lowest = "was not finite" if best.round is None else stayed
    reason = f"The validation {figure} {lowest} for {best.rows_since} row(s) of metrics."
    return {
        "stopped_at_round": rounds if has_stopped else None,
        "stopped_because": reason if has_stopped else None,
        "best_round": best.round,
        f"best_validation_{figure}": sign * best.loss,
    }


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
