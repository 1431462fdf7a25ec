"""Which units the costly measures are spent on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from deepgames.analysis.gaps import chosen_units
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
