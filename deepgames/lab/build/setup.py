"""What is trained. Training, certificates and predictions see a model only through a `Setup`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from deepgames.game.batches import weights_by_collection
from deepgames.lab.build.limits import require_room
from deepgames.lab.build.model import RANDOM, AtPrecision, build_model, matmul_precision, mode_flags
from deepgames.lab.build.network import build_network
from deepgames.lab.build.task import OTHER, Task
from deepgames.lab.build.teams import TeamModel, build_teams
from deepgames.lab.config.bad_input import blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import Call, Config
from deepgames.network.models import Model, as_model
from deepgames.units.trees import Error, Inputs, Outputs, Params, Variables


@dataclasses.dataclass(frozen=True)
class Setup:
    model: Any  # a Linen, NNX or Equinox module
    adapter: Model  # which calls it in training and in evaluation
    task: Task  # what the outputs mean
    error: Error
    metrics: Mapping[str, Error]  # further figures for each example, whose means are reported
    train_kwargs: Mapping[str, Any]
    eval_kwargs: Mapping[str, Any]
    # An NNX or Equinox module comes with its weights, so it is made again for each seed.
    reseeded: Callable[[Array], Model] | None = None
    teams: TeamModel | None = None  # which then is the model, and has its own losses and metrics

    @property
    def has_one_start(self) -> bool:
        """Whether its first weights are the same for every seed."""
        return self.reseeded is None and not isinstance(self.model, nn.Module)

    def evaluate(self, variables: Variables, x: Inputs) -> Outputs:
        collections = {name: tree for name, tree in variables.items() if name != "params"}
        return self.adapter.evaluate(variables["params"], collections, x)


def blank_inputs(preprocessing: Mapping[str, Any], examples: int = 1) -> Inputs:
    """Zeros in the form of a batch of inputs, for when the data are not at hand."""
    form = preprocessing.get("inputs") or {"shape": preprocessing["shape"], "dtype": "float32"}
    return jax.tree.map(
        lambda leaf: jnp.zeros((examples, *leaf["shape"]), leaf["dtype"]),
        form,
        is_leaf=lambda node: isinstance(node, dict) and isinstance(node.get("dtype"), str),
    )


def build_setup(
    config: Config,
    preprocessing: Mapping[str, Any],
    catalogue: Catalogue,
    rounds: int,
    example: Inputs | None = None,
) -> Setup:
    """The setup of a config, for data that were prepared as `preprocessing` says.

    Given an `example` of the inputs, it first refuses a model that would be too large to train.
    """
    shape, precision = preprocessing["shape"], matmul_precision(config.train)
    dtype = jnp.bfloat16 if config.train.precision == "bfloat16" else None
    if config.teams:
        outputs = len(preprocessing["classes"] or ()) or preprocessing["outputs"]
        facts = {"outputs": outputs, "input_shape": shape and tuple(shape), "dtype": dtype}
        teams = build_teams(config.teams, facts, config.data, precision, catalogue, rounds)
        task = Task("teams", outputs, OTHER, lambda loss, _: loss)
        return Setup(teams, teams, task, task.error, {}, {}, {}, lambda _: teams, teams=teams)
    task = Task.of(preprocessing, config.error, catalogue)

    def made(key: Array, choice: Call | None = config.model) -> Any:
        if choice is not None:
            facts = {"outputs": task.outputs, "input_shape": shape and tuple(shape), "dtype": dtype}
            return build_model(choice, facts, key, catalogue, rounds)
        space_axes = max(len(shape) - 1, 0)
        network = build_network(config.layers_in_yaml, task.width, space_axes, catalogue, rounds)
        return network.clone(dtype=dtype, precision=precision)

    sown = list(weights_by_collection(config.sown_losses or ()))

    def flags(model: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """The keywords for training, and for evaluation."""
        return (
            mode_flags(model, True) if config.train_kwargs is None else config.train_kwargs,
            mode_flags(model, False) if config.eval_kwargs is None else config.eval_kwargs,
        )

    def adapted(model: Any) -> Model:
        train_kwargs, eval_kwargs = flags(model)
        with blame("model"):
            adapter = as_model(model, train_kwargs, eval_kwargs or None, sown)
        return adapter if config.model is None else AtPrecision(adapter, precision)

    @functools.cache
    def model() -> Any:
        with jax.ensure_compile_time_eval() if config.model else contextlib.nullcontext():
            return made(jax.random.key(0))

    def first_weights(choice: Call | None) -> Params:
        """A function that draws weights is only traced. One that may load them is called once."""
        key = jax.random.key(0)
        module = made(key, choice) if is_seeded or choice != config.model else model()
        with blame("model" if choice else "network", Exception):
            return adapted(module).start(key, example)[0]

    is_seeded = config.model and RANDOM & set(
        catalogue.parameters("model", config.model.name, "model")
    )
    if example is not None:
        require_room(config, first_weights)
    with blame("metrics"):
        metrics = {
            name: catalogue.find("error", function)
            for name, function in (config.metrics or {}).items()
        }
    return Setup(
        model(),
        adapted(model()),
        task,
        task.error,
        {"error": task.mistakes} | metrics,
        *flags(model()),
        (lambda key: adapted(made(key)))
        if is_seeded and not isinstance(model(), nn.Module)
        else None,
    )
