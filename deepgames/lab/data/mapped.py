"""Arrays that stay in their files."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from deepgames.lab.config.bad_input import BadInput, blame

BLOCK_BYTES = 1 << 24


def map_npy(path: Path) -> np.memmap:
    with blame(f"{path} is not a readable .npy file", ValueError, OSError, EOFError):
        return np.lib.format.open_memmap(path, mode="r")


class FileArray:
    """An array in a file, which refuses to give rows once the file has changed.

    It is read and not mapped, since a map of a file that shrinks kills the process.
    """

    def __init__(
        self, path: Path, dtype: np.dtype, shape: tuple[int, ...], offset: int = 0
    ) -> None:
        self.path, self.dtype, self.shape, self.ndim = path, dtype, shape, len(shape)
        self._offset, self._is_by_rows, self._stamp = offset, True, self._stamp_now()

    @classmethod
    def of_npy(cls, path: Path) -> "FileArray":
        mapped = map_npy(path)
        array = cls(path, mapped.dtype, mapped.shape, mapped.offset)
        array._is_by_rows = mapped.flags.c_contiguous
        return array

    def _stamp_now(self) -> tuple[int, int, int]:
        status = self.path.stat()  # a program can set mtime back, but not ctime
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _require_unchanged(self) -> None:
        if self._stamp_now() != self._stamp:
            raise BadInput(
                f"{self.path} has changed since it was first read. Once its contents are as they "
                f"were, the run can be resumed."
            )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        with blame(f"{self.path} can no longer be read", OSError), io.FileIO(self.path) as file:
            yield file
            self._require_unchanged()  # afterwards, to catch a change during the read too

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        with self._opened() as file:
            if not self._is_by_rows:  # in Fortran's order, a row is strewn all over the file
                self._require_unchanged()
                return np.array(map_npy(self.path)[rows])
            if isinstance(rows, slice):
                span = range(len(self))[rows]
                starts, length = [span.start], len(span)
            else:
                starts, length = rows.tolist(), 1
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            pieces = np.empty((len(starts), length * row_bytes), np.uint8)
            for start, piece in zip(starts, pieces, strict=True):
                file.seek(self._offset + start * row_bytes)
                if file.readinto(piece.data) < len(piece):
                    raise OSError("it has changed, and now ends too soon.")
            return pieces.view(self.dtype).reshape(-1, *self.shape[1:])


AnyArray = np.ndarray | FileArray


def blocks(array: AnyArray) -> Iterator[tuple[int, np.ndarray]]:
    """Its rows a block at a time, each with the number of its first row."""
    step = max(BLOCK_BYTES // max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)
    for start in range(0, len(array), step):
        yield start, array[start : start + step]
