"""Applying a trained run, with its preprocessing, to new rows."""

import functools
import operator
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy.sparse

from deepgames.game.batches import carried_collections, weights_by_collection
from deepgames.game.teams import AVERAGE, zero_sums
from deepgames.lab.build.setup import blank_inputs, build_setup
from deepgames.lab.build.task import CLASS, TOKENS
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.loading import load_config
from deepgames.lab.continuing import continued
from deepgames.lab.data.new_rows import prepare_rows
from deepgames.lab.store.checkpoints import choose_checkpoint
from deepgames.lab.store.folder import (
    printable,
    read_summary,
    require_new_file,
    without_formulas,
    write_whole,
)
from deepgames.lab.store.reopening import read_preprocessing, require_unedited
from deepgames.units.sums import Sum
from deepgames.units.trees import Inputs, Outputs, batch_size, flat_outputs

CHUNK = 1000


def _chunks(x: Any) -> Iterator[Inputs]:
    is_sparse = scipy.sparse.issparse(x)
    for at in range(0, x.shape[0] if is_sparse else batch_size(x), CHUNK):
        rows = slice(at, at + CHUNK)
        yield x[rows].toarray() if is_sparse else jax.tree.map(operator.itemgetter(rows), x)


class Trained:
    """A run's network: its `model` and its `variables`. It needs no training data."""

    def __init__(self, folder: Path, catalogue: Catalogue, checkpoint: str | int = "last") -> None:
        self.summary = read_summary(folder)
        self.config = load_config(folder / "config.yaml", {}, catalogue)
        self._preprocessing = known = read_preprocessing(folder)
        stored = choose_checkpoint(folder, checkpoint)
        require_unedited(stored, self.config, None, catalogue)
        if self.summary["format"] == 1 and "schedule_free" in self.summary["player"]:
            catalogue.warn_old_format("It predicts at its training weights, until it is extended.")
        config = self.config.model_copy(deep=True)
        config.train.precision = "float32"  # the weights are kept in it, however they were trained
        setup = build_setup(config, known, catalogue, max(self.summary["rounds"], 1))
        self.model, self._task = setup.model, setup.task
        params, others = jax.eval_shape(setup.adapter.start, jax.random.key(0), blank_inputs(known))
        carried = carried_collections(others, weights_by_collection(config.sown_losses or ()))
        like = {"params": params, "collections": carried}
        state = stored.state(like, to_predict=True)
        self.average = None  # of the teams' policy, if the run kept one
        if (teams := setup.teams) and config.train.average:
            sums = jax.eval_shape(lambda w: zero_sums(teams.functions.policy(w)), params)
            sums = stored.state({"links": {AVERAGE: sums}}, to_predict=True)["links"][AVERAGE]
            self.average = jax.tree.map(
                lambda total: total.value / stored.rounds,
                sums,
                is_leaf=lambda v: isinstance(v, Sum),
            )
        self.variables = {"params": state["params"], **state["collections"]}
        self._evaluate = setup.evaluate
        self._apply = jax.jit(setup.evaluate)

    def predict(self, rows: Any, **reading: Any) -> pd.DataFrame:
        """A row of predictions for each row of a file, a data frame or an array.

        Classes give `prediction`, and each class's probability if the error defines one. Numbers
        are in the target's own units. `reading` takes a table's keys, such as `decimal=","`.
        `attrs["notes"]` says what had to be filled in. Sequences give a label for each step.

        A run on text takes a prompt, or a file of one, and the keys `length`, `temperature` and
        `seed`. It gives one row, with the `prompt` and its `continuation`.
        """
        if self.config.teams:
            raise BadInput(
                "A run of teams has no one network to predict with. Call your own on "
                "lab.load(folder).variables['params'], or export the weights."
            )
        known, apply = self._preprocessing, functools.partial(self._apply, self.variables)
        if known["reading"].get("format") == "text":
            return continued(apply, rows, known, self.config.data, reading)
        x, notes = prepare_rows(rows, known, self.config.data, reading)
        if self._has_steps(jax.eval_shape(self._evaluate, self.variables, next(_chunks(x)))):
            table = pd.concat([self._steps(apply(part)) for part in _chunks(x)], ignore_index=True)
            table.attrs["notes"] = notes
            return table
        parts = [apply(part) for part in _chunks(x)]
        outputs = np.concatenate([flat_outputs(part) for part in parts])
        if len(broken := np.flatnonzero(~np.isfinite(outputs).all(axis=1))):
            raise BadInput(f"Row {broken[0]} overflows the network. Check its values.")
        table = self._classes(outputs) if self._has_scores(parts[0]) else self._numbers(outputs)
        table.attrs["notes"] = notes
        return table

    def _has_steps(self, outputs: Outputs) -> bool:
        return self._task.labels == TOKENS and getattr(outputs, "ndim", None) == 3

    def _steps(self, outputs: Any) -> pd.DataFrame:
        if np.isnan(outputs).any():
            raise BadInput("Some rows overflow the network. Check their values.")
        labels, classes = np.argmax(outputs, axis=-1), self._preprocessing["classes"]
        table = pd.DataFrame(np.array(classes)[labels] if classes else np.asarray(labels))
        return table.add_prefix("prediction_")

    def _has_scores(self, outputs: Outputs) -> bool:
        labels = np.zeros(batch_size(outputs), int)
        return self._task.labels == CLASS and self._task.scores_classes(outputs, labels)

    def _classes(self, outputs: Any) -> pd.DataFrame:
        classes, error = self._preprocessing["classes"], self._task.error_name
        classes = classes or list(range(max(outputs.shape[1], 2)))
        columns = {"prediction": np.array(classes)[np.asarray(self._task.predict_classes(outputs))]}
        if error == "logistic" and outputs.shape[1] == 1:
            outputs, error = np.concatenate([0 * outputs, outputs], axis=1), "cross_entropy"
        if error == "cross_entropy":
            shares = np.asarray(jax.nn.softmax(outputs)).T
            columns |= {f"p({label})": p for label, p in zip(classes, shares, strict=True)}
        return pd.DataFrame(columns)

    def _numbers(self, outputs: np.ndarray) -> pd.DataFrame:
        if target := self._preprocessing["target"]:
            outputs = outputs * np.array(target["scale"]) + target["mean"]
        many = [f"prediction_{index}" for index in range(outputs.shape[1])]
        return pd.DataFrame(outputs, columns=many if len(many) > 1 else ["prediction"])


