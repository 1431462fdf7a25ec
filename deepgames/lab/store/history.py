"""Each unit's figures over time, and its last weights, which the report shows.

In `history/`, `ROUND.npz` is a snapshot of every unit's standings, and `weights.npz` holds weights.
All of it is NumPy's work, since JAX would compile a program for each shape.
"""

import contextlib
import importlib.util
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.store.folder import writing
from deepgames.units.layout import Roster, matrix_of
from deepgames.units.trees import Params

HISTORY = "history"
WEIGHTS = "weights.npz"
MOST_SNAPSHOTS = 48  # and the latest
MOST_WEIGHTS = 500_000
ByLayer = Mapping[str, Mapping[str, np.ndarray]]


class Snapshot(NamedTuple):
    """Every unit's figures at one time. Each array runs through all the layers, in their order."""

    at: int
    layers: dict[str, int]  # how many units each has
    figures: dict[str, np.ndarray]

    @staticmethod
    def of(at: int, standings: ByLayer) -> "Snapshot":
        tables = list(standings.values())
        return Snapshot(
            at,
            {name: len(table["regret"]) for name, table in standings.items()},
            {key: np.concatenate([table[key] for table in tables]) for key in sorted(tables[0])},
        )

    def by_layer(self) -> dict[str, dict[str, np.ndarray]]:
        ends = np.cumsum(list(self.layers.values()))
        return {
            name: {key: values[end - count : end] for key, values in self.figures.items()}
            for (name, count), end in zip(self.layers.items(), ends, strict=True)
        }


class KeptWeights(NamedTuple):
    """The weights of some or all of a layer's units."""

    units: np.ndarray
    values: np.ndarray  # a row for each of those units
    has_bias: bool  # as the last of each row


def _save(path: Path, arrays: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    with writing(path) as file:
        np.savez_compressed(file, **arrays)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    damage = ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error
    with blame(path, *damage), np.load(path, allow_pickle=False) as arrays:
        yield arrays


def _snapshot_paths(folder: Path) -> dict[int, Path]:
    paths = (folder / HISTORY).glob("*.npz")
    return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))


def record_standings(folder: Path, rounds: int, standings: ByLayer) -> None:
    """Add a snapshot, and of the earlier ones keep the first in each stretch of rounds.

    Stretches double as the run grows, so what is kept does not depend on where it was resumed.
    """
    _, layers, figures = Snapshot.of(rounds, standings)
    names = {"layers": list(layers), "units": list(layers.values())}
    _save(folder / HISTORY / f"{rounds}.npz", names | figures)
    stretch, seen = 1 << (rounds // MOST_SNAPSHOTS).bit_length(), set()
    for at, path in _snapshot_paths(folder).items():
        if at // stretch in seen and at != rounds:
            path.unlink()
        seen.add(at // stretch)


def _read_snapshot(at: int, path: Path, keys: Collection[str] | None = None) -> Snapshot:
    with _opened(path) as arrays:
        layers = dict(zip(arrays["layers"].tolist(), arrays["units"].tolist(), strict=True))
        wanted = [key for key in arrays if key not in ("layers", "units")] if keys is None else keys
        return Snapshot(at, layers, {key: arrays[key] for key in wanted})


def read_snapshots(folder: Path, keys: Collection[str]) -> list[Snapshot]:
    """In order of rounds. The last has all its figures, and the others have only `keys`."""
    snapshots = list[Snapshot]()
    for at, path in reversed(_snapshot_paths(folder).items()):
        with contextlib.suppress(FileNotFoundError):  # a run that is still going has thinned it out
            snapshots.append(_read_snapshot(at, path, keys if snapshots else None))
    return snapshots[::-1]


def _worst_first(figures: Mapping[str, np.ndarray]) -> np.ndarray:
    """A layer's units, by their higher place in two rankings: by regret, and by its multiple."""
    ranks = [
        np.argsort(np.argsort(-figures[key], kind="stable"))
        for key in ("regret", "relative_regret")
    ]
    return np.argsort(np.minimum(*ranks), kind="stable")


def choose_weights(layers: Roster, params: Params, standings: ByLayer) -> dict[str, KeptWeights]:
    """At most `MOST_WEIGHTS` numbers, shared equally among the layers that cannot keep all."""
    kept, room = {}, MOST_WEIGHTS
    smallest_first = sorted(standings, key=lambda name: layers[name].units * layers[name].size)
    for done, name in enumerate(smallest_first):
        layer, share = layers[name], room // (len(smallest_first) - done)
        units = np.sort(_worst_first(standings[name])[: share // max(layer.size, 1)])
        last = layer.leaves[-1]
        has_bias = last.role == "bias" and last.rows == 1
        rows = np.ascontiguousarray(matrix_of(layer, params, units).T, np.float32)
        kept[name] = KeptWeights(units, rows, has_bias)
        room -= kept[name].values.size
    return kept


def record_weights(folder: Path, rounds: int, layers: Roster, params: Params) -> None:
    """The latest snapshot says whose weights to keep, if not all can be kept."""
    if not (paths := _snapshot_paths(folder)):
        return  # a run of format 1 that was resumed, and played no further round
    kept = choose_weights(layers, params, _read_snapshot(*paths.popitem()).by_layer())
    arrays: dict[str, Any] = {"round": rounds, "layers": list(kept)}
    for index, weights in enumerate(kept.values()):
        arrays |= {f"{key}_{index}": value for key, value in weights._asdict().items()}
    _save(folder / HISTORY / WEIGHTS, arrays)


def read_weights(folder: Path) -> dict[str, KeptWeights]:
    """Empty unless the run has ended."""
    if not (path := folder / HISTORY / WEIGHTS).is_file():
        return {}
    with _opened(path) as arrays:
        return {
            name: KeptWeights(
                arrays[f"units_{index}"],
                arrays[f"values_{index}"],
                bool(arrays[f"has_bias_{index}"]),
            )
            for index, name in enumerate(arrays["layers"].tolist())
        }


def forget_after(folder: Path, rounds: int) -> None:
    """Go back to a checkpoint, once `metrics.csv` has. A closing row goes from both."""
    log = folder / "metrics.csv"
    rows = log.read_bytes().splitlines()[1:] if log.is_file() else []
    logged = {row.partition(b",")[0] for row in rows}
    for at, path in _snapshot_paths(folder).items():
        if at > rounds or b"%d" % at not in logged:
            path.unlink()
    (folder / HISTORY / WEIGHTS).unlink(missing_ok=True)


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise BadInput("train.tensorboard needs the tensorboardX package. Install it.")


def log_to_tensorboard(folder: Path, row: dict[str, Any], layers: pd.DataFrame) -> None:
    from tensorboardX import SummaryWriter

    by_layer = layers.set_index("layer").drop(columns=["round", "units"]).stack()
    scalars = row | {f"{figure}/{layer}": value for (layer, figure), value in by_layer.items()}
    step = scalars.pop("round")
    # The purge hides what a killed run logged from this round on.
    with SummaryWriter(
        str(folder / "tensorboard"), purge_step=step, filename_suffix=f".{step}"
    ) as writer:
        for tag, value in scalars.items():
            if np.isfinite(value):
                writer.add_scalar(tag, value, step)
