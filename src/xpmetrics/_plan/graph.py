"""Symbolic arrays: the expression graph that a formula builds when it runs."""

from __future__ import annotations

import math
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import numpy

from xpmetrics._locks import fork_safe_lock

T = TypeVar("T")
Operand: TypeAlias = "Expr | float"

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal", "isnan"})
LOGICAL = frozenset({"logical_and", "logical_or", "logical_xor", "logical_not"})
# Mergeable summaries of the samples: see rules.py.
STATISTICS = frozenset({"weight", "count", "sum", "max", "pivot", "offset", "comoment"})
# Steps need all samples at once. The first kind gives a value per sample, the second a summary.
SAMPLE_STEPS = frozenset({"rank", "previous"})
STEPS = SAMPLE_STEPS | {"quantile", "mean_difference", "pairs"}


class FormulaError(TypeError):
    """A formula uses something that a plan cannot express."""


class UnavailableError(FormulaError, AttributeError):
    """Also an AttributeError, so that `hasattr` and `getattr` with a default work."""


def _refusal(operation: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise FormulaError(f"a formula cannot use {operation} on values: use {advice}")

    return refuse


class Expr:
    """A value per sample, or a summary of one column of samples.

    Equal expressions are the same object, which is how metrics share their work. `==` builds a
    comparison, as it does for arrays, so look expressions up in dicts and sets, never in lists.
    """

    __slots__ = ("__weakref__", "args", "boolean", "detail", "op", "per_sample")

    op: str
    args: tuple[Expr, ...]
    detail: Any
    per_sample: bool
    boolean: bool

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("divide", other, self)

    def __pow__(self, other: Operand) -> Expr:
        return power(self, other)

    def __rpow__(self, other: Operand) -> Expr:
        return power(other, self)

    def __neg__(self) -> Expr:
        return apply("negative", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("less_equal", other, self)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return apply("not_equal", self, other)

    def __and__(self, other: Operand) -> Expr:
        return apply("logical_and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("logical_or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("logical_xor", self, other)

    def __invert__(self) -> Expr:
        return apply("logical_not", self)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __hash__ = object.__hash__

    @property
    def size(self) -> Expr:
        """The total weight, so that `sum(x) / x.size` is the mean with weights too."""
        return WEIGHT if self.per_sample else constant(1.0)

    @property
    def shape(self) -> tuple[Expr, ...]:
        return (WEIGHT,) if self.per_sample else ()

    @property
    def ndim(self) -> int:
        return int(self.per_sample)

    @property
    def dtype(self) -> type:
        return bool if self.boolean else float

    @property
    def device(self) -> None:
        return None

    def __bool__(self) -> NoReturn:
        raise FormulaError("a formula cannot branch on values (if, and, or): use xp.where")

    def __float__(self) -> NoReturn:
        raise FormulaError("a formula cannot call float() or math.* on values: use xp.*")

    def __int__(self) -> NoReturn:
        raise FormulaError("a formula cannot call int() on values: use xp.trunc")

    def __len__(self) -> NoReturn:
        raise FormulaError("a formula cannot call len() on values: use x.size or xp.count()")

    def __getitem__(self, index: object) -> NoReturn:
        raise FormulaError("a formula cannot use indexing or loops: use xp.where or xp.previous")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise FormulaError("a formula cannot call NumPy on values: use xp.*")

    def __array_ufunc__(self, function: Any, method: str, *operands: Operand, **_: object) -> Expr:
        """NumPy's scalars come here for their operators, as in `numpy.float64(2) * x`."""
        first, reflected = operands[0], _REFLECTED.get(function.__name__)
        is_scalar = isinstance(first, numpy.generic | numpy.ndarray) and not first.shape
        if reflected and is_scalar and method == "__call__":
            return getattr(self, reflected)(float(first))  # type: ignore[no-any-return]
        raise FormulaError(f"a formula cannot call numpy.{function.__name__}: use xp.*")

    __mod__ = __rmod__ = _refusal("%", "x - xp.floor(x / y) * y")
    __floordiv__ = __rfloordiv__ = _refusal("//", "xp.floor(x / y)")
    __matmul__ = __rmatmul__ = _refusal("@", "xp.vecdot")
    __round__ = _refusal("round()", "xp.round")
    __setitem__ = _refusal("assignment to an index", "xp.where")

    def __array_function__(self, function: Callable[..., object], *_: object) -> NoReturn:
        raise FormulaError(f"a formula cannot call numpy.{function.__name__}: use xp.*")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise UnavailableError(f"a formula's values have no .{name}: use xp.* functions")

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.args, self.detail, self.per_sample, self.boolean)

    def __repr__(self) -> str:
        return f"<{self.op}{'' if self.detail is None else f' {self.detail}'}>"


_REFLECTED = {
    "add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__", "divide": "__rtruediv__",
    "power": "__rpow__", "less": "__gt__", "less_equal": "__ge__", "greater": "__lt__",
    "greater_equal": "__le__", "equal": "__eq__", "not_equal": "__ne__",
    "bitwise_and": "__rand__", "bitwise_or": "__ror__", "bitwise_xor": "__rxor__",
}  # fmt: skip
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


def node(
    op: str,
    args: tuple[Expr, ...] = (),
    detail: Any = None,
    per_sample: bool = False,
    boolean: bool = False,
) -> Expr:
    """Return the one expression with these parts."""
    key = (op, detail.hex() if op == "constant" else detail, per_sample, boolean, *map(id, args))
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr()
            found.op, found.args, found.detail = op, args, detail
            found.per_sample, found.boolean = per_sample, boolean
    return found


WEIGHT = node("weight")
COUNT = node("count")


def constant(value: float) -> Expr:
    return node("constant", detail=float(value))


def variable(name: Any, *, per_sample: bool = False, boolean: bool = False) -> Expr:
    """A value that whoever evaluates the expression supplies."""
    return node("variable", (), name, per_sample, boolean)


def as_number(value: object) -> Expr:
    if isinstance(value, Expr):
        return where(value, 1.0, 0.0) if value.boolean else value
    if isinstance(value, numbers.Real | numpy.bool_):
        return constant(float(value))
    raise FormulaError(f"a formula works on its inputs and on numbers, not {type(value).__name__}")


def is_flag(term: Expr) -> bool:
    """Whether `term` is a condition as a number."""
    return term.op == "where" and term is as_number(term.args[0])


def as_condition(value: object) -> Expr:
    return value if isinstance(value, Expr) and value.boolean else as_number(value) != 0


def apply(op: str, *operands: Operand) -> Expr:
    """An elementwise operation, named as in the array API standard."""
    args = tuple(map(as_condition if op in LOGICAL else as_number, operands))
    if all(arg.op == "constant" for arg in args):
        return _folded(op, [arg.detail for arg in args])
    if op == "subtract" and args[0].per_sample != args[1].per_sample:
        # Pivot and offset are subtracted in turn: their rounded sum has lost digits.
        if (term := _averaged_term(args[1])) is not None:
            return (args[0] - node("pivot", (term,))) - node("offset", (term,))
        if (term := _averaged_term(args[0])) is not None:
            return -(args[1] - args[0])
    return _elementwise(op, args, op in COMPARISONS or op in LOGICAL)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    test = as_condition(condition)
    if test.op == "constant":
        return as_number(if_true if test.detail else if_false)
    return _elementwise("where", (test, as_number(if_true), as_number(if_false)), False)


def power(base: Operand, exponent: Operand) -> Expr:
    base, exponent = as_number(base), as_number(exponent)
    if exponent.op == "constant" and exponent.detail == 0.5:
        return apply("sqrt", base)
    if exponent.op == "constant" and exponent.detail in (1, 2, 3, 4):
        return math.prod([base] * (int(exponent.detail) - 1), start=base)
    return apply("pow", base, exponent)


def _elementwise(op: str, args: tuple[Expr, ...], boolean: bool) -> Expr:
    per_sample = any(arg.per_sample for arg in args)
    if per_sample:
        args = tuple(map(_exact_for_constant_columns, args))
    return node(op, args, None, per_sample, boolean)


def _averaged_term(value: Expr) -> Expr | None:
    if value.op == "divide" and value.args[0].op == "sum" and value.args[1] is WEIGHT:
        return value.args[0].args[0]
    return None


def _exact_for_constant_columns(value: Expr) -> Expr:
    """A mean that meets samples again must equal them when they are all equal."""
    term = _averaged_term(value)
    return value if term is None else node("pivot", (term,)) + node("offset", (term,))


def _folded(op: str, values: list[float]) -> Expr:
    return node(
        "constant", (), float(on_numbers(op, values)), False, op in COMPARISONS or op in LOGICAL
    )


def on_numbers(op: str, values: list[float]) -> float | bool:
    """An operation as arrays do it: where Python would raise, the result is NaN or inf."""
    with numpy.errstate(all="ignore"):
        value = values[0] * values[1] + values[2] if op == "fma" else getattr(numpy, op)(*values)
    return bool(value) if op in COMPARISONS or op in LOGICAL else float(value)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """List the expressions under `roots`, arguments first, not looking inside where `stop`."""
    ordered: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        current, expanded = pending.pop()
        if current in ordered:
            continue
        if expanded or not current.args or stop(current):
            ordered[current] = None
        else:
            pending.append((current, True))
            pending.extend((arg, False) for arg in reversed(current.args))
    return list(ordered)


def interpret(
    roots: Iterable[Expr], known: Mapping[Expr, T], operate: Callable[[Expr, list[T]], T]
) -> list[T]:
    """Evaluate `roots` from `known` values, calling `operate` once for every other expression."""
    roots, values = list(roots), dict(known)
    for current in walk(roots, known.__contains__):
        if current not in values:
            values[current] = operate(current, [values[arg] for arg in current.args])
    return [values[root] for root in roots]


def rebuilt(original: Expr, args: Iterable[Expr]) -> Expr:
    """The same operation on other arguments."""
    return node(original.op, tuple(args), original.detail, original.per_sample, original.boolean)
