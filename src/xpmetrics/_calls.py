"""Prepares a call: all that depends only on its arrays' types, shapes and strides."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from xpmetrics._ending import Ending
from xpmetrics._engines import Engine, FusedEngine, Output, choose_engine, execute
from xpmetrics._engines.execute import with_gradient
from xpmetrics._engines.fused import Launch
from xpmetrics._engines.runner import Picker, make_runner, picker
from xpmetrics._faults import are_in_range, has_nan, raise_if_faulty, stray_codes
from xpmetrics._inputs.arguments import Arguments
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import GROUPS, Batch, make_batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._naive import naive_scores
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Y_PRED, Y_TRUE, Plan
from xpmetrics._request import Extras, Request

# Takes the five arguments and the extras.
Call = Callable[[Any, Any, Any, Any, Any, Extras], Any]

_POSITIONS = {Y_TRUE: 0, Y_PRED: 1, SAMPLE_WEIGHT: 2, MASK: 3, GROUPS: 4}


def prepare_call(request: Request, backend: Backend, arguments: Arguments) -> Call:
    example = batch_of(request, backend, arguments)
    frame, arrays = example.frame, [array for array in arguments if array is not None]
    check_frame(request, frame)
    engine, plan = choose_engine(backend, arrays), request.plan(example.columns)
    dtype = backend.result_dtype(arguments.y_true, arguments.y_pred)
    ending = Ending(request, backend, frame, backend.float if request.spec.wide else dtype)
    may_raise = _may_raise(request, backend, arrays)
    inspects = may_raise and (
        request.spec.nan_policy == "raise"
        or bool(request.forbidden)
        or SAMPLE_WEIGHT in example.columns
    )

    def general(y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras) -> Any:
        batch = batch_of(request, backend, Arguments(y, p, weight, mask, codes))
        stray = None if codes is None else stray_codes(request, batch, may_raise=may_raise)
        givens = naive_scores(request, backend, frame, extras)
        scores = execute(plan, batch, engine, ending.output, givens)
        if stray is not None:
            scores = backend.xp.where(stray, math.nan, scores)
        if inspects and has_nan(scores, backend):
            raise_if_faulty(request, batch, givens)
        return ending(scores, engine, extras)

    if (
        request.members
        or request.naive_scores
        or (frame.n_groups and not (may_raise and backend.on_host))
    ):
        return general
    shortcut = _shortcut(plan, example, arrays, engine, ending.output)
    if shortcut is None:
        return general
    launch, pick = shortcut
    is_final, is_scalar = request.spec.single and not ending.averages, ending.is_numpy_scalar
    n_groups = frame.n_groups

    def direct(y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras) -> Any:
        """The same, but a batch is made only where the data proves faulty."""
        if n_groups and not are_in_range(codes, n_groups, backend):
            return general(y, p, weight, mask, codes, extras)
        scores = launch(pick((y, p, weight, mask, codes)))
        if inspects and has_nan(scores, backend):
            raise_if_faulty(
                request, batch_of(request, backend, Arguments(y, p, weight, mask, codes))
            )
        if is_final:
            return scores[()] if is_scalar else scores
        return ending(scores, engine, extras)

    return direct


def batch_of(request: Request, backend: Backend, arguments: Arguments) -> Batch:
    spec = request.spec
    return make_batch(backend, arguments, spec.axis, spec.n_groups, request.members)


def check_frame(request: Request, frame: Frame) -> None:
    if 0 in frame.shape:
        raise ValueError(f"the data has shape {frame.shape}: there are no samples to score")
    if request.is_ordered and len(frame.axes) != 1:
        raise ValueError(
            f"a metric that depends on row order needs one sample axis, got {frame.axes}"
        )


def pick_arguments(columns: Iterable[Expr]) -> Picker:
    """Selects columns from the five arguments. Fitting them to a frame moves no pointer."""
    return picker([_POSITIONS[column] for column in columns])


def _shortcut(
    plan: Plan, batch: Batch, arrays: list[Array], engine: Engine, output: Output
) -> tuple[Launch, Picker] | None:
    """A way from the caller's own arrays to the scores, if there is one."""
    codes = [] if batch.codes is None else [GROUPS]
    needs_gradient = batch.backend.needs_gradient(*arrays)
    if len(plan.stages) == 1 and isinstance(engine, FusedEngine) and not (needs_gradient and codes):
        scan = plan.stages[0].scan
        launch = engine.launcher(scan, batch, batch.columns, output)
        if needs_gradient:
            launch = with_gradient(launch, plan, batch, engine, output)
        return launch, pick_arguments([*scan.operands, *codes])
    if needs_gradient or any(map(operator.is_not, batch.columns.values(), arrays)):
        return None
    run = make_runner(plan, batch, engine, output, batch.columns)
    return lambda arrays: run(arrays)[0], pick_arguments([*batch.columns, *codes])


def _may_raise(request: Request, backend: Backend, arrays: list[Array]) -> bool:
    """Errors about values need the values: on the host, or where the caller agreed to wait."""
    wanted = (backend.on_host and not request.spec.compiled) or request.spec.nan_policy == "raise"
    if wanted and backend.is_traced(*arrays):
        if request.spec.nan_policy == "raise":
            raise ValueError("nan_policy='raise' cannot read values under a compiler or transform")
        return False
    return wanted
