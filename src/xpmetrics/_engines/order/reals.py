"""Doubles in LLVM IR, alone or in vectors, with Python's operators."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from typing import TypeAlias

from xpmetrics._engines.cpu.ir import Function, Index, Value

Number: TypeAlias = "Real | float"

AHEAD = 16  # samples, by which scattered items are fetched early


def vector_of(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def _arithmetic(instruction: str) -> Callable[[Real, Number], Real]:
    def method(self: Real, other: Number) -> Real:
        operation = f"{instruction} {self.raw}, {self.like(other).raw.text}"
        return Real(self.raw.function.emit(self.raw.type, operation), self.width)

    return method


def _comparison(predicate: str) -> Callable[[Real, Number], Value]:
    def method(self: Real, other: Number) -> Value:
        operation = f"fcmp {predicate} {self.raw}, {self.like(other).raw.text}"
        return self.raw.function.emit(vector_of("i1", self.width), operation)

    return method


class Real:
    """A register of `width` doubles."""

    def __init__(self, raw: Value, width: int = 1) -> None:
        self.raw, self.width = raw, width

    __add__, __sub__ = _arithmetic("fadd"), _arithmetic("fsub")
    __mul__, __truediv__ = _arithmetic("fmul"), _arithmetic("fdiv")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("olt", "ole", "ogt", "oge"))
    equals, differs = _comparison("oeq"), _comparison("une")
    # These hold where either side is NaN.
    not_at_most, not_at_least = _comparison("ugt"), _comparison("ult")

    def is_nan(self) -> Value:
        return self.differs(self)

    def like(self, other: Number) -> Real:
        """`other` in as many lanes."""
        function = self.raw.function
        if not isinstance(other, Real):
            return constant(function, other, self.width)
        if other.width == self.width:
            return other
        first, lanes = assembled([other], self.width).raw, vector_of("i32", self.width)
        shuffle = f"shufflevector {first}, {first.type} poison, {lanes} zeroinitializer"
        return Real(function.emit(first.type, shuffle), self.width)

    def where(self, condition: Value, otherwise: Number) -> Real:
        return Real(condition.choose(self.raw, self.like(otherwise).raw), self.width)

    def at_most(self, other: Real) -> Real:
        """The lesser, or `other` if either is NaN."""
        return self.where(self < other, other)

    def at_least(self, other: Real) -> Real:
        return self.where(self > other, other)

    def reduced(self, combine: Callable[[Real, Real], Real]) -> Real:
        """All lanes as one."""
        emit, half = self.raw.function.emit, self.width // 2

        def lanes(first: int) -> Real:
            if half == 1:
                return Real(emit("double", f"extractelement {self.raw}, i32 {first}"))
            numbers = ", ".join(f"i32 {first + lane}" for lane in range(half))
            shuffle = f"shufflevector {self.raw}, {self.raw}, <{half} x i32> <{numbers}>"
            return Real(emit(vector_of("double", half), shuffle), half)

        return combine(lanes(0), lanes(half)).reduced(combine) if half else self


def constant(function: Function, number: float, width: int = 1) -> Real:
    text = f"0x{struct.pack('>d', number).hex()}"
    text = text if width == 1 else f"splat (double {text})"
    return Real(Value(function, vector_of("double", width), text), width)


def real(whole: Value) -> Real:
    return Real(whole.cast("sitofp", "double"))


def assembled(lanes: list[Real], width: int = 0) -> Real:
    if (width := width or len(lanes)) == 1:
        return lanes[0]
    vector = Value(lanes[0].raw.function, vector_of("double", width), "poison")
    for index, lane in enumerate(lanes):
        insertion = f"insertelement {vector}, {lane.raw}, i32 {index}"
        vector = vector.function.emit(vector.type, insertion)
    return Real(vector, width)


class Cell:
    """A `Real` that changes."""

    def __init__(self, initial: Real) -> None:
        self._variable, self._width = initial.raw.function.variable(initial.raw), initial.width

    def get(self) -> Real:
        return Real(self._variable.get(), self._width)

    def set(self, value: Real) -> None:
        self._variable.set(value.raw)


def add_with_error(total: Real, term: Real) -> tuple[Real, Real]:
    """The rounded sum and what it lost. The latter is rough only where `term` is the larger."""
    rounded = total + term
    return rounded, (total - rounded) + term


class Sum:
    """A running sum that makes up for its roundings, unless its terms are whole numbers."""

    def __init__(self, function: Function, width: int = 1, *, whole: bool = False) -> None:
        self._total = Cell(constant(function, 0, width))
        self._lost = None if whole else Cell(constant(function, 0, width))

    def get(self) -> Real:
        return self._total.get() + self._lost.get() if self._lost else self._total.get()

    def add(self, term: Real) -> None:
        if self._lost is None:
            self._total.set(self._total.get() + term)
            return
        total, lost = add_with_error(self._total.get(), term)
        self._total.set(total)
        self._lost.set(self._lost.get() + lost)


class Reals:
    """Doubles in memory."""

    def __init__(self, start: Value) -> None:
        self.start = start

    def __getitem__(self, index: Index) -> Real:
        return self.vector(index, 1)

    def __setitem__(self, index: Index, value: Real) -> None:
        (self.start + index * 8).store(value.raw)

    def after(self, count: Index) -> Reals:
        return Reals(self.start + count * 8)

    def fetch(self, index: Index) -> None:
        """Ask for an item ahead of its use."""
        self.after(index).start.prefetch(1)

    def vector(self, index: Index, width: int) -> Real:
        return Real((self.start + index * 8).load(vector_of("double", width)), width)


def in_vectors(size: Value, width: int) -> Iterator[Callable[[Reals], Real]]:
    """Loop over at least one item. The body is written twice: the second pads the rest with NaN.

    It gets a function that reads the current vector of an array.
    """
    whole = size & -width
    with size.function.loop(0, whole, width) as start:
        yield lambda items: items.vector(start, width)

    def read_rest(items: Reals) -> Real:
        places = [whole + lane for lane in range(width)]
        lanes = [items[place.at_most(size - 1)].where(place < size, math.nan) for place in places]
        return assembled(lanes)

    yield read_rest
