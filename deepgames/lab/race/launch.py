"""Starting and resuming a race, or a series of them, and keeping its folder."""

import dataclasses
import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from deepgames._xla.batching import one_lapack_thread
from deepgames.lab.build.experiment import Experiment, prepare
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.flat_keys import RESUMABLE, grid_settings
from deepgames.lab.config.loading import ConfigLike, load_config
from deepgames.lab.config.plugins import naming
from deepgames.lab.config.schema import RaceConfig
from deepgames.lab.race import scoring, sentences
from deepgames.lab.race.entrants import USUAL_RATE, Entrant, entrants_of
from deepgames.lab.race.stages import Stages, outcome_for
from deepgames.lab.race.tables import as_latex, as_markdown, race_tables
from deepgames.lab.race.track import Interrupted, Track
from deepgames.lab.runs import keep_data, name_of, plan, stage_data
from deepgames.lab.store.folder import (
    FORMAT,
    plain,
    read_versioned,
    refuse_existing,
    write_json,
    write_table,
    write_whole,
)
from deepgames.lab.store.reopening import require_changeable, require_same_data, with_kept_data
from deepgames.lab.store.results import RACE, cell
from deepgames.lab.train.launch import new_folder
from deepgames.lab.train.loop import OnProgress, stop_on_signal
from deepgames.lab.train.placement import host_barrier, is_writer
from deepgames.lab.train.summaries import require_a_figure

Record = dict[str, Any]  # the contents of race.json
_ONE_FOR_A_SERIES = {"player", "race", "train.minimise", "train.maximise"}
_BUDGETS = ("trials", "seeds")
_CHANGEABLE = [key for key in RESUMABLE if key not in ("train.epochs", "train.rounds", "race")]


def _prepared(config: ConfigLike, overrides: Mapping[str, Any], track: Track) -> Experiment:
    """The config's own experiment. A race supplies a rate that its player needs and lacks."""
    player = load_config(config, overrides, track.catalogue).player
    rate = track.catalogue.parameters("player", player.name, "player").get("learning_rate")
    if rate is not None and rate.default is rate.empty and "learning_rate" not in player.arguments:
        overrides = {**overrides, "player.learning_rate": USUAL_RATE}
    return prepare(config, overrides, track.catalogue, track.loaded)


def _admitted(base: Experiment, track: Track) -> list[Entrant]:
    if not len(base.source.splits["validation"]):
        raise BadInput("data.validation: a race tunes on validation data, so set this above 0.")
    require_a_figure(base, "A race")
    if base.config.train.patience:
        raise BadInput("train.patience: a race plays each schedule to its end, so set it to null.")
    entrants = entrants_of(base.config, base.catalogue, base.rounds)
    plan([base])
    for entrant in entrants:
        track.admit(entrant, base.rounds)
    return entrants


