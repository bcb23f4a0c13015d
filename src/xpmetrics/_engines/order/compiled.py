"""Turns a function that writes a loop over one segment into one that runs on NumPy arrays.

Samples lie in C-ordered rows of 8-byte items. A segment is one group's stretch of one row.
"""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy

from xpmetrics._engines.cpu.ir import Function, Index, Value, module
from xpmetrics._engines.cpu.jit import compile_function
from xpmetrics._engines.order.reals import Reals
from xpmetrics._inputs.backends import NUMPY, Array
from xpmetrics._threads import run_together, thread_limit

T = TypeVar("T")

LONG = 2**17  # from this many values on, threads pay
_STACK_ROOM = 500  # words
_JOB = struct.Struct("5q")  # the first segment, the one to stop at, and the extent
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
    """Integers in memory."""

    def __init__(self, start: Value) -> None:
        self._start = start

    def __getitem__(self, index: Index) -> Value:
        return self._start.word(index)

    def __setitem__(self, index: Index, value: Index) -> None:
        (self._start + index * 8).store(value)


class Segment:
    """Where a loop stands. Its methods find the segment's part of an array."""

    def __init__(self, function: Function, size: Value, skipped: Value, result: Value) -> None:
        self.function, self.size, self._skipped, self._result = function, size, skipped, result
        self.callees: list[Function] = []

    def start(self, rows: Value) -> Value:
        return rows + self._skipped * 8

    def reals(self, rows: Value) -> Reals:
        return Reals(self.start(rows))

    def words(self, rows: Value) -> Row:
        return Row(self.start(rows))

    def result(self, table: Value) -> Reals:
        """The one item of a table of shape (groups, rows)."""
        return Reals(table + self._result * 8)


# Takes the segment, the address of its working memory, and an address or None for each array.
Writer: TypeAlias = Callable[..., None]
Allocator: TypeAlias = Callable[[], Array]


class SegmentLoop(NamedTuple):
    """As a decorator, it makes a loop of its writer."""

    write: Writer

    def bind(
        self,
        extent: Extent,
        present: tuple[bool, ...],
        allocators: tuple[Allocator, ...] = (),
        room: int = 0,
    ) -> Callable[..., list[Array]]:
        """A function of the groups' bounds and of the arrays that are `present`.

        It returns new arrays, which the loop takes last. Each thread gets `room` words to work in.
        """
        present += (True,) * len(allocators)
        kernel, segments = _compiled(self.write, present), extent.rows * extent.groups
        pack, whole = struct.Struct(f"{2 + sum(present)}Q").pack, _JOB.pack(0, segments, *extent)
        empty, make = numpy.empty, operator.call

        def run_alone(*arrays: Array) -> list[Array]:
            results = [*map(make, allocators)]
            memory = empty(room) if room > _STACK_ROOM else None
            kernel(whole, pack(0 if memory is None else id(memory), *map(id, (*arrays, *results))))
            return results

        def run_shared(*arrays: Array) -> list[Array]:
            results = [*map(make, allocators)]

            def run(share: slice) -> None:
                used = empty(room), *arrays, *results
                kernel(_JOB.pack(share.start, share.stop, *extent), pack(*map(id, used)))

            run_together([functools.partial(run, share) for share in row_shares(segments)])
            return results

        return run_alone if segments == 1 or extent.rows * extent.size < LONG else run_shared


@functools.cache
def _compiled(write: Writer, present: tuple[bool, ...]) -> Any:
    function = Function("segments", ["ptr", "ptr"])
    job, call = function.parameters

    def items(index: int) -> Value:
        return (call.word(index, "ptr") + NUMPY.header_offset).load("ptr")

    memory = function.variable(function.allocate(f"[{_STACK_ROOM} x i64]"))
    with function.when(call.word(0).differs(0)):
        memory.set(items(0))
    room, (bounds, *given) = memory.get(), [items(1 + index) for index in range(1 + sum(present))]
    arrays = [given.pop(0) if is_given else None for is_given in present]
    first, stop, rows, size, groups = map(job.word, range(5))
    with function.loop(first, stop) as index:
        row, group = index // groups, index % groups
        start = bounds.word(group)
        length, skipped = bounds.word(group + 1) - start, row * size + start
        segment = Segment(function, length, skipped, group * rows + row)
        write(segment, room, *arrays)
    source = module(function, *segment.callees)
    return compile_function(source, function.name, None, ctypes.c_char_p, ctypes.c_char_p)
