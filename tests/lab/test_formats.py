"""Formats other than text tables, and the limits on what is read."""

import bz2

import numpy as np
import pytest

from deepgames.lab import BadInput, load_data, run

X = np.random.RandomState(0).randint(-8, 9, (20, 3)) * (np.arange(60).reshape(20, 3) % 4 > 0) / 4
Y = np.array([-1, 1] * 10)


def libsvm(first=1):
    cells = [[f"{j + first}:{v}" for j, v in enumerate(row) if v] for row in X]
    return "".join(f"{y:+} {' '.join(row)}\n" for y, row in zip(Y, cells, strict=True))


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return str(tmp_path / "data.npz")

    return save


@pytest.mark.parametrize(
    "text",
    [libsvm(), libsvm(0), libsvm().replace("\n", " \r\n"), "# note\n\n" + libsvm()],
    ids=["from 1", "from 0", "CRLF", "comment"],
)
def test_libsvm_and_npz_give_the_same_arrays(text, tmp_path, npz):
    (tmp_path / "sparse").write_bytes(text.encode())
    data = load_data(path=str(tmp_path / "sparse"), scale=False)
    np.testing.assert_array_equal(data.x, X)
    assert (data.classes, data.y.tolist()) == ([-1, 1], [0, 1] * 10)
    assert data.fingerprint == load_data(path=npz(x=X, y=Y), scale=False).fingerprint


@pytest.mark.parametrize(
    ("line", "message"), [("1 2:x", "not in LIBSVM format"), ("1 2000000000:1", "memory holds")]
)
def test_bad_libsvm_is_refused(line, message, tmp_path, monkeypatch):
    monkeypatch.setenv("DEEPGAMES_MEMORY_GB", "1")
    (tmp_path / "sparse").write_text(libsvm() + line)
    with pytest.raises(BadInput, match=message):
        load_data(path=str(tmp_path / "sparse"))


def test_npz_images_keep_their_test_set_and_text_labels(npz):
    images, y = np.arange(80, dtype=np.uint8).reshape(20, 2, 2), np.array(["b", "a"] * 10)
    data = load_data(
        path=npz(x_train=images[:16], y_train=y[:16], x_test=images[16:], y_test=y[16:])
    )
    np.testing.assert_allclose(data.x, images[..., None] / 255, rtol=1e-6)
    assert (data.classes, data.y.tolist()) == (["a", "b"], [1, 0] * 10)
    assert data.rows["test"].tolist() == [16, 17, 18, 19]


def test_npz_regression_may_have_several_targets_and_autoencoding_needs_none(npz):
    data = load_data(path=npz(x=X, y=X[:, :2]), scale=False)
    np.testing.assert_array_equal(data.y, X[:, :2])
    assert data.classes is None
    np.testing.assert_array_equal(load_data(path=npz(x=X), task="autoencoding", scale=False).y, X)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X}, "needs the arrays x and y"),
        ({"x": X, "y": Y[:5]}, "20.*examples but y has.*5"),
        ({"x": X.astype(object), "y": Y}, "allow_pickle"),
        ({"x": X + np.inf, "y": Y}, "not finite"),
        ({"x": X, "y": Y * np.nan}, "target is missing"),
        ({"x": X * 1e300, "y": Y}, "not finite in float32"),
        ({"x": X, "y": Y * 1j}, "numbers or text"),
        ({"x": X, "X": X, "y": Y}, "differ only in case"),
        ({"x": X, "y": Y, "x_val": X}, "no y_val"),
        ({"x": X, "y": Y * 0}, "two or more classes"),
    ],
)
def test_bad_arrays_are_refused(arrays, message, npz):
    with pytest.raises(BadInput, match=f"data.npz.*{message}"):
        load_data(path=npz(**arrays))


def test_npz_labels_may_be_bytes(npz):
    data = load_data(path=npz(x=X, y=np.array(["é".encode(), b"01"] * 10)))
    assert (data.classes, data.y.tolist()) == (["01", "é"], [1, 0] * 10)


