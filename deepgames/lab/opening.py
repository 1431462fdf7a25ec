"""Opening a config or a run folder as an experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deepgames.lab.catalogue import Catalogue
from deepgames.lab.config import Source, load_config
from deepgames.lab.data.load import load_data
from deepgames.lab.experiment import Experiment
from deepgames.lab.folder import read_summary
from deepgames.lab.problems import BadInput


def prepare(source: Source, overrides: Mapping[str, Any], catalogue: Catalogue) -> Experiment:
    config = load_config(source, overrides, catalogue)
    data, section = load_data(config.data)
    return Experiment(config.model_copy(update={"data": section}), data, catalogue)


def reopen(
    folder: Path, overrides: Mapping[str, Any], plugins: Sequence[Any], changeable: Sequence[str]
) -> tuple[Experiment, dict[str, Any]]:
    """A run's experiment and summary. Overrides may touch only keys under those `changeable`."""
    summary = read_summary(folder)
    for key in overrides:
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in changeable):
            raise BadInput(
                f"{key}: changing it would invalidate the run's state. Start a new run for that. "
                f"Here you can change: {', '.join(changeable)}."
            )
    experiment = prepare(folder / "config.yaml", overrides, Catalogue(plugins))
    if experiment.data.fingerprint != summary.get("data_sha256"):
        raise BadInput(
            f"The data have changed since {folder} was trained. Restore them, or point data.path "
            f"at the original copy."
        )
    return experiment, summary
