"""Which rows make up a resample: single rows, blocks of neighbours or whole clusters.

Only rows that count are drawn. Their number is read only where that waits for nothing. Elsewhere
a resample has a place for every row, and the places beyond that number get no copies.
"""

from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.indexing import bin_totals, random_indices, take


class Rows:
    """Draws rows one by one."""

    has_equal_lengths = True  # so resamples can be gathered side by side

    def __init__(self, backend: Backend, rows: int, keep: Array | None, can_read: bool) -> None:
        self._backend, self._bins = backend, rows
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
        return self.units > 1

    def draw(self, seed: int, count: int) -> Array:
        """The unit in each place of `count` resamples."""
        drawn = self._positions(seed, count)
        return drawn if self._kept_rows is None else take(self._backend, self._kept_rows, drawn)

    def copies(self, drawn: Array) -> Array:
        """How often each row occurs in each resample."""
        xp, count, width = self._backend.xp, drawn.shape[0], self._bins + 1
        if self.used_places is not None:
            drawn = xp.where(self.used_places, drawn, self._bins)
        bins = xp.reshape(drawn + self._range(count)[:, None] * width, (-1,))
        return xp.reshape(bin_totals(self._backend, bins, count * width), (count, width))[:, :-1]

    def _positions(self, seed: int, count: int) -> Array:
        return random_indices(self._backend, seed, self._bound, (count, self.places))

    def _range(self, stop: int) -> Array:
        return self._backend.xp.arange(stop, device=self._backend.device)


class Blocks(Rows):
    """Politis and Romano's circular blocks: they wrap around, so all rows are equally likely."""

    def __init__(
        self, backend: Backend, rows: int, keep: Array | None, can_read: bool, block_size: int
    ) -> None:
        super().__init__(backend, rows, keep, can_read)
        self._block_size = block_size

    @property
    def can_vary(self) -> bool | Array:
        return self.units > self._block_size

    def _positions(self, seed: int, count: int) -> Array:
        blocks = -(-self.places // self._block_size)
        starts = random_indices(self._backend, seed, self._bound, (count, blocks))
        runs = (starts[:, :, None] + self._range(self._block_size)) % self._bound
        return self._backend.xp.reshape(runs, (count, -1))[:, : self.places]


class Clusters(Rows):
    """Draws whole clusters, among those that have a row that counts."""

    has_equal_lengths = False

    def __init__(
        self, backend: Backend, rows: int, keep: Array | None, can_read: bool, labels: Array
    ) -> None:
        super().__init__(backend, rows, None, can_read)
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

    def copies(self, drawn: Array) -> Array:
        return take(self._backend, super().copies(drawn), self._cluster_of_row)
