"""Reduces rows of shape (outputs, samples) to summaries of shape (groups, outputs), and back."""

import math
from collections.abc import Callable
from typing import Any

from xpmetrics._inputs.backends import Array, Backend


class Whole:
    """All samples of a row belong together."""

    def __init__(self, backend: Backend, samples: int) -> None:
        self._xp, self._samples = backend.xp, samples

    def arrange(self, rows: Array) -> Array:
        return rows

    restore = arrange

    def sum(self, rows: Any) -> Any:
        if type(rows) is float:
            return rows * self._samples
        return self._xp.sum(rows, axis=1)[None, :]

    def max(self, rows: Array) -> Array:
        return self._xp.max(rows, axis=1)[None, :]

    def pick(self, rows: Array) -> Array:
        """Any one sample of each summary."""
        return rows[:, 0][None, :]

    def spread(self, summary: Array) -> Array:
        return summary[0, :][:, None]


class Grouped:
    """The standard has no scatter, so samples are sorted by code and summed in a tree.

    That gives repeatable bits on any device, and one group's size never costs another digits.
    """

    def __init__(self, backend: Backend, codes: Array, count: int) -> None:
        xp = self._xp = backend.xp
        self._backend = backend
        groups = xp.arange(count, device=backend.device)
        codes = xp.astype(codes, groups.dtype)
        self._order = xp.argsort(codes, stable=True)
        self._codes = xp.take(codes, self._order)
        first = xp.searchsorted(self._codes, groups, side="left")
        self._present = xp.searchsorted(self._codes, groups, side="right") > first
        self._first = xp.clip(first, 0, codes.shape[0] - 1)
        self._clipped = xp.clip(self._codes, 0, count - 1)
        shifts = (1 << level for level in range((codes.shape[0] - 1).bit_length()))
        self._levels = [(shift, self._codes[shift:] == self._codes[:-shift]) for shift in shifts]

    def arrange(self, rows: Array) -> Array:
        return self._xp.take(rows, self._order, axis=1)

    def restore(self, rows: Array) -> Array:
        return self._xp.take(rows, self._xp.argsort(self._order), axis=1)

    def sum(self, rows: Any) -> Array:
        if type(rows) is float:
            rows = rows * self._backend.widen(self._xp.ones_like(self._codes))[None, :]
        return self._fold(rows, self._xp.add, 0.0)

    def max(self, rows: Array) -> Array:
        return self._fold(rows, self._xp.maximum, -math.inf)

    def pick(self, rows: Array, empty: float = 0.0) -> Array:
        xp = self._xp
        picked = xp.where(self._present, xp.take(rows, self._first, axis=1), empty)
        return xp.permute_dims(picked, (1, 0))

    def spread(self, summary: Array) -> Array:
        return self._xp.take(self._xp.permute_dims(summary, (1, 0)), self._clipped, axis=1)

    def _fold(self, rows: Array, combine: Callable[[Array, Array], Array], empty: float) -> Array:
        xp = self._xp
        for shift, same_group in self._levels:
            ahead = xp.where(same_group, rows[:, shift:], empty)
            rows = xp.concat([combine(rows[:, :-shift], ahead), rows[:, -shift:]], axis=1)
        return self.pick(rows, empty)
