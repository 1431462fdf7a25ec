"""Where a run's arrays live, on one device or a mesh; and what its hosts must agree on."""

import math
import os
import secrets
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.store.folder import write_whole
from deepgames.units.population import PopulationState, unit_axes
from deepgames.units.stacks import Stacked
from deepgames.units.trees import OptState, is_key


def is_writer() -> bool:
    return jax.process_index() == 0


def on_any_host(*flags: bool) -> list[bool]:
    """Hosts must stop, and gather checkpoints, in the same round."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def host_barrier() -> None:
    """Wait until every host has come this far."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("deepgames")


def host_copy(tree: PyTree) -> PyTree:
    """A copy in the hosts' memory, with keys as their data. Each holds only its devices' shards.

    It is made in the devices' queue, so nobody waits, and `tree` may be donated at once.
    """
    plain = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)
    return jax.tree.map(lambda leaf: _copied_to("pinned_host", leaf), plain)


def device_copy(tree: PyTree, like: PyTree) -> PyTree:
    """From a `host_copy`, with the kinds of key that `like` has."""

    def copy(leaf: jax.Array, wanted: PyTree) -> jax.Array:
        leaf = _copied_to("device", leaf)
        return jax.random.wrap_key_data(leaf, dtype=wanted.dtype) if is_key(wanted) else leaf

    return jax.tree.map(copy, tree, like)


