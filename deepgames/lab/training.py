"""The training loop."""

from collections.abc import Callable
from typing import Any

from deepgames.lab.engine import CHUNK_ROUNDS, Engine
from deepgames.lab.experiment import PADDING
from deepgames.lab.recorder import Recorder

OnProgress = Callable[[int, int, float], None]  # rounds played, rounds in all, online loss


def train(recorder: Recorder, on_progress: OnProgress | None = None) -> dict[str, Any]:
    """Play a run to its end, or to its last finite state. Returns its summary."""
    experiment, progress = recorder.experiment, recorder.progress
    engine = Engine(experiment)
    state, status = engine.start(), "finished"
    while progress.rounds < experiment.rounds and status == "finished":
        log_at = experiment.next_log(progress.rounds)
        rows = experiment.rows_for(progress.rounds, min(log_at, progress.rounds + CHUNK_ROUNDS))
        state, losses = engine.play(state, rows)
        progress.count(losses, (rows != PADDING).sum(axis=1))
        progress.train_seconds = engine.train_seconds
        if len(losses) < len(rows):
            status = "diverged"
        has_news = progress.examples > progress.logged_examples or not progress.rounds
        if progress.rounds == log_at or (status == "diverged" and has_news):
            recorder.log(engine.standings(state), engine.evaluate(state, "validation"))
        if on_progress:
            on_progress(progress.rounds, experiment.rounds, progress.online_loss)
    scores = {split: engine.evaluate(state, split) for split in experiment.data.rows}
    if experiment.config.train.average:
        averaged = engine.averaged(state)
        scores |= {f"average_{s}": engine.evaluate(averaged, s) for s in ("validation", "test")}
    standings = engine.standings(state)
    progress.compile_seconds = engine.compile_seconds
    recorder.checkpoint(state)
    return recorder.finish(status, standings, scores)
