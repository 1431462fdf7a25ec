"""A table as people save it reads as the clean one does, or is refused by cause and key."""

import numpy as np
import pandas as pd
import pytest

from deepgames.lab import BadInput, load_data

LENGTHS = [round(0.37 * i - 3.2, 2) for i in range(30)]
ROWS = [
    f"{length},{40 * i},{['red', 'dark green', 'blé'][i % 3]},{['cat', 'dog'][i % 2]}"
    for i, length in enumerate(LENGTHS)
]
HEADER = "length,count,colour,label\n"
BODY = "\n".join(ROWS) + "\n"
CLEAN = HEADER + BODY


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **keys):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_data(path=str(path), **{"target": "label"} | keys)

    return read


def notes(data):
    return " ".join(data.preprocessing["notes"])


def test_a_clean_table_is_standardised_on_its_training_rows_and_one_hot(read):
    data = read(CLEAN)
    numbers = np.c_[LENGTHS, 40 * np.arange(30)]
    train = numbers[data.rows["train"]]
    np.testing.assert_allclose(data.x[:, :2], (numbers - train.mean(0)) / train.std(0), atol=1e-6)
    assert data.x[:3, 2:].tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]
    assert (data.classes, data.y.tolist()) == (["cat", "dog"], [0, 1] * 15)
    assert "2 number column(s), standardised, and 1 of categories" in notes(data)


SAME = {
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {"name": "table.tsv"}),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), {}),
    "CRLF": (CLEAN.replace("\n", "\r\n"), {}),
    "byte-order mark": (CLEAN.encode("utf-8-sig"), {}),
    "blank rows": ("\n" + CLEAN.replace("dog\n", "dog\n\n,,,\n"), {}),
    "title": ("Pets, spring survey\n\n" + CLEAN, {}),
    "padded title": ("Pets,,,\n" + CLEAN, {}),
    "title, target by place": ("Pets\n" + CLEAN, {"target": -1}),
    "no header": (BODY, {"target": 3}),
    "title and no header": ("Pets\n" + BODY, {"target": -1}),
    "spaces": (CLEAN.replace(",", " , "), {}),
    "trailing separators": (CLEAN.replace("\n", ",\n"), {}),
    "row labels": ("," + HEADER + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS)), {}),
    "a decomposed accent": (CLEAN.replace("é", "e\u0301", 1), {}),
    "cp1252, stated": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "thousands, stated": (CLEAN.replace(",1040,", ',"1,040",'), {"decimal": "."}),
    "all at once": (
        ("Pets\n\n" + CLEAN.replace(",", ";").replace(".", ","))
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
        {},
    ),
}


@pytest.mark.parametrize("way", SAME)
def test_a_way_of_saving_gives_the_clean_arrays(way, read):
    content, keys = SAME[way]
    assert read(content, **keys).fingerprint == read(CLEAN).fingerprint


