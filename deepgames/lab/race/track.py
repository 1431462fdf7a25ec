"""Playing a race's runs. Those of one player share a compilation, whatever their seed or length."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deepgames.game.rules import players_in
from deepgames.game.state import GameState
from deepgames.lab.build.experiment import Experiment, prepare
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import ALL_ROUNDS, Catalogue
from deepgames.lab.config.flat_keys import Key, changed_rule, fixed_rules, flatten
from deepgames.lab.config.loading import load_config
from deepgames.lab.race.entrants import RATE, Entrant
from deepgames.lab.race.search import Setting, rounded
from deepgames.lab.runs import plan, require_trainable
from deepgames.lab.store.folder import read_summary
from deepgames.lab.train.engine import Engine
from deepgames.lab.train.feeding import feed_for
from deepgames.lab.train.grouping import Family, fitted
from deepgames.lab.train.launch import recover
from deepgames.lab.train.loop import OnProgress, train
from deepgames.lab.train.placement import host_barrier, on_any_host

_NOT_COMPILED = {("seed",), ("train", "rounds"), ("train", "log_every"), ("data", "path")}
_FILES = [("data", "path"), ("train", "start_from")]


class Interrupted(Exception):
    """A signal has stopped the race, and the run that was under way has a checkpoint."""


class Heat(NamedTuple):
    """One run of a player."""

    setting: Setting
    seed: int
    rounds: int
    log_every: int
    folder: Path


class Track:
    def __init__(self, catalogue: Catalogue, on_progress: OnProgress | None) -> None:
        self.catalogue, self.on_progress = catalogue, on_progress
        self.stop_asked = threading.Event()
        self._changes: Mapping[str, Any] = {}  # overrides for every run
        self.played, self.expected = 0, 0  # rounds, for the progress bar
        self.loaded, self._traced = dict[str, Any](), dict[str, list[Key]]()
        self._engines: dict[tuple[str, int], Engine] = {}
        self._last: Engine | None = None

    def follow(self, base: Experiment) -> None:
        """From here on, runs read the files that `base` does: maybe the folder's own copies."""
        keys = flatten(base.config.as_dict())
        self._changes = {".".join(key): keys[key] for key in _FILES if key in keys}

    def experiment(self, entrant: Entrant, overrides: Mapping[str, Any]) -> Experiment:
        return prepare(entrant.config, {**self._changes, **overrides}, self.catalogue, self.loaded)

    def require_playable(self, entrant: Entrant, rounds: int, width: int, setting: Setting) -> None:
        """The config, the player and the memory must all let a trial be played."""
        experiment = self.experiment(entrant, entrant.overrides(setting, rounds))
        if engine := self._engines.get((self._structure(entrant, experiment), width)):
            with blame("player", Exception):  # making it checks its arguments
                players_in(experiment.game, engine.experiment.shapes)
        else:
            _start(experiment)
            require_trainable(experiment)
            self._engine(entrant, [experiment], width)

    def _plan_ends(self, entrant: Entrant, rounds: int) -> list[Key]:
        low, high = (
            entrant.overrides(
                {
                    key: rounded(interval, getattr(interval, end))
                    for key, interval in entrant.ranges.items()
                },
                rounds,
            )
            for end in ("low", "high")
        )
        high |= dict.fromkeys(entrant.length_keys, rounds + 1)
        ends = [self.experiment(entrant, low), self.experiment(entrant, high)]
        traced = plan(ends)[0].traced
        _start(ends[1])
        return traced

    def admit(self, entrant: Entrant, rounds: int) -> None:
        """Refuse a player that fails at either end of its ranges, and see what can be traced."""
        try:
            if entrant.identity not in self._traced:
                self._traced[entrant.identity] = self._plan_ends(entrant, rounds)
        except BadInput as fault:
            raise BadInput(self._explained(entrant, rounds, str(fault))) from fault

    def _explained(self, entrant: Entrant, rounds: int, fault: str) -> str:
        def plays(overrides: Mapping[str, Any]) -> bool:
            try:
                plan([self.experiment(entrant, overrides)])
            except BadInput:
                return False
            return True

        if plays(entrant.overrides({}, rounds)):
            return f"{entrant.key}.ranges: {entrant.label} fails at an end of a range. {fault}"
        if entrant.is_scheduled and plays({RATE: entrant.start.get(RATE, 0.01)}):
            return (
                f"{entrant.label} takes a number as its learning_rate, but a race gives every "
                f"player a schedule. Apply the rate with optax.scale_by_learning_rate, or "
                f"give all players constant rates with race.schedule=null.\n{fault}"
            )
        is_own = entrant.key == "race" or not fault.startswith(("player", "within"))
        return fault if is_own else f"{entrant.key}.{fault}"

    def _structure(self, entrant: Entrant, experiment: Experiment) -> str:
        free = _NOT_COMPILED | set(self._traced[entrant.identity])
        kept = [
            (key, experiment.rounds if value == ALL_ROUNDS else value)
            for key, value in flatten(experiment.config.as_dict()).items()
            if key not in free
        ]
        return repr((entrant.label, experiment.source.fingerprint, sorted(free), sorted(kept)))

    def _engine(self, entrant: Entrant, members: list[Experiment], width: int) -> Engine:
        """An engine for up to `width` runs at once. It has fewer places if memory is short."""
        key = self._structure(entrant, members[0]), width
        if key not in self._engines:
            family = Family(self._traced[entrant.identity], [0] * width)
            self._engines[key] = fitted(family, members)[0]
        engine = self._engines[key]
        if self._last is not None and self._last is not engine:  # so that its data leave the device
            self._last.feed = feed_for(self._last.members, self._last.placement)
        self._last = engine
        return engine

    def play(
        self, entrant: Entrant, heats: Sequence[Heat], width: int, on_start: Callable[[], None]
    ) -> list[dict[str, Any]]:
        """The summaries of runs of one length, of which `width` are played at once under `vmap`.

        Those that have ended are only read. `on_start` is called if any has not.
        """
        summaries = {heat.folder: _if_ended(heat.folder) for heat in heats}
        host_barrier()  # no host may write until every host has read
        alike: dict[str, dict[Path, Experiment]] = {}
        for heat in heats:
            changes = {"seed": heat.seed, "train.log_every": heat.log_every}
            one = self.experiment(entrant, entrant.overrides(heat.setting, heat.rounds) | changes)
            if summaries[heat.folder]:
                _require_played_as(one, heat.folder)
                self.played += heat.rounds
            else:
                alike.setdefault(self._structure(entrant, one), {})[heat.folder] = one
        if alike:
            on_start()
        for waiting in alike.values():
            engine = self._engine(entrant, list(waiting.values()), width)
            while waiting:
                group = {at: waiting.pop(at) for at in list(waiting)[: len(engine.members)]}
                summaries |= self._train(engine, group)
        return list(summaries.values())

    def _train(self, engine: Engine, group: dict[Path, Experiment]) -> dict[Path, dict[str, Any]]:
        members = list(group.values())
        for member in members:
            member.shapes = engine.experiment.shapes  # they are alike, and tracing is slow
        recorders = list(map(recover, members, group))
        if any(on_any_host(self.stop_asked.is_set())):
            raise Interrupted
        for recorder in recorders:
            recorder.begin()
        engine.experiment = members[0]  # which says how long they play
        engine.take_up(members + members[-1:] * (len(engine.members) - len(members)))
        engine.feed.piece(0, 1)  # so that moving the data is not timed

        def advance(at: int, _: int, loss: float) -> None:
            if self.on_progress:
                done = self.played + at * len(members)
                self.on_progress(done, max(self.expected, done), loss)

        if not train(engine, dict(enumerate(recorders)), self.stop_asked, advance):
            raise Interrupted
        self.played += len(members) * members[0].rounds
        return {recorder.folder: recorder.summary for recorder in recorders}


def _start(experiment: Experiment) -> GameState:
    """Building the state's shapes builds the player, which checks its arguments."""
    with blame("player", Exception):
        return experiment.shapes


def _require_played_as(experiment: Experiment, folder: Path) -> None:
    """Runs of different configs must never be pooled."""
    catalogue, rounds = experiment.catalogue, experiment.rounds
    played = fixed_rules(load_config(folder / "config.yaml", {}, catalogue), rounds)
    if change := changed_rule(played, experiment.config, rounds, catalogue):
        raise BadInput(
            f"{folder} was played with {change[0]}={change[1]!r}, but the race now asks for "
            f"{change[2]!r}. Restore any file that was edited, or start a new race."
        )


def _if_ended(folder: Path) -> dict[str, Any]:
    summary = read_summary(folder) if (folder / "summary.json").is_file() else {}
    return {} if summary.get("status") == "interrupted" else summary
