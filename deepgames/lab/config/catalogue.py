"""The functions that a config may name, and calling them with a config's arguments.

A config is data: only built-ins, optax's optimisers and schedules, and the functions of files
given as plugins can be reached. Nothing is ever imported because a config names it.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import optax
import optax.contrib

from deepgames import monitors, players
from deepgames.game.kuhn_poker import kuhn_poker
from deepgames.game.ring_gan import ring_gan
from deepgames.lab.config.bad_input import BadInput, blame, place_of
from deepgames.lab.config.built_ins import gpt, resnet, transformer, warmup_decay
from deepgames.lab.config.plugins import GIVEN, Functions, as_functions, load_plugin
from deepgames.network import errors, gates
from deepgames.players.nprop_optimiser import nprop_optimiser
from deepgames.units.checks import is_traced, require_positive, unknown
from deepgames.units.sets import ActionSet, Box, L1Ball, L2Ball, Simplex

ALL_ROUNDS = "rounds"  # as an argument's value, the length of the run


def _exported(module: ModuleType) -> Functions:
    return {name: getattr(module, name) for name in module.__all__}


def _public_functions(module: ModuleType, prefix: str) -> Functions:
    found = inspect.getmembers(module, inspect.isfunction)
    return {f"{prefix}.{name}": f for name, f in found if not name.startswith("_")}


def _optax_optimisers() -> Functions:
    found = _public_functions(optax, "optax") | _public_functions(optax.contrib, "optax.contrib")
    return {
        name: function
        for name, function in found.items()
        if "learning_rate" in inspect.signature(function).parameters and ".scale_by" not in name
    }


def still() -> optax.GradientTransformation:
    """A player that never moves, for a layer whose weights are to stay as they start."""
    return optax.set_to_zero()


BUILT_INS: dict[str, Functions] = {
    "player": {name: getattr(players, name) for name in players.RULES + players.RIVALS}
    | {"nprop_optimiser": nprop_optimiser}
    | {"still": still}
    | _optax_optimisers(),
    "set": {"l2_ball": L2Ball, "l1_ball": L1Ball, "box": Box, "simplex": Simplex},
    "gate": _exported(gates),
    "monitor": {name: getattr(monitors, name) for name in monitors.RULES},
    "model": {"transformer": transformer, "gpt": gpt, "resnet": resnet},
    "teams": {"kuhn_poker": kuhn_poker, "ring_gan": ring_gan},
    "error": {n: f for n, f in _exported(errors).items() if not n.startswith("sequence")},
    "map": {},
    "source": {},
    "schedule": {"warmup_decay": warmup_decay}
    | {
        name: function
        for name, function in _public_functions(optax.schedules, "optax").items()
        if name.endswith(("_schedule", "_decay"))
    },
}


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """A class's are those of its `__init__`, which the metaclasses of NNX and Equinox hide."""
    if inspect.isclass(function) and inspect.isfunction(function.__init__):
        return dict(list(inspect.signature(function.__init__).parameters.items())[1:])
    return inspect.signature(function).parameters


def _check_rate(rate: object, parameter: inspect.Parameter | None) -> None:
    """optax would climb the loss at a negative rate, and at a rate of None."""
    if not callable(rate) and (
        rate is not None or parameter is None or parameter.default is not None
    ):
        require_positive("learning_rate", rate)


def _check_like_default(name: str, value: object, parameter: inspect.Parameter | None) -> None:
    """optax checks nothing, and would take the text "no" as true."""
    default = None if parameter is None else parameter.default
    if isinstance(default, bool) and not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, but got {value!r}.")
    if isinstance(default, int | float) and isinstance(value, str | list):
        raise ValueError(f"{name} must be a number, but got {value!r}.")


