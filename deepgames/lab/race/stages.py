"""The stages of a race: tuning, the winners on fresh seeds, and their shorter schedules."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from deepgames.lab.build.experiment import Experiment
from deepgames.lab.config.schema import RaceConfig
from deepgames.lab.race.entrants import Entrant
from deepgames.lab.race.search import Setting, Tuner, best_of
from deepgames.lab.race.track import Heat, Track

Summary = dict[str, Any]


def validation_loss(summary: Summary) -> float:
    """Infinite for a run that diverged."""
    loss = summary["validation_loss"]
    return math.inf if summary["status"] == "diverged" or loss is None else loss


@dataclasses.dataclass
class Outcome:
    """All that one player has done."""

    entrant: Entrant
    folder: Path
    settings: list[Setting]  # of its trials, any that are under way included
    trials: list[Summary] = dataclasses.field(default_factory=list)
    # The winning setting's runs, by their rounds and then by their fresh seeds.
    finals: dict[int, dict[int, Summary]] = dataclasses.field(default_factory=dict)

    @property
    def best(self) -> int | None:
        return best_of([validation_loss(trial) for trial in self.trials])

    def mean_loss(self, rounds: int) -> float:
        losses = [validation_loss(run) for run in self.finals.get(rounds, {}).values()]
        return float(np.mean(losses)) if losses else math.inf

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number:03}"

    def final_folder(self, rounds: int, seed: int) -> Path:
        return self.folder / f"trial-{self.best:03}-rounds-{rounds}-seed-{seed}"


def outcome_for(entrant: Entrant, place: int, folder: Path, settings: list[Setting]) -> Outcome:
    name = re.sub(r"[^A-Za-z0-9_]+", "-", entrant.label)[:40].strip("-")
    return Outcome(entrant, folder / "players" / f"{place}-{name}", settings)


class Stages:
    """Runs that have ended are read and not played, so going through again resumes a race.

    `on_chosen` is called when trials have been chosen, before they are played.
    """

    def __init__(self, base: Experiment, track: Track, on_chosen: Callable[[], None]) -> None:
        config, rounds = base.config, base.rounds
        # Each point of a curve is a pass over the validation data, so a short run has few.
        passes = rounds * base.source.batch_size / len(base.source.evaluated["validation"])
        self.log_every = math.ceil(rounds / int(np.clip(passes / 2, 4, 20)))
        self.rules = config.race or RaceConfig()
        self.seed, self.rounds, self.track, self.on_chosen = config.seed, rounds, track, on_chosen
        is_spread = config.train.shard == "members"
        self.width = self.rules.together or (jax.device_count() if is_spread else 1)
        self.seeds = [(self.seed + 1 + at) % 2**32 for at in range(self.rules.seeds)]
        self.lengths = sorted({max(round(share * rounds), 1) for share in self.rules.lengths})

    def play(self, outcomes: list[Outcome]) -> None:
        runs = sum(self._budget(one) + len(self.seeds) for one in outcomes)
        self.track.expected = runs * self.rounds
        for outcome in outcomes:
            self._tune(outcome)
        winners = [outcome for outcome in outcomes if outcome.best is not None]
        self._rerun(winners, self.rounds)
        targets = [rival.mean_loss(self.rounds) for rival in outcomes[1:]]
        for outcome in winners:
            # The config's own player is timed against every rival, and the rest against the first.
            for target in filter(math.isfinite, targets if outcome is outcomes[0] else targets[:1]):
                self._shorten(outcome, target)

    def _budget(self, outcome: Outcome) -> int:
        return self.rules.trials if outcome.entrant.ranges else 1

    def _tune(self, outcome: Outcome) -> None:
        entrant, settings, budget = outcome.entrant, outcome.settings, self._budget(outcome)
        is_allowed = functools.partial(self.track.allows, entrant, rounds=self.rounds)
        search = Tuner(entrant.ranges, entrant.start, self.seed, is_allowed)
        width = self.width if budget > 1 else 1
        for first in range(0, budget, width):
            wave = range(first, min(first + width, budget))
            while len(settings) < wave.stop:
                settings.append(search.after(settings, list(map(validation_loss, outcome.trials))))
            self.on_chosen()
            heats = [
                Heat(settings[at], self.seed, self.rounds, self.rounds, outcome.trial_folder(at))
                for at in wave
            ]
            outcome.trials += self.track.play(entrant, heats, width)

    def _rerun(self, outcomes: list[Outcome], rounds: int) -> None:
        """Players take turns, so that all meet the same load. The first seed is played alone."""
        alone = 1 if rounds == self.rounds else 0
        waves = [(self.seeds[:1], 1)] if alone else []
        waves += [
            (self.seeds[at : at + self.width], self.width)
            for at in range(alone, len(self.seeds), self.width)
        ]
        log_every = self.log_every if rounds == self.rounds else rounds
        for seeds, width in waves:
            for one in outcomes:
                setting = one.settings[one.best or 0]
                heats = [
                    Heat(setting, seed, rounds, log_every, one.final_folder(rounds, seed))
                    for seed in seeds
                ]
                summaries = self.track.play(one.entrant, heats, width)
                one.finals.setdefault(rounds, {}).update(zip(seeds, summaries, strict=True))

    def _shorten(self, outcome: Outcome, target: float) -> None:
        """Bisect the lengths, until one that misses the target is next to one that meets it."""
        while True:
            reaching = [rounds for rounds in outcome.finals if outcome.mean_loss(rounds) <= target]
            long = min(reaching, default=math.inf)
            short = max((rounds for rounds in outcome.finals if rounds < long), default=0)
            if not (untried := [rounds for rounds in self.lengths if short < rounds < long]):
                return
            set_it = outcome.mean_loss(self.rounds) == target  # so it will likely miss at once
            rounds = untried[-1 if set_it else len(untried) // 2]
            self.track.expected += rounds * len(self.seeds)
            self._rerun([outcome], rounds)
