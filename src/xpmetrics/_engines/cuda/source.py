"""The CUDA engine's table of operations: a program as C++ functions inside kernel.cu."""

import functools
import importlib.resources
import math
import struct
from collections.abc import Iterable, Mapping, Sequence

from xpmetrics._engines.cuda.geometry import BLOCK, Variant
from xpmetrics._plan.graph import Expr, interpret
from xpmetrics._plan.rules import RUN_LENGTH

# No contraction, so that a term has the same bits as on the other engines.
OPTIONS = ("--std=c++17", "--fmad=false")

_FORMS = {
    "add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}",
    "negative": "-{}", "abs": "fabs({})", "round": "rint({})", "where": "{} ? {} : {}",
    "less": "{} < {}", "less_equal": "{} <= {}", "equal": "{} == {}", "not_equal": "{} != {}",
    "isnan": "{0} != {0}", "logical_and": "{} && {}", "logical_or": "{} || {}",
    "logical_xor": "{} != {}", "logical_not": "!{}",
}  # fmt: skip
_TYPES = {
    "bool": "unsigned char", "int8": "signed char", "uint8": "unsigned char", "int16": "short",
    "uint16": "unsigned short", "int32": "int", "uint32": "unsigned", "int64": "long long",
    "uint64": "unsigned long long", "float16": "unsigned short", "bfloat16": "unsigned short",
    "float32": "float", "float64": "double",
}  # fmt: skip
_CONTEXT = "const Job& job, const Givens& givens"


def kernel_source(variant: Variant) -> str:
    program = variant.program
    sizes = {
        "BLOCK": BLOCK,
        "TILE": variant.tile,
        "RESIDENT_BLOCKS": variant.resident_blocks,
        "RUN_LENGTH": RUN_LENGTH,
        "ARRAYS": len(variant.dtypes),
        "GIVENS": len(program.givens),
        "CONSTANTS": len(program.constants),
        "FIELDS": len(program.statistics),
        "RESULT_AXES": variant.result_axes,
        "SAMPLE_AXES": variant.sample_axes,
        "GROUPED": variant.grouped,
        "WATCHES_WEIGHTS": program.watches_weights,
    }
    declarations = [f"constexpr int {name} = {int(size)};" for name, size in sizes.items()]
    declarations.append(f"typedef {_TYPES[variant.score_dtype]} Score;")
    source = _template().replace("// @SIZES", "\n".join(declarations))
    return source.replace("// @PROGRAM", "\n\n".join(_functions(variant)))


@functools.cache
def _template() -> str:
    return importlib.resources.files(__package__).joinpath("kernel.cu").read_text("utf-8")


def _functions(variant: Variant) -> Iterable[str]:
    program = variant.program
    types = [_TYPES[dtype] for dtype in variant.dtypes]
    operands, fields = range(len(program.operands)), len(program.statistics)
    known = _indexed(program.constants, "job.constants[{}]") | _indexed(
        program.givens, "givens.at[{}]"
    )
    known |= _indexed(program.a, "a.at[{}]") | _indexed(program.b, "b.at[{}]")
    for index, (name, dtype) in enumerate(zip(program.operands, variant.dtypes, strict=False)):
        known[name] = _widened(f"sample.x{index}", dtype, name.boolean)

    def state(values: Sequence[str]) -> str:
        return f"return State{{{{{', '.join(values[:fields])}}}}};"

    yield f"struct Sample {{ {' '.join(f'{types[i]} x{i};' for i in operands)} }};"
    loads = ", ".join(f"*(const {types[i]}*)place.at[{i}]" for i in operands)
    yield _function("Sample load(const Place& place)", [f"return Sample{{{loads}}};"])
    yield _function("State identity()", [state([_literal(value) for value in program.identity])])

    lines, (weight,) = _statements([program.weight], known)
    yield _function(
        f"double weight_of({_CONTEXT}, const Sample& sample)", [*lines, f"return {weight};"]
    )

    lines, values = _statements(program.begin, known)
    head = f"State begin({_CONTEXT}, const Sample& sample, const State& a, double& limit)"
    yield _function(head, [*lines, f"limit = {values[-1]};", state(values)])

    lines, values = _statements((*program.add, *program.stores), known)
    for index, value in enumerate(values[fields:], len(operands)):
        lines.append(
            f"*({types[index]}*)place.at[{index}] = {_narrowed(value, variant.dtypes[index])};"
        )
    head = f"State add({_CONTEXT}, const Sample& sample, const State& b, const Place& place)"
    yield _function(head, [*lines, state(values)])

    lines, values = _statements(program.close, known)
    yield _function("State close_run(const State& b)", [*lines, state(values)])
    lines, values = _statements(program.merge, known)
    yield _function("State merge(const State& a, const State& b)", [*lines, state(values)])

    lines, values = _statements(program.scores, known)
    for row, value in enumerate(values):
        lines.append(
            f"job.scores[{row} * job.results + result] = {_narrowed(value, variant.score_dtype)};"
        )
    if variant.absorbs:
        stored = _indexed((*program.a, *program.carries), "stored[{} * job.results]")
        merging, values = _statements(program.absorb, stored | _indexed(program.b, "a.at[{}]"))
        lines += ["{", "double* stored = (double*)job.arrays[ARRAYS + GIVENS] + result;", *merging]
        lines += [
            *(f"{row} = {value};" for row, value in zip(stored.values(), values, strict=True)),
            "}",
        ]
    yield _function(f"void finish({_CONTEXT}, const State& a, i64 result)", lines)


def _function(head: str, lines: Iterable[str]) -> str:
    return "\n  ".join([f"INLINE {head} {{", *lines]) + "\n}"


def _indexed(names: Sequence[Expr], form: str) -> dict[Expr, str]:
    return {name: form.format(index) for index, name in enumerate(names)}


def _statements(roots: Iterable[Expr], known: Mapping[Expr, str]) -> tuple[list[str], list[str]]:
    """Return the lines that compute `roots`, and the names that hold them."""
    lines: list[str] = []

    def assign(current: Expr, args: list[str]) -> str:
        if current.op == "constant":
            text = _literal(current.detail)
        elif current.op in _FORMS:
            text = _FORMS[current.op].format(*args)
        else:  # C's name is the array API's
            text = f"{current.op}({', '.join(args)})"
        lines.append(f"const {'bool' if current.boolean else 'double'} t{len(lines)} = {text};")
        return f"t{len(lines) - 1}"

    return lines, interpret(roots, known, assign)


def _literal(value: float) -> str:
    if math.isfinite(value):
        return repr(value)
    return f"__longlong_as_double({struct.unpack('q', struct.pack('d', value))[0]}LL)"


def _widened(stored: str, dtype: str, boolean: bool) -> str:
    if dtype == "bool":
        return f"({stored} != 0)" if boolean else f"({stored} ? 1.0 : 0.0)"
    return (
        f"from_{dtype}({stored})"
        if dtype in ("float16", "bfloat16", "float32")
        else f"(double){stored}"
    )


def _narrowed(value: str, dtype: str) -> str:
    return f"to_float32({value})" if dtype == "float32" else value
