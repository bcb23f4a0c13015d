"""Random indices as a function of their position, so that any part of them can be drawn alone.

Word i of a stream is SplitMix64's: `mixed(key + i * STEP)`. Read as a fraction of 1, its leading
digits in base `size` are the indices.
"""

from collections.abc import Callable
from typing import Any

import numpy

from xpmetrics._inputs.backends import Array

STEP = 0x9E3779B97F4A7C15


def mixed(state: Any, operand: Callable[[int], Any] = int) -> Any:
    """For anything whose operators act on 64 bits without a sign, and take such operands."""
    state = (state ^ (state >> operand(30))) * operand(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> operand(27))) * operand(0x94D049BB133111EB)
    return state ^ (state >> operand(31))


def digits_per_word(size: int) -> int:
    """Seven bits are left over, so all combinations of digits have their share to within 1%."""
    return min(4, max(1, 57 // size.bit_length()))


def words(key: int, start: int, count: int) -> Array:
    return _words_at(key, numpy.arange(start, start + count, dtype="uint64"))


def indices(
    key: int, first: int, size: int, shape: tuple[int, int], wanted: int | None = None
) -> Array:
    """Rows of indices below `size` from row `first` on, or only the `wanted` that lead each."""
    digits, (rows, length) = digits_per_word(size), shape
    wanted = length if wanted is None else wanted
    starts = numpy.arange(first, first + rows, dtype="uint64") * -(-length // digits)
    fractions = _words_at(key, starts[:, None] + numpy.arange(-(-wanted // digits), dtype="uint64"))
    found = numpy.empty((*fractions.shape, digits), "int64")
    for digit in range(digits):
        found[..., digit] = _high_product(fractions, size)
        fractions *= size
    return found.reshape(rows, -1)[:, :wanted]


def _words_at(key: int, places: Array) -> Array:
    return mixed(places * STEP + key)


def _high_product(factors: Array, size: int) -> Array:
    """The upper 64 bits of each product."""
    half = 2**32 - 1
    high, low = factors >> 32, factors & half
    middle = high * (size & half) + (low * (size & half) >> 32)
    if size <= half:
        return middle >> 32
    return high * (size >> 32) + (middle >> 32) + ((middle & half) + low * (size >> 32) >> 32)
