"""A game's whole state on disk, as orbax checkpoints named by round."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.store.folder import FORMAT, read_summary
from deepgames.lab.store.naming import from_format_1, from_format_2, names_of
from deepgames.units.trees import Params, is_key

EVALUATED = "evaluated:"  # before the names of the weights to predict with, where they differ
_MANIFEST, _OWN_STORE = "manifest.ocdbt", "ocdbt.process_0"
_WRITER = ThreadPoolExecutor(1)


def key_kinds(state: PyTree) -> dict[str, str]:
    """The generator of each random key, by the key's name."""
    named = zip(names_of(state), jax.tree.leaves(state), strict=True)
    return {name: str(leaf.dtype) for name, leaf in named if name and is_key(leaf)}


@dataclasses.dataclass
class Checkpoint:
    """Its arrays stay on the disk until they are asked for."""

    folder: Path
    rounds: int
    format: int
    progress: dict[str, Any]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Path]:
        with (
            blame(f"{self.folder / 'checkpoints'} cannot be read", Exception),
            _plainly_named(self.folder / "checkpoints") as path,
            _merged(path / str(self.rounds) / "state") as state,
        ):
            yield state

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """All of them, whole and on the host, under the names of format 2 or later."""
        with self._opened() as state:
            stored = _read(state, dict.fromkeys(_shapes_in(state)))
        return from_format_1(stored) if self.format == 1 else stored

    def state(self, like: PyTree, *, to_predict: bool = False) -> PyTree:
        """The state, which must have the shapes of `like`. `to_predict`, that may be only part.

        Where `like` has shardings, each host reads only its own devices' shards. An older format
        is read whole, so that it can be migrated.
        """
        leaves, structure = jax.tree.flatten(like)
        names = names_of(like)
        wanted = {name: leaf for name, leaf in zip(names, leaves, strict=True) if name}
        self._require_same_keys(like)
        if self.format == FORMAT:
            with self._opened() as state:
                shapes = _shapes_in(state)
            stored = self._stored_names(wanted, shapes, to_predict)
            with self._opened() as state:
                found = _read(state, {stored[n]: leaf.sharding for n, leaf in wanted.items()})
        else:
            found = from_format_2(self.arrays, like)
            stored = self._stored_names(wanted, {n: v.shape for n, v in found.items()}, to_predict)

        def rebuild(name: str | None, leaf: PyTree) -> jax.Array:
            value = np.zeros(leaf.shape, leaf.dtype) if name is None else found[stored[name]]
            if leaf.sharding is not None and not isinstance(value, jax.Array):
                value = jax.make_array_from_process_local_data(leaf.sharding, value, value.shape)
            if is_key(leaf):
                return jax.random.wrap_key_data(jnp.asarray(value), dtype=leaf.dtype)
            return jnp.asarray(value, leaf.dtype)

        return jax.tree.unflatten(structure, map(rebuild, names, leaves))

    def _require_same_keys(self, like: PyTree) -> None:
        for name, kind in key_kinds(like).items():
            if (was := self.progress.get("key_kinds", {}).get(name, kind)) != kind:
                raise BadInput(
                    f"The checkpoint in {self.folder} has a {was} at {name}, but here that would "
                    f"be a {kind}, which draws other numbers. Set JAX_DEFAULT_PRNG_IMPL as it was "
                    f"for the run."
                )

    def _stored_names(
        self,
        wanted: dict[str, jax.Array],
        shapes: dict[str, tuple[int, ...]],
        to_predict: bool,
    ) -> dict[str, str]:
        """The stored array to read for each that is `wanted`. Refuses any that does not fit."""
        stored = {n: EVALUATED + n if to_predict and EVALUATED + n in shapes else n for n in wanted}
        for name, leaf in wanted.items():
            plain = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
            if shapes.get(stored[name]) != plain.shape:
                raise self._misfit(f"does not fit its config at {name}")
        others = [name for name in shapes if name not in wanted and not name.startswith(EVALUATED)]
        if others and not to_predict:
            raise self._misfit(f"has {min(others)}, which its config does not")
        return stored

    def _misfit(self, fault: str) -> BadInput:
        reason = (
            " If the model is as it was, the release that began the run misread its layers or "
            "their roles, so it cannot be played on or replayed. Its weights can still be used to "
            "predict, to export, and as train.start_from."
        )
        reason = reason if self.format < FORMAT else ""
        return BadInput(f"The checkpoint in {self.folder} {fault}.{reason}")

    def weights(self) -> dict[str, np.ndarray]:
        """The arrays that the model predicts with, by the names that plain Flax gives them."""
        names = self.progress.get("weight_names") or {  # format 1 had only Linen's models
            name.removeprefix("collections:").replace(":", "/"): name
            for name in self.arrays
            if name.startswith(("params:", "collections:"))
        }
        return {
            n: self.arrays.get(EVALUATED + stored, self.arrays[stored])
            for n, stored in names.items()
        }


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """A link to `folder`. orbax takes [ and * in a path for a pattern, and rewrites a backslash."""
    if os.name == "nt":  # where making a link needs a privilege
        yield folder.absolute()
        return
    # After a failed write, orbax's threads may still be at work there, and must not hide the cause.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (link := Path(scratch) / "checkpoints").symlink_to(folder.absolute())
        yield link


