"""Compiled loops for the host: packing places into sort keys, and walks along sorted rows."""

import contextlib
from collections.abc import Iterator

from xpmetrics._engines.cpu.ir import Function, Index, Value
from xpmetrics._engines.order.compiled import Row, for_each_row

_LARGEST = 2**63 - 1
_MOVES = 8  # per sample, beyond which insertion loses to sorting anew


def _real(f: Function, value: Index) -> Value:
    return f.value(value).cast("sitofp", "double")


def _apply(instruction: str, a: Value, b: Value) -> Value:
    return a.function.emit("double", f"{instruction} {a}, {b.text}")


class _Sum:
    """A running sum, with Kahan's compensation unless its terms are whole numbers."""

    def __init__(self, f: Function, *, whole: bool = False) -> None:
        self._whole = whole
        self._total, self._excess = f.variable(_real(f, 0)), f.variable(_real(f, 0))

    def get(self) -> Value:
        return self._total.get()

    def add(self, term: Value) -> None:
        total = self.get()
        if not self._whole:
            term = _apply("fsub", term, self._excess.get())
        self._total.set(_apply("fadd", total, term))
        if not self._whole:
            self._excess.set(_apply("fsub", _apply("fsub", self.get(), total), term))

    def keep_if(self, condition: Value) -> None:
        # A choice between doubles would become a branch.
        factor = condition.cast("uitofp", "double")
        for part in (self._total, self._excess):
            part.set(_apply("fmul", part.get(), factor))


def _ordinal(bits: Value) -> Value:
    """An integer that is ordered as the double with these bits is. Both zeros give 0."""
    return (bits < 0).choose(0 - (bits & _LARGEST), bits)


def _leading_zeros(f: Function, value: Value) -> Value:
    return f.call("llvm.ctlz.i64", "i64", value | 1, Value(f, "i1", "false"))


def _place_mask(f: Function, size: Value) -> Value:
    return f.value(-1) >> _leading_zeros(f, size)


@for_each_row("i64", "i64")
def pack(f: Function, size: Value, values: Row, keys: Row) -> Value:
    """Make keys from the leading bits of doubles and their places. Not 0 if bits were lost."""
    low, high, lost = f.variable(_LARGEST), f.variable(-_LARGEST), f.variable(0)
    with f.loop(0, size) as place:
        ordinal = _ordinal(values[place])
        low.set(ordinal.at_most(low.get()))
        high.set(ordinal.at_least(high.get()))
    shared, mask = _leading_zeros(f, high.get() - low.get()), _place_mask(f, size)
    with f.loop(0, size) as place:
        key = ((_ordinal(values[place]) - low.get()) << shared) ^ ~_LARGEST
        lost.set(lost.get() | key)
        keys[place] = (key & ~mask) | place
    return _real(f, lost.get() & mask)


@for_each_row("i64", "i8", "i64")
def unpack(f: Function, size: Value, keys: Row, begins: Row, values: Row | None) -> Value:
    """Reduce sorted keys to places, and mark the runs. Not 0 if that could not be done.

    With `values`, keys that look equal are put in order by them first.
    """
    mask, budget = _place_mask(f, size), f.variable(size * _MOVES)

    def look_equal(a: Value, b: Value) -> Value:
        return ((a ^ b) & ~mask).equals(0)

    if values:
        with f.loop(1, size) as place:
            key, hole = keys[place], f.variable(place)
            with f.repeat() as leave_if:
                other = keys[hole.get() - 1]
                leave_if(~look_equal(key, other) | (budget.get() < 0))
                leave_if(_ordinal(values[other & mask]) <= _ordinal(values[key & mask]))
                keys[hole.get()], keys[hole.get() - 1] = other, key
                hole.set(hole.get() - 1)
                budget.set(budget.get() - 1)
                leave_if(hole.get().equals(0))
    previous = f.variable(~keys[0])
    with f.loop(0, size) as place:
        key, other = keys[place], previous.get()
        tied = f.variable(look_equal(key, other))
        if values:
            with f.when(tied.get()):
                tied.set(_ordinal(values[other & mask]).equals(_ordinal(values[key & mask])))
        begins[place], keys[place] = (~tied.get()).cast("zext", "i8"), key & mask
        previous.set(key)
    return _real(f, budget.get().at_most(0))


