"""What a report reads of run folders."""

import dataclasses
import functools
import io
import json
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.certificate.headline import without_old_verdict
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.flat_keys import flatten
from deepgames.lab.config.schema import NO_DATA
from deepgames.lab.config.yaml_text import parse_yaml
from deepgames.lab.store.folder import (
    MANIFEST,
    member_folders,
    read_summary,
    read_versioned,
    without_formulas,
)


def data_name(config: dict[str, Any]) -> str:
    """From a config by dotted key."""
    given = config.get("data.path") or config.get("data.name") or ""
    given = config.get("teams.name", "") if given == NO_DATA else given
    return PurePath(given).name if isinstance(given, str) else json.dumps(given)


@dataclasses.dataclass
class Record:
    folder: Path
    summary: dict[str, Any]
    config_text: str
    config: dict[str, Any]  # by dotted key
    metrics: pd.DataFrame
    layers: pd.DataFrame
    sweep: Path | None = None  # of which it is a member
    swept: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def data_name(self) -> str:
        return data_name(self.config)

    @property
    def sample(self) -> str:
        """The training examples that were scored, in words, unless all were."""
        most, count = self.config.get("data.evaluated"), self.summary["examples"]["train"]
        if most is None or most >= count:
            return ""
        if self.config.get("data.name") == NO_DATA:
            return "the last sample that was drawn"
        return f"a sample of {most:,} of the {count:,} training examples"

    def certificate(self) -> dict[str, Any] | None:
        path = self.folder / "certificate.json"
        return without_old_verdict(read_versioned(path)) if path.is_file() else None

    def online(self) -> pd.DataFrame:
        return _log(self.folder / "online.csv")

    def picture(self) -> dict[str, np.ndarray]:
        """Points by label. An extended run still has those of its first end, which are left out."""
        if (
            self.summary["status"] == "interrupted"
            or not (path := self.folder / "picture.json").is_file()
        ):
            return {}
        with blame(path, ValueError, OSError, TypeError):
            points = dict(json.loads(path.read_bytes()))
            return {label: np.array(xy, float).reshape(-1, 2) for label, xy in points.items()}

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


def read_run(folder: Path) -> Record:
    summary, path = read_summary(folder), folder / "config.yaml"
    with blame(path, ValueError, OSError):
        text = path.read_text("utf-8")
    config = {".".join(key): value for key, value in flatten(parse_yaml(text, path)).items()}
    logs = _log(folder / "metrics.csv"), _log(folder / "layers.csv")
    return Record(folder, summary, text, config, *logs)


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
                dataclasses.replace(read_run(at), sweep=folder, swept=member["swept"])
                for at, member in members
            ]
        else:
            records.append(read_run(folder))
    return records
