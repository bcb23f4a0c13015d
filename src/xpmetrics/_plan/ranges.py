"""Rewrites formulas for devices without float64, where a square leaves the range of the floats.

The factors of a summed product are scaled by powers of two, which is exact, and the arithmetic that
finishes a score carries the exponents apart. A plan takes the scales from the data, in a pass of
their own. A stream cannot know them in advance, so it sums at three fixed scales (Blue, 1978).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xpmetrics._plan.graph import (
    COMPARISONS,
    WEIGHT,
    Expr,
    constant,
    is_flag,
    node,
    rebuilt,
    walk,
    where,
)
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.plan import Plan, make_plan

_xp = Namespace()
_ZERO, _ALWAYS = constant(0), constant(0) == 0
_ROOM = 20  # a factor within 2**±20 is left alone: its fourth power and its last bit's square fit
_SPAN = 2.0**-80  # values this much larger than their spread still fit once it is scaled
_SHIFT = 160  # between the exponents of a stream's three sums
FAINT = 2.0**-80  # a sum below this may have lost terms to underflow
_ALIGNING = frozenset({"add", "subtract", "maximum", "minimum", "where"})


class _Wide(NamedTuple):
    """`value * 2**exponent`. The exponent is never per sample."""

    value: Expr
    exponent: Expr = _ZERO


class Copy(NamedTuple):
    """A statistic of a stream that equals `original / 2**exponent` where both are in range."""

    original: Expr
    exponent: float


# Gives the exponent to take out of factors of some size, for a product of this many like them.
_Exponent = Callable[[Expr, float], Expr]
_Gather = Callable[[_Exponent], _Wide]


@functools.lru_cache(maxsize=256)
def plan_in_range(plan: Plan) -> Plan:
    def from_the_data(peak: Expr, degree: float) -> Expr:
        if plan.sampling.weight.op != "constant":  # both the sum and the mean must fit
            peak *= _xp.sqrt(_xp.sqrt(WEIGHT))
        return _excess(peak, degree)

    last = plan.stages[-1].scan
    outputs = _rewritten((*last.scores, *last.stores), lambda _, gather: gather(from_the_data))
    return make_plan(outputs, plan.sampling)


@functools.lru_cache(maxsize=256)
def stream_in_range(outputs: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], dict[Expr, Copy]]:
    """The outputs, still in one pass, and the statistics that they need beyond their own."""
    copies: dict[Expr, Copy] = {}

    def at_three_scales(statistic: Expr, gather: _Gather) -> _Wide:
        degree = gather(lambda *_: constant(1)).exponent.detail
        if not degree or abs(degree) < 1:
            return _Wide(statistic)

        def copy(shift: float) -> _Wide:
            each = constant(max(-120, min(round(shift / degree), 120)))
            scaled = gather(lambda *_: each)
            copies[scaled.value] = Copy(statistic, scaled.exponent.detail)
            if statistic.op == "comoment":
                for new, old in zip(_centred(scaled.value), _centred(statistic), strict=True):
                    for op in ("pivot", "offset"):
                        copies[node(op, (new,))] = Copy(node(op, (old,)), each.detail)
            return scaled

        chosen = _either(_xp.isfinite(statistic), _Wide(statistic), copy(_SHIFT))
        if degree != 1:
            enlarged = copy(-_SHIFT)
            is_better = (abs(statistic) < FAINT) & _xp.isfinite(enlarged.value)
            chosen = _either(is_better, enlarged, chosen)
        return _normalised(chosen)

    return _rewritten(outputs, at_three_scales), copies


def _rewritten(
    outputs: Sequence[Expr], choose: Callable[[Expr, _Gather], _Wide]
) -> tuple[Expr, ...]:
    done: dict[Expr, _Wide] = {}
    parts = walk(outputs)
    # Elsewhere a plain sum that overflows reads inf. In a divisor it would give a plausible 0.
    divisors = set(walk(e.args[1] for e in parts if e.op == "divide"))

    def scaled(
        term: Expr, exponent_of: _Exponent, degree: float = 1, counts: Expr = _ALWAYS
    ) -> _Wide:
        """Only the samples whose branch `counts` have a say in the scale."""
        if not term.per_sample or term.boolean:
            return done[term]
        if _is_product(term):
            degree *= term.args[1].detail if term.op == "pow" else 1
            branches = [counts] * len(term.args)
            if term.op == "where":
                taken = done[term.args[0]].value
                branches[1:] = counts & taken, counts & ~taken
            both = zip(term.args, branches, strict=True)
            return _combined(term, [scaled(arg, exponent_of, degree, own) for arg, own in both])
        exponent = exponent_of(_xp.max(where(counts, abs(done[term].value), 0)), degree)
        return _Wide(_shifted(done[term].value, exponent), exponent)

    def centred(side: Expr, exponent_of: _Exponent) -> _Wide:
        terms = [done[term].value for term in _terms(side)]
        sizes = [_xp.max(abs(term)) for term in terms]
        if side.op == "difference":  # a large constant on one side must not scale the other away
            spreads = [_xp.max(term) * 0.5 - _xp.min(term) * 0.5 for term in terms]
            sizes = [*spreads, *(size * _SPAN for size in sizes)]
        exponent = exponent_of(functools.reduce(_xp.maximum, sizes), 1)
        terms = [_shifted(term, exponent) for term in terms]
        return _Wide(rebuilt(side, terms) if side.op == "difference" else terms[0], exponent)

    def gathered(statistic: Expr, exponent_of: _Exponent) -> _Wide:
        scale = centred if statistic.op == "comoment" else scaled
        values, exponents = zip(*(scale(arg, exponent_of) for arg in statistic.args), strict=True)
        return _Wide(rebuilt(statistic, values), functools.reduce(_plus, exponents))

    for current in parts:
        args = [done[arg] for arg in current.args]
        if current.op == "comoment" or (
            current.op == "sum"
            and (
                _is_product(term := current.args[0]) or (current in divisors and not is_flag(term))
            )
        ):
            done[current] = choose(current, functools.partial(gathered, current))
        elif current.per_sample:
            done[current] = _Wide(rebuilt(current, map(_plain, args)))
        else:
            done[current] = _combined(current, args)
    return tuple(_plain(done[output]) for output in outputs)


def _is_product(term: Expr) -> bool:
    """Whether every value of `term` is a product or a power of values per sample."""
    varying = [arg for arg in term.args if arg.per_sample and not arg.boolean]
    match term.op:
        case "multiply":
            return len(varying) == 2 or any(map(_is_product, varying))
        case "pow":
            return term.args[1].op == "constant" and math.isfinite(term.args[1].detail)
        case "abs" | "negative" | "sqrt" | "divide":
            return term.args[0].per_sample and _is_product(term.args[0])
        case op if op in _ALIGNING and varying:
            others = (arg for arg in term.args if not _has_no_scale(arg))
            return all(arg.per_sample and _is_product(arg) for arg in others)
    return False


def _combined(current: Expr, args: list[_Wide]) -> _Wide:
    """One operation, with the exponents apart for as long as it allows."""
    op, varying = current.op, [arg.op != "constant" for arg in current.args]
    is_power = op == "pow" and not varying[1] and math.isfinite(current.args[1].detail)
    if not current.per_sample:
        if op == "multiply" and all(varying):
            args = [*map(_normalised, args)]
        elif is_power:
            args = [_normalised(args[0], current.args[1].detail), args[1]]
    values, exponents = [arg.value for arg in args], [arg.exponent for arg in args]
    same = rebuilt(current, values)
    if all(exponent is _ZERO for exponent in exponents) or op == "isnan":
        return _Wide(same)
    match op:
        case "abs" | "negative":
            return _Wide(same, exponents[0])
        case "multiply":
            return _Wide(same, _plus(*exponents))
        case "divide":
            return _Wide(
                same, exponents[0] if exponents[1] is _ZERO else exponents[0] - exponents[1]
            )
        case "sqrt":
            return _Wide(same, exponents[0] * 0.5)
        case "pow" if is_power:
            return _Wide(same, exponents[0] * values[1])
        case "where" if not current.per_sample:
            return _either(values[0], *args[1:])
    scaled = [arg for arg in args if not _has_no_scale(arg.value)]
    if (op in _ALIGNING or op in COMPARISONS) and all(a.value.op != "constant" for a in scaled):
        common = _common_exponent(scaled)
        aligned = rebuilt(current, (_plain(arg, common) for arg in args))
        return _Wide(aligned, _ZERO if current.boolean else common)
    return _Wide(rebuilt(current, map(_plain, args)))


def _either(condition: Expr, first: _Wide, second: _Wide) -> _Wide:
    value = where(condition, first.value, second.value)
    if _has_no_scale(first.value) or first.exponent is second.exponent:
        return _Wide(value, second.exponent)
    if _has_no_scale(second.value):
        return _Wide(value, first.exponent)
    return _Wide(value, where(condition, first.exponent, second.exponent))


def _common_exponent(numbers: list[_Wide]) -> Expr:
    """The larger of one or two exponents. That of a zero does not count."""
    (first, ours), (second, theirs) = numbers[0], numbers[-1]
    if ours is theirs:
        return ours
    larger = _xp.maximum(ours, theirs)
    if first.per_sample:
        return larger
    return where(first == 0, theirs, where(second == 0, ours, larger))


def _normalised(number: _Wide, degree: float = 1) -> _Wide:
    excess = _excess(abs(number.value), degree)
    return _Wide(_shifted(number.value, excess), _plus(number.exponent, excess))


def _excess(size: Expr, degree: float) -> Expr:
    """The exponent nearest to 0 whose removal leaves room for `size**degree`."""
    room = _ROOM if abs(degree) <= 2 else int(2 * _ROOM / abs(degree))
    bits = _xp.trunc(_xp.log2(where((size > 0) & (size < math.inf), size, 1)))
    return bits - _xp.clip(bits, -room, room)


def _plain(number: _Wide, unit: Expr = _ZERO) -> Expr:
    """`number / 2**unit` as one float. It takes two steps, since the power alone may not fit."""
    if number.exponent is unit or _has_no_scale(number.value):
        return number.value
    exponent = number.exponent if unit is _ZERO else number.exponent - unit
    half = 2 ** _xp.clip(exponent * 0.5, -126, 126)
    return number.value * half * half


def _shifted(value: Expr, exponent: Expr) -> Expr:
    """`value / 2**exponent`."""
    product = value * 0.5**exponent
    # XLA would gather the constants of two such factors into one, which overflows.
    return where(_xp.isnan(product), math.nan, product) if exponent.op == "constant" else product


def _plus(first: Expr, second: Expr) -> Expr:
    return second if first is _ZERO else first if second is _ZERO else first + second


def _has_no_scale(value: Expr) -> bool:
    return value.boolean or (value.op == "constant" and not 0 < abs(value.detail) < math.inf)


def _terms(side: Expr) -> tuple[Expr, ...]:
    return side.args if side.op == "difference" else (side,)


def _centred(comoment: Expr) -> list[Expr]:
    return [term for side in comoment.args for term in _terms(side)]