def values_taken(value: optax.ScalarOrSchedule, rounds: int) -> np.ndarray:
    """A constant's numbers, or a schedule's in up to 1,000 rounds. Traced ones cannot be known."""
    if callable(value):
        schedule, when = value, np.unique(np.linspace(0, rounds - 1, 1000).astype(np.int32))
        try:
            value = schedule(when)
        except (TypeError, ValueError):  # a user's schedule may take only one round at a time
            value = np.array([schedule(0), schedule(rounds - 1)])
    if is_traced(value) or np.asarray(value).dtype.kind not in "iuf":
        return np.zeros(0)
    return np.asarray(value, float).ravel()


def _check_range(argument: str, value: optax.ScalarOrSchedule, rounds: int) -> None:
    """Only the usual constants, with which optax would climb the loss or never forget."""
    if argument in ("learning_rate", "eps", "weight_decay"):
        low, high, expected = 0.0, np.inf, "finite, and 0 or more"
    elif argument in ("b2", "betas", "decay"):
        low, high, expected = 0.0, 1.0, "at least 0 and below 1"
    elif argument in ("b1", "momentum"):  # negative momentum is of use in games
        low, high, expected = -1.0, 1.0, "at least -1 and below 1"
    else:
        return
    values = values_taken(value, rounds)
    if len(wrong := values[~((low <= values) & (values < high))]):
        name = f"{argument}'s schedule" if callable(value) else argument
        raise ValueError(f"{name} must be {expected}, but got {wrong[0]:g}.")


