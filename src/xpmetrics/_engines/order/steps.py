"""Hands each step to the column of its term, so that steps share their sorting."""

from collections.abc import Mapping, Sequence

from xpmetrics._engines.order.portable import Column
from xpmetrics._engines.order.segments import Groups, Segments
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Pairs

_PARTS = {None: 0, "low": 0, "high": 1} | {name: i for i, name in enumerate(Pairs._fields)}


def run_steps(
    backend: Backend,
    steps: Sequence[Expr],
    values: Mapping[Expr, Array],
    weights: Array | None,
    groups: tuple[Array, int] | None,
) -> list[Array]:
    """One result per step: (outputs, samples) or, for a summary, (groups, outputs).

    Terms and `weights` are (outputs, samples). A sample with no weight or a stray code is deleted.
    Where a kept sample or a weight is invalid, or a group is empty, the result is arbitrary. Call
    this within `backend.quietly()`.
    """
    size = values[steps[0].args[0]].shape[1]
    segments = Segments(backend, size) if groups is None else Groups(backend, *groups)
    terms = {term: None for step in steps for term in step.args if term.per_sample}
    columns = {term: Column(segments, values[term], weights) for term in terms}

    done: dict[tuple[str, int, int], Sequence[Array]] = {}
    results = []
    for step in steps:
        term, other = step.args[0], step.args[-1]
        if (key := (step.op, id(term), id(other))) not in done:
            column = columns[term]
            if step.op == "quantile":
                level = other.detail if other.op == "constant" else values[other].T
                done[key] = column.quantile(level)
            elif step.op == "pairs":
                done[key] = column.pairs(columns[other])
            else:
                done[key] = (getattr(column, step.op)(),)
        result = done[key][_PARTS[step.detail]]
        results.append(result if step.per_sample else backend.widen(result).T)
    return results
