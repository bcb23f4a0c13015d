"""Worker threads, within the limits that the process has been given."""

import contextlib
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Offer = list[Callable[[], object]]  # one job, or none once it has been withdrawn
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
def _pool() -> tuple["queue.SimpleQueue[Offer]", list[threading.Thread]]:
    """The waiting offers and the workers. An executor's futures would cost 25 µs a call."""
    return queue.SimpleQueue(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork


def _serve(offers: "queue.SimpleQueue[Offer]") -> None:
    while True:
        [job() for job in offers.get()[:]]  # in a scope of its own, which lets go of the job


def enlist(job: Callable[[], object], count: int) -> Offer:
    """Ask `count` workers to run `job` when they are free. Clear the result to withdraw it."""
    (offers, workers), offer = _pool(), [job]
    if len(workers) < count:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, or has no thread left
            for _ in range(count - len(workers)):
                worker = threading.Thread(None, _serve, "xpmetrics", [offers], daemon=True)
                worker.start()
                workers.append(worker)
    for _ in workers[:count]:
        offers.put(offer)
    return offer


def run_together(jobs: Sequence[Callable[[], T]], threads: int | None = None) -> list[T]:
    """Share the jobs between this thread and the workers that are free, `threads` at most."""
    if len(jobs) == 1:
        return [jobs[0]()]
    waiting = list(enumerate(jobs))[::-1]
    finished: queue.SimpleQueue[tuple[int, T | BaseException]] = queue.SimpleQueue()

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                index, job = waiting.pop()
                try:
                    finished.put((index, job()))
                except BaseException as error:
                    finished.put((-1, error))
                    waiting.clear()

    offer = enlist(work, min(len(jobs), threads or thread_limit()) - 1)
    work()
    offer.clear()
    results: dict[int, T] = {}
    while len(results) < len(jobs):
        index, result = finished.get()
        if isinstance(result, BaseException):
            raise result
        results[index] = result
    return [results[index] for index in range(len(jobs))]
