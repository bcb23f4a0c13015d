"""The way of one call: arguments, batch, plan, engine, result.

Everything that depends only on types, shapes and strides is worked out once, and found again by
the arrays' fingerprints.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from xpmetrics._cache import remember
from xpmetrics._ending import Ending
from xpmetrics._engines import FusedEngine, choose_engine, execute, forced_engine
from xpmetrics._engines.execute import with_gradient
from xpmetrics._engines.runner import Picker, make_runner, picker
from xpmetrics._faults import are_in_range, has_nan, raise_if_faulty, stray_codes
from xpmetrics._inputs.arguments import Arguments, as_array, gather, holds_dask
from xpmetrics._inputs.backends import FINGERPRINTS, Array, Backend
from xpmetrics._inputs.batch import GROUPS, Batch, make_batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Y_PRED, Y_TRUE
from xpmetrics._plan.scan import Scan
from xpmetrics._request import Extras, Request

# A prepared call takes the five arguments and the extras.
Call = Callable[[Any, Any, Any, Any, Any, Extras], Any]

_calls: dict[Hashable, Call] = {}
_POSITIONS = {Y_TRUE: 0, Y_PRED: 1, SAMPLE_WEIGHT: 2, MASK: 3, GROUPS: 4}


def fingerprint(owner: object, y: Any, p: Any, weight: Any, mask: Any, codes: Any) -> Hashable:
    """Raises LookupError for arguments that must be converted or traced."""
    key = owner, forced_engine(), FINGERPRINTS[type(y)](y), FINGERPRINTS[type(p)](p)
    if weight is None and mask is None and codes is None:
        return key
    return key, *[FINGERPRINTS[type(array)](array) for array in (weight, mask, codes)]


def score(
    request: Request, y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras
) -> Any:
    try:
        call = _calls[fingerprint(request, y, p, weight, mask, codes)]
    except LookupError:
        pass
    else:
        return call(y, p, weight, mask, codes, extras)

    given = Arguments(y, p, weight, mask, codes)
    if holds_dask(given):
        return _score_lazily(request, given, extras)
    backend, arguments = gather(
        given, request.spec.axis, members=bool(request.members), extras=extras
    )
    try:
        key = fingerprint(request, *arguments)
    except LookupError:
        return _prepare(request, backend, arguments)(*arguments, extras)
    call = _calls.get(key) or remember(_calls, key, _prepare(request, backend, arguments))
    return call(*arguments, extras)


def _score_lazily(request: Request, given: Arguments, extras: Extras) -> Any:
    from xpmetrics._chunked.arrays import line_up
    from xpmetrics._chunked.graph import score_chunks

    data = line_up(request, given, extras)
    check_frame(request, data.frame)
    naive = naive_scores(request, data.backend, data.frame, extras)
    return score_chunks(request, data, naive, extras)


def _counting_groups(request: Request, backend: Backend, *call: Any) -> Any:
    return score(request.with_groups(count_groups(backend, call[_POSITIONS[GROUPS]])), *call)


def count_groups(backend: Backend, codes: Array) -> int:
    if backend.is_traced(codes):
        raise ValueError("groups cannot be counted under a compiler or transform; pass n_groups")
    return 1 if 0 in codes.shape else max(1, int(backend.xp.max(codes)) + 1)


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


def pick_operands(scan: Scan) -> Picker:
    """Selects a scan's operands from the arguments. Fitting them to a frame moves no pointer."""
    return picker([_POSITIONS[operand] for operand in scan.operands])


