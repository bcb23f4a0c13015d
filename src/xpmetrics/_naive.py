"""The scales of scaled errors: how well a training series predicts itself."""

from collections.abc import Callable

from xpmetrics._cache import remember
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
    return NaiveScores(request, backend, frame)(extras)


class NaiveScores:
    """From the extras to a summary for each naive forecast that the request's formulas use."""

    def __init__(self, request: Request, backend: Backend, frame: Frame) -> None:
        self._request, self._backend, self._frame = request, backend, frame
        self._prepared: dict[tuple[Expr, Shape], Callable[[Array], Array]] = {}

    def __call__(self, extras: Extras) -> dict[Expr, Array]:
        givens = {}
        for given in self._request.naive_scores:
            values = as_array(extras[given.detail.series.position], "y_train", self._backend)
            key = given, tuple(values.shape)
            score = self._prepared.get(key) or remember(self._prepared, key, self._prepare(*key))
            givens[given] = score(values)
        return givens

    def _prepare(self, given: Expr, given_shape: Shape) -> Callable[[Array], Array]:
        backend, xp, frame = self._backend, self._backend.xp, self._frame
        period = given.detail.period
        shape, axis = _fitted(given_shape, frame, period), frame.axes[0]
        pairs = Frame((*shape[:axis], shape[axis] - period, *shape[axis + 1 :]), frame.axes)
        later, earlier = (
            (*[slice(None)] * axis, rows, ...) for rows in (slice(period, None), slice(-period))
        )
        plan = self._request.naive_scores[given].plan({})
        output = Output(pairs.result_shape, backend.float)
        refuses_nan = self._request.spec.nan_policy == "raise"

        def score(values: Array) -> Array:
            if refuses_nan and has_nan(values, backend):
                raise ValueError(
                    "y_train holds NaN; fix it, or drop such steps with nan_policy='omit'"
                )
            if shape != given_shape:
                values = xp.reshape(values, shape)
            batch = Batch(backend, pairs, {Y_TRUE: values[later], Y_PRED: values[earlier]})
            scale = execute(plan, batch, choose_engine(backend, [values]), output)
            if output.shape == frame.result_shape:
                return scale
            spread = xp.reshape(scale, pairs.output_shape)
            spread = xp.broadcast_to(spread, (frame.n_groups or 1, *frame.output_shape))
            return backend.dense(xp.reshape(spread, frame.result_shape))

        return score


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
