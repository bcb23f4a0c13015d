"""The host's compiled loop: it counts each unit's copies as multinomial.py describes."""

import ctypes
import functools
import struct
from typing import Any

import numpy

from xpmetrics._engines.cpu.ir import Function, Index, Value, module
from xpmetrics._engines.cpu.jit import compile_function
from xpmetrics._engines.cpu.vectors import Vectors
from xpmetrics._inputs import splitmix
from xpmetrics._inputs.backends import NUMPY, Array
from xpmetrics._resampling.multinomial import LEVELS, NO_COUNTS, STRIP, poisson_key, thresholds

_FIELDS = "key", "poisson_key", "first", "count", "units", "run", "pitch", "found", "tally", "kept"
_pack = struct.Struct(f"{len(_FIELDS)}Q{LEVELS}H").pack
_USUAL = 4  # copies of a unit that are listed with no branch


def draw(
    key: int, first: int, count: int, units: int, run: int, kept: Array | None, bins: int | None
) -> Array:
    """Resamples of as many units as there are, taken in circular runs. `kept` has their rows.

    The result lists the rows of each. With `bins`, it is how often each row occurs: 256 times has
    a chance below 1e-500.
    """
    lists, size = bins is None, bins or units
    # Whole vectors are written, so each resample spills into the next, and the last into a margin.
    flat = numpy.empty(count * size + STRIP, "int64" if lists else "uint8")
    tally = numpy.empty(units + STRIP, "uint8") if lists or kept is not None else None
    loop = _compiled(splitmix.digits_per_word(units), lists, run > 1, kept is not None)
    numbers = key, poisson_key(key), first, count, units, run, size * flat.itemsize
    limits = NO_COUNTS if run > 1 else thresholds(units)
    loop(_pack(*numbers, id(flat), id(tally), id(kept), *limits))
    return flat[:-STRIP].reshape(count, size)


@functools.cache
def _compiled(digits: int, lists: bool, has_runs: bool, skips_rows: bool) -> Any:
    source = module(_Loop(digits, lists, has_runs, skips_rows).function)
    return compile_function(source, "draw", None, ctypes.c_char_p)


class _Loop:
    def __init__(self, digits: int, lists: bool, has_runs: bool, skips_rows: bool) -> None:
        f = self.function = Function("draw", ["ptr"])
        self._digits, self._has_runs, self._call = digits, has_runs, f.parameters[0]
        self._words = {name: self._call.word(index) for index, name in enumerate(_FIELDS)}
        self._units, pitch = self._words["units"], self._words["pitch"]
        found, kept = self._items("found"), self._items("kept") if skips_rows else None
        with f.loop(0, self._words["count"]) as index:
            resample, line = self._words["first"] + index, found + index * pitch
            tally = self._items("tally") if lists or kept else line
            lacking = f.variable(self._units - self._count_by_poisson(resample, tally))
            with f.when(lacking.get() < 0, rarely=True):
                f.call("memset", "ptr", tally, Value(f, "i32", "0"), self._units)
                lacking.set(self._units)
            self._draw_singly(resample, tally, lacking.get())
            if lists:
                self._list_rows(tally, kept, line)
            elif kept:
                f.call("memset", "ptr", line, Value(f, "i32", "0"), pitch)
                with f.loop(0, self._units) as unit:
                    (line + kept.word(unit)).store((tally + unit).load("i8"))

    def _items(self, array: str) -> Value:
        return (self._words[array].cast("inttoptr", "ptr") + NUMPY.header_offset).load("ptr")

    def _splat(self, value: Index, width: int) -> Value:
        return Vectors(self.function, width).splat(self.function.value(value))

    def _lanes(self, width: int, element: str) -> Value:
        numbers = ", ".join(f"{element} {lane}" for lane in range(width))
        return Value(self.function, f"<{width} x {element}>", f"<{numbers}>")

    def _count_by_poisson(self, resample: Value, tally: Value) -> Value:
        """Return the total."""
        f, width, units = self.function, STRIP // 4, self._units
        halves, flags, octets = (f"<{STRIP} x {element}>" for element in ("i16", "i1", "i8"))
        # Processors compare with a sign.
        sign = self._splat(Value(f, "i16", "-32768"), STRIP)
        table = self._call + 8 * len(_FIELDS)
        limits = [self._splat((table + 2 * at).load("i16"), STRIP) ^ sign for at in range(LEVELS)]
        numbers = self._splat(resample * ((units + STRIP - 1) // STRIP * width), width)
        start = (numbers + self._lanes(width, "i64")) * self._splat(splitmix.STEP, width)
        state = f.variable(start + self._splat(self._words["poisson_key"], width))
        total = f.variable(0)
        with f.loop(0, units, STRIP) as unit:
            words = splitmix.mixed(state.get(), lambda number: self._splat(number, width))
            state.set(state.get() + self._splat(width * splitmix.STEP % 2**64, width))
            bits, counts = words.cast("bitcast", halves) ^ sign, Value(f, halves, "zeroinitializer")
            for limit in limits:
                counts -= f.emit(flags, f"icmp sgt {bits}, {limit.text}").cast("sext", halves)
            left = self._splat((units - unit).at_most(STRIP).cast("trunc", "i8"), STRIP)
            is_unit = f.emit(flags, f"icmp sgt {left}, {self._lanes(STRIP, 'i8').text}")
            counts = counts.cast("trunc", octets) & is_unit.cast("sext", octets)
            (tally + unit).store(counts)
            wide = counts.cast("zext", f"<{STRIP} x i32>")
            added = f.call(f"llvm.vector.reduce.add.v{STRIP}i32", "i32", wide)
            total.set(total.get() + added.cast("zext", "i64"))
        return total.get()

    def _draw_singly(self, resample: Value, tally: Value, lacking: Value) -> None:
        f, digits, units, run = self.function, self._digits, self._units, self._words["run"]
        draws = (units + run - 1) // run if self._has_runs else lacking
        per_row = ((draws if self._has_runs else units) + digits - 1) // digits
        state = f.variable(self._words["key"] + resample * per_row * splitmix.STEP)
        fraction = f.variable(0)

        def next_word() -> None:
            fraction.set(splitmix.mixed(state.get()))
            state.set(state.get() + splitmix.STEP)

        def add(unit: Value) -> None:
            (tally + unit).store((tally + unit).load("i8") + 1)

        def add_next_digit(position: Value) -> None:
            product = fraction.get().cast("zext", "i128") * units.cast("zext", "i128")
            fraction.set(product.cast("trunc", "i64"))
            start = (product >> 64).cast("trunc", "i64")
            if self._has_runs:
                with f.loop(start, start + (units - position * run).at_most(run)) as unit:
                    add((unit < units).choose(unit, unit - units))
            else:
                add(start)

        whole = draws - draws % digits
        with f.loop(0, whole, digits) as position:
            next_word()
            for digit in range(digits):
                add_next_digit(position + digit)
        next_word()
        with f.loop(whole, draws) as position:
            add_next_digit(position)

    def _list_rows(self, tally: Value, kept: Value | None, line: Value) -> None:
        f, end = self.function, self.function.variable(line)
        with f.loop(0, self._units) as unit:
            row, copies = kept.word(unit) if kept else unit, (tally + unit).load("i8")
            copies = copies.cast("zext", "i64")
            end.get().store(self._splat(row, _USUAL))
            with f.when(copies > _USUAL, rarely=True), f.loop(_USUAL, copies) as place:
                (end.get() + place * 8).store(row)
            end.set(end.get() + copies * 8)
