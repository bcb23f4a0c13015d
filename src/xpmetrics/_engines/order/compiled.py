"""Turns a function that writes a loop over one row into one that runs it on NumPy arrays."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy

from xpmetrics._engines.cpu.ir import Function, Index, Value, module
from xpmetrics._engines.cpu.jit import compile_function
from xpmetrics._inputs.backends import NUMPY, Array
from xpmetrics._threads import run_together, thread_limit

Writer: TypeAlias = Callable[..., Value]

LONG = 2**17  # from this many values on, threads pay


def row_shares(rows: int) -> list[slice]:
    """The rows for each thread."""
    count = min(rows, thread_limit())
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


class Row:
    """The items of one row of an array."""

    def __init__(self, start: Value, type: str) -> None:
        self._start, self._type = start, type

    def __getitem__(self, index: Index) -> Value:
        return self._address(index).load(self._type)

    def __setitem__(self, index: Index, value: Index) -> None:
        self._address(index).store(value)

    def _address(self, index: Index) -> Value:
        return self._start + index * (1 if self._type == "i8" else 8)


def for_each_row(*types: str) -> Callable[[Writer], Callable[..., Array]]:
    """The loop takes C-ordered arrays of one shape, with these types of items, or None.

    Its writer gets the function, the length of a row and a `Row` or None for each array. It returns
    a double, and the loop returns those of all rows as a column.
    """

    def decorate(write: Writer) -> Callable[..., Array]:
        @functools.cache
        def variant(classes: tuple[type, ...]) -> Any:
            present = [cls is not type(None) for cls in classes]
            parameters = [ctypes.c_int64] * 2 + [ctypes.py_object] * (len(types) + 1)
            return compile_function(_source(write, types, present), "rows", None, *parameters)

        def run(*arrays: Array) -> Array:
            loop, (rows, size) = variant(tuple(map(type, arrays))), arrays[0].shape
            results = numpy.empty((rows, 1))
            if rows == 1 or rows * size < LONG:
                loop(rows, size, results, *arrays)
                return results
            jobs = []
            for share in row_shares(rows):
                parts = [a if a is None else a[share] for a in (results, *arrays)]
                jobs.append(functools.partial(loop, share.stop - share.start, size, *parts))
            run_together(jobs)
            return results

        return run

    return decorate


def _source(write: Writer, types: tuple[str, ...], present: list[bool]) -> str:
    function = Function("rows", ["i64", "i64", *["ptr"] * (len(types) + 1)])
    rows, size, results, *arrays = function.parameters

    def items(array: Value, type: str, skipped: Index) -> Row:
        start = (array + NUMPY.header_offset).load("ptr")
        return Row(Row(start, type)._address(skipped), type)

    with function.loop(0, rows) as row:
        arguments = [
            items(array, type, row * size) if given else None
            for array, type, given in zip(arrays, types, present, strict=True)
        ]
        items(results, "double", 0)[row] = write(function, size, *arguments)
    return module(function)
