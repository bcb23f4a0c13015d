"""The `xp` that a formula receives: the array API on symbolic columns, and what it lacks."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy

from xpmetrics._plan.graph import (
    COUNT,
    SAMPLE_STEPS,
    WEIGHT,
    Expr,
    FormulaError,
    Operand,
    UnavailableError,
    apply,
    as_condition,
    as_number,
    node,
    power,
    variable,
    where,
)


class Pairs(NamedTuple):
    """Counts over the pairs of samples, each pair weighing the product of its weights."""

    surplus: Expr  # concordant less discordant
    untied_first: Expr  # pairs that differ in the first column
    untied_second: Expr
    distinct_first: Expr  # the number of distinct values in the first column
    distinct_second: Expr


class Series(NamedTuple):
    """Stands for an array parameter, such as `y_train`, while a formula is traced."""

    position: int


class NaiveScore(NamedTuple):
    """A metric of a series against itself `period` rows earlier."""

    metric: Callable[..., Any]
    series: Series
    period: int


def _unary(op: str) -> "staticmethod[[Operand], Expr]":
    return staticmethod(lambda x, /: apply(op, x))


def _binary(op: str) -> "staticmethod[[Operand, Operand], Expr]":
    return staticmethod(lambda x1, x2, /: apply(op, x1, x2))


def _column(value: Operand, operation: str, axis: int | None = None) -> Expr:
    column = as_number(value)
    if not column.per_sample:
        raise FormulaError(f"xp.{operation} needs a value per sample, but got a single value")
    if axis not in (None, 0, -1):
        raise FormulaError(f"xp.{operation}(axis={axis}): a formula sees one column of samples")
    return column


def _step(op: str, *args: Expr, part: str | None = None) -> Expr:
    return node(op, args, part, per_sample=op in SAMPLE_STEPS)


class Namespace:
    """Weights, masks, axes and groups are applied to every reduction; no formula names them."""

    e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
    float32 = float64 = float
    bool = bool

    def __init__(self) -> None:
        self.forbidden: list[tuple[Expr, str]] = []

    # Elementwise functions that the engines implement.
    abs, negative, sqrt = _unary("abs"), _unary("negative"), _unary("sqrt")
    exp, expm1, log, log1p = _unary("exp"), _unary("expm1"), _unary("log"), _unary("log1p")
    floor, ceil, trunc, round = _unary("floor"), _unary("ceil"), _unary("trunc"), _unary("round")
    sin, cos, tan = _unary("sin"), _unary("cos"), _unary("tan")
    sinh, cosh, tanh = _unary("sinh"), _unary("cosh"), _unary("tanh")
    asinh, acosh, atanh = _unary("asinh"), _unary("acosh"), _unary("atanh")
    asin, acos, atan2 = _unary("asin"), _unary("acos"), _binary("atan2")
    add, subtract = _binary("add"), _binary("subtract")
    multiply, divide, copysign = _binary("multiply"), _binary("divide"), _binary("copysign")
    maximum, minimum = _binary("maximum"), _binary("minimum")
    less, less_equal = _binary("less"), _binary("less_equal")
    equal, not_equal, isnan = _binary("equal"), _binary("not_equal"), _unary("isnan")
    logical_and, logical_or = _binary("logical_and"), _binary("logical_or")
    logical_xor, logical_not = _binary("logical_xor"), _unary("logical_not")
    pow, where = staticmethod(power), staticmethod(where)

    # Elementwise functions made from those.
    def greater(self, x1: Operand, x2: Operand, /) -> Expr:
        return self.less(x2, x1)

    def greater_equal(self, x1: Operand, x2: Operand, /) -> Expr:
        return self.less_equal(x2, x1)

    def isfinite(self, x: Operand, /) -> Expr:
        return self.abs(x) < math.inf

    def isinf(self, x: Operand, /) -> Expr:
        return self.abs(x) == math.inf

    def positive(self, x: Operand, /) -> Expr:
        return as_number(x)

    def square(self, x: Operand, /) -> Expr:
        return power(x, 2)

    def reciprocal(self, x: Operand, /) -> Expr:
        return self.divide(1, x)

    def sign(self, x: Operand, /) -> Expr:
        x = as_number(x)
        return where(x > 0, 1, where(x < 0, -1, x * 0))  # the product keeps a NaN

    def log2(self, x: Operand, /) -> Expr:
        return self.log(x) / math.log(2)

    def log10(self, x: Operand, /) -> Expr:
        return self.log(x) / math.log(10)

    def atan(self, x: Operand, /) -> Expr:
        return self.atan2(x, 1)

    def hypot(self, x1: Operand, x2: Operand, /) -> Expr:
        larger = self.maximum(self.abs(x1), self.abs(x2))
        unit = where(larger == 0, 1, larger)  # the squares themselves could leave the floats
        length = unit * self.sqrt(self.square(x1 / unit) + self.square(x2 / unit))
        return where(self.isinf(x1) | self.isinf(x2), math.inf, length)

    def logaddexp(self, x1: Operand, x2: Operand, /) -> Expr:
        gap = where(self.equal(x1, x2), 0, self.abs(self.subtract(x1, x2)))
        return self.maximum(x1, x2) + self.log1p(self.exp(-gap))

    def clip(
        self, x: Operand, /, min: "Operand | None" = None, max: "Operand | None" = None
    ) -> Expr:
        floored = as_number(x) if min is None else self.maximum(x, min)
        return floored if max is None else self.minimum(floored, max)

    def asarray(self, x: Operand, /, *, dtype: type | None = None, device: None = None) -> Expr:
        return self.astype(x, dtype or (x.dtype if isinstance(x, Expr) else float))

    def astype(self, x: Operand, dtype: type, /) -> Expr:
        if dtype not in (float, bool):
            raise FormulaError(f"xp.astype to {dtype!r}: a formula has floats and bools only")
        return as_number(x) if dtype is float else as_condition(x)

    def finfo(self, _: object, /) -> Any:
        """Those of float64, so that a score does not depend on the input's dtype."""
        return numpy.finfo(numpy.float64)

    def full_like(self, x: Expr, /, fill_value: float) -> Expr:
        return where(self.isnan(x), fill_value, fill_value)

    def zeros_like(self, x: Expr, /) -> Expr:
        return self.full_like(x, 0)

    def ones_like(self, x: Expr, /) -> Expr:
        return self.full_like(x, 1)

    # Reductions over the samples.
    def sum(self, x: Expr, /, *, axis: int | None = None) -> Expr:
        return node("sum", (_column(x, "sum", axis),))

    def mean(self, x: Expr, /, *, axis: int | None = None) -> Expr:
        return self.sum(_column(x, "mean", axis)) / WEIGHT

    def var(self, x: Expr, /, *, axis: int | None = None, correction: float = 0) -> Expr:
        return self.covariance(_column(x, "var", axis), x, correction=correction)

    def std(self, x: Expr, /, *, axis: int | None = None, correction: float = 0) -> Expr:
        return self.sqrt(self.var(x, axis=axis, correction=correction))

    def max(self, x: Expr, /, *, axis: int | None = None) -> Expr:
        return node("max", (_column(x, "max", axis),))

    def min(self, x: Expr, /, *, axis: int | None = None) -> Expr:
        return -self.max(-_column(x, "min", axis))

    def any(self, x: Expr, /, *, axis: int | None = None) -> Expr:
        return self.sum(as_condition(x), axis=axis) > 0

    def all(self, x: Expr, /, *, axis: int | None = None) -> Expr:
        return ~self.any(~as_condition(x), axis=axis)

    def count_nonzero(self, x: Expr, /, *, axis: int | None = None) -> Expr:
        return self.sum(as_condition(x), axis=axis)

    def vecdot(self, x1: Expr, x2: Expr, /) -> Expr:
        return self.sum(x1 * x2)

    # Beyond the standard.
    def count(self) -> Expr:
        """The number of samples kept, whatever their weights."""
        return COUNT

    def covariance(self, x1: Expr, x2: Expr, /, *, correction: float = 0) -> Expr:
        """`correction` is subtracted from the number of samples kept."""
        moment = node("comoment", (_column(x1, "covariance"), _column(x2, "covariance"))) / WEIGHT
        if correction == 0:
            return moment
        return moment * (COUNT / where(correction < COUNT, COUNT - correction, math.nan))

    def variance_of_difference(self, x1: Expr, x2: Expr, /) -> Expr:
        """`var(x1 - x2)` with each side centred first, so an offset in one costs no digits."""
        sides = _column(x1, "variance_of_difference"), _column(x2, "variance_of_difference")
        difference = node("difference", sides, per_sample=True)
        return node("comoment", (difference, difference)) / WEIGHT

    def quantile_bounds(self, x: Expr, level: Operand, /) -> tuple[Expr, Expr]:
        """The lowest and highest value at which the weighted CDF of `x` meets `level`."""
        x, level = _column(x, "quantile"), as_number(level)
        if level.per_sample or (level.op == "constant" and not 0 <= level.detail <= 1):
            raise FormulaError("xp.quantile needs one level from 0 to 1")
        low, high = (_step("quantile", x, level, part=part) for part in ("low", "high"))
        return self._unless_nan(x, low), self._unless_nan(x, high)

    def quantile(self, x: Expr, level: Operand, /) -> Expr:
        """The averaged inverted CDF: integer weights equal repeated rows."""
        low, high = self.quantile_bounds(x, level)
        return (low + high) * 0.5

    def median(self, x: Expr, /) -> Expr:
        return self.quantile(x, 0.5)

    def rank(self, x: Expr, /) -> Expr:
        """The weight of the smaller samples plus half that of the equal ones, itself included."""
        return self._unless_nan(x, _step("rank", _column(x, "rank")))

    def mean_difference(self, x: Expr, /) -> Expr:
        """The mean of `abs(x[i] - x[j])` over all i and j."""
        return self._unless_nan(x, _step("mean_difference", _column(x, "mean_difference")))

    def pairs(self, x1: Expr, x2: Expr, /) -> Pairs:
        """What Kendall's tau is made of."""
        columns = _column(x1, "pairs"), _column(x2, "pairs")
        parts = (_step("pairs", *columns, part=part) for part in Pairs._fields)
        return Pairs(*(self._unless_nan(x1, self._unless_nan(x2, part)) for part in parts))

    def previous(self, x: Expr, /) -> Expr:
        """The value at the last kept sample before this one, and NaN for the first."""
        return _step("previous", _column(x, "previous"))

    def naive_score(self, metric: Callable[..., Any], series: object, period: int, /) -> Expr:
        """`metric` of the forecast that repeats an array parameter `period` rows later."""
        if not isinstance(series, Series):
            raise TypeError(f"the training series must be an array, got {series!r}")
        return variable(NaiveScore(metric, series, period))

    def forbid(self, condition: Expr, reason: str, /) -> None:
        """Declare values outside the metric's domain: they give ValueError(reason), or NaN."""
        fault = as_condition(condition)
        self.forbidden.append((self.any(fault) if fault.per_sample else fault, reason))

    def _unless_nan(self, x: Expr, value: Expr) -> Expr:
        return where(self.any(self.isnan(x)), math.nan, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise UnavailableError(f"xp.{name} is not available in a formula")
