"""Sums within the groups of rows that are sorted by group."""

import functools

from xpmetrics._cache import cached_property
from xpmetrics._engines.order.arrays import argsort, changes, padded, shifted, take
from xpmetrics._inputs.backends import Array, Backend

_BLOCK = 32


def running_sum(backend: Backend, values: Array) -> Array:
    """A cumulative sum in blocks: one long one drifts, and on CUDA its bits vary between runs."""
    xp, (*rows, count) = backend.xp, values.shape
    if count <= _BLOCK:
        return xp.cumulative_sum(values, axis=-1)
    blocks = xp.reshape(padded(backend, values, _BLOCK, 0), (*rows, -1, _BLOCK))
    within = xp.cumulative_sum(blocks, axis=-1)
    before = shifted(backend, running_sum(backend, within[..., -1]), 0)
    return xp.reshape(within + before[..., None], (*rows, -1))[..., :count]


def _restarting_sum(backend: Backend, values: Array, restarts: Array) -> Array:
    """A cumulative sum that begins anew at `restarts`, so no group is rounded by another."""
    xp, (rows, count) = backend.xp, values.shape
    if count == 1:
        return values
    values, restarts = padded(backend, values, 2, 0), padded(backend, restarts, 2, True)
    left, right = values[:, ::2], values[:, 1::2]
    at_left, at_right = restarts[:, ::2], restarts[:, 1::2]
    right = _restarting_sum(backend, xp.where(at_right, right, left + right), at_left | at_right)
    left = xp.where(at_left, left, shifted(backend, right, 0) + left)
    return xp.reshape(xp.stack([left, right], axis=-1), (rows, -1))[:, :count]


class Segments:
    """All the samples of a row as one group. Summaries have the shape (rows, groups)."""

    codes: Array | None = None

    def __init__(self, backend: Backend, size: int) -> None:
        self.backend, self.size = backend, size

    @cached_property
    def places(self) -> Array:
        return self.backend.xp.arange(self.size, device=self.backend.device)[None, :]

    @property
    def starts(self) -> Array:
        """The first place of each group."""
        return self.places[:, :1]

    @cached_property
    def depths(self) -> Array:
        """How many samples of its group come before each."""
        return self.places

    def argsort(self, keys: Array, *, refining: bool = False) -> Array:
        """The order by group, then by key. When `refining` an earlier order, ties keep it."""
        return argsort(self.backend, keys, stable=refining)

    def changes(self, values: Array) -> Array:
        """Where a group or a run of equal values begins."""
        return changes(self.backend, values)

    def spread(self, summary: Array) -> Array:
        """Each group's value at its samples, up to broadcasting."""
        return summary

    def count(self, flags: Array) -> Array:
        return self.backend.xp.count_nonzero(flags, axis=-1, keepdims=True)

    def total(self, values: Array) -> Array:
        return self.backend.xp.sum(values, axis=-1, keepdims=True)

    def sum_through(self, values: Array) -> Array:
        """The sum from the start of the group up to and including each sample."""
        return running_sum(self.backend, values)

    def sum_onward(self, values: Array) -> Array:
        """The sum from each sample to the end of the group."""
        flip = functools.partial(self.backend.xp.flip, axis=-1)
        return flip(running_sum(self.backend, flip(values)))


class Groups(Segments):
    """The groups lie at the same places in every row. Stray codes form one more, at the end."""

    codes: Array

    def __init__(self, backend: Backend, codes: Array, n_groups: int) -> None:
        super().__init__(backend, codes.shape[0])
        xp = backend.xp
        codes = xp.astype(codes, self.places.dtype)[None, :]
        codes = xp.where((codes >= 0) & (codes < n_groups), codes, n_groups)
        self.codes = xp.astype(codes, xp.int16 if n_groups < 2**15 else codes.dtype)  # sorts faster
        self.n_groups = n_groups

    @cached_property
    def _sorted_codes(self) -> Array:
        xp = self.backend.xp
        return xp.astype(xp.sort(self.codes, axis=-1, stable=False), self.places.dtype)

    @cached_property
    def _bounds(self) -> Array:
        xp = self.backend.xp
        codes = xp.arange(self.n_groups + 1, device=self.backend.device)
        return xp.searchsorted(self._sorted_codes[0, :], codes)[None, :]

    @cached_property
    def _firsts(self) -> Array:
        return changes(self.backend, self._sorted_codes)

    @property
    def starts(self) -> Array:
        return self._bounds[:, :-1]

    @cached_property
    def depths(self) -> Array:
        return self.places - take(self.backend, self._bounds, self._sorted_codes)

    def argsort(self, keys: Array, *, refining: bool = False) -> Array:
        by_key = super().argsort(keys, refining=refining)
        codes = take(self.backend, self._sorted_codes if refining else self.codes, by_key)
        return take(self.backend, by_key, argsort(self.backend, codes))

    def changes(self, values: Array) -> Array:
        return super().changes(values) | self._firsts

    def spread(self, summary: Array) -> Array:
        with_strays = padded(self.backend, summary, self.n_groups + 1, 0)
        return self.backend.xp.take(with_strays, self._sorted_codes[0, :], axis=1)

    def count(self, flags: Array) -> Array:
        xp = self.backend.xp
        counts = xp.astype(flags, self.places.dtype)
        running = xp.cumulative_sum(counts, axis=-1, include_initial=True)
        at_bounds = xp.take(running, self._bounds[0, :], axis=1)
        return at_bounds[:, 1:] - at_bounds[:, :-1]

    def total(self, values: Array) -> Array:
        xp, ends = self.backend.xp, self._bounds[0, 1:]
        return xp.take(self.sum_through(values), xp.where(ends > 0, ends - 1, 0), axis=1)

    def sum_through(self, values: Array) -> Array:
        return _restarting_sum(self.backend, values, self._firsts)

    def sum_onward(self, values: Array) -> Array:
        flip = functools.partial(self.backend.xp.flip, axis=-1)
        lasts = changes(self.backend, flip(self._sorted_codes))
        return flip(_restarting_sum(self.backend, flip(values), lasts))
