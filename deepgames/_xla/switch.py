"""The one switch between the faster forms in this package and plain JAX."""

import os

VARIABLE = "DEEPGAMES_PLAIN_JAX"
TRICKS = (
    "early_choice",
    "unmasked_stores",
    "columns",
    "nprop_kernel",
    "joint_gradient",
    "patches",
    "slab_sums",
    "cpu_precision",
    "ordering",
    "one_kernel",
    "quick_compile",
    "one_lapack_thread",
)


def is_on(trick: str) -> bool:
    """False if the variable is 1, or lists `trick`. It is read when a function is traced."""
    setting = os.environ.get(VARIABLE, "")
    off = {"": (), "0": (), "1": TRICKS}.get(setting, setting.split(","))
    if not {trick, *off} <= set(TRICKS):
        raise ValueError(
            f"{VARIABLE} must be 0, 1, or some of {','.join(TRICKS)}, but is {setting!r}."
        )
    return trick not in off
