"""Which rows make up a resample: single rows, blocks of neighbours or whole clusters.

Only rows that count are drawn. Their number is read only where that waits for nothing. Elsewhere
a resample has a place for every row, and the places beyond that number get no copies.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.indexing import bin_totals, random_indices, take
from xpmetrics._resampling import multinomial


class Source(NamedTuple):
    """The rows to draw from."""

    backend: Backend
    rows: int
    keep: Array | None  # whether each row counts
    can_read: bool
    is_compiled: bool  # NumPy arrays on the CPU engine


class Rows:
    """Draws rows one by one."""

    has_equal_lengths = True  # so resamples can be gathered side by side
    _run = 1  # neighbours that are drawn together

    def __init__(self, source: Source) -> None:
        backend, rows, keep, can_read, self._is_compiled = source
        self._backend, self._bins, self._can_read = backend, rows, can_read
        self._kept_rows = None
        self._count_units(rows if keep is None else backend.xp.count_nonzero(keep), can_read)
        if keep is not None and not (can_read and self.units == rows):
            dropped = backend.xp.astype(~keep, backend.xp.uint8)
            self._kept_rows = backend.xp.argsort(dropped, stable=True)

    def _count_units(self, units: int | Array, can_read: bool) -> None:
        xp = self._backend.xp
        self.units = int(units) if can_read else units
        if isinstance(self.units, int):
            self._bound = self.places = max(self.units, 1)
            self.used_places = None
        else:
            self._bound, self.places = xp.where(units > 0, units, 1), self._bins
            self.used_places = self._range(self.places) < units

    @property
    def is_plain(self) -> bool:
        """Whether a draw is one array of indices, with no temporaries."""
        return type(self) is Rows and self._kept_rows is None

    @property
    def can_vary(self) -> bool | Array:
        """Whether resamples can differ from the data at all."""
        return self.units > self._run

    def draw(
        self, key: int, first: int, count: int, per_part: int, as_copies: bool
    ) -> Iterator[Array]:
        """Yield `count` of the resamples that `key` stands for, in parts.

        A resample is the row in each of its places, or how often each row occurs in it.
        """
        if self._is_compiled:
            bins = self._bins if as_copies else None
            for start in range(0, count, per_part):
                part = first + start, min(per_part, count - start)
                yield _loop()(key, *part, self.places, self._run, self._kept_rows, bins)
            return
        drawn = self._positions(key, first, count)
        if self._kept_rows is not None:
            drawn = take(self._backend, self._kept_rows, drawn)
        for start in range(0, count, per_part):
            rows = drawn[start : min(start + per_part, count), :]
            yield self._copies(rows) if as_copies else rows

    def _copies(self, drawn: Array) -> Array:
        xp, count, width = self._backend.xp, drawn.shape[0], self._bins + 1
        if self.used_places is not None:
            drawn = xp.where(self.used_places, drawn, self._bins)
        bins = xp.reshape(drawn + self._range(count)[:, None] * width, (-1,))
        return xp.reshape(bin_totals(self._backend, bins, count * width), (count, width))[:, :-1]

    def _positions(self, key: int, first: int, count: int) -> Array:
        if self._can_read and self._run == 1:
            return self._backend.from_numpy(multinomial.resamples(key, first, count, self.places))
        runs = -(-self.places // self._run)
        starts = random_indices(self._backend, key, first, self._bound, (count, runs))
        if self._run == 1:
            return starts
        positions = (starts[:, :, None] + self._range(self._run)) % self._bound
        return self._backend.xp.reshape(positions, (count, -1))[:, : self.places]

    def _range(self, stop: int) -> Array:
        return self._backend.xp.arange(stop, device=self._backend.device)


class Blocks(Rows):
    """Politis and Romano's circular blocks: they wrap around, so all rows are equally likely."""

    def __init__(self, source: Source, block_size: int) -> None:
        super().__init__(source)
        self._run = block_size


class Clusters(Rows):
    """Draws whole clusters, among those that have a row that counts."""

    has_equal_lengths = False

    def __init__(self, source: Source, labels: Array) -> None:
        super().__init__(source._replace(keep=None))
        backend, rows, keep, can_read, _ = source
        xp = backend.xp
        labels = xp.astype(labels, self._range(0).dtype)  # torch cannot search unsigned types
        first = xp.searchsorted(xp.sort(labels), backend.dense(labels))
        counted = first if keep is None else xp.where(keep, first, rows)
        is_occupied = bin_totals(backend, counted, rows + 1)[:rows] > 0
        numbers = xp.cumulative_sum(xp.astype(is_occupied, first.dtype))
        # A row of an unoccupied cluster may follow any other, since it never counts.
        self._cluster_of_row = take(backend, xp.where(numbers > 0, numbers - 1, 0), first)
        self._count_units(numbers[-1], can_read)
        self._bins = self.places

    def draw(
        self, key: int, first: int, count: int, per_part: int, as_copies: bool
    ) -> Iterator[Array]:
        for copies in super().draw(key, first, count, per_part, as_copies=True):
            yield take(self._backend, copies, self._cluster_of_row)


@functools.cache
def _loop() -> Callable[..., Array]:
    from xpmetrics._resampling.loop import draw  # needs llvmlite

    return draw