class Catalogue:
    """Built-ins, the functions of `plugins` as `stem.function`, and `objects` as `given.model`.

    `record` is the summary or the manifest of a run that is reopened. Its plugins must be as they
    were, unless `accept_changes`.
    """

    def __init__(
        self,
        plugins: Sequence[str | Path] = (),
        record: Mapping[str, Any] | None = None,
        objects: Mapping[str, Any] | None = None,
        accept_changes: bool = False,
    ) -> None:
        self.first_format = record.get("first_format", record["format"]) if record else None
        self.plugins, self.warnings = [Path(path) for path in plugins], list[str]()
        stems = ["optax", *(path.stem for path in self.plugins)]
        if objects:
            stems.append(GIVEN)
        if len(set(stems)) < len(stems):
            raise BadInput(
                "--plugin: each file needs a name of its own, other than optax or given."
            )
        self.user_functions, self.hashes = as_functions(objects or {}), dict[str, str]()
        for path in self.plugins:
            functions, self.hashes[path.stem] = load_plugin(path)
            self.user_functions |= functions
        if record is not None:
            self._compare_plugins(record, accept_changes)
        if record is not None and objects:
            self.warn(
                f"Objects have no hash, so only their shapes can show whether they are those that "
                f"the run began with: {', '.join(objects)}."
            )

    def _compare_plugins(self, record: Mapping[str, Any], accept_changes: bool) -> None:
        if self.plugins and "plugins" not in record:
            self.warn_old_format("It kept no hash of its plugins, so they cannot be verified.")
        recorded = record.get("plugins", {})
        for path in self.plugins:
            if recorded.get(path.stem, self.hashes[path.stem]) == self.hashes[path.stem]:
                continue
            if not accept_changes:
                raise BadInput(
                    f"--plugin {path} has changed since the run was made. Restore it, or go on "
                    f"with --accept-changes (in Python, accept_changes=True)."
                )
            self.warn(f"The plugin {path.name} was changed after this run began.")
        self.hashes = recorded | self.hashes
        for text in record.get("warnings", ()):
            if text.startswith("The plugin "):
                self.warn(text)

    def warn(self, text: str) -> None:
        """Once, and the run's summary repeats it."""
        if text not in self.warnings:
            self.warnings.append(text)
            warnings.warn(text, stacklevel=2)

    def warn_old_format(self, fault: str) -> None:
        """Warn of something in an old run that a new one could not have."""
        self.warn(f"This run was begun by an older release, and is kept as it was. {fault}")

    def find(self, kind: str, name: Any) -> Callable[..., Any]:
        known = {
            n: f for each in kind.split(" or ") for n, f in BUILT_INS[each].items()
        } | self.user_functions
        if isinstance(name, str) and name in known:
            return known[name]
        stem, dot, _ = str(name).partition(".")
        if dot and stem == GIVEN:
            keyword = str(name).split(".")[1]
            raise ValueError(
                f"this run was given an object. In Python, pass it again as {keyword}=."
            )
        if dot and stem not in ["optax", *(path.stem for path in self.plugins)]:
            raise ValueError(f"{name!r} needs its file: pass --plugin {stem}.py.")
        raise ValueError(unknown(kind, name, known))

    def parameters(
        self, kind: str, name: str, key: str | None = None
    ) -> Mapping[str, inspect.Parameter]:
        with blame(f"{key}.name") if key else contextlib.nullcontext():
            return _parameters(self.find(kind, name))

    def place_of(self, name: str) -> str:
        """Where the user's function of that name is, to go before a message; or nothing."""
        return place_of(self.user_functions[name]) if name in self.user_functions else ""

    def defaults(self, kind: str, name: str) -> dict[str, Any]:
        found = {key: p.default for key, p in self.parameters(kind, name).items()}
        return {key: value for key, value in found.items() if type(value) in (int, float, bool)}

    def call(
        self,
        kind: str,
        name: Any,
        arguments: Mapping[str, Any],
        key: str,
        *,
        rounds: int | str,
        within: ActionSet | None = None,
        offers: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call the function at the config's `key`, in a run of so many `rounds`.

        `offers` has values for those arguments that the function names, and the config lacks.
        Before the run's length is known, as for a source of data, `rounds` is `ALL_ROUNDS`.
        """
        with blame(f"{key}.name" if kind != "gate" else key):
            function = self.find(kind, name)
        parameters = _parameters(function)
        named = {k: p for k, p in parameters.items() if k != "within" and p.kind != p.VAR_KEYWORD}
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        given = {}
        for argument, value in arguments.items():
            where = f"{key}.{argument}"
            if argument == "within":
                raise BadInput(f"{where}: give the set once, as `within` beside `player`.")
            if argument not in named and not takes_any:
                raise BadInput(f"{where}: {unknown(f'argument of {name}', argument, named)}")
            given[argument] = self._value(value, where, rounds, within)
            with blame(where, ValueError, TypeError):
                if argument == "learning_rate":
                    _check_rate(given[argument], named.get(argument))
                _check_like_default(argument, given[argument], named.get(argument))
                # Format 1 checked no range, and its monitors are built even to predict.
                is_excused = self.first_format == 1 and ".monitor" in key
                has_range = name.startswith("optax.") or argument == "learning_rate"
                if has_range and not is_excused and isinstance(rounds, int):
                    _check_range(argument, given[argument], rounds)
        given = {k: v for k, v in (offers or {}).items() if k in named and v is not None} | given
        if "within" in parameters and within is not None:
            given["within"] = within
        for argument, p in parameters.items():
            is_needed = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if is_needed and argument not in given:
                where = argument if argument == "within" else f"{key}.{argument}"
                raise BadInput(f"{where}: {name} needs this key.")
        with blame(key, *([Exception] if name in self.user_functions else [ValueError, TypeError])):
            return function(**given)

    def _value(self, value: Any, key: str, rounds: int | str, within: ActionSet | None) -> Any:
        if isinstance(value, dict) and "name" in value:
            arguments = {k: v for k, v in value.items() if k != "name"}
            kind = "monitor" if key.endswith(".monitor") else "schedule or player"
            return self.call(kind, value["name"], arguments, key, rounds=rounds, within=within)
        if isinstance(value, str) and key.endswith((".player", ".monitor")):
            return self.call(key.rpartition(".")[2], value, {}, key, rounds=rounds, within=within)
        if isinstance(value, list):
            return [self._value(v, f"{key}.{i}", rounds, within) for i, v in enumerate(value)]
        if isinstance(value, str):
            return rounds if value == ALL_ROUNDS else self.user_functions.get(value, value)
        return value