IDS = "id," + HEADER + "".join(f"pet-number-{i},{row}\n" for i, row in enumerate(ROWS))
REFUSED = {
    "stray cell": (CLEAN.replace(",80,", ",eighty,"), {}, "line 4.*'count'.*eighty.*data.missing"),
    "stray first cell": (CLEAN.replace("-3.2,", "x,"), {}, "line 2.*'length'.*data.missing"),
    "units": (CLEAN.replace("0,red", "0 kg,red"), {}, "'0 kg'.*data.categorical"),
    "thousands": (CLEAN.replace(",1040,", ',"1,040",'), {}, "'1,040'.*data.decimal"),
    "doubtful mark": ("a;label\n1,200;x\n3,400;y\n", {}, "thousands or a decimal.*data.decimal"),
    "cp1252": (CLEAN.encode("cp1252"), {}, "data.encoding"),
    "ragged": (CLEAN.replace(",80,", ",80,1,"), {}, "line 4 has 5 cells.*data.separator"),
    "open quote": (CLEAN.replace(",80,", ',"80,'), {}, "quotes"),
    "header twice": (CLEAN + CLEAN, {}, "line 32.*'length'"),
    "total": (CLEAN + "Total,17400,,\n", {}, "line 32 looks like a total"),
    "case": (CLEAN.replace("cat", "Cat", 1), {}, "only in case.*data.categorical"),
    "full stop": (CLEAN + "1,1,red,cat.\n", {}, "line 32.*'cat.'.*data.categorical"),
    "numbers as names": ("2023,2024,colour,label\n" + BODY, {"target": -1}, "data.header"),
    "identifiers": (IDS, {}, "'id' has 30 different texts.*data.ignore"),
    "infinity": (CLEAN.replace(",80,", ",inf,"), {}, "line 4.*'inf'"),
    "twin names": (CLEAN.replace("count", "length"), {}, "two columns are named 'length'"),
    "misspelt target": (CLEAN, {"target": "lable"}, "data.target.*Did you mean 'label'"),
    "no target": (CLEAN, {"target": None}, "data.target.*'length'"),
    "text regression": (CLEAN, {"task": "regression"}, "regression needs numbers"),
    "header only": (HEADER, {}, "no example"),
    "empty": ("", {}, "no table"),
    "spreadsheet": (b"PK", {"name": "table.xlsx"}, "save it as CSV"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_doubtful_table_is_refused_with_its_cause(fault, read):
    content, keys, message = REFUSED[fault]
    with pytest.raises(BadInput, match=message):
        read(content, **keys)


def test_the_keys_that_messages_name_settle_the_doubt(read):
    clean = read(CLEAN).fingerprint
    assert read(IDS, ignore="id").fingerprint == clean
    assert read("2023,2024,colour,label\n" + BODY, target=-1, header=True).fingerprint == clean
    assert read("1,2,3,4\n" + CLEAN, skip=1).fingerprint == clean
    assert read(CLEAN, categorical="length").x.shape[1] > 20


@pytest.mark.parametrize(
    ("cell", "missing"), [("", None), ("?", None), ("lost", "lost"), ("-999.0", -999)]
)
def test_a_missing_number_becomes_the_training_median(cell, missing, read):
    data = read(CLEAN.replace(",80,", f",{cell},"), scale=False, missing=missing)
    assert data.x[2, 1] == np.median([40 * row for row in data.rows["train"] if row != 2])
    assert "count: 1 missing value(s)" in notes(data)


def test_held_out_rows_have_no_bearing_on_the_preprocessing(read):
    clean, rows = read(CLEAN), list(ROWS)
    held = np.r_[clean.rows["validation"], clean.rows["test"]]
    for row in held:
        rows[row] = f"1e6,,violet,{ROWS[row].rpartition(',')[2]}"
    data = read(HEADER + "\n".join(rows))
    assert data.preprocessing["columns"] == clean.preprocessing["columns"]
    assert not data.x[held, 2:].any()
    assert f"colour: {len(held)} value(s) not seen in training" in notes(data)


def test_unlabelled_rows_and_lone_classes_are_reported(read):
    data = read(CLEAN + "1,1,red,\n1,1,red,dgo\n")
    assert len(data.y) == 31
    assert "Left out 1 row(s) with no label" in notes(data)
    assert "one example only. Check for a slip: ['dgo']" in notes(data)


def test_a_quantity_is_regressed_in_units_of_its_training_spread(read):
    data = read(CLEAN, target="length")
    train = np.array(LENGTHS)[data.rows["train"]]
    assert data.classes is None
    np.testing.assert_allclose(data.y[:, 0], (LENGTHS - train.mean()) / train.std(), atol=1e-6)


def test_an_autoencoder_predicts_its_inputs_without_the_target(read):
    data = read(CLEAN, task="autoencoding", scale=False)
    np.testing.assert_array_equal(data.y, read(CLEAN, scale=False).x)
    assert read(CLEAN, task="autoencoding", target=None).y.shape == (30, 7)


def test_parquet_reads_as_csv_does(read, tmp_path):
    clean = read(CLEAN)
    table = pd.read_csv(tmp_path / "table.csv").astype({"count": "Int64", "colour": "category"})
    assert read(table.to_parquet(), "table.parquet").fingerprint == clean.fingerprint


def test_a_table_too_large_for_memory_is_refused_before_it_is_read(read, monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "0.001")
    with pytest.raises(BadInput, match="Reading this table needs.*memory holds 1.00 MB"):
        read(b"\xff" * 100_000)
