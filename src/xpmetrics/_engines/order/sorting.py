"""Sorts segments in host memory.

NumPy sorts up to seven times faster than it argsorts, so it gets keys. From the top, a key has a
sign that is set unless the value is NaN, the leading bits of the value, its place, and a mark. The
mark parts a key from the one before it, where their values differ in none of the leading bits.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy

from xpmetrics._engines.cpu.ir import Index, Value
from xpmetrics._engines.cpu.jit import REGISTER_WIDTH
from xpmetrics._engines.order.arrays import changes
from xpmetrics._engines.order.compiled import (
    LONG,
    Extent,
    Row,
    Segment,
    SegmentLoop,
    own_threads,
    row_shares,
)
from xpmetrics._engines.order.reals import (
    AHEAD,
    Cell,
    Real,
    assembled,
    constant,
    in_vectors,
    vector_of,
)
from xpmetrics._inputs.backends import NUMPY, Array
from xpmetrics._threads import run_together

_SIGN = -(2**63)
_SHORT = 32  # samples, up to which insertion costs less than a call to NumPy
_MOVES = _SHORT // 2  # per sample, beyond which insertion loses to sorting anew
_LOSSY, _CROWDED = range(2)  # the flags that the loops raise


def bind_order(extent: Extent, *, grouped: bool) -> Callable[[Array, Array], tuple[Array]]:
    """A function from the groups' bounds and the values to their sorted keys."""
    word = numpy.dtype(numpy.int64)
    new_keys = functools.partial(numpy.empty, extent[:2], word)
    new_flags = functools.partial(numpy.zeros, 2, word)
    pack = _pack.bind(extent, (True,), (new_keys, new_flags))
    settle = _settle.bind(extent, (True,) * 3)

    def order(bounds: Array, values: Array) -> tuple[Array]:
        keys, flags = pack(bounds, values)
        if grouped:
            _sort_groups(keys, bounds)
        else:
            sort_rows(keys)
        if grouped or flags[_LOSSY]:
            settle(bounds, values, keys, flags)
        if flags[_CROWDED]:
            _sort_crowded(as_rows(values, keys.shape), bounds, keys)
        return (keys,)

    return order


class Keys(Row):
    """The keys of a segment."""

    def __init__(self, segment: Segment, rows: Value) -> None:
        super().__init__(segment.start(rows))
        self.low_bits = segment.function.value(-1) >> _leading_zeros(2 * segment.size)

    def place(self, key: Value) -> Value:
        return (key & self.low_bits) >> 1

    def look_equal(self, key: Value, other: Value) -> Value:
        return ((key ^ other) & ~self.low_bits).equals(0)

    def begins_run(self, key: Value, previous: Value) -> Value:
        return (((key ^ previous) & ~self.low_bits) | (key & 1)).differs(0)


def as_rows(values: Array, shape: tuple[int, ...]) -> Array:
    """What the loops see of a caller's dense array, whose axes may stand in any order."""
    return values.ravel("K").reshape(shape)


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
    """Short groups are left to `_settle`."""
    (long,) = (bounds[1:] - bounds[:-1] > _SHORT).nonzero()

    def sort(groups: Array) -> None:
        for start, stop in zip(bounds[groups].tolist(), bounds[groups + 1].tolist(), strict=True):
            keys[:, start:stop].sort()

    if len(long) and keys.size >= max(LONG, 2048 * len(long)):  # or threads fight for the GIL
        run_together([functools.partial(sort, long[share]) for share in row_shares(len(long))])
    elif len(long):
        sort(long)


def _sort_crowded(values: Array, bounds: Array, keys: Array) -> None:
    """Make keys with marks and no leading bits, in the order of the values."""
    for start, stop in itertools.pairwise(bounds.tolist()):
        places = numpy.argsort(values[:, start:stop], stable=True)
        ordered = numpy.take_along_axis(values[:, start:stop], places, axis=1)
        marks = changes(NUMPY, ordered) if stop > start else 0
        keys[:, start:stop] = numpy.where(numpy.isnan(ordered), 0, _SIGN) | 2 * places | marks


