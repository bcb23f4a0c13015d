"""How statistics take in samples and merge. Every engine runs these same expressions.

A *state* holds one value per statistic. A mean is kept as pivot + offset, with the pivot from the
data, so a constant column has a variance of exactly 0 and a large offset costs no digits.

A *run* is a state in the form that is cheap to add to: its offsets and comoments are plain sums
of deviations from a fixed pivot. `close` turns it into a state.
"""

import math
from collections.abc import Iterable, Mapping

from xpmetrics._plan.graph import WEIGHT, Expr, apply, constant, node, where

State = Mapping[Expr, Expr]

ADDITIVE = frozenset({"weight", "count", "sum", "comoment"})

# Closing a run cancels about log2(run weight / weight behind its pivot) bits. A run therefore
# ends after RUN_LENGTH samples, or before one that outweighs its pivot more than HEAVY times.
RUN_LENGTH = 512
HEAVY = 16.0


def complete(statistics: Iterable[Expr]) -> tuple[Expr, ...]:
    """Add the statistics that the given ones need in order to merge. The weight comes first."""
    needed = {WEIGHT: None}
    for statistic in statistics:
        if statistic.op in ("pivot", "offset", "comoment"):
            for side in statistic.args:
                for term in side.args if side.op == "difference" else (side,):
                    needed |= {node("pivot", (term,)): None, node("offset", (term,)): None}
        needed[statistic] = None
    return tuple(needed)


def identity(statistic: Expr) -> float:
    """The statistic of no samples."""
    return -math.inf if statistic.op == "max" else 0.0


def begin(total: State, weight: Expr) -> tuple[State, Expr]:
    """Open a run at a sample. Return it, still empty, and the heaviest weight it may take."""
    outweighs = weight > total[WEIGHT]
    run = {statistic: constant(identity(statistic)) for statistic in total}
    for term, pivot, offset in _centred(total):
        run[pivot] = where(outweighs, term, total[pivot] + total[offset])
    return run, HEAVY * where(outweighs, weight, total[WEIGHT])


def increments(run: State, keep: Expr, weight: Expr) -> State:
    """What one sample brings to each statistic but the pivots. A dropped sample may hold NaN."""

    def weighted(value: Expr) -> Expr:
        return value if weight.op == "constant" or weight is where(keep, 1, 0) else weight * value

    deviations = {term: where(keep, term - run[pivot], 0) for term, pivot, _ in _centred(run)}
    brought = {WEIGHT: weight}
    for statistic in run:
        match statistic.op, statistic.args:
            case "count", ():
                brought[statistic] = where(keep, 1, 0)
            case "sum", (term,):
                brought[statistic] = weighted(where(keep, term, 0))
            case "max", (term,):
                brought[statistic] = where(keep, term, -math.inf)
            case "offset", (term,):
                brought[statistic] = weighted(deviations[term])
            case "comoment", (left, right):
                brought[statistic] = weighted(_of(left, deviations)) * _of(right, deviations)
    return brought


def add(run: State, brought: State) -> State:
    added = dict(run)
    for statistic, value in brought.items():
        if statistic.op == "max":
            added[statistic] = apply("maximum", value, run[statistic])
        elif value.op == "multiply" and all(factor.per_sample for factor in value.args):
            added[statistic] = apply("fma", *value.args, run[statistic])
        else:
            added[statistic] = run[statistic] + value
    return added


def close(run: State) -> State:
    state, divisor = dict(run), _nonzero(run[WEIGHT])
    sums = {term: run[offset] for term, _, offset in _centred(run)}
    means = {term: total / divisor for term, total in sums.items()}
    for statistic in run:
        match statistic.op, statistic.args:
            case "offset", (term,):
                state[statistic] = means[term]
            case "comoment", (left, right):
                state[statistic] = run[statistic] - _of(left, sums) * _of(right, means)
    return state


def merge(a: State, b: State) -> State:
    """The state of the samples of both."""
    merged, gains = _combine(a, b)
    return merged | {statistic: a[statistic] + gain for statistic, gain in gains.items()}


def absorb(a: State, carries: State, b: State) -> tuple[State, State]:
    """Merge into a long-lived state, carrying what each addition rounds away into the next."""
    merged, gains = _combine(a, b)
    carried = {}
    for statistic, gain in gains.items():
        merged[statistic], carried[statistic] = _two_sum(a[statistic], gain + carries[statistic])
    for _, pivot, offset in _centred(a):
        merged[pivot], merged[offset] = _two_sum(merged[pivot], merged[offset])
    return merged, carried


def _combine(a: State, b: State) -> tuple[dict[Expr, Expr], dict[Expr, Expr]]:
    """Chan, Golub and LeVeque's update, based on the heavier side.

    Returns the merged pivots, offsets and maxima, and what each additive statistic of `a` gains.
    """
    swap = b[WEIGHT] > a[WEIGHT]
    light_share = where(swap, a[WEIGHT], b[WEIGHT]) / _nonzero(a[WEIGHT] + b[WEIGHT])
    pull = where(swap, -light_share, light_share)
    cross_weight = where(swap, b[WEIGHT], a[WEIGHT]) * light_share
    merged, gaps = {}, {}
    for term, pivot, offset in _centred(a):
        gaps[term] = (b[pivot] - a[pivot]) + (b[offset] - a[offset])
        merged[pivot] = where(swap, b[pivot], a[pivot])
        merged[offset] = where(swap, b[offset], a[offset]) + gaps[term] * pull
    gains = {statistic: b[statistic] for statistic in a if statistic.op in ADDITIVE}
    for statistic in a:
        match statistic.op, statistic.args:
            case "max", _:
                merged[statistic] = apply("maximum", a[statistic], b[statistic])
            case "comoment", (left, right):
                gains[statistic] += _of(left, gaps) * cross_weight * _of(right, gaps)
    return merged, gains


def _centred(state: State) -> list[tuple[Expr, Expr, Expr]]:
    """Each centred term with its two statistics."""
    return [(s.args[0], s, node("offset", s.args)) for s in state if s.op == "pivot"]


def _of(side: Expr, by_term: Mapping[Expr, Expr]) -> Expr:
    if side.op == "difference":
        return by_term[side.args[0]] - by_term[side.args[1]]
    return by_term[side]


def _nonzero(weight: Expr) -> Expr:
    return where(weight == 0, 1, weight)


def _two_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Knuth's sum and its exact rounding error, which is 0 where the sum is not finite."""
    total = a + b
    b_part = total - a
    return total, where(abs(total) < math.inf, (a - (total - b_part)) + (b - b_part), 0)
