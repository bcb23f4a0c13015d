"""A fixed series of calls, each of which picks its arguments from the values so far."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xpmetrics._inputs.backends import Array

Picker = Callable[[Sequence[Array]], Sequence[Array]]
Function = Callable[..., Sequence[Array]]
CallEach = Callable[[Function, list[Sequence[Array]]], list[Sequence[Array]]]


def picker(places: Sequence[int]) -> Picker:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _Call(NamedTuple):
    results: slice
    function: Function
    pick: Picker


class Recipe:
    """Values are named by their places. The inputs have the first."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._fixed: list[Any] = []
        self._depths: dict[int, int] = {}  # the longest chain of calls that leads to a value
        self._alike: dict[tuple[int, Function], list[_Call]] = {}
        # If set, it makes the calls of one function that do not depend on each other.
        self.call_each: CallEach | None = None

    def constant(self, value: Any) -> int:
        self._fixed.append(value)
        return self._inputs + len(self._fixed) - 1

    def call(self, function: Function, arguments: Sequence[int], results: int = 1) -> list[int]:
        """Add a call that returns a sequence of `results` values."""
        places = [self.constant(None) for _ in range(results)]
        depth = 1 + max((self._depths.get(place, 0) for place in arguments), default=0)
        self._depths |= dict.fromkeys(places, depth)
        call = _Call(slice(places[0], places[-1] + 1), function, picker(arguments))
        self._alike.setdefault((depth, function), []).append(call)
        return places

    def finish(self, last: Callable[..., Any], arguments: Sequence[int]) -> Callable[..., Any]:
        """A function of the inputs that makes the calls, and hands `last` a sequence."""
        fixed, call_each, pick_last = self._fixed, self.call_each, picker(arguments)
        waves = [self._alike[key] for key in sorted(self._alike, key=operator.itemgetter(0))]
        calls = [tuple(call) for wave in waves for call in wave]

        def run(inputs: Sequence[Array]) -> Any:
            values = [*inputs, *fixed]
            for results, function, pick in calls:
                values[results] = function(*pick(values))
            return last(pick_last(values))

        def run_in_waves(inputs: Sequence[Array]) -> Any:
            assert call_each
            values = [*inputs, *fixed]
            for wave in waves:
                found = call_each(wave[0].function, [call.pick(values) for call in wave])
                for call, results in zip(wave, found, strict=True):
                    values[call.results] = results
            return last(pick_last(values))

        return run_in_waves if call_each else run
