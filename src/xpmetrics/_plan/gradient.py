"""Differentiates a plan in reverse, which gives a plan that writes each sample's gradient.

A statistic weighs its samples, so the adjoint of a per-sample value is kept per unit of weight.
The weight comes in once, at the end.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from xpmetrics._plan import rules
from xpmetrics._plan.graph import (
    STATISTICS,
    STEPS,
    WEIGHT,
    Expr,
    Operand,
    apply,
    as_number,
    constant,
    interpret,
    node,
    rebuilt,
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
    if (lowered := base ** (exponent - 1)).op == "pow":
        lowered = result * (1 / base)  # a tenth of the work
    slopes = exponent * lowered, result * apply("log", base)
    return [where(flat, 0, slope) for slope in slopes]


# From a result and its arguments to its slope in each argument.
_SLOPES: dict[str, Callable[..., Sequence[Operand]]] = {
    "add": lambda r, a, b: (1, 1),
    "subtract": lambda r, a, b: (1, -1),
    "difference": lambda r, a, b: (1, -1),
    "negative": lambda r, x: (-1,),
    "multiply": lambda r, a, b: (b, a),
    "divide": lambda r, a, b: (1 / b, -r * (1 / b)),
    "abs": lambda r, x: (Namespace().sign(x),),
    "sqrt": lambda r, x: (_over(0.5, r),),
    "pow": _power_slopes,
    "exp": lambda r, x: (r,),
    "expm1": lambda r, x: (r + 1,),
    "log": lambda r, x: (1 / x,),
    "log1p": lambda r, x: (1 / (1 + x),),
    "tanh": lambda r, x: (1 - r * r,),
    "atan2": lambda r, a, b: (b * _over(1, a * a + b * b), -a * _over(1, a * a + b * b)),
}
_CHOICES = frozenset({"where", "maximum", "minimum", "max", "quantile"})
_WEIGHED = frozenset({"weight", "sum", "offset", "comoment", "rank", "pairs", "mean_difference"})
_RULED = frozenset({*_SLOPES, *_CHOICES, *_WEIGHED - STEPS})
# A pivot is any value near the mean: its offset makes up for wherever it moves.
_FLAT = frozenset(
    {"constant", "count", "pivot", "floor", "ceil", "trunc", "round", "rank", "pairs"}
)


class Gradient(NamedTuple):
    saved: tuple[Expr, ...]  # summaries that the forward pass can finish beside its scores
    plan: Plan  # reads those as `saved(index)`, and stores the gradient in each column


def upstream(index: int) -> Expr:
    """The gradient that arrives at a plan's score, for each result."""
    return variable(("upstream", index))


def saved(index: int) -> Expr:
    return variable(("saved", index))


class _Share(NamedTuple):
    """Part of an adjoint. It is 0 unless all `conditions` hold.

    A branch that was not taken, or a score that is not used, may have NaN slopes. Selecting 0 once,
    as late as can be, costs less than guarding every product.
    """

    value: Expr
    conditions: tuple[Expr, ...] = ()
    pending: tuple[Expr, ...] = ()  # the conditions that `value` may not yet obey

    def times(self, slope: Operand) -> "_Share":
        factor = as_number(slope)
        if factor is constant(1):
            return self
        is_finite = factor.op == "constant" and abs(factor.detail) < float("inf")
        pending = self.pending if is_finite else self.conditions
        return _Share(self.value * factor, self.conditions, pending)

    def only_if(self, condition: Expr) -> "_Share":
        if condition in set(self.conditions):
            return self
        return _Share(self.value, (*self.conditions, condition), (*self.pending, condition))

    def settled(self, apart_from: Iterable[Expr] = ()) -> Expr:
        later = set(apart_from)
        due = [condition for condition in self.pending if condition not in later]
        return where(functools.reduce(operator.and_, due), self.value, 0) if due else self.value


@functools.lru_cache(maxsize=256)
def differentiate(plan: Plan, columns: tuple[Expr, ...]) -> Gradient | None:
    """The gradient in each of `columns`, or None if a rule is missing."""
    scores = plan.stages[-1].scan.scores
    # One upstream gradient can come in last, which leaves the forward pass more to finish.
    is_single = len(scores) == 1
    seeds = [constant(1)] if is_single else [*map(upstream, range(len(scores)))]
    if not all(c.per_sample for c in columns) or not (found := _adjoints(scores, seeds, columns)):
        return None
    keep, weight = plan.sampling
    gradients = []
    for column, share in zip(columns, found, strict=True):
        if is_single:
            share = share.times(upstream(0)).only_if(upstream(0) != 0)
        if column is not SAMPLE_WEIGHT:
            share = share.times(weight)
        gradient = where(keep, share.settled(), 0)
        if not gradient.per_sample:  # the same for all samples, but written for each
            gradient = where(apply("isnan", column), gradient, gradient)
        gradients.append(gradient)

    summaries = _known_summaries(scores, gradients)
    names = {summary: saved(index) for index, summary in enumerate(summaries)}
    backward = make_plan(interpret(gradients, names, rebuilt), plan.sampling)
    return None if any(steps for _, steps in backward.stages) else Gradient(summaries, backward)


