"""YAML as configs use it: 1e-3 is a number, and the names of files and columns are text."""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import yaml

from deepgames.lab.config.bad_input import blame

MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES = 256_000, 16, 100_000
# Taken as typed: a file or a column may well be named 2024, 1.10, a#b or No.
TEXT_KEY = re.compile(r"data\.(path|target|sheet|separator|decimal|encoding)|train\.start_from")
TEXT_LIST_KEY = re.compile(
    r"(data\.(ignore|categorical|numeric|missing|literal)|train\.start_afresh)(\.\d+)?"
)
_TAG = "tag:yaml.org,2002:"
_PATH_TAG = f"{_TAG}python/object/apply:pathlib."
_SCALAR: type = np.generic
_EXPONENT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
_SAVED_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9])(e[-+][0-9]+)?")  # as YAML writes one
# PyYAML would take 010 for eight, 12:30 for 750 and 2024-01-02 for a date.
_NO_NUMBER = re.compile(r"[-+]?0[\d_]+|[-+\d_]+:[\d:._]+|\d{4}-\d.*")


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+0123456789"))
_Dumper.add_multi_representer(_SCALAR, lambda dumper, value: dumper.represent_data(value.item()))
_Dumper.add_multi_representer(
    PurePath, lambda dumper, path: dumper.represent_sequence(f"{_PATH_TAG}Path", [str(path)])
)


def as_typed(text: str, key: str) -> str | int | float:
    """The text itself, or a number if the key takes one and the text is its usual spelling."""
    if re.match(r"data\.(target|ignore|categorical|numeric|missing)", key):
        if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
            return int(text)
    return float(text) if key.startswith("data.missing") and _SAVED_FLOAT.fullmatch(text) else text


def _value(node: yaml.Node, key: str, count: Iterator[int]) -> Any:
    """That of the dotted `key`, with aliases written out. Every value adds one to `count`."""
    if next(count) > MAX_CONFIG_VALUES or key.count(".") > MAX_CONFIG_DEPTH:
        raise ValueError(
            f"with its aliases, a config may have at most {MAX_CONFIG_DEPTH} levels and "
            f"{MAX_CONFIG_VALUES:,} values."
        )
    if isinstance(node, yaml.ScalarNode):
        is_unset = node.tag == f"{_TAG}null" and not key[-1:].isdecimal()
        if (TEXT_KEY.fullmatch(key) or TEXT_LIST_KEY.fullmatch(key)) and not is_unset:
            return node.value if node.style else as_typed(node.value, key)
        return (
            node.value if _NO_NUMBER.fullmatch(node.value) else _Loader("").construct_object(node)
        )
    if node.tag == f"{_TAG}seq" or node.tag.startswith(_PATH_TAG):
        entries = [_value(each, f"{key}.{at}", count) for at, each in enumerate(node.value)]
        return Path(*entries) if node.tag.startswith(_PATH_TAG) else entries
    if node.tag != f"{_TAG}map":
        raise ValueError(f"line {node.start_mark.line + 1} has the tag {node.tag}. Remove it.")
    stated, merged = {}, []
    for name, value in node.value:
        if name.tag == f"{_TAG}merge":
            sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
            merged += [_value(source, key, count) for source in sources]
        elif (below := _value(name, "", count)) in stated:
            raise ValueError(f"line {name.start_mark.line + 1} has the duplicate key {below}.")
        else:
            stated[below] = _value(value, f"{key}.{below}".lstrip("."), count)
    return dict(collections.ChainMap(stated, *merged))


def parse_yaml(text: str | bytes, where: object) -> dict[str, Any]:
    """A whole config. Repeated keys are refused, and `${...}` is ordinary text."""
    with blame(where, Exception):  # PyYAML fails in many ways on a value that belies its tag
        if len(text) > MAX_CONFIG_BYTES:
            raise ValueError(f"a config may have at most {MAX_CONFIG_BYTES:,} bytes.")
        node = yaml.compose(text, _Loader)
        if not isinstance(parsed := _value(node, "", itertools.count()) if node else {}, dict):
            raise ValueError("a config is a mapping with keys such as network and player.")
        return parsed


def parse_values(text: str, key: str, *, grid: bool) -> Any:
    """The value of one dotted key; for a `grid`, a list of them, with commas between."""
    with blame(key, Exception):
        document: Any = yaml.compose(f"value: [{text}]" if grid else f"value: {text}", _Loader)
        if len(document.value) > 1:
            raise ValueError("give one value, on one line.")
        node, count = document.value[0][1], itertools.count()
        values = [_value(each, key, count) for each in (node.value if grid else [node])]
        return values if grid else values[0]


def dump_yaml(tree: dict[str, Any]) -> str:
    with blame("the config cannot be saved as YAML", yaml.YAMLError):
        return yaml.dump(tree, Dumper=_Dumper, allow_unicode=True, sort_keys=False)
