"""`train.shuffle=false`: data in their own order, with nothing taken from the future."""

import numpy as np
import pandas as pd
import pytest

from deepgames import lab
from deepgames.lab import BadInput
from deepgames.lab.store.formatting import at_most
from deepgames.report.reading import read_run
from deepgames.report.run import run_page
from tests.lab.runs import experiment_of

LINEAR = {
    "network": [{"dense": "outputs", "init": "zeros"}],
    "player": {"name": "ogd", "learning_rate": 0.02},
    "train": {"shuffle": False, "epochs": 1, "batch_size": 4},
}


def source_for(path, **keys):
    return experiment_of(LINEAR | {"data": {"path": str(path), **keys}}).source


def played(source, rounds):
    return source.on_host(source.rows(3, 0, rounds).ravel())


def drifting(rows=100):
    rng = np.random.default_rng(0)
    x = 1000 + np.arange(rows) + rng.normal(size=rows)
    kinds = rng.choice(["p", "q"], rows)
    return pd.DataFrame({"kind": kinds, "x": x, "y": np.sin(x / 9) + rng.normal(size=rows) / 9})


def so_far(values):
    return [
        (v - np.mean(values[: i + 1])) / (np.std(values[: i + 1]) or 1)
        for i, v in enumerate(values)
    ]


def test_a_table_is_played_in_order_and_standardised_by_its_past(tmp_path):
    table = drifting()
    table.loc[[0, 10], "x"] = np.nan
    table.to_csv(path := tmp_path / "t.csv", index=False)
    source = source_for(path, target="y")
    splits = [source.splits[name].tolist() for name in ("train", "validation", "test")]
    assert splits == [list(range(72)), list(range(72, 80)), list(range(80, 100))]
    x, y = played(source, 18)
    filled = table["x"].to_numpy()[1:72].copy()
    filled[9] = np.median(filled[:9])
    np.testing.assert_allclose(x[:, 2], [0, *so_far(filled)], atol=1e-5)
    np.testing.assert_allclose(y[:, 0], so_far(table["y"].to_numpy()[:72]), atol=1e-5)
    np.testing.assert_array_equal(x[:, 0], table["kind"][:72] == "p")
    held_out = (table["y"][80:] - table["y"][:72].mean()) / table["y"][:72].std(ddof=0)
    np.testing.assert_allclose(source.on_host(source.splits["test"])[1][:, 0], held_out, 1e-5)


def write_csv(folder, x, y):
    pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv", {"target": "y"}


def write_npz(folder, x, y):
    np.savez(folder / "t.npz", x=x, y=y)
    return folder / "t.npz", {}


def write_npy(folder, x, y):
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
    return folder, {}


def write_sparse(folder, x, y):
    (folder / "t.svm").write_text(
        "".join(f"{c} 1:{a} 2:{b}\n" for (a, b), c in zip(x, y, strict=True))
    )
    return folder / "t.svm", {"sparse": True}


@pytest.mark.parametrize("write", [write_csv, write_npz, write_npy, write_sparse])
def test_later_examples_change_no_earlier_round(write, tmp_path):
    rng, found = np.random.default_rng(0), []
    x, y = rng.normal(size=(100, 2)), rng.normal(size=100)
    for shift in (0, 50):
        later = shift * (np.arange(100) >= 40)
        path, keys = write(tmp_path, x + later[:, None], y + later)
        found.append(played(source_for(path, **keys), 11))
    for plain, shifted in zip(*found, strict=True):
        np.testing.assert_array_equal(plain[:40], shifted[:40])
        assert (plain[40:] != shifted[40:]).all()


def test_a_text_is_played_from_its_first_byte_on(tmp_path):
    (path := tmp_path / "t.txt").write_bytes(text := bytes(range(32, 127)) * 4)
    config = LINEAR | {"data": {"path": str(path), "context": 8}, "network": None}
    source = experiment_of(config, {"model": "transformer"}).source
    assert bytes(played(source, 5)[0].ravel().tolist()) == text[:160]


@pytest.mark.parametrize(("shuffle", "seed"), [(False, 3), (True, None)])
def test_a_seed_for_the_split_goes_with_shuffling(shuffle, seed):
    with pytest.raises(BadInput, match="data.split_seed"):
        experiment_of(LINEAR, {"train.shuffle": shuffle, "data.split_seed": seed})


@pytest.mark.slow
def test_a_stream_is_scored_before_it_is_learnt_and_its_report_follows_it(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 1))
    y = x[:, 0] * np.where(np.arange(240) < 120, 1, -1)
    keys = {"data.scale": False, "data.test": 0, "data.validation": 0}
    keys |= {"certify": {"windows": 2, "switches": 1, "iterations": 5}}
    lab.run(LINEAR, keys | {"train.rounds": 37}, data=(x, y), out=(folder := tmp_path / "r"))
    lab.resume(folder, {"train.rounds": 60})

    w, losses, grads, plays = np.zeros(2), [], [], []
    for inputs, targets in zip(
        np.c_[x, np.ones(240)].reshape(60, 4, 2), y.reshape(60, 4), strict=True
    ):
        losses.append(np.mean((inputs @ w - targets) ** 2))
        grads.append(2 * (inputs @ w - targets) @ inputs / 4)
        plays.append(w)
        w = w - 0.02 * grads[-1]
    reach, halves = np.linalg.norm(plays, axis=1).max(), np.reshape([grads, plays], (2, 2, 30, 2))
    windows = (
        (halves[0] * halves[1]).sum((1, 2)) + reach * np.linalg.norm(halves[0].sum(1), axis=1)
    ) / 30

    said = lab.certify(folder)["sentences"][-1]
    assert f"it is {at_most(windows.mean())}, in dense1. " in said
    assert f"it is {at_most(windows[1])}, in dense1 over rounds 31 to 60." in said
    sections = {section.title: section for section in run_page(read_run(folder)).sections}
    moving = sections["Moving window"]
    assert "the last 2 rounds" in moving.text
    np.testing.assert_allclose(
        moving.charts[0].series[0].y, pd.Series(losses).rolling(2, 1).mean(), 1e-3
    )
    drawn = sections["Regret as the data change"].charts[0].series[1]
    np.testing.assert_allclose([drawn.x, drawn.y], [[0, 30, 30, 60], windows.repeat(2)], 1e-3)
