"""Reduces rows of shape (outputs, samples) to summaries of shape (outputs, groups), and back.

A single output has no axis, and nor have its groups if it is not grouped.
"""

import math
from collections.abc import Callable
from typing import Any

from xpmetrics._engines.portable.arithmetic import Arithmetic
from xpmetrics._engines.portable.library import library_of
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.frame import Frame, Shape
from xpmetrics._inputs.indexing import take


def rows_shape(frame: Frame) -> Shape:
    return (frame.samples,) if frame.outputs == 1 else (frame.outputs, frame.samples)


def summary_shape(frame: Frame) -> Shape:
    if frame.outputs == 1:
        return (frame.n_groups,) if frame.n_groups else ()
    return frame.result_shape[::-1]


class Whole:
    """All samples of a row belong together."""

    def __init__(self, evaluate: Arithmetic, frame: Frame) -> None:
        self._evaluate, self._rows, self._summary = (
            evaluate,
            rows_shape(frame),
            summary_shape(frame),
        )

    def arrange(self, rows: Array) -> Array:
        return rows

    restore = spread = arrange

    def sum(self, rows: Any) -> Any:
        return rows * self._rows[-1] if type(rows) is float else self._reduce("sum", rows)

    def max(self, rows: Any) -> Array:
        return self._reduce("max", rows)

    def pick(self, rows: Array) -> Array:
        """Any one sample of each summary."""
        return self._evaluate.item(rows, (..., slice(1)) if self._summary else 0, self._summary)

    def _reduce(self, name: str, rows: Any) -> Array:
        rows = self._evaluate.full(rows, self._rows)
        return self._evaluate.use(name, rows, -1, bool(self._summary), shape=self._summary)


class Grouped:
    def __init__(self, evaluate: Arithmetic, frame: Frame, codes: Array) -> None:
        self._evaluate, self._rows, self._summary = (
            evaluate,
            rows_shape(frame),
            summary_shape(frame),
        )
        self._runs = evaluate.call(_Runs, evaluate.backend, codes, frame.n_groups)

    def arrange(self, rows: Array) -> Array:
        return self._evaluate.call(_Runs.arrange, self._runs, rows, shape=self._rows)

    def restore(self, rows: Array) -> Array:
        return self._evaluate.call(_Runs.restore, self._runs, rows, shape=self._rows)

    def spread(self, summary: Array) -> Array:
        return self._evaluate.call(_Runs.spread, self._runs, summary, shape=self._rows)

    def sum(self, rows: Any) -> Array:
        if type(rows) is not float:
            return self._reduce(_Runs.sum, rows)
        sizes = self._evaluate.call(_Runs.sizes, self._runs, shape=self._summary[-1:])
        return self._evaluate.full(self._evaluate.apply("multiply", sizes, rows), self._summary)

    def max(self, rows: Any) -> Array:
        return self._reduce(_Runs.max, rows)

    def pick(self, rows: Array) -> Array:
        return self._reduce(_Runs.first, rows)

    def _reduce(self, method: Callable[..., Array], rows: Any) -> Array:
        rows = self._evaluate.full(rows, self._rows)
        return self._evaluate.call(method, self._runs, rows, shape=self._summary)


class _Runs:
    """The standard has no scatter, so samples are sorted by code and summed in one binary tree.

    A group's run of samples is covered by at most two nodes of each level. That gives repeatable
    bits on any device, and one group's size never costs another digits.
    """

    def __init__(self, backend: Backend, codes: Array, count: int) -> None:
        xp = self._xp = backend.xp
        self._backend = backend
        edges = xp.arange(count + 1, device=backend.device)
        codes = xp.astype(codes, edges.dtype)
        codes = xp.where((codes >= 0) & (codes < count), codes, count)
        keys = xp.astype(codes, xp.int16) if count < 2**15 else codes  # sorted by radix
        self._order = xp.argsort(keys, stable=True)
        codes = self.arrange(codes)
        self._places = xp.where(codes < count, codes, 0)
        edges = xp.searchsorted(codes, edges)
        self._starts, self._stops = edges[:-1], edges[1:]

        size = codes.shape[0]
        levels = xp.arange(size.bit_length(), dtype=edges.dtype, device=backend.device)[:, None]
        lengths = xp.full_like(levels, size) >> levels
        offsets = xp.cumulative_sum(lengths, axis=0, dtype=edges.dtype) - lengths
        low, high = -(-self._starts >> levels), self._stops >> levels
        empty = 2 * size - size.bit_count()  # the place after the last level
        self._nodes = xp.concat(
            [
                xp.where((low < high) & (end & 1 == 1), offsets + node, empty)
                for end, node in ((low, low), (high, high - 1))
            ]
        )

    def arrange(self, rows: Array) -> Array:
        return take(self._backend, rows, self._order)

    def restore(self, rows: Array) -> Array:
        return take(self._backend, rows, self._xp.argsort(self._order))

    def spread(self, summary: Array) -> Array:
        return take(self._backend, summary, self._places)

    def sizes(self) -> Array:
        return self._backend.widen(self._stops - self._starts)

    def sum(self, rows: Array) -> Array:
        return self._xp.sum(self._covering(rows, self._xp.add, 0.0), axis=-2)

    def max(self, rows: Array) -> Array:
        covering = self._covering(rows, self._xp.maximum, -math.inf)
        return library_of(self._backend)["max"](covering, -2, False)

    def first(self, rows: Array) -> Array:
        xp, present = self._xp, self._stops > self._starts
        return xp.where(present, take(self._backend, rows, xp.where(present, self._starts, 0)), 0.0)

    def _covering(self, rows: Array, combine: Callable[..., Array], empty: float) -> Array:
        levels = [rows]
        while (size := rows.shape[-1]) > 1:
            rows = combine(rows[..., 0 : size - 1 : 2], rows[..., 1:size:2])
            levels.append(rows)
        tree = self._xp.concat([*levels, self._xp.full_like(rows, empty)], axis=-1)
        return take(self._backend, tree, self._nodes)
