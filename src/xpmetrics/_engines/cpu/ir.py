"""Writes LLVM IR as text, with Python's operators and `with` blocks for control flow.

llvmlite's own builder takes longer to import and to print a kernel than LLVM takes to compile it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

Index: TypeAlias = "Value | int"

_UNLIKELY = '!{!"branch_weights", i32 1, i32 4000}'


def _arithmetic(instruction: str, swapped: bool = False) -> Callable[[Value, Index], Value]:
    def method(self: Value, other: Index) -> Value:
        a, b = (_text(other), self.text) if swapped else (self.text, _text(other))
        result = "i1" if instruction.startswith("icmp") else self.type
        return self.function.emit(result, f"{instruction} {self.type} {a}, {b}")

    return method


class Value:
    """A register. Operators treat it as a signed integer; a pointer moves by bytes."""

    __slots__ = ("function", "text", "type")

    def __init__(self, function: Function, type: str, text: str) -> None:
        self.function, self.type, self.text = function, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __add__(self, other: Index) -> Value:
        if self.type == "ptr":
            return self.function.emit("ptr", f"getelementptr i8, {self}, i64 {_text(other)}")
        return self.__radd__(other)

    __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __mul__ = __rmul__ = _arithmetic("mul")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of values from 0 up
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__ = _arithmetic("icmp slt"), _arithmetic("icmp sle")
    __gt__, __ge__ = _arithmetic("icmp sgt"), _arithmetic("icmp sge")
    equals, differs = _arithmetic("icmp eq"), _arithmetic("icmp ne")

    def __invert__(self) -> Value:
        return self ^ -1

    def choose(self, if_true: Index, if_false: Index) -> Value:
        a, b = self.function.value(if_true), self.function.value(if_false)
        return self.function.emit(a.type, f"select {self}, {a}, {b}")

    def at_most(self, other: Index) -> Value:
        return (self < other).choose(self, other)

    def at_least(self, other: Index) -> Value:
        return (self > other).choose(self, other)

    def cast(self, instruction: str, type: str) -> Value:
        return self.function.emit(type, f"{instruction} {self} to {type}")

    def load(self, type: str = "i64") -> Value:
        return self.function.emit(type, f"load {type}, {self}, align 1")

    def store(self, value: Index) -> None:
        self.function.do(f"store {self.function.value(value)}, {self}, align 1")

    def prefetch(self, level: int) -> None:
        """Ask for this address in the cache of `level` 1 or 2. It need not be valid."""
        hints = (Value(self.function, "i32", str(hint)) for hint in (0, 4 - level, 1))
        self.function.call("llvm.prefetch.p0", "void", self, *hints)

    def word(self, index: Index, type: str = "i64") -> Value:
        """Read the 8-byte item at `index`."""
        return (self + index * 8).load(type)


class Variable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type, self._slot = initial.type, initial.function.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._type)

    def set(self, value: Index) -> None:
        self._slot.store(value)


class Function:
    def __init__(self, name: str, parameters: Sequence[str], returns: str = "void") -> None:
        self.name, self.returns = name, returns
        self.parameters = [Value(self, type, f"%p{i}") for i, type in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self._slots: list[str] = []
        self._body: list[str] = []
        self._numbers = itertools.count()

    def value(self, value: Index) -> Value:
        return value if isinstance(value, Value) else Value(self, "i64", str(value))

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, type: str, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._body.append(f"{name} = {instruction}")
        return Value(self, type, name)

    def allocate(self, type: str) -> Value:
        """Stack memory for the whole call."""
        name = f"%s{next(self._numbers)}"
        self._slots.append(f"{name} = alloca {type}")
        return Value(self, "ptr", name)

    def buffer(self, words: int) -> Value:
        return self.allocate(f"[{words} x i64], align 64")

    def variable(self, initial: Index) -> Variable:
        return Variable(self.value(initial))

    def call(self, name: str, returns: str, *arguments: Index) -> Value:
        values = [self.value(argument) for argument in arguments]
        types = ", ".join(value.type for value in values)
        self.declarations[name] = f"declare {returns} @{name}({types})"
        instruction = f"call {returns} @{name}({', '.join(map(str, values))})"
        if returns != "void":
            return self.emit(returns, instruction)
        self.do(instruction)
        return Value(self, "void", "")

    def finish(self, value: Index) -> None:
        """Return `value` from within a `when` block, or at the end."""
        self.do(f"ret {self.value(value)}")
        self._body.append(f"{self._label()}:")

    @contextlib.contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self._branch(condition, inside, after, rarely)
        self._body.append(f"{inside}:")
        yield
        self._body += [f"br label %{after}", f"{after}:"]

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[..., None]]:
        """An endless loop. Call what it yields with a condition to leave."""
        top, after = self._label(), self._label()

        def leave_if(condition: Value, *, rarely: bool = False) -> None:
            onward = self._label()
            self._branch(condition, after, onward, rarely)
            self._body.append(f"{onward}:")

        self._body += [f"br label %{top}", f"{top}:"]
        yield leave_if
        self._body += [f"br label %{top}", f"{after}:"]

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step."""
        counter = self.variable(start)
        with self.repeat() as leave_if:
            index = counter.get()
            leave_if(index >= stop)
            yield index
            counter.set(index + step)

    def __str__(self) -> str:
        ending = "ret void" if self.returns == "void" else "unreachable"
        head = f"define {self.returns} @{self.name}({', '.join(map(str, self.parameters))})"
        return "\n".join([f"{head} nounwind {{", *self._slots, *self._body, ending, "}"])

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _branch(self, condition: Value, if_true: str, if_false: str, rarely: bool) -> None:
        hint = f", !prof {_UNLIKELY}" if rarely else ""
        self.do(f"br {condition}, label %{if_true}, label %{if_false}{hint}")


def module(*functions: Function) -> str:
    defined = {function.name for function in functions}
    declarations = {name: text for f in functions for name, text in f.declarations.items()}
    external = [text for name, text in declarations.items() if name not in defined]
    return "\n".join([*external, *map(str, functions)])


def _text(value: Index) -> str:
    return value.text if isinstance(value, Value) else str(value)
