"""Reduces rows of shape (outputs, samples) to summaries of shape (outputs, groups), and back."""

import math
from collections.abc import Callable
from typing import Any

from xpmetrics._inputs.backends import Array, Backend


class Whole:
    """All samples of a row belong together."""

    def __init__(self, backend: Backend, samples: int) -> None:
        self._xp, self._samples = backend.xp, samples
        self._max_skips_nan = backend.name == "JAX"  # XLA's does on the CPU, for large arrays

    def arrange(self, rows: Array) -> Array:
        return rows

    restore = spread = arrange

    def sum(self, rows: Any) -> Any:
        if type(rows) is float:
            return rows * self._samples
        return self._xp.sum(rows, axis=1, keepdims=True)

    def max(self, rows: Array) -> Array:
        xp, largest = self._xp, self._xp.max(rows, axis=1, keepdims=True)
        if not self._max_skips_nan:
            return largest
        return xp.where(xp.any(xp.isnan(rows), axis=1, keepdims=True), math.nan, largest)

    def pick(self, rows: Array) -> Array:
        """Any one sample of each summary."""
        return rows[:, :1]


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
        self._codes = codes = xp.take(codes, self._order)
        first = xp.searchsorted(codes, groups, side="left")
        self._present = xp.searchsorted(codes, groups, side="right") > first
        self._first = xp.where(self._present, first, 0)
        self._belongs = (codes >= 0) & (codes < count)
        self._places = xp.where(self._belongs, codes, 0)
        shifts = (1 << level for level in range((codes.shape[0] - 1).bit_length()))
        self._levels = [(shift, codes[shift:] == codes[:-shift]) for shift in shifts]

    def arrange(self, rows: Array) -> Array:
        return self._xp.take(rows, self._order, axis=1)

    def restore(self, rows: Array) -> Array:
        return self._xp.take(rows, self._xp.argsort(self._order), axis=1)

    def sum(self, rows: Any) -> Array:
        if type(rows) is float:
            rows = rows * self._backend.widen(self._belongs)[None, :]
        return self._fold(rows, self._xp.add, 0.0)

    def max(self, rows: Array) -> Array:
        return self._fold(rows, self._xp.maximum, -math.inf)

    def pick(self, rows: Array, empty: float = 0.0) -> Array:
        return self._xp.where(self._present, self._xp.take(rows, self._first, axis=1), empty)

    def spread(self, summary: Array) -> Array:
        return self._xp.take(summary, self._places, axis=1)

    def _fold(self, rows: Array, combine: Callable[[Array, Array], Array], empty: float) -> Array:
        xp = self._xp
        for shift, same_group in self._levels:
            ahead = xp.where(same_group, rows[:, shift:], empty)
            rows = xp.concat([combine(rows[:, :-shift], ahead), rows[:, -shift:]], axis=1)
        return self.pick(rows, empty)
