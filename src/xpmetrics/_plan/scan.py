"""One pass over the samples, in the form that an engine runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xpmetrics._cache import cached_property
from xpmetrics._plan import rules
from xpmetrics._plan.graph import (
    STATISTICS,
    WEIGHT,
    Expr,
    constant,
    is_flag,
    rebuilt,
    variable,
    walk,
)

_COSTS = {"variable": 0, "constant": 0, "divide": 8, "sqrt": 8, "pow": 80}
_COSTS |= dict.fromkeys(("log", "log1p", "exp", "expm1", "tanh", "atan2"), 40)


class Program:
    """What a pass computes, free of particular numbers, so that one kernel serves a sweep.

    The engine supplies `operands` per sample, `givens` per result and `constants` per call.
    The rules work on the states `a` and `b`, which hold one variable per statistic.
    """

    def __init__(
        self,
        operands: tuple[Expr, ...],
        givens: tuple[Expr, ...],
        constants: tuple[Expr, ...],
        keep: Expr,
        weight: Expr,
        statistics: tuple[Expr, ...],
        stores: tuple[Expr, ...],
        scores: tuple[Expr, ...],
    ) -> None:
        self.operands, self.givens, self.constants = operands, givens, constants
        self.keep, self.weight, self.statistics = keep, weight, statistics
        self.stores = stores  # values to write out for every sample
        self.scores = scores  # values to write out for every result, from the state `a`
        self.identity = tuple(map(rules.identity, statistics))
        self.a, self.b = _variables("a", len(statistics)), _variables("b", len(statistics))
        self._a = dict(zip(statistics, self.a, strict=True))
        self._b = dict(zip(statistics, self.b, strict=True))
        self._additive = [s for s in statistics if s.op in rules.ADDITIVE]
        self.carries = _variables("carry", len(self._additive))
        self.blank = (*self.identity, *[0.0] * len(self.carries))  # a running state of no samples

    @cached_property
    def has_pivots(self) -> bool:
        return any(statistic.op == "pivot" for statistic in self.statistics)

    @cached_property
    def watches_weights(self) -> bool:
        """Whether a heavy sample must end a run, since its pivots would lie too far away."""
        return self.weight.op != "constant" and self.has_pivots

    @cached_property
    def operations(self) -> int:
        """Roughly the work for one sample."""
        return sum(_COSTS.get(e.op, 1) for e in walk((*self.add, *self.stores)))

    @cached_property
    def begin(self) -> tuple[Expr, ...]:
        """An empty run for a sample that follows the state `a`, then its weight limit."""
        run, limit = rules.begin(self._a, self.weight)
        return (*self._listed(run), limit)

    @cached_property
    def increments(self) -> rules.State:
        """What a sample brings to the run `b`."""
        return rules.increments(self._b, self.keep, self.weight)

    @cached_property
    def add(self) -> tuple[Expr, ...]:
        """The run `b` after a sample."""
        return self._listed(rules.add(self._b, self.increments))

    @cached_property
    def close(self) -> tuple[Expr, ...]:
        """The run `b` as a state."""
        return self._listed(rules.close(self._b))

    @cached_property
    def merge(self) -> tuple[Expr, ...]:
        """The states `a` and `b` as one."""
        return self._listed(rules.merge(self._a, self._b))

    @cached_property
    def absorb(self) -> tuple[Expr, ...]:
        """A running state (the rows `a`, then `carries`) after it has taken in the state `b`."""
        carries = dict(zip(self._additive, self.carries, strict=True))
        merged, carried = rules.absorb(self._a, carries, self._b)
        return (*self._listed(merged), *(carried[s] for s in self._additive))

    def _listed(self, state: rules.State) -> tuple[Expr, ...]:
        return tuple(state[statistic] for statistic in self.statistics)


_shared_program = functools.lru_cache(maxsize=512)(Program)


class Sampling(NamedTuple):
    """Whether a sample counts, and its weight: 0 if it does not."""

    keep: Expr
    weight: Expr


@dataclass(frozen=True, eq=False)
class Scan:
    """A program, and the expressions of the plan that its variables stand for."""

    program: Program
    operands: tuple[Expr, ...]
    givens: tuple[Expr, ...]
    constants: tuple[float, ...]
    statistics: tuple[Expr, ...]
    stores: tuple[Expr, ...]
    scores: tuple[Expr, ...]
    reads_samples: bool


def make_scan(
    sampling: Sampling,
    statistics: Iterable[Expr],
    stores: Sequence[Expr],
    scores: Sequence[Expr],
    is_known: Callable[[Expr], bool],
) -> Scan:
    """Build the pass that gathers `statistics`, writes `stores` and finishes `scores`.

    `is_known` tells which expressions are at hand before it. With no statistics and no stores
    the pass reads no samples.
    """
    wanted = dict.fromkeys(statistics)
    gathered = rules.complete(wanted)
    terms = [*sampling, *stores, *(term for statistic in gathered for term in statistic.args)]
    reads = bool(wanted or stores)
    operands: dict[Expr, Expr] = {}
    givens: dict[Expr, Expr] = {}
    constants: list[float] = []

    def abstracted(roots: Sequence[Expr], ready: dict[Expr, Expr]) -> dict[Expr, Expr]:
        def argument(arg: Expr, literal: bool) -> Expr:
            if arg.op != "constant" or arg.boolean or literal:
                return ready[arg]
            # A slot for each use, not each value: numbers that happen to be equal change nothing.
            constants.append(arg.detail)
            return variable(("constant", len(constants) - 1))

        for current in walk(roots, lambda e: e in ready or is_known(e)):
            if current in ready:
                continue
            if is_known(current):
                table, kind = (operands, "operand") if current.per_sample else (givens, "given")
                name = (kind, len(table))
                made = variable(name, per_sample=current.per_sample, boolean=current.boolean)
                ready[current] = table.setdefault(current, made)
            else:
                args = (argument(arg, is_flag(current) or current in fixed) for arg in current.args)
                ready[current] = rebuilt(current, args)
        return ready

    fixed = set(walk(sampling))
    term_of = abstracted(terms, {}) if reads else {}
    slots = dict(zip(gathered, _variables("a", len(gathered)), strict=True)) if wanted else {}
    own = {s: slot for s, slot in slots.items() if s is WEIGHT or not is_known(s)}
    score_of = abstracted(scores, own)
    keep, weight = (term_of[part] for part in sampling) if reads else EVERY_SAMPLE
    program = _shared_program(
        tuple(operands.values()),
        tuple(givens.values()),
        _variables("constant", len(constants)),
        keep,
        weight,
        tuple(rebuilt(s, (term_of[term] for term in s.args)) for s in gathered),
        tuple(term_of[store] for store in stores),
        tuple(score_of[score] for score in scores),
    )
    return Scan(
        program,
        tuple(operands),
        tuple(givens),
        tuple(constants),
        gathered,
        tuple(stores),
        tuple(scores),
        reads,
    )


@functools.lru_cache(maxsize=256)
def gathering_scan(outputs: tuple[Expr, ...], sampling: Sampling, scored: bool) -> Scan:
    """For outputs of one pass: it gathers their statistics, to merge with those of others."""
    statistics = [e for e in walk(outputs) if e.op in STATISTICS]
    scores = outputs if scored else ()
    return make_scan(sampling, statistics, (), scores, lambda e: e.op == "variable")


@functools.lru_cache(maxsize=256)
def finishing_scan(outputs: tuple[Expr, ...]) -> Scan:
    """From merged statistics to the outputs."""
    return make_scan(EVERY_SAMPLE, (), (), outputs, lambda e: e.op in {"variable", *STATISTICS})


def _variables(kind: str, count: int) -> tuple[Expr, ...]:
    return tuple(variable((kind, index)) for index in range(count))


EVERY_SAMPLE = Sampling(keep=constant(1) != 0, weight=constant(1))