def test_an_npz_files_validation_set_is_used_unless_a_share_is_given(npz):
    parts = {"train": slice(12), "test": slice(12, 16), "val": slice(16, 20)}
    path = npz(**{f"{n}_{p}": a[at] for p, at in parts.items() for n, a in (("x", X), ("y", Y))})
    data = load_data(path=path, scale=False)
    for split, at in zip(("train", "test", "validation"), parts.values(), strict=True):
        np.testing.assert_array_equal(data.x[data.rows[split]], X[at])
    data = load_data(path=path, validation=0.25)
    assert [len(rows) for rows in data.rows.values()] == [9, 3, 4]
    assert "Left out the array(s) ['x_val', 'y_val']." in data.preprocessing["notes"]


def test_libsvm_may_be_compressed_and_have_query_ids(tmp_path):
    text = "".join(line.replace(" ", " qid:7 ", 1) + "\n" for line in libsvm().splitlines())
    (tmp_path / "sparse.bz2").write_bytes(bz2.compress(text.encode()))
    np.testing.assert_array_equal(load_data(path=str(tmp_path / "sparse.bz2"), scale=False).x, X)


@pytest.mark.parametrize(
    ("name", "text", "keys", "inputs"),
    [
        ("times.txt", "1 12:30\n0 14:45\n" * 10, {"format": "csv", "target": 0}, 2),
        ("sparse.csv", libsvm(), {"format": "libsvm"}, 3),
    ],
)
def test_a_format_in_doubt_is_asked_for(name, text, keys, inputs, tmp_path):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match="Set data.format to csv or libsvm"):
        load_data(path=str(path), target=0)
    assert load_data(path=str(path), **keys).x.shape == (20, inputs)


def test_a_table_key_is_refused_for_arrays(npz):
    with pytest.raises(BadInput, match="data.decimal does not apply to npz"):
        load_data(path=npz(x=X, y=Y), decimal=",")


def test_an_idx_folder_needs_no_name(idx_folder):
    data = load_data(path=str(idx_folder))
    np.testing.assert_allclose(data.x, np.arange(120).reshape(30, 2, 2, 1) / 255, rtol=1e-6)
    assert data.y.tolist() == list(range(10)) * 3


CIFAR_FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]


def test_cifar_batches_are_read_channel_by_channel(tmp_path):
    images = np.random.RandomState(0).randint(256, size=(6, 2, 32, 32, 3)).astype(np.uint8)
    for label, (name, batch) in enumerate(zip(CIFAR_FILES, images, strict=True)):
        records = [bytes([label]) + image.transpose(2, 0, 1).tobytes() for image in batch]
        (tmp_path / name).write_bytes(b"".join(records))
    data = load_data(path=str(tmp_path))
    np.testing.assert_allclose(data.x, images.reshape(12, 32, 32, 3) / 255, rtol=1e-6)
    assert data.y.tolist() == np.repeat(range(6), 2).tolist()
    assert data.rows["test"].tolist() == [10, 11]
    (tmp_path / CIFAR_FILES[1]).write_bytes(records[0][:-1])
    with pytest.raises(BadInput, match="data_batch_2.bin is truncated"):
        load_data(path=str(tmp_path))


ALIASES = "a0: &a0 [1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(6)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 256_001, "at most 256,000 bytes"),
        ("a: " + "[" * 20 + "]" * 20, "at most 16 levels"),
        (ALIASES, "alias"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(130)), "levels"),
        ("a: &a [*a]", "levels"),
        ("a: " + "[" * 1000, "recursion"),
        ("a: 1\na: 2", "line 2.*duplicate key"),
        ("a: !!python/object/apply:os.getcwd []", "line 1 has the tag"),
    ],
    ids=["size", "depth", "aliases", "chain", "loop", "brackets", "twice", "tag"],
)
def test_a_config_past_a_limit_is_refused(text, message, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(BadInput, match=message):
        run(tmp_path / "config.yaml")
