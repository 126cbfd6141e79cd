"""Working on sites in several processes, with the same bits as in one."""

from collections.abc import Iterable, Iterator
from typing import Any

from joblib import Parallel, effective_n_jobs, parallel_config
from threadpoolctl import threadpool_limits

from fedquantile.errors import InputError


def in_order(tasks: Iterable[Any], count: int, n_jobs: Any) -> Iterator[Any]:
    """The results of `count` of joblib's delayed calls."""
    if n_jobs is not None and (not isinstance(n_jobs, int) or n_jobs == 0):
        raise InputError(f"n_jobs must be a number of processes, or -1 for all; got {n_jobs!r}.")
    # One BLAS thread in either case, so that sums are taken in the same order.
    with threadpool_limits(1), parallel_config("loky", inner_max_num_threads=1):
        yield from Parallel(min(effective_n_jobs(n_jobs), count), return_as="generator")(tasks)
