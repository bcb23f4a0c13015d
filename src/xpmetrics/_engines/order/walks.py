"""Compiled walks along sorted segments. An order is the sorted keys of sorting.py."""

import contextlib
import math
from collections.abc import Callable, Iterator

from xpmetrics._engines.cpu.ir import Function, Value
from xpmetrics._engines.order.compiled import Row, Segment, SegmentLoop
from xpmetrics._engines.order.reals import (
    AHEAD,
    Cell,
    Real,
    Reals,
    Sum,
    add_with_error,
    constant,
    real,
)
from xpmetrics._engines.order.sorting import Keys

_BITS = 3
_FAN = 1 << _BITS  # doubles in a cache line


def _trimmed(size: Value, is_missing: Callable[[Value], Value]) -> Value:
    """The size without the missing items at the end."""
    left = size.function.variable(size)
    with size.function.repeat() as leave_if:
        leave_if(left.get().equals(0))
        leave_if(~is_missing(left.get() - 1))
        left.set(left.get() - 1)
    return left.get()


class _Sorted:
    """The kept samples of a segment, by their positions in its order."""

    def __init__(self, segment: Segment, order: Value, weights: Value | None) -> None:
        self._function, self._order = segment.function, Keys(segment, order)
        self._weights = segment.reals(weights) if weights else None
        self.size = _trimmed(segment.size, lambda position: self._order[position] >= 0)

    def place(self, position: Value) -> Value:
        return self._order.place(self._order[position])

    def begins_run(self, position: Value) -> Value:
        """For any position but the first."""
        return self._order.begins_run(self._order[position], self._order[position - 1])

    def weight(self, position: Value) -> Real:
        return self._weights[self.place(position)] if self._weights else constant(self._function, 1)

    @contextlib.contextmanager
    def runs(self) -> Iterator[tuple[Value, Value, Real, Real]]:
        """Loop over the runs, with their start and stop, the weight before them and their own."""
        f, whole = self._function, not self._weights
        position, before = f.variable(0), Sum(f, whole=whole)
        with f.repeat() as leave_if:
            start, own = position.get(), Sum(f, whole=whole)
            leave_if(start >= self.size)
            with f.repeat() as end_run_if:
                if self._weights:
                    self._weights.fetch(self.place((position.get() + AHEAD).at_most(self.size - 1)))
                own.add(self.weight(position.get()))
                position.set(position.get() + 1)
                end_run_if(position.get() >= self.size)
                end_run_if(self.begins_run(position.get()))
            yield start, position.get(), before.get(), own.get()
            before.add(own.get())


@SegmentLoop
def rank(segment: Segment, _: Value, order: Value, weights: Value | None, ranks: Value) -> None:
    samples, out = _Sorted(segment, order, weights), segment.reals(ranks)
    with samples.runs() as (start, stop, before, own):
        middle = before + own * 0.5
        with segment.function.loop(start, stop) as position:
            out[samples.place(position)] = middle


@SegmentLoop
def mean_difference(
    segment: Segment, _: Value, rows: Value, order: Value | None, weights: Value | None, out: Value
) -> None:
    """Without an order the values are sorted. No term is negative, so nothing cancels."""
    f, values = segment.function, segment.reals(rows)
    samples = _Sorted(segment, order, weights) if order else None
    size = samples.size if samples else _trimmed(segment.size, lambda p: values[p].is_nan())

    def value(position: Value) -> Real:
        return values[samples.place(position) if samples else position]

    segment.result(out)[0] = constant(f, 0)
    with f.when(size > 0):
        first, total, pairs = value(f.value(0)), Sum(f), Sum(f)
        if samples and weights:
            with f.loop(0, size) as position:
                total.add(samples.weight(position))
        unit = constant(f, 1) / (total.get() if weights else real(size))
        before, distances, previous = Sum(f), Sum(f), Cell(first)
        with f.loop(0, size) as position:
            x = value(position)
            gap = x - previous.get()
            previous.set(x)
            if samples and weights:  # the weight onward would cancel, as total less before
                share = samples.weight(position) * unit
                distances.add(gap * before.get())
                pairs.add(distances.get() * share)
                before.add(share)
            else:
                pairs.add(gap * real(position * (size - position)))
        span, mean = previous.get() - first, pairs.get() * 2
        mean = (mean if weights else mean * unit * unit).where(span < math.inf, math.inf)
        segment.result(out)[0] = mean.where(span > 0, 0)


@SegmentLoop
def count_runs(
    segment: Segment,
    _: Value,
    order: Value,
    weights: Value | None,
    untied: Value,
    distinct: Value,
) -> None:
    """The weight of the pairs that lie in different runs, and the number of runs."""
    f = segment.function
    pairs, count = Sum(f), f.variable(0)
    with _Sorted(segment, order, weights).runs() as (_, _, before, own):
        pairs.add(before * own)
        count.set(count.get() + 1)
    segment.result(untied)[0], segment.result(distinct)[0] = pairs.get(), real(count.get())


