"""Experiments on made-up data, and reading run folders to compare them."""

import json

import numpy as np
import orbax.checkpoint as ocp
import pandas as pd

from deepgames.lab.build.experiment import Experiment, prepare
from deepgames.lab.config.catalogue import Catalogue
from deepgames.lab.data.dataset import Dataset
from deepgames.lab.data.source import Source


def experiment_of(config, overrides=None, plugins=(), **objects):
    """What `lab.run` would play, with nothing trained."""
    return prepare(config, overrides or {}, Catalogue(plugins, objects=objects))


def on_arrays(config, x, y, classes):
    known = {"classes": list(range(classes)), "outputs": 1, "shape": x.shape[1:]}
    rows = np.arange(len(x))
    splits = {"train": rows, "validation": rows[:0], "test": rows[:0]}
    data = Dataset(x, y, known["classes"], splits, known)
    return Experiment(config, Source(data, config.data, config.train.batch_size), Catalogue())


def checkpoint_rounds(folder):
    return sorted(int(p.name) for p in folder.glob("checkpoints/*") if p.name.isdecimal())


def stored_state(folder):
    """Every array of the last checkpoint, read without the lab."""
    path = folder / "checkpoints" / str(checkpoint_rounds(folder)[-1]) / "state"
    reader = ocp.PyTreeCheckpointer()
    names = reader.metadata(path.absolute()).item_metadata.tree
    in_numpy = dict.fromkeys(names, ocp.RestoreArgs(np.ndarray))  # whichever devices wrote it
    return reader.restore(path.absolute(), restore_args=in_numpy)


def figures_of(folder):
    summary = json.loads((folder / "summary.json").read_text())
    return {key: value for key, value in summary.items() if not key.endswith("seconds")}


def assert_same_run(folder, expected, *, exactly=True):
    """The same state and rows, seconds apart: to the bit, or else to float32's rounding."""
    close = {"rtol": 1e-4, "atol": 1e-5}
    state, wanted = stored_state(folder), stored_state(expected)
    assert state.keys() == wanted.keys()
    for name, values in wanted.items():
        if exactly:
            assert state[name].tobytes() == values.tobytes(), name
        elif ":excess" in name:  # a sum's rounding error, which means nothing without the sum
            total = name.replace(":excess", ":total")
            sums = [own[total].astype(float) - own[name] for own in (state, wanted)]
            np.testing.assert_allclose(*sums, err_msg=name, **close)
        elif values.dtype.kind == "f":
            np.testing.assert_allclose(state[name], values, err_msg=name, **close)
        else:
            np.testing.assert_array_equal(state[name], values, name)
    for name in ("metrics.csv", "layers.csv", "units.csv"):
        tables = [
            pd.read_csv(at / name, dtype=str if exactly else None).drop(
                columns="seconds", errors="ignore"
            )
            for at in (folder, expected)
        ]
        pd.testing.assert_frame_equal(*tables, obj=name, **close)
    if exactly:
        assert figures_of(folder) == figures_of(expected)
