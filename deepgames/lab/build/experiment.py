"""A config made real: its source, its setup and its game, all checked before training."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from deepgames.game.batches import one_loss_an_example
from deepgames.game.game import Game
from deepgames.game.state import GameState
from deepgames.game.teams import Teams, loss_of
from deepgames.lab.build.game import build_game, player_labels
from deepgames.lab.build.inheriting import Loaded, data_for_origin
from deepgames.lab.build.network import with_names
from deepgames.lab.build.origin import Origin, read_origin, start_from
from deepgames.lab.build.setup import Setup, build_setup
from deepgames.lab.build.task import Task
from deepgames.lab.build.teams import EVALUATED, numbers_as_data
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.loading import ConfigLike, load_config
from deepgames.lab.config.schema import NO_DATA, Call, Config, PlayerCall
from deepgames.lab.data.load import load_data
from deepgames.lab.data.meaning import Meaning
from deepgames.lab.data.source import Source
from deepgames.network.stock.gpt import GPT
from deepgames.network.stock.transformer import Transformer
from deepgames.units.checks import unknown
from deepgames.units.memory import require_device_memory, size_in_bytes
from deepgames.units.trees import Batch, Inputs, Outputs, Params, Targets, batch_size


class Experiment:
    def __init__(self, config: Config, source: Source, catalogue: Catalogue) -> None:
        self.source, self.catalogue = source, catalogue
        self.rounds = config.train.rounds or config.train.epochs * source.rounds_per_epoch
        if self.rounds >= 2**31:
            raise BadInput(f"train.epochs: {self.rounds:,} rounds are more than can be counted.")
        self.log_every = config.train.log_every or math.ceil(source.rounds_per_epoch / 4)
        self.config = self._completed(config)
        self.setup, self.game = self.build(self.config, self.sample(1)[0])
        if not self.setup.adapter.takes_padding:
            source.fill_last_rounds()
        if config.model is not None:
            called = {
                "train_kwargs": self.setup.train_kwargs,
                "eval_kwargs": self.setup.eval_kwargs,
            }
            self.config = self.config.model_copy(update=called)

    @functools.cached_property
    def players(self) -> dict[str, str]:
        """Each layer's player in words, from input to output."""
        return player_labels(self.config, self.game, self.shapes)

    def _completed(self, config: Config) -> Config:
        """With defaults written out, so that it repeats the run even if they change."""

        def with_defaults(choice: PlayerCall | None, key: str) -> PlayerCall | None:
            if choice is None:
                return None
            with blame(f"{key}.name"):
                defaults = self.catalogue.defaults("player", choice.name)
            return PlayerCall.model_validate(defaults | dict(choice))

        update: dict[str, Any] = {"player": with_defaults(config.player, "player")}
        if not config.teams:
            task = Task.of(self.source.preprocessing, config.error, self.catalogue)
            update["error"] = task.error_name
        if function := config.model or config.teams:
            kind = "model" if config.model else "teams"
            with blame(f"{kind}.name"):
                defaults = self.catalogue.defaults(kind, function.name)
            defaults.pop("outputs", None)  # which the data give
            update[kind] = Call.model_validate(defaults | dict(function))
        else:
            update["network"] = [
                la.model_copy(update={"player": with_defaults(la.player, f"network.{i}.player")})
                for i, la in enumerate(with_names(config.layers_in_yaml))
            ]
        return config.model_copy(update=update)

    def build(self, config: Config, example: Inputs | None = None) -> tuple[Setup, Game]:
        """For its own config, or for a copy in which a sweep traces some numbers."""
        setup = build_setup(config, self.source.preprocessing, self.catalogue, self.rounds, example)
        return setup, build_game(config, setup, self.catalogue, self.rounds)

    def sample(self, examples: int) -> Batch:
        """A batch of training examples, for their shapes."""
        return self.source.on_host(np.resize(self.source.evaluated["train"], examples))

    @functools.cached_property
    def origin(self) -> Origin | None:
        """The weights that it starts from, if its config names any."""
        text = self.config.train.start_from
        return None if text is None else read_origin(text)

    def start(self, game: Game, seed: int | jax.Array) -> GameState:
        x = jax.tree.map(np.zeros_like, self.sample(1)[0])
        if self.config.teams:  # whose losses take a whole batch, and may need it at its true size
            x = self.sample(self.source.batch_size)
        key = jax.random.key(seed)
        if self.origin is not None:
            reseeded, afresh = self.setup.reseeded, self.config.train.start_afresh or ()
            model = reseeded(jax.random.fold_in(key, 2)) if reseeded else game.adapter
            return start_from(self.origin, afresh, game, model, key, x)
        if self.setup.reseeded is None:
            return game.init(key, x)
        params, collections = self.setup.reseeded(jax.random.fold_in(key, 2)).start(key, x)
        return game.init(key, x, params, collections=collections)

    @functools.cached_property
    def shapes(self) -> GameState:
        return jax.eval_shape(lambda: self.start(self.game, 0))

    @functools.cached_property
    def output_size(self) -> int:
        """How many numbers the model gives for one example."""
        outputs = jax.eval_shape(self.setup.evaluate, self.shapes.variables, self.sample(1)[0])
        return sum(leaf.size for leaf in jax.tree.leaves(outputs))

    def score_teams(self, game: Game, state: GameState, batch: Batch, draw: Array) -> PyTree:
        """The teams' losses and the user's metrics, and each unit's awake share.

        They go by the keys that `draw` numbers, which are the same in every round.
        """
        assert self.setup.teams and isinstance(game, Teams)
        key, at_once = jax.random.fold_in(jax.random.fold_in(state.key, 0), draw), copy.copy(game)
        at_once.accumulate = 1
        links = {team: state.links[team].replace(rounds=0) for team in state.params}
        observed = at_once.observe(state.replace(key=key, links=links), batch)
        average = game.average(state) if game.averaged else None
        figures = self.setup.teams.metrics(state.params, average, batch, key)
        losses = {f"{team}_loss": loss for team, loss in observed.loss.items()}
        if taken := losses.keys() & figures.keys():
            raise ValueError(f"metrics: the name {min(taken)} is taken.")
        return figures | losses, observed.seen.shares

    def picture(self, params: Params) -> dict[str, Array]:
        """The points that the teams' `picture` gives, if they have one, for training examples."""
        if not self.setup.teams:
            return {}
        batch = self.source.on_host(self.source.evaluated["train"])
        return jax.jit(self.setup.teams.picture)(params, batch, jax.random.key(self.config.seed))

    @functools.cached_property
    def metrics(self) -> list[str]:
        """The names of the figures that a split is given, besides its loss and its error."""
        if not self.config.teams:
            return list(self.config.metrics or ())
        score = functools.partial(self.score_teams, self.game)
        batch = self.sample(len(self.source.evaluated["train"]))
        with blame("teams", Exception):
            figures, _ = jax.eval_shape(score, self.shapes, batch, np.uint32(0))
        return sorted(figures, key=lambda name: (name.endswith("_loss"), name))

    def _check_outputs(self, x: Inputs, y: Targets) -> None:
        setup, config = self.setup, self.config

        def first_outputs() -> Outputs:
            return setup.adapter.evaluate(*setup.adapter.start(jax.random.key(0), x), x)

        ids = self.source.preprocessing.get("vocabulary") or 0
        if isinstance(setup.model, Transformer | GPT) and ids > setup.model.vocabulary:
            raise BadInput(
                f"data.vocabulary: the inputs have {ids:,} ids, but the transformer has one "
                f"vocabulary, of {setup.model.vocabulary:,}, for inputs and labels. Set it "
                f"to {ids}."
            )
        with blame("model" if config.model else "network", Exception):
            outputs = jax.eval_shape(first_outputs)
        if wanted := setup.task.misfit(outputs, y):
            shape = jax.tree.map(lambda leaf: leaf.shape[1:], outputs)
            fault = f"output has shape {shape}, but the data need shape {wanted}."
            if config.network:
                last = config.network[-1].name
                raise BadInput(
                    f"Layer {last!r}: the network's {fault} End with {{dense: outputs}}."
                )
            where = self.catalogue.place_of(config.model.name) if config.model else ""
            raise BadInput(f"model: {where}for one example, the model's {fault}")
        figures = {f"metrics.{name}": metric for name, metric in setup.metrics.items()}
        for key, figure in ({"error": setup.error} | figures).items():
            with blame(key, Exception):
                measure = functools.partial(one_loss_an_example, figure, examples=batch_size(x))
                jax.eval_shape(measure, outputs, y)

    def check(self) -> GameState:
        """Trace the start and one round, allocating nothing. Returns the state's shapes."""
        x, y = self.sample(self.source.batch_size)
        if teams := self.setup.teams:
            with blame("teams", Exception):
                params = jax.eval_shape(teams.start, key := jax.random.key(0))[0]
                for team in params:
                    jax.eval_shape(
                        functools.partial(loss_of, team, teams.losses), params, params, (x, y), key
                    )
                jax.eval_shape(self.picture, params)
        else:
            self._check_outputs(x, y)
        with blame("player", Exception):  # a plugin can fail in any way
            state = self.shapes
            jax.eval_shape(self.game.step, state, (x, y))
            advice = "Narrow the network, or choose a lighter player."
            is_sharded = self.config.train.shard in ("units", "all")
            size = size_in_bytes(state)
            require_device_memory("The game's state", size, 2, advice, may_be_sharded=is_sharded)
        known = self.metrics if self.config.teams else ["loss", "error", *self.metrics]
        for name in ("minimise", "maximise"):
            if (figure := getattr(self.config.train, name)) and figure not in known:
                raise BadInput(f"train.{name}: {unknown('metric', figure, known)}")
        return state

    def rows_for(self, first: int, stop: int) -> np.ndarray:
        return self.source.rows(self.config.seed, first, stop)

    def next_log(self, played: int) -> int:
        """The round after which the next row of metrics is written, if the run goes that far."""
        if self.config.train.log_every:
            return (played // self.log_every + 1) * self.log_every
        per_epoch = self.source.rounds_per_epoch
        epoch, into = divmod(played, per_epoch)
        return epoch * per_epoch + min((into // self.log_every + 1) * self.log_every, per_epoch)


def prepare(
    config_like: ConfigLike,
    overrides: Mapping[str, Any],
    catalogue: Catalogue,
    loaded: dict[str, Any] | None = None,
) -> Experiment:
    """Experiments that are given the same `loaded` dictionary share their data where they can."""
    config = load_config(config_like, overrides, catalogue)
    loaded = {} if loaded is None else loaded
    for_model = config.network is None
    has_own_error = bool(config.teams) or "." in (config.error or "")
    if config.teams:
        config = config.model_copy(update={"data": config.data.with_defaults(evaluated=EVALUATED)})
        if config.data.name == NO_DATA:
            size = config.train.batch_size
            if (key := repr((config.data, size))) not in loaded:
                loaded[key] = numbers_as_data(config.data, size)
            return Experiment(config, loaded[key], catalogue)

    def load(inherited: Meaning) -> Loaded:
        if (key := repr((config.data, for_model, has_own_error, inherited))) not in loaded:
            loaded[key] = load_data(
                config.data, catalogue, inherited, for_model=for_model, has_own_error=has_own_error
            )
        return loaded[key]

    data, section = data_for_origin(config, catalogue, load)
    source = Source(data, section, config.train.batch_size)
    return Experiment(config.model_copy(update={"data": section}), source, catalogue)
