"""The small float64 tables that a forward and a backward pass hand from kernel to kernel."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from xpmetrics._engines.base import Output
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._inputs.backends.torch import Torch

Rows = Callable[[Array], Sequence[Array]]


class Tables:
    """Tables as tensors, with a row for each summary."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend  # whose launches take these rows and return these tables

    def of_tensor(self, table: Array) -> Array:
        return table

    def rows(self, start: int, stop: int) -> Rows:
        return lambda table: table.unbind()[start:stop]

    def scores(self, count: int, output: Output) -> Callable[[Array], Array]:
        """From a table to a tensor of its own with the first rows."""
        return lambda table: table[:count].view(output.shape).to(output.dtype, copy=True)

    def widener(self, example: Array, count: int) -> Rows:
        """From a tensor like `example` to `count` rows."""
        is_dense = example.is_contiguous() and not example.is_neg()

        def widen(tensor: Array) -> Sequence[Array]:
            table = (tensor if is_dense else tensor.resolve_neg().contiguous()).double()
            return (table,) if count == 1 else table.view(count, -1).unbind()

        return widen


class _HostTables(Tables):
    """Tables as NumPy arrays: each of torch's calls would add a tenth to a small loss's time."""

    of_tensor: Any = staticmethod(torch.Tensor.numpy)

    def rows(self, start: int, stop: int) -> Rows:
        if stop - start > 1:
            return operator.itemgetter(*range(start, stop))
        return lambda table: (table[start],)

    def scores(self, count: int, output: Output) -> Callable[[Array], Array]:
        shape, dtype = output.shape, numpy.dtype(self.backend.dtype_name(output.dtype))
        number, ndim = numpy.ctypeslib.as_ctypes_type(dtype), len(shape)

        def one(table: Array) -> Array:
            """ctypes rounds with no warning of overflow to silence."""
            return torch.from_numpy(numpy.array(number(table.item(0)).value, dtype, ndmin=ndim))

        def many(table: Array) -> Array:
            with numpy.errstate(over="ignore"):
                return torch.from_numpy(table[:count].reshape(shape).astype(dtype))

        return one if math.prod(shape) == 1 else many

    def widener(self, example: Array, count: int) -> Rows:
        if example.numel() == 1:
            return lambda tensor: (numpy.array(tensor.item()),)
        return super().widener(example, count)


class _TorchBesideNumPy(Torch):
    """Its launches take tensors and NumPy arrays alike, and return the latter."""

    @staticmethod
    def address(array: Array) -> int:
        if type(array) is numpy.ndarray:
            return _word_at(id(array) + NUMPY.header_offset).value
        return array.data_ptr()  # type: ignore[no-any-return]

    def allocator(self, shape: tuple[int, ...], dtype: Any) -> Callable[[], Array]:
        return NUMPY.allocator(shape, numpy.dtype(self.dtype_name(dtype)))


_word_at = ctypes.c_size_t.from_address


@functools.cache
def tables_for(backend: Backend, engine_name: str) -> Tables:
    if engine_name == "cpu":
        return _HostTables(_TorchBesideNumPy(backend.device))
    return Tables(backend)
