"""Launches kernels for CuPy through its own compiler and streams."""

from typing import Any

import cupy
import numpy

from xpmetrics._engines.cuda.geometry import BLOCK
from xpmetrics._engines.cuda.source import OPTIONS
from xpmetrics._inputs.backends import Backend


class CuPyRuntime:
    def __init__(self, backend: Backend) -> None:
        self._backend, self.address = backend, backend.address
        self.processors = backend.device.attributes["MultiProcessorCount"]

    def load(self, source: str) -> Any:
        with self._backend.quietly():
            return cupy.RawModule(code=source, options=OPTIONS).get_function("scan")

    def launch(self, kernel: Any, blocks: int, splits: int, job: bytes) -> None:
        by_value = numpy.frombuffer(job, f"V{len(job)}")  # as CuPy passes an array of size 1
        kernel((blocks, splits), (BLOCK,), (by_value,))
