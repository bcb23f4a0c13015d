"""The CPU engine's table of operations: expressions and loads as LLVM vector code."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence

from xpmetrics._engines.cpu.elementary import EXPANSIONS, X, Y
from xpmetrics._engines.cpu.ir import Function, Index, Value
from xpmetrics._inputs.backends.base import ELEMENT_SIZES
from xpmetrics._plan.graph import Expr, interpret

_INSTRUCTIONS = {
    "add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg",
    "less": "fcmp olt", "less_equal": "fcmp ole", "equal": "fcmp oeq", "not_equal": "fcmp une",
    "logical_and": "and", "logical_or": "or", "logical_xor": "xor",
}  # fmt: skip
_INTRINSICS = {
    "abs": "fabs", "sqrt": "sqrt", "fma": "fmuladd", "copysign": "copysign",
    "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint",
}  # fmt: skip
_FLOATS = {"float16": "half", "float32": "float", "float64": "double"}


def element_type(dtype: str) -> str:
    return _FLOATS.get(dtype) or f"i{8 * ELEMENT_SIZES[dtype]}"


def _bits_of(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little")


class Vectors:
    """Emits code on `width` doubles at a time. Each lane is a stream of samples of its own."""

    def __init__(self, function: Function, width: int) -> None:
        self._function, self.width = function, width
        self.type, self._flags, self._words = map(self.of, ("double", "i1", "i64"))

    def of(self, element: str) -> str:
        return f"<{self.width} x {element}>"

    def constant(self, value: float) -> Value:
        return Value(self._function, self.type, f"splat (double 0x{_bits_of(value):016X})")

    def splat(self, scalar: Value) -> Value:
        first = self.assemble([scalar])
        lanes = f"{self.of('i32')} zeroinitializer"
        return self._function.emit(
            first.type, f"shufflevector {first}, {first.type} poison, {lanes}"
        )

    def assemble(self, scalars: Sequence[Value]) -> Value:
        vector = Value(self._function, self.of(scalars[0].type), "poison")
        for lane, scalar in enumerate(scalars):
            vector = self._function.emit(
                vector.type, f"insertelement {vector}, {scalar}, i32 {lane}"
            )
        return vector

    def lane(self, vector: Value, index: Index, element: str = "double") -> Value:
        return self._function.emit(
            element, f"extractelement {vector}, {self._function.value(index)}"
        )

    def lanes_within(self, start: Value, stop: Value) -> Value:
        numbers = ", ".join(f"i64 {lane}" for lane in range(self.width))
        lanes = f"{self._words} <{numbers}>"
        above = self._function.emit(self._flags, f"icmp sge {lanes}, {self.splat(start).text}")
        return above & self._function.emit(
            self._flags, f"icmp slt {lanes}, {self.splat(stop).text}"
        )

    def any_greater(self, a: Value, b: Value) -> Value:
        return self.operate("less", b, a).cast("bitcast", f"i{self.width}").differs(0)

    def widen(self, raw: Value, dtype: str, boolean: bool) -> Value:
        """Stored elements as doubles, or as flags."""
        if dtype == "bool":  # any byte but 0 is true
            flags = self._function.emit(self._flags, f"icmp ne {raw}, zeroinitializer")
            return flags if boolean else flags.choose(self.constant(1), self.constant(0))
        if dtype == "bfloat16":  # the upper half of a float32
            upper = raw.cast("zext", self.of("i32"))
            raw = (upper << self._integers(16, "i32")).cast("bitcast", self.of("float"))
        elif dtype not in _FLOATS:
            return raw.cast("uitofp" if dtype.startswith("u") else "sitofp", self.type)
        return raw if dtype == "float64" else raw.cast("fpext", self.type)

    def narrow(self, value: Value, dtype: str) -> Value:
        return value if dtype == "float64" else value.cast("fptrunc", self.of(_FLOATS[dtype]))

    def evaluate(self, roots: Iterable[Expr], known: Mapping[Expr, Value]) -> list[Value]:
        return interpret(roots, known, self._visit)

    def _visit(self, current: Expr, args: list[Value]) -> Value:
        if current.op != "constant":
            return self.operate(current.op, *args)
        if current.boolean:
            return self._integers(int(current.detail), "i1")
        return self.constant(current.detail)

    def operate(self, op: str, *args: Value) -> Value:
        function, first = self._function, args[0]
        if instruction := _INSTRUCTIONS.get(op):
            operands = ", ".join([str(first), *(arg.text for arg in args[1:])])
            result = self._flags if instruction.startswith("fcmp") else first.type
            return function.emit(result, f"{instruction} {operands}")
        if op in _INTRINSICS:
            return function.call(f"llvm.{_INTRINSICS[op]}.v{self.width}f64", self.type, *args)
        if op in EXPANSIONS:
            return self.evaluate([EXPANSIONS[op]], dict(zip((X, Y), args, strict=False)))[0]
        match op:
            case "where":
                return first.choose(args[1], args[2])
            case "isnan":
                return self.operate("not_equal", first, first)
            case "logical_not":
                return first ^ self._integers(1, "i1")
            case "maximum" | "minimum":  # a NaN on either side wins
                wins = self.operate("less", *(args[::-1] if op == "maximum" else args))
                return self.operate("isnan", first).choose(first, wins.choose(*args))
            case "exponent" | "significand" | "power_of_two":
                return self._from_bits(op, first)
        lanes = (function.call(op, "double", self.lane(first, lane)) for lane in range(self.width))
        return self.assemble(list(lanes))

    def _from_bits(self, op: str, x: Value) -> Value:
        """x = significand * 2**exponent, with the significand from sqrt(1/2) to sqrt(2)."""
        whole = 2.0**52  # from here up, the low bits of a double count in ones
        if op == "power_of_two":
            biased = self.operate("add", x, self.constant(whole + 1023))
            return (biased.cast("bitcast", self._words) << self._integers(52)).cast(
                "bitcast", self.type
            )
        lowest = _bits_of(math.sqrt(0.5))
        shifted = x.cast("bitcast", self._words) + self._integers(_bits_of(1) - lowest)
        if op == "significand":
            bits = (shifted & self._integers(2**52 - 1)) + self._integers(lowest)
            return bits.cast("bitcast", self.type)
        bits = (shifted >> self._integers(52)) | self._integers(_bits_of(whole))
        return self.operate(
            "subtract", bits.cast("bitcast", self.type), self.constant(whole + 1023)
        )

    def _integers(self, value: int, element: str = "i64") -> Value:
        return Value(self._function, self.of(element), f"splat ({element} {value})")
