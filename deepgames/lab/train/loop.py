"""The training loop, for one run or for a vmapped group of them."""

import contextlib
import copy
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from deepgames.game.state import GameState
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.train.engine import Engine
from deepgames.lab.train.feeding import CHUNK_ROUNDS
from deepgames.lab.train.placement import device_copy, gathered, host_copy, on_any_host
from deepgames.lab.train.recorder import Progress, Recorder
from deepgames.lab.train.summaries import before_round, first_norms, known_movements

OnProgress = Callable[[int, int, float], None]  # rounds played, rounds in all, online loss
CHUNK_SECONDS = 1.0  # so that the bar moves, and a signal is answered, while rounds are slow


@contextlib.contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM asks for a checkpoint and a stop. A second acts as usual."""
    asked, previous = threading.Event(), dict[int, Any]()

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def ask(*_: object) -> None:
        asked.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        previous.update({n: signal.signal(n, ask) for n in (signal.SIGINT, signal.SIGTERM)})
    try:
        yield asked
    finally:
        restore()


class _Group:
    """Members share a clock. One that is out of step waits, with its state parked on the host.

    That is so of a member that has diverged or stopped early, and of one whose checkpoint is ahead
    of the others'. Its place in the arrays plays on unread, since `vmap` keeps members apart.

    The state is donated as it is played. So at each pause, for a row of metrics or a checkpoint,
    the host takes a copy. Checkpoints are written from that, and a divergence goes back to it.
    """

    def __init__(
        self,
        engine: Engine,
        recorders: dict[int, Recorder],
        stop_asked: threading.Event,
        on_progress: OnProgress | None,
    ) -> None:
        self.engine, self.recorders, self.experiment = engine, recorders, engine.experiment
        self.stop_asked, self.on_progress = stop_asked, on_progress
        self.parked = {i: r.stored for i, r in recorders.items() if r.stored is not None}
        self.diverged: set[int] = set()
        self.clock = min((r.progress.rounds for r in self.unended().values()), default=0)
        self.suspect = range(0)  # rounds in which some member's figures were seen to break
        self.most, self.saved_at = 16, time.monotonic()  # rounds in a chunk; the last checkpoint
        self.must_stop = self.is_due = False
        self.state: GameState = engine.start()
        for recorder in recorders.values():
            recorder.stored, recorder.vmapped_with = None, len(engine.members) - 1
        if fresh := self.playing():
            first = gathered(self.state.params)
            for index, recorder in fresh.items():
                params = engine.member(first, index)
                recorder.progress.first_norms = first_norms(recorder.experiment, params)
        self.kept = host_copy(self.state)

    def unended(self) -> dict[int, Recorder]:
        return {
            i: r for i, r in self.recorders.items() if not (i in self.diverged or r.has_stopped)
        }

    def playing(self) -> dict[int, Recorder]:
        return {i: recorder for i, recorder in self.recorders.items() if i not in self.parked}

    def on_host(self, index: int) -> GameState:
        """A member's state, as a `host_copy`."""
        if index in self.parked:
            return self.parked[index]
        return host_copy(self.engine.pick(self.state, index)) if self.engine.is_group else self.kept

    def discard(self) -> None:
        """Free the devices' memory for another state."""
        for array in jax.tree.leaves(self.state):
            array.delete()

    def unpark(self, members: list[int]) -> None:
        if members:
            if not self.engine.is_group:
                self.discard()
            for index in members:
                state = device_copy(self.parked.pop(index), self.experiment.shapes)
                self.state = self.engine.put(self.state, index, state)
            self.kept = host_copy(self.state)

    def waiting(self) -> dict[int, int]:
        return {i: r.progress.rounds for i, r in self.unended().items() if i in self.parked}

    def advance(self) -> None:
        """Play to the next pause, or else go back to the last one if a member's figures break.

        Going back, it plays up to the chunk that broke, and then halves that until one round is
        left. Rounds played again may be rounded differently, and break elsewhere or not at all.
        So they take the place of the first play, and only a round that breaks alone is blamed.
        """
        self.unpark([index for index, due in self.waiting().items() if due == self.clock])
        first, log_at = self.clock, self.experiment.next_log(self.clock)
        stop = min(log_at, self.experiment.rounds, *self.waiting().values())
        if first < self.suspect.start:
            stop = min(stop, self.suspect.start)
        elif first < self.suspect.stop:
            stop = min(stop, max((first + self.suspect.stop) // 2, first + 1))
        before = {i: copy.deepcopy(r.progress) for i, r in self.playing().items()}
        with self.saved_on_bad_input(first, before):
            broken = self.play(stop)
        if broken and self.clock == first + 1:
            for index in broken:
                self.recorders[index].progress = before[index]
            self.park_as_kept(broken)
            self.diverged |= broken
            self.suspect = range(0)
        elif broken:
            self.go_back(first, before)
            return
        self.share_time()
        with self.saved_on_bad_input(first, before):
            self.log(self.playing() if self.clock == log_at else {}, is_closing=False)
        self.kept = host_copy(self.state)
        if self.clock == log_at:
            self.checkpoint(i for i, r in self.playing().items() if r.is_at_kept_best)
            self.park_stopped()

    @contextlib.contextmanager
    def saved_on_bad_input(self, clock: int, progress: dict[int, Progress]) -> Iterator[None]:
        """Such as a file of data that has changed. The last pause then gets a checkpoint."""
        try:
            yield
        except BadInput:
            if clock and jax.process_count() == 1:  # other hosts may not have met it
                self.go_back(clock, progress)
                self.save()
            raise

    def go_back(self, clock: int, progress: dict[int, Progress]) -> None:
        """To the last pause, which was at `clock`."""
        for index, earlier in progress.items():
            self.recorders[index].progress = earlier
        self.discard()
        self.state, self.clock = device_copy(self.kept, self.experiment.shapes), clock
        self.engine.train_seconds = 0.0  # of rounds that no longer count

    def save(self) -> None:
        """A checkpoint for every member, from which an interrupted run goes on."""
        self.checkpoint(self.recorders)
        self.saved_at = time.monotonic()
        for recorder in self.recorders.values():
            recorder.summarise("interrupted")

    def play(self, stop: int) -> set[int]:
        """Play until `stop`, a signal or a checkpoint. Returns the members whose figures broke."""
        engine, broken = self.engine, set[int]()
        heard_at = time.perf_counter() - engine.compile_seconds

        def on_chunk(losses: np.ndarray, finite: np.ndarray) -> int:
            nonlocal heard_at
            rounds = range(self.clock, self.clock + losses.shape[-1])
            self.clock, sizes = rounds.stop, engine.source.round_sizes(rounds.start, rounds.stop)
            for index, recorder in self.playing().items():
                recorder.progress.count(engine.member(losses, index), sizes, recorder.trail_every)
                if not engine.member(finite, index):
                    self.suspect = self.suspect if broken else rounds
                    broken.add(index)
            if self.on_progress and not broken:
                loss = np.fmin.reduce([r.online_loss for r in self.recorders.values()])
                self.on_progress(self.clock, self.experiment.rounds, loss)
            began, heard_at = heard_at, time.perf_counter() - engine.compile_seconds
            self.confer(len(rounds) / (heard_at - began))
            return 0 if broken or self.must_stop or self.is_due else self.most

        def play_until(end: int) -> None:
            if self.clock < end:
                self.state, *_ = engine.play(self.state, self.clock, end, self.most, on_chunk)

        # The round before a row is played alone and measured, so that no other pays for that.
        is_row = stop in (self.experiment.next_log(self.clock), self.experiment.rounds)
        play_until(stop - 1 if is_row else stop)
        if is_row and self.clock == stop - 1 and not broken:
            before = jax.block_until_ready(host_copy(before_round(self.state)))
            play_until(stop)
            norms = engine.round_norms(self.state, device_copy(before, before))
            for index, recorder in self.playing().items():
                by_layer = engine.member(norms, index).items()
                recorder.progress.round_norms = {name: row.tolist() for name, row in by_layer}
        return broken

    def confer(self, pace: float) -> None:
        """Decide what hosts must decide alike, though their clocks and their signals differ."""
        self.most = int(np.clip(CHUNK_SECONDS * pace, 1, min(4 * self.most, CHUNK_ROUNDS)))
        if jax.process_count() > 1:
            self.most = int(multihost_utils.broadcast_one_to_all(np.int32(self.most)))
        is_due = time.monotonic() - self.saved_at >= self.experiment.config.train.checkpoint_seconds
        savings = [r.saving for r in self.recorders.values() if r.saving]
        is_writing = not all(saving.is_written() for saving in savings)
        flags = on_any_host(self.stop_asked.is_set(), is_due, is_writing)
        self.must_stop, self.is_due, is_writing = flags
        if savings and not is_writing:
            self.settle()

    def share_time(self) -> None:
        """A member's seconds are its equal share of its group's."""
        compiling, training = self.engine.hand_over_seconds()
        for recorder in self.playing().values():
            recorder.progress.compile_seconds += compiling / len(self.engine.members)
            recorder.progress.train_seconds += training / len(self.engine.members)

    def log(self, recorders: dict[int, Recorder], *, is_closing: bool) -> None:
        if not recorders:
            return
        engine, standings = self.engine, self.engine.standings(self.state)
        judged = engine.evaluated(self.state)
        scores = {"validation": engine.evaluate(judged, "validation")}
        for index, recorder in recorders.items():
            own_standings, validation = engine.member((standings, scores["validation"]), index)
            recorder.log(own_standings, validation)
            recorder.compare(validation, is_closing=is_closing)
            if recorder.is_at_kept_best:
                if "test" not in scores:
                    scores["test"] = engine.evaluate(judged, "test")
                recorder.score_best(engine.member(scores, index))

    def park_as_kept(self, members: set[int]) -> None:
        """Park members as they were at the last pause."""
        if not self.engine.is_group:
            self.parked[0] = self.kept
            return
        after = host_copy(self.state)
        self.discard()
        self.state = device_copy(self.kept, self.experiment.shapes)
        self.parked |= {index: self.on_host(index) for index in sorted(members)}
        self.discard()
        self.state = device_copy(after, self.experiment.shapes)

    def park_stopped(self) -> None:
        stopped = [index for index, recorder in self.playing().items() if recorder.has_stopped]
        if self.unended():  # or nobody plays on, and the state can stay as it is
            self.parked |= {index: self.on_host(index) for index in stopped}

    def checkpoint(self, members: Iterable[int]) -> None:
        for index in members:
            self.settle()  # one at a time, or copies would pile up behind a slow disk
            self.recorders[index].checkpoint(self.on_host(index))

    def settle(self) -> None:
        for recorder in self.recorders.values():
            recorder.settle()

    def finish(self) -> None:
        engine = self.engine
        self.unpark(list(self.parked))
        # Before the closing row, which a longer run would not have, so that extending drops it.
        self.checkpoint(self.recorders)
        closing = {i: r for i, r in self.recorders.items() if r.progress.has_unlogged}
        self.log(closing, is_closing=True)
        judged = engine.evaluated(self.state)
        scores = {split: engine.evaluate(judged, split) for split in engine.source.splits}
        if self.experiment.config.train.average and not self.experiment.config.teams:
            averaged = engine.averaged(self.state)
            scores |= {f"average_{s}": engine.evaluate(averaged, s) for s in ("validation", "test")}
        found, last = (engine.standings(self.state), scores), gathered(self.kept.params)
        self.discard()
        first = gathered(engine.start().params)  # drawn again, so that no state keeps a copy
        self.share_time()
        for index, recorder in self.recorders.items():
            status = "diverged" if index in self.diverged else "finished"
            (standings, own_scores), began, ended = engine.member((found, first, last), index)
            norms = recorder.progress.first_norms
            moved = known_movements(recorder.experiment, began, ended, norms)
            recorder.finish(status, standings, own_scores, ended, moved)


def train(
    engine: Engine,
    recorders: dict[int, Recorder],
    stop_asked: threading.Event,
    on_progress: OnProgress | None = None,
) -> bool:
    """Play the members that have a recorder to their ends. False if a signal cut that short."""
    group = _Group(engine, recorders, stop_asked, on_progress)
    try:
        while group.clock < engine.experiment.rounds and group.unended() and not group.must_stop:
            group.advance()
            if group.must_stop or group.is_due:
                group.save()
        if not group.must_stop:
            group.finish()
    except BaseException:
        if jax.process_count() == 1:  # other hosts may never come to agree on a checkpoint
            group.settle()
        raise
    group.settle()
    return not group.must_stop
