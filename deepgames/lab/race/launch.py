"""Starting and resuming a race, and keeping its folder."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from deepgames._xla.batching import one_lapack_thread
from deepgames.lab.build.experiment import Experiment, prepare
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.flat_keys import RESUMABLE
from deepgames.lab.config.loading import ConfigLike, load_config
from deepgames.lab.config.plugins import naming
from deepgames.lab.config.schema import RaceConfig
from deepgames.lab.race import scoring, sentences
from deepgames.lab.race.entrants import USUAL_RATE, Entrant, entrants_of
from deepgames.lab.race.search import Setting
from deepgames.lab.race.stages import Stages, outcome_for
from deepgames.lab.race.track import Interrupted, Track
from deepgames.lab.runs import keep_data, name_of, plan, stage_data
from deepgames.lab.store.folder import FORMAT, refuse_existing, write_json, write_table
from deepgames.lab.store.reopening import require_changeable, require_same_data, with_kept_data
from deepgames.lab.store.results import RACE
from deepgames.lab.train.launch import new_folder
from deepgames.lab.train.loop import OnProgress, stop_on_signal
from deepgames.lab.train.placement import host_barrier, is_writer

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
    if base.config.train.patience:
        raise BadInput("train.patience: a race plays each schedule to its end, so set it to null.")
    entrants = entrants_of(base.config, base.catalogue, base.rounds)
    plan([base])
    for entrant in entrants:
        track.admit(entrant, base.rounds)
    return entrants


def _play(
    folder: Path,
    base: Experiment,
    entrants: list[Entrant],
    track: Track,
    chosen: Mapping[str, list[Setting]],
) -> pd.DataFrame:
    outcomes = [
        outcome_for(entrant, place, folder, chosen.get(entrant.label, []))
        for place, entrant in enumerate(entrants)
    ]
    record = {
        "format": FORMAT,
        "status": "interrupted",
        "plugins": base.catalogue.hashes,
        "data_sha256": base.source.fingerprint,
        "warnings": base.catalogue.warnings,
        "config": base.config.as_dict(),
        "trials": {outcome.entrant.label: outcome.settings for outcome in outcomes},
    }

    def save() -> None:
        if is_writer():
            write_json(folder / RACE, record)

    host_barrier()  # no host may write until every host has read
    stages = Stages(base, track, save)
    try:
        with stop_on_signal() as track.stop_asked, one_lapack_thread():
            stages.play(outcomes)
    except Interrupted:
        results = pd.DataFrame({"player": [entrant.label for entrant in entrants]})
        results.attrs = {"folder": str(folder), "status": "interrupted"}
        return results
    results = scoring.results_table(outcomes, base.rounds)
    said = {
        "status": "finished",
        "method": sentences.method(stages.rules, base.rounds),
        "findings": sentences.findings(results),
        "cautions": sentences.cautions(outcomes, results),
    }
    if is_writer():
        write_table(folder / "race.csv", results)
        write_table(folder / "trials.csv", scoring.trials_table(outcomes))
        write_table(folder / "finals.csv", scoring.finals_table(outcomes))
        write_table(folder / "curves.csv", scoring.curves_table(outcomes, base.rounds))
    record.update(said)
    save()
    results.attrs = {"folder": str(folder), **said}
    return results


def race(
    config: ConfigLike,
    against: str | Sequence[str] | None = None,
    *,
    trials: int | None = None,
    seeds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
    out: str | Path | None = None,
    plugins: Sequence[str | Path] = (),
    on_progress: OnProgress | None = None,
    **objects: Any,
) -> pd.DataFrame:
    """Tune a config's player and its rivals equally, and compare the winners on fresh seeds.

    All get the same number of trials and the same family of schedules, and are judged by validation
    loss. The rate is tuned, and so is any number that the config's `race` section gives a range.
    After Ctrl-C, SIGTERM or a kill, `resume` carries on, and repeats no finished run.

    Args:
        config: a preset's name, a YAML file, or a mapping with the same keys.
        against: the rivals: "adamw", "sgd", "muon", "soap", or any other player that a config can
            name. The first one's final validation loss is the target.
        trials: how many settings each player tries. By default `race.trials`, which is 10.
        seeds: how many fresh seeds each winner is run on. By default `race.seeds`, which is 5.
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
    refuse_existing(out if is_writer() else None)
    with tempfile.TemporaryDirectory() as scratch:
        base = _prepared(config, stage_data(data, changes, Path(scratch)), track)
        entrants = _admitted(base, track)
        with new_folder(out, f"{name_of(config)}-race") as folder:
            keep_data([base], Path(scratch), folder)
            track.follow(base)
            return _play(folder, base, entrants, track, {})


def resume_race(
    folder: Path,
    record: Mapping[str, Any],
    overrides: Mapping[str, Any],
    catalogue: Catalogue,
    on_progress: OnProgress | None,
) -> pd.DataFrame:
    require_changeable(overrides, [*_CHANGEABLE, *(f"race.{name}" for name in _BUDGETS)])
    track, config = Track(catalogue, on_progress), record["config"]
    base = _prepared(config, with_kept_data(folder, config, overrides, catalogue), track)
    for name in _BUDGETS:
        if getattr(base.config.race or RaceConfig(), name) < (before := config["race"][name]):
            raise BadInput(f"race.{name}: the race began with {before}, which can only be raised.")
    require_same_data(base, folder, dict(record))
    return _play(folder, base, _admitted(base, track), track, record["trials"])
