"""The files of a run folder."""

import contextlib
import itertools
import json
import math
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
import pandas as pd

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.schema import Config
from deepgames.lab.config.yaml_text import dump_yaml

_FORMULA = re.compile(r"\s*[-+=@].", re.DOTALL)
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Control characters but tab and newline, marks that reorder text, and bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def without_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before each cell or name that a spreadsheet would run, such as =1+1."""
    safe = table.copy()
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        safe[name] = pd.Series(map(_as_text, column), table.index, dtype=object)
    return safe.rename(columns=_as_text)


def printable(text: str) -> str:
    """With the characters that a terminal would obey spelt out, as Python spells them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


FORMAT = 3
LOCK = ".lock"
MANIFEST = "sweep.json"


def refuse_existing(out: Path | None) -> None:
    if (
        out is not None
        and out.exists()
        and (not out.is_dir() or any(p.name != LOCK for p in out.iterdir()))
    ):
        raise BadInput(f"--out {out} exists already, and is never overwritten. Choose another.")


def create_folder(out: Path | None, name: str) -> Path:
    """`out`, or a new folder under runs/."""
    refuse_existing(out)
    with blame("--out", OSError):
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            return out
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            folder = Path("runs") / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                continue
            break
    return folder


def require_writable(folder: Path) -> None:
    """Refuse, before any work, a folder that cannot be written or that could lead writes astray.

    Someone may have sent it, and archives and repositories carry links.
    """
    home = folder.resolve()
    for link in filter(Path.is_symlink, home.rglob("*")):
        if not (target := Path(os.path.realpath(link))).is_relative_to(home):
            raise BadInput(
                f"{link} is a link to {target}, so writing in {folder} could change files outside "
                f"it. Remove the link, or put a copy in its place."
            )
    with blame(f"{folder} cannot be written in. Copy it to a place that can", OSError):
        tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The operating system drops the lock when its process ends, however it ends."""
    require_writable(folder)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
        except filelock.Timeout:
            raise BadInput(f"Another process is writing {folder}. Wait, or stop it.") from None
        yield


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or all of the new one, even after a kill or on a full disk.

    A link at `path` is replaced, and not written through.
    """
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with writing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def require_new_file(out: Path) -> None:
    if os.path.lexists(out) or not out.parent.is_dir():
        raise BadInput(f"--out {out} must be a new file in a folder that exists.")


def plain(value: Any) -> Any:
    """JSON's types, with None for a number that is not finite."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "dtype"):
        return plain(np.asarray(value).tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: object) -> None:
    write_whole(path, json.dumps(plain(content), indent=2) + "\n")


def write_config(folder: Path, config: Config) -> None:
    write_whole(folder / "config.yaml", dump_yaml(config.as_dict()))


def _csv(table: pd.DataFrame, header: bool = True) -> str:
    finite = table.replace([np.inf, -np.inf], np.nan)
    return without_formulas(finite).to_csv(index=False, header=header, lineterminator="\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_whole(path, _csv(table))


def append_rows(path: Path, table: pd.DataFrame) -> None:
    """A log grows in place. Resuming cuts it back to the size that its checkpoint has noted."""
    if path.is_file() and path.stat().st_size:  # an earlier release may have begun it, with fewer
        table = table.iloc[:, : len(pd.read_csv(path, nrows=0).columns)]
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(_csv(table, header=file.tell() == 0))
        file.flush()
        os.fsync(file.fileno())


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    if (folder / MANIFEST).is_file():
        raise BadInput(f"{folder} is a sweep. Give one of its runs, as {folder / 'members/0000'}.")
    if not path.is_file() or not (folder / "config.yaml").is_file():
        raise BadInput(f"{folder} is not a run folder: it needs summary.json and config.yaml.")
    return read_versioned(path)


def read_versioned(path: Path) -> dict[str, Any]:
    folder = path.parent
    with blame(path, ValueError, OSError):
        summary = json.loads(path.read_bytes())
    if not isinstance(summary, dict) or not isinstance(summary.get("format"), int):
        raise BadInput(f"{folder} is not a run folder: its {path.name} has no format.")
    if summary["format"] > FORMAT:
        raise BadInput(
            f"{folder} has format {summary['format']}, and this version of deepgames reads up to "
            f"format {FORMAT}. Upgrade deepgames."
        )
    return summary


def member_folders(folder: Path) -> list[Path]:
    """By number, not by what the manifest says, so that it cannot point outside the sweep."""
    members = read_versioned(folder / MANIFEST)["members"]
    return [folder / f"members/{index:04}" for index in range(len(members))]
