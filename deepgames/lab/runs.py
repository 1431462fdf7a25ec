"""Running a config, from Python or for the command line."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deepgames.lab.catalogue import Catalogue
from deepgames.lab.certificate.rerun import check_recording
from deepgames.lab.config import Source
from deepgames.lab.folder import create_folder, refuse_existing
from deepgames.lab.opening import prepare
from deepgames.lab.recorder import Recorder
from deepgames.lab.training import OnProgress, train


@dataclasses.dataclass(frozen=True)
class Run:
    """A run folder and its `summary.json`."""

    folder: Path
    summary: dict[str, Any]


def run(
    config: Source,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    plugins: Sequence[str | Path] = (),
    on_progress: OnProgress | None = None,
) -> Run:
    """Train a preset, a YAML file or a mapping, with `overrides` by dotted key."""
    out = None if out is None else Path(out)
    refuse_existing(out)
    experiment = prepare(config, overrides or {}, Catalogue(plugins))
    experiment.check()
    check_recording(experiment)
    name = "run" if isinstance(config, Mapping) else Path(config).stem
    recorder = Recorder(experiment, create_folder(out, name))
    recorder.begin()
    return Run(recorder.folder, train(recorder, on_progress))
