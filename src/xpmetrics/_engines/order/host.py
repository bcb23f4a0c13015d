"""The steps in host memory, as calls of compiled loops that are chosen once for a shape.

They read dense rows of doubles, in which NaN stands for a deleted sample.
"""

import functools
import itertools
import math
from collections.abc import Container, Mapping, Sequence

import numpy

from xpmetrics._engines.order import grouping, selection, walks
from xpmetrics._engines.order.compiled import LONG, Allocator, Extent, SegmentLoop, side_by_side
from xpmetrics._engines.order.sorting import as_rows, bind_order, sort_rows
from xpmetrics._engines.recipe import Recipe
from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.graph import Expr, where
from xpmetrics._plan.namespace import Pairs
from xpmetrics._plan.scan import EVERY_SAMPLE, Sampling


def loop_inputs(step: Expr, sampling: Sampling) -> list[Expr]:
    """What the loops of a step read: its arguments, then the weight."""
    keep, weight = sampling
    if sampling is EVERY_SAMPLE or step.op == "previous":  # which passes on a NaN that is kept
        return [*step.args, weight]
    args = [where(keep, arg, math.nan) if arg.per_sample else arg for arg in step.args]
    return [*args, EVERY_SAMPLE.weight if weight is where(keep, 1, 0) else weight]


class HostSteps:
    """Adds steps to a recipe. They share their grouping and sorting."""

    def __init__(self, recipe: Recipe, frame: Frame, sampling: Sampling, codes: int | None) -> None:
        self._recipe, self._sampling = recipe, sampling
        self._segments = Extent(frame.outputs, frame.samples, frame.n_groups or 1)
        self._rows = Extent(frame.outputs, frame.samples)
        self._done: dict[tuple[object, ...], list[int]] = {}
        self._like_rows = functools.partial(numpy.empty, self._rows[:2])
        self._like_results = functools.partial(numpy.empty, frame.result_shape)
        self._whole = recipe.constant(numpy.array([0, frame.samples], numpy.int64))
        self._n_groups = recipe.constant(numpy.array([self._segments.groups], numpy.int64))
        self._codes = None if codes is None else recipe.call(_as_words, [codes])[0]
        self._sort = functools.cache(lambda: bind_order(self._segments, grouped=codes is not None))
        self._constant = functools.cache(lambda level: recipe.constant(numpy.array([level])))
        self._bind = functools.cache(SegmentLoop.bind)
        if frame.outputs * frame.samples >= LONG:  # most loops give a whole row to one thread
            recipe.call_each = side_by_side if frame.outputs == 1 else itertools.starmap

    def add(
        self, steps: Sequence[Expr], places: Mapping[Expr, int], stored: Container[Expr]
    ) -> list[int]:
        """Return the place of each result: rows, or a summary. What is `stored` may be changed."""
        inputs = [loop_inputs(step, self._sampling) for step in steps]
        results = []
        for step, (term, *others) in zip(steps, inputs, strict=True):
            values, weights = places[term], places.get(others[-1])
            if step.op == "previous":
                arguments = self._codes, self._n_groups, values, weights
                results += self._by_row(grouping.previous, *arguments)
                continue
            values = self._grouped(values)
            weights = None if weights is None else self._grouped(weights)
            if step.op == "quantile":
                low, high = self._quantile(values, weights, others[0], places)
                results.append(low if step.detail == "low" else high)
            elif step.op == "rank":
                results.append(self._rank(values, weights))
            elif step.op == "pairs":
                parts = self._pairs(values, self._grouped(places[others[0]]), weights)
                results.append(parts[Pairs._fields.index(step.detail)])
            else:
                is_spare = term in stored and sum(e is term for read in inputs for e in read) == 1
                results.append(self._mean_difference(values, weights, is_spare))
        return results

    def _quantile(
        self, values: int, weights: int | None, level: Expr, places: Mapping[Expr, int]
    ) -> list[int]:
        shared = self._constant(level.detail) if level.op == "constant" else None
        room = selection.quantile_room(self._rows.size, weighted=weights is not None)
        arguments = values, weights, places.get(level), shared
        return self._summaries(selection.quantile, 2, *arguments, room=room)

    def _rank(self, values: int, weights: int | None) -> int:
        arguments = self._bounds(), self._order(values), weights
        (ranks,) = self._run(walks.rank, self._segments, arguments, [self._like_rows])
        return self._grouped(ranks, backward=True)

    def _pairs(self, first: int, second: int, weights: int | None) -> list[int]:
        orders = self._order(first), self._order(second)
        runs = [self._summaries(walks.count_runs, 2, order, weights) for order in orders]
        untied, distinct = zip(*runs, strict=True)
        room = walks.surplus_room(self._rows.size, weighted=weights is not None)
        return [*self._summaries(walks.surplus, 1, *orders, weights, room=room), *untied, *distinct]

    def _mean_difference(self, values: int, weights: int | None, is_spare: bool) -> int:
        order = None
        if weights is not None or self._codes is not None:
            order = self._order(values)
        else:
            sort = _sorted if is_spare else functools.partial(_sorted_copy, self._rows[:2])
            (values,) = self._recipe.call(sort, [values])
        return self._summaries(walks.mean_difference, 1, values, order, weights)[0]

    def _order(self, values: int) -> int:
        if (key := ("order", values)) not in self._done:
            self._done[key] = self._recipe.call(self._sort(), [self._bounds(), values])
        return self._done[key][0]

    def _bounds(self) -> int:
        if self._codes is None:
            return self._whole
        allocate = functools.partial(numpy.empty, self._segments.groups + 1, numpy.int64)
        arguments = self._whole, self._codes, self._n_groups
        one_row = self._rows._replace(rows=1)
        return self._run(grouping.find_bounds, one_row, arguments, [allocate])[0]

    def _grouped(self, rows: int, *, backward: bool = False) -> int:
        if self._codes is None:
            return rows
        direction = self._whole if backward else None
        arguments = self._codes, self._n_groups, self._bounds(), direction, rows
        return self._by_row(grouping.regroup, *arguments)[0]

    def _by_row(self, loop: SegmentLoop, *arguments: int | None) -> list[int]:
        """Run a loop that makes rows, with a word of working memory for each group."""
        room = self._segments.groups
        return self._run(loop, self._rows, (self._whole, *arguments), [self._like_rows], room)

    def _summaries(
        self, loop: SegmentLoop, count: int, *arguments: int | None, room: int = 0
    ) -> list[int]:
        allocators = [self._like_results] * count
        return self._run(loop, self._segments, (self._bounds(), *arguments), allocators, room)

    def _run(
        self,
        loop: SegmentLoop,
        extent: Extent,
        arguments: Sequence[int | None],
        allocators: Sequence[Allocator],
        room: int = 0,
    ) -> list[int]:
        """Call a loop, at most once, on the bounds, other arguments and new arrays to fill."""
        if (key := (loop, *arguments)) not in self._done:
            present = tuple(place is not None for place in arguments[1:])
            fill = self._bind(loop, extent, present, tuple(allocators), room)
            given = [place for place in arguments if place is not None]
            self._done[key] = self._recipe.call(fill, given, len(allocators))
        return self._done[key]


def _as_words(codes: Array) -> tuple[Array]:
    return (numpy.ascontiguousarray(codes, numpy.int64),)


def _sorted(rows: Array) -> tuple[Array]:
    sort_rows(rows)
    return (rows,)


def _sorted_copy(shape: tuple[int, ...], values: Array) -> tuple[Array]:
    return _sorted(as_rows(values, shape).copy())
