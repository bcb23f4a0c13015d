"""Differentiates a plan in reverse, which gives a plan that writes each sample's gradient.

A statistic weighs its samples, so the adjoint of a per-sample value is kept per unit of weight.
The weight comes in once, at the end.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from xpmetrics._plan.graph import (
    STEPS,
    WEIGHT,
    Expr,
    Operand,
    apply,
    as_number,
    node,
    variable,
    walk,
    where,
)
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.plan import SAMPLE_WEIGHT, Plan, make_plan


def _over(numerator: Operand, denominator: Expr) -> Expr:
    """0 where the slope would be infinite, or a perfect fit would give NaN gradients."""
    return where(denominator == 0, 0, numerator / denominator)


def _power_slopes(result: Expr, base: Expr, exponent: Expr) -> Sequence[Operand]:
    flat = (base == 0) & (exponent > 0)
    slopes = exponent * base ** (exponent - 1), result * apply("log", base)
    return [where(flat, 0, slope) for slope in slopes]


def _choice_slopes(a: Expr, b: Expr, first_wins: Expr) -> Sequence[Operand]:
    """A tie is shared, unless one side is a fixed bound."""
    tie = 0.0 if a.op == "constant" else 1.0 if b.op == "constant" else 0.5
    share = where(a == b, tie, first_wins)
    return share, 1 - share


# From a result and its arguments to its slope in each argument.
_SLOPES: dict[str, Callable[..., Sequence[Operand]]] = {
    "add": lambda r, a, b: (1, 1),
    "subtract": lambda r, a, b: (1, -1),
    "difference": lambda r, a, b: (1, -1),
    "negative": lambda r, x: (-1,),
    "multiply": lambda r, a, b: (b, a),
    "divide": lambda r, a, b: (1 / b, -r / b),
    "abs": lambda r, x: (Namespace().sign(x),),
    "sqrt": lambda r, x: (_over(0.5, r),),
    "pow": _power_slopes,
    "exp": lambda r, x: (r,),
    "expm1": lambda r, x: (r + 1,),
    "log": lambda r, x: (1 / x,),
    "log1p": lambda r, x: (1 / (1 + x),),
    "tanh": lambda r, x: (1 - r * r,),
    "atan2": lambda r, a, b: (_over(b, a * a + b * b), _over(-a, a * a + b * b)),
    "maximum": lambda r, a, b: _choice_slopes(a, b, a > b),
    "minimum": lambda r, a, b: _choice_slopes(a, b, a < b),
}
_STATISTICS = frozenset({"weight", "sum", "offset", "comoment"})
# A pivot is any value near the mean: its offset makes up for wherever it moves.
_FLAT = frozenset({"constant", "count", "pivot", "floor", "ceil", "trunc", "round"})


def upstream(index: int) -> Expr:
    """The gradient that arrives at a plan's score, for each result."""
    return variable(("upstream", index))


@functools.lru_cache(maxsize=256)
def gradient_plan(plan: Plan, columns: tuple[Expr, ...]) -> Plan | None:
    """A plan that stores the gradient in each of `columns`, or None if a rule is missing."""
    scores = plan.stages[-1].scan.scores
    parts = walk(scores)
    if any(part.op in STEPS for part in parts) or not all(c.per_sample for c in columns):
        return None
    moving = set(columns)
    for part in parts:
        weighs = part.op in _STATISTICS and SAMPLE_WEIGHT in moving
        if not (part.boolean or part.op in _FLAT) and (weighs or moving.intersection(part.args)):
            moving.add(part)

    adjoints: dict[Expr, Expr] = {}

    def receive(target: Expr, share: Expr) -> None:
        if target in moving:
            adjoints[target] = adjoints[target] + share if target in adjoints else share

    for index, score in enumerate(scores):
        receive(score, upstream(index))
    for part in reversed(parts):
        if part not in adjoints or part.op == "variable":
            continue
        if part.op not in (*_SLOPES, *_STATISTICS, "max", "where"):
            return None
        for target, share in _shares(part, adjoints[part]):
            receive(target, _summed(share) if part.per_sample and not target.per_sample else share)

    keep, weight = plan.sampling
    gradients = []
    for column in columns:
        gradient = adjoints.get(column, as_number(0))
        gradient = where(keep, gradient if column is SAMPLE_WEIGHT else weight * gradient, 0)
        if not gradient.per_sample:  # the same for all samples, but written for each
            gradient = where(apply("isnan", column), gradient, gradient)
        gradients.append(gradient)
    return make_plan(gradients, plan.sampling)


def _shares(part: Expr, adjoint: Expr) -> Iterator[tuple[Expr, Expr]]:
    """What `part` hands on to each value that it depends on."""
    if part.op == "where":
        condition, if_true, if_false = part.args
        yield if_true, where(condition, adjoint, 0)
        yield if_false, where(condition, 0, adjoint)
        return
    for target, slope in _slopes(part):
        if isinstance(slope, Expr):
            # A branch that was not taken, or a score that is not used, may have NaN slopes.
            yield target, where(adjoint == 0, 0, adjoint * slope)
        else:
            yield target, adjoint if slope == 1 else adjoint * slope


def _slopes(part: Expr) -> Sequence[tuple[Expr, Operand]]:
    match part.op, part.args:
        case "weight", _:
            return [(SAMPLE_WEIGHT, 1)]
        case "sum", (term,):
            return [(term, 1), (SAMPLE_WEIGHT, term)]
        case "offset", (term,):
            return [(term, 1 / WEIGHT), (SAMPLE_WEIGHT, _deviation(term) / WEIGHT)]
        case "max", (term,):
            reaches = as_number(term == part)  # ties share the gradient
            return [(term, reaches / _summed(reaches))]
        case "comoment", (left, right):
            a, b = _deviation(left), _deviation(right)
            return [(left, b), (right, a), (SAMPLE_WEIGHT, a * b)]
    return list(zip(part.args, _SLOPES[part.op](part, *part.args), strict=True))


def _deviation(term: Expr) -> Expr:
    if term.op == "difference":
        return _deviation(term.args[0]) - _deviation(term.args[1])
    return (term - node("pivot", (term,))) - node("offset", (term,))


def _summed(share: Expr) -> Expr:
    return node("sum", (share,)) if share.per_sample else share * WEIGHT
