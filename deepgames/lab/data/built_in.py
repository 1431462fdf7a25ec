"""Standard data sets, generated, shipped or fetched once; and the formats of MNIST and CIFAR-10."""

import gzip
import hashlib
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.data.arrays import FEWER, as_floats
from deepgames.lab.data.dataset import Job
from deepgames.lab.data.files import DAMAGE, require_room, unpacked
from deepgames.lab.data.preparing import Examples, sets_of
from deepgames.units.memory import require_memory

BYTES_AN_EXAMPLE = 100  # of `regimes`, while it is made
IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
CIFAR_FILES = [*(f"data_batch_{index}.bin" for index in range(1, 6)), "test_batch.bin"]


def digits(_: Job) -> Examples:
    """scikit-learn's 1,797 images of 8 x 8 (Alpaydin and Kaynak 1998), scaled to [0, 1]."""
    from sklearn.datasets import load_digits  # slow to import, and only this set needs it

    found = load_digits()
    x = (found.images[..., None] / 16).astype(np.float32)
    return Examples(x, found.target.astype(np.int32), list(range(10)))


def parity(job: Job) -> Examples:
    """Every string of `data.bits` signs, once, labelled by whether it has an odd number of +1."""
    bits = job.config.bits or 10
    ones = (np.arange(2**bits)[:, None] >> np.arange(bits)) & 1
    return Examples((2 * ones - 1).astype(np.float32), (ones.sum(1) % 2).astype(np.int32), [0, 1])


def regimes(job: Job) -> Examples:
    """Three linear regimes in four dimensions, split by an argmax of other linear functions.

    The target jumps where regimes meet, so no maxout unit can represent it. There is no noise.
    """
    examples = job.config.examples or 10_000
    require_memory("data.examples", BYTES_AN_EXAMPLE * examples, 1, FEWER)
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
    except (OSError, *DAMAGE):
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
    folder = pooch.create(pooch.os_cache("deepgames"), "", env="DEEPGAMES_DATA").abspath / name
    pooch.get_logger().setLevel("WARNING")  # it would suggest pinning the gzip bytes
    for file, md5 in zip(IDX_FILES, DOWNLOADS[name].md5s, strict=True):
        if _md5(folder / f"{file}.gz") != md5:
            _fetch(name, folder / f"{file}.gz", md5)
    return folder


def read_idx(path: Path) -> np.ndarray:
    fault = f"{path} is truncated, or is not an IDX file (a gzipped one must end in .gz)"
    with unpacked(path) as file, blame(fault, struct.error, KeyError, OSError, *DAMAGE):
        code, axes = divmod(struct.unpack(">I", file.read(4))[0], 256)
        dtype, shape = np.dtype(_IDX_TYPES[code]), struct.unpack(f">{axes}I", file.read(4 * axes))
        require_memory(path.name, 4 * math.prod(shape), 3, FEWER)
        body = file.read((size := math.prod(shape) * dtype.itemsize) + 1)
        if len(body) != size:
            found = "more" if len(body) > size else f"{len(body):,}"
            raise EOFError(f"its header promises {size:,} bytes, and it has {found}")
    return np.frombuffer(body, dtype).reshape(shape)


def read_cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with blame(f"{path} is truncated, as its records have 3,073 bytes each"):
        records = np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]


def _images(sets: dict[Path, tuple[np.ndarray, np.ndarray]], classes: int, job: Job) -> Examples:
    """From images and their labels, by the labels' file. The last are for testing."""
    xs, ys = zip(*sets.values(), strict=True)
    for path, (x, y) in sets.items():
        is_alike = x.ndim > 1 and (x.dtype, x.shape[1:]) == (xs[0].dtype, xs[0].shape[1:])
        if not is_alike or y.shape != x.shape[:1] or y.dtype.kind not in "iu" or not len(y):
            raise BadInput(
                f"{path} has labels of {y.dtype} {y.shape}, for images of {x.dtype} {x.shape}. "
                f"Each image needs one integer label, and the shape and type of the others."
            )
        if len(wrong := np.flatnonzero((y < 0) | (y >= classes))):
            raise BadInput(
                f"{path}: example {wrong[0]} has label {y[wrong[0]]}, but labels must be from 0 "
                f"to {classes - 1}. Get a fresh copy, or correct it."
            )
    job.reading["bytes"] = bool(xs[0].dtype == np.uint8)
    x = as_floats(np.concatenate(xs)[..., None])  # so that even flat rows of bytes are scaled
    x, y = x if xs[0].ndim == 3 else x.reshape(-1, *xs[0].shape[1:]), np.concatenate(ys)
    splits = sets_of(["train"] * (len(ys) - 1) + ["test"], map(len, ys))
    return Examples(x, y.astype(np.int32), list(range(classes)), splits)


def _find(folder: Path, name: str) -> Path:
    spellings = [stem + end for stem in (name, name.replace("-idx", ".idx")) for end in ("", ".gz")]
    for spelling in spellings:
        if (folder / spelling).is_file():
            return folder / spelling
    raise BadInput(f"data.path: {folder} has no {name}.gz. Give the folder with the four files.")


def idx_examples(job: Job) -> Examples:
    """A folder in MNIST's format, or with no `data.path` the data set of that name."""
    name = job.config.name
    folder = job.path if job.config.path else download(str(name))
    paths = [_find(folder, file) for file in IDX_FILES]
    x, y, test_x, test_y = map(read_idx, paths)
    job.default(validation=1 / 12)
    classes = 10 if name else int(y.max(initial=0)) + 1
    return _images({paths[1]: (x, y), paths[3]: (test_x, test_y)}, classes, job)


def cifar_examples(job: Job) -> Examples:
    paths = [job.path / name for name in CIFAR_FILES]
    require_room(paths, "CIFAR-10", 12, FEWER)
    return _images({path: read_cifar_batch(path) for path in paths}, 10, job)
