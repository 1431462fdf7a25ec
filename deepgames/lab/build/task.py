"""What the network is asked for: its number of outputs, its error, and what counts as a mistake."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.network import errors
from deepgames.units.checks import known_convex
from deepgames.units.trees import Error, Outputs, Targets

# What an example's target is, as `labels` in preprocessing.json says.
CLASS, TOKENS, NUMBERS, OTHER = "class", "tokens", "numbers", "other"


@dataclasses.dataclass(frozen=True)
class Task:
    error_name: str
    outputs: int | None  # on the last axis; None if the data do not say
    labels: str
    own_error: Error | None = None  # the user's

    @staticmethod
    def of(preprocessing: Mapping[str, Any], error: str | None, catalogue: Catalogue) -> "Task":
        classes, outputs = preprocessing["classes"], preprocessing["outputs"]
        labels = preprocessing.get("labels") or (NUMBERS if classes is None else CLASS)
        outputs = outputs if classes is None else len(classes)
        if error is not None and error != "mistake":
            with blame("error"):
                function = catalogue.find("error", error)
            if not error.isidentifier():
                return Task(error, outputs, labels, function)
        usual = {NUMBERS: "squared", CLASS: "cross_entropy", TOKENS: "cross_entropy"}.get(labels)
        if usual is None:
            raise BadInput("error: these targets are not one array, so give an error of your own.")
        if labels != CLASS and error not in (None, usual):
            raise BadInput(f"error: {error} needs classes, but the targets are {labels}.")
        one_logit = outputs == 2 and error in ("logistic", "hinge")
        return Task(error or usual, 1 if one_logit else outputs, labels)

    @property
    def is_classification(self) -> bool:
        return self.labels in (CLASS, TOKENS)

    @property
    def width(self) -> int:
        if self.outputs is None:
            raise BadInput("network: the source does not say how many `classes` it has.")
        return self.outputs

    @functools.cached_property
    def error(self) -> Error:
        if self.own_error is not None:
            return self.own_error
        if self.labels == TOKENS:
            return errors.sequence_cross_entropy
        if self.error_name == "hinge":  # as it is, since solvers look for its smoothed form
            return errors.hinge
        least = -math.inf if self.error_name == "mistake" else 0.0  # which is linear
        return known_convex(functools.partial(self._error), least)

    def _error(self, outputs: Array, y: Array) -> Array:
        classes = outputs.shape[-1]
        if self.error_name == "mistake":  # for outputs that mark one class with a 1
            return 1 - jnp.sum(outputs * jax.nn.one_hot(y, classes, dtype=outputs.dtype), -1)
        if not self.is_classification:
            outputs, y = outputs.reshape(len(y), -1), y.reshape(len(y), -1)
        elif self.error_name in ("squared", "logistic") and classes > 1:
            y = jax.nn.one_hot(y, classes, dtype=outputs.dtype)
        return getattr(errors, self.error_name)(outputs, y)

    def scores_classes(self, outputs: Outputs, y: Targets) -> bool:
        """Whether there is a score for each class at each label. A user's error may need less."""
        if not self.is_classification or not hasattr(outputs, "shape"):
            return False
        y = y[0] if isinstance(y, tuple | list) else y
        return outputs.shape[:-1] == y.shape and self.outputs in (None, outputs.shape[-1])

    def misfit(self, outputs: Outputs, y: Targets) -> str | None:
        """The shape that one example's outputs need for a built-in error, if they lack it."""
        if self.own_error is not None or self.scores_classes(outputs, y):
            return None
        y = y[0] if isinstance(y, tuple | list) else y
        if self.is_classification:
            return str((*y.shape[1:], self.outputs or "classes")).replace("'", "")
        fits = getattr(outputs, "shape", None) in (y.shape, (len(y), self.outputs), y.shape[:1])
        return None if fits and outputs.size == y.size else f"({self.outputs},)"

    def predict_classes(self, outputs: Array) -> Array:
        is_one_logit = outputs.shape[-1] == 1
        return (outputs[..., 0] > 0).astype(jnp.int32) if is_one_logit else outputs.argmax(-1)

    def mistakes(self, outputs: Outputs, y: Targets) -> Array:
        """Each example's share of wrong labels; NaN if it has no classes, or no finite scores."""
        if not self.scores_classes(outputs, y):
            return jnp.full(len(jax.tree.leaves(y)[0]), jnp.nan)
        y, real = y if isinstance(y, tuple | list) else (y, jnp.ones(y.shape, bool))
        is_finite = jnp.isfinite(outputs).all(-1)
        wrong = jnp.where(is_finite, self.predict_classes(outputs) != y, jnp.nan).reshape(
            len(y), -1
        )
        real = real.reshape(wrong.shape).astype(bool)
        return jnp.sum(wrong, 1, where=real) / jnp.maximum(real.sum(1), 1)
