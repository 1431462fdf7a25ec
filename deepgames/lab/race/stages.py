"""The stages of a race: tuning, the winners on fresh seeds, and their shorter schedules."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from deepgames.lab.build.experiment import Experiment
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.schema import RaceConfig
from deepgames.lab.race.entrants import Entrant
from deepgames.lab.race.search import Setting, Tuner, best_of
from deepgames.lab.race.track import Heat, Track
from deepgames.lab.store.results import Criterion, half_width

Summary = dict[str, Any]


def score(summary: Summary) -> float:
    """The validation loss, or the metric that stands in for it, signed so that lower is better.

    It is infinite for a run that diverged.
    """
    by = Criterion.of(summary)
    value = summary.get(by.column)
    return math.inf if summary["status"] == "diverged" or value is None else by.sign * value


@dataclasses.dataclass
class Outcome:
    """All that one player has done."""

    entrant: Entrant
    folder: Path
    settings: list[Setting]  # of its trials, any that are under way included
    trials: list[Summary] = dataclasses.field(default_factory=list)
    # The winning setting's runs, by their rounds and then by their fresh seeds.
    finals: dict[int, dict[int, Summary]] = dataclasses.field(default_factory=dict)
    timed: list[int] = dataclasses.field(default_factory=list)  # seeds on which all took turns

    @property
    def best(self) -> int | None:
        return best_of([score(trial) for trial in self.trials])

    @property
    def criterion(self) -> Criterion:
        return Criterion.of(self.entrant.config["train"])

    def losses(self, rounds: int) -> np.ndarray:
        """One for each fresh seed."""
        return np.array([*map(score, self.finals.get(rounds, {}).values())] or [math.inf])

    def gaps(self, targets: np.ndarray, end: int = 0) -> dict[int, float]:
        """At each length, how far it ends above `targets`, seed by seed.

        That is the mean, or with an `end` of -1 or 1 that end of the mean's 95% interval.
        """

        def gap(losses: np.ndarray) -> float:
            if not np.isfinite(losses).all():
                return math.inf
            return np.mean(losses - targets) + (end and end * float(half_width(losses - targets)))

        return {rounds: gap(self.losses(rounds)) for rounds in self.finals}

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number:03}"

    def final_folder(self, rounds: int, seed: int) -> Path:
        return self.folder / f"trial-{self.best:03}-rounds-{rounds}-seed-{seed}"


def outcome_for(entrant: Entrant, place: int, folder: Path, settings: list[Setting]) -> Outcome:
    """A number that a stored setting lacks was not tuned, and so had its first value."""
    name = re.sub(r"[^A-Za-z0-9_]+", "-", entrant.label)[:40].strip("-")
    settings = [entrant.start | setting for setting in settings]
    return Outcome(entrant, folder / "players" / f"{place}-{name}", settings)


def crossing(gaps: Mapping[int, float], rounds: int) -> tuple[int, float]:
    """The length nearest to `rounds` that misses a target, and the next, which meets it.

    They are 0 if no length below `rounds` misses, and infinity if none above it meets. Looking
    outwards from `rounds` makes every speed-up agree with the losses at that length.
    """
    missing = [n for n in gaps if gaps[n] > 0]
    meeting = [n for n in gaps if gaps[n] <= 0]
    long = min((n for n in meeting if n >= rounds), default=math.inf)
    short = max((n for n in missing if n < long), default=0)
    return short, min((n for n in meeting if short < n <= long), default=math.inf)


class Stages:
    """Runs that have ended are read and not played, so going through again resumes a race.

    `turns` lists the folders of runs that were played whole, one straight after another, and grows.
    `save` is called before a run is played, and after a turn.
    """

    def __init__(
        self, base: Experiment, track: Track, turns: list[list[str]], save: Callable[[], None]
    ) -> None:
        config, rounds = base.config, base.rounds
        # Each point of a curve is a pass over the validation data, so a short run has few.
        passes = rounds * base.source.batch_size / len(base.source.evaluated["validation"])
        self.log_every = math.ceil(rounds / int(np.clip(passes / 2, 4, 20)))
        self.rules = config.race or RaceConfig()
        self.seed, self.rounds, self.track = config.seed, rounds, track
        self.turns, self.save = turns, save
        is_spread = config.train.shard == "members"
        self.width = self.rules.together or (jax.device_count() if is_spread else 1)
        self.seeds = [(self.seed + 1 + at) % 2**32 for at in range(self.rules.seeds)]
        self.lengths = sorted({max(round(share * rounds), 1) for share in self.rules.lengths})

    def play(self, outcomes: list[Outcome]) -> None:
        runs = sum(self._budget(one) + len(self.seeds) for one in outcomes)
        self.track.expected += runs * self.rounds
        for outcome in outcomes:
            self._tune(outcome)
        winners = [outcome for outcome in outcomes if outcome.best is not None]
        self._take_turns(winners)
        home, *rivals = outcomes
        for rival in rivals:
            for end in (0, -1, 1) if len(self.seeds) > 1 else (0,):
                self._find_length(home, rival, end)
            self._find_length(rival, rival, 0)  # one that overfits needs fewer rounds than it had
            self._find_length(rival, rivals[0], 0)

    def _budget(self, outcome: Outcome) -> int:
        return self.rules.trials if outcome.entrant.ranges else 1

    def _tune(self, outcome: Outcome) -> None:
        entrant, settings, budget = outcome.entrant, outcome.settings, self._budget(outcome)
        width = self.width if budget > 1 else 1

        @functools.cache
        def allows(**setting: float) -> bool:
            try:
                self.track.require_playable(entrant, self.rounds, width, setting)
            except BadInput:
                return False
            return True

        search = Tuner(entrant.ranges, entrant.start, lambda setting: allows(**setting))
        while (first := len(outcome.trials)) < budget:
            stop, losses = min(first + width, budget), list(map(score, outcome.trials))
            while len(settings) < stop and (setting := search.after(settings, losses)) is not None:
                settings.append(setting)
            heats = [
                Heat(setting, self.seed, self.rounds, self.rounds, outcome.trial_folder(at))
                for at, setting in enumerate(settings[first:stop], first)
            ]
            if not heats:
                break
            outcome.trials += self.track.play(entrant, heats, width, self.save)
        if not outcome.trials:  # every setting was refused, so say why the first was
            self.track.require_playable(entrant, self.rounds, width, entrant.start)
        self.track.expected -= (budget - len(outcome.trials)) * self.rounds

    def _rerun(self, outcome: Outcome, rounds: int, seeds: list[int], width: int) -> None:
        setting = outcome.settings[outcome.best or 0]
        log_every = self.log_every if rounds == self.rounds else rounds
        heats = [
            Heat(setting, s, rounds, log_every, outcome.final_folder(rounds, s)) for s in seeds
        ]
        summaries = self.track.play(outcome.entrant, heats, width, self.save)
        outcome.finals.setdefault(rounds, {}).update(zip(seeds, summaries, strict=True))

    def _take_turns(self, winners: list[Outcome]) -> None:
        """Play the fresh seeds so that all meet the same load. At least one is played alone."""
        alone = self.seeds if self.width == 1 else self.seeds[:1]
        for seed in alone:
            folders = [one.final_folder(self.rounds, seed) for one in winners]
            turn = [f"{folder.parent.name}/{folder.name}" for folder in folders]
            is_whole = not any(folder.exists() for folder in folders)
            for one in winners:
                self._rerun(one, self.rounds, [seed], 1)
            if is_whole:
                self.turns.append(turn)
                self.save()
            for one in winners if turn in self.turns else ():
                one.timed.append(seed)
        for one in winners:
            self._rerun(one, self.rounds, self.seeds[len(alone) :], self.width)

    def _find_length(self, outcome: Outcome, rival: Outcome, end: int) -> None:
        """Bisect the lengths, until one that misses a rival's loss is next to one that meets it."""
        targets = rival.losses(self.rounds)
        while outcome.finals and np.isfinite(targets).all():
            short, long = crossing(outcome.gaps(targets, end), self.rounds)
            if not (untried := [rounds for rounds in self.lengths if short < rounds < long]):
                return
            # A player will likely miss its own loss at the very next length.
            rounds = untried[-1 if outcome is rival else len(untried) // 2]
            self.track.expected += rounds * len(self.seeds)
            self._rerun(outcome, rounds, self.seeds, self.width)
