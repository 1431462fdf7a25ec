"""Finding a folder's files and their splits, unpacking them, and reading arrays from them."""

import bz2
import contextlib
import gzip
import io
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.schema import DataConfig

SPLITS = ("train", "validation", "test")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|copying|citation)(\.(md|txt|rst|cff))?|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
BLOCK_BYTES = 1 << 24


def list_files(path: Path) -> list[Path]:
    """A file itself, or all but the hidden files under a folder, in the order of their names.

    Links are followed, and a folder that is reached in two ways is listed once.
    """
    if not path.is_dir():
        return [path]
    files, waiting, seen = list[Path](), [path], dict[Path, Path]()
    while waiting:
        folder = waiting.pop(0)
        first = seen.setdefault(real := folder.resolve(), folder)
        names = {split_of(each.relative_to(path)) for each in (first, folder)}
        if real in path.resolve().parents or (len(names) > 1 and first not in folder.parents):
            raise BadInput(
                f"data.path: {folder} leads to {real}, so some data would come twice. Remove it."
            )
        for entry in sorted(folder.glob("[!.]*")) if first == folder else ():
            if entry.is_dir():  # links wait, so that a folder is listed under its real name
                waiting.insert(len(waiting) if entry.is_symlink() else 0, entry)
            elif entry.is_file():
                files.append(entry)
            elif entry.is_symlink():
                raise BadInput(f"data.path: the link {entry} leads to no file. Mend or remove it.")
    if not files:
        raise BadInput(f"data.path: {path} has no files, other than hidden ones.")
    return sorted(files, key=lambda file: file.parts)


def is_document(file: Path) -> bool:
    """Whether it describes the data beside it, as a README does."""
    return bool(_DOCUMENT.fullmatch(file.name))


def words_of(name: str) -> list[str]:
    """In lower case, without a shard's numbers. LIBSVM's endings .tr and .t are spelt out."""
    name = re.sub(r"\.tr(?=\.|$)", ".train", re.sub(r"\.t(?=\.|$)", ".test", name))
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\d-of-\d", " ", name)
    return re.findall(r"[^\W\d_]+", name.lower())


def _naming_part(name: PurePath) -> tuple[str | None, set[str]]:
    """The split of the outermost part of a path that names just one, and its other words."""
    for words in map(words_of, name.parts):
        if len(splits := {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}) == 1:
            return splits.pop(), set(words) - SPLIT_WORDS.keys()
    return None, set()


def split_of(name: PurePath) -> str | None:
    """The split that a name such as `test/a.txt` or `fineweb_val_000000.bin` stands for."""
    return _naming_part(name)[0]


def _has_named_splits(path: Path, names: list[Path]) -> bool:
    """A folder in which only some files are named for splits is refused, unless by chance."""
    named = {name: _naming_part(name) for name in names}
    splits = {split for split, _ in named.values()}
    if None not in splits:
        return len(splits) > 1
    unnamed = [name for name in names if named[name][0] is None]
    spellings = {frozenset(words_of(name.name)) for name in unnamed}
    for name, (split, others) in named.items():
        # Beside books.txt, both test.txt and books_test.txt are meant. acid_test.txt is a title.
        if split in SPLITS[1:] and ("train" in splits or any(map(others.issubset, spellings))):
            raise BadInput(
                f"data.named_splits: in {path}, {name} is named for the {split} set, but "
                f"{unnamed[0]} is named for none. Set this key to true to train on the files "
                f"that have no such name, or to false to join all the files."
            )
    return False


def files_by_split(
    path: Path, files: list[Path], config: DataConfig, notes: list[str]
) -> dict[str, list[Path]]:
    """The files of each split that has any. With no such names, all are under "train"."""
    names = [file.relative_to(path) for file in files if not is_document(file)]
    if not (_has_named_splits(path, names) if config.named_splits is None else config.named_splits):
        if path.is_dir():
            kinds = ", ".join(sorted({file.suffix or "no suffix" for file in files})[:10])
            notes.append(f"Joined {len(files):,} file(s) ({kinds}), in the order of their names.")
        return {"train": files}
    found = {s: [path / n for n in names if (split_of(n) or "train") == s] for s in SPLITS}
    if not found["train"]:
        raise BadInput(f"data.path: {path} has files named for splits, but none for training.")
    for split, its in found.items():
        if its and getattr(config, split, None) is not None:
            raise BadInput(
                f"data.{split}: {its[0]} is named for the {split} set, so remove the key. A run "
                f"that was made with the key mixed that file with the rest, and cannot go on."
            )
        if its:
            notes.append(f"The {split} set is {len(its):,} file(s), from {its[0].name} on.")
    if documents := [file.name for file in files if is_document(file)]:
        notes.append(f"Left out {documents[:5]}.")
    return {split: its for split, its in found.items() if its}


def _open_zip(path: Path, _mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        if len(names := archive.namelist()) != 1:
            raise ValueError(f"it must hold one file, but holds {names[:24]}. Unpack it.")
        return archive.open(names[0])  # stays open after the archive is closed


OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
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