@contextlib.contextmanager
def _runs(
    f: Function, size: Value, begins: Row, weights: Row | None
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over the runs, with their start and stop, the weight before them and their own."""
    place, before = f.variable(0), _Sum(f)
    with f.repeat() as leave_if:
        start, own = place.get(), _Sum(f)
        leave_if(start >= size)
        with f.repeat() as end_run_if:
            if weights:
                own.add(weights[place.get()])
            place.set(place.get() + 1)
            end_run_if(place.get() >= size)
            end_run_if(begins[place.get()].differs(0))
        stop = place.get()
        if weights:
            yield start, stop, before.get(), own.get()
            before.add(own.get())
        else:
            yield start, stop, _real(f, start), _real(f, stop - start)


@for_each_row("i8", "double", "i64", "double")
def rank(f: Function, size: Value, begins: Row, weights: Row | None, order: Row, out: Row) -> Value:
    with _runs(f, size, begins, weights) as (start, stop, before, own):
        middle = _apply("fadd", before, _apply("fmul", own, Value(f, "double", "0.5")))
        with f.loop(start, stop) as place:
            out[order[place]] = middle
    return _real(f, 0)


@for_each_row("i8", "i64")
def number_runs(f: Function, size: Value, begins: Row, out: Row) -> Value:
    number = f.variable(-1)
    with f.loop(0, size) as place:
        number.set(number.get() + begins[place].cast("zext", "i64"))
        out[place] = number.get()
    return _real(f, number.get() + 1)


@for_each_row("i8", "double")
def untied(f: Function, size: Value, begins: Row, weights: Row | None) -> Value:
    total = _Sum(f, whole=not weights)
    with _runs(f, size, begins, weights) as (_, _, before, own):
        total.add(_apply("fmul", before, own))
    return total.get()


@for_each_row("double")
def spanned_gaps(f: Function, size: Value, values: Row) -> Value:
    """The sum of the differences within all pairs of sorted values."""
    total = _Sum(f)
    with f.loop(1, size, 256) as start:  # compensating each term would take three times as long
        block = f.variable(_real(f, 0))
        with f.loop(start, (start + 256).at_most(size)) as place:
            gap = _apply("fsub", values[place], values[place - 1])
            term = _apply("fmul", gap, _real(f, place * (size - place)))
            block.set(_apply("fadd", block.get(), term))
        total.add(block.get())
    return total.get()


@for_each_row("i64", "i64", "double", "double")
def inversions(
    f: Function, size: Value, numbers: Row, spare: Row, weights: Row | None, spare_weights: Row
) -> Value:
    """The weight of the pairs whose numbers fall. All the arrays are overwritten.

    The numbers are split stably by each bit from the highest, so those that agree above a bit
    stand together. Among them, a pair falls at that bit if a 1 comes before a 0.
    """
    used = f.variable(0)
    with f.loop(0, size) as place:
        used.set(used.get() | numbers[place])
    total = _Sum(f, whole=not weights)
    rows = [(numbers, spare), (weights, spare_weights)] if weights else [(numbers, spare)]
    with f.loop(_leading_zeros(f, used.get()), 64) as level:
        bit, prefix, ones = 63 - level, f.variable(-1), f.variable(0)
        passed = _Sum(f, whole=not weights)
        with f.loop(0, size) as place:
            leading, weight = numbers[place] >> bit, weights[place] if weights else _real(f, 1)
            passed.keep_if((leading >> 1).equals(prefix.get()))
            prefix.set(leading >> 1)
            as_one = _apply("fmul", weight, _real(f, leading & 1))
            total.add(_apply("fmul", _apply("fsub", weight, as_one), passed.get()))
            passed.add(as_one)
            for front, back in rows:  # writing to both saves a branch that cannot be predicted
                front[place - ones.get()] = back[ones.get()] = front[place]
            ones.set(ones.get() + (leading & 1))
        with f.loop(0, ones.get()) as place:
            for front, back in rows:
                front[size - ones.get() + place] = back[place]
    return total.get()
