"""Keeping one run's folder up to date as it is played."""

import dataclasses
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.build.model import precision_that_runs
from deepgames.lab.config.flat_keys import fixed_rules
from deepgames.lab.store import history
from deepgames.lab.store.checkpoints import Saving, key_kinds
from deepgames.lab.store.folder import (
    FORMAT,
    append_rows,
    plain,
    write_config,
    write_json,
    write_table,
    write_whole,
    writing,
)
from deepgames.lab.store.formatting import skipping_warnings
from deepgames.lab.store.history import log_to_tensorboard
from deepgames.lab.store.naming import stored_weight_names
from deepgames.lab.store.reopening import preprocessing_hash, read_preprocessing
from deepgames.lab.store.results import Criterion, choice_in
from deepgames.lab.train import summaries
from deepgames.lab.train.engine import Evaluation
from deepgames.lab.train.placement import device_copy, gathered, host_copy, is_writer
from deepgames.lab.train.summaries import (
    ROUND_NORMS,
    Best,
    Standings,
    follows_validation,
    movement_warnings,
    stopping_figures,
)
from deepgames.units.stand_ins import evaluation_weights, has_evaluation_weights
from deepgames.units.trees import Params

_SNAPSHOTS = ThreadPoolExecutor(1)  # compressing many units' figures would hold training up
LOGS = ("metrics.csv", "layers.csv", "online.csv")
TRAIL_POINTS = 500  # in an epoch, for the last of those
SUMMARY_FIGURES = (
    "online_loss",
    "train_loss",
    "train_error",
    "validation_loss",
    "validation_error",
    "test_loss",
    "test_error",
    "zero_weights",
    "dead_units",
    "max_regret",
    "skipped_rounds",
)


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds besides the game's state."""

    rounds: int = 0
    examples: int = 0
    loss_sum: float = 0.0
    logged_examples: int = 0  # as of the last row of metrics
    logged_loss_sum: float = 0.0
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    log_sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # in bytes
    rules: dict[str, Any] = dataclasses.field(default_factory=dict)  # what a resume may not change
    preprocessing_sha256: str | None = None
    precisions: list[str] = dataclasses.field(default_factory=list)  # a resume may change device
    weight_names: dict[str, str] = dataclasses.field(default_factory=dict)  # to export by
    key_kinds: dict[str, str] = dataclasses.field(default_factory=dict)  # which data do not show
    best: Best = Best()
    best_figures: dict[str, float] = dataclasses.field(default_factory=dict)  # if it is kept
    first_norms: dict[str, float] = dataclasses.field(default_factory=dict)  # of layers' weights
    round_norms: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # of the last one
    trail: Sequence[Sequence[float]] = ()  # the rows of online.csv that are still to be written

    def __post_init__(self) -> None:
        self.best = Best(*self.best)  # JSON gives it back as a list

    def count(self, losses: np.ndarray, sizes: np.ndarray, trail_every: int | None) -> None:
        self.round_norms = {}
        # One by one, so that the sum does not depend on where chunks end.
        for loss, size in zip(losses.tolist(), sizes.tolist(), strict=False):
            self.rounds += 1
            self.examples += size
            self.loss_sum += loss * size
            if trail_every and self.rounds % trail_every == 0:
                self.trail = (*self.trail, (self.rounds, self.examples, self.online_loss))

    @property
    def has_unlogged(self) -> bool:
        return self.examples > self.logged_examples or not self.rounds

    @property
    def online_loss(self) -> float:
        return self.loss_sum / self.examples if self.examples else np.nan


def _prefixed(split: str, score: Evaluation) -> dict[str, float]:
    return {f"{split}_{name}": score.means[name] for name in dict.fromkeys(["loss", *score.means])}


@jax.jit
def _evaluated(state: GameState) -> Params:
    return evaluation_weights(state, state.params, state)


