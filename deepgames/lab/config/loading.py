"""Reading a config: a preset or a YAML file, with dotted overrides."""

import copy
import csv
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import Config, Keys
from deepgames.lab.config.yaml_text import (
    MAX_CONFIG_BYTES,
    TEXT_KEY,
    TEXT_LIST_KEY,
    as_typed,
    parse_values,
    parse_yaml,
)
from deepgames.units.checks import unknown

ConfigLike = str | Path | Mapping[str, Any]
SomeKeys = typing.TypeVar("SomeKeys", bound=Keys)


def presets() -> dict[str, Path]:
    here = Path(__file__).parents[1]
    folder = here / "configs" if (here / "configs").is_dir() else here.parents[1] / "configs"
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))


def _read(source: ConfigLike) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return copy.deepcopy(dict(source))
    with blame(source, OSError):
        path = Path(source) if Path(source).is_file() else presets().get(str(source))
    if path is None:
        raise BadInput(f"{source} is not a file. {unknown('preset', str(source), presets())}")
    with blame(path, OSError), path.open("rb") as file:
        return parse_yaml(file.read(MAX_CONFIG_BYTES + 1), path)


def _parse_value(key: str, text: str, grid: bool) -> Any:
    if TEXT_KEY.fullmatch(key) and text != "null":
        if grid and key in ("data.path", "data.target", "data.sheet", "train.start_from"):
            with blame(key, csv.Error):
                return next(csv.reader([text]))
        return [text] if grid else text
    is_yaml = text.strip() in ("", "~", "null") or text.lstrip().startswith(("[", '"', "'"))
    if grid or is_yaml or not TEXT_LIST_KEY.fullmatch(key):
        return parse_values(text, key, grid=grid)
    return as_typed(text.strip(), key)


def parse_overrides(overrides: Sequence[str], *, grid: bool = False) -> dict[str, Any]:
    """KEY=VALUE words as {dotted key: value}, each read as YAML; for a `grid`, as a list."""
    parsed = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise BadInput(f"{override!r} is not an override. Write KEY=VALUE: train.epochs=3.")
        if key in parsed:
            raise BadInput(f"{key} is given twice. Keep one.")
        parsed[key] = _parse_value(key, text, grid)
    return parsed


def set_key(tree: Any, key: str, value: Any) -> Any:
    """Set a dotted key, in which a number counts into a list. Returns the key's container."""
    parts = key.split(".")
    for depth, part in enumerate(parts):
        place: Any = part
        if isinstance(tree, list):
            if not part.isdecimal() or int(part) >= len(tree):
                above = ".".join(parts[:depth])
                raise BadInput(f"{key}: {above} is a list with entries 0 to {len(tree) - 1}.")
            place = int(part)
        elif not isinstance(tree, dict):
            raise BadInput(f"{key}: {'.'.join(parts[:depth])} is {tree!r}, which has no keys.")
        if depth == len(parts) - 1:
            tree[place] = copy.deepcopy(value)
            return tree
        if isinstance(tree, dict) and tree.get(place) is None:
            tree[place] = {}
        elif part in ("player", "within", "model", "teams") and isinstance(tree[place], str):
            tree[place] = {"name": tree[place]}
        tree = tree[place]


def _override(tree: dict[str, Any], overrides: Mapping[str, Any], catalogue: Catalogue) -> None:
    if "train.epochs" in overrides and "train.rounds" not in overrides:
        overrides = {**overrides, "train.rounds": None}  # which would else win unnoticed
    for one, other in [("train.minimise", "train.maximise"), ("train.maximise", "train.minimise")]:
        if overrides.get(one):
            overrides = {other: None, **overrides}
    if any(key.split(".")[0] == "model" and value for key, value in overrides.items()):
        overrides = {"network": None, **overrides}
    # Names go first: a new player or set drops those of the old one's arguments that it lacks.
    for key in sorted(overrides, key=lambda key: (key.count("."), not key.endswith(".name"))):
        section = set_key(tree, key, overrides[key])
        *_, owner, last = "", *key.split(".")
        if (
            last == "name"
            and owner in ("player", "within", "model", "teams")
            and isinstance(section["name"], str)
        ):
            with blame(key):
                takes = catalogue.parameters("set" if owner == "within" else owner, section["name"])
            for stale in set(section) - {"name", "whole", "clip", *takes}:
                del section[stale]


def _keys_at(section: Any, location: Sequence[int | str]) -> list[str]:
    def section_in(annotation: Any) -> Any:
        if isinstance(annotation, type) and issubclass(annotation, Keys):
            return annotation
        return next(filter(None, map(section_in, typing.get_args(annotation))), None)

    for part in location:
        if part in section.model_fields:
            section = section_in(section.model_fields[part].annotation)
    return [field.alias or key for key, field in section.model_fields.items()]


def _explain(section: type[Keys], error: pydantic.ValidationError) -> str:
    lines: dict[str, str] = {}
    for fault in error.errors():
        # Pydantic appends the name of each member of a union that it tried.
        place = [p for p in fault["loc"] if not any(m in str(p) for m in ("[", "constrained-"))]
        key = ".".join(map(str, place))
        if fault["type"] == "extra_forbidden":
            text = unknown("key", fault["loc"][-1], _keys_at(section, fault["loc"][:-1]))
        elif fault["type"] == "missing":
            text = "this key is required."
        elif fault["type"] == "value_error":
            text = f"{fault['ctx']['error']}."
        elif fault["type"] == "model_type":
            text = f"expected keys and values, as in {{name: ...}}, but got {fault['input']!r}."
        else:
            text = f"{fault['msg']}, but got {fault['input']!r}."
        lines.setdefault(key, f"{key}: {text}" if key else text)
    return "\n".join(list(lines.values())[:5])


def validated(section: type[SomeKeys], tree: Mapping[str, Any]) -> SomeKeys:
    try:
        return section.model_validate(tree)
    except pydantic.ValidationError as error:
        raise BadInput(_explain(section, error)) from error


def load_config(source: ConfigLike, overrides: Mapping[str, Any], catalogue: Catalogue) -> Config:
    with blame("the config is nested too deeply", RecursionError):
        tree = _read(source)
        _override(tree, overrides, catalogue)
    return validated(Config, tree)
