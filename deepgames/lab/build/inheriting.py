"""Preparing data so that the weights which a run starts from keep their meaning."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax

from deepgames.lab.build.origin import is_under, read_meaning, weight_names
from deepgames.lab.build.setup import blank_inputs, build_setup
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.schema import Config, DataConfig
from deepgames.lab.data.dataset import Dataset, Stream
from deepgames.lab.data.meaning import SIDES, Meaning, difference, meaning_of
from deepgames.reading.trace import Trace
from deepgames.units.trees import Inputs, Outputs, Params

Loaded = tuple[Dataset | Stream, DataConfig]


def _shapes(config: Config, known: Mapping[str, Any], catalogue: Catalogue) -> dict[str, Any]:
    """Those of the model's weights, by name, on data that are prepared as `known` says."""
    start = build_setup(config, known, catalogue, 1).adapter.start
    params, _ = jax.eval_shape(start, jax.random.key(0), blank_inputs(known))
    leaves = zip(weight_names(params, {}), jax.tree.leaves(params), strict=True)
    return {name: leaf.shape for name, leaf in leaves if name is not None}


def _tables(config: Config, known: Mapping[str, Any], catalogue: Catalogue) -> list[str]:
    """The weights in which the model looks its inputs up."""
    model, key = build_setup(config, known, catalogue, 1).adapter, jax.random.key(0)

    def forward(params: Params, x: Inputs) -> tuple[Outputs, None]:
        return model.evaluate(params, model.start(key, x)[1], x), None

    params = jax.eval_shape(model.start, key, x := blank_inputs(known, 2))[0]
    trace, names = Trace(forward, params, x, is_batch=True), weight_names(params, {})
    return [
        str(names[leaf])
        for leaf, layer in trace.layers.items()
        if layer.kind == "embedding"
        if any(p.indices in trace.origins.example_axis for u in layer.uses for p in u.result.picks)
    ]


def _bound_to(
    side: str, config: Config, known: Mapping[str, Any], catalogue: Catalogue
) -> list[str]:
    """The weights that have a row or a column for each of the "inputs" or "outputs"."""
    with blame("model" if config.model else "network", Exception):
        shapes = _shapes(config, known, catalogue)
        # A table of tokens may have rows to spare, and then its shape would not show it.
        is_text = side == "inputs" and "tokens" in known["reading"] and not config.teams
        if is_text and (tables := _tables(config, known, catalogue)):
            return tables
    wider: dict[str, object]
    if side == "inputs" and known["columns"]:
        widths, wider = set(known["shape"]), {"shape": [known["shape"][0] + 1], "inputs": None}
    else:
        count = len(known["classes"] or ()) or known["outputs"] or 0
        widths = {count, 1 if count == 2 else count}  # two classes may share one logit
        wider = {"outputs": count + 1, "classes": known["classes"] and list(range(count + 1))}
    # A model that is sized by the data shows them by growing. One of a fixed size may fail here.
    with contextlib.suppress(Exception):
        grown = _shapes(config, {**known, **wider}, catalogue)
        if changed := [name for name in shapes if grown[name] != shapes[name]]:
            return changed
    return [name for name in shapes if widths & set(shapes[name])] or list(shapes)


def data_for_origin(
    config: Config, catalogue: Catalogue, load: Callable[[Meaning], Loaded]
) -> Loaded:
    """What `load` gives, numbered and scaled as the origin's data were if its weights need that."""
    data, section = load(Meaning())
    origin, afresh = config.train.start_from, config.train.start_afresh or ()
    if origin is None or (there := read_meaning(origin)) is None:
        return data, section
    kept = {}  # for each side that differs, the origin's weights that rely on it
    for side in SIDES:
        if difference(side, there, meaning_of(data.preprocessing)):
            bound = _bound_to(side, config, data.preprocessing, catalogue)
            if names := [n for n in bound if not any(is_under(n, part) for part in afresh)]:
                kept[side] = names
    if not kept:
        return data, section
    keys = {key for side in kept for key in SIDES[side]}
    data, section = load(cast(Meaning, {key: value for key, value in there.items() if key in keys}))
    for side, names in kept.items():
        if fault := difference(side, there, meaning_of(data.preprocessing)):
            raise BadInput(
                f"train.start_from: the {side} of {origin} do not mean what these do: {fault}. "
                f"Give data of its kind, or list {names[:5]} in train.start_afresh."
            )
    note = f"The {' and '.join(kept)} are numbered and scaled as those of train.start_from were."
    known = data.preprocessing | {"notes": [*data.preprocessing["notes"], note]}
    return dataclasses.replace(data, preprocessing=known), section
