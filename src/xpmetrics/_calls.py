"""Prepares a call: all that depends only on its arrays' types, shapes and strides."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from xpmetrics._ending import Ending
from xpmetrics._engines import Engine, FusedEngine, Output, choose_engine, execute
from xpmetrics._engines.execute import with_gradient
from xpmetrics._engines.fused import Launch
from xpmetrics._engines.recipe import Picker, picker
from xpmetrics._engines.runner import make_runner
from xpmetrics._faults import has_nan, raise_if_faulty, stray_codes
from xpmetrics._inputs.arguments import Arguments
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._inputs.batch import GROUPS, Batch
from xpmetrics._inputs.fitting import Fitting
from xpmetrics._inputs.frame import Frame
from xpmetrics._lending import dtype_for, given_back, lent, views_of, worker_for
from xpmetrics._naive import NaiveScores
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Y_PRED, Y_TRUE, Plan
from xpmetrics._plan.scan import Scan
from xpmetrics._prepared import Prepared, can_be_resized
from xpmetrics._request import Extras, Request

# Takes the five arguments and the extras.
Call = Callable[[Any, Any, Any, Any, Any, Extras], Any]

_ARGUMENTS = (Y_TRUE, Y_PRED, SAMPLE_WEIGHT, MASK, GROUPS)


def prepare_call(request: Request, owner: Backend, arguments: Arguments) -> Prepared[Call]:
    wide = request.spec.wide
    dtype = owner.float if wide else owner.result_dtype(arguments.y_true, arguments.y_pred)
    if worker_for(owner, _present(arguments)) is owner:
        return _prepare(request, owner, arguments, dtype)
    views = Arguments(*views_of(owner, arguments))

    def lending(call: Call) -> Call:
        def on_views(y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras) -> Any:
            y, p, weight, mask, codes = views_of(owner, (y, p, weight, mask, codes))
            return given_back(
                owner, call(y, p, weight, mask, codes, extras and lent(request, owner, extras))
            )

        return on_views

    return _prepare(request, NUMPY, views, dtype_for(NUMPY, owner, dtype)).wrapped(lending)


def _prepare(
    request: Request, backend: Backend, arguments: Arguments, dtype: Any
) -> Prepared[Call]:
    fitting, arrays = fitting_of(request, backend, arguments), _present(arguments)
    example, frame = fitting(arguments), fitting.frame
    check_frame(request, frame)
    engine, plan = choose_engine(backend, arrays), request.plan(example.columns)
    ending = Ending(request, backend, frame, dtype)
    naive = NaiveScores(request, backend, frame) if request.naive_scores else None
    may_raise = _may_raise(request, backend, arrays)
    seeks_strays = bool(frame.n_groups) and not engine.marks_strays
    inspects = may_raise and (
        request.spec.nan_policy == "raise"
        or bool(request.forbidden or frame.n_groups)
        or SAMPLE_WEIGHT in example.columns
    )

    def general(y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras) -> Any:
        batch = fitting((y, p, weight, mask, codes))
        stray = stray_codes(request, batch, may_raise=may_raise) if seeks_strays else None
        givens = naive(extras) if naive else None
        scores = execute(plan, batch, engine, ending.output, givens)
        if stray is not None:
            scores = backend.xp.where(stray, math.nan, scores)
        if inspects and has_nan(scores, backend):
            raise_if_faulty(request, batch, givens)
        return ending(scores, engine, extras)

    is_plain = fitting.gives_views and not (naive or seeks_strays)
    shortcut = _shortcut(plan, example, arrays, engine, ending.output) if is_plain else None
    if shortcut is None:
        return Prepared(general)
    pick = pick_arguments(fitting, shortcut[1])
    is_final, is_scalar = request.spec.single and not ending.averages, ending.is_numpy_scalar

    def directly(launch: Launch) -> Call:
        """The same, but a batch is made only where the data proves faulty."""

        def direct(y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras) -> Any:
            scores = launch(pick((y, p, weight, mask, codes)))
            if inspects and has_nan(scores, backend):
                given = Arguments(y, p, weight, mask, codes)
                raise_if_faulty(request, batch_of(request, backend, given))
            if is_final:
                return scores[()] if is_scalar else scores
            return ending(scores, engine, extras)

        return direct

    return shortcut[0].wrapped(directly)


def fitting_of(request: Request, backend: Backend, arguments: Arguments) -> Fitting:
    return Fitting(backend, arguments, request.spec.axis, request.spec.n_groups, request.members)


def batch_of(request: Request, backend: Backend, arguments: Arguments) -> Batch:
    return fitting_of(request, backend, arguments)(arguments)


def check_frame(request: Request, frame: Frame) -> None:
    if 0 in frame.shape:
        raise ValueError(f"the data has shape {frame.shape}: there are no samples to score")
    if request.is_ordered and len(frame.axes) != 1:
        raise ValueError(
            f"a metric that depends on row order needs one sample axis, got {frame.axes}"
        )


def pick_arguments(fitting: Fitting, columns: Sequence[Expr]) -> Picker:
    """Selects columns from the five arguments, where `fitting` gives views: they keep pointers."""
    places = {name: place for place, name in enumerate((*_ARGUMENTS, *fitting.member_columns))}
    pick, members = picker([places[column] for column in columns]), fitting.members
    if not fitting.member_columns:
        return pick
    return lambda arguments: pick([*arguments, *members(arguments[0], arguments[1])])


def prepare_launch(
    scan: Scan, batch: Batch, engine: FusedEngine, output: Output, absorbs: bool = False
) -> Prepared[Launch]:
    launches = engine.launches(scan, batch, batch.columns, output, absorbs)
    return Prepared(launches(batch.frame.samples), launches if can_be_resized(batch) else None)


def _present(arguments: Arguments) -> list[Array]:
    return [array for array in arguments if array is not None]


def _shortcut(
    plan: Plan, batch: Batch, arrays: list[Array], engine: Engine, output: Output
) -> tuple[Prepared[Launch], list[Expr]] | None:
    """A way from the caller's own arrays to the scores, if there is one, and what it takes."""
    codes = [] if batch.codes is None else [GROUPS]
    # On the CPU every stage reads by address, so the shapes need no fitting.
    is_fitted = engine.name == "cpu" or all(map(operator.is_, batch.columns.values(), arrays))
    if batch.backend.needs_gradient(*arrays):
        if not (isinstance(engine, FusedEngine) and (is_fitted or len(plan.stages) == 1)):
            return None
        return Prepared(with_gradient(plan, batch, engine, output)), [*batch.columns, *codes]
    if len(plan.stages) == 1 and isinstance(engine, FusedEngine):
        scan = plan.stages[0].scan
        return prepare_launch(scan, batch, engine, output), [*scan.operands, *codes]
    if not is_fitted:
        return None
    run = make_runner(plan, batch, engine, output, batch.columns)
    return Prepared(lambda arrays: run(arrays)[0]), [*batch.columns, *codes]


def _may_raise(request: Request, backend: Backend, arrays: list[Array]) -> bool:
    """Errors about values need the values: on the host, or where the caller agreed to wait."""
    wanted = (backend.on_host and not request.spec.compiled) or request.spec.nan_policy == "raise"
    if wanted and backend.is_traced(*arrays):
        if request.spec.nan_policy == "raise":
            raise ValueError("nan_policy='raise' cannot read values under a compiler or transform")
        return False
    return wanted
