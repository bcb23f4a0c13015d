"""Plans whose only steps lag whole columns. The lag of a long column is a view, one row back."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy

from xpmetrics._engines.base import Bound, Engine, Known, Output
from xpmetrics._engines.fused import FusedEngine
from xpmetrics._engines.recipe import picker
from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.graph import Expr, interpret, rebuilt, variable
from xpmetrics._plan.plan import Plan, make_plan
from xpmetrics._plan.scan import EVERY_SAMPLE, Scan, finishing_scan, gathering_scan

_WORTHWHILE = 2**14  # values, from which copying the lags takes longer than a second launch
_HEAD = 256  # rows, enough to be read by the kernel that reads the others


class _Scans(NamedTuple):
    lags: dict[Expr, Expr]  # the variable that stands for each lag, and its column
    gather: Scan
    finish: Scan


def bind_lagged(
    plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known
) -> Bound | None:
    """A runner for NumPy arrays, if views will do.

    The first row has none before it, so a head with copied lags and the tail merge like batches.
    """
    frame, scans = batch.frame, _scans(plan)
    is_plain = batch.codes is None and len(frame.axes) == 1 and frame.samples > 1
    if not (scans and is_plain and math.prod(frame.shape) >= _WORTHWHILE):
        return None
    assert isinstance(engine, FusedEngine)
    (axis,), (lags, gather, finish) = frame.axes, scans
    cut = _HEAD if frame.samples >= 16 * _HEAD else 1
    places = {name: place for place, name in enumerate(known)}
    columns = [places[lags.get(name, name)] for name in gather.operands]
    shapes = [known[lags.get(name, name)].shape for name in gather.operands]

    def rows(start: int, stop: int) -> tuple[slice, ...]:
        return (*[slice(None)] * axis, slice(start, stop))

    def lagged_head(column: Array) -> Array:
        head = numpy.empty_like(
            column[rows(0, cut)], column.dtype if column.dtype.kind == "f" else float
        )
        head[rows(0, 1)], head[rows(1, cut)] = math.nan, column[rows(0, cut - 1)]
        return head

    def parts(arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        head, tail = [], []
        for name, place, shape in zip(gather.operands, columns, shapes, strict=True):
            column, is_lag = arrays[place].reshape(shape), name in lags
            head.append(lagged_head(column) if is_lag else column[rows(0, cut)])
            tail.append(column[rows(cut - is_lag, frame.samples - is_lag)])
        return head, tail

    launches: list[Callable[[Sequence[Array]], Array]] = []
    for part, span in zip(parts([*known.values()]), ((0, cut), (cut, frame.samples)), strict=True):
        operands, nothing = (
            dict(zip(gather.operands, part, strict=True)),
            Output((0,), batch.backend.float),
        )
        launches.append(
            engine.launcher(gather, batch.sliced(axis, *span), operands, nothing, absorbs=True)
        )
    score = engine.bind(finish, batch, known, output)
    blank = numpy.array(gather.program.blank)[:, None]
    places |= {name: len(known) + row for row, name in enumerate(gather.statistics)}
    pick_givens, pick_summaries = (
        picker([places[name] for name in s.givens]) for s in (gather, finish)
    )

    def run(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        state = blank.repeat(frame.outputs, axis=1)
        for launch, part in zip(launches, parts(arrays), strict=True):
            launch([*part, *pick_givens(arrays), state])
        return score(pick_summaries([*arrays, *state]))

    return run


@functools.lru_cache(maxsize=256)
def _scans(plan: Plan) -> _Scans | None:
    steps = [step for stage in plan.stages for step in stage.steps]
    are_lags = all(step.op == "previous" and step.args[0].op == "variable" for step in steps)
    if not are_lags or plan.sampling is not EVERY_SAMPLE:
        return None
    names = {step: variable(("view", index), per_sample=True) for index, step in enumerate(steps)}
    outputs = tuple(interpret(plan.outputs, names, rebuilt))
    (scan, _), *later = make_plan(outputs, EVERY_SAMPLE).stages
    if later or scan.stores:
        return None
    gather, finish = gathering_scan(outputs, EVERY_SAMPLE, False), finishing_scan(outputs)
    return _Scans({name: step.args[0] for step, name in names.items()}, gather, finish)
