"""From a config's `teams` to its losses, its batches and the figures that it is judged by."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames.game.game import Losses
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import NO_DATA, Call, DataConfig
from deepgames.lab.data.dataset import Dataset, Known, numbered
from deepgames.lab.data.source import Source
from deepgames.network.models import BareLoss
from deepgames.units.checks import unknown
from deepgames.units.trees import Batch, Params, Variables

EVALUATED = 1000  # examples of a split, by default. A metric of teams is given them all at once
EPOCH = 1000  # rounds, where there are no data
Figures = Callable[[PyTree, PyTree, Array], Mapping[str, Array]]


@dataclasses.dataclass(frozen=True)
class TeamFunctions:
    """What the config's function returned. Its fields are the keys that it may have."""

    init: Callable[[Array], Params]
    losses: Losses
    sample: Callable[[Params, Array], PyTree] | None = None  # one example
    policy: Callable[[Params], PyTree] = lambda params: params  # what is measured, and averaged
    metrics: Figures = lambda *_: {}
    picture: Figures = lambda *_: {}


class TeamModel(BareLoss):
    """The teams, as the runner calls them. With no data, a batch only numbers its examples."""

    def __init__(self, functions: TeamFunctions, has_data: bool, precision: str) -> None:
        super().__init__(self.losses)
        self.functions, self._has_data, self._precision = functions, has_data, precision

    def start(self, key: Array, x: PyTree = None) -> tuple[Params, Variables]:
        params = self.functions.init(key)
        if not isinstance(params, Mapping):
            raise ValueError(
                f"init must give {{team: its weights}}, not a {type(params).__name__}."
            )
        return dict(params), {}

    def _call(
        self, function: Callable[..., Any], of: PyTree, params: Params, batch: Batch, key: Array
    ) -> Any:
        for_examples, key = jax.random.split(key)
        examples = batch if self._has_data else None
        with jax.default_matmul_precision(self._precision):
            if self.functions.sample:
                # Each example has a key of its own, so a batch can be split as any other is.
                keys = jax.vmap(jax.random.fold_in, (None, 0))(for_examples, batch[0])
                draw = jax.vmap(self.functions.sample, (None, 0))
                examples = draw(jax.lax.stop_gradient(params), keys)
            return function(of, examples, key)

    def losses(self, params: Params, batch: Batch, key: Array) -> Any:
        """Examples are drawn here, so that a team that moves later meets the others' new play."""
        return self._call(self.functions.losses, params, params, batch, key)

    def metrics(
        self, params: Params, average: PyTree | None, batch: Batch, key: Array
    ) -> dict[str, Array]:
        """The user's metrics of the present policy, and of the `average` one if that is kept."""
        plays = {"": self.functions.policy(params)}
        figures = {}
        for prefix, play in (plays if average is None else plays | {"average_": average}).items():
            found = self._call(self.functions.metrics, play, params, batch, key)
            for name, value in _checked(found, "metrics", 0, "one number").items():
                if not re.fullmatch(r"[A-Za-z]\w*", name) or name in ("loss", "error"):
                    raise ValueError(f"metrics: {name!r} is taken, or is not one word. Rename it.")
                figures[prefix + name] = value
        return figures

    def picture(self, params: Params, batch: Batch, key: Array) -> dict[str, Array]:
        found = self._call(
            self.functions.picture, self.functions.policy(params), params, batch, key
        )
        return _checked(found, "picture", 2, "points of shape [n, 2]")


def _checked(found: object, function: str, axes: int, wanted: str) -> dict[str, Array]:
    if not isinstance(found, Mapping):
        raise ValueError(f"{function} must give {{name: {wanted}}}, not a {type(found).__name__}.")
    arrays = {str(name): jnp.asarray(value, float) for name, value in found.items()}
    for name, value in arrays.items():
        if value.ndim != axes or value.shape[1:] not in [(), (2,)]:
            raise ValueError(f"{function}: {name!r} must be {wanted}, but has shape {value.shape}.")
    return arrays


def build_teams(
    choice: Call,
    facts: Mapping[str, Any],
    data: DataConfig,
    precision: str,
    catalogue: Catalogue,
    rounds: int,
) -> TeamModel:
    """The config's function is given those of the `facts` that it names."""
    if facts["dtype"] and "dtype" not in catalogue.parameters("teams", choice.name, "teams"):
        raise BadInput(f"train.precision: for bfloat16, {choice.name} must take a `dtype`.")
    made = catalogue.call(
        "teams", choice.name, choice.arguments, "teams", rounds=rounds, offers=facts
    )
    where, keys = (
        catalogue.place_of(choice.name),
        [f.name for f in dataclasses.fields(TeamFunctions)],
    )
    is_whole = isinstance(made, Mapping) and {"init", "losses"} <= made.keys()
    if not is_whole or not all(map(callable, made.values())):
        raise BadInput(
            f"teams: {where}{choice.name} must return a dict of functions, which has at least "
            f"init(key) and losses(params, batch, key)."
        )
    if strangers := [key for key in made if key not in keys]:
        raise BadInput(f"teams: {where}{unknown('key', strangers[0], keys)}")
    if "sample" in made and data.name != NO_DATA:
        raise BadInput(f"data: {choice.name} draws its own examples, so remove this section.")
    return TeamModel(TeamFunctions(**made), data.name != NO_DATA, precision)


def numbers_as_data(section: DataConfig, batch_size: int) -> Source:
    """The source for teams that have no data, in which an example is its own number."""
    given = section.model_dump(exclude_defaults=True, exclude_none=True)
    if unfit := sorted(given.keys() - {"name", "evaluated"}):
        raise BadInput(f"data.{unfit[0]} does not apply, as there are no data. Remove it.")
    if EPOCH * batch_size >= 2**30:
        raise BadInput("train.batch_size: with no data, a round may have about a million examples.")
    held_out = section.evaluated or EVALUATED
    spans = numbered({"train": EPOCH * batch_size, "validation": held_out, "test": held_out})
    numbers = np.arange(spans["test"].stop, dtype=np.int32)
    rows = {name: numbers[span.start : span.stop] for name, span in spans.items()}
    unknowns = dict.fromkeys(["columns", "classes", "target", "outputs"])
    known: Known = {"notes": [], "reading": {}, "shape": [], "labels": "other", **unknowns}
    data = Dataset(numbers, numbers, None, rows, known)
    source = Source(data, section.model_copy(update={"split_seed": None}), batch_size)
    source.preprocessing = known  # without its notes on an order and a sample, which mislead here
    return source
