"""The least time in which any code could read the inputs once."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.report import CORES

POOL = ThreadPoolExecutor(CORES)
COPIED_BYTES = 2**30  # far more than any GPU's cache


class Floor(NamedTuple):
    """The floor is `scale` times the fastest of `reads`."""

    reads: dict[str, Callable]
    scale: float = 1


def floor_of(*tensors):
    """A view counts as its whole storage: a short stride still touches every cache line."""
    storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    if tensors[0].is_cuda:
        source, target = copy_buffers()
        size = sum(storage.nbytes() for storage in storages)
        return Floor({"copy": lambda: target.copy_(source)}, size / (2 * COPIED_BYTES))
    # As bytes, because NumPy has no vector code for the maximum of half floats.
    buffers = [torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in storages]
    shares = list(zip(*(np.array_split(buffer, CORES) for buffer in buffers), strict=True))

    def all_threads():
        others = [POOL.submit(read, share) for share in shares[1:]]
        return [read(shares[0]), *(other.result() for other in others)]

    return Floor({"one thread": lambda: read(buffers), "all threads": all_threads})


def read(buffers):
    return [buffer.max(initial=0) for buffer in buffers]


@functools.cache
def copy_buffers():
    source = torch.rand(COPIED_BYTES // 4, device="cuda")
    return source, torch.empty_like(source)
