"""Computes the samples' terms ahead, a strip of steps at a time, into buffers on the stack.

A logarithm is a chain of over a hundred cycles, and a processor cannot look far enough ahead to
overlap two. So long chains are cut into *phases*, each a loop of its own over the strip.
"""

import functools
from collections.abc import Callable, Sequence

from xpmetrics._engines.cpu.elementary import expanded
from xpmetrics._engines.cpu.ir import Value
from xpmetrics._engines.cpu.vectors import Known, Vectors
from xpmetrics._plan.graph import Expr, walk
from xpmetrics._plan.scan import Program

AtStep = Callable[[Value], Known]

STRIP = 128  # samples
PHASE_CYCLES = 25
_CYCLES = {"divide": 13, "sqrt": 20, "fma": 4, "multiply": 3, "add": 3, "subtract": 3}


@functools.lru_cache(maxsize=512)
def terms_of(program: Program) -> dict[Expr, Expr]:
    """All that the rules need to know of a sample, and the stores, each with its expansion."""
    roots = [*program.add, *program.begin]
    stateful = {*program.a, *program.b}
    terms = [*program.stores, *[program.weight] * program.watches_weights]
    for part in walk(roots):
        if stateful.intersection(part.args):
            stateful.add(part)
            terms += [arg for arg in part.args if arg.per_sample and arg not in stateful]
    return dict(zip(terms, expanded(terms), strict=True))


@functools.lru_cache(maxsize=512)
def phases_of(program: Program) -> dict[Expr, int]:
    """The phase of each per-sample part of the expanded terms."""
    parts = [part for part in walk(terms_of(program).values()) if part.per_sample]
    # Each part comes as late as it can, so that few values wait in buffers.
    remaining = dict.fromkeys(parts, 0)  # cycles from its result to the end
    for part in reversed(parts):
        for arg in part.args:
            if arg.per_sample:
                remaining[arg] = max(remaining[arg], remaining[part] + _CYCLES.get(part.op, 1))
    longest = max(remaining.values(), default=0) + 1
    count = round(longest / PHASE_CYCLES) if longest > 2 * PHASE_CYCLES else 1
    return {p: count - 1 - remaining[p] * count // longest if p.args else 0 for p in parts}


def has_long_chains(program: Program) -> bool:
    return any(phases_of(program).values())


def hoisted(program: Program, vectors: Vectors, known: Known) -> Known:
    """`known`, with all that the terms make of the constants and givens alone."""
    parts = [part for part in walk(terms_of(program).values()) if part.args and not part.per_sample]
    return known | dict(zip(parts, vectors.evaluate(parts, known), strict=True))


class Strip:
    def __init__(self, program: Program, vectors: Vectors) -> None:
        self._vectors, self._phases = vectors, phases_of(program)
        self._terms = terms_of(program)
        kept = [*self._terms.values()]
        for part, phase in self._phases.items():
            kept += [arg for arg in part.args if self._phases.get(arg, phase) < phase]
        self._buffers = {part: vectors.function.buffer(STRIP + 8) for part in dict.fromkeys(kept)}

    def fill(self, steps: Value, read: AtStep, invariants: AtStep) -> None:
        """`read` gives the operands of each step in turn."""
        vectors, phases = self._vectors, self._phases
        for phase in range(max(phases.values(), default=0) + 1):
            written = [part for part in self._buffers if phases[part] == phase]
            earlier = {part for part in self._buffers if phases[part] < phase}
            needed = [part for part in walk(written, earlier.__contains__) if part in earlier]
            with vectors.function.loop(0, steps) as step:
                sample = step * vectors.width
                known = self._load(needed, vectors, sample) if phase else read(step)
                values = vectors.evaluate(written, known | invariants(step))
                for part, value in zip(written, values, strict=True):
                    (self._buffers[part] + sample * 8).store(value)

    def terms(self, vectors: Vectors, sample: Value) -> Known:
        """Those of the strip's samples from `sample` on."""
        loaded = self._load([*self._terms.values()], vectors, sample)
        return {term: loaded[part] for term, part in self._terms.items()}

    def _load(self, parts: Sequence[Expr], vectors: Vectors, sample: Value) -> Known:
        return {
            part: (self._buffers[part] + sample * 8).load(vectors.type_of(part)) for part in parts
        }
