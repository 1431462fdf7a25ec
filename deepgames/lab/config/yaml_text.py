"""YAML as configs use it: 1e-3 is a number, and the names of files and columns are text."""

import re
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import yaml

from deepgames.lab.config.bad_input import BadInput, blame

MAX_CONFIG_BYTES = 256_000
MAX_CONFIG_DEPTH = 16
MAX_CONFIG_VALUES = 100_000

# Taken as typed: a file or a column may well be named 2024, 1.10, a#b or No.
TEXT_KEYS = (
    "data.path",
    "data.target",
    "data.sheet",
    "data.separator",
    "data.decimal",
    "data.encoding",
    "train.start_from",
)
TEXT_LIST_KEYS = (
    "data.ignore",
    "data.categorical",
    "data.numeric",
    "data.missing",
    "data.literal",
    "train.start_afresh",
)

_TAG = "tag:yaml.org,2002:"
_PATH_TAG = f"{_TAG}python/object/apply:pathlib."
_EXPONENT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
_SAVED_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9])(e[-+][0-9]+)?")  # as YAML writes one


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_other(self, value: Any) -> yaml.Node:
        if isinstance(value, np.generic):
            return self.represent_data(value.item())
        if isinstance(value, PurePath):
            return self.represent_sequence(f"{_PATH_TAG}Path", [str(value)])
        return self.represent_undefined(value)


_Loader.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+0123456789"))
_Dumper.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+0123456789"))
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)
_Loader.add_multi_constructor(
    _PATH_TAG, lambda loader, _, node: Path(*loader.construct_sequence(node))
)
_Dumper.add_multi_representer(object, _Dumper.represent_other)


def is_text_key(key: str) -> bool:
    return key in TEXT_KEYS or ".".join(key.split(".")[:2]) in TEXT_LIST_KEYS


def as_typed(text: str, key: str) -> str | int | float:
    """The text itself, or a number if the key takes one and the text is its usual spelling."""
    takes_integers = key.startswith(("data.target", *TEXT_LIST_KEYS)) and "literal" not in key
    if takes_integers and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    if key.startswith("data.missing") and _SAVED_FLOAT.fullmatch(text):
        return float(text)
    return text


class _Expansion:
    """Copies a document with its aliases written out, within the limits."""

    def __init__(self) -> None:
        self.values = 0

    def copy(self, node: yaml.Node, key: str, depth: int, *, is_entry: bool = False) -> yaml.Node:
        self.values += 1
        if self.values > MAX_CONFIG_VALUES:
            raise ValueError(f"with its aliases, a config may hold {MAX_CONFIG_VALUES:,} values.")
        if isinstance(node, yaml.ScalarNode):
            is_unset = node.tag == f"{_TAG}null" and not is_entry
            if not is_text_key(key) or is_unset or node.style:
                return node
            return yaml.ScalarNode(_TAG + type(as_typed(node.value, key)).__name__, node.value)
        if depth > MAX_CONFIG_DEPTH:
            raise ValueError(f"a config may nest at most {MAX_CONFIG_DEPTH} levels deep.")
        if isinstance(node, yaml.SequenceNode):
            entries = [self.copy(each, key, depth + 1, is_entry=True) for each in node.value]
            return yaml.SequenceNode(node.tag, entries, node.start_mark)
        pairs, names = [], set()
        for name, value in node.value:
            if name.tag == f"{_TAG}merge":
                pairs.append((name, self.copy(value, key, depth)))
                continue
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise ValueError(f"line {line} has a list or a mapping where a key should be.")
            if name.value in names:
                raise ValueError(f"line {line} has the duplicate key {name.value}. Keep one.")
            names.add(name.value)
            pairs.append((name, self.copy(value, f"{key}.{name.value}".lstrip("."), depth + 1)))
        return yaml.MappingNode(node.tag, pairs, node.start_mark)


def _compose(text: str) -> yaml.Node | None:
    try:
        return yaml.compose(text, _Loader)
    except RecursionError:
        raise ValueError(f"a config may nest at most {MAX_CONFIG_DEPTH} levels deep.") from None


def _construct(node: yaml.Node, key: str) -> Any:
    return _Loader("").construct_document(_Expansion().copy(node, key, depth=1))


def parse_yaml(text: str | bytes, where: object) -> dict[str, Any]:
    """A whole config. Repeated keys are refused, and `${...}` is ordinary text."""
    if len(text) > MAX_CONFIG_BYTES:
        raise BadInput(f"{where}: a config may have at most {MAX_CONFIG_BYTES:,} bytes.")
    with blame(where, Exception):  # PyYAML fails in many ways on a value that belies its tag
        node = _compose(text.decode("utf-8-sig") if isinstance(text, bytes) else text)
        parsed = {} if node is None else _construct(node, "")
        if not isinstance(parsed, dict):
            raise ValueError("a config is a mapping with keys such as network and player.")
        return parsed


def parse_values(text: str, key: str, *, grid: bool) -> Any:
    """The value of one dotted key; for a `grid`, a list of them, with commas between."""
    with blame(key, Exception):
        document: Any = _compose(f"value: [{text}]" if grid else f"value: {text}")
        if len(document.value) > 1:
            raise ValueError("give one value, on one line.")
        node = document.value[0][1]
        return [_construct(each, key) for each in node.value] if grid else _construct(node, key)


def dump_yaml(tree: dict[str, Any]) -> str:
    with blame("the config cannot be saved as YAML", yaml.YAMLError):
        return yaml.dump(tree, Dumper=_Dumper, allow_unicode=True, sort_keys=False)
