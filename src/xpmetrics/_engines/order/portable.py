"""The steps in array API code: shapes are static and no value is read on the host."""

import math
from typing import Self

from xpmetrics._cache import cached_property
from xpmetrics._engines.order.arrays import (
    argsort,
    as_float,
    changes,
    padded,
    shifted,
    take,
    unsort,
)
from xpmetrics._engines.order.segments import Groups, Segments, running_sum
from xpmetrics._inputs.backends import Array, Backend

# A cumulative weight within this many roundings of a quantile's target meets it. Otherwise the
# median of 100 samples would depend on whether each weighs 1, 0.1 or 0.3.
ROUNDINGS = 32


def quantile_places(level: float, count: int) -> tuple[int, int]:
    """Where the low and the high quantile stand among `count` sorted samples of equal weight."""
    target = level * count
    slack = target * ROUNDINGS * math.ulp(1.0)
    return max(math.ceil(target - slack) - 1, 0), min(math.floor(target + slack), count - 1)


class Column:
    """One term, sorted at most once. Deleted samples become NaN, and so come last in a group."""

    def __init__(
        self, segments: Segments, values: Array, weights: Array | None, *, refining: bool = False
    ) -> None:
        self.segments, self.backend, self.xp = segments, segments.backend, segments.backend.xp
        self._values, self._weights, self._refining = values, weights, refining
        self._plain = weights is None and not isinstance(segments, Groups)

    def _kept(self) -> Array:
        return self.xp.astype(self._weights, self.xp.bool)

    @cached_property
    def keys(self) -> Array:
        keys = as_float(self.backend, self._values)
        return keys if self._weights is None else self.xp.where(self._kept(), keys, math.nan)

    @cached_property
    def order(self) -> Array:
        return self.segments.argsort(self.keys, refining=self._refining)

    # What follows is in that order.
    @cached_property
    def values(self) -> Array:
        if self._plain and "order" not in vars(self):
            return self.xp.sort(self.keys, axis=-1, stable=False)
        return take(self.backend, self.keys, self.order)

    @cached_property
    def begins(self) -> Array:
        """Where a run of equal values begins."""
        return self.segments.changes(take(self.backend, self.keys, self.order))

    @cached_property
    def weights(self) -> Array:
        if self._weights is None:
            return self.xp.ones_like(self.segments.places, dtype=self.backend.float)
        return self.backend.widen(take(self.backend, self._weights, self.order))

    @cached_property
    def through(self) -> Array:
        """The weight of each sorted sample and of those before it in its group."""
        if self._weights is None:
            return self.backend.widen(self.segments.depths + 1)
        return self.segments.sum_through(self.weights)

    @cached_property
    def before(self) -> Array:
        """The same without the sample itself."""
        if self._weights is None:
            return self.through - 1
        return self.xp.where(self.segments.depths == 0, 0.0, shifted(self.backend, self.through, 0))

    def quantile(self, level: float | Array) -> tuple[Array, Array]:
        if self._plain and isinstance(level, float):
            low, high = quantile_places(level, self.segments.size)
            return self.values[:, low : low + 1], self.values[:, high : high + 1]
        xp, segments = self.xp, self.segments
        kept = self.weights != 0
        count = segments.count(kept)
        through = self.backend.detach(self.through)
        if self._weights is not None and self.backend.float == xp.float32:
            # No slack covers the rounding of many equal weights in float32, so count them.
            first = segments.spread(self._pick(self.weights, xp.zeros_like(count), count))
            even = segments.spread(segments.count(kept & (self.weights != first))) == 0
            through = xp.where(even, self.backend.widen(segments.depths + 1), through)
        # In float32 the slack would otherwise grow past whole samples.
        share = ROUNDINGS * float(xp.finfo(self.backend.float).eps)
        quarter = 0.25 / self.backend.widen(count)
        share = xp.where(quarter < share, quarter, share)
        total = self._pick(through, count, count)
        target = level * total
        low = segments.count(through < segments.spread(target - target * share))
        high = segments.count(through <= segments.spread(target + target * share))
        # The last sample may be too light to show in the total.
        low = xp.where(target == total, count, low)
        return self._pick(self.values, low, count), self._pick(self.values, high, count)

    def _pick(self, values: Array, depth: Array, count: Array) -> Array:
        """From each group the value at `depth`, but no further than the last of `count`."""
        places = self.segments.starts + self.xp.minimum(depth, count - 1)
        places = self.xp.where(places < 0, 0, places)
        return take(self.backend, values, places)

    def rank(self) -> Array:
        below = self._at_run(self.before, self.begins, "left")
        ranks = (below + self._at_run(self.through, self.begins, "right")) * 0.5
        return self.backend.detach(unsort(self.backend, ranks, self.order))

    def _at_run(self, values: Array, begins: Array, side: str) -> Array:
        """For each sample, the value at one end of its run."""
        xp, places = self.xp, self.segments.places
        runs = xp.cumulative_sum(xp.astype(xp.reshape(begins, (-1,)), places.dtype))
        ends = xp.searchsorted(runs, runs, side=side) - int(side == "right")
        return take(self.backend, values, xp.reshape(ends, begins.shape) % places.shape[1])

    def mean_difference(self) -> Array:
        """Each gap counts for the pairs that span it. No term is negative, so nothing cancels."""
        xp, segments, values = self.xp, self.segments, self.backend.widen(self.values)
        gaps = values - shifted(self.backend, values, 0)
        gaps = xp.where(xp.isnan(gaps) | (segments.depths == 0), 0.0, gaps)
        total = segments.spread(segments.total(self.weights))
        total = xp.where(total == 0, 1.0, total)
        spanning = (self.before / total) * (segments.sum_onward(self.weights) / total)
        return 2 * segments.total(gaps * spanning)

    def pairs(self, second: Self) -> tuple[Array, ...]:
        """The fields of `Pairs`, by Knight's method: sort by both columns and count inversions."""
        backend = self.backend
        values = take(backend, as_float(backend, self._values), second.order)
        weights = None if self._weights is None else second.weights
        first = type(self)(self.segments, values, weights, refining=True)
        runs = take(backend, second._run_numbers(), first.order)
        untied = first._untied(first.begins), second._untied(second.begins)
        untied_either = first._untied(first.begins | changes(backend, runs))
        surplus = untied[0] - untied_either + untied[1] - 2 * first._inversions(runs)
        return tuple(map(backend.detach, (surplus, *untied, first._distinct(), second._distinct())))

    def _run_numbers(self) -> Array:
        return self.xp.cumulative_sum(self.xp.astype(self.begins, self.order.dtype), axis=-1)

    def _untied(self, begins: Array) -> Array:
        """The weight of the pairs whose samples lie in different runs."""
        return self.segments.total(self.weights * self._at_run(self.before, begins, "left"))

    def _distinct(self) -> Array:
        counted = self.begins if self._weights is None else self.begins & (self.weights != 0)
        return self.segments.count(counted)

    def _inversions(self, numbers: Array) -> Array:
        """The weight of the pairs whose `numbers` fall."""
        return self.segments.total(_merge_inversions(self.backend, numbers, self.weights))

    def previous(self) -> Array:
        backend, xp, segments = self.backend, self.xp, self.segments
        values = as_float(backend, self._values)
        if self._plain:
            return shifted(backend, values, math.nan)
        codes = segments.codes if isinstance(segments, Groups) else xp.zeros_like(segments.places)
        if self._weights is not None:
            codes = xp.where(self._kept(), codes, -1)
        order = argsort(backend, codes)
        firsts = changes(backend, take(backend, codes, order))
        order = xp.broadcast_to(order, values.shape)
        earlier = xp.where(firsts, math.nan, shifted(backend, take(backend, values, order), 0))
        return unsort(backend, earlier, order)


def _merge_inversions(backend: Backend, numbers: Array, weights: Array) -> Array:
    """The weight of the pairs that are out of order, counted while merging runs of 1, 2, 4...

    The numbers rise from group to group, so none leaves its group's places.
    """
    xp, (rows, size) = backend.xp, numbers.shape
    length = 1 << (size - 1).bit_length()
    weights = padded(backend, xp.broadcast_to(weights, numbers.shape), length, 0)
    # Mirrored, so that the larger numbers that came earlier are a running sum.
    keys = xp.flip(-padded(backend, numbers, length, size), axis=-1)
    weights = xp.flip(weights, axis=-1)
    found = xp.zeros_like(weights)
    for run in (1 << level for level in range(length.bit_length() - 1)):
        keys, weights = (xp.reshape(array, (-1, 2 * run)) for array in (keys, weights))
        merge = argsort(backend, keys)
        keys, weights = take(backend, keys, merge), take(backend, weights, merge)
        earlier = merge >= run
        passed = running_sum(backend, xp.where(earlier, weights, 0.0))
        found = found + xp.reshape(xp.where(earlier, 0.0, weights * passed), (rows, length))
    return xp.flip(found, axis=-1)[:, :size]
