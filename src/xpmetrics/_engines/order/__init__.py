"""The steps that need all samples at once: quantiles, ranks, pairs and lags."""

from collections.abc import Container, Mapping, Sequence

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
    disposable: Container[Expr],
) -> list[Array]:
    """One result per step: (outputs, samples) or, for a summary, (groups, outputs)."""
    size = values[steps[0].args[0]].shape[1]
    with backend.quietly():
        segments = Segments(backend, size) if groups is None else Groups(backend, *groups)
        weights = None if weights is None else backend.widen(weights)
        terms = {arg for step in steps for arg in step.args if arg.per_sample}
        columns = {term: Column(segments, values[term], weights) for term in terms}
        done: dict[object, Sequence[Array]] = {}
        results = []
        for step in steps:
            key = (step.op, *map(id, step.args))
            if key not in done:
                column, other = columns[step.args[0]], step.args[-1]
                if step.op == "quantile":
                    done[key] = column.quantile(
                        other.detail if other.op == "constant" else values[other].T
                    )
                elif step.op == "pairs":
                    done[key] = column.pairs(columns[other])
                else:
                    done[key] = (getattr(column, step.op)(),)
            result = done[key][_PARTS[step.detail]]
            results.append(result if step.per_sample else backend.widen(result).T)
        return results
