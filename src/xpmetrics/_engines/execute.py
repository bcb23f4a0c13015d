"""Scores a batch by a plan, with gradients where they are needed."""

from collections.abc import Hashable, Sequence

from xpmetrics._cache import remember
from xpmetrics._engines.base import Engine, Known, Output
from xpmetrics._engines.fused import FusedEngine, Launch
from xpmetrics._engines.runner import Runner, make_runner
from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.plan import Plan

_runners: dict[Hashable, Runner] = {}


def execute(
    plan: Plan, batch: Batch, engine: Engine, output: Output, givens: Known | None = None
) -> Array:
    """Return the plan's scores. `givens` are summaries that come from outside the batch."""
    known = dict(batch.columns)
    if givens:
        # Kernels index a given as a dense table.
        known |= {name: batch.backend.dense(value) for name, value in givens.items()}
    if batch.backend.needs_gradient(*known.values()):
        from xpmetrics._engines import autograd

        return autograd.execute(plan, batch, engine, output, known)
    return run_stages(plan, batch, engine, output, known)[0]


def with_gradient(plan: Plan, batch: Batch, engine: FusedEngine, output: Output) -> Launch:
    """From a batch's columns, then its codes if any, to scores that carry gradients."""
    from xpmetrics._engines import autograd

    return autograd.prepare(plan, batch, engine, output, batch.columns)


def run_stages(
    plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known
) -> tuple[Array, Sequence[Array]]:
    """Return the scores and the stores of the last stage."""
    arrays = [*known.values()] if batch.codes is None else [*known.values(), batch.codes]
    describe = batch.backend.describe if isinstance(engine, FusedEngine) else type
    layout = *known, *map(describe, arrays)
    key = plan, batch.backend, batch.frame, engine, output, layout
    if (run := _runners.get(key)) is None:
        run = remember(_runners, key, make_runner(plan, batch, engine, output, known))
    return run(arrays)
