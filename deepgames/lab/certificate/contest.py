"""Which unit could gain most: every unit's bracket, narrowed where that matters."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from deepgames.analysis.gaps import chosen_units
from deepgames.analysis.search import LOWER_ONLY, Bracket
from deepgames.lab.config.bad_input import blame
from deepgames.units.layout import LayerEntry, Roster, by_layer

# By default a layer's solve handles about this many (example, output, unit) triples an iteration.
WORK = 4_000_000


def resolve_units(choice: Any, layers: Roster, key: str, ranking: Callable[[str], Any]) -> Any:
    """A config's choice for the library. A count takes the units that `ranking` puts highest."""
    with blame(key):
        resolved = {
            name: np.sort(np.argsort(-np.asarray(ranking(name)), kind="stable")[:wanted])
            if isinstance(wanted, int)
            else wanted
            for name, wanted in by_layer(choice, layers, "units").items()
        }
        chosen_units(resolved, layers)
    return resolved


def is_dense(layer: LayerEntry) -> bool:
    """Whether each unit is a column of one matrix, so that many can be solved for cheaply."""
    return len(layer.leaves[0].shape) == 2 and layer.units == layer.leaves[0].shape[1]


def default_iterations(examples: int) -> int:
    return int(np.clip(12_000_000 // examples, 40, 250))


SLACK = 1.5  # a unit is not solved further once its upper end is within this factor of the best
NEGLIGIBLE = 0.002  # nor once it is this share of the loss


class Contest:
    """A unit starts with a bracket from `floors` to `ceilings`.

    Its figure counts `worth` times when units are compared. NaN is a figure that is unknown.
    """

    def __init__(
        self,
        floors: Mapping[str, Any],
        ceilings: Mapping[str, Any],
        loss: float,
        worth: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.upper = {name: np.array(ends, float) for name, ends in ceilings.items()}
        self.lower = {
            name: np.full(ends.shape, floors[name], float) for name, ends in self.upper.items()
        }
        self.worth = worth or {name: np.ones(len(ends)) for name, ends in self.upper.items()}
        self.solved = {name: np.zeros(len(ends), bool) for name, ends in self.upper.items()}
        self.closed = {name: flags.copy() for name, flags in self.solved.items()}
        self.weights: dict[tuple[str, int], np.ndarray] = {}  # which attain the lower ends
        self.together: dict[str, Bracket] = {}  # layers solved as one player, which do not compete
        self.doubt: str | None = None  # what shows that the loss is not convex
        self._negligible = NEGLIGIBLE * abs(loss)

    def attain(self, name: str, unit: int, gain: float, weights: np.ndarray) -> None:
        if not gain < self.lower[name][unit] and not np.isnan(gain):
            self.lower[name][unit], self.weights[name, unit] = gain, weights
            self.upper[name][unit] = np.maximum(self.upper[name][unit], gain)

    def enter(self, name: str, found: Bracket, *, is_whole: bool = True) -> None:
        """Unless it `is_whole`, it was found in a smaller set, so its upper ends do not count."""
        self.doubt = self.doubt or (found.reason if found.holds == LOWER_ONLY else None)
        if len(found.lower) < len(found.units):
            self.together[name] = found
            return
        units = np.asarray(found.units)
        if is_whole:
            tighter = np.minimum(self.upper[name][units], found.upper)
            self.upper[name][units] = np.maximum(tighter, self.lower[name][units])
            self.closed[name][units] |= found.closed
        self.solved[name][units] = True
        for unit, gain, weights in zip(units.tolist(), found.lower, found.weights.T, strict=True):
            self.attain(name, unit, gain, weights)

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
        """The unit that attains the best lower end, if weights were found that do."""
        gains = {(n, unit): self.worth[n][unit] * self.lower[n][unit] for n, unit in self.weights}
        best = max(gains, key=gains.__getitem__, default=None)
        return best if best and gains[best] >= self.best()[0] and gains[best] != 0 else None

    @property
    def bar(self) -> float:
        """The upper end below which a unit is not worth solving."""
        return max(SLACK * self.best()[0], self._negligible)

    def upper_bounds(self, name: str) -> np.ndarray:
        """The most that each unit might gain, in the units in which layers are compared."""
        return np.nan_to_num(self.worth[name] * self.upper[name], nan=-np.inf)

    def ranked(self, name: str) -> np.ndarray:
        """The layer's units, with those that might gain most first."""
        return np.argsort(-self.upper_bounds(name), kind="stable")

    def waiting(self, name: str) -> np.ndarray:
        """Those that could lead and have not been solved, in the same order."""
        order = self.ranked(name)
        return order[(self.upper_bounds(name)[order] > self.bar) & ~self.solved[name][order]]

    def as_layers(self) -> dict[str, dict[str, Any]]:
        layers, has_no_bound = {}, bool(self.doubt)
        for name, lower in self.lower.items():
            upper = self.upper[name] + (np.inf if has_no_bound else 0)
            layers[name] = {
                "max_lower": lower.max(),
                "max_upper": upper.max(),
                "lower": lower,
                "upper": upper,
                "closed": self.closed[name] & (not has_no_bound),
                "solved": self.solved[name],
            }
        for name, solved in self.together.items():
            figures = {key: getattr(solved, key)[0] for key in ("lower", "upper", "closed")}
            figures |= {"upper": np.inf, "closed": False} if has_no_bound else {}
            layers[name]["as_one_player"] = figures
        return layers
