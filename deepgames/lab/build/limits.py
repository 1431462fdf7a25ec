"""Refusing a model that is too large from its shapes alone, before anything is made of it."""

from collections.abc import Callable, Mapping

import jax
from jaxtyping import PyTree

from deepgames.lab.config.bad_input import BadInput, blame
from deepgames.lab.config.catalogue import BUILT_INS
from deepgames.lab.config.schema import Call, Config
from deepgames.units.memory import require_device_memory, size_in_bytes

MOST_BLOCKS = 1000  # each is traced and compiled apart, and this many already take many minutes
MOST_STAGES = 24  # each doubles a resnet's width
COPIES = 4  # of the weights: themselves, their gradients, and the ledger's two sums


def _counts(model: Call | None) -> Mapping[str, int]:
    """The arguments that say how often a stock model repeats itself."""
    given = model.arguments if model and model.name in BUILT_INS["model"] else {}
    return {key: given[key] for key in ("depth", "stages") if type(given.get(key)) is int}


def require_room(config: Config, first_weights: Callable[[Call | None], PyTree]) -> None:
    """`first_weights` makes the weights of a `model` section. It is only traced."""

    def size(**changes: int) -> int:
        model = config.model and config.model.model_copy(update=changes)
        return size_in_bytes(jax.eval_shape(lambda: first_weights(model)))

    counts = _counts(config.model)
    depth, stages = counts.get("depth", 1), counts.get("stages", 1)
    if stages > MOST_STAGES:
        raise BadInput(f"model.stages: each doubles the width, so {stages:,} cannot fit in memory.")
    # Every block after the first is alike, so a deep model need not be traced.
    total = (one := size(depth=1)) + (depth - 1) * (size(depth=2) - one) if depth > 2 else size()
    advice = "Make it narrower or shallower, or lower data.vocabulary if it has one."
    with blame("model" if config.model else "network"):
        is_sharded = config.train.shard in ("units", "all")
        require_device_memory("One copy of it", total, COPIES, advice, may_be_sharded=is_sharded)
    if depth * stages > MOST_BLOCKS:
        raise BadInput(
            f"model.depth: {depth * stages:,} blocks would take hours to compile. Use at most "
            f"{MOST_BLOCKS:,}, or a model of your own that scans over its blocks."
        )
