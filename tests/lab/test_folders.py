"""Folders of data: files named for splits, token shards, links, and files that change."""

import os
import types

import numpy as np
import pandas as pd
import pytest

from deepgames.lab import BadInput, load_data
from deepgames.lab.config.schema import DataConfig
from deepgames.lab.data.new_rows import prepare_rows
from deepgames.lab.store.reopening import require_same_data
from tests.lab.runs import experiment_of
from tests.lab.test_text import joined, text

IDS = np.random.default_rng(0).integers(0, 50257, 2001)
SPANS = {"train": range(1, 21), "validation": range(21, 27), "test": range(27, 35)}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.asarray(ids, dtype).tobytes()


def letters(data):
    return ["".join(sorted(set(map(chr, joined(data, split))))) for split in SPANS]


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("wiki.train.raw", "wiki.dev.raw", "wiki.test.raw"),
        ("training/test_case.txt", "validation/a.txt", "testing/a.txt"),
        ("StoriesTrain01.txt", "StoriesVal.txt", "TEST.TXT"),
        ("trainset.txt", "valdata.txt", "testset.txt"),
        ("training_data/train.txt", "training_data/val.txt", "training_data/test.txt"),
    ],
)
def test_text_is_split_by_its_names(names, tmp_path):
    write(tmp_path, {n: c * 100 for n, c in zip(names, "rvt", strict=True)} | {"README.md": "no"})
    assert letters(text(tmp_path)) == ["r", "v", "t"]
    with pytest.raises(BadInput, match="data.test: .* a test set of their own.*cannot go on"):
        text(tmp_path, test=0.05)


@pytest.mark.parametrize("name", ["test.txt", "books_test.txt", "test/a.txt"])
def test_a_folder_that_is_partly_named_for_splits_needs_a_key(name, tmp_path):
    write(tmp_path, {"books.txt": "r" * 200, name: "t" * 200})
    with pytest.raises(BadInput, match="data.named_splits: .*books.txt is named for none"):
        text(tmp_path)
    assert letters(text(tmp_path, named_splits=True)) == ["r", "r", "t"]
    assert letters(text(tmp_path, named_splits=False)) == ["rt", "t", "t"]


@pytest.mark.parametrize("names", [("train.txt", "eval.txt"), ("train/a.txt", "heldout/a.txt")])
def test_what_stands_beside_a_training_set_is_not_trained_on_unasked(names, tmp_path):
    with pytest.raises(BadInput, match=f"data.named_splits: .*{names[1]} is named for none"):
        text(write(tmp_path, dict.fromkeys(names, "ab" * 100)))


@pytest.mark.parametrize("name", ["the_acid_test.txt", "train_robbery.txt", "contest.txt"])
def test_a_title_is_no_split(name, tmp_path):
    write(
        tmp_path, {"two/a.txt": "r" * 200, f"two/{name}": "t" * 200, "one": "r" * 200 + "t" * 200}
    )
    assert text(tmp_path / "two").fingerprint == text(tmp_path / "one").fingerprint


def save(path, numbers):
    """Examples whose one input is their number, in the format that the name suggests."""
    path.parent.mkdir(parents=True, exist_ok=True)
    x, y = np.array(numbers, float)[:, None], np.array(numbers) % 2
    table = pd.DataFrame({"n": x[:, 0], "y": y})
    if path.suffix == ".npy":
        np.save(str(path).replace("@", "X"), np.asfortranarray(x))
        np.save(str(path).replace("@", "y"), y)
    elif path.suffix == ".npz":
        np.savez(path, x=x, y=y)
    elif path.suffix in (".csv", ".xlsx", ".parquet"):
        writer = {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}
        writer[path.suffix](path, index=False)
    else:
        path.write_text("".join(f"{n % 2} 1:{n}.0\n" for n in numbers))


@pytest.mark.parametrize(
    "names",
    [
        "train_0.csv train_1.csv dev.csv test.csv",
        "train/a.xlsx train/b.xlsx val/a.xlsx test/a.xlsx",
        "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet "
        "data/validation-00000-of-00001.parquet data/test-00000-of-00001.parquet",
        "split=train/0.parquet split=train/1.parquet split=val/0.parquet split=test/0.parquet",
        "train0.npz train1.npz valid.npz test.npz",
        "@_train_0.npy @_train_1.npy dev_@.npy test/@.npy",
        "training/@_train0.npy training/@_train1.npy training/@_val.npy training/@_test.npy",
        "a9a.0.tr a9a.1.tr a9a.val a9a.t",
    ],
    ids=["csv", "xlsx", "hugging face", "hive", "npz", "npy", "npy in a subfolder", "libsvm"],
)
def test_every_format_is_split_by_its_names(names, tmp_path):
    pieces = [range(1, 11), range(11, 21), SPANS["validation"], SPANS["test"]]
    for name, numbers in zip(names.split(), pieces, strict=True):
        save(tmp_path / name, numbers)
    write(tmp_path, {"README.md": "# About", "_SUCCESS": ""})
    keys = {} if "npy" in names else {"scale": False} | ({} if "npz" in names else {"target": "y"})
    data = load_data(path=str(tmp_path), **keys)
    x, y = data.read(np.arange(34)) if "npy" in names else (data.x, data.y)
    for split, numbers in SPANS.items():
        assert x[data.rows[split]].tolist() == [[n] for n in numbers]
        assert y[data.rows[split]].tolist() == [n % 2 for n in numbers]


