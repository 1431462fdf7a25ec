"""Parquet, workbooks and data from Python are read by their own types."""

import numpy as np
import pandas as pd
import pytest

from deepgames.lab import BadInput, load_data, run
from deepgames.lab.runs import stage_data

TABLE = pd.DataFrame({"x": np.arange(60) / 8, "y": ["a", "b", "c"] * 20})


@pytest.fixture
def read(tmp_path):
    def read(table, **keys):
        table.to_parquet(tmp_path / "table.parquet")
        return load_data(path=str(tmp_path / "table.parquet"), **{"target": "y"} | keys)

    return read


def recipe(data):
    return {step["name"]: step.get("categories") for step in data.preprocessing["columns"]}


def test_strings_are_labels_and_categories_as_they_stand(read):
    table = TABLE.assign(code=["07", "7"] * 30, y=["01", "1", "NA"] * 20)
    data = read(table)
    assert (data.classes, recipe(data)["code"]) == (["01", "1", "NA"], ["07", "7"])
    assert recipe(read(table, numeric="code"))["code"] is None
    assert read(table, missing="NA").classes == ["01", "1"]


def test_a_quantity_stored_as_text_is_asked_about(read):
    table = TABLE.assign(x=[str(row % 25) for row in range(60)])
    with pytest.raises(BadInput, match="'x' holds numbers as text.*data.numeric"):
        read(table)
    assert read(table, numeric="x", scale=False).x[:3, 0].tolist() == [0, 1, 2]


def test_categories_of_numbers_stay_categories(read):
    table = TABLE.assign(size=pd.Categorical([1, 2] * 30), y=pd.Categorical(np.arange(60) % 30))
    data = read(table)
    assert (data.classes, recipe(data)["size"]) == (list(range(30)), ["1", "2"])
    assert read(table, task="regression").classes is None


def test_a_named_index_is_used_if_a_key_names_it_and_is_otherwise_reported(read):
    assert read(TABLE.set_index("y")).fingerprint == read(TABLE).fingerprint
    table = TABLE.rename_axis("age")
    assert "Left out the index ['age']" in read(table).preprocessing["notes"][0]
    assert read(table, numeric="age", scale=False).x[9].tolist() == [9, 9 / 8]


@pytest.mark.parametrize("cell", [[1, 2], {"a": 1}])
def test_a_nested_column_is_refused_until_it_is_ignored(cell, read):
    table = TABLE.assign(tags=[cell] * 60)
    with pytest.raises(BadInput, match="'tags' holds lists.*data.ignore"):
        read(table)
    assert read(table, ignore="tags").fingerprint == read(TABLE).fingerprint


def test_a_folder_of_parts_is_one_table(read, tmp_path):
    (folder := tmp_path / "parts [2]").mkdir()
    (folder / "_SUCCESS").touch()
    TABLE[:25].to_parquet(folder / "part-0.parquet", index=False)
    TABLE[25:].to_parquet(folder / "part-1.parquet", index=False)
    assert load_data(path=str(folder), target="y").fingerprint == read(TABLE).fingerprint
    TABLE.assign(more=1).to_parquet(folder / "part-2.parquet", index=False)
    with pytest.raises(BadInput, match="parts have different columns"):
        load_data(path=str(folder), target="y")


def test_a_workbook_reads_as_its_table_does(read, tmp_path):
    path, wanted = str(tmp_path / "book.xlsx"), read(TABLE).fingerprint
    TABLE.to_excel(path, index=False, startrow=2, startcol=1)
    assert load_data(path=path, target="y").fingerprint == wanted
    assert load_data(path=path, target="y", decimal=",").fingerprint == wanted
    with pd.ExcelWriter(path) as book:
        TABLE[:9].to_excel(book, sheet_name="2024", index=False)
        TABLE.to_excel(book, sheet_name="2025", index=False)
    with pytest.raises(BadInput, match="'2024', '2025'.*data.sheet"):
        load_data(path=path, target="y")
    assert load_data(path=path, target="y", sheet="2025").fingerprint == wanted


@pytest.mark.parametrize("x", [TABLE[["x"]], TABLE[["x"]].to_numpy()], ids=["frame", "array"])
def test_a_categorical_target_from_python_has_classes(x, tmp_path):
    keys = stage_data((x, pd.Series(np.arange(60) % 30, dtype="category")), {}, tmp_path)
    data = load_data(path=keys["data.path"], target=keys.get("data.target"))
    assert data.classes == list(range(30))


def test_a_missing_label_from_python_is_no_class():
    with pytest.raises(BadInput, match="y has missing values"):
        run("table", data=(np.ones((3, 1)), pd.Series(["a", "b", None])))
