"""Rewrites a request's formulas for resampling. It touches no data."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xpmetrics._plan.graph import (
    COUNT,
    STEPS,
    WEIGHT,
    Expr,
    constant,
    interpret,
    is_flag,
    rebuilt,
    variable,
    walk,
    where,
)
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.plan import SAMPLE_WEIGHT, Y_TRUE, Plan, make_plan, make_sampling
from xpmetrics._plan.scan import EVERY_SAMPLE, Sampling
from xpmetrics._request import Request

COPIES = variable("copies", per_sample=True)  # of a row in a resample

_cached = functools.lru_cache(maxsize=256)


class Formulas(NamedTuple):
    outputs: tuple[Expr, ...]
    sampling: Sampling


@_cached
def plan_of(formulas: Formulas) -> Plan:
    return make_plan(*formulas)


def columns_of(formulas: Formulas) -> tuple[Expr, ...]:
    parts = walk((*formulas.outputs, *formulas.sampling))
    return tuple(e for e in parts if e.op == "variable" and e.per_sample)


def count_steps(formulas: Formulas) -> int:
    return sum(e.op in STEPS for e in walk(formulas.outputs))


def second(column: Expr) -> Expr:
    """Stands for a column of the second prediction."""
    return variable(("second", column), per_sample=True)


@_cached
def formulas_of(request: Request, predictions: int, weighted: bool, masked: bool) -> Formulas:
    """The outputs of each prediction in turn, on the samples that both have."""
    outputs, data = request.outputs, list(request.data)
    if predictions == 2:
        names = {column: second(column) for column in data if column is not Y_TRUE}
        outputs += _substituted(outputs, names)
        data += names.values()
    omit = request.spec.nan_policy == "omit"
    return Formulas(outputs, make_sampling(data, weighted=weighted, masked=masked, omit=omit))


def with_copies(formulas: Formulas) -> Formulas:
    """Each row weighs as many times as `COPIES` says."""
    (outputs, sampling), xp = formulas, Namespace()
    # Unlike a weight, a copy adds to the number of samples.
    is_weighted = SAMPLE_WEIGHT in set(walk(sampling))
    outputs = _substituted(
        outputs, {COUNT: xp.round(xp.sum(1 / SAMPLE_WEIGHT)) if is_weighted else WEIGHT}
    )
    keep = COPIES > 0
    if sampling is not EVERY_SAMPLE:
        keep &= sampling.keep
    elif not count_steps(formulas):  # a step would take the integers themselves for its weights
        return Formulas(outputs, Sampling(keep, COPIES))
    weight = sampling.weight * COPIES if is_weighted else COPIES
    return Formulas(outputs, Sampling(keep, where(keep, weight, 0)))


@_cached
def lags_of(formulas: Formulas) -> tuple[Expr, ...]:
    return tuple(e for e in walk(formulas.outputs) if e.op == "previous")


@_cached
def with_stored(formulas: Formulas, terms: tuple[Expr, ...]) -> tuple[Formulas, tuple[Expr, ...]]:
    """The formulas that read these per-sample terms from columns, and the columns' names."""
    names = tuple(variable(("stored", term), per_sample=True) for term in terms)
    outputs = _substituted(formulas.outputs, dict(zip(terms, names, strict=True)))
    return formulas._replace(outputs=outputs), names


@_cached
def checks_of(formulas: Formulas) -> tuple[Expr, ...]:
    """The totals behind `xp.any` that are 0 in every resample if they are in the data."""
    parts, fixed = walk(formulas.outputs), _fixed_terms(formulas.outputs)
    totals = (e.args[1] for e in parts if e.op == "less" and e.args[1].op == "sum")
    return tuple(
        {total: None for total in totals if is_flag(*total.args) and total.args[0] in fixed}
    )


def without_checks(formulas: Formulas, checks: tuple[Expr, ...]) -> Formulas:
    outputs = _substituted(formulas.outputs, dict.fromkeys(checks, constant(0)))
    return formulas._replace(outputs=outputs)


def terms_worth_storing(formulas: Formulas, column_cost: int) -> tuple[Expr, ...]:
    """Terms that are the same in every resample, and cost more to compute than to read.

    `column_cost` is what reading a column costs, in the operations that a program counts.
    """
    fixed = _fixed_terms(formulas.outputs)
    users = (e for e in walk(formulas.outputs) if e not in fixed)
    terms = {arg: None for e in users for arg in e.args if arg in fixed and arg.per_sample}
    numbers = tuple(term for term in terms if term.args and not term.boolean)

    def cost(stored: tuple[Expr, ...]) -> int:
        rest, _ = with_stored(formulas, stored)
        return _operations(plan_of(rest)) + column_cost * len(columns_of(rest))

    costly = (t for t in numbers if _operations(make_plan([t], EVERY_SAMPLE)) > column_cost)
    return min((), tuple(costly), numbers, key=cost)


def _fixed_terms(outputs: Sequence[Expr]) -> set[Expr]:
    """The expressions that depend on their own row alone."""
    fixed: set[Expr] = set()
    for e in walk(outputs):
        # A "difference" is no value: it tells a comoment to centre each side on its own.
        is_elementwise = e.per_sample and e.op not in STEPS and e.op != "difference"
        if e.op == "constant" or (is_elementwise and fixed.issuperset(e.args)):
            fixed.add(e)
    return fixed


def _operations(plan: Plan) -> int:
    return sum(scan.program.operations for scan, _ in plan.stages if scan.reads_samples)


def _substituted(outputs: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    return tuple(interpret(outputs, replacements, rebuilt))
