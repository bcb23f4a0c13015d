"""A fixed series of calls, each of which picks its arguments from the values so far."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from xpmetrics._inputs.backends import Array

Picker = Callable[[Sequence[Array]], Sequence[Array]]
Function = Callable[..., Sequence[Array]]
CallEach = Callable[[Function, list[Sequence[Array]]], Iterable[Sequence[Array]]]


def picker(places: Sequence[int]) -> Picker:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _Call(NamedTuple):
    function: Function
    arguments: Sequence[int]
    results: slice


class Recipe:
    """Values are named by their places. The inputs have the first."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._fixed: list[Any] = []
        self._depths: dict[int, int] = {}  # the longest chain of calls that leads to a value
        self._alike: dict[tuple[int, Function], list[_Call]] = {}
        # For long inputs: it makes the calls of one function that do not depend on each other.
        self.call_each: CallEach | None = None

    def constant(self, value: Any) -> int:
        self._fixed.append(value)
        return self._inputs + len(self._fixed) - 1

    def call(self, function: Function, arguments: Sequence[int], results: int = 1) -> list[int]:
        """Add a call that returns a sequence of `results` values."""
        places = [self.constant(None) for _ in range(results)]
        depth = 1 + max((self._depths.get(place, 0) for place in arguments), default=0)
        self._depths |= dict.fromkeys(places, depth)
        call = _Call(function, arguments, slice(places[0], places[-1] + 1))
        self._alike.setdefault((depth, function), []).append(call)
        return places

    def finish(self, last: Callable[..., Any], arguments: Sequence[int]) -> Callable[..., Any]:
        """A function of the inputs that makes the calls, and hands `last` a sequence."""
        fixed, call_each, pick_last = self._fixed, self.call_each, picker(arguments)
        waves = [self._alike[key] for key in sorted(self._alike, key=operator.itemgetter(0))]
        calls = [(c.function, picker(c.arguments), c.results) for wave in waves for c in wave]
        last_use = {p: turn for turn, wave in enumerate(waves) for c in wave for p in c.arguments}
        last_use |= dict.fromkeys(arguments, len(waves))

        def run(inputs: Sequence[Array]) -> Any:
            values = [*inputs, *fixed]
            for function, pick, results in calls:
                values[results] = function(*pick(values))
            return last(pick_last(values))

        def run_long(inputs: Sequence[Array]) -> Any:
            """The same, but it frees each value after its last use."""
            assert call_each
            values = [*inputs, *fixed]
            for turn, wave in enumerate(waves):
                found = call_each(
                    wave[0].function, [[values[p] for p in c.arguments] for c in wave]
                )
                for call, results in zip(wave, found, strict=True):
                    values[call.results] = results
                values = [v if last_use.get(p, 0) > turn else None for p, v in enumerate(values)]
                del found, results
            return last(pick_last(values))

        return run_long if call_each else run
