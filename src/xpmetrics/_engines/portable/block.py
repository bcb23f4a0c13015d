"""The array calls of a scan over samples that fit in memory together, and of its scores."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from xpmetrics._engines.base import Output
from xpmetrics._engines.portable.arithmetic import Arithmetic
from xpmetrics._engines.portable.reducers import Grouped, Whole, rows_shape, summary_shape
from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.frame import Frame, Shape
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.scan import Scan

State = list[Any]  # a summary per statistic, or a number that holds for all results

# In float64, a pivot that is one of this many samples cancels too few digits to need a better one.
FEW_SAMPLES = 2**12


def gather(
    evaluate: Arithmetic, scan: Scan, frame: Frame, inputs: Sequence[Array]
) -> tuple[State, list[Array]]:
    """The state, and the stores as (outputs, samples). `inputs` are as for a bound scan."""
    program, shape = scan.program, rows_shape(frame)
    if not scan.reads_samples:
        return list(program.identity), []
    reducer = Grouped(evaluate, frame, inputs[-1]) if frame.n_groups else Whole(evaluate, frame)
    as_rows = functools.partial(_as_rows, evaluate.backend.xp, frame, shape)
    known = {}
    for name, column in zip(program.operands, inputs, strict=False):
        rows = reducer.arrange(evaluate.call(as_rows, column, shape=shape))
        known[name] = rows if name.boolean else evaluate.use("widen", rows)
    known |= {name: reducer.spread(a) for name, a in _givens(evaluate, scan, frame, inputs).items()}
    keep, weight = evaluate((program.keep, program.weight), known)
    if evaluate.differentiable:
        # Masking the terms is not enough: a NaN behind the mask would spoil the gradient.
        data = [name for name in known if not name.boolean]
        known |= {name: evaluate.apply("where", keep, known[name], 1.0) for name in data}
        weight = evaluate.apply("where", keep, weight, 0.0)  # a 0 deletes, so it has no slope
    known |= zip(program.constants, scan.constants, strict=True)
    known |= {program.keep: keep, program.weight: weight}

    slots = dict(zip(program.statistics, program.b, strict=True))
    pivots = [statistic for statistic in slots if statistic.op == "pivot"]
    terms = *(pivot.args[0] for pivot in pivots), *program.stores
    known |= zip(terms, evaluate(terms, known), strict=True)
    run = dict.fromkeys(slots)
    for pivot in pivots:
        term = evaluate.full(known[pivot.args[0]], shape)
        if evaluate.differentiable and pivot.args[0].args:
            # A compiler would fuse a product into its deviation, unrounded and so never 0.
            is_nan = evaluate.apply("not_equal", term, term)
            term = known[pivot.args[0]] = evaluate.apply("where", is_nan, math.nan, term)
        run[pivot] = _pivot(evaluate, reducer, term, keep, weight)
        known[slots[pivot]] = reducer.spread(run[pivot])
    brought = evaluate.each(tuple(program.increments.values()), known)
    for statistic, rows in zip(program.increments, brought, strict=True):
        run[statistic] = reducer.max(rows) if statistic.op == "max" else reducer.sum(rows)

    state = evaluate(program.close, dict(zip(program.b, run.values(), strict=True)))
    stores = (reducer.restore(evaluate.full(known[store], shape)) for store in program.stores)
    return state, [evaluate.reshaped(rows, (frame.outputs, frame.samples)) for rows in stores]


def scores(
    evaluate: Arithmetic,
    scan: Scan,
    frame: Frame,
    inputs: Sequence[Array],
    state: State,
    output: Output,
) -> Array:
    program, shape = scan.program, summary_shape(frame)
    if not program.scores:
        return None
    known = _givens(evaluate, scan, frame, inputs) | dict(zip(program.a, state, strict=True))
    known |= zip(program.constants, scan.constants, strict=True)
    stacked, *others = [evaluate.full(score, shape) for score in evaluate(program.scores, known)]
    if others:
        stacked = evaluate.use("stack", stacked, *others, shape=(len(program.scores), *shape))
    if min(frame.result_shape) > 1:
        stacked = evaluate.transposed(stacked)
    return rounded(evaluate, evaluate.reshaped(stacked, output.shape), output)


def rounded(evaluate: Arithmetic, array: Array, output: Output) -> Array:
    return array if output.dtype == evaluate.backend.float else evaluate.use("narrow", array)


def as_table(evaluate: Arithmetic, frame: Frame, summary: Any) -> Any:
    """A summary in a form that broadcasts to (groups, outputs)."""
    if type(summary) is float or not summary.shape:
        return summary
    if frame.outputs == 1:
        return evaluate.reshaped(summary, frame.result_shape)
    return evaluate.transposed(summary)


def _givens(
    evaluate: Arithmetic, scan: Scan, frame: Frame, inputs: Sequence[Array]
) -> dict[Expr, Array]:
    tables = zip(scan.program.givens, inputs[len(scan.operands) :], strict=False)
    if frame.outputs == 1:
        return {name: evaluate.reshaped(table, summary_shape(frame)) for name, table in tables}
    return {name: evaluate.transposed(table) for name, table in tables}


def _as_rows(xp: Any, frame: Frame, shape: Shape, column: Array) -> Array:
    if column.shape != frame.shape:
        column = xp.broadcast_to(column, frame.shape)
    if len(shape) == 1:
        return column if frame.shape == shape else xp.reshape(column, shape)
    if frame.axes[0] < len(frame.output_axes):
        column = xp.permute_dims(column, frame.output_axes + frame.axes)
    if shape[0] < shape[1]:  # libraries sum pairwise, and fast, only along memory
        column = xp.reshape(column, (-1,))
    return column if column.shape == shape else xp.reshape(column, shape)


def _pivot(
    evaluate: Arithmetic, reducer: Whole | Grouped, term: Array, keep: Any, weight: Any
) -> Array:
    """A first estimate of the mean, made from deviations from the heaviest sample."""
    apply, backend = evaluate.apply, evaluate.backend
    if evaluate.differentiable:
        term = evaluate.use("detach", term)
        weight = weight if type(weight) is float else evaluate.use("detach", weight)
    total = reducer.sum(weight)
    is_present = apply("less", 0.0, total)
    if keep is True:
        anchor = reducer.pick(term)
        if backend.float != backend.xp.float32 and term.shape[-1] <= FEW_SAMPLES:
            return anchor
    else:
        is_heaviest = apply("equal", weight, reducer.spread(reducer.max(weight)))
        heaviest = apply("where", apply("logical_and", keep, is_heaviest), term, -math.inf)
        anchor = apply("where", is_present, reducer.max(heaviest), 0.0)
    deviations = apply("where", keep, apply("subtract", term, reducer.spread(anchor)), 0.0)
    shift = reducer.sum(apply("multiply", deviations, weight))
    return apply("add", anchor, apply("divide", shift, apply("where", is_present, total, 1.0)))