def _adjoints(
    scores: Sequence[Expr], seeds: Sequence[Expr], columns: Sequence[Expr]
) -> list[_Share] | None:
    parts, moving = walk(scores), set(columns)
    for part in parts:
        weighs = part.op in _WEIGHED and SAMPLE_WEIGHT in moving
        if weighs or (moving.intersection(part.args) and not (part.boolean or part.op in _FLAT)):
            moving.add(part)

    received: dict[Expr, list[_Share]] = {part: [] for part in (*parts, *columns, SAMPLE_WEIGHT)}
    for score, seed in zip(scores, seeds, strict=True):
        received[score].append(_Share(seed))
    for part in reversed(parts):
        if part not in moving or not received[part] or part.op == "variable":
            continue
        if part.op not in _RULED:
            return None
        adjoint = _total(received[part])
        if not part.per_sample:
            adjoint = _Share(value := adjoint.settled(), (value != 0,))
        for target, share in _shares(part, adjoint):
            if target in moving:
                is_spread = part.per_sample and not target.per_sample
                received[target].append(_Share(_summed(share.settled())) if is_spread else share)
    return [_total(received[column] or [_Share(constant(0))]) for column in columns]


def _total(shares: Sequence[_Share]) -> _Share:
    alike: dict[frozenset[Expr], _Share] = {}
    for share in shares:
        if other := alike.get(key := frozenset(share.conditions)):
            pending = tuple(dict.fromkeys(other.pending + share.pending))
            share = _Share(other.value + share.value, share.conditions, pending)
        alike[key] = share
    shared = frozenset.intersection(*alike)
    common = tuple(condition for condition in shares[0].conditions if condition in shared)
    pending = tuple({c: None for share in shares for c in share.pending if c in shared})
    value = functools.reduce(operator.add, (share.settled(common) for share in alike.values()))
    return _Share(value, common if shared in alike else (*common, value != 0), pending)


def _shares(part: Expr, adjoint: _Share) -> Iterator[tuple[Expr, _Share]]:
    """What `part` hands on to each value that it depends on."""
    match part.op, part.args:
        case "where", (condition, if_true, if_false):
            yield if_true, adjoint.only_if(condition)
            yield if_false, adjoint.only_if(~condition)
        case "maximum" | "minimum", (a, b):
            if "constant" not in (a.op, b.op):  # a tie is shared, unless one side is a fixed bound
                adjoint = adjoint._replace(value=adjoint.value * where(a == b, 0.5, 1))
            for own, other in ((a, b), (b, a)):
                yield own, adjoint.only_if(~(own < other if part.op == "maximum" else other < own))
        case "max" | "quantile", (term, *_):
            reaches = (term == part) | apply("isnan", term)  # ties share the gradient
            yield term, adjoint.times(1 / _summed(as_number(reaches))).only_if(reaches)
        case _:
            for target, slope in _slopes(part):
                yield target, adjoint.times(slope)


def _slopes(part: Expr) -> Sequence[tuple[Expr, Operand]]:
    match part.op, part.args:
        case "weight", _:
            return [(SAMPLE_WEIGHT, 1)]
        case "sum", (term,):
            return [(term, 1), (SAMPLE_WEIGHT, term)]
        case "offset", (term,):
            return [(term, 1 / WEIGHT), (SAMPLE_WEIGHT, _deviation(term) * (1 / WEIGHT))]
        case "comoment", (left, right):
            a, b = _deviation(left), _deviation(right)
            return [(left, b), (right, a), (SAMPLE_WEIGHT, a * b)]
    return list(zip(part.args, _SLOPES[part.op](part, *part.args), strict=True))


def _known_summaries(scores: Sequence[Expr], gradients: Sequence[Expr]) -> tuple[Expr, ...]:
    """The largest parts of `gradients` that follow from the summaries behind `scores`."""
    summaries = [e for e in walk(scores) if not e.per_sample]
    known = {*summaries, *rules.complete(e for e in summaries if e.op in STATISTICS)}
    for e in walk(gradients, known.__contains__):
        is_arithmetic = not (e.per_sample or e.op in STATISTICS or e.op == "variable")
        if is_arithmetic and known.issuperset(e.args):
            known.add(e)

    def is_saved(e: Expr) -> bool:
        return e in known and not e.boolean and e.op != "constant"

    return tuple(filter(is_saved, walk(gradients, is_saved)))


def _deviation(term: Expr) -> Expr:
    if term.op == "difference":
        return _deviation(term.args[0]) - _deviation(term.args[1])
    return (term - node("pivot", (term,))) - node("offset", (term,))


def _summed(share: Expr) -> Expr:
    return node("sum", (share,)) if share.per_sample else share * WEIGHT
