"""Data sets that are known by name: generated, shipped, or fetched once and checked."""

import gzip
import hashlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.data.dataset import Examples
from deepgames.lab.data.images import IDX_FILES, read_idx_folder
from deepgames.units.memory import require_memory

BYTES_AN_EXAMPLE = 100  # of `regimes`, while it is made


def digits() -> Examples:
    """scikit-learn's 1,797 images of 8 x 8 (Alpaydin and Kaynak 1998), scaled to [0, 1]."""
    from sklearn.datasets import load_digits  # slow to import, and only this set needs it

    found = load_digits()
    x = (found.images[..., None] / 16).astype(np.float32)
    return Examples(x, found.target.astype(np.int32), list(range(10)))


def parity(bits: int = 10) -> Examples:
    """Every string of `bits` signs, once, labelled by whether it has an odd number of +1."""
    ones = (np.arange(2**bits)[:, None] >> np.arange(bits)) & 1
    return Examples((2 * ones - 1).astype(np.float32), (ones.sum(1) % 2).astype(np.int32), [0, 1])


def regimes(examples: int = 10_000) -> Examples:
    """Three linear regimes in four dimensions, split by an argmax of other linear functions.

    The target jumps where regimes meet, so no maxout unit can represent it. There is no noise.
    """
    require_memory("data.examples", BYTES_AN_EXAMPLE * examples, 1, "Use fewer examples.")
    rng = np.random.RandomState(0)
    borders, slopes = rng.normal(size=(2, 4, 3))
    x = rng.normal(size=(examples, 4))
    y = (x @ slopes)[np.arange(examples), (x @ borders).argmax(axis=1)]
    return Examples(x.astype(np.float32), y[:, None].astype(np.float32), None)


class Download(NamedTuple):
    mirrors: tuple[str, ...]  # tried in order
    # Of the decompressed IDX_FILES, since mirrors differ in their gzip bytes.
    md5s: tuple[str, ...]


DOWNLOADS = {
    "mnist": Download(
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        (
            "6bbc9ace898e44ae57da46a324031adb",
            "a25bea736e30d166cdddb491f175f624",
            "2646ac647ad5339dbf082846283269ea",
            "27ae3e4e09519cfbb04c329615203637",
        ),
    ),
    "fashion-mnist": Download(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        (
            "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            "9018921c3c673c538a1fc5bad174d6f9",
            "8181f5470baa50b63fa0f6fddb340f0a",
            "15d484375f8d13e6eb1aabb0c3f46965",
        ),
    ),
}


def _md5(path: Path) -> str | None:
    try:
        return hashlib.md5(gzip.decompress(path.read_bytes()), usedforsecurity=False).hexdigest()
    except (OSError, EOFError, zlib.error):
        return None


def _fetch(name: str, path: Path, md5: str) -> None:
    faults = []
    for mirror in DOWNLOADS[name].mirrors:
        try:
            path.unlink(missing_ok=True)
            pooch.retrieve(mirror + path.name, None, path.name, path.parent)
        except OSError as error:
            faults.append(f"{mirror}: {error}")
            continue
        if _md5(path) == md5:
            return
        path.unlink()
        faults.append(f"{mirror}: {path.name} has the wrong checksum")
    advice = "Try again, or set data.path to a folder with its four IDX files."
    raise BadInput(f"Could not download {name}. {advice} The causes: {'; '.join(faults)}")


def download(name: str) -> Path:
    """The folder of a data set, in the user's cache or under DEEPGAMES_DATA."""
    source = DOWNLOADS[name]
    folder = (
        Path(pooch.create(pooch.os_cache("deepgames"), "", env="DEEPGAMES_DATA").abspath) / name
    )
    pooch.get_logger().setLevel("WARNING")  # it would suggest pinning the gzip bytes
    for file, md5 in zip(IDX_FILES, source.md5s, strict=True):
        if _md5(folder / f"{file}.gz") != md5:
            _fetch(name, folder / f"{file}.gz", md5)
    return folder


def _named_idx(name: str) -> Callable[..., Examples]:
    def read(path: str | None = None) -> Examples:
        return read_idx_folder(download(name) if path is None else Path(path), classes=10)

    return read


READERS: dict[str, Callable[..., Examples]] = {
    "digits": digits,
    "parity": parity,
    "regimes": regimes,
    **{name: _named_idx(name) for name in DOWNLOADS},
}