def _hash(record: Record) -> str:
    content = {key: value for key, value in plain(record).items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _write_record(folder: Path, record: Record) -> None:
    if is_writer():
        write_json(folder / RACE, record | {"sha256": _hash(record)})


def read_race(folder: Path) -> Record:
    """Format 2 kept no hash. Its races are still checked against their runs when they resume."""
    record = read_versioned(folder / RACE)
    if record["format"] > 2 and record.get("sha256") != _hash(record):
        raise BadInput(
            f"{folder / RACE} has been edited, so it no longer describes the race's runs. Restore "
            f"it. To raise a budget, give resume race.trials or race.seeds."
        )
    return record


def _conclude(folder: Path, record: Record, results: pd.DataFrame, said: Record) -> pd.DataFrame:
    if is_writer():
        write_table(folder / "race.csv", results)
        tables = race_tables(results, with_ranges=True)
        paragraphs = [said["method"], *said["findings"], *said["cautions"]]
        write_whole(folder / "race.md", as_markdown(tables, paragraphs))
        write_whole(folder / "race.tex", as_latex(tables, paragraphs))
    _write_record(folder, record | said | {"status": "finished"})
    results.attrs = {"folder": str(folder), "status": "finished", **said}
    return results


@dataclasses.dataclass
class _Race:
    """One race, whose players have been admitted. `record` has its trials and turns so far."""

    base: Experiment
    entrants: list[Entrant]
    record: Record

    def described(self) -> Record:
        return {
            "format": FORMAT,
            "status": "interrupted",
            "plugins": self.base.catalogue.hashes,
            "data_sha256": self.base.source.fingerprint,
            "warnings": self.base.catalogue.warnings,
            "config": self.base.config.as_dict(),
            "trials": self.record.get("trials", {}),
            "turns": self.record.get("turns", []),
        }

    def play(self, folder: Path, track: Track) -> pd.DataFrame:
        base, record = self.base, self.described()
        outcomes = [
            outcome_for(entrant, place, folder, record["trials"].get(entrant.label, []))
            for place, entrant in enumerate(self.entrants)
        ]
        record["trials"] = {outcome.entrant.label: outcome.settings for outcome in outcomes}
        track.follow(base)
        stages = Stages(base, track, record["turns"], lambda: _write_record(folder, record))
        stages.play(outcomes)
        results = scoring.results_table(outcomes, base.rounds)
        if is_writer():
            write_table(folder / "trials.csv", scoring.trials_table(outcomes))
            write_table(folder / "finals.csv", scoring.finals_table(outcomes))
            write_table(folder / "curves.csv", scoring.curves_table(outcomes, base.rounds))
        said = {
            "method": sentences.method(stages.rules, base.rounds, outcomes[0].criterion),
            "findings": sentences.findings(results),
            "cautions": sentences.cautions(outcomes, results, stages.rules.trials),
        }
        return _conclude(folder, record, results, said)


def race_folders(folder: Path, over: Sequence[Record]) -> list[Path]:
    """A series has a setting in `over` for each of its races. A single race has none."""
    return [folder / "races" / f"{number:03}" for number in range(len(over))] or [folder]


def _series(races: Sequence[_Race], over: Sequence[Record]) -> Record:
    described = races[0].described()
    return {key: described[key] for key in ("format", "status", "plugins")} | {"over": over}


def _play(
    folder: Path, races: Sequence[_Race], over: Sequence[Record], track: Track
) -> pd.DataFrame:
    host_barrier()  # no host may write until every host has read
    places = list(zip(races, race_folders(folder, over), strict=True))
    if over:  # all at once, so that a series that is stopped has one budget throughout
        for one, place in places:
            _write_record(place, one.described())
        _write_record(folder, _series(races, over))
    try:
        with stop_on_signal() as track.stop_asked, one_lapack_thread():
            each = [one.play(place, track) for one, place in places]
    except Interrupted:
        results = pd.DataFrame({"player": [entrant.label for entrant in races[0].entrants]})
        results.attrs = {"folder": str(folder), "status": "interrupted"}
        return results
    if not over:
        return each[0]
    rows = [
        {key: cell(value) for key, value in setting.items()} | row
        for setting, results in zip(over, each, strict=True)
        for row in results.to_dict("records")
    ]
    said = sentences.of_a_series(over, each, races[0].base.config.race or RaceConfig())
    return _conclude(folder, _series(races, over), pd.DataFrame(rows), said)


def race(
    config: ConfigLike,
    against: str | Sequence[str] | None = None,
    *,
    trials: int | None = None,
    seeds: int | None = None,
    over: Mapping[str, Sequence[Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
    out: str | Path | None = None,
    plugins: Sequence[str | Path] = (),
    on_progress: OnProgress | None = None,
    **objects: Any,
) -> pd.DataFrame:
    """Tune a config's player and its rivals equally, and compare the winners on fresh seeds.

    All get the same number of trials and the same family of schedules, and are judged by validation
    loss, or by the metric that `train.minimise` or `train.maximise` names.
    The rate is tuned, and so is any number in a player's `search_space`, or that the config's
    `race` section gives a range. After Ctrl-C, SIGTERM or a kill, `resume` carries on, and repeats
    no finished run.

    Args:
        config: a preset's name, a YAML file, or a mapping with the same keys.
        against: the rivals, such as "adamw" and "muon": any players that a config can name. The
            first one's final validation loss is the target.
        trials: how many settings each player tries. By default `race.trials`, which is 12.
        seeds: how many fresh seeds each winner is run on. By default `race.seeds`, which is 5.
        over: for each dotted key, such as "train.rounds", some values. The whole race is repeated
            for every combination of them.
        overrides: values by dotted key, which replace the config's.
        data: data to use in place of the config's, as for `run`.
        out: a new folder. By default, one is made under `runs/`.
        plugins: Python files whose functions the config names as `stem.function`.
        on_progress: called now and then with the rounds played, the rounds known to be needed, and
            the online loss.
        **objects: your own model, error, metrics, player or source, as for `run`. For a `player` to
            be tuned, pass a function that takes `learning_rate` and returns it.

    Returns:
        `race.csv` as a data frame, with a row for each player and the config's own first. Its
        `attrs` hold the `folder`, the `status`, and in words the `method`, the `findings` and the
        `cautions`. If the status is "interrupted", there are no figures and no words yet.

    >>> race("digits", ["adamw", "muon"], trials=6, seeds=3)["player"].tolist()  # doctest: +SKIP
    ['nprop', 'adamw', 'muon']
    """
    out = None if out is None else Path(out)
    track = Track(Catalogue(plugins, None, objects), on_progress)
    if against is not None:
        names = against.split(",") if isinstance(against, str) else against
        against = [name.strip() if isinstance(name, str) else name for name in names]
    given = {"race.against": against, "race.trials": trials, "race.seeds": seeds}
    changes = naming(objects) | dict(overrides or {})
    changes |= {key: value for key, value in given.items() if value is not None}
    settings = grid_settings(over) if over else []
    varied = {part for key in over or () for part in (key, key.split(".")[0])}
    for key in _ONE_FOR_A_SERIES & varied:
        raise BadInput(f"--over: every race of a series has the same `{key}`. Race each apart.")
    refuse_existing(out if is_writer() else None)
    with tempfile.TemporaryDirectory() as scratch:
        races, staged = [], race_folders(Path(scratch), settings)
        for setting, place in zip(settings or [{}], staged, strict=True):
            place.mkdir(parents=True, exist_ok=True)
            base = _prepared(config, stage_data(data, changes, place) | setting, track)
            races.append(_Race(base, _admitted(base, track), {}))
        with new_folder(out, f"{name_of(config)}-race") as folder:
            places = race_folders(folder, settings)
            for one, source, place in zip(races, staged, places, strict=True):
                if is_writer():
                    place.mkdir(parents=True, exist_ok=True)
                keep_data([one.base], source, place)
            return _play(folder, races, settings, track)


def _reopened(folder: Path, overrides: Mapping[str, Any], track: Track) -> _Race:
    record = read_race(folder)
    config = record["config"]
    base = _prepared(config, with_kept_data(folder, config, overrides, track.catalogue), track)
    for name in _BUDGETS:
        if getattr(base.config.race or RaceConfig(), name) < (before := config["race"][name]):
            raise BadInput(f"race.{name}: the race began with {before}, which can only be raised.")
    require_same_data(base, folder, record)
    return _Race(base, _admitted(base, track), record)


def resume_race(
    folder: Path,
    record: Record,
    overrides: Mapping[str, Any],
    catalogue: Catalogue,
    on_progress: OnProgress | None,
) -> pd.DataFrame:
    require_changeable(overrides, [*_CHANGEABLE, *(f"race.{name}" for name in _BUDGETS)])
    track, over = Track(catalogue, on_progress), record.get("over", [])
    races = [_reopened(place, overrides, track) for place in race_folders(folder, over)]
    return _play(folder, races, over, track)
