"""How often each of n units occurs in n draws, for a third of the work of making the draws.

Given their total, independent Poisson counts are multinomial. So each unit gets such a count, with
a mean just below 1, and only the draws that the total lacks are made one by one. A total above n is
thrown away. loop.py compiles the same steps.
"""

import functools
import itertools
import math

import numpy

from xpmetrics._inputs import splitmix
from xpmetrics._inputs.backends import Array

LEVELS = 8  # the largest Poisson count: 16 bits cannot express the chance of more
STRIP = 32  # units, whose random bits are drawn together
NO_COUNTS = (2**16 - 1,) * LEVELS


@functools.lru_cache(maxsize=256)
def thresholds(units: int) -> tuple[int, ...]:
    """A count is how many of these its 16 bits exceed. Rounding moves its variance under 0.1%."""
    if units < 2 * STRIP:  # most would be drawn singly anyway
        return NO_COUNTS
    mean = 1 - 3 / math.sqrt(units)
    chances = (math.exp(-mean) * mean**count / math.factorial(count) for count in range(LEVELS))
    return tuple(round(2**16 * below) - 1 for below in itertools.accumulate(chances))


def poisson_key(key: int) -> int:
    """Half a period away from the words of the single draws."""
    return key ^ 2**63


def resamples(key: int, first: int, count: int, units: int) -> Array:
    """The units in each of `count` resamples, in ascending order."""
    per_row = -(-units // STRIP) * (STRIP // 4)
    words = splitmix.words(poisson_key(key), first * per_row, count * per_row)
    bits = words.view("uint16").reshape(count, -1)[:, :units]
    copies = numpy.zeros((count, units), "uint8")
    for threshold in thresholds(units):
        copies += bits > threshold
    lacking = units - copies.sum(axis=1, dtype="int64")
    copies[lacking < 0], lacking[lacking < 0] = 0, units

    singles = splitmix.indices(key, first, units, (count, units), int(lacking.max()))
    singles += numpy.arange(count)[:, None] * units
    is_made = numpy.arange(singles.shape[1]) < lacking[:, None]
    numpy.add.at(copies.reshape(-1), singles[is_made], numpy.uint8(1))
    return numpy.tile(numpy.arange(units), count).repeat(copies.reshape(-1)).reshape(count, units)
