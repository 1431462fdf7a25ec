"""A table as people save it reads as the clean one does, or is refused by cause and key."""

import bz2
import gzip
import lzma
import zipfile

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
    "gzip": (gzip.compress(CLEAN.encode()), {"name": "table [1].csv.gz"}),
    "bzip2": (bz2.compress(CLEAN.encode("utf-8-sig")), {"name": "table.csv.bz2"}),
    "xz": (lzma.compress(CLEAN.encode("utf-16")), {"name": "table.XZ", "encoding": "utf-16"}),
    "semicolons in a quoted cell": (CLEAN.replace("red", '"r;e;d"').replace("blé", '"b;l;é"'), {}),
    "bars in every row": (CLEAN.replace(",cat", "|x,cat").replace(",dog", "|x,dog"), {}),
    "a line break in a quoted cell": (CLEAN.replace("dark green", '"dark\ngreen"'), {}),
    "spaces and decimal commas": (
        CLEAN.replace("dark ", "dark").replace(",", " ").replace(".", ","),
        {},
    ),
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
    "huge skip": (CLEAN, {"skip": 10**30}, "no table"),
    "UTF-16 as cp1252": (CLEAN.encode("utf-16"), {"encoding": "cp1252"}, "utf-16"),
    "cut archive": (gzip.compress(CLEAN.encode())[:-30], {"name": "t.gz"}, "not be unpacked"),
    "two separators": ("a;b,c\nd;e,f\n" * 9, {"target": -1}, "data.separator"),
    "0,1 on top": ("0,1\n1,0\n2,1\n3,0\n", {"target": -1}, "line 1 might be a header"),
    "empty": ("", {}, "no table"),
    "tar archive": (gzip.compress(CLEAN.encode()), {"name": "t.tar.gz"}, "Save it as CSV"),
    "packed JSON": (gzip.compress(b"{}"), {"name": "t.json.gz"}, "Save it as CSV"),
    "spreadsheet": (b"PK", {"name": "table.ods"}, "Save it as CSV"),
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


def recipe(data):
    return {step["name"]: step.get("categories") for step in data.preprocessing["columns"]}


def table_of(labels, inputs=range(60)):
    return "x,label\n" + "".join(f"{x},{labels[i % len(labels)]}\n" for i, x in enumerate(inputs))


def test_a_zip_is_read_and_its_unpacked_size_is_what_must_fit(read, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "made.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("pets.csv", CLEAN + "\n" * 50_000)
    packed = (tmp_path / "made.zip").read_bytes()
    assert read(packed, "table.zip").fingerprint == read(CLEAN).fingerprint
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "0.001")
    with pytest.raises(BadInput, match="Reading this table needs 1.52 MB"):
        read(packed, "table.zip")


def test_a_zip_of_several_files_is_refused(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "made.zip", "w") as archive:
        archive.writestr("train.csv", CLEAN)
        archive.writestr("test.csv", CLEAN)
    with pytest.raises(BadInput, match="one file.*train.csv.*test.csv"):
        read((tmp_path / "made.zip").read_bytes(), "table.zip")


@pytest.mark.parametrize("separator", ["\t", ","])
def test_ditto_marks_swallow_no_rows(separator, read):
    colours = ['"' if row in (5, 15) else "red" for row in range(30)]
    text = "x,colour,label\n" + "".join(f"{i},{c},{'ab'[i % 2]}\n" for i, c in enumerate(colours))
    text = text.replace(",", separator)
    with pytest.raises(BadInput, match="lines 7 to 17.*data.quotes=false"):
        read(text)
    assert read(text, quotes=False, scale=False).x[:, 0].tolist() == list(range(30))
    assert "Quotes join 10 line(s)" in notes(read(text, quotes=True))


def test_blank_rows_are_counted(read):
    assert "Left out 2 blank row(s)" in notes(read(CLEAN.replace("dog\n", "dog\n,,,\n", 2)))


