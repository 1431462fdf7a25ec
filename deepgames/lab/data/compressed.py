"""Opening a file that may be compressed."""

import bz2
import contextlib
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from deepgames.lab.config.bad_input import BadInput, blame

DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def _open_zip(path: Path, _mode: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        if len(names := archive.namelist()) != 1:
            raise ValueError(f"it must hold one file, but holds {names[:24]}. Unpack it.")
        return archive.open(names[0])  # stays open after the archive is closed


OPENERS: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Any]:
    """Its bytes, decompressed as its suffix says."""
    with blame(f"{path} could not be unpacked", *DAMAGE, RuntimeError):  # as for a password
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file


def unpacked_size(files: Sequence[Path]) -> int:
    size = 0
    for path in files:
        with unpacked(path) as file:
            size += file.seek(0, io.SEEK_END)
    return size


def read_text(path: Path, encoding: str | None) -> str:
    """Every kind of line end becomes a line feed."""
    encoding = encoding or "utf-8-sig"
    advice = f"{path} is not {encoding} text; set data.encoding (cp1252, utf-16) or data.format"
    with unpacked(path) as file, blame(advice, UnicodeError, LookupError):
        text = io.TextIOWrapper(file, encoding).read()
    if text.count("\0") > len(text) / 4:
        raise BadInput(f"{advice}.")
    return text