class Recorder:
    """On every host but the first it keeps count, and writes at most its share of checkpoints."""

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        self.experiment, self.folder, self.progress = experiment, folder, Progress()
        self.stored: GameState | None = None  # the state to go on from, as a `host_copy`
        self.summary: dict[str, Any] = {}
        self.vmapped_with = 0
        self.is_shared = False  # whether several hosts write its checkpoints together
        self.saving: Saving | None = None  # a checkpoint that is being written
        self._snapshot: Future[None] | None = None  # the last for `history/`, which may be too
        source, self.trail_every = experiment.source, None
        if (source.in_order or source.changes) and not experiment.config.teams:
            self.trail_every = math.ceil(source.rounds_per_epoch / TRAIL_POINTS)

    @property
    def online_loss(self) -> float:
        """Teams have no one loss."""
        return np.nan if self.experiment.config.teams else self.progress.online_loss

    @property
    def has_stopped(self) -> bool:
        return self.progress.best.is_out_of(self.experiment.config.train.patience)

    @property
    def is_at_kept_best(self) -> bool:
        now = self.progress
        return self.experiment.config.train.keep_best and now.best.round == now.rounds

    def begin(self) -> None:
        """Start, or go back to `progress`: rows logged after its checkpoint will come again."""
        if is_writer():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_config(self.folder, self.experiment.config)
        precision = precision_that_runs(self.experiment.config.train)
        if self.progress.rounds and not self.progress.precisions:
            self.progress.precisions.append("unknown")
        if precision not in self.progress.precisions:
            self.progress.precisions.append(precision)
        self.summarise("interrupted")  # true of any run that never gets to say otherwise
        if is_writer():
            if not (path := self.folder / "preprocessing.json").exists():
                write_json(path, self.experiment.source.preprocessing)
            self.progress.preprocessing_sha256 = preprocessing_hash(read_preprocessing(self.folder))
            for name in LOGS:
                # Written anew, since a copy of the folder may share the file by a hard link.
                if (log := self.folder / name).exists():
                    write_whole(log, log.read_bytes()[: self.progress.log_sizes.get(name, 0)])
            history.forget_after(self.folder, self.progress.rounds)

    def log(self, standings: Standings, validation: Evaluation) -> None:
        now, dead = self.progress, validation.dead
        layers = pd.DataFrame(
            {"round": now.rounds, "layer": name}
            | summaries.layer_figures(standings[name])
            | {"dead_on_validation": np.mean(dead[name]) if dead else np.nan}
            | dict(zip(ROUND_NORMS, now.round_norms.get(name, [np.nan] * 3), strict=True))
            for name in self.experiment.players
        )
        examples = 0 if self.experiment.config.teams else now.examples - now.logged_examples
        row = {
            "round": now.rounds,
            "epoch": now.rounds / self.experiment.source.rounds_per_epoch,
            "examples": now.examples,
            "seconds": now.train_seconds,
            "loss": (now.loss_sum - now.logged_loss_sum) / examples if examples else np.nan,
            "online_loss": self.online_loss,
            **_prefixed("validation", validation),
            "max_regret": layers["regret_max"].max(skipna=False),
        }
        if is_writer():
            trail = pd.DataFrame(now.trail, columns=["round", "examples", "online_loss"])
            for name, table in zip(LOGS, (pd.DataFrame([row]), layers, trail), strict=True):
                if len(table):
                    append_rows(self.folder / name, table)
                    now.log_sizes[name] = (self.folder / name).stat().st_size
            in_order = {name: standings[name] for name in self.experiment.players}
            self._await_snapshot()
            self._snapshot = _SNAPSHOTS.submit(
                history.record_standings, self.folder, now.rounds, in_order
            )
            if self.experiment.config.train.tensorboard:
                log_to_tensorboard(self.folder, row, layers)
        now.logged_examples, now.logged_loss_sum, now.trail = now.examples, now.loss_sum, ()

    def compare(self, validation: Evaluation, *, is_closing: bool) -> None:
        """Note whether the row just logged is the best. A closing row uses up no patience."""
        if follows_validation(self.experiment.config.train):
            figure, sign = Criterion.of(dict(self.experiment.config.train))
            best = self.progress.best.after(self.progress.rounds, sign * validation.means[figure])
            if not (is_closing and best.rows_since):
                self.progress.best = best

    def score_best(self, scores: dict[str, Evaluation]) -> None:
        for split, score in scores.items():
            figures = _prefixed(f"best_{split}", score)
            self.progress.best_figures |= {name: float(value) for name, value in figures.items()}

    def checkpoint(self, state: GameState) -> None:
        """Begin to write `state`, which is a `host_copy`. `settle` sees it through."""
        self.settle()  # so that no checkpoint is ahead of the history
        now, train, shapes = self.progress, self.experiment.config.train, self.experiment.shapes
        now.rules = fixed_rules(self.experiment.config, self.experiment.rounds)
        now.weight_names, now.key_kinds = stored_weight_names(shapes), key_kinds(shapes)
        evaluated = None
        if has_evaluation_weights(state):  # so that predicting needs no player
            evaluated = host_copy(_evaluated(device_copy(state, shapes)))
        if jax.process_count() > 1 and not self.is_shared:
            state, evaluated = gathered((state, evaluated))
        if is_writer() or self.is_shared:
            self.saving = Saving(
                self.folder,
                now.rounds,
                state,
                dataclasses.asdict(now),
                evaluated,
                keep_last=train.keep_last,
                keep_round=now.best.round if train.keep_best else None,
                together=self.is_shared,
            )

    def _await_snapshot(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.result()

    def settle(self) -> None:
        """Wait for all that is being written, and raise any error that it met."""
        saving, self.saving = self.saving, None
        try:
            self._await_snapshot()
        finally:
            if saving:
                saving.finish()

    def finish(
        self,
        status: str,
        standings: Standings,
        scores: dict[str, Evaluation],
        params: Params,
        moved: dict[str, float],
    ) -> dict[str, Any]:
        self.settle()
        dead = scores["train"].dead
        units = summaries.unit_table(self.experiment, standings, dead)
        if is_writer():
            write_table(self.folder / "units.csv", units)
            roster = self.experiment.game.roster(self.experiment.shapes)
            history.record_weights(self.folder, self.progress.rounds, roster, params)
            if (images := summaries.first_layer_images(self.experiment, params)) is not None:
                with writing(self.folder / "first_layer.npy") as file:
                    np.save(file, images)
            if points := self.experiment.picture(params):
                write_json(self.folder / "picture.json", {n: v.tolist() for n, v in points.items()})
        found = summaries.network_figures(units)
        for split, score in scores.items():
            found |= _prefixed(split, score)
        layers = {
            name: {"player": player, "dead_units": np.mean(dead[name])}
            | {"bound_on": units["bound_on"][units["layer"] == name].iloc[0]}
            | summaries.layer_figures(standings[name])
            | {"movement": moved[name]}
            for name, player in self.experiment.players.items()
        }
        warnings = [
            *self.experiment.catalogue.warnings,
            *summaries.unread_warnings(self.experiment),
            *summaries.collapse_warnings(dead),
            *movement_warnings(self.experiment, moved, self.progress.rounds, status),
            *skipping_warnings(found["skipped_rounds"]),
        ]
        return self.summarise(status, **found, layers=layers, warnings=warnings)

    def summarise(self, status: str, **found: Any) -> dict[str, Any]:
        now, origin = self.progress, self.experiment.origin
        if follows_validation(self.experiment.config.train):
            stopping = stopping_figures(
                self.experiment.config.train, now.best, now.rounds, self.has_stopped
            )
            found = stopping | now.best_figures | found
        if origin is not None:
            found = {"started_from": origin.place} | found
        summary = {
            "format": FORMAT,
            "first_format": self.experiment.catalogue.first_format or FORMAT,
            "status": status,
            "rounds": now.rounds,
            "diverged_at_round": now.rounds + 1 if status == "diverged" else None,
            "player": ", ".join(dict.fromkeys(self.experiment.players.values())),
            **dict.fromkeys(SUMMARY_FIGURES),
            "online_loss": self.online_loss,
            "compile_seconds": now.compile_seconds,
            "train_seconds": now.train_seconds,
            "examples": {split: len(rows) for split, rows in self.experiment.source.splits.items()},
            "data_sha256": self.experiment.source.fingerprint,
            "data_notes": self.experiment.source.preprocessing.get("notes", []),
            "precision": ", then ".join(now.precisions),
            "metrics": self.experiment.metrics,
            **choice_in(dict(self.experiment.config.train)),
            "plugins": self.experiment.catalogue.hashes,
            "vmapped_with": self.vmapped_with,
            "layers": {},
            "warnings": self.experiment.catalogue.warnings,
            **found,
            **summaries.environment(),
        }
        if is_writer():
            write_json(self.folder / "summary.json", summary)
        self.summary = plain(summary)
        return self.summary
