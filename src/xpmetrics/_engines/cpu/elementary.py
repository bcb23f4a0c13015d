"""Logarithms, exponentials and arctangents as arithmetic, which runs in vectors.

The C library's versions take one value at a time. These are right to a few parts in 1e15.
"""

import math
from collections.abc import Sequence

from xpmetrics._plan.graph import Expr, Operand, apply, interpret, node, variable, where

X, Y = variable("x", per_sample=True), variable("y", per_sample=True)

_LN2_HIGH = 0.693147180369123816490  # 32 bits, so that its product with an exponent is exact
_LN2_LOW = 1.90821492927058770002e-10
# Chebyshev fits in s*s, over the ranges used here, of 2 atanh(s) / s and of atan(s) / s.
_ATANH = (
    2, 0.6666666666666208, 0.40000000011206505, 0.2857142413832416, 0.22222862280108716,
    0.18140193802865992, 0.16621817152858928,
)  # fmt: skip
_ATAN = (
    1, -0.3333333333333325, 0.19999999999898407, -0.1428571426609662, 0.11111109636534361,
    -0.09090852557176049, 0.0769105515839315, -0.06649613695291669, 0.05736332165907643,
    -0.04483334622272886, 0.02275052699336167,
)  # fmt: skip


def _polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """Estrin's scheme, whose short chains keep the pipeline full. Lowest power first."""
    while len(coefficients) > 2:
        pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
        odd_one_out = coefficients[len(coefficients) // 2 * 2 :]
        coefficients = [*(apply("fma", x, high, low) for low, high in pairs), *odd_one_out]
        x = x * x
    return apply("fma", x, coefficients[1], coefficients[0])


def _bits(op: str, x: Expr) -> Expr:
    return node(op, (x,), per_sample=True)


def _logarithm(x: Expr, exponent: Expr, fraction: Expr) -> Expr:
    """log(x), given x = 2**exponent * (1 + fraction), from the series of atanh."""
    s = fraction / (fraction + 2)
    finite = apply("fma", s, _polynomial(s * s, _ATANH), exponent * math.log(2))
    return where(x > 0, where(x < math.inf, finite, x), where(x == 0, -math.inf, math.nan))


def _log(x: Expr) -> Expr:
    subnormal = x < 2.0**-1022
    normal = where(subnormal, x * 2.0**64, x)
    exponent = _bits("exponent", normal) - where(subnormal, 64, 0)
    return _logarithm(x, exponent, _bits("significand", normal) - 1)


def _log1p(x: Expr) -> Expr:
    exponent = _bits("exponent", x + 1)
    return _logarithm(x + 1, exponent, where(exponent == 0, x, _bits("significand", x + 1) - 1))


def _exponential(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return exp(x), and k and m such that it equals 2**k * (1 + m)."""
    x = where(x < -750, -750, where(x > 750, 750, x))
    k = apply("round", x * (1 / math.log(2)))
    rest = apply("fma", k, -_LN2_LOW, apply("fma", k, -_LN2_HIGH, x))
    m = rest * _polynomial(rest, [1 / math.factorial(n) for n in range(1, 13)])
    half = apply("floor", k * 0.5)  # in two steps, since 2**k itself may be out of range
    return (m + 1) * _bits("power_of_two", half) * _bits("power_of_two", k - half), k, m


def _expm1(x: Expr) -> Expr:
    exponential, k, m = _exponential(x)
    return where(k == 0, m, exponential - 1)


def _tanh(x: Expr) -> Expr:
    decay = _expm1(abs(x) * -2)
    return apply("copysign", decay / (decay + 2), x)


def _pow(x: Expr, y: Expr) -> Expr:
    size = where((y == 0) | (abs(x) == 1), 1, _exponential(y * _log(abs(x)))[0])
    whole, even = apply("floor", y) == y, apply("floor", y * 0.5) == y * 0.5
    signed = where(whole & ~even, apply("copysign", size, x), size)
    return where(~whole & (x < 0) & (x > -math.inf), math.nan, signed)


def _atan2(y: Expr, x: Expr) -> Expr:
    steep = abs(y) > abs(x)
    low, high = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    turned = low > high * math.tan(math.pi / 8)  # by 45 degrees, to shorten the series
    scale = where(turned & (high > 1), 0.5, 1)  # so that the sum cannot overflow
    low, high = low * scale, high * scale
    t = where(low == high, 0, where(turned, low - high, low) / where(turned, low + high, high))
    series = _polynomial(t * t, _ATAN)
    angle = apply("fma", t, series, where(turned | (low == math.inf), math.pi / 4, 0))
    angle = where(steep, math.pi / 2 - angle, angle)
    return apply("copysign", where(apply("copysign", 1, x) < 0, math.pi - angle, angle), y)


# Each in terms of X, its first argument, and Y, its second.
EXPANSIONS = {
    "log": _log(X),
    "log1p": _log1p(X),
    "exp": _exponential(X)[0],
    "expm1": _expm1(X),
    "tanh": _tanh(X),
    "pow": _pow(X, Y),
    "atan2": _atan2(X, Y),
}


def expanded(roots: Sequence[Expr]) -> list[Expr]:
    """`roots` with these functions written out."""

    def written_out(original: Expr, args: list[Expr]) -> Expr:
        if original.op in EXPANSIONS:
            known = dict(zip((X, Y), args, strict=False))
            return interpret([EXPANSIONS[original.op]], known, written_out)[0]
        if not args:
            return original
        per_sample = any(arg.per_sample for arg in args)
        return node(original.op, tuple(args), None, per_sample, original.boolean)

    return interpret(roots, {}, written_out)
