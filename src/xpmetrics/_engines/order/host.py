"""Faster steps for ungrouped columns in host memory, where values can be read and overwritten."""

import bisect
import functools
import math

import numpy

from xpmetrics._cache import cached_property
from xpmetrics._engines.order import loops
from xpmetrics._engines.order.arrays import as_float, take
from xpmetrics._engines.order.compiled import LONG, row_shares
from xpmetrics._engines.order.portable import Column, quantile_places
from xpmetrics._engines.order.segments import Segments
from xpmetrics._inputs.backends import NUMPY, Array
from xpmetrics._threads import run_together, thread_limit

_BLOCK = 2**15  # temporaries of this length stay in the cache
_MARGIN = 0.02  # seven standard errors of the level of a median estimated from one block


class HostColumn(Column):
    """A column of NumPy arrays."""

    @cached_property
    def _scratch(self) -> tuple[Array, list[int]]:
        """Values that may be reordered, and the places that hold their final value already."""
        values = self._values
        if not self.disposable:
            values = numpy.array(as_float(NUMPY, values), order="C")
        return values, [-1, values.shape[1]]

    @cached_property
    def _sorting(self) -> tuple[Array, Array]:
        """NumPy sorts up to seven times faster than it argsorts, so sort keys that hold places."""
        values = numpy.ascontiguousarray(self._values if self._plain else self.keys, float)
        order, begins = numpy.empty(values.shape, numpy.int64), numpy.empty(values.shape, bool)
        lossy = numpy.count_nonzero(loops.pack(values, order))
        _sort(order)
        if not numpy.count_nonzero(loops.unpack(order, begins, values if lossy else None)):
            return order, begins
        order = numpy.argsort(values, stable=self._refining)
        return order, self.segments.changes(take(NUMPY, values, order))

    @cached_property
    def order(self) -> Array:
        return self._sorting[0]

    @cached_property
    def begins(self) -> Array:
        return self._sorting[1]

    @property
    def _loop_weights(self) -> Array | None:
        return None if self._plain else numpy.ascontiguousarray(self.weights)

    def quantile(self, level: float | Array) -> tuple[Array, Array]:
        if isinstance(level, float):
            if self._weights is None:
                return self._select(*quantile_places(level, self.segments.size))
            if self.segments.size >= 4 * _BLOCK:
                rows = zip(self._values, self._weights, strict=True)
                low, high = numpy.array([_narrowed_quantile(*row, level) for row in rows]).T
                return low[:, None], high[:, None]
        return super().quantile(level)

    def _select(self, low: int, high: int) -> tuple[Array, Array]:
        values, settled = self._scratch
        after = bisect.bisect_left(settled, low)
        if settled[after] != low:
            start = settled[after - 1] + 1
            values[:, start : settled[after]].partition(low - start)
            settled.insert(after, low)
        found = values[:, low, None]
        if high == low:
            return found, found
        # NumPy selects two places ten times more slowly than one.
        return found, numpy.minimum.reduce(values[:, high : settled[after + 1] + 1], 1)[:, None]

    def rank(self) -> Array:
        order, begins = self._sorting
        ranks = numpy.empty(order.shape)
        loops.rank(begins, self._loop_weights, order, ranks)
        return ranks

    def mean_difference(self) -> Array:
        if self._plain:
            values = self._scratch[0]
            _sort(values)
            total = loops.spanned_gaps(NUMPY.widen(values))
            if not numpy.count_nonzero(numpy.isnan(total)):  # as the loop makes of inf
                return total * (2 / self.segments.size**2)
        return super().mean_difference()

    def _untied(self, begins: Array) -> Array:
        return loops.untied(numpy.ascontiguousarray(begins), self._loop_weights)

    def _run_numbers(self) -> Array:
        numbers = numpy.empty(self.begins.shape, numpy.int64)
        loops.number_runs(self.begins, numbers)
        return numbers

    def _inversions(self, numbers: Array) -> Array:
        numbers, spare = numpy.ascontiguousarray(numbers), numpy.empty(numbers.shape, numpy.int64)
        if self._plain:
            return loops.inversions(numbers, spare, None, None)
        weights = numpy.array(self.weights, order="C")
        return loops.inversions(numbers, spare, weights, numpy.empty(numbers.shape))


def _sort(rows: Array) -> None:
    """Sort in place. Once a row is partitioned, its halves can go to different threads."""
    if rows.size < LONG:
        rows.sort()
        return
    pieces = [rows[share] for share in row_shares(len(rows))]
    while 2 * len(pieces) <= thread_limit() and pieces[0].size >= LONG:
        run_together([functools.partial(p.partition, p.shape[1] // 2) for p in pieces])
        pieces = [half for p in pieces for half in numpy.split(p, [p.shape[1] // 2], axis=1)]
    run_together([piece.sort for piece in pieces])


def _narrowed_quantile(values: Array, weights: Array, level: float) -> Array:
    """Sort only the samples near an estimate. Those on each side of them act as one sample."""

    def bounds(values: Array, weights: Array, *levels: float) -> Array:
        column = HostColumn(Segments(NUMPY, len(values)), values[None], weights[None])
        return numpy.ravel([Column.quantile(column, level) for level in levels])

    values, step = as_float(NUMPY, values), len(values) // _BLOCK
    around = max(level - _MARGIN, 0.0), min(level + _MARGIN, 1.0)
    start, _, _, stop = bounds(values[::step], weights[::step], *around)
    pieces = []
    for offset in range(0, len(values), _BLOCK):
        block = numpy.ascontiguousarray(values[offset : offset + _BLOCK])
        mass = numpy.ascontiguousarray(weights[offset : offset + _BLOCK], float)
        below, above = block < start, block > stop
        near = numpy.flatnonzero(below == above)
        pieces.append((block[near], mass[near], (mass * below).sum(), (mass * above).sum()))
    near_values, near_weights, *sides = zip(*pieces, strict=True)
    found = bounds(
        numpy.concatenate([[-math.inf, math.inf], *near_values]),
        numpy.concatenate([numpy.sum(sides, axis=1), *near_weights]),
        level,
    )
    return bounds(values, weights, level) if numpy.isinf(found).any() else found
