"""Evaluates expressions with an array library's own functions."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._plan.graph import Expr, on_numbers, walk

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "divide": operator.truediv, "negative": operator.neg, "abs": abs, "pow": operator.pow,
    "less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "not_equal": operator.ne,
    "logical_and": operator.and_, "logical_or": operator.or_, "logical_xor": operator.xor,
    "logical_not": operator.invert,
}  # fmt: skip
_NUMBERS = frozenset({float, bool})
_SAFE_ON_NUMBERS = {"where", *_OPERATORS} - {"divide", "pow", "logical_not"}


class Arithmetic:
    """What is known without the data stays a Python number, and costs no array operation."""

    def __init__(self, backend: Backend, differentiable: bool) -> None:
        self._backend, self._xp = backend, backend.xp
        self._operations: dict[str, Callable[..., Any]] = _OPERATORS | {
            "where": self._where,
            "maximum": functools.partial(self._extreme, "maximum", operator.lt),
            "minimum": functools.partial(self._extreme, "minimum", operator.gt),
            "atan2": functools.partial(self._on_arrays, "atan2"),
            "copysign": functools.partial(self._on_arrays, "copysign"),
        }
        if differentiable:
            self._operations |= {"sqrt": self._sqrt, "pow": self._pow, "atan2": self._atan2}

    def __call__(self, roots: tuple[Expr, ...], known: Mapping[Expr, Any]) -> list[Any]:
        return list(self.each(roots, known))

    def each(self, roots: tuple[Expr, ...], known: Mapping[Expr, Any]) -> Iterator[Any]:
        """Yield the roots one by one, so that few temporaries are alive and they stay in cache."""
        values = dict(known)
        for current, is_root, finished in _schedule(roots, frozenset(known)):
            if is_root:
                yield values[current]
            elif current.op == "constant":
                values[current] = bool(current.detail) if current.boolean else current.detail
            else:
                args = [values[arg] for arg in current.args]
                if _NUMBERS.issuperset(map(type, args)) and current.op not in _SAFE_ON_NUMBERS:
                    values[current] = on_numbers(current.op, args)
                else:
                    operation = self._operations.get(current.op) or getattr(self._xp, current.op)
                    values[current] = operation(*args)
            for arg in finished:
                del values[arg]

    def full(self, value: Any, shape: Sequence[int]) -> Array:
        """`value`, an array or a number, with this shape."""
        if isinstance(value, float):
            backend = self._backend
            return self._xp.full(shape, value, dtype=backend.float, device=backend.device)
        return value if value.shape == shape else self._xp.broadcast_to(value, shape)

    def _array(self, value: Any) -> Array:
        return self.full(value, ()) if type(value) is float else value

    def _on_arrays(self, name: str, a: Any, b: Any) -> Array:
        return getattr(self._xp, name)(self._array(a), self._array(b))

    def _where(self, condition: Any, a: Any, b: Any) -> Array:
        if isinstance(condition, bool):
            return a if condition else b
        if type(a) is float and type(b) is float:
            if (a, b) == (1, 0):
                return self._backend.widen(condition)
            a = self._array(a)
        return self._xp.where(condition, a, b)

    def _extreme(self, name: str, loses: Callable[..., Any], a: Any, b: Any) -> Array:
        if type(a) is float:
            a, b = b, a
        if type(b) is float and not math.isnan(b):
            return self._xp.where(loses(a, b), b, a)
        return self._on_arrays(name, a, b)

    # Where the slope is infinite or undefined at 0, a perfect fit would give NaN gradients.
    def _sqrt(self, x: Array) -> Array:
        zero = x == 0
        return self._xp.where(zero, 0.0, self._xp.sqrt(self._xp.where(zero, 1.0, x)))

    def _pow(self, base: Any, exponent: Any) -> Array:
        if type(base) is float:
            return base**exponent
        zero = (base == 0) & (exponent > 0)
        return self._xp.where(zero, 0.0, self._xp.where(zero, 1.0, base) ** exponent)

    def _atan2(self, a: Any, b: Any) -> Array:
        a, b, detach = self._array(a), self._array(b), self._backend.detach
        zero = (a == 0) & (b == 0)
        safe = self._xp.atan2(a, self._xp.where(zero, 1.0, b))
        return self._xp.where(zero, self._xp.atan2(detach(a), detach(b)), safe)


@functools.lru_cache(maxsize=2048)
def _schedule(
    roots: tuple[Expr, ...], known: frozenset[Expr]
) -> list[tuple[Expr, bool, set[Expr]]]:
    """What to compute or yield, in order, each with the values that nothing needs after it."""
    ready, actions = set(known), []
    for root in roots:
        missing = [e for e in walk([root], ready.__contains__) if e not in ready]
        actions += [(e, False) for e in missing] + [(root, True)]
        ready.update(missing)
    needed: set[Expr] = set()
    schedule = []
    for current, is_root in reversed(actions):
        used = {current} if is_root else set(current.args)
        schedule.append((current, is_root, used - needed))
        needed |= used
    return schedule[::-1]


arithmetic = functools.cache(Arithmetic)
