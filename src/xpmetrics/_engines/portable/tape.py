"""Records array calls once, and turns them into a function that makes only those calls."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from xpmetrics._inputs.frame import Shape


class Slot:
    """Stands for an array while calls are recorded."""

    __slots__ = ("name", "shape")

    def __init__(self, name: str, shape: Shape) -> None:
        self.name, self.shape = name, shape


def call_now(function: Callable[..., Any], *args: Any, shape: Shape | None = None) -> Any:
    """`Tape.call` for arrays that are at hand."""
    return function(*args)


class Tape:
    """A call that repeats an earlier one, or whose result nothing needs, is left out."""

    def __init__(self) -> None:
        self._inputs: list[Slot] = []
        self._results: dict[tuple[Any, ...], Slot] = {}
        self._calls: list[tuple[Slot, Callable[..., Any], tuple[Any, ...]]] = []

    def input(self, shape: Shape) -> Slot:
        self._inputs.append(Slot(f"input{len(self._inputs)}", shape))
        return self._inputs[-1]

    def call(self, function: Callable[..., Any], *args: Any, shape: Shape | None = None) -> Any:
        """`shape` is the result's, unless that is the largest among the arguments."""
        key = function, *[arg if type(arg) is Slot else repr(arg) for arg in args]
        if key not in self._results:
            if shape is None:
                shape = max([arg.shape for arg in args if type(arg) is Slot])
            self._results[key] = Slot(f"value{len(self._calls)}", shape)
            self._calls.append((self._results[key], function, args))
        return self._results[key]

    def function(self, results: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """From the inputs to `results`: slots, other values, and lists of them."""
        scope: dict[str, Any] = {}
        needed: dict[str, None] = {}

        def spelled(value: Any) -> str:
            if type(value) is list:
                return f"[{', '.join(map(spelled, value))}]"
            if type(value) is Slot:
                needed[value.name] = None
                return value.name
            scope[name := f"known{len(scope)}"] = value
            return name

        lines = [f"return {', '.join(map(spelled, results))},"]
        for slot, function, args in reversed(self._calls):
            if slot.name in needed:
                last_used = {a.name: None for a in args if type(a) is Slot and a.name not in needed}
                if last_used:  # few temporaries are alive, so they stay in cache
                    lines.append(f"del {', '.join(last_used)}")
                lines.append(f"{slot.name} = {spelled(function)}({', '.join(map(spelled, args))})")
        lines.append(f"[{', '.join(slot.name for slot in self._inputs)}] = inputs")
        exec(_compiled("\n    ".join(["def run(inputs):", *reversed(lines)])), scope)
        return scope.pop("run")  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    """The source holds no numbers, so it serves every size and every value of a parameter."""
    return compile(source, "<portable engine>", "exec")
