"""Evaluates expressions with an array library's own functions, at once or onto a tape."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from xpmetrics._engines.portable.library import OPERATORS, library_of
from xpmetrics._engines.portable.tape import call_now
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.frame import Shape
from xpmetrics._plan.graph import Expr, on_numbers, walk

_NUMBERS = frozenset({float, bool})
_SAFE_ON_NUMBERS = OPERATORS.keys() - {"divide", "pow", "logical_not"}


class Arithmetic:
    """What is known without the data stays a Python number, and costs no array operation."""

    def __init__(
        self, backend: Backend, differentiable: bool, call: Callable[..., Any] = call_now
    ) -> None:
        self.backend, self.differentiable, self.call = backend, differentiable, call
        self._library = library_of(backend)

    def __call__(self, roots: tuple[Expr, ...], known: Mapping[Expr, Any]) -> list[Any]:
        return list(self.each(roots, known))

    def each(self, roots: tuple[Expr, ...], known: Mapping[Expr, Any]) -> Iterator[Any]:
        """Yield the roots one by one, so that each can be used up before the next is made."""
        values = dict(known)
        for root, missing in zip(roots, _schedule(roots, frozenset(known)), strict=True):
            for current in missing:
                if current.op == "constant":
                    values[current] = bool(current.detail) if current.boolean else current.detail
                else:
                    values[current] = self.apply(current.op, *[values[a] for a in current.args])
            yield values[root]

    def apply(self, op: str, *args: Any) -> Any:
        """An elementwise operation on arrays and numbers. It may return one of them."""
        first, last = args[0], args[-1]
        if op == "where":
            return self._where(*args)
        if type(first) in _NUMBERS and type(last) in _NUMBERS:
            return OPERATORS[op](*args) if op in _SAFE_ON_NUMBERS else on_numbers(op, [*args])
        match op:
            case "logical_and" | "logical_or" if type(first) is bool or type(last) is bool:
                flag, other = (first, last) if type(first) is bool else (last, first)
                return other if flag == (op == "logical_and") else flag
            case "multiply" | "divide" if type(last) is float and last == 1:
                return first
            case "maximum" | "minimum":
                return self._extreme(op, first, last)
            case "sqrt" | "abs" if self.differentiable:
                return self._flat_at_zero(op, self.apply("equal", first, 0.0), first)
            case "pow" if self.differentiable and type(first) is not float:
                is_zero, rises = self.apply("equal", first, 0.0), self.apply("less", 0.0, last)
                return self._flat_at_zero(op, self.apply("logical_and", is_zero, rises), *args)
            case "atan2" if self.differentiable:
                return self._atan2(self._array(first), self._array(last))
            case "atan2" | "copysign":
                return self.use(op, self._array(first), self._array(last))
        return self.call(self._library[op], *args)

    def use(self, name: str, *args: Any, shape: Shape | None = None) -> Array:
        """Call a function of the library."""
        return self.call(self._library[name], *args, shape=shape)

    def full(self, value: Any, shape: Shape) -> Array:
        """`value`, an array or a number, with this shape."""
        if type(value) is float:
            return self.use("full", shape, value, shape=shape)
        return (
            value if value.shape == shape else self.use("broadcast_to", value, shape, shape=shape)
        )

    def reshaped(self, array: Array, shape: Shape) -> Array:
        return array if array.shape == shape else self.use("reshape", array, shape, shape=shape)

    def transposed(self, array: Array) -> Array:
        """With the last two axes swapped."""
        *others, rows, columns = array.shape
        return self.use("transpose", array, shape=(*others, columns, rows))

    def item(self, container: Any, index: Any, shape: Shape) -> Array:
        return self.call(operator.getitem, container, index, shape=shape)

    def _array(self, value: Any) -> Array:
        return self.full(value, ()) if type(value) is float else value

    def _where(self, condition: Any, a: Any, b: Any) -> Array:
        if type(condition) is bool:
            return a if condition else b
        if type(a) is float and type(b) is float:
            if (a, b) == (1, 0):
                return self.use("widen", condition)
            a = self._array(a)
        return self.use("where", condition, a, b)

    def _extreme(self, op: str, a: Any, b: Any) -> Array:
        if type(a) is float:
            a, b = b, a
        if type(b) is not float or math.isnan(b):
            return self.use(op, a, self._array(b))
        if not self.differentiable:
            return self.use("at_least" if op == "maximum" else "at_most", a, b)
        # Libraries disagree on the slope at a tie.
        return self._where(self.apply("less", *((a, b) if op == "maximum" else (b, a))), b, a)

    # At 0 a perfect fit would otherwise get NaN gradients, or from JAX's abs a slope of 1.
    def _flat_at_zero(self, op: str, is_zero: Any, x: Array, *others: Any) -> Array:
        return self._where(is_zero, 0.0, self.use(op, self._where(is_zero, 1.0, x), *others))

    def _atan2(self, a: Array, b: Array) -> Array:
        zero = self.apply("logical_and", self.apply("equal", a, 0.0), self.apply("equal", b, 0.0))
        safe = self.use("atan2", a, self._where(zero, 1.0, b))
        flat = self.use("atan2", self.use("detach", a), self.use("detach", b))
        return self._where(zero, flat, safe)


@functools.lru_cache(maxsize=2048)
def _schedule(roots: tuple[Expr, ...], known: frozenset[Expr]) -> list[list[Expr]]:
    """For each root, what is still to be computed, in order."""
    ready, schedule = set(known), []
    for root in roots:
        schedule.append([e for e in walk([root], ready.__contains__) if e not in ready])
        ready.update(schedule[-1])
    return schedule


arithmetic = functools.cache(Arithmetic)
