"""Training on data from Python, and applying the run to new rows."""

import io
import os
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from deepgames import errors, lab
from deepgames.cli.main import app, predict

CONFIG = {
    "network": [{"dense": "outputs"}],
    "player": {"name": "ogd", "learning_rate": 0.2},
    "train": {"rounds": 200, "batch_size": 8, "log_every": 200},
}
SIZE = np.linspace(100, 200, 45).round(2)
PETS = pd.DataFrame({"size": SIZE, "colour": ["red", "green", "blue"] * 15})
LABELS = np.where(SIZE > 150, "dog", "=cat")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return lab.run(CONFIG, data=(PETS, LABELS), out=tmp_path_factory.mktemp("pets"))


@pytest.fixture(scope="module")
def trained(run):
    return lab.load(run.folder)


@pytest.mark.slow
def test_predictions_repeat_the_runs_own_test_figures(run, trained):
    kept = trained.config.data
    assert kept.path == str(run.folder / "data.parquet")
    rows = lab.load_data(path=kept.path, target=kept.target).rows["test"]
    found, truth = trained.predict(PETS.iloc[rows]), LABELS[rows]
    chance = np.where(truth == "dog", found["p(dog)"], found["p(=cat)"])
    assert -np.log(chance).mean() == pytest.approx(run.summary["test_loss"], rel=1e-5)
    assert np.mean(found["prediction"] != truth) == run.summary["test_error"] < 0.2


@pytest.mark.parametrize(
    "text",
    [
        PETS.to_csv(index=False),
        PETS.assign(note="x")[["colour", "note", "size"]].to_csv(index=False),
        "New pets\n" + PETS.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
        PETS.to_csv(index=False, header=False),
    ],
    ids=["clean", "reordered", "spreadsheet", "no header"],
)
def test_a_file_gives_what_a_frame_does(text, trained, tmp_path):
    (tmp_path / "new.csv").write_bytes(text.encode())
    pd.testing.assert_frame_equal(trained.predict(tmp_path / "new.csv"), trained.predict(PETS))


def test_gaps_and_new_categories_are_filled_and_reported(trained):
    found = trained.predict(pd.DataFrame({"size": [None, 190], "colour": ["red", "pink"]}))
    assert found["prediction"][1] == "dog"
    assert "size: 1 missing" in found.attrs["notes"][0]
    assert "colour: 1 value(s) not seen" in found.attrs["notes"][1]


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (PETS[["size"]], {}, "lacks the column.*colour"),
        (PETS.assign(size="big"), {}, "'size' has 'big'"),
        (PETS[:0], {}, "no rows"),
        (PETS, {"scale": False}, "data.scale"),
        ("absent.csv", {}, "absent.csv"),
    ],
)
def test_unfit_rows_are_refused(rows, keys, message, trained):
    with pytest.raises(lab.BadInput, match=message):
        trained.predict(rows, **keys)


def test_the_command_writes_csv_and_overwrites_nothing(run, tmp_path):
    (tmp_path / "new.csv").write_text("size,colour\n101,red\n")
    words = ["predict", str(run.folder), str(tmp_path / "new.csv")]
    printed = CliRunner().invoke(app, words, catch_exceptions=False)
    assert pd.read_csv(io.StringIO(printed.stdout))["prediction"].tolist() == ["'=cat"]
    words += ["--out", str(tmp_path / "out.csv")]
    assert [CliRunner().invoke(app, words).exit_code for _ in range(2)] == [0, 2]
    assert (tmp_path / "out.csv").read_text() == printed.stdout


def test_regression_on_a_frame_predicts_in_the_targets_units(tmp_path):
    table = PETS[["size"]].assign(price=3 * SIZE + 1000)
    trained = lab.load(lab.run(CONFIG, {"data.target": "price"}, data=table, out=tmp_path).folder)
    np.testing.assert_allclose(trained.predict(SIZE[:, None])["prediction"], table["price"], 1e-5)
    (path := tmp_path / "new.csv").write_text("size\n120,5\n130,5\n")  # not two columns
    with pytest.raises(lab.BadInput, match="data.separator"):
        trained.predict(path)
    np.testing.assert_allclose(
        trained.predict(path, separator=";")["prediction"], [1361.5, 1391.5], 1e-5
    )


@pytest.mark.slow
def test_an_autoencoder_of_byte_images_reconstructs_them_scaled(tmp_path):
    images = np.random.RandomState(0).randint(256, size=(40, 2, 2)).astype(np.uint8)
    run = lab.run(CONFIG, {"data.task": "autoencoding"}, data=(images, None), out=tmp_path)
    trained = lab.load(run.folder)
    tested = images[
        lab.load_data(path=str(tmp_path / "data.npz"), task="autoencoding").rows["test"]
    ]
    losses = errors.squared(trained.predict(tested).to_numpy(), tested.reshape(-1, 4) / 255)
    assert losses.mean() == pytest.approx(run.summary["test_loss"], rel=1e-4)
    with pytest.raises(lab.BadInput, match="trained on bytes"):
        trained.predict(images.astype(float))


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    ["size,colour\n,\n101,red\n,\n199,red\n,\n", ",\n101,red\n,\n199,red\n,\n"],
    ids=["header", "no header"],
)
def test_a_row_of_empty_cells_has_a_prediction_of_its_own(text, trained, tmp_path):
    (tmp_path / "new.csv").write_text(text)
    rows = pd.DataFrame(
        {"size": [None, 101, None, 199, None], "colour": [None, "red"] * 2 + [None]}
    )
    pd.testing.assert_frame_equal(trained.predict(tmp_path / "new.csv"), trained.predict(rows))


@pytest.mark.slow
def test_a_reader_that_stops_early_causes_no_error(run, tmp_path, monkeypatch, capsys):
    PETS.to_csv(tmp_path / "new.csv", index=False)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        predict(run.folder, tmp_path / "new.csv")
    assert "Error" not in capsys.readouterr().err
