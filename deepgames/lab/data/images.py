"""MNIST's IDX format, gzipped or not, and CIFAR-10's binary batches."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.data.arrays import FEWER, as_inputs
from deepgames.lab.data.dataset import Examples, sets_of
from deepgames.units.memory import require_memory

IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
CIFAR_FILES = [*(f"data_batch_{index}.bin" for index in range(1, 6)), "test_batch.bin"]
_CIFAR_RECORD = 1 + 3 * 32 * 32


def read_idx(path: Path) -> np.ndarray:
    opener = gzip.open if path.suffix == ".gz" else open
    damaged = f"{path} is truncated or damaged; get a fresh copy"
    with blame(damaged, OSError, EOFError, zlib.error), opener(path, "rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not magic[3]:
            raise BadInput(f"{path} is not an IDX file. A gzipped one must end in .gz.")
        header = file.read(4 * magic[3])
        if len(header) < 4 * magic[3]:
            raise EOFError("its header is cut short")
        shape, dtype = np.frombuffer(header, ">u4").tolist(), np.dtype(_DTYPES[magic[2]])
        with blame(path):
            require_memory("Its array", 4 * math.prod(shape), 3, FEWER)
        size = math.prod(shape) * dtype.itemsize
        body = file.read(size + 1)
        if len(body) != size:
            found = "more" if len(body) > size else f"{len(body):,}"
            raise EOFError(f"its header promises {size:,} bytes, and it has {found}")
    return np.frombuffer(body, dtype).reshape(shape)


def _find(folder: Path, name: str) -> Path:
    spellings = [stem + end for stem in (name, name.replace("-idx", ".idx")) for end in ("", ".gz")]
    for spelling in spellings:
        if (folder / spelling).is_file():
            return folder / spelling
    raise BadInput(f"data.path: {folder} has no {name}.gz. Give the folder with the four files.")


def _read_pair(images: Path, labels: Path, classes: int | None) -> tuple[np.ndarray, np.ndarray]:
    x, y = read_idx(images), read_idx(labels)
    if x.ndim < 2 or y.shape != x.shape[:1] or y.dtype.kind not in "iu" or not len(y):
        raise BadInput(
            f"{images} has shape {x.shape} and {labels} has {y.dtype} of shape {y.shape}. "
            f"Each image needs one integer label."
        )
    if len(wrong := np.flatnonzero((y < 0) | (y >= (classes or np.inf)))):
        expected = f"from 0 to {classes - 1}" if classes else "0 or more"
        raise BadInput(
            f"{labels}: example {wrong[0]} has label {y[wrong[0]]}, but labels must be "
            f"{expected}. Get a fresh copy, or correct it."
        )
    return x, y


def read_idx_folder(folder: Path, classes: int | None = None) -> Examples:
    """Bytes are scaled to [0, 1]. One training example in twelve is for validation."""
    paths = [_find(folder, name) for name in IDX_FILES]
    x, y = _read_pair(paths[0], paths[1], classes)
    classes = classes or int(y.max()) + 1
    test_x, test_y = _read_pair(paths[2], paths[3], classes)
    if x.shape[1:] != test_x.shape[1:] or x.dtype != test_x.dtype:
        raise BadInput(
            f"{paths[0]} has {x.dtype} images of shape {x.shape[1:]}, but {paths[2]} has "
            f"{test_x.dtype} images of shape {test_x.shape[1:]}."
        )
    images = np.concatenate([x, test_x]).astype(np.float32)
    images /= 255 if x.dtype == np.uint8 else 1
    return Examples(
        x=images[..., None] if images.ndim == 3 else images,
        y=np.concatenate([y, test_y]).astype(np.int32),
        classes=list(range(classes)),
        sets=sets_of([("train", len(x)), ("test", len(test_x))]),
        validation_share=1 / 12,
        reading={"bytes": bool(x.dtype == np.uint8)},
    )


def read_cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    raw = np.fromfile(path, np.uint8)
    if not len(raw) or len(raw) % _CIFAR_RECORD:
        raise ValueError(
            f"{path.name} is truncated: it is not a whole number of 3,073-byte records."
        )
    records = raw.reshape(-1, _CIFAR_RECORD)
    if records[:, 0].max() > 9:
        raise ValueError(f"{path.name} has the label {records[:, 0].max()}; labels are 0 to 9.")
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]


def cifar_examples(folder: Path) -> Examples:
    require_memory("CIFAR-10", 4 * sum((folder / f).stat().st_size for f in CIFAR_FILES), 3, FEWER)
    images, labels = zip(*(read_cifar_batch(folder / name) for name in CIFAR_FILES), strict=True)
    y = np.concatenate(labels).astype(np.int32)
    sets = sets_of([("train", len(y) - len(labels[-1])), ("test", len(labels[-1]))])
    return Examples(
        as_inputs(np.concatenate(images)), y, list(range(10)), sets, reading={"bytes": True}
    )
