import gzip
import struct

import numpy as np
import pytest


@pytest.fixture
def idx_folder(tmp_path):
    """A folder in MNIST's format: 24 + 6 images of 2 x 2, whose pixels count up from 0."""
    folder, pixels = tmp_path / "idx", np.arange(120, dtype=np.uint8).reshape(30, 2, 2)
    folder.mkdir()
    labels = np.arange(30, dtype=np.uint8) % 10
    for part, rows in {"train": slice(24), "t10k": slice(24, 30)}.items():
        for kind, array in {"images-idx3": pixels[rows], "labels-idx1": labels[rows]}.items():
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder
