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
from xpmetrics._engines.fused import Launch, Launches, Task
from xpmetrics._inputs.backends import Array
from xpmetrics._threads import enlist, thread_limit

# Waking a thread takes about 30 µs, in which the kernel does this many operations.
WORK_PER_THREAD = 3 * 2**18
_NO_SCORES = numpy.empty(0)


@functools.lru_cache(maxsize=512)
def _kernel(variant: Variant) -> Any:
    return compile_function(kernel_source(variant), "kernel", ctypes.c_int64, ctypes.c_char_p)


def prepare(task: Task) -> Launches:
    layout, program = lay_out(task), task.scan.program
    kernel, address = _kernel(layout.variant), task.backend.address
    job = ctypes.create_string_buffer(layout.job)
    arrays = len(layout.variant.dtypes) + len(program.givens) + task.absorbs
    pack = struct.Struct(f"{len(CALL_WORDS) + 1 + arrays}Q").pack
    # Without scores the kernel ignores their address, so any array will do.
    allocate = task.backend.allocator(*task.output) if program.scores else lambda: _NO_SCORES
    score_address = address if program.scores else id
    job_at = ctypes.addressof(job)
    useful_threads = min(layout.tasks, layout.work // WORK_PER_THREAD)

    def alone(samples: int) -> Launch:
        def launch(arrays: Sequence[Array], _: object = job) -> Array:
            scores = allocate()
            if kernel(pack(job_at, samples, 0, True, score_address(scores), *map(address, arrays))):
                raise MemoryError
            return scores

        return launch

    def launch_shared(samples: int, arrays: Sequence[Array]) -> Array:
        scores = allocate()
        shared = numpy.empty(PARTIALS_AT + layout.partial_words, "int64")
        shared[0] = layout.tasks  # nothing to claim until the leader has begun
        shared_at = ctypes.addressof(ctypes.c_char.from_buffer(shared.data))
        addresses = [score_address(scores), *map(address, arrays)]

        def assist(_: object = (shared, job)) -> None:
            kernel(pack(job_at, samples, shared_at, False, *addresses))

        offer = enlist(assist, min(useful_threads, thread_limit()) - 1 if useful_threads > 1 else 0)
        if kernel(pack(job_at, samples, shared_at, True, *addresses)):
            raise MemoryError
        offer.clear()
        return scores

    if not task.scan.reads_samples:
        return lambda _: alone(0)
    if layout.partial_words or useful_threads > 1:
        return lambda samples: functools.partial(launch_shared, samples)
    return alone