def _copied_to(memory: str, array: jax.Array) -> jax.Array:
    sharding = array.sharding.with_memory_kind(memory)
    if array.is_fully_addressable:
        return jax.device_put(array, sharding, may_alias=False)
    shards = [_copied_to(memory, shard.data) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def gathered(tree: PyTree) -> PyTree[np.ndarray]:
    """Whole, on every host. Arrays pass through the devices one at a time."""

    def gather(array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable:
            return np.asarray(array)
        return multihost_utils.process_allgather(_copied_to("device", array), tiled=True)

    return jax.tree.map(gather, tree)


def _prime_factors(number: int) -> list[int]:
    least = next((factor for factor in range(2, number) if number % factor == 0), None)
    return [number] if least is None else [least, *_prime_factors(number // least)]


class Placement:
    """The mesh has an axis for each prime factor of the number of devices.

    So an array that cannot be split among them all, such as 12 odd matrices on 8, is split in part.
    """

    def __init__(self, shard: str | None) -> None:
        if shard is None and jax.process_count() > 1:
            raise BadInput("train.shard: with several hosts, give batch, units, all or members.")
        self.shard, self.devices = shard, jax.device_count() if shard else 1
        self.local_devices = jax.local_device_count() if shard else 1
        self.splits_batch = shard in ("batch", "all")
        self._axes = {f"devices{i}": size for i, size in enumerate(_prime_factors(self.devices))}
        # Not `jax.make_mesh`, which refuses GPUs on several hosts, as they are of several slices.
        grid = np.reshape(np.array(jax.devices()[: self.devices]), list(self._axes.values()))
        self.mesh = Mesh(grid, tuple(self._axes)) if shard else None

    def _sharding(self, *spec: tuple[str, ...] | None) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec(*spec))

    def along(self, axis: int | None = None) -> NamedSharding | None:
        return self._sharding(*([] if axis is None else [*[None] * axis, tuple(self._axes)]))

    def _by_shape(self, shape: tuple[int, ...], is_group: bool) -> NamedSharding | None:
        """As many ways as it divides, along as few axes as can be, and the longest first."""
        spec, free = dict[int, tuple[str, ...]](), dict(self._axes)
        for axis in sorted(
            range(len(shape)), key=lambda i: (-math.gcd(shape[i], self.devices), -shape[i], -i)
        ):
            length = shape[axis]
            for name, size in list(free.items()):
                if length and length % size == 0:
                    length //= free.pop(name)
                    spec[axis] = (*spec.get(axis, ()), name)
        members = [None] if is_group else []
        return self._sharding(*members, *map(spec.get, range(len(shape))))

    def of_state(self, shapes: PyTree, is_group: bool) -> PyTree:
        """A sharding for each leaf of one member's state, or one for them all."""
        if self.shard == "all":
            return jax.tree.map(lambda leaf: self._by_shape(leaf.shape, is_group), shapes)
        if self.shard != "units":
            return self.along(0 if self.shard == "members" and is_group else None)

        def split(leaf: PyTree, axis: int) -> PyTree:
            divides = leaf.ndim and leaf.shape[axis] % self.devices == 0
            return self.along(axis + is_group if divides else None)

        def by_units(state: OptState) -> PyTree:
            if not isinstance(state, Stacked):
                return jax.tree.map(split, state, unit_axes(state))
            one = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape[1:], v.dtype), state)
            return jax.tree.map(lambda leaf, axis: split(leaf, axis + 1), state, unit_axes(one))

        def place(node: PyTree) -> PyTree:
            if isinstance(node, PopulationState):
                return PopulationState(
                    {name: by_units(state) for name, state in node.layers.items()}
                )
            return split(node, node.ndim - 1)

        return jax.tree.map(place, shapes, is_leaf=lambda node: isinstance(node, PopulationState))

    def placed(self, tree: PyTree, sharding: PyTree, first: tuple[int, ...] = ()) -> PyTree:
        """Stand-ins for the arrays of `tree`, with the axes `first` put before their own."""

        def stand_in(leaf: PyTree, place: PyTree = None) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*first, *leaf.shape), leaf.dtype, sharding=place)

        shardings = [] if self.mesh is None else [jax.tree.broadcast(sharding, tree)]
        return jax.tree.map(stand_in, tree, *shardings)

    def of_batch(self, batch: PyTree, is_streamed: bool = False) -> PyTree:
        if self.shard == "units" and is_streamed:  # it arrives divided, and every device needs all
            return jax.lax.with_sharding_constraint(batch, self.along())
        if not self.splits_batch:
            return batch
        return jax.lax.with_sharding_constraint(batch, self.along(0))

    def of_columns(self, width: int) -> NamedSharding | None:
        """For a block of batches [rounds, width, ...], which devices divide if they can."""
        divides = self.shard in ("batch", "units", "all") and width % self.devices == 0
        return self.along(1 if divides else None)

    def own_columns(self, width: int) -> np.ndarray:
        """Those columns of such a block that this host's devices hold."""
        columns = np.arange(width)
        if (sharding := self.of_columns(width)) is None:
            return columns
        held: Any = sharding.addressable_devices_indices_map((1, width)).values()
        return np.unique([columns[index[1]] for index in held])

    def put_everywhere(self, tree: PyTree[np.ndarray]) -> PyTree[jax.Array]:
        """`jax.device_put` would first gather every host's copy, to see that they are equal."""
        if (sharding := self.along()) is None:
            return jax.device_put(tree)
        return jax.tree.map(
            lambda array: jax.make_array_from_process_local_data(sharding, array, array.shape), tree
        )

    def put_columns(self, columns: PyTree, width: int) -> PyTree:
        """The block on the devices, from each host's own columns."""
        if (sharding := self.of_columns(width)) is None:
            return jax.device_put(columns)

        def put(part: np.ndarray) -> jax.Array:
            shape = (len(part), width, *part.shape[2:])
            return jax.make_array_from_process_local_data(sharding, part, shape)

        return jax.tree.map(put, columns)


PROBE = ".hosts"


def first_hosts(text: str) -> str:
    """The first host's `text`, on every host."""
    if jax.process_count() == 1:
        return text
    encoded = np.frombuffer(os.fsencode(text), np.uint8)
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(encoded))))
    sent = multihost_utils.broadcast_one_to_all(
        encoded if is_writer() else np.zeros(length, np.uint8)
    )
    return os.fsdecode(np.asarray(sent, np.uint8).tobytes())


def is_shared(folder: Path) -> bool:
    """Whether there are several hosts, and `folder` is one and the same on them all."""
    if jax.process_count() == 1:
        return False
    probe, token = folder / PROBE, secrets.token_hex(16)
    if is_writer():
        write_whole(probe, token)
    token = first_hosts(token)
    (is_unseen,) = on_any_host(not probe.is_file() or probe.read_text("ascii") != token)
    if is_writer():
        probe.unlink()
    return not is_unseen


def require_one_data_set(fingerprint: str) -> None:
    """Each host feeds its own devices, so nothing else would notice that their data differ."""
    if any(on_any_host(first_hosts(fingerprint) != fingerprint)):
        raise BadInput("The hosts have different data. Give each a copy of the same files.")
