"""Keeping LAPACK's threads off the cores that XLA is using."""

import contextlib
from collections.abc import Iterator

import scipy.linalg  # noqa: F401 (JAX calls its LAPACK, which can be limited only once loaded)
from threadpoolctl import threadpool_limits


@contextlib.contextmanager
def one_lapack_thread() -> Iterator[None]:
    """OpenBLAS's workers spin for a tenth of a second after each call, which slows whole rounds.

    Its rounding also depends on their number, so a replay must be limited as its run was.
    """
    with threadpool_limits(1, user_api="blas"):
        yield