@pytest.mark.parametrize("keys", [{}, {"separator": " "}])
def test_columns_lined_up_with_spaces_and_tabs_are_split(keys, read):
    text = "".join(f'{i}.5   {i % 5}   {900 + i}.\t"boat, no. {i}"\n' for i in range(30))
    data = read(text, target=0, ignore=-1, scale=False, **keys)
    assert data.x.tolist() == [[i % 5, 900 + i] for i in range(30)]


def test_commas_in_text_do_not_outvote_the_separator(read):
    data = read("".join(f"{i};a, b, c, d;{i % 2}\n" for i in range(30)), target=-1)
    assert recipe(data) == {"0": None, "1": ["a, b, c, d"]}


def test_numbers_between_commas_do_not_outvote_a_tab(read):
    data = read("".join(f"4,5,6\t{'ab'[i % 2]}\n" for i in range(30)), target=-1, categorical=0)
    assert (recipe(data), data.classes) == ({"0": ["4,5,6"]}, ["a", "b"])


@pytest.mark.parametrize("labels", [["3.1", "3.10"], ["01", "1"], [str(2**53), str(2**53 + 1)]])
def test_two_spellings_of_a_number_are_never_merged_unasked(labels, read):
    text = table_of([*labels, "9"])
    with pytest.raises(BadInput, match="line 3.*data.categorical.*data.numeric"):
        read(text, task="classification")
    assert read(text, categorical="label").classes == sorted([*labels, "9"])
    assert len(read(text, task="classification", numeric="label").classes) == 2


def test_a_label_keeps_its_zeros_and_its_place(read):
    data = read(table_of(["010", "007", "9"]))
    assert (data.classes, data.y[:3].tolist()) == (["007", "9", "010"], [2, 0, 1])
    assert read(table_of(["+1", "-1.0"])).classes == [-1, 1]


@pytest.mark.parametrize("keys", [{"literal": "NA"}, {"missing": []}])
def test_na_can_be_a_class_while_it_marks_a_missing_number(keys, read):
    text = table_of(["NA", "EU", "AS"], ["NA", *range(59)])
    assert "Left out 20 row(s) with no label: line 2" in notes(read(text))
    data = read(text, **keys)
    assert (data.classes, len(data.y), recipe(data)) == (["AS", "EU", "NA"], 60, {"x": None})


@pytest.mark.parametrize("mark", ["-", "None", ".", "#DIV/0!"])
def test_a_sparse_number_column_is_not_taken_for_categories(mark, read):
    text = table_of("ab", [mark if i % 3 else i % 7 * 1.5 for i in range(60)])
    with pytest.raises(BadInput, match="line 3, column 'x'.*data.missing"):
        read(text)
    assert read(text, missing=mark, scale=False).x[3, 0] == 4.5


def test_numbers_among_categories_are_noted(read):
    data = read(table_of("ab", ["few", "many", "2"] * 20))
    assert "Took x for categories, though it holds 2" in notes(data)


def test_each_column_of_a_wide_table_is_fitted_as_if_it_were_alone(read, monkeypatch):
    monkeypatch.setattr("deepgames.lab.data.preparing.BLOCK", 1000)
    values = np.random.RandomState(0).randint(10**6, size=(300, 11)) / 8
    table = pd.DataFrame(values).add_prefix("c").assign(label=["a", "b"] * 150)
    data = read(table.to_csv(index=False))
    for step, column in zip(data.preprocessing["columns"], values.T, strict=True):
        train = column[data.rows["train"]]
        assert [step["fill"], step["mean"], step["scale"]] == [
            np.median(train),
            train.mean(),
            train.std(),
        ]


def test_decimal_commas_do_not_outvote_a_semicolon(read):
    text = "".join(f"{'ab'[i % 2]};{'cd'[i % 3 // 2]};{i},25\n" for i in range(30))
    data = read(text, target=0, scale=False)
    assert data.x[:, -1].tolist() == [i + 0.25 for i in range(30)]


def test_a_title_does_not_make_spaces_the_separator(read):
    text = "Pets survey\n" + "".join(f"{i},2020-01-18 10:4{i % 2}\n" for i in range(30))
    assert read(
        text, target=1, categorical=1, header=False, scale=False
    ).x.ravel().tolist() == list(range(30))
