"""The weights that a run starts from, as a safetensors file holds them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.data.meaning import Meaning, meaning_of

KEPT_ORIGIN = re.compile(r"start-[0-9a-f]{32}\.safetensors")


class Origin(NamedTuple):
    """The arrays that a run starts from, by name, and where they first came from."""

    arrays: dict[str, np.ndarray]
    place: str
    meaning: Meaning | None = None  # of its inputs and outputs; another program's file has none

    def kept_name(self) -> str:
        """A copy is named by the hash of its arrays, which is how a change to it is noticed."""
        digest = hashlib.sha256()
        for name, values in sorted(self.arrays.items()):
            digest.update(repr((name, values.dtype.name, values.shape)).encode())
            digest.update(values.tobytes())
        if self.meaning is not None:
            digest.update(json.dumps(self.meaning).encode())
        return f"start-{digest.hexdigest()[:32]}.safetensors"


def origin_path(text: str) -> Path:
    with blame("train.start_from", RuntimeError):  # such as ~ before an unknown user
        return Path(text).expanduser().absolute()


def read_meaning(text: str) -> Meaning | None:
    """Of a run folder or a safetensors file, without reading its weights."""
    if (facts := (path := origin_path(text)) / "preprocessing.json").is_file():
        with blame(f"train.start_from: {facts}", Exception):
            return meaning_of(json.loads(facts.read_bytes()))
    if not path.is_file():
        return None
    with _opened(path) as file:
        return json.loads((file.metadata() or {}).get("meaning", "null"))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safetensors.safe_open]:
    with (
        blame(f"train.start_from: {path} cannot be read as safetensors", Exception),
        safetensors.safe_open(path, "numpy") as file,
    ):
        yield file


def read_origin(text: str) -> Origin:
    """Of a user's file, or of the copy that a run folder keeps."""
    is_kept = KEPT_ORIGIN.fullmatch((path := origin_path(text)).name)
    if not path.is_file():
        fix = "Restore it." if is_kept else "Give a run folder or a safetensors file."
        raise BadInput(f"train.start_from: there is no file {path}. {fix}")
    with _opened(path) as file:
        for name in file.keys():
            # Such weights mean nothing without scales, which each program keeps in its own way.
            if (dtype := file.get_slice(name).get_dtype()).startswith(("F8", "F6", "F4")):
                raise BadInput(
                    f"train.start_from: {path} holds {name} as float{dtype[1]} ({dtype}), which "
                    f"is not read. Save the weights as bfloat16, float16 or float32."
                )
        arrays, metadata = {n: file.get_tensor(n) for n in file.keys()}, file.metadata() or {}
    place = metadata.get("origin", str(path)) if is_kept else str(path)
    origin = Origin(arrays, place, read_meaning(text))
    if is_kept and origin.kept_name() != path.name:
        raise BadInput(f"train.start_from: {path} has been changed. Restore it.")
    return origin