def _manager(checkpoints: Path, together: bool) -> ocp.CheckpointManager:
    alone = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    options = ocp.CheckpointManagerOptions(
        create=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions() if together else alone,
        enable_async_checkpointing=True,
        cleanup_tmp_directories=True,
    )
    return ocp.CheckpointManager(checkpoints, options=options)


def _shapes_in(state: Path) -> dict[str, tuple[int, ...]]:
    about = ocp.StandardCheckpointHandler().metadata(state).tree
    return {name: tuple(array.shape) for name, array in about.items()}


def _read(state: Path, shardings: dict[str, jax.sharding.Sharding | None]) -> dict[str, Any]:
    """The arrays that are named, in NumPy where they have no sharding. No other host takes part."""
    how = {
        name: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(np.ndarray)
        for name, sharding in shardings.items()
    }
    args = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), restore_args=how, partial_restore=True)
    return ocp.PyTreeCheckpointHandler().restore(state, args=args)


@contextlib.contextmanager
def _merged(state: Path) -> Iterator[Path]:
    """Under a path with brackets, format 1 kept its arrays in their writer's store alone.

    This gives a copy in which that store is the main one, so the folder need not be writable.
    """
    if (state / _MANIFEST).exists() or not (state / _OWN_STORE).is_dir():
        yield state
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(state, Path(scratch) / "state")
        yield shutil.copytree(copy / _OWN_STORE, copy, dirs_exist_ok=True)


