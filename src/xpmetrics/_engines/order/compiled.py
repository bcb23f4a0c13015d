"""Turns a function that writes a loop over one segment into one that runs on NumPy arrays.

Samples lie in C-ordered rows of 8-byte items. A segment is one group's stretch of one row.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy

from xpmetrics._engines.cpu.ir import Function, Index, Value, module
from xpmetrics._engines.cpu.jit import compile_function
from xpmetrics._engines.cpu.threads import run_together, thread_limit
from xpmetrics._engines.order.reals import Reals
from xpmetrics._inputs.backends import NUMPY, Array

LONG = 2**17  # from this many values on, threads pay


def row_shares(rows: int) -> list[slice]:
    """The rows for each thread."""
    count = min(rows, thread_limit())
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


class Extent(NamedTuple):
    rows: int
    size: int  # of a row
    groups: int = 1


class Row:
    """The items of one row of an array."""

    def __init__(self, start: Value, type: str = "i64") -> None:
        self._start, self._type = start, type

    def __getitem__(self, index: Index) -> Value:
        return self._address(index).load(self._type)

    def __setitem__(self, index: Index, value: Index) -> None:
        self._address(index).store(value)

    def _address(self, index: Index) -> Value:
        return self._start + index * (1 if self._type == "i8" else 8)


class Segment:
    """Where a loop stands. Its methods find the segment's part of an array."""

    def __init__(self, function: Function, size: Value, skipped: Value, result: Value) -> None:
        self.function, self.size, self._skipped, self._result = function, size, skipped, result
        self.callees: list[Function] = []
        self.flags = function.variable(0)  # a loop returns those that any segment sets

    def reals(self, rows: Value) -> Reals:
        return Reals(rows + self._skipped * 8)

    def words(self, rows: Value) -> Row:
        return Row(rows + self._skipped * 8)

    def result(self, table: Value) -> Reals:
        """The one item of a table of shape (groups, rows)."""
        return Reals(table + self._result * 8)


# Takes the segment, the address of its working memory, and an address or None for each array.
Writer: TypeAlias = Callable[..., None]


class Loop(NamedTuple):
    write: Writer
    room: Callable[[int], int]  # words of working memory for segments up to this size

    def bind(self, extent: Extent, present: tuple[bool, ...], room: int = 0) -> Callable[..., int]:
        """A function of the groups' bounds and of the arrays that are `present`."""
        kernel, segments = _compiled(self.write, present), extent.rows * extent.groups
        room, empty = room + self.room(extent.size), numpy.empty
        if segments == 1 or extent.rows * extent.size < LONG:
            job = numpy.array([0, segments, *extent], numpy.int64)
            if not room:
                return functools.partial(kernel, job, job)
            return lambda *arrays: kernel(job, empty(room), *arrays)

        def run_shared(*arrays: Array) -> int:
            jobs = [numpy.array([s.start, s.stop, *extent], "int64") for s in row_shares(segments)]
            calls = [functools.partial(kernel, job, empty(room), *arrays) for job in jobs]
            return max(run_together(calls))  # type: ignore[no-any-return]

        return run_shared


def for_each_segment(room: Callable[[int], int] = lambda _: 0) -> Callable[[Writer], Loop]:
    return lambda write: Loop(write, room)


@functools.cache
def _compiled(write: Writer, present: tuple[bool, ...]) -> Any:
    function = Function("segments", ["ptr"] * (3 + sum(present)), "i64")
    job, room, bounds, *given = [(p + NUMPY.header_offset).load("ptr") for p in function.parameters]
    arrays = [given.pop(0) if is_given else None for is_given in present]
    first, stop, rows, size, groups = map(job.word, range(5))
    flags = function.variable(0)
    with function.loop(first, stop) as index:
        row, group = index // groups, index % groups
        start = bounds.word(group)
        length, skipped = bounds.word(group + 1) - start, row * size + start
        segment = Segment(function, length, skipped, group * rows + row)
        write(segment, room, *arrays)
        flags.set(flags.get() | segment.flags.get())
    function.finish(flags.get())
    parameters = [ctypes.py_object] * len(function.parameters)
    source = module(function, *segment.callees)
    return compile_function(source, function.name, ctypes.c_int64, *parameters)
