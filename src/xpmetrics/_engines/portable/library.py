"""The array functions that the engine calls, each in its library's cheapest spelling."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy

from xpmetrics._inputs.backends import NUMPY, Backend

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "divide": operator.truediv, "negative": operator.neg, "abs": abs, "pow": operator.pow,
    "less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "not_equal": operator.ne,
    "logical_and": operator.and_, "logical_or": operator.or_, "logical_xor": operator.xor,
    "logical_not": operator.invert,
}  # fmt: skip


class Library(dict[str, Callable[..., Any]]):
    """By their names in the standard. Reductions take `(rows, axis, keepdims)`."""

    def __init__(self, backend: Backend) -> None:
        xp = self._xp = backend.xp
        super().__init__(
            OPERATORS,
            sum=lambda rows, axis, keep: xp.sum(rows, axis=axis, keepdims=keep),
            max=lambda rows, axis, keep: xp.max(rows, axis=axis, keepdims=keep),
            full=functools.partial(xp.full, dtype=backend.float, device=backend.device),
            stack=lambda *arrays: xp.stack(arrays),
            transpose=operator.attrgetter("mT"),
            at_least=xp.maximum,
            at_most=xp.minimum,
            widen=backend.widen,
            narrow=lambda array: xp.astype(array, xp.float32),
            detach=backend.detach,
        )
        if backend is NUMPY:
            self["sum"] = lambda rows, axis, keep: numpy.add.reduce(rows, axis, keepdims=keep)
            self["max"] = lambda rows, axis, keep: numpy.maximum.reduce(rows, axis, keepdims=keep)
        elif backend.name == "JAX":  # on the CPU, its maximum of a large array skips NaN
            self["max"] = lambda rows, axis, keep: xp.where(
                xp.any(xp.isnan(rows), axis=axis, keepdims=keep),
                xp.nan,
                xp.max(rows, axis=axis, keepdims=keep),
            )
        elif backend.name == "torch":
            # The standard's wrappers promote types in Python, and all here have one type.
            torch = self._xp = sys.modules["torch"]
            self.update(
                sum=torch.sum,
                max=torch.amax,
                at_least=torch.clamp_min,
                at_most=torch.clamp_max,
                widen=torch.Tensor.double if backend.float is torch.float64 else torch.Tensor.float,
                narrow=torch.Tensor.float,
            )

    def __missing__(self, name: str) -> Callable[..., Any]:
        return self.setdefault(name, getattr(self._xp, name))


library_of = functools.cache(Library)
