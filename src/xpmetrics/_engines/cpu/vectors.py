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

Known = dict[Expr, Value]


def element_type(dtype: str) -> str:
    return _FLOATS.get(dtype) or f"i{8 * ELEMENT_SIZES[dtype]}"


def _bits_of(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little")


class Vectors:
    """Emits code on `width` doubles at a time. Each lane is a stream of samples of its own.

    A condition is a *mask*, a word of equal bits. LLVM would pack `i1` flags to combine them.
    """

    def __init__(self, function: Function, width: int) -> None:
        self.function, self.width = function, width
        self.type, self._flags, self._words = map(self.of, ("double", "i1", "i64"))

    def of(self, element: str) -> str:
        return f"<{self.width} x {element}>"

    def type_of(self, expression: Expr) -> str:
        return self._words if expression.boolean else self.type

    def constant(self, value: float) -> Value:
        return Value(self.function, self.type, f"splat (double 0x{_bits_of(value):016X})")

    def splat(self, scalar: Value) -> Value:
        first = self.assemble([scalar])
        lanes = f"{self.of('i32')} zeroinitializer"
        return self.function.emit(
            first.type, f"shufflevector {first}, {first.type} poison, {lanes}"
        )

    def assemble(self, scalars: Sequence[Value]) -> Value:
        vector = Value(self.function, self.of(scalars[0].type), "poison")
        for lane, scalar in enumerate(scalars):
            vector = self.function.emit(
                vector.type, f"insertelement {vector}, {scalar}, i32 {lane}"
            )
        return vector

    def load_spaced(self, address: Value, element: str, size: int, spacing: int) -> Value:
        """Every `spacing`th element, picked from whole vectors that stay between the two ends."""
        width, last = self.width, (self.width - 1) * spacing
        picked = address.load(self.of(element))
        sources = [min(lane * spacing, width - 1) for lane in range(width)]
        for start in range(width, last + 1, width):
            start = min(start, last + 1 - width)
            for lane in range(-(-start // spacing), width):
                sources[lane] = width + min(lane * spacing - start, width - 1)
            piece = (address + start * size).load(picked.type)
            lanes = f"{self.of('i32')} <{', '.join(f'i32 {source}' for source in sources)}>"
            picked = self.function.emit(picked.type, f"shufflevector {picked}, {piece}, {lanes}")
            sources = list(range(width))
        return picked

    def lane(self, vector: Value, index: Index, element: str = "double") -> Value:
        return self.function.emit(element, f"extractelement {vector}, {self.function.value(index)}")

    def lanes_within(self, start: Value, stop: Value) -> Value:
        numbers = ", ".join(f"i64 {lane}" for lane in range(self.width))
        lanes = Value(self.function, self._words, f"<{numbers}>")
        above = self._compare("icmp sge", lanes, self.splat(start))
        return above & self._compare("icmp slt", lanes, self.splat(stop))

    def any_greater(self, a: Value, b: Value) -> Value:
        return self.any(self.operate("less", b, a))

    def any(self, mask: Value) -> Value:
        return self._as_flags(mask).cast("bitcast", f"i{self.width}").differs(0)

    def choose(self, mask: Value, if_true: Value, if_false: Value) -> Value:
        return self._as_flags(mask).choose(if_true, if_false)

    def _compare(self, instruction: str, a: Value, b: Value) -> Value:
        flags = self.function.emit(self._flags, f"{instruction} {a}, {b.text}")
        return flags.cast("sext", self._words)

    def _as_flags(self, mask: Value) -> Value:
        return self.function.emit(self._flags, f"icmp slt {mask}, zeroinitializer")

    def unsigned_at_most(self, words: Value, limit: Value) -> Value:
        return self.function.call(
            f"llvm.umin.v{self.width}i64", words.type, words, self.splat(limit)
        )

    def widen(self, raw: Value, dtype: str, boolean: bool) -> Value:
        """Stored elements as doubles, or as a mask."""
        if dtype == "bool":  # any byte but 0 is true
            mask = self._compare("icmp ne", raw.cast("zext", self._words), self._integers(0))
            return mask if boolean else self.choose(mask, self.constant(1), self.constant(0))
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
            return self._integers(-int(current.detail))
        return self.constant(current.detail)

    def operate(self, op: str, *args: Value) -> Value:
        function, first = self.function, args[0]
        if instruction := _INSTRUCTIONS.get(op):
            if instruction.startswith("fcmp"):
                return self._compare(instruction, *args)
            operands = ", ".join([str(first), *(arg.text for arg in args[1:])])
            return function.emit(first.type, f"{instruction} {operands}")
        if op in _INTRINSICS:
            return function.call(f"llvm.{_INTRINSICS[op]}.v{self.width}f64", self.type, *args)
        if op in EXPANSIONS:
            return self.evaluate([EXPANSIONS[op]], dict(zip((X, Y), args, strict=False)))[0]
        match op:
            case "where":
                return self.choose(*args)
            case "isnan":
                return self.operate("not_equal", first, first)
            case "logical_not":
                return first ^ self._integers(-1)
            case "maximum" | "minimum":  # a NaN on either side wins
                wins = self.operate("less", *(args[::-1] if op == "maximum" else args))
                return self.choose(self.operate("isnan", first), first, self.choose(wins, *args))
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
        return Value(self.function, self.of(element), f"splat ({element} {value})")