def load(
    folder: str | Path,
    *,
    plugins: Sequence[str | Path] = (),
    accept_changes: bool = False,
    checkpoint: str | int = "last",
    **objects: Any,
) -> Trained:
    """Open the network of a run's checkpoint, to apply it to new rows.

    Args:
        folder: the run folder. Its training data are not needed.
        plugins: the run's Python files, if they define its model, error or metrics.
        accept_changes: whether to go on if a plugin has changed since the run was made.
        checkpoint: "last"; "best", if the run had `train.keep_best`; or the round of one it kept.
        **objects: the objects that the run was given, as for `run`.

    Returns:
        An object with the `model` and its `variables`, the run's `config` and `summary`, and
        a method `predict`, which takes a file, a data frame or an array.

    >>> load("first").predict(np.zeros((3, 8, 8, 1))).shape  # doctest: +SKIP
    (3, 11)
    """
    folder = Path(folder)
    catalogue = Catalogue(plugins, read_summary(folder), objects, accept_changes)
    return Trained(folder, catalogue, checkpoint)


def write_predictions(predictions: pd.DataFrame, out: Path | None) -> None:
    """As CSV, or as plain text for a continued prompt; to a new file or to stdout."""
    text = predictions.attrs.get("text")
    if out is None:
        if text is None:
            text = without_formulas(predictions).to_csv(index=False, lineterminator="\n")[:-1]
        for line in text.split("\n"):
            print(printable(line))
        sys.stdout.flush()
        return
    require_new_file(out)
    write_whole(out, without_formulas(predictions).to_csv(index=False) if text is None else text)
