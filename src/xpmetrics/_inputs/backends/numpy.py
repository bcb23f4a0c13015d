"""NumPy."""

import functools
from collections.abc import Callable
from typing import Any

import numpy

from xpmetrics._inputs.backends.base import Array, Backend, register


class NumPy(Backend):
    engine = "cpu"
    block_size = 2**15
    # `array.ctypes.data` takes half as long as a whole small call. The kernel reads the pointer
    # as the C macro PyArray_DATA does: it is the first field after the object header.
    address = staticmethod(id)
    header_offset = object.__basicsize__

    def __str__(self) -> str:
        return "NumPy"

    def dtype_name(self, dtype: Any) -> str:
        return _dtype_name(dtype)

    def result_dtype(self, y_true: Array, y_pred: Array) -> Any:
        return self.float

    def readable(self, array: Array, name: str) -> Array:
        if array.dtype.kind == "f" and array.itemsize > 8:
            return array.astype("float64")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return super().readable(array, name)

    def from_numpy(self, array: Array) -> Array:
        return array

    def to_numpy(self, array: Array) -> Array:
        return numpy.asarray(array)

    def widen(self, array: Array) -> Array:
        return numpy.asarray(array, self.float)

    copy = staticmethod(numpy.array)  # type: ignore[assignment]
    unstack: Any = staticmethod(iter)
    dense = staticmethod(numpy.ascontiguousarray)  # type: ignore[assignment]

    def allocator(self, shape: tuple[int, ...], dtype: Any) -> Callable[[], Array]:
        if dtype is self.float:
            return functools.partial(numpy.empty, shape)
        return functools.partial(numpy.empty, shape, dtype)


_dtype_name = functools.lru_cache(maxsize=64)(lambda dtype: str(numpy.dtype(dtype).name))

NUMPY = NumPy("NumPy", numpy, "cpu")
register(numpy.ndarray, NUMPY.describe)
