"""Writing a run's weights as a safetensors file, which plain Flax can load."""

import json
from pathlib import Path

from deepgames.lab.build.origin import read_meaning
from deepgames.lab.store.checkpoints import choose_checkpoint
from deepgames.lab.store.folder import require_new_file, write_whole
from deepgames.lab.store.origins import as_safetensors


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
    write_whole(out, as_safetensors(stored.weights(), metadata))
    return out
