"""The user's own code: Python files, and objects given to the lab's functions."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.units.checks import unknown

Functions = dict[str, Callable[..., Any]]
GIVEN = "given"  # in a config, `given.model` stands for the object that was passed as `model=`
OBJECTS = ("model", "error", "metrics", "player", "source", "teams")


def load_plugin(path: Path) -> tuple[Functions, str]:
    """A file's own public functions and classes, as `stem.name`, and the hash of its text."""
    spec = importlib.util.spec_from_file_location(f"deepgames_plugin_{path.stem}", path)
    if not path.is_file() or spec is None:
        raise BadInput(f"--plugin {path}: there is no such Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with blame(f"--plugin {path} failed to load", Exception, SystemExit):
        # Python's cache of bytecode can miss an edit, and then what ran would not be what is
        # hashed.
        text = importlib.util.decode_source(path.read_bytes())
        exec(compile(text, path.absolute(), "exec"), vars(module))
    functions = {
        f"{path.stem}.{name}": value
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == spec.name and name[0] != "_"
    }
    return functions, hashlib.sha256(text.encode()).hexdigest()


def _is_a_maker(value: object) -> bool:
    return inspect.isroutine(value) or inspect.isclass(value) or hasattr(value, "func")


def as_functions(objects: Mapping[str, Any]) -> Functions:
    """Objects as a plugin would give them. A model, player or source may be a function already."""
    functions: Functions = {}
    for key, value in objects.items():
        if key not in OBJECTS:
            raise TypeError(unknown("keyword", key, OBJECTS))
        if key == "metrics":
            if not isinstance(value, Mapping):
                raise BadInput("metrics: give a mapping from names to functions.")
            functions |= {f"{GIVEN}.metrics.{name}": metric for name, metric in value.items()}
        elif key == "error" or _is_a_maker(value):
            functions[f"{GIVEN}.{key}"] = value
        else:
            functions[f"{GIVEN}.{key}"] = (lambda given: lambda: given)(value)
    return functions


def naming(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides that make a config use the objects."""
    named: dict[str, dict[str, Any]] = {
        "model": {"model": {"name": f"{GIVEN}.model"}, "network": None},
        "teams": {"teams": {"name": f"{GIVEN}.teams"}, "network": None, "model": None},
        "error": {"error": f"{GIVEN}.error"},
        "metrics": {"metrics": {n: f"{GIVEN}.metrics.{n}" for n in objects.get("metrics", ())}},
        "player": {"player": {"name": f"{GIVEN}.player"}},
        "source": {"data": {"name": f"{GIVEN}.source"}},
    }
    return {key: value for name in objects for key, value in named[name].items()}
