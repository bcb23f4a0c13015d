"""Hands each step to the column of its term, so that steps share their sorting."""

import functools
from collections.abc import Container, Mapping, Sequence

import numpy

from xpmetrics._engines.order.portable import Column
from xpmetrics._engines.order.segments import Groups, Segments
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Pairs
from xpmetrics._threads import run_together, thread_limit

_PARTS = {None: 0, "low": 0, "high": 1} | {name: i for i, name in enumerate(Pairs._fields)}
_LARGE_GROUP = 512  # samples on average, which outweigh a turn of a Python loop
_BLIND_TO_ORDER = ("quantile", "mean_difference")


def run_steps(
    backend: Backend,
    steps: Sequence[Expr],
    values: Mapping[Expr, Array],
    weights: Array | None,
    groups: tuple[Array, int] | None,
    disposable: Container[Expr],
    on_host: bool = False,
) -> list[Array]:
    """One result per step: (outputs, samples) or, for a summary, (groups, outputs).

    Terms and `weights` are (outputs, samples). Only `disposable` terms may be overwritten. A
    sample with no weight or a stray code is deleted. Where a kept sample or a weight is invalid,
    or a group is empty, the result is arbitrary. Call this within `backend.quietly()`. With
    `on_host`, the arrays are NumPy's and the CPU engine's compiled loops may serve.
    """
    size = values[steps[0].args[0]].shape[1]
    if on_host and groups and size >= _LARGE_GROUP * groups[1]:
        return _group_by_group(steps, values, weights, *groups)
    segments = Segments(backend, size) if groups is None else Groups(backend, *groups)
    kind = _host_column() if on_host and groups is None else Column
    columns: dict[Expr, Column] = {}
    for step in steps:
        for term in step.args:
            if term.per_sample:
                if term not in columns:
                    columns[term] = kind(segments, values[term], weights)
                    columns[term].disposable = term in disposable
                columns[term].disposable &= step.op in _BLIND_TO_ORDER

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


def _group_by_group(
    steps: Sequence[Expr],
    values: Mapping[Expr, Array],
    weights: Array | None,
    codes: Array,
    count: int,
) -> list[Array]:
    """Large groups in host memory, each as an ungrouped column that sorts within the cache."""
    keys = Groups(NUMPY, codes, count).codes[0]
    sizes = numpy.bincount(keys, minlength=count)[:count]
    members = numpy.split(numpy.argsort(keys, stable=True), numpy.cumsum(sizes))
    outputs = len(values[steps[0].args[0]])
    results = [
        numpy.zeros((outputs, len(codes)) if s.per_sample else (count, outputs)) for s in steps
    ]

    def run(groups: Array) -> None:
        for group in groups:
            rows = members[group]
            own = {e: a[:, rows] if e.per_sample else a[group, None] for e, a in values.items()}
            own_weights = None if weights is None else weights[:, rows]
            with NUMPY.quietly():
                found = run_steps(NUMPY, steps, own, own_weights, None, (), on_host=True)
            for step, result, part in zip(steps, results, found, strict=True):
                result[(slice(None), rows) if step.per_sample else group] = part

    shares = numpy.array_split(numpy.flatnonzero(sizes), thread_limit())
    run_together([functools.partial(run, share) for share in shares])
    return results


@functools.cache
def _host_column() -> type[Column]:
    from xpmetrics._engines.order.host import HostColumn  # needs llvmlite

    return HostColumn