class _Balances:
    """For each number, the weight entered under smaller numbers less that under larger ones.

    Each digit of a number has a level of nodes, where the numbers that agree above it are compared.
    """

    def __init__(self, f: Function, room: Value, largest: Value, *, whole: bool) -> None:
        self._function, self._largest = f, largest
        self._parts = 1 if whole else 2  # the second makes up for roundings
        self._nodes = Reals(room + (0 - room.cast("ptrtoint", "i64") & 8 * _FAN - 1))
        self._signs = Reals(f.allocate(f"[{2 * _FAN} x double]"))
        for index in range(2 * _FAN):
            self._signs[index] = constant(f, (index > _FAN) - (index < _FAN))
        with self._path(largest) as (node, _):
            end = f.variable(node.start)
        stop = end.get().cast("ptrtoint", "i64") + 8 * _FAN * self._parts
        length = stop - self._nodes.start.cast("ptrtoint", "i64")
        f.call("memset", "ptr", self._nodes.start, Value(f, "i32", "0"), length)

    @contextlib.contextmanager
    def _path(self, number: Value) -> Iterator[tuple[Reals, Value]]:
        """Loop over the node and the digit of each level."""
        f = self._function
        rest, most, skipped = f.variable(number), f.variable(self._largest), f.variable(0)
        with f.repeat() as leave_if:
            yield self._node(skipped.get() + rest.get()), rest.get() & _FAN - 1
            skipped.set(skipped.get() + (most.get() | _FAN - 1) + 1)
            rest.set(rest.get() >> _BITS)
            most.set(most.get() >> _BITS)
            leave_if(most.get().equals(0))

    def _node(self, item: Value) -> Reals:
        return self._nodes.after((item & -_FAN) * self._parts)

    def fetch(self, number: Value) -> None:
        above = (self._largest | _FAN - 1) + 1 + (number >> _BITS)
        for item in (number, above):  # the higher levels stay in the cache
            for part in range(self._parts):
                self._node(item).fetch(part * _FAN)

    def visit(self, number: Value, entering: Real | None = None) -> Real:
        """Return the balance of a number. A weight that enters under it does not change that."""
        balance = Cell(constant(self._function, 0))
        with self._path(number) as (node, digit):
            for part in range(self._parts):
                balance.set(balance.get() + node[digit + part * _FAN])
            signs = self._signs.vector(_FAN - digit, _FAN)
            if entering and self._parts == 1:
                node[0] = node.vector(0, _FAN) + signs
            elif entering:
                node[0], lost = add_with_error(node.vector(0, _FAN), signs * entering)
                node[_FAN] = node.vector(_FAN, _FAN) + lost
        return balance.get()


def surplus_room(size: int, *, weighted: bool) -> int:
    """A number for each sample, then the nodes."""
    return size + (size + size // (_FAN - 1) + 24 * _FAN) * (1 + weighted)


@SegmentLoop
def surplus(
    segment: Segment, room: Value, first: Value, second: Value, weights: Value | None, out: Value
) -> None:
    """Concordant less discordant pairs: each sample meets those that are smaller in `first`."""
    f, samples = segment.function, _Sorted(segment, first, weights)
    numbers, free = Row(room), room + segment.size * 8
    by_place, others, largest = Row(free), _Sorted(segment, second, None), f.variable(0)
    # Zeros serve the first run, and any sample that is NaN on that side alone.
    f.call("memset", "ptr", free, Value(f, "i32", "0"), segment.size * 8)
    with f.loop(1, others.size) as position:
        largest.set(largest.get() + others.begins_run(position).cast("zext", "i64"))
        by_place[others.place(position)] = largest.get()
    with f.loop(0, samples.size) as position:
        numbers[position] = by_place[samples.place(position)]

    balances, total = _Balances(f, free, largest.get(), whole=not weights), Sum(f)

    def meet(position: Value, *, enters: bool) -> None:
        balances.fetch(numbers[(position + AHEAD).at_most(samples.size - 1)])
        weight = samples.weight(position)
        total.add(balances.visit(numbers[position], weight if enters else None) * weight)

    # Tied samples must not meet, so only the last of a run enters at once.
    with samples.runs() as (start, stop, _, _):
        with f.loop(start, stop - 1) as position:
            meet(position, enters=False)
        meet(stop - 1, enters=True)
        with f.loop(start, stop - 1) as position:
            balances.visit(numbers[position], samples.weight(position))
    segment.result(out)[0] = total.get()
