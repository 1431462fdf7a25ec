"""A grid over any keys, and seeds. Each member is a run folder of its own."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from deepgames.lab.build.experiment import prepare
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.flat_keys import RESUMABLE, grid_settings
from deepgames.lab.config.loading import ConfigLike, load_config
from deepgames.lab.config.plugins import naming
from deepgames.lab.race.launch import read_race, resume_race
from deepgames.lab.runs import Run, keep_data, name_of, plan, resume_run, stage_data
from deepgames.lab.store.folder import (
    FORMAT,
    MANIFEST,
    member_folders,
    read_versioned,
    refuse_existing,
    write_json,
    write_table,
)
from deepgames.lab.store.reopening import require_changeable, with_kept_data
from deepgames.lab.store.results import RACE, result_row
from deepgames.lab.train.grouping import Family
from deepgames.lab.train.launch import held, new_folder, play_all, recover
from deepgames.lab.train.loop import OnProgress
from deepgames.lab.train.placement import is_writer
from deepgames.lab.train.recorder import Recorder


def _settings(grid: Mapping[str, Sequence[Any]], seeds: int) -> list[dict[str, Any]]:
    settings = grid_settings(grid, seeds)
    if seeds < 1 or (seeds > 1 and len(grid.get("seed", ())) > 1):
        raise BadInput("--seeds must be 1 or more, and cannot go with a list in seed=.")
    return settings


def _play(
    folder: Path,
    recorders: list[Recorder],
    swept: list[dict[str, Any]],
    planned: list[Family],
    on_progress: OnProgress | None,
) -> pd.DataFrame:
    members = [
        {"swept": setting, "config": r.experiment.config.as_dict()}
        for r, setting in zip(recorders, swept, strict=True)
    ]
    if is_writer():
        catalogue = recorders[0].experiment.catalogue
        about = {"first_format": catalogue.first_format or FORMAT, "plugins": catalogue.hashes}
        write_json(folder / MANIFEST, {"format": FORMAT, **about, "members": members})
    play_all(recorders, planned, on_progress)
    results = pd.DataFrame(
        result_row(setting, r.experiment.config.seed, r.folder.name, r.summary)
        for r, setting in zip(recorders, swept, strict=True)
    )
    if is_writer():
        write_table(folder / "results.csv", results)
    results.attrs["folder"] = str(folder)
    return results


def sweep(
    config: ConfigLike,
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    seeds: int = 1,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
    out: str | Path | None = None,
    plugins: Sequence[str | Path] = (),
    on_progress: OnProgress | None = None,
    **objects: Any,
) -> pd.DataFrame:
    """Train every combination of some keys' values, over seeds, each in a run folder of its own.

    Members that differ only in seed, or in numbers of the players, sets, penalties or gates, are
    trained together under `vmap`.

    Args:
        config: a preset's name, a YAML file, or a mapping with the same keys.
        grid: for each dotted key, the values to try.
        seeds: how many seeds to give each setting, counting up from the config's.
        overrides: values by dotted key, for all members.
        data: data to use in place of the config's, as for `run`.
        out: a new folder. By default, one is made under `runs/`.
        plugins: Python files whose functions the config names as `stem.function`.
        on_progress: called now and then with the rounds played, the rounds in all, and the online
            loss.
        **objects: your own model, error, metrics, player or source, as for `run`.

    Returns:
        `results.csv` as a data frame, with a row for each member. Its `attrs["folder"]` is the
        folder.

    >>> len(sweep("parity", {"player.learning_rate": [0.1, 0.3]}, seeds=2))  # doctest: +SKIP
    4
    """
    out, loaded = None if out is None else Path(out), dict[str, Any]()
    catalogue = Catalogue(plugins, None, objects)
    overrides = naming(objects) | dict(overrides or {})
    refuse_existing(out if is_writer() else None)
    with tempfile.TemporaryDirectory() as scratch:
        fixed, experiments, swept = stage_data(data, overrides, Path(scratch)), [], []
        for setting in _settings(grid or {}, seeds):
            first = load_config(config, fixed | setting, catalogue).seed
            for seed in range(first, first + seeds):
                experiments.append(
                    prepare(config, fixed | setting | {"seed": seed}, catalogue, loaded)
                )
                swept.append({key: value for key, value in setting.items() if key != "seed"})
        planned = plan(experiments)
        with new_folder(out, f"{name_of(config)}-sweep") as folder:
            keep_data(experiments, Path(scratch), folder)
            recorders = [Recorder(e, folder / f"members/{i:04}") for i, e in enumerate(experiments)]
            return _play(folder, recorders, swept, planned, on_progress)


def resume(
    folder: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    plugins: Sequence[str | Path] = (),
    on_progress: OnProgress | None = None,
    accept_changes: bool = False,
    **objects: Any,
) -> Run | pd.DataFrame:
    """Carry on a run, a sweep or a race from its checkpoints, or extend one that has finished.

    Args:
        folder: the folder of the run, the sweep or the race.
        overrides: values by dotted key. Only keys on which the state does not depend, such as
            "train.epochs", may change. For a race, "race.trials" and "race.seeds" may be raised.
        plugins: Python files whose functions the config names as `stem.function`.
        on_progress: called now and then with the rounds played, the rounds in all, and the online
            loss.
        accept_changes: whether to go on if a plugin has changed since the run was made.
        **objects: the objects that the run was given, as for `run`.

    Returns:
        What `run`, `sweep` or `race` returns.

    >>> resume("first", {"train.epochs": 2}).summary["status"]  # doctest: +SKIP
    'finished'
    """
    folder, overrides = Path(folder), overrides or {}
    opened = functools.partial(Catalogue, plugins, objects=objects, accept_changes=accept_changes)
    if (folder / RACE).is_file():
        with held(folder):
            record = read_race(folder)
            return resume_race(folder, record, overrides, opened(record), on_progress)
    if not (folder / MANIFEST).is_file():
        return resume_run(folder, overrides, opened, on_progress)
    with held(folder):
        manifest = read_versioned(folder / MANIFEST)
        members = manifest["members"]
        swept = set(members[0]["swept"])
        if swept & (lengths := {"train.epochs", "train.rounds"}):  # either would replace the other
            swept |= lengths
        require_changeable(overrides, [key for key in RESUMABLE if key not in swept])
        catalogue, loaded = opened(manifest), dict[str, Any]()
        experiments = [
            prepare(config, with_kept_data(folder, config, overrides, catalogue), catalogue, loaded)
            for config in (member["config"] for member in members)
        ]
        planned = plan(experiments)
        recorders = list(map(recover, experiments, member_folders(folder)))
        return _play(folder, recorders, [m["swept"] for m in members], planned, on_progress)
