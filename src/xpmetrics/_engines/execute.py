"""Runs a plan, stage by stage, on any engine."""

from collections.abc import Sequence

from xpmetrics._engines.base import Engine, Known, Output
from xpmetrics._engines.fused import FusedEngine, Launch
from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import Plan, Stage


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

        return autograd.execute(plan, batch, engine, output, known, run_stages)
    return run_stages(plan, batch, engine, output, known)[0]


def with_gradient(
    launch: Launch, plan: Plan, batch: Batch, engine: FusedEngine, output: Output
) -> Launch:
    """The launch of a plan with one stage, made differentiable."""
    from xpmetrics._engines.autograd import Differentiable

    known = {operand: batch.columns[operand] for operand in plan.stages[0].scan.operands}
    return Differentiable(plan, batch, engine, output, known, run_stages, launch)


def run_stages(
    plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known
) -> tuple[Array, Sequence[Array]]:
    """Return the scores and the stores of the last stage."""
    backend, known = batch.backend, dict(known)
    for stage in plan.stages[:-1]:
        scan, rows = stage.scan, {}
        if scan.scores or scan.stores:
            summaries = Output((len(scan.scores), *batch.frame.result_shape), backend.float)
            scores, stores = engine.run(scan, batch, known, summaries)
            known.update(
                {name: backend.row(scores, index) for index, name in enumerate(scan.scores)}
            )
            rows = dict(zip(scan.stores, stores, strict=True))
        if stage.steps:
            with backend.quietly():
                known.update(_run_steps(stage, plan.sampling.weight, batch, known, rows))
    return engine.run(plan.stages[-1].scan, batch, known, output)


def _run_steps(
    stage: Stage, weight: Expr, batch: Batch, known: Known, stored: dict[Expr, Array]
) -> Known:
    from xpmetrics._engines.order import run_steps

    values = dict(stored)
    for step in stage.steps:
        for arg in step.args:
            if arg not in values and arg.op != "constant":
                values[arg] = batch.as_rows(known[arg]) if arg.per_sample else known[arg]
    groups = None if batch.codes is None else (batch.codes, batch.frame.result_shape[0])
    disposable = stored.keys() - {weight}
    results = run_steps(batch.backend, stage.steps, values, stored.get(weight), groups, disposable)
    return {
        step: batch.from_rows(result) if step.per_sample else batch.backend.dense(result)
        for step, result in zip(stage.steps, results, strict=True)
    }
