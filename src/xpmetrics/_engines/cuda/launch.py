"""Compiles a task's kernel and wraps it in a launch on the caller's stream."""

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from xpmetrics._engines.cuda.geometry import Variant, plan_geometry
from xpmetrics._engines.cuda.source import kernel_source
from xpmetrics._engines.fused import Launches, Task
from xpmetrics._inputs.backends import Array, Backend


class Runtime(Hashable, Protocol):
    """One library's way to one device. It raises ImportError or OSError if it cannot start."""

    processors: int
    address: Callable[[Array], int]

    def load(self, source: str) -> Any:
        """Compile `source` and return its kernel, `scan`."""

    def launch(self, kernel: Any, blocks: int, splits: int, job: bytes) -> None: ...


def start(backend: Backend) -> Callable[[Task], Launches]:
    if backend.name == "torch":
        from xpmetrics._engines.cuda.driver import DriverRuntime

        return functools.partial(prepare, DriverRuntime(backend))
    from xpmetrics._engines.cuda.cupy import CuPyRuntime

    return functools.partial(prepare, CuPyRuntime(backend))


@functools.lru_cache(maxsize=512)
def _kernel(runtime: Runtime, variant: Variant) -> Any:
    return runtime.load(kernel_source(variant))


def prepare(runtime: Runtime, task: Task) -> Launches:
    backend, program = task.backend, task.scan.program
    variant, passes, partial_doubles = plan_geometry(task, runtime.processors)
    kernel, address, launch_kernel = _kernel(runtime, variant), runtime.address, runtime.launch
    count = len(task.dtypes) + len(program.givens)
    pack = struct.Struct(f"{4 + count + task.absorbs}Q{0 if task.absorbs else 8}xq").pack
    # Both come from the library's allocator, which knows about streams and captured graphs.
    allocate_scores = backend.allocator(*task.output) if program.scores else None
    allocate_partials = (
        backend.allocator((partial_doubles,), backend.float) if partial_doubles else None
    )

    def launch(samples: int, arrays: Sequence[Array]) -> Array:
        with backend.quietly():
            scores = partials = order = starts = None
            if allocate_scores:
                scores = allocate_scores()
            if allocate_partials:
                partials = allocate_partials()
            if variant.grouped:
                order, starts = _sorted_by_group(backend, arrays[count], task.result_shape[0])
                arrays = [*arrays[:count], *arrays[count + 1 :]]
            own = [
                0 if array is None else address(array)
                for array in (scores, partials, order, starts)
            ]
            addresses = pack(*own, *map(address, arrays), samples)
            for blocks, splits, settings in passes:
                launch_kernel(kernel, blocks, splits, addresses + settings)
        return scores

    return lambda samples: functools.partial(launch, samples * task.scan.reads_samples)


def _sorted_by_group(backend: Backend, codes: Array, count: int) -> tuple[Array, Array]:
    """Atomic additions would not give repeatable bits, so each group reads its own samples."""
    xp = backend.xp
    # A radix sort takes a pass for every byte of the key.
    narrow = xp.int16 if count < 2**15 else xp.int32 if count < 2**31 else xp.int64
    codes = xp.astype(codes, xp.int64, copy=False)
    keys = xp.astype(xp.where((codes >= 0) & (codes < count), codes, count), narrow)
    order = xp.argsort(keys, stable=True)
    return order, xp.searchsorted(
        keys[order], xp.arange(count + 1, dtype=narrow, device=backend.device)
    )
