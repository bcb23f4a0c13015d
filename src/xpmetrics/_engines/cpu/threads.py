"""Worker threads, within the limits that the process has been given."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")


def thread_limit() -> int:
    """`XPMETRICS_NUM_THREADS` if set; else the fewest that the CPUs, OpenMP and torch allow."""
    limits = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ]
    if own := _limit_in("XPMETRICS_NUM_THREADS"):
        return own
    if openmp := _limit_in("OMP_NUM_THREADS"):
        limits.append(openmp)
    if torch := sys.modules.get("torch"):
        limits.append(torch.get_num_threads())
    return min(limits)


def _limit_in(variable: str) -> int | None:
    first = os.environ.get(variable, "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else None


@functools.cache
def _pool() -> "Executor":
    from concurrent.futures import ThreadPoolExecutor  # takes 5 ms, and small inputs never need it

    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="xpmetrics")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork


def run_together(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run the first job here and the others on workers. One that no worker began runs here too."""
    if len(jobs) == 1:
        return [jobs[0]()]
    futures: dict[int, Future[T]] = {}
    with contextlib.suppress(RuntimeError):  # the interpreter is exiting, or has no thread to give
        for index in range(1, min(len(jobs), thread_limit())):
            futures[index] = _pool().submit(jobs[index])
    return [
        job() if index not in futures or futures[index].cancel() else futures[index].result()
        for index, job in enumerate(jobs)
    ]
