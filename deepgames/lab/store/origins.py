"""Starting from another run's folder, and the copy of its first weights that a folder keeps."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from deepgames.lab.build.experiment import Experiment
from deepgames.lab.build.origin import Origin, origin_path, read_meaning, read_origin
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.store.checkpoints import choose_checkpoint
from deepgames.lab.store.folder import write_whole


def as_safetensors(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    # safetensors would write an array's memory as it lies, whatever its strides.
    in_order = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    return safetensors.numpy.save(in_order, metadata)


def _file_or_run(text: str) -> Origin:
    if not (path := origin_path(text)).is_dir():
        return read_origin(text)
    try:
        stored = choose_checkpoint(path, "last")
    except BadInput as error:
        raise BadInput(f"train.start_from: {error}") from error
    place = f"{path} at round {stored.progress['rounds']}"
    return Origin(stored.weights(), place, read_meaning(text))


def load_origins(experiments: Sequence[Experiment]) -> None:
    """Read each origin once. An experiment can read a file for itself, but not a run folder."""
    read: dict[str, Origin] = {}
    for experiment in experiments:
        if (text := experiment.config.train.start_from) is not None:
            if text not in read:
                read[text] = _file_or_run(text)
            experiment.origin = read[text]


def keep_origins(experiments: Sequence[Experiment], folder: Path) -> None:
    """Copy the origins into a new folder, and point the configs at the copies."""
    kept: dict[str | None, Path] = {}
    for experiment in experiments:
        train, origin = experiment.config.train, experiment.origin
        if origin is None:
            continue
        if train.start_from not in kept:
            kept[train.start_from] = path = folder.absolute() / origin.kept_name()
            place = origin.place.encode(errors="replace").decode()
            metadata = {"origin": place, "meaning": json.dumps(origin.meaning)}
            write_whole(path, as_safetensors(origin.arrays, metadata))
        train.start_from = str(kept[train.start_from])
