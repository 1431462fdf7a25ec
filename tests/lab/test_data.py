import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

from deepgames.lab import BadInput
from deepgames.lab import load_data as load
from deepgames.lab.data import built_in

FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def test_digits_split_into_three_parts_that_keep_the_classes_shares():
    data = load(name="digits")
    assert sorted(np.concatenate(list(data.rows.values()))) == list(range(1797))
    assert [len(data.rows[part]) for part in ("train", "validation", "test")] == [1294, 144, 359]
    assert np.abs(np.bincount(data.y[data.rows["test"]]) - np.bincount(data.y) / 5).max() <= 1
    assert (data.x.min(), data.x.max()) == (0, 1)
    assert data.rows["test"].tolist() == load(name="digits", validation=0.3).rows["test"].tolist()


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_idx_files_are_read_gzipped_or_not_and_keep_their_test_set(name, idx_folder):
    packed = idx_folder / FILES[0]
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    data = load(name=name, path=str(idx_folder))
    np.testing.assert_allclose(data.x, np.arange(120).reshape(30, 2, 2, 1) / 255, rtol=1e-6)
    assert data.y.tolist() == list(range(10)) * 3
    assert data.rows["test"].tolist() == list(range(24, 30))
    assert (len(data.rows["train"]), len(data.rows["validation"])) == (22, 2)


def inside(change):
    return lambda packed: gzip.compress(change(gzip.decompress(packed)))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (FILES[0], lambda packed: packed[:-20], "truncated"),
        (FILES[0], inside(lambda raw: raw[:-1]), "promises 96 bytes, and it has 95"),
        (FILES[2], inside(lambda raw: raw[:7]), "is truncated"),
        (FILES[1], inside(lambda raw: b"<html>"), "not an IDX file"),
        (FILES[3], inside(lambda raw: raw[:-1] + b"\x0a"), "example 5 has label 10"),
    ],
)
def test_a_damaged_file_is_named(file, damage, message, idx_folder):
    path = idx_folder / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BadInput, match=f"{file}.*{message}"):
        load(name="mnist", path=str(idx_folder))


@pytest.fixture
def requests(idx_folder, tmp_path, monkeypatch):
    """Serves `idx_folder` as MNIST from 127.0.0.1, and lists the paths asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path[1:])

    handler = functools.partial(Handler, directory=idx_folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        contents = [gzip.decompress((idx_folder / file).read_bytes()) for file in FILES]
        md5s = tuple(hashlib.md5(content).hexdigest() for content in contents)
        source = built_in.Download((f"http://127.0.0.1:{server.server_port}/",), md5s)
        monkeypatch.setitem(built_in.DOWNLOADS, "mnist", source)
        monkeypatch.setenv("DEEPGAMES_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield asked
        server.shutdown()


def test_a_download_happens_once_and_a_damaged_copy_is_replaced(requests, tmp_path):
    for _ in range(2):
        assert load(name="mnist").y.tolist() == list(range(10)) * 3
        assert requests == FILES
    (tmp_path / "cache" / "mnist" / FILES[1]).write_bytes(b"damaged")
    assert load(name="mnist").y.tolist() == list(range(10)) * 3
    assert requests == [*FILES, FILES[1]]


def test_a_download_with_the_wrong_checksum_is_not_kept(requests, idx_folder, tmp_path):
    (idx_folder / FILES[0]).write_bytes(gzip.compress(b"something else"))
    with pytest.raises(BadInput, match="data.path.*checksum"):
        load(name="mnist")
    assert not list((tmp_path / "cache" / "mnist").iterdir())


def test_a_failed_download_says_what_to_do(requests, idx_folder):
    (idx_folder / FILES[2]).unlink()
    with pytest.raises(BadInput, match="Could not download mnist.*data.path.*404"):
        load(name="mnist")


def test_the_next_mirror_stands_in_for_one_that_fails_or_is_wrong(requests, idx_folder):
    (idx_folder / "bad").mkdir()
    (idx_folder / "bad" / FILES[0]).write_bytes(gzip.compress(b"something else"))
    (good,), md5s = built_in.DOWNLOADS["mnist"]
    built_in.DOWNLOADS["mnist"] = built_in.Download((f"{good}bad/", good), md5s)
    assert load(name="mnist").y.tolist() == list(range(10)) * 3
    assert requests == [folder + file for file in FILES for folder in ("bad/", "")]
