"""Sorting a sweep's members into groups that share one compilation and fit in memory."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from deepgames.lab.build.experiment import Experiment
from deepgames.lab.config.bad_input import BadInput
from deepgames.lab.config.flat_keys import Key, flatten, may_be_traced, with_numbers
from deepgames.lab.train.engine import EVALUATION_BYTES, Engine
from deepgames.lab.train.placement import Placement
from deepgames.units.memory import accelerator_memory, host_memory, readable

MAX_GROUP = 64
ROW_BYTES = 1000  # on the host, for each unit's row while units.csv is written


@dataclasses.dataclass
class Family:
    """Members of one structure, by their numbers, and the keys in which they differ."""

    traced: list[Key]
    members: list[int]


def _can_trace(experiment: Experiment, keys: Sequence[Key]) -> bool:
    batch = experiment.sample(1)

    def first_round(numbers: dict[Key, jax.Array]) -> object:
        _, game = experiment.build(with_numbers(experiment.config, numbers))
        return game.step(experiment.start(game, 0), batch)

    try:
        jax.eval_shape(first_round, dict.fromkeys(keys, np.float32(1)))
    except Exception:  # the number sets a shape, or somebody's Python `if` reads it
        return False
    return True


def _need(engine: Engine) -> tuple[int, int]:
    """Bytes needed and bytes held, on the device or on the host, whichever is the fuller."""
    experiment, device = engine.experiment, accelerator_memory()
    units = sum(layer.units for layer in experiment.game.roster(experiment.shapes).values())
    # The host keeps its devices' shares of the state to go back to, and as many again for members
    # that wait. One member's is copied for a checkpoint, and read back.
    shapes, placement = experiment.shapes, engine.placement
    placed = jax.tree.leaves(placement.placed(shapes, placement.of_state(shapes, False)))
    share = sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape)
        * leaf.dtype.itemsize
        for leaf in placed
    )
    copies = 2 * len(engine.members) / (placement.devices if placement.shard == "members" else 1)
    writing = math.ceil((copies + 2) * share * placement.local_devices) + ROW_BYTES * units
    on_host = engine.feed.host_bytes + writing
    if device is None:
        return on_host + engine.device_bytes() * engine.placement.local_devices, host_memory()
    return max((on_host, host_memory()), (engine.device_bytes(), device), key=lambda p: p[0] / p[1])


def fitted(family: Family, experiments: Sequence[Experiment]) -> tuple[Engine, list[list[int]]]:
    """A compiled engine, and the groups for it: as large as XLA says that memory can hold.

    Groups are equally long, the last filled up with repeats.
    """
    members, most, evaluated = family.members, MAX_GROUP, EVALUATION_BYTES
    first = experiments[members[0]]
    placement = Placement(first.config.train.shard)
    step = placement.devices if placement.shard == "members" and len(members) > 1 else 1
    while True:
        size = math.ceil(len(members) / math.ceil(len(members) / most) / step) * step
        groups = [members[at : at + size] for at in range(0, len(members), size)]
        groups[-1] += groups[-1][-1:] * (size - len(groups[-1]))
        group = [experiments[index] for index in groups[0]]
        engine = Engine(*group, traced=family.traced, evaluation_bytes=evaluated)
        needed, held = _need(engine)
        if needed <= held:
            return engine, groups
        if size > step:
            most = max(min(size * held // needed, size - step), 1)
        elif evaluated:
            evaluated = 0
        else:
            raise BadInput(
                f"This run needs {readable(needed)} for its data, its state and its compiled "
                f"step, but memory holds {readable(held)}. Narrow the network, lower "
                f"train.batch_size, or choose a lighter player."
            )


def _alike(configs: dict[int, dict[Key, Any]], free: Callable[..., bool]) -> list[list[int]]:
    found: dict[str, list[int]] = {}
    for index, config in configs.items():
        kept = [(k, None if k == ("seed",) or free(k, v) else v) for k, v in sorted(config.items())]
        found.setdefault(repr(kept), []).append(index)
    return list(found.values())


def families(experiments: Sequence[Experiment]) -> list[Family]:
    """Also checks each structure, so that bad input is refused before anything trains."""
    configs = {index: flatten(one.config.as_dict()) for index, one in enumerate(experiments)}
    found = []
    for similar in _alike(configs, may_be_traced):
        first, keys = experiments[similar[0]], {index: configs[index] for index in similar}
        varying = [k for k, v in keys[similar[0]].items() if any(c[k] != v for c in keys.values())]
        traced = [key for key in varying if key != ("seed",)]
        if traced and not _can_trace(first, traced):
            traced = [key for key in traced if _can_trace(first, [key])]
            traced = traced if _can_trace(first, traced) else []
        for members in _alike(keys, lambda key, _, traced=traced: key in traced):
            (one := experiments[members[0]]).check()
            if one.setup.has_one_start and len({keys[index]["seed",] for index in members}) > 1:
                one.catalogue.warn(
                    "Every seed starts from the same weights, so intervals are too narrow. Give "
                    "the model as a function that takes `rngs` or `key`."
                )
            found.append(Family(traced, members))
    return found
