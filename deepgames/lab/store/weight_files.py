"""Weights as safetensors files: a run's export, and its copy of the weights that it starts from."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from deepgames.lab.build.experiment import Experiment
from deepgames.lab.build.origin import Origin, origin_path, read_meaning, read_origin
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.store.checkpoints import choose_checkpoint
from deepgames.lab.store.folder import require_new_file, write_whole


def _as_safetensors(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    # safetensors would write an array's memory as it lies, whatever its strides.
    in_order = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    return safetensors.numpy.save(in_order, metadata)


def export(folder: str | Path, out: str | Path, *, checkpoint: str | int = "last") -> Path:
    """Write a run's weights and batch statistics to a new safetensors file.

    Arrays are named by their paths: `params/Dense_0/kernel` or `batch_stats/BatchNorm_0/mean` for
    Linen, and `linear/kernel` for NNX and Equinox. The weights are those that `predict` uses.

    Args:
        folder: the run folder. Its data, plugins and objects are not needed.
        out: the file to write. One that exists is never overwritten.
        checkpoint: "last"; "best", if the run had `train.keep_best`; or the round of one it kept.

    Returns:
        The path of the file.

    >>> export("first", "first.safetensors").name  # doctest: +SKIP
    'first.safetensors'
    """
    stored, out = choose_checkpoint(Path(folder), checkpoint), Path(out)
    metadata = {"format": "flax", "round": str(stored.progress["rounds"])}
    metadata["meaning"] = json.dumps(read_meaning(str(folder)))
    require_new_file(out)
    write_whole(out, _as_safetensors(stored.weights(), metadata))
    return out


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
            write_whole(path, _as_safetensors(origin.arrays, metadata))
        train.start_from = str(kept[train.start_from])
