"""The scales of scaled errors: how well a training series predicts itself."""

from xpmetrics._engines import Output, choose_engine, execute
from xpmetrics._faults import has_nan
from xpmetrics._inputs.arguments import as_array
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame, Shape
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import Y_PRED, Y_TRUE
from xpmetrics._request import Extras, Request


def naive_scores(
    request: Request, backend: Backend, frame: Frame, extras: Extras
) -> dict[Expr, Array]:
    """A summary for each naive forecast that the request's formulas use."""
    xp, givens = backend.xp, {}
    for given, inner in request.naive_scores.items():
        _, series, period = given.detail
        values = as_array(extras[series.position], "y_train", backend)
        if values.shape != (shape := _fitted(tuple(values.shape), frame, period)):
            values = xp.reshape(values, shape)
        before = (slice(None),) * frame.axes[0]
        columns = {Y_TRUE: values[*before, period:, ...], Y_PRED: values[*before, :-period, ...]}
        batch = Batch(backend, Frame(tuple(columns[Y_TRUE].shape), frame.axes), columns)
        output = Output(batch.frame.result_shape, backend.float)
        scale = execute(inner.plan(columns), batch, choose_engine(backend, [values]), output)
        if request.spec.nan_policy == "raise" and has_nan(values, backend):
            raise ValueError("y_train holds NaN; fix it, or drop such steps with nan_policy='omit'")
        if output.shape != frame.result_shape:
            spread = xp.reshape(scale, batch.frame.output_shape)
            spread = xp.broadcast_to(spread, (frame.n_groups or 1, *frame.output_shape))
            scale = backend.dense(xp.reshape(spread, frame.result_shape))
        givens[given] = scale
    return givens


def _fitted(given: Shape, frame: Frame, period: int) -> Shape:
    """A series lines up with the data as `y_true` does, but has a length of its own."""
    if len(frame.axes) != 1:
        raise ValueError(f"y_train needs a single sample axis, got axes {frame.axes}")
    axis, ndim = frame.axes[0], len(frame.shape)
    shape = given[:1] if ndim == 1 and given[1:] == (1,) else given
    if len(shape) == 1:
        shape += (1,) * (ndim - axis - 1)
    shape = (1,) * (ndim - len(shape)) + shape
    fits = len(shape) == ndim and all(shape[a] in (1, frame.shape[a]) for a in frame.output_axes)
    if not fits or shape[axis] <= period:
        raise ValueError(
            f"y_train has shape {given}: it needs the outputs of the data {frame.shape}, "
            f"and more than period={period} rows along axis {axis}"
        )
    return shape
