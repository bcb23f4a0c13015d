"""A fixed series of calls, each of which picks its arguments from the values so far."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from xpmetrics._inputs.backends import Array

Picker = Callable[[Sequence[Array]], Sequence[Array]]


def picker(places: Sequence[int]) -> Picker:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Recipe:
    """Values are named by their places. The inputs have the first."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._fixed: list[Any] = []
        self._calls: list[tuple[slice, Callable[..., Sequence[Array]], Picker]] = []

    def constant(self, value: Any) -> int:
        self._fixed.append(value)
        return self._inputs + len(self._fixed) - 1

    def call(
        self, function: Callable[..., Sequence[Array]], arguments: Sequence[int], results: int = 1
    ) -> list[int]:
        """Add a call that returns a sequence of `results` values."""
        first = self._inputs + len(self._fixed)
        self._calls.append((slice(first, first + results), function, picker(arguments)))
        return [self.constant(None) for _ in range(results)]

    def finish(self, function: Callable[..., Any], arguments: Sequence[int]) -> Callable[..., Any]:
        """A function of the inputs that makes the calls, and hands `function` a sequence."""
        fixed, calls, pick_last = self._fixed, self._calls, picker(arguments)

        def run(inputs: Sequence[Array]) -> Any:
            values = [*inputs, *fixed]
            for results, call, pick in calls:
                values[results] = call(*pick(values))
            return function(pick_last(values))

        return run
