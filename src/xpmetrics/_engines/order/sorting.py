"""Sorts segments in host memory.

NumPy sorts up to seven times faster than it argsorts, so it gets keys that hold the leading bits
of a value and its place. They become an *order*: twice the place of each sorted value, plus 1
where a run of equal values begins. The places of NaN come last, as -1.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy

from xpmetrics._engines.cpu.ir import Value
from xpmetrics._engines.cpu.jit import REGISTER_WIDTH
from xpmetrics._engines.cpu.threads import run_together
from xpmetrics._engines.order.compiled import (
    LONG,
    Extent,
    Row,
    Segment,
    for_each_segment,
    own_threads,
    row_shares,
)
from xpmetrics._engines.order.reals import Cell, Real, constant, in_vectors
from xpmetrics._inputs.backends import Array

_SIGN = -(2**63)
_SHORT = 32  # samples, up to which insertion costs less than a call to NumPy
_MOVES = _SHORT // 2  # per sample, beyond which insertion loses to sorting anew
_EXACT, _LOSSY = numpy.zeros(1, numpy.int64), numpy.ones(1, numpy.int64)


def bind_order(extent: Extent, *, grouped: bool) -> Callable[[Array, Array], tuple[Array]]:
    """A function from the groups' bounds and the values to their order."""
    pack, unpack = _pack.bind(extent, (True,) * 2), _unpack.bind(extent, (True,) * 3)
    allocate = functools.partial(numpy.empty, extent[:2], numpy.dtype(numpy.int64))

    def order(bounds: Array, values: Array) -> tuple[Array]:
        keys = allocate()
        loss = _LOSSY if pack(bounds, values, keys) else _EXACT
        if grouped:
            _sort_groups(keys, bounds)
        else:
            sort_rows(keys)
        if unpack(bounds, values, loss, keys):
            _sort_crowded(values.reshape(keys.shape), bounds, keys)
            unpack(bounds, values, _LOSSY, keys)
        return (keys,)

    return order


def sort_rows(rows: Array) -> None:
    """Sort in place. Once a row is partitioned, its halves can go to different threads."""
    if rows.size < LONG:
        rows.sort()
        return
    pieces = [rows[share] for share in row_shares(len(rows))]
    while 2 * len(pieces) <= own_threads() and pieces[0].size >= LONG:
        run_together([functools.partial(p.partition, p.shape[1] // 2) for p in pieces])
        pieces = [half for p in pieces for half in numpy.split(p, [p.shape[1] // 2], axis=1)]
    run_together([piece.sort for piece in pieces])


def _sort_groups(keys: Array, bounds: Array) -> None:
    """Short groups are left to `_unpack`."""
    (long,) = (bounds[1:] - bounds[:-1] > _SHORT).nonzero()

    def sort(groups: Array) -> None:
        for start, stop in zip(bounds[groups].tolist(), bounds[groups + 1].tolist(), strict=True):
            keys[:, start:stop].sort()

    if len(long) and keys.size >= max(LONG, 2048 * len(long)):  # or threads fight for the GIL
        run_together([functools.partial(sort, long[share]) for share in row_shares(len(long))])
    elif len(long):
        sort(long)


def _sort_crowded(values: Array, bounds: Array, keys: Array) -> None:
    """Make keys that all look equal, in the order of the values."""
    for start, stop in itertools.pairwise(bounds.tolist()):
        places = numpy.argsort(values[:, start:stop])
        missing = numpy.isnan(numpy.take_along_axis(values[:, start:stop], places, axis=1))
        keys[:, start:stop] = numpy.where(missing, places, places | _SIGN)


def _ordinal(x: Real) -> Value:
    """An integer that is ordered as the double is. Both zeros give 0."""
    bits = x.raw.cast("bitcast", "i64")
    return (bits < 0).choose(_SIGN - bits, bits)


def _leading_zeros(value: Value) -> Value:
    f = value.function
    return f.call("llvm.ctlz.i64", "i64", value | 1, Value(f, "i1", "false"))


def _place_mask(size: Value) -> Value:
    return size.function.value(-1) >> _leading_zeros(size)


@for_each_segment()
def _pack(segment: Segment, _: Value, rows: Value, key_rows: Value) -> None:
    """The keys of numbers are negative, and that of NaN is its place. Flags lost bits."""
    f, size = segment.function, segment.size
    values, keys = segment.reals(rows), segment.words(key_rows)
    with f.when(size > 0):
        least, most = (Cell(constant(f, end, REGISTER_WIDTH)) for end in (math.inf, -math.inf))
        for read in in_vectors(size, REGISTER_WIDTH):
            x = read(values)
            least.set(x.at_most(least.get()))
            most.set(x.at_least(most.get()))
        low = _ordinal(least.get().reduced(Real.at_most))
        shared = _leading_zeros(_ordinal(most.get().reduced(Real.at_least)) - low)
        mask, used = _place_mask(size), f.variable(0)
        with f.loop(0, size) as place:
            x = values[place]
            is_number = (~x.is_nan()).cast("sext", "i64")
            digits = ((_ordinal(x) - low) << shared) & is_number
            used.set(used.get() | digits)
            keys[place] = ((digits >> 1) & ~mask) | (is_number & _SIGN) | place
        segment.flags.set((used.get() & (2 * mask + 1)).differs(0).cast("zext", "i64"))


@for_each_segment()
def _unpack(segment: Segment, _: Value, rows: Value, loss: Value, key_rows: Value) -> None:
    """Finish the sorting by insertion, and make the order. Flags where insertion gave up."""
    f, size = segment.function, segment.size
    values, keys = segment.reals(rows), segment.words(key_rows)
    mask, is_lossy, budget = _place_mask(size), Row(loss)[0].differs(0), f.variable(size * _MOVES)

    def compare(
        a: Value, b: Value, by_key: Value, by_value: Callable[[Real, Real], Value]
    ) -> Value:
        holds = f.variable(by_key)
        with f.when(is_lossy), f.when(((a ^ b) & ~mask).equals(0), rarely=True):
            holds.set(by_value(values[a & mask], values[b & mask]))
        return holds.get()

    with f.loop(1, size) as place:
        key, hole = keys[place], f.variable(place)
        with f.repeat() as leave_if:
            other = keys[hole.get() - 1]
            leave_if(~compare(key, other, key < other, Real.__lt__))
            leave_if(budget.get() < 0, rarely=True)
            keys[hole.get()], keys[hole.get() - 1] = other, key
            hole.set(hole.get() - 1)
            budget.set(budget.get() - 1)
            leave_if(hole.get().equals(0))
    previous = f.variable(0)
    with f.loop(0, size) as place:
        key, other = keys[place], previous.get()
        begins = compare(key, other, ((key ^ other) & ~mask).differs(0), Real.differs)
        keys[place] = (2 * (key & mask) + begins.cast("zext", "i64")) | (key >= 0).cast(
            "sext", "i64"
        )
        previous.set(key)
    segment.flags.set((budget.get() < 0).cast("zext", "i64"))
