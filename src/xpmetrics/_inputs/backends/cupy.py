"""CuPy. Imported only once one of its arrays has been seen."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import array_api_compat.cupy as xp
import cupy

from xpmetrics._inputs.backends.base import Array, Backend, register
from xpmetrics._inputs.backends.numpy import NUMPY


class CuPy(Backend):
    address = staticmethod(operator.attrgetter("data.ptr"))

    def __init__(self, index: int) -> None:
        super().__init__("CuPy", xp, cupy.cuda.Device(index))
        self.on_host = False
        self.engine = "portable" if cupy.cuda.runtime.is_hip else "cuda"

    def dtype_name(self, dtype: Any) -> str:
        return NUMPY.dtype_name(dtype)

    def readable(self, array: Array, name: str) -> Array:
        # A GPU faults on a load that is not aligned to its size.
        if any(offset % array.itemsize for offset in (array.data.ptr, *array.strides)):
            raise ValueError(f"{name} is not aligned to its element size; pass an aligned array")
        return super().readable(array, name)

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def is_capturing(self) -> bool:
        return bool(cupy.cuda.get_current_stream(self.device.id).is_capturing())

    def dense(self, array: Array) -> Array:
        with self.quietly():
            return cupy.ascontiguousarray(array)

    def quietly(self) -> Any:
        """CuPy does not warn, but it computes only on the current device."""
        return cupy.cuda.Device(self.device.id)

    def allocator(self, shape: tuple[int, ...], dtype: Any) -> Callable[[], Array]:
        def allocate() -> Array:
            if cupy.cuda.runtime.getDevice() == self.device.id:
                return cupy.ndarray(shape, dtype)
            with self.quietly():
                return cupy.ndarray(shape, dtype)

        return allocate


def _fingerprint(array: Array) -> Hashable:
    memory = array.data
    return array.dtype, array.shape, array.strides, memory.device_id, memory.ptr % array.itemsize


on_device = functools.cache(CuPy)
register(cupy.ndarray, _fingerprint)
