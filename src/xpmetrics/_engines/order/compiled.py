"""Turns a function that writes a loop over one segment into one that runs on NumPy arrays.

Samples lie in C-ordered rows of 8-byte items. A segment is one group's stretch of one row.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy

from xpmetrics._engines.cpu.ir import Function, Index, Value, module
from xpmetrics._engines.cpu.jit import compile_function
from xpmetrics._engines.cpu.threads import run_together, thread_limit
from xpmetrics._engines.order.reals import Reals
from xpmetrics._inputs.backends import NUMPY, Array

T = TypeVar("T")

LONG = 2**17  # from this many values on, threads pay
_STACK_ROOM = 500  # words
_rivals = ContextVar("calls side by side", default=1)


def own_threads() -> int:
    return max(1, thread_limit() // _rivals.get())


def row_shares(rows: int) -> list[slice]:
    """The rows for each thread."""
    count = min(rows, own_threads())
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


def side_by_side(function: Callable[..., T], calls: list[Sequence[Array]]) -> list[T]:
    """Call a function with each of some sequences of arguments. The calls divide the threads."""
    limit, results = thread_limit(), []

    def run(rivals: int, arguments: Sequence[Array]) -> T:
        token = _rivals.set(rivals)
        try:
            return function(*arguments)
        finally:
            _rivals.reset(token)

    for start in range(0, len(calls), limit):
        turn = calls[start : start + limit]
        results += run_together([functools.partial(run, len(turn), call) for call in turn])
    return results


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
Bound: TypeAlias = Callable[..., int]


class Loop(NamedTuple):
    write: Writer
    room: Callable[[int], int]  # words of working memory for segments up to this size

    def bind(self, extent: Extent, present: tuple[bool, ...], room: int = 0) -> Bound:
        """A function of the groups' bounds and of the arrays that are `present`."""
        kernel, segments = _compiled(self.write, present), extent.rows * extent.groups
        pack = struct.Struct(f"{3 + sum(present)}Q").pack
        room, empty = room + self.room(extent.size), numpy.empty

        def share(start: int, stop: int) -> Bound:
            job = struct.pack("5q", start, stop, *extent)

            def run(*arrays: Array) -> int:
                memory = empty(room) if room > _STACK_ROOM else None
                return kernel(job, pack(memory is None, id(memory), *map(id, arrays)))  # type: ignore[no-any-return]

            return run

        def run_shared(*arrays: Array) -> int:
            runs = [share(part.start, part.stop) for part in row_shares(segments)]
            return max(run_together([functools.partial(run, *arrays) for run in runs]))

        is_short = segments == 1 or extent.rows * extent.size < LONG
        return share(0, segments) if is_short else run_shared


def for_each_segment(room: Callable[[int], int] = lambda _: 0) -> Callable[[Writer], Loop]:
    return lambda write: Loop(write, room)


@functools.cache
def _compiled(write: Writer, present: tuple[bool, ...]) -> Any:
    function = Function("segments", ["ptr", "ptr"], "i64")
    job, call = function.parameters

    def items(index: int) -> Value:
        return (call.word(index, "ptr") + NUMPY.header_offset).load("ptr")

    memory = function.variable(function.allocate(f"[{_STACK_ROOM} x i64]"))
    with function.when(call.word(0).equals(0)):
        memory.set(items(1))
    room, (bounds, *given) = memory.get(), [items(2 + index) for index in range(1 + sum(present))]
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
    source = module(function, *segment.callees)
    return compile_function(source, function.name, ctypes.c_int64, *[ctypes.c_char_p] * 2)
