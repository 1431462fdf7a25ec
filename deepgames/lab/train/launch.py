"""Launching runs, from the start or from their checkpoints, and playing them to their ends."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from deepgames._xla.batching import one_lapack_thread
from deepgames.lab.build.experiment import Experiment
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.store.checkpoints import read_checkpoint
from deepgames.lab.store.folder import create_folder, read_summary, refuse_existing, sole_writer
from deepgames.lab.store.reopening import require_same_data, require_unedited
from deepgames.lab.train.grouping import Family, fitted
from deepgames.lab.train.loop import OnProgress, stop_on_signal, train
from deepgames.lab.train.placement import (
    Placement,
    first_hosts,
    host_barrier,
    host_copy,
    is_shared,
    is_writer,
    require_one_data_set,
)
from deepgames.lab.train.recorder import Progress, Recorder


@contextlib.contextmanager
def new_folder(out: Path | None, name: str) -> Iterator[Path]:
    """If the run is refused before it begins, what was made for it is taken away again."""
    was_there = out is not None and out.exists()
    folder = create_folder(out, name) if is_writer() else out or Path("runs")
    if out is None:
        folder = Path(first_hosts(str(folder)))
    with held(folder):
        if is_writer():
            refuse_existing(folder)  # again, now that nobody else can be starting in it
        try:
            yield folder
        except BadInput:
            if is_writer() and not any(folder.rglob("summary.json")):
                for made in folder.iterdir():
                    (shutil.rmtree if made.is_dir() else os.unlink)(made)
                if not was_there:
                    folder.rmdir()
            raise


def held(folder: Path) -> contextlib.AbstractContextManager[None]:
    return sole_writer(folder) if is_writer() else contextlib.nullcontext()


def recover(experiment: Experiment, folder: Path) -> Recorder:
    """A recorder at the folder's last checkpoint. If the run has ended, it has its summary."""
    recorder = Recorder(experiment, folder)
    if not (folder / "summary.json").exists() and not (folder / "checkpoints").exists():
        return recorder  # it was killed as it began
    summary = read_summary(folder)
    require_same_data(experiment, folder, summary)
    if (stored := read_checkpoint(folder)) is None:
        if summary["status"] != "interrupted":
            raise BadInput(f"{folder} has ended, but its checkpoints are gone, so it cannot go on.")
        return recorder
    require_unedited(stored, experiment.config, experiment.rounds, experiment.catalogue)
    progress = Progress(**stored.progress)
    if experiment.rounds < progress.rounds:
        raise BadInput(
            f"train.epochs or train.rounds: that is {experiment.rounds:,} rounds, but the run has "
            f"played {progress.rounds:,}. It can only be made longer."
        )
    for name, size in progress.log_sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < size:
            raise BadInput(f"{folder / name} has lost rows since the checkpoint. Restore it.")
    recorder.progress = progress
    is_complete = summary["rounds"] == experiment.rounds or recorder.has_stopped
    if (summary["status"] == "finished" and is_complete) or summary["status"] == "diverged":
        recorder.summary = summary
    else:
        shapes, placement = experiment.shapes, Placement(experiment.config.train.shard)
        like = placement.placed(shapes, placement.of_state(shapes, False))
        recorder.stored = host_copy(stored.state(like))
    return recorder


def _share_writing(recorders: Sequence[Recorder]) -> None:
    if not recorders or jax.process_count() == 1:
        return
    is_one_folder = is_shared(recorders[0].folder)
    for recorder in recorders:
        recorder.is_shared = is_one_folder
    if not is_one_folder and is_writer():
        recorders[0].experiment.catalogue.warn(
            "The hosts do not share the run folder, so each checkpoint is gathered whole, and the "
            "first host writes it. For each to write its share, put --out on a shared file system."
        )


def play_all(
    recorders: Sequence[Recorder], planned: Sequence[Family], on_progress: OnProgress | None
) -> None:
    """Play each recorder that has no summary yet, until all have ended or a signal comes."""
    unfinished = {index for index, recorder in enumerate(recorders) if not recorder.summary}
    host_barrier()  # no host may write until every host has read
    total, done = sum(recorders[index].experiment.rounds for index in unfinished), 0
    experiments = [recorder.experiment for recorder in recorders]
    if jax.process_count() > 1:
        require_one_data_set("".join(one.source.fingerprint for one in experiments))
    ready = [fitted(family, experiments) for family in planned if unfinished & {*family.members}]
    with stop_on_signal() as stop_asked, one_lapack_thread():
        for index in sorted(unfinished):
            recorders[index].begin()
        _share_writing([recorders[index] for index in sorted(unfinished)])
        while ready:
            engine, groups = ready.pop(0)  # so that each family's data leave the device after it
            for group in groups:
                playing = {group.index(i): recorders[i] for i in group if i in unfinished}
                if not playing:
                    continue
                members = [experiments[index] for index in group]
                engine.take_up(members)

                def advance(
                    at: int, _: int, loss: float, before: int = done, size: int = len(playing)
                ) -> None:
                    if on_progress:
                        on_progress(before + at * size, total, loss)

                if not train(engine, playing, stop_asked, advance):
                    return
                done += len(playing) * members[0].rounds
