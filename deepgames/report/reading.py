"""What a report reads of run folders."""

import dataclasses
import functools
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.certificate.headline import without_old_verdict
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.flat_keys import flatten
from deepgames.lab.config.yaml_text import parse_yaml
from deepgames.lab.store.folder import (
    MANIFEST,
    member_folders,
    read_summary,
    read_versioned,
    without_formulas,
)
from deepgames.lab.store.results import cell, result_row

_NO_BEARING = ("seed", "certify.", "train.checkpoint_seconds", "train.tensorboard")


@dataclasses.dataclass
class Record:
    folder: Path
    summary: dict[str, Any]
    config_text: str
    config: dict[str, Any]  # by dotted key
    metrics: pd.DataFrame
    layers: pd.DataFrame
    swept: dict[str, Any] | None = None

    def certificate(self) -> dict[str, Any] | None:
        path = self.folder / "certificate.json"
        return without_old_verdict(read_versioned(path)) if path.is_file() else None

    def units(self) -> pd.DataFrame:
        return _log(self.folder / "units.csv")

    def first_layer(self) -> np.ndarray | None:
        path = self.folder / "first_layer.npy"
        with blame(path, ValueError, OSError, EOFError):
            return np.load(path, allow_pickle=False) if path.is_file() else None


@functools.cache
def _layer_name(written: str) -> str:
    """Without the apostrophe that kept a spreadsheet from running it."""
    name = written.removeprefix("'")
    return name if without_formulas(pd.DataFrame(columns=[name])).columns[0] == written else written


def _log(path: Path) -> pd.DataFrame:
    """Read a CSV log up to its last newline. A run may be writing, or have died in, the rest."""
    with blame(path, ValueError, OSError):
        text = path.read_text("utf-8").rpartition("\n")[0] if path.is_file() else ""
        if "\n" not in text:
            return pd.DataFrame()
        return pd.read_csv(io.StringIO(text), converters={"layer": _layer_name})


def read_run(folder: Path, swept: dict[str, Any] | None = None) -> Record:
    summary, path = read_summary(folder), folder / "config.yaml"
    with blame(path, ValueError, OSError):
        text = path.read_text("utf-8")
    config = {".".join(key): value for key, value in flatten(parse_yaml(text, path)).items()}
    logs = _log(folder / "metrics.csv"), _log(folder / "layers.csv")
    return Record(folder, summary, text, config, *logs, swept)


def read_all(folders: Sequence[Path]) -> list[Record]:
    if len({folder.resolve() for folder in folders}) < len(folders) or not folders:
        raise BadInput("Give one or more run or sweep folders, each once.")
    records = []
    for folder in folders:
        if (folder / MANIFEST).is_file():
            members = zip(
                member_folders(folder), read_versioned(folder / MANIFEST)["members"], strict=True
            )
            records += [
                read_run(at, m["swept"] if len(folders) == 1 else None) for at, m in members
            ]
        else:
            records.append(read_run(folder))
    return records


def results_of(records: Sequence[Record]) -> pd.DataFrame:
    """A table like a sweep's results, in which runs that differ only in seed are one setting."""
    keys = dict.fromkeys(k for r in records for k in r.config if not k.startswith(_NO_BEARING))
    differing = [k for k in keys if len({json.dumps(r.config.get(k)) for r in records}) > 1]
    rows, seen = [], set()
    for record in records:
        setting = {key: record.config[key] for key in differing if key in record.config}
        setting = setting if record.swept is None else record.swept
        name = (
            ", ".join(f"{key}={cell(value)}" for key, value in setting.items()) or "as configured"
        )
        seed = record.config.get("seed", 0)
        # A repeat of a seed is listed as a setting of its own. Counting it as a further seed would
        # make the confidence interval too narrow.
        if (name, seed) in seen:
            name += f" (again: {record.folder})"
        seen.add((name, seed))
        rows.append(result_row({"setting": name}, seed, str(record.folder), record.summary))
    return pd.DataFrame(rows)