def naive_scores(
    request: Request, backend: Backend, frame: Frame, extras: Extras
) -> dict[Expr, Array]:
    """Score the naive forecasts of the training series, for scaled errors."""
    xp, givens = backend.xp, {}
    for given in request.naive_scores:
        metric, series, period = given.detail
        values = as_array(extras[series.position], "y_train", backend)
        if len(frame.axes) != 1:
            raise ValueError(f"y_train needs a single sample axis, got axes {frame.axes}")
        # It lines up with the data as y_true does, but has a length of its own.
        axis, ndim = frame.axes[0], len(frame.shape)
        if values.ndim == 2 and ndim == 1 and values.shape[1] == 1:
            values = values[:, 0]
        shape = tuple(values.shape)
        if len(shape) == 1 and ndim > 1:
            shape = tuple(shape[0] if index == axis else 1 for index in range(ndim))
        shape = (1,) * (ndim - len(shape)) + shape
        fits = len(shape) == ndim and all(
            shape[a] in (1, frame.shape[a]) for a in frame.output_axes
        )
        if not fits or shape[axis] <= period:
            raise ValueError(
                f"y_train has shape {tuple(values.shape)}: it needs the outputs of the data "
                f"{frame.shape}, and more than period={period} rows along axis {axis}"
            )
        values = values if values.shape == shape else xp.reshape(values, shape)
        before = (slice(None),) * axis
        later, earlier = values[*before, period:, ...], values[*before, :-period, ...]
        inner = request.naive_request(metric, axis)
        scale = backend.widen(score(inner, later, earlier, None, None, None, ()))
        if frame.n_groups or scale.shape != frame.output_shape:
            scale = xp.broadcast_to(scale, (frame.n_groups or 1, *frame.output_shape))
        givens[given] = backend.dense(xp.reshape(scale, frame.result_shape))
    return givens


def _prepare(request: Request, backend: Backend, arguments: Arguments) -> Call:
    if arguments.groups is not None and request.spec.n_groups is None:
        return functools.partial(_counting_groups, request, backend)
    sample = batch_of(request, backend, arguments)
    frame = sample.frame
    check_frame(request, frame)
    arrays = [array for array in arguments if array is not None]
    engine = choose_engine(backend, arrays)
    plan = request.plan(sample.columns)
    dtype = backend.result_dtype(arguments.y_true, arguments.y_pred)
    ending = Ending(request, backend, frame, backend.float if request.spec.wide else dtype)
    output = ending.output
    may_raise = _may_raise(request, backend, arrays)
    inspects = may_raise and (
        request.spec.nan_policy == "raise"
        or bool(request.forbidden)
        or SAMPLE_WEIGHT in sample.columns
    )

    def general(y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras) -> Any:
        batch = batch_of(request, backend, Arguments(y, p, weight, mask, codes))
        stray = None if codes is None else stray_codes(request, batch, may_raise=may_raise)
        givens = naive_scores(request, backend, frame, extras) if request.naive_scores else None
        scores = execute(plan, batch, engine, output, givens)
        if stray is not None:
            scores = backend.xp.where(stray, math.nan, scores)
        if inspects and has_nan(scores, backend):
            raise_if_faulty(request, batch)
        return ending(scores, engine, extras)

    needs_gradient = backend.needs_gradient(*arrays)
    reads_codes = frame.n_groups is not None
    if (
        request.members
        or request.naive_scores
        or (reads_codes and (needs_gradient or not backend.on_host or not may_raise))
    ):
        return general
    if len(plan.stages) == 1 and isinstance(engine, FusedEngine):
        names, scan = plan.stages[0].scan.operands, plan.stages[0].scan
        launch = engine.launcher(scan, sample, sample.columns, output)
        if needs_gradient:
            launch = with_gradient(launch, plan, sample, engine, output)
    elif needs_gradient or any(map(operator.is_not, sample.columns.values(), arrays)):
        return general
    else:  # the arguments fit the frame as they are
        names, run = (
            tuple(sample.columns),
            make_runner(plan, sample, engine, output, sample.columns),
        )

        def launch(arrays: Sequence[Array]) -> Array:
            return run(arrays)[0]

    pick = picker([_POSITIONS[name] for name in (*names, *[GROUPS] * reads_codes)])
    is_scalar, count = ending.is_numpy_scalar and not ending.averages, frame.n_groups

    def direct(y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras) -> Any:
        """The same without making a batch, for data that turns out to be sound."""
        if count and not are_in_range(codes, count, backend):
            return general(y, p, weight, mask, codes, extras)
        scores = launch(pick((y, p, weight, mask, codes)))
        if inspects and has_nan(scores, backend):
            raise_if_faulty(
                request, batch_of(request, backend, Arguments(y, p, weight, mask, codes))
            )
        return scores[()] if is_scalar else ending(scores, engine, extras)

    return direct


def _may_raise(request: Request, backend: Backend, arrays: list[Array]) -> bool:
    """Errors about values need the values: on the host, or where the caller agreed to wait."""
    wanted = (backend.on_host and not request.spec.compiled) or request.spec.nan_policy == "raise"
    if wanted and backend.is_traced(*arrays):
        if request.spec.nan_policy == "raise":
            raise ValueError("nan_policy='raise' cannot read values under a compiler or transform")
        return False
    return wanted
