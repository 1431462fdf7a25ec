import gzip
import os
import struct

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache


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


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """A folder in which this session's processes share compiled programs."""
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(scope="module")
def reuse_programs(compiled):
    """For modules that run one config many times. Gives the environment for a subprocess."""
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(compiled),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    yield os.environ | {name.upper(): str(value) for name, value in settings.items()}
    apply(before)
