"""What a network's inputs and outputs stand for, so that its weights can be used on other data."""

import json
from collections.abc import Mapping
from typing import Any, TypedDict

Known = dict[str, Any]  # how the data were prepared: the run folder's preprocessing.json
Recipe = list[dict[str, Any]]  # each column's "name", and its "categories" or how it is scaled
Scaling = dict[str, list[float]]  # each column's "mean" and "scale"
Label = str | int | float | bool


class Meaning(TypedDict, total=False):
    """A key is absent if the data have no such thing."""

    tokens: str  # bytes, characters or ids
    vocabulary: int  # only of a text's ids, where it is stated and so tells tokenisers apart
    characters: list[str]
    columns: Recipe
    classes: list[Label]
    target: Scaling


SIDES = {
    "inputs": ("tokens", "vocabulary", "characters", "columns"),
    "outputs": ("tokens", "vocabulary", "characters", "classes", "target"),
}


def meaning_of(known: Known) -> Meaning:
    """From a run's preprocessing.json."""
    tokens, classes = known.get("reading", {}).get("tokens"), known.get("classes")
    if classes is None and known.get("labels") == "class" and known.get("outputs"):
        classes = list(range(known["outputs"]))
    found = {
        "tokens": tokens or ("ids" if known.get("vocabulary") else None),
        "vocabulary": tokens == "ids" and known["outputs"],
        "columns": known.get("columns"),
        "characters" if tokens else "classes": classes,
        "target": known.get("target"),
    }
    return json.loads(json.dumps({key: value for key, value in found.items() if value}))


def _effect(key: str, meaning: Mapping[str, Any]) -> Any:
    """None for a scaling that does nothing, since that is how streamed arrays are used."""
    value = meaning.get(key)
    if value and key == "target" and {*value["mean"]} == {0} and {*value["scale"]} == {1}:
        return None
    if value and key == "columns":
        value = [{k: v for k, v in step.items() if k != "fill"} for step in value]
        if value == [{"name": str(at), "mean": 0, "scale": 1} for at in range(len(value))]:
            return None
    return value


def difference(side: str, there: Meaning, here: Meaning) -> str | None:
    """How the "inputs" or the "outputs" differ in meaning, in words."""
    for key in SIDES[side]:
        old, new = _effect(key, there), _effect(key, here)
        if old == new or (key == "vocabulary" and not (old and new)):
            continue
        if isinstance(old, list) and isinstance(new, list):
            if key == "columns" and {s["name"] for s in old} != {s["name"] for s in new}:
                old, new = ([step["name"] for step in steps] for steps in (old, new))
            gone, added = [v for v in old if v not in new], [v for v in new if v not in old]
            if gone or added:
                return f"the {key} {gone[:3]} are only there, and {added[:3]} only here"
            return f"the {key} are in another order"
        old, new = (value[:3] if isinstance(value, list) else value for value in (old, new))
        return f"{key}: {old or 'none'} there, and {new or 'none'} here"
    return None
