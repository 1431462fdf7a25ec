"""Opening a run folder as the experiment that made it, and refusing one that has been changed."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deepgames.lab.build.experiment import Experiment, prepare
from deepgames.lab.build.origin import KEPT_ORIGIN
from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.config.flat_keys import changed_rule, flatten
from deepgames.lab.config.loading import ConfigLike, load_config
from deepgames.lab.config.schema import Config
from deepgames.lab.data.meaning import Known
from deepgames.lab.store.checkpoints import Checkpoint
from deepgames.lab.store.folder import FORMAT, MANIFEST, plain, read_summary

KEPT_DATA = ("data.npz", "data.parquet")  # data given from Python, which a folder keeps
# The rest of preprocessing.json is about the file, which may be saved anew in another form.
_APPLIED = ("columns", "classes", "target", "shape", "outputs")


def with_kept_data(
    folder: Path, config: ConfigLike, overrides: Mapping[str, Any], catalogue: Catalogue
) -> dict[str, Any]:
    """`overrides`, with the folder's own copies of data and first weights, wherever it is now."""
    stated = load_config(config, {}, catalogue)
    name, start = Path(stated.data.path or "").name, Path(stated.train.start_from or "").name
    sweep = folder.resolve().parent.parent
    home = sweep if (sweep / MANIFEST).is_file() else folder
    is_kept = name in KEPT_DATA and (home / name).is_file()
    copies = {"data.path": str(home / name)} if is_kept else {}
    if KEPT_ORIGIN.fullmatch(start):
        copies["train.start_from"] = str(home.absolute() / start)
    return copies | dict(overrides)


def reopen(
    folder: Path, overrides: Mapping[str, Any], catalogue: Catalogue, changeable: Sequence[str]
) -> Experiment:
    """A run's experiment. Overrides may touch only keys under those `changeable`."""
    summary = read_summary(folder)
    require_changeable(overrides, changeable)
    config = folder / "config.yaml"
    experiment = prepare(config, with_kept_data(folder, config, overrides, catalogue), catalogue)
    require_same_data(experiment, folder, summary)
    return experiment


def require_changeable(overrides: Mapping[str, Any], changeable: Sequence[str]) -> None:
    for key in overrides:
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in changeable):
            raise BadInput(
                f"{key}: changing it would invalidate the run's state. Start a new run for that. "
                f"Here you can change: {', '.join(changeable)}."
            )


def read_preprocessing(folder: Path) -> Known:
    with blame(folder / "preprocessing.json", OSError, ValueError):
        return json.loads((folder / "preprocessing.json").read_bytes())


def _applied(preprocessing: Known) -> Known:
    return {key: plain(preprocessing.get(key)) for key in _APPLIED}


def preprocessing_hash(preprocessing: Known) -> str:
    return hashlib.sha256(json.dumps(_applied(preprocessing), sort_keys=True).encode()).hexdigest()


def _first_difference(old: Known, new: Known) -> str | None:
    before, now = flatten(_applied(old)), flatten(_applied(new))
    for key in before | now:
        was, value = before.get(key), now.get(key)
        are_floats = isinstance(was, float) and isinstance(value, float)
        # A mean may be rounded differently on another machine.
        if not (math.isclose(was, value, abs_tol=1e-12) if are_floats else was == value):  # type: ignore[arg-type]
            column = before.get((*key[:2], "name")) if key[0] == "columns" else None
            where = ".".join(key) if column is None else f"the {key[2]} of column {column!r}"
            return f"{where} was {was!r}, and is now {value!r}"
    return None


def require_same_data(experiment: Experiment, folder: Path, summary: dict[str, Any]) -> None:
    """Standardising hides a change of units from the data's hash, so compare how that went too."""
    source, difference = experiment.source, None
    if (folder / "preprocessing.json").exists():
        difference = _first_difference(read_preprocessing(folder), source.preprocessing)
    if difference or source.fingerprint != summary.get("data_sha256"):
        misread = (
            " If they are as they were, the release that began the run misread them, as "
            "CHANGELOG.md explains. Then start a new run."
        )
        raise BadInput(
            f"The data have changed since {folder} was trained"
            f"{f': {difference} (see its preprocessing.json)' if difference else ''}. Restore "
            f"them, or point data.path at the original copy."
            f"{misread if summary['format'] < FORMAT else ''}"
        )


def require_unedited(
    checkpoint: Checkpoint, config: Config, rounds: int | None, catalogue: Catalogue
) -> None:
    """Refuse a config, or a preprocessing.json, other than those that made the checkpoint."""
    folder, progress = checkpoint.folder, checkpoint.progress
    if change := changed_rule(progress["rules"], config, rounds, catalogue):
        raise BadInput(
            f"{change[0]} was {change[1]!r} when the checkpoint was made, and would now be "
            f"{change[2]!r}, which invalidates the state. Restore {folder / 'config.yaml'}, or "
            f"start a new run. (A schedule over `rounds` cannot be extended.)"
        )
    if catalogue.first_format == 1:
        catalogue.warn_old_format(
            "It kept no hash of preprocessing.json and no record of the precision of its matrix "
            "products, so neither can be verified for the rounds that it played then."
        )
    kept = progress.get("preprocessing_sha256")
    if kept and (folder / "preprocessing.json").exists():
        if kept != preprocessing_hash(read_preprocessing(folder)):
            raise BadInput(f"{folder / 'preprocessing.json'} has been edited. Restore it.")
