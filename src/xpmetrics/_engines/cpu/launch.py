"""Compiles a task's kernel and wraps it in a launch."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy

from xpmetrics._engines.cpu.jit import compile_function
from xpmetrics._engines.cpu.kernel import CALL_WORDS, PARTIALS_AT, kernel_source
from xpmetrics._engines.cpu.layout import Variant, lay_out
from xpmetrics._engines.cpu.threads import run_together, thread_limit
from xpmetrics._engines.fused import Launch, Task
from xpmetrics._inputs.backends import Array

# Waking a thread takes about 50 µs, in which the kernel does this many operations.
WORK_PER_THREAD = 2**21
_NO_SCORES = numpy.empty(0)


@functools.lru_cache(maxsize=512)
def _kernel(variant: Variant) -> Any:
    return compile_function(kernel_source(variant), "kernel", ctypes.c_int64, ctypes.c_char_p)


def prepare(task: Task) -> Launch:
    layout, program = lay_out(task), task.scan.program
    kernel, address = _kernel(layout.variant), task.backend.address
    job = ctypes.create_string_buffer(layout.job)
    arrays = len(task.dtypes) + len(program.givens) + bool(task.codes) + task.absorbs
    pack = struct.Struct(f"{len(CALL_WORDS) + 1 + arrays}Q").pack
    # Without scores the kernel ignores their address, so any array will do.
    allocate = task.backend.allocator(*task.output) if program.scores else lambda: _NO_SCORES
    score_address = address if program.scores else id
    job_at = ctypes.addressof(job)
    tasks = layout.panels * layout.splits
    useful_threads = min(tasks, layout.elements * program.operations // WORK_PER_THREAD)

    def launch_alone(arrays: Sequence[Array], _: object = job) -> Array:
        scores = allocate()
        if kernel(pack(job_at, tasks, 0, 0, score_address(scores), *map(address, arrays))):
            raise MemoryError
        return scores

    def launch_shared(arrays: Sequence[Array]) -> Array:
        scores = allocate()
        shared = numpy.empty(PARTIALS_AT + layout.partial_words * (layout.splits > 1), "int64")
        addresses = [score_address(scores), *map(address, arrays)]
        shared_at = shared.__array_interface__["data"][0]

        def run(count: int, gathers: bool, threads: int) -> None:
            shared[0] = 0
            call = pack(job_at, count, shared_at, gathers, *addresses)

            # The defaults keep the memory alive for workers, should the caller be interrupted.
            def work(_: object = (arrays, scores, shared, job)) -> int:
                return kernel(call)  # type: ignore[no-any-return]

            if any(run_together([work] * threads)) if threads > 1 else work():
                raise MemoryError

        run(tasks, False, min(useful_threads, thread_limit()) if useful_threads > 1 else 1)
        if layout.splits > 1:
            run(layout.panels, True, 1)
        return scores

    return launch_shared if layout.splits > 1 or useful_threads > 1 else launch_alone