def _by_name(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    return {
        prefix + name: jax.random.key_data(leaf) if is_key(leaf) else leaf
        for name, leaf in zip(names_of(tree), jax.tree.leaves(tree), strict=True)
        if name is not None
    }


def _is_spread(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def _own_bytes(array: Any) -> list[bytes]:
    pieces = [shard.data for shard in array.addressable_shards] if _is_spread(array) else [array]
    return [np.asarray(piece).tobytes() for piece in pieces]


def _on_any_host(flag: bool, together: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.array(flag)).any()) if together else flag


class Saving:
    """A checkpoint that is written, and read back bit for bit, beside the training.

    Arrays are stored by name, so that no class of ours is in the format. They must not be donated
    meanwhile. If hosts write `together`, each writes and reads back its own share of them, and all
    must call `finish`. Only that deletes older checkpoints.
    """

    def __init__(
        self,
        folder: Path,
        rounds: int,
        state: PyTree,
        progress: dict[str, Any],
        evaluated: Params | None,
        *,
        keep_last: int = 1,
        keep_round: int | None = None,
        together: bool = False,
    ) -> None:
        self.folder, self.rounds, self.together = folder, rounds, together
        self._keep_last, self._keep_round = keep_last, keep_round
        arrays = _by_name(state) | _by_name({"params": evaluated}, EVALUATED)
        (folder / "checkpoints").mkdir(exist_ok=True)
        steps = self._steps(arrays, progress | {"format": FORMAT})
        if _on_any_host(rounds in kept_rounds(folder), together):
            steps.close()
        elif together:
            next(steps)  # hosts meet on their devices, so this must keep its turn among the rounds
        self._written = _WRITER.submit(list, steps)

    def _steps(
        self, arrays: dict[str, Any], progress: dict[str, Any]
    ) -> Generator[None, None, None]:
        """It yields once orbax has begun to write. From there on, no step needs a device."""
        arrays = {name: v if _is_spread(v) else np.asarray(v) for name, v in arrays.items()}
        with _plainly_named(self.folder / "checkpoints") as path:
            manager = _manager(path, self.together)
            try:
                items = ocp.args.Composite(
                    state=ocp.args.StandardSave(arrays), progress=ocp.args.JsonSave(progress)
                )
                manager.save(self.rounds, args=items)  # into a temporary folder, later renamed
                yield
            finally:
                manager.close()  # which waits
            shardings = {name: v.sharding if _is_spread(v) else None for name, v in arrays.items()}
            stored = _read(path / str(self.rounds) / "state", shardings)
        if any(_own_bytes(stored[name]) != _own_bytes(v) for name, v in arrays.items()):
            raise ValueError("it does not read back as it was written")

    def is_written(self) -> bool:
        """Whether `finish` would not have to wait for this host."""
        return self._written.done()

    def finish(self) -> None:
        """Wait for it. If it is sound, older checkpoints are deleted, and if not, it is."""
        error, checkpoints = self._written.exception(), self.folder / "checkpoints"
        is_first_host = not self.together or jax.process_index() == 0
        if _on_any_host(error is not None, self.together):
            shutil.rmtree(checkpoints / str(self.rounds), ignore_errors=True)
            # The array store buries the system's reason in a page of its own details.
            code = re.search(r"os_error_code='(\d+)'", str(error))
            why = os.strerror(int(code[1])) if code else error or "another host could not"
            raise OSError(f"Could not write a checkpoint in {self.folder}: {why}") from error
        older = set(kept_rounds(self.folder)[: -self._keep_last]) if is_first_host else set()
        for rounds in older - {self.rounds, self._keep_round}:
            _delete(checkpoints, rounds)


def kept_rounds(folder: Path) -> list[int]:
    names = os.listdir(folder / "checkpoints") if (folder / "checkpoints").is_dir() else []
    return sorted(int(name) for name in names if name.isdecimal())


def _delete(checkpoints: Path, step: int) -> None:
    """It is renamed first, so that a kill cannot leave half of one under its round."""
    shutil.rmtree(doomed := checkpoints / ".deleted", ignore_errors=True)
    (checkpoints / str(step)).rename(doomed)
    shutil.rmtree(doomed)


def choose_checkpoint(folder: Path, which: str | int) -> Checkpoint:
    """A run's "last" or "best" checkpoint, or the one that it kept of a round."""
    summary = read_summary(folder)
    if (last := read_checkpoint(folder)) is None:
        raise BadInput(f"{folder} has no checkpoint yet. Resume it first.")
    if which == "best":
        if not last.progress["rules"].get("train.keep_best"):
            raise BadInput("--checkpoint best: the run was made without train.keep_best=true.")
        # A run's closing row comes after its last checkpoint, so only the summary knows of it.
        is_ended = summary["status"] != "interrupted"
        if (which := summary["best_round"] if is_ended else last.progress["best"][0]) is None:
            raise BadInput("--checkpoint best: the run has had no finite validation loss.")
    if str(which) in ("last", str(last.progress["rounds"])):
        return last
    kept = list(map(str, kept_rounds(folder)))
    if str(which) not in kept or (found := read_checkpoint(folder, int(which))) is None:
        raise BadInput(
            f"--checkpoint: {folder} has no checkpoint {which!r}. Give last, best, or one of the "
            f"rounds that it kept: {', '.join(kept)}."
        )
    return found


def read_checkpoint(folder: Path, rounds: int | None = None) -> Checkpoint | None:
    """That of a round, or else the latest, if there is one."""
    if not (kept := kept_rounds(folder)):
        return None
    rounds = kept[-1] if rounds is None else rounds
    with blame(f"{folder / 'checkpoints'} cannot be read", OSError, ValueError, TypeError):
        path = folder / "checkpoints" / str(rounds) / "progress" / "metadata"
        progress = dict(json.loads(path.read_bytes()))
    # A resumed folder has the new format before its next checkpoint does, so each says its own.
    return Checkpoint(folder, rounds, progress.pop("format", 1), progress)
