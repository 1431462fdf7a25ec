"""Running a config, and resuming its folder."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from deepgames.lab.build.experiment import Experiment, prepare
from deepgames.lab.certificate.replay import check_recording
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.flat_keys import RESUMABLE
from deepgames.lab.config.loading import ConfigLike
from deepgames.lab.config.plugins import naming
from deepgames.lab.data.arrays import write_npz
from deepgames.lab.store.folder import LOCK, read_summary, refuse_existing
from deepgames.lab.store.history import require_tensorboard
from deepgames.lab.store.reopening import require_changeable, with_kept_data
from deepgames.lab.store.weight_files import keep_origins, load_origins
from deepgames.lab.train.grouping import Family, families
from deepgames.lab.train.launch import held, new_folder, play_all, recover
from deepgames.lab.train.loop import OnProgress
from deepgames.lab.train.placement import is_writer
from deepgames.lab.train.recorder import Recorder
from deepgames.lab.train.summaries import require_validation

TARGET = "(target)"  # the column that holds y, when x is a data frame


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that has ended or been interrupted.

    Attributes:
        folder: the run folder.
        summary: the contents of its `summary.json`.
    """

    folder: Path
    summary: dict[str, Any]


def name_of(config: ConfigLike) -> str:
    return "run" if isinstance(config, Mapping) else Path(config).stem


def stage_data(data: Any, overrides: Mapping[str, Any], scratch: Path) -> dict[str, Any]:
    """Data from Python go into a file, which the folder keeps so that the run can be repeated."""
    if data is None:
        return dict(overrides)
    with blame("data", ValueError, TypeError, NotImplementedError, OverflowError):
        if isinstance(data, tuple | list) and data and isinstance(data[0], pd.DataFrame):
            x, y = data
            if np.ndim(y) == 1:  # keep the columns' names and kinds
                data = x.copy()
                data.insert(x.shape[1], TARGET, pd.Series(y).array)
                overrides = {**overrides, "data.target": TARGET}
        if isinstance(data, pd.DataFrame):
            is_named = any(name is not None and name not in data for name in data.index.names)
            data.rename(columns=str).to_parquet(path := scratch / "data.parquet", index=is_named)
        else:
            named = data if isinstance(data, Mapping) else dict(zip("xy", data, strict=True))
            write_npz(path := scratch / "data.npz", named)
    return {**overrides, "data.name": None, "data.path": str(path)}


def keep_data(experiments: Sequence[Experiment], scratch: Path, folder: Path) -> None:
    """Give a new folder its copies of data from Python, and of the weights that it starts from."""
    if is_writer():
        keep_origins(experiments, folder)
    for path in scratch.iterdir() if is_writer() else ():
        shutil.move(path, folder / path.name)
        for experiment in experiments:
            experiment.config.data.path = str((folder / path.name).absolute())


def require_trainable(experiment: Experiment) -> None:
    require_validation(experiment)
    size, parts = experiment.source.batch_size, experiment.config.train.accumulate
    if size % parts:
        raise BadInput(
            f"train.accumulate is {parts}, which does not divide the {size} examples that the "
            f"data have for a round. Set train.batch_size to at most {size}, and "
            f"train.accumulate to a number that divides it."
        )


def plan(experiments: Sequence[Experiment]) -> list[Family]:
    """Group the experiments, and refuse any that could not be trained or certified as asked."""
    load_origins(experiments)
    for experiment in experiments:
        require_trainable(experiment)
    found = families(experiments)
    for first in (experiments[family.members[0]] for family in found):
        check_recording(first)
        if first.config.train.tensorboard:
            require_tensorboard()
    return found


def run(
    config: ConfigLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    out: str | Path | None = None,
    plugins: Sequence[str | Path] = (),
    on_progress: OnProgress | None = None,
    **objects: Any,
) -> Run:
    """Train one network as a game, and write a run folder.

    After Ctrl-C or SIGTERM it saves a checkpoint, and returns a run whose status is "interrupted".

    Args:
        config: a preset's name, a YAML file, or a mapping with the same keys.
        overrides: values by dotted key, which replace the config's.
        data: in place of the config's data, a pair of arrays (x, y), a mapping like an NPZ file's,
            or a data frame. The folder keeps a copy.
        out: a new folder. By default, one is made under `runs/`.
        plugins: Python files whose functions the config names as `stem.function`.
        on_progress: called now and then with the rounds played, the rounds in all, and the online
            loss.
        **objects: your own, in place of the config's: a `model` of any library that `Game` takes,
            an `error`, a mapping of further `metrics`, an optax `player`, a `source` of examples,
            and the dict of functions that makes `teams`. The folder does not keep them, so pass
            them again to reopen it.

    Returns:
        A `Run`.

    >>> run("digits", {"train.epochs": 1}, out="first").summary["status"]  # doctest: +SKIP
    'finished'
    """
    out = None if out is None else Path(out)
    refuse_existing(out if is_writer() else None)
    with tempfile.TemporaryDirectory() as scratch:
        catalogue = Catalogue(plugins, None, objects)
        changes = stage_data(data, naming(objects) | dict(overrides or {}), Path(scratch))
        if not isinstance(config, Mapping) and (Path(config).parent / "summary.json").is_file():
            changes = with_kept_data(Path(config).parent, config, changes, catalogue)
        experiment = prepare(config, changes, catalogue)
        planned = plan([experiment])
        with new_folder(out, name_of(config)) as folder:
            keep_data([experiment], Path(scratch), folder)
            play_all([recorder := Recorder(experiment, folder)], planned, on_progress)
    return Run(folder, recorder.summary)


def resume_run(
    folder: Path,
    overrides: Mapping[str, Any],
    opened: Callable[[Mapping[str, Any] | None], Catalogue],
    on_progress: OnProgress | None,
) -> Run:
    was_begun = (folder / LOCK).exists() and (folder / "config.yaml").exists()
    is_unborn = was_begun and not (folder / "summary.json").exists()  # killed as it began
    catalogue = opened(None if is_unborn else read_summary(folder))
    require_changeable(overrides, RESUMABLE)
    with held(folder):
        config = folder / "config.yaml"
        experiment = prepare(
            config, with_kept_data(folder, config, overrides, catalogue), catalogue
        )
        planned = plan([experiment])
        play_all([recorder := recover(experiment, folder)], planned, on_progress)
    return Run(folder, recorder.summary)
