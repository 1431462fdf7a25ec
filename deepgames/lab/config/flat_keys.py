"""A config as flat keys: which numbers a sweep can trace, and which a resume may change."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.catalogue import ALL_ROUNDS, Catalogue
from deepgames.lab.config.schema import Config

Key = tuple[str, ...]

RESUMABLE = (
    "train.epochs",
    "train.rounds",
    "train.checkpoint_seconds",
    "train.keep_last",
    "train.shard",
    "train.tensorboard",
    "data.path",
    "certify",
    "race",
)
_RULES = ("player", "within", "penalty", "gates", "init_scale", "init_bias")
MAX_MEMBERS = 10_000


def flatten(tree: Any, above: Key = ()) -> dict[Key, Any]:
    if not isinstance(tree, dict | list) or not tree:
        return {above: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, item in items for k, v in flatten(item, (*above, str(key))).items()}


def grid_settings(grid: Mapping[str, Sequence[Any]], seeds: int = 1) -> list[dict[str, Any]]:
    """Every combination of some keys' values, each of which is to be run on so many `seeds`."""
    for key, values in grid.items():
        if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or not len(values):
            raise BadInput(f"{key}: give a list of one or more values, as in {key}=A,B,C.")
    if (members := seeds * math.prod(map(len, grid.values()))) > MAX_MEMBERS:
        raise BadInput(f"This grid has {members:,} members; a sweep may have {MAX_MEMBERS:,}.")
    lists = [[v.item() if hasattr(v, "item") else v for v in values] for values in grid.values()]
    for key, values in zip(grid, lists, strict=True):
        if any(values.count(value) > 1 for value in values):
            raise BadInput(f"{key}: a value is listed twice, which would count its runs twice.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*lists)]


def may_be_traced(key: Key, value: object) -> bool:
    return type(value) in (int, float) and key[2 * (key[0] in ("network", "layers"))] in _RULES


def number_at(config: Config, key: Key) -> Any:
    return flatten(config.as_dict())[key]


def with_numbers(config: Config, numbers: Mapping[Key, Any]) -> Config:
    """A copy with tracers in place of some numbers, and so not validated."""
    changed = config.model_copy(deep=True)
    for key, number in numbers.items():
        node: Any = changed
        for part in key[:-1]:
            node = node[int(part)] if isinstance(node, list) else dict(node)[part]
        if isinstance(node, dict | list):
            node[int(key[-1]) if isinstance(node, list) else key[-1]] = number  # type: ignore[index]
        else:
            setattr(node, key[-1], number)
    return changed


def fixed_rules(config: Config, rounds: int | None) -> dict[str, Any]:
    """The keys on which a state depends. A schedule over the whole run depends on its length."""
    rules = {
        ".".join(key): rounds if value == ALL_ROUNDS and key[0] != "data" else value
        for key, value in flatten(config.as_dict()).items()
        if not {key[0], ".".join(key[:2])} & set(RESUMABLE)
    }
    if config.train.start_from is not None:
        # The folder may move, and its copy is named by its hash. This splits at either slash.
        rules["train.start_from"] = PureWindowsPath(config.train.start_from).name
    return rules


def changed_rule(
    stored: Mapping[str, Any], config: Config, rounds: int | None, catalogue: Catalogue
) -> tuple[str, Any, Any] | None:
    """A key whose value differs from that in `stored`, with both values.

    A later version may add keys, so one that `stored` lacks counts only if it is not at its
    default. With `rounds` unknown, a value that stands for the run's length is not compared.
    """
    rules = fixed_rules(config, rounds)
    stated = flatten(config.model_dump(by_alias=True, exclude_defaults=True))
    lengths = {".".join(key) for key, value in stated.items() if value == ALL_ROUNDS}

    def is_default(key: Key) -> bool:
        if key[-2:-1] != ("player",) or (name := stated.get((*key[:-1], "name"))) is None:
            return False
        return catalogue.defaults("player", name).get(key[-1]) == stated[key]

    for name, old in stored.items():
        if rules.get(name) != old and not (rounds is None and name in lengths):
            return name, old, rules.get(name)
    for key in stated:
        if (name := ".".join(key)) not in stored and rules.get(name) is not None:
            if not is_default(key):
                return name, None, rules[name]
    return None
