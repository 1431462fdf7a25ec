"""Calling LAPACK, the library behind factorisations on the CPU, without stalling XLA."""

import contextlib
from typing import Any

from threadpoolctl import threadpool_limits


def one_lapack_thread() -> contextlib.AbstractContextManager[Any]:
    """OpenBLAS's workers spin for a tenth of a second after each call, which slows whole rounds.

    Its rounding also depends on their number, so a replay must be limited as its run was.
    """
    # JAX calls SciPy's LAPACK, which is slow to import and can be limited only once loaded.
    import scipy.linalg  # noqa: F401

    return threadpool_limits(1, user_api="blas")
