"""The compiled search for a quantile. It only reads its segment, and skips NaN.

Each round weighs the samples around two pivots, and copies the part that holds the target to the
working memory. The parts are numbered: below, at and between the pivots, at and above the second.
"""

import math
import operator
from collections.abc import Sequence

from xpmetrics._engines.cpu.ir import Function, Index, Value
from xpmetrics._engines.cpu.jit import REGISTER_WIDTH
from xpmetrics._engines.order.compiled import Segment, SegmentLoop
from xpmetrics._engines.order.portable import ROUNDINGS
from xpmetrics._engines.order.reals import (
    Cell,
    Real,
    Reals,
    Sum,
    assembled,
    constant,
    in_vectors,
    real,
)

_SAMPLED = 200  # from this many samples on, a search of some of them gives the pivots
_SPARSEST, _MOST_DRAWN = 17, 2**13
# The pivots' distance from the level, as a factor and a power of the number drawn. It grows from
# one standard error of a median's level to two and a half, as a miss becomes more costly.
_MARGIN = 0.4, -0.375
_FEW = 16  # samples, up to which all serve as pivots at once
_MISSES = operator.lt, operator.le  # how a cumulative weight falls short of the two targets
_BLOCK = 64  # samples that one word of flags stands for


def quantile_room(size: int, *, weighted: bool) -> int:
    """Enough for a copy and its samples. Little of it is ever touched."""
    return (size + size // 7) * (1 + weighted)


@SegmentLoop
def quantile(
    segment: Segment,
    room: Value,
    values: Value,
    weights: Value | None,
    levels: Value | None,
    one_level: Value,  # unless each segment has its own
    low: Value,
    high: Value,
) -> None:
    f, search = segment.function, _Search(weighted=bool(weights)).function
    segment.callees.append(search)
    level = (segment.result(levels) if levels else Reals(one_level))[0]
    slack = level * (ROUNDINGS * math.ulp(1.0))
    # The last sample may be too light to show in the total.
    wanted = (level - slack).where(level < 1, math.inf), level + slack
    columns = [segment.reals(rows) for rows in (values, weights) if rows]
    _call(f, columns, segment.size, wanted, Reals(room), *map(segment.result, (low, high)))


def _call(
    f: Function, columns: Sequence[Reals], size: Value, levels: Sequence[Real], *memory: Reals
) -> None:
    arguments = size, *[level.raw for level in levels], *[m.start for m in (*memory, *columns)]
    f.call("search", "void", *arguments)


class _Search:
    """Finds the first value whose cumulative weight reaches one level, and that passes another."""

    def __init__(self, *, weighted: bool) -> None:
        types = ["i64", "double", "double", *["ptr"] * (4 + weighted)]
        f = self.function = Function("search", types)
        size, low_level, high_level, *addresses = f.parameters
        room, *self._found = map(Reals, addresses[:3])
        self._levels = Real(low_level), Real(high_level)
        self._copies = [room.after(size * index) for index in range(1 + weighted)]
        self._spare = room.after(size * (1 + weighted))
        self._seed = f.variable(size)
        for found in self._found:
            found[0] = constant(f, math.nan)
        self._pending = [f.variable(size > 0) for _ in self._levels]
        with f.repeat() as leave_if:  # a second time only if the two levels part ways
            leave_if(~(self._pending[0].get() | self._pending[1].get()))
            self._narrow(addresses[3:], size)

    def _narrow(self, addresses: Sequence[Value], all_samples: Value) -> None:
        f, pending = self.function, self._pending
        sources, left = [f.variable(address) for address in addresses], f.variable(all_samples)
        followed = [f.variable(flag.get()) for flag in pending]
        before, total = Sum(f), Cell(constant(f, 0))
        guess = Cell(self._levels[0].where(pending[0].get(), self._levels[1]))
        may_sample = f.variable(all_samples > 0)

        def aim(weight: Real) -> list[Real]:
            """The levels as weights within the samples that are left, which have this weight."""
            total.set(weight.where(left.get().equals(all_samples), total.get()))
            return [level * total.get() - before.get() for level in self._levels]

        with f.repeat() as leave_if:
            columns, size = [Reals(source.get()) for source in sources], left.get()
            leave_if(size <= _FEW)
            low, high = self._pivots(columns, size, guess.get(), may_sample.get())
            through = self._weigh(columns, size, low, high)
            targets = aim(through[-1])
            parts = [
                sum((misses(w, target).cast("zext", "i64") for w in through[:-1]), f.value(0))
                for target, misses in zip(targets, _MISSES, strict=True)
            ]
            for found, part, follows, waits in zip(
                self._found, parts, followed, pending, strict=True
            ):
                # The nearest pivot stands if a part proves empty, as beyond the largest value.
                found[0] = low.where(part < 2, high).where(follows.get(), found[0])
                is_settled = follows.get() & (part & 1).differs(0)
                for flag in (follows, waits):
                    flag.set(flag.get() & ~is_settled)
            leave_if(~(followed[0].get() | followed[1].get()))

            part = followed[0].get().choose(*parts)
            followed[1].set(followed[1].get() & parts[1].equals(part))

            def by_part(below: Real, between: Real, above: Real) -> Real:
                return below.where(part.equals(0), between.where(part.equals(2), above))

            skipped = by_part(constant(f, 0), through[1], through[3])
            own = by_part(through[0], through[2], through[4]) - skipped
            guess.set((targets[0].where(followed[0].get(), targets[1]) - skipped) / own)
            before.add(skipped)
            unbounded = constant(f, math.nan)
            bounds = by_part(unbounded, low, high), by_part(low, high, unbounded)
            left.set(self._copy_between(columns, size, *bounds))
            for source, copy in zip(sources, self._copies, strict=True):
                source.set(copy.start)
            # Very uneven weights can mislead every sample, but not pivots drawn blindly.
            may_sample.set(left.get() * 2 < size)

        with f.when((left.get() > 0) & (left.get() <= _FEW)):
            values, reached, weight = self._weigh_few([Reals(s.get()) for s in sources], left.get())
            largest = values.at_least(values.like(-math.inf)).reduced(Real.at_least)
            largest = largest.where(weight > 0, math.nan)
            for found, target, misses, follows in zip(
                self._found, aim(weight), _MISSES, followed, strict=True
            ):
                enough = values.like(largest).where(
                    misses(reached, target) | values.is_nan(), values
                )
                found[0] = enough.reduced(Real.at_most).where(follows.get(), found[0])
        for follows, waits in zip(followed, pending, strict=True):
            waits.set(waits.get() & ~follows.get())

    def _weigh_few(self, columns: Sequence[Reals], size: Value) -> tuple[Real, Real, Real]:
        """All values in one vector, the cumulative weight of each, and the weight of all."""
        f, (values, *weights) = self.function, columns
        lanes = assembled([values[(size - 1).at_most(lane)] for lane in range(_FEW)])
        reached, total = Sum(f, _FEW, whole=not weights), Sum(f, whole=not weights)
        with f.loop(0, size) as place:
            x, weight = values[place], weights[0][place] if weights else constant(f, 1)
            reached.add(lanes.like(weight).where(lanes >= x, 0))
            total.add(weight.where(x.equals(x), 0))
        return lanes, reached.get(), total.get()

    def _pivots(
        self, columns: Sequence[Reals], size: Value, guess: Real, may_sample: Value
    ) -> tuple[Real, Real]:
        """Two of the values, in order. NaN only if all are."""
        f = self.function
        pivots = [Reals(f.allocate("double")) for _ in range(2)]
        for pivot in pivots:
            pivot[0] = constant(f, math.nan)
        with f.when(may_sample & (size >= _SAMPLED)):
            stride = (size // _MOST_DRAWN).at_least(_SPARSEST) | 1
            count = size // stride
            drawn = [self._spare.after(count * index) for index in range(len(columns))]
            with f.loop(0, count) as index:
                for into, column in zip(drawn, columns, strict=True):
                    into[index] = column[index * stride]
            factor, power = (constant(f, number) for number in _MARGIN)
            margin = factor * Real(f.call("pow", "double", real(count).raw, power.raw))
            room = self._spare.after(count * len(columns))
            _call(f, drawn, count, (guess - margin, guess + margin), room, *pivots)
        for pivot in pivots:
            self._seed.set(self._seed.get() * 6364136223846793005 + 1442695040888963407)
            first = ((self._seed.get() >> 40) * size) >> 24
            place = f.variable(first)
            with f.repeat() as leave_if:
                leave_if(~pivot[0].is_nan())
                pivot[0] = columns[0][place.get()]
                place.set((place.get() + 1).equals(size).choose(0, place.get() + 1))
                leave_if(place.get().equals(first))
        a, b = pivots[0][0], pivots[1][0]
        return a.at_most(b), a.at_least(b)

    def _weigh(self, columns: Sequence[Reals], size: Value, low: Real, high: Real) -> list[Real]:
        """The weight of each part and those before it."""
        f, (values, *weights) = self.function, columns
        sums = [Sum(f, REGISTER_WIDTH, whole=not weights) for _ in range(5)]
        one = constant(f, 1, REGISTER_WIDTH)
        low, high = one.like(low), one.like(high)
        for read in in_vectors(size, REGISTER_WIDTH):
            x, weight = read(values), read(weights[0]) if weights else one
            conditions = x < low, x <= low, x < high, x <= high, x.equals(x)
            for total, holds in zip(sums, conditions, strict=True):
                total.add(weight.where(holds, 0))
        through = [total.get().reduced(operator.add) for total in sums]
        through[2] = through[2].at_least(through[1])  # the pivots may be equal
        return through

    def _copy_between(self, columns: Sequence[Reals], size: Value, low: Real, high: Real) -> Value:
        """Keep the values strictly between the bounds, where NaN is none. Return their number."""
        f, count = self.function, self.function.variable(0)

        def is_between(x: Real) -> Value:
            return x.not_at_most(low) & x.not_at_least(high) & x.equals(x)

        def copy(place: Value, counts: Index) -> None:
            for into, column in zip(self._copies, columns, strict=True):
                into[count.get()] = column[place]
            count.set(count.get() + counts)

        whole = size & -_BLOCK
        with f.loop(0, whole, _BLOCK) as start:
            inside = is_between(columns[0].vector(start, _BLOCK))
            flags = f.variable(inside.cast("bitcast", "i64"))
            with f.repeat() as leave_if:
                leave_if(flags.get().equals(0))
                lane = f.call("llvm.cttz.i64", "i64", flags.get(), Value(f, "i1", "true"))
                copy(start + lane, 1)
                flags.set(flags.get() & (flags.get() - 1))
        with f.loop(whole, size) as place:
            copy(place, is_between(columns[0][place]).cast("zext", "i64"))
        return count.get()