TRAIN = "n,y\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(30))


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("n\n1.5\n2.5\n", r"test.csv: only one of it and train.csv has \['y'\]"),
        ("n,y\n1.5,\n2.5,\n", "no row of the test set has a y"),
        ("n,y\n1.5,-1\n2.5,-1\n", "every test label is -1"),
        ("y,n\n1,1.5\n0,oops\n", "line 3 of test.csv, column 'n' has 'oops'"),
    ],
)
def test_a_test_file_that_cannot_be_scored_is_refused(test, message, tmp_path):
    write(tmp_path, {"train.csv": TRAIN, "test.csv": test})
    with pytest.raises(BadInput, match=message):
        load_data(path=str(tmp_path), target="y", header=True)


@pytest.mark.parametrize("name", ["a.csv.bak", "_b.csv"])
def test_a_stray_file_is_left_out_with_a_note(name, tmp_path):
    data = load_data(path=str(write(tmp_path, {"a.csv": TRAIN, name: TRAIN})), target="y")
    assert len(data.x) == 30 and f"such as {name}." in data.preprocessing["notes"][0]


def test_a_separator_that_ends_every_line_makes_no_column(tmp_path):
    body = TRAIN.removeprefix("n,y\n")
    write(tmp_path, {"clean": body, "ended": body.replace("\n", ",\n"), "new": "0.5,\n1.5,\n"})
    clean, ended = (load_data(path=str(tmp_path / n), target=-1) for n in ("clean", "ended"))
    assert ended.fingerprint == clean.fingerprint
    for name in ("ended", "new"):
        x, _ = prepare_rows(tmp_path / name, ended.preprocessing, DataConfig(), {})
        np.testing.assert_array_equal(x[:2], clean.x[:2])


@pytest.mark.parametrize("kind", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_the_gpt2_preset_reads_a_folder_of_shards(kind, tmp_path):
    pieces = {"val_000000": IDS[:1025], "train_000001": IDS, "train_000002": IDS[::-1]}
    write(tmp_path, {f"fineweb_{name}.bin": shard(ids, *kind) for name, ids in pieces.items()})
    source = experiment_of("gpt2", {"data.path": str(tmp_path)}).source
    x = {split: source.on_host(np.array(rows))[0].ravel() for split, rows in source.splits.items()}
    trained = np.r_[IDS, IDS[::-1]]
    np.testing.assert_array_equal(x["validation"], IDS[:1024])
    np.testing.assert_array_equal(x["train"], trained[:2048])
    np.testing.assert_array_equal(x["test"], trained[-1025:-1])


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (shard(IDS)[:-2], {}, "promises 2,001 tokens of uint16, but 4,000 bytes follow"),
        (shard(IDS, version=2), {}, "version 2"),
        (shard(IDS), {"vocabulary": 65537}, "uint16 holds ids up to 65,535 only"),
        (IDS.astype("<u4").tobytes(), {"dtype": "uint16"}, "every second id"),
    ],
    ids=["cut", "version", "vocabulary", "wider"],
)
def test_ids_of_another_type_than_is_claimed_are_refused(content, keys, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        text(write(tmp_path, {"ids.bin": content}), **{"vocabulary": 50257} | keys)


def test_linked_folders_are_read_once_each(tmp_path):
    write(tmp_path, {"in/a.txt": "a" * 50, "in/z/1": "z" * 51, "out/b.txt": "b" * 100})
    links = {"in/b": "../out", "in/c": "z", "in/z/loop": "..", "out/back": "../in"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    found = joined(text(tmp_path / "in", test=0, validation=0), "train")
    assert bytes(found) == b"a" * 50 + b"b" * 100 + b"z" * 51


@pytest.mark.parametrize(
    ("target", "message"), [("..", "come twice"), ("train", "come twice"), ("gone", "to no file")]
)
def test_a_link_that_would_lose_or_repeat_data_is_refused(target, message, tmp_path):
    write(tmp_path, {"train/a.txt": "ab" * 100})
    (tmp_path / "test").symlink_to(target)
    with pytest.raises(BadInput, match=message):
        text(tmp_path)


def test_a_run_on_misread_data_is_refused_with_the_reason(tmp_path):
    data = text(write(tmp_path, {"ids.bin": shard(IDS)}), vocabulary=50257)
    summary = {"data_sha256": "with the header", "format": 2}
    with pytest.raises(BadInput, match="the release that began the run misread them"):
        require_same_data(types.SimpleNamespace(source=data), tmp_path, summary)


def test_the_files_of_a_text_share_one_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "0.0001")
    write(tmp_path, {f"{part}.txt": "abc" * 1000 for part in range(3)})
    text(tmp_path / "0.txt", tokens="characters")
    with pytest.raises(BadInput, match="Reading this text needs"):
        text(tmp_path, tokens="characters")


@pytest.mark.parametrize("change", ["edited", "shrunk", "removed"])
@pytest.mark.parametrize("name", ["book.txt", "ids.bin", "x.npy", "y.npy"])
def test_a_file_that_changes_gives_no_more_examples(name, change, tmp_path):
    write(tmp_path, {"book.txt": "ab" * 9000, "ids.bin": shard(IDS)})
    np.save(tmp_path / "x.npy", np.ones((9000, 2), order="F"))
    np.save(tmp_path / "y.npy", np.ones(9000))
    keys = {"vocabulary": 50257} if name == "ids.bin" else {}
    path = tmp_path / name
    data = load_data(path=str(tmp_path)) if "npy" in name else text(path, **keys)
    data.read(last := np.array(data.rows["test"]))
    before = path.stat()
    if change == "removed":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-1] + b"#" if change == "edited" else b"")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))
    with pytest.raises(BadInput, match=f"{name} (has changed|can no longer be read)"):
        data.read(last)
