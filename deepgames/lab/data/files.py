"""Finding a folder's files and their splits, unpacking them, and reading arrays from them."""

import bz2
import contextlib
import gzip
import io
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.data.dataset import SPLITS, Job
from deepgames.units.memory import require_memory

Files = dict[Path, str]  # each one's split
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


def data_files(path: Path, kind: str, notes: list[str]) -> list[Path]:
    """A file; or a folder's files with the format's suffix, or else all but its documents."""
    if not path.is_dir():
        return [path]
    files = [file for file in list_files(path) if not _DOCUMENT.fullmatch(file.name)]
    # Spark leaves _SUCCESS and _temporary beside its parts.
    usable = [file for file in files if "/_" not in f"/{file.relative_to(path).as_posix()}"]
    if not usable:
        raise ValueError("it has no files of data.")
    suffixes = {"csv": "csv|tsv", "parquet": "parquet|pq"}.get(kind, kind)
    ending = re.compile(rf"\.({suffixes})(\.(gz|gzip|bz2|xz|zip))?$", re.IGNORECASE)
    kept = [file for file in usable if ending.search(file.name)] or usable
    if left := set(files) - set(kept):
        why = f"are not {kind} or begin with _"
        notes.append(f"Left out {len(left):,} file(s) that {why}, such as {min(left).name}.")
    return kept


def words_of(name: str) -> list[str]:
    """In lower case, without a shard's numbers. LIBSVM's endings .tr and .t are spelt out."""
    name = re.sub(r"\.tr(?=\.|$)", ".train", re.sub(r"\.t(?=\.|$)", ".test", name))
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\d-of-\d", " ", name)
    return re.findall(r"[^\W\d_]+", re.sub("(?=set|data)", " ", name.lower()))  # as in testset


def common_folder(files: Iterable[Path]) -> Path:
    """The innermost that holds them all. Its name, such as `training_data`, is no file's split."""
    return Path(os.path.commonpath([file.parent for file in files] or [Path()]))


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
        is_meant = split and any(map(others.issubset, spellings))
        if is_meant or (split in SPLITS[1:] and "train" in splits):
            raise BadInput(
                f"data.named_splits: in {path}, {name} is named for the {split} set, but "
                f"{unnamed[0]} is named for none. Name it for train, val or test; or set this key "
                f"to true to train on the files with no such name, or to false to join them all."
            )
    return False


def by_split(files: list[Path], job: Job) -> Files:
    """In the order of their splits. With no names for splits, all are for training."""
    data = [file for file in files if not _DOCUMENT.fullmatch(file.name)]
    path, is_named = common_folder(data) if job.path.is_dir() else job.path, job.config.named_splits
    names = [file.relative_to(path) for file in data]
    if not (_has_named_splits(path, names) if is_named is None else is_named):
        if path.is_dir():
            kinds = ", ".join(sorted({file.suffix or "no suffix" for file in files})[:10])
            job.note(f"Joined {len(files):,} file(s) ({kinds}), in the order of their names.")
        return dict.fromkeys(files, "train")
    found = Files()
    for split in SPLITS:
        if its := [path / name for name in names if (split_of(name) or "train") == split]:
            job.note(f"The {split} set is {len(its):,} file(s), from {its[0].name} on.")
            found |= dict.fromkeys(its, split)
    if "train" not in found.values():
        raise BadInput(f"data.path: {path} has files named for splits, but none for training.")
    if documents := [file.name for file in files if file not in found]:
        job.note(f"Left out {documents[:5]}.")
    return found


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


def _unpacked_size(path: Path) -> int:
    if zipfile.is_zipfile(path):  # as workbooks and NPZ files are
        with blame(path, *DAMAGE), zipfile.ZipFile(path) as archive:
            return sum(part.file_size for part in archive.filelist)
    with unpacked(path) as file:
        return file.seek(0, io.SEEK_END)


def require_room(files: Iterable[Path], what: str, factor: int, advice: str) -> None:
    """Refuse files whose reading, at `factor` times their unpacked size, would not fit."""
    require_memory(f"Reading {what}", factor * sum(map(_unpacked_size, files)), 1, advice)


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
        self, path: Path, dtype: np.dtype, shape: tuple[int, ...], offset: int | None = 0
    ) -> None:
        self.path, self.dtype, self.shape, self.ndim = path, dtype, shape, len(shape)
        self._offset = offset  # None in Fortran's order, where a row is strewn all over the file
        self._stamp = self._stamp_now()

    @classmethod
    def of_npy(cls, path: Path) -> "FileArray":
        mapped = map_npy(path)
        offset = mapped.offset if mapped.flags.c_contiguous else None
        return cls(path, mapped.dtype, mapped.shape, offset)

    def _stamp_now(self) -> tuple[int, int, int]:
        status = self.path.stat()  # a program can set mtime back, but not ctime
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _require_unchanged(self) -> None:
        if self._stamp_now() != self._stamp:
            raise BadInput(
                f"{self.path} has changed since it was first read. Once its contents are as they "
                f"were, the run can be resumed."
            )

    def __len__(self) -> int:
        return self.shape[0]

    def _runs(self, offset: int, starts: list[int], length: int) -> np.ndarray:
        """`length` rows from each of the `starts`, one run after another."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        pieces = np.empty((len(starts), length * row_bytes), np.uint8)
        with io.FileIO(self.path) as file:
            for start, piece in zip(starts, pieces, strict=True):
                file.seek(offset + start * row_bytes)
                if file.readinto(piece.data) < len(piece):
                    raise OSError("it has changed, and now ends too soon.")
        return pieces.view(self.dtype).reshape(-1, *self.shape[1:])

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        with blame(f"{self.path} can no longer be read", OSError):
            if self._offset is None:
                self._require_unchanged()
                found = np.array(map_npy(self.path)[rows])
            elif isinstance(rows, slice):
                span = range(len(self))[rows]
                found = self._runs(self._offset, [span.start], len(span))
            else:
                found = self._runs(self._offset, rows.tolist(), 1)
            self._require_unchanged()  # afterwards, to catch a change during the read too
        return found


AnyArray = np.ndarray | FileArray