def _ordinal(x: Real) -> Value:
    """Integers that are ordered as the doubles are. Both zeros give 0."""
    bits = x.raw.cast("bitcast", vector_of("i64", x.width))
    magnitude = bits & _lanes(x, ~_SIGN)
    return (x < 0).choose(_lanes(x, 0) - magnitude, magnitude)


def _lanes(like: Real, word: Index) -> Value:
    """An integer in each lane."""
    bits = Real(like.raw.function.value(word).cast("bitcast", "double"))
    return like.like(bits).raw.cast("bitcast", vector_of("i64", like.width))


def _leading_zeros(value: Value) -> Value:
    f = value.function
    return f.call("llvm.ctlz.i64", "i64", value | 1, Value(f, "i1", "false"))


@SegmentLoop
def _pack(segment: Segment, _: Value, rows: Value, key_rows: Value, flags: Value) -> None:
    f, size = segment.function, segment.size
    values, keys = segment.reals(rows), Keys(segment, key_rows)
    with f.when(size > 0):
        least, most = (Cell(constant(f, end, 2 * REGISTER_WIDTH)) for end in (math.inf, -math.inf))
        for read in in_vectors(size, 2 * REGISTER_WIDTH):
            x = read(values)
            least.set(x.at_most(least.get()))
            most.set(x.at_least(most.get()))
        low = _ordinal(least.get().reduced(Real.at_most))
        shared = _leading_zeros(_ordinal(most.get().reduced(Real.at_least)) - low)
        whole = size & -REGISTER_WIDTH
        for start, stop, width in ((0, whole, REGISTER_WIDTH), (whole, size, 1)):
            words, lanes = vector_of("i64", width), functools.partial(_lanes, constant(f, 0, width))
            ramp = assembled([Real(f.value(2 * n).cast("bitcast", "double")) for n in range(width)])
            places = f.variable(ramp.raw.cast("bitcast", words) + lanes(2 * start))
            offset, shift, kept, used = (
                lanes(low),
                lanes(shared),
                lanes(~keys.low_bits),
                f.variable(lanes(0)),
            )
            with f.loop(start, stop, width) as place:
                x = values.vector(place, width)
                is_number = x.equals(x).cast("sext", words)
                digits = ((_ordinal(x) - offset) << shift) & is_number
                used.set(used.get() | digits)
                keys[place] = (
                    ((digits >> lanes(1)) & kept) | (is_number & lanes(_SIGN)) | places.get()
                )
                places.set(places.get() + lanes(2 * width))
            lost = used.get() & lanes(2 * keys.low_bits + 1)
            with f.when(lost.cast("bitcast", f"i{64 * width}").differs(0)):
                Row(flags)[_LOSSY] = 1


@SegmentLoop
def _settle(segment: Segment, _: Value, rows: Value, key_rows: Value, flags: Value) -> None:
    """Finish the sorting by insertion, unless that takes too long, and set the marks."""
    f, size = segment.function, segment.size
    values, keys = segment.reals(rows), Keys(segment, key_rows)
    is_lossy, budget = Row(flags)[_LOSSY].differs(0), f.variable(size * _MOVES)
    with f.loop(1, size) as position:
        key, before = keys[position], keys[position - 1]
        with f.when(key <= (before | keys.low_bits), rarely=True):
            values.fetch(keys.place(keys[(position + AHEAD).at_most(size - 1)]))
            hole = f.variable(position)
            with f.repeat() as leave_if:
                other = keys[hole.get() - 1]
                falls = f.variable(key < other)
                with f.when(is_lossy & (key < 0)), f.when(keys.look_equal(key, other)):
                    x, y = values[keys.place(key)], values[keys.place(other)]
                    falls.set(x < y)
                    keys[hole.get()] = key | (x > y).cast("zext", "i64")
                leave_if(~falls.get() | (budget.get() < 0))
                keys[hole.get()], keys[hole.get() - 1] = other, key
                hole.set(hole.get() - 1)
                budget.set(budget.get() - 1)
                leave_if(hole.get().equals(0))
            with f.when(hole.get() < position):
                keys[hole.get() + 1] |= 1
    with f.when(budget.get() < 0):
        Row(flags)[_CROWDED] = 1
