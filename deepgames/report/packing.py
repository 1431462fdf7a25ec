"""Units' figures made small enough for one page. `web/unpack.js` reads them back."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from deepgames.lab.store.folder import printable
from deepgames.lab.store.history import Snapshot
from deepgames.report.units import OVER_TIME, Units, layer_label, regret_kind

BUDGET = 8_000_000  # bytes of the page, for all that is packed here
FINE, COARSE = 16, 7  # bits kept of a float32's 23, for three digits and for two
COUNTS = ("waking_rounds", "weights")
SAMPLE = 2_000  # units from which the size of a history is estimated


def pack(rows: np.ndarray, bits: int | None = FINE) -> dict[str, Any]:
    """A matrix as text: of floats rounded to `bits`, or with None of whole numbers, exactly.

    Each row is stored as its difference from the one before, and then the lowest bytes of all
    entries, the next lowest, and so on. That leaves long runs for zlib to shrink.
    """
    rows = np.atleast_2d(rows)
    if bits is None:
        words = rows.astype(np.int32)
    else:
        with np.errstate(over="ignore"):
            floats = np.where(np.isfinite(rows), rows, np.nan).astype(np.float32)
        words = (floats.view(np.int32) + (1 << (22 - bits))) >> (23 - bits)
    steps = np.diff(words, axis=0, prepend=np.int32(0))
    unsigned = ((steps << 1) ^ (steps >> 31)).astype("<i4", order="C")  # 0, -1, 1 become 0, 1, 2
    planes = unsigned.reshape(-1, 1).view(np.uint8).T.tobytes()
    text = base64.b64encode(zlib.compress(planes, 4)).decode()
    return {"packed": text, "width": rows.shape[1], "bits": bits}


def _size(content: object) -> int:
    if isinstance(content, dict):
        return len(content["packed"]) if "packed" in content else _size(list(content.values()))
    return sum(map(_size, content)) if isinstance(content, list) else 0


def _pack_figures(figures: dict[str, np.ndarray], bits: int) -> dict[str, Any]:
    """Without those that are unknown throughout. One that repeats the regret only names it."""
    known = {key: values for key, values in figures.items() if np.isfinite(values).any()}
    repeats = {}
    if {"bound", "bounded_regret"} <= known.keys():
        has_bound = np.isfinite(known["bound"])
        if np.array_equal(known["bounded_regret"][has_bound], figures["regret"][has_bound]):
            repeats["bounded_regret"] = "regret"
    return {
        key: repeats.get(key) or pack(values, None if key in COUNTS else bits)
        for key, values in known.items()
    }


def _pack_history(history: Sequence[Snapshot], room: int) -> dict[str, Any]:
    """To fit in `room`, it gives up the third digit first, and then snapshots, down to two."""
    keys = [key for key in OVER_TIME if key in history[0].figures]
    units = sum(history[0].layers.values())
    sample = np.sort(np.random.default_rng(0).permutation(units)[:SAMPLE])

    def packed(count: int, bits: int, chosen: Any) -> dict[str, Any]:
        kept = [history[at] for at in np.linspace(0, len(history) - 1, count).round().astype(int)]
        figures = {key: np.stack([one.figures[key][chosen] for one in kept]) for key in keys}
        return {
            "at": [one.at for one in kept],
            "of": len(history),
            "digits": 3 if bits == FINE else 2,
            "figures": _pack_figures(figures, bits),
        }

    count, bits = len(history), FINE
    while (size := _size(packed(count, bits, sample)) * units / len(sample)) > room:
        if bits == FINE:
            bits = COARSE
        elif count > 2:
            count = max(int(count * room / size), 2)
        else:
            break
    return packed(count, bits, slice(None))


def pack_units(units: Units) -> dict[str, Any]:
    """All that the page's scripts know of the units."""
    layers = []
    for name, count in units.now.layers.items():
        layer: dict[str, Any] = {
            "name": printable(layer_label(name)),
            "count": count,
            "player": printable(units.players.get(name, "")),
            "boundOn": regret_kind(units.bounds_on.get(name)),
        }
        if (kept := units.weights.get(name)) is not None:
            layer["weights"] = {
                "units": pack(kept.units, None),
                "values": pack(kept.values.ravel()),
                "size": kept.values.shape[1],
                "hasBias": kept.has_bias,
            }
        layers.append(layer)
    content: dict[str, Any] = {
        "layers": layers,
        "figures": _pack_figures(units.now.figures, FINE),
        "hasRounds": units.has_rounds,
        "sample": units.sample,
        "gapNote": units.gap_note,
        "withoutHistory": units.without_history,
        "withoutWeights": units.without_weights,
        "withoutBound": units.without_bound,
    }
    if units.images is not None:
        content["imageShape"] = units.images.shape[1:]
    if units.history:
        content["history"] = _pack_history(units.history, BUDGET - _size(content))
    return content
