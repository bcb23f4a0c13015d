"""Data that is ready for an engine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xpmetrics._inputs.arguments import Arguments
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.frame import Frame, Shape, check_groups, frame_data, frame_weights
from xpmetrics._plan.graph import Expr, variable
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Y_PRED, Y_TRUE

# Reduces the last axis of `y_pred`, an ensemble or an interval, to a few values per sample.
Members = Callable[[Any, Array, Array], tuple[Array, ...]]

GROUPS = variable("groups", per_sample=True)


class Batch(NamedTuple):
    """Every column has as many axes as the frame, each of the frame's size or of size 1."""

    backend: Backend
    frame: Frame
    columns: dict[Expr, Array]
    codes: Array | None = None

    def as_rows(self, column: Array) -> Array:
        """A column as (outputs, samples): a view if its strides allow."""
        xp, frame = self.backend.xp, self.frame
        if len(frame.shape) == 1 and column.shape == frame.shape and frame.axes:
            return column[None, :]
        if column.shape != frame.shape:
            column = xp.broadcast_to(column, frame.shape)
        ordered = xp.permute_dims(column, frame.output_axes + frame.axes)
        return xp.reshape(ordered, (frame.outputs, frame.samples))

    def sliced(self, axis: int, start: int, stop: int) -> "Batch":
        """The part from `start` to `stop` along an axis of the frame, as views."""
        frame, codes = self.frame, self.codes
        index = (*[slice(None)] * axis, slice(start, stop), ...)
        columns = {name: a if a.shape[axis] == 1 else a[index] for name, a in self.columns.items()}
        shape = (*frame.shape[:axis], stop - start, *frame.shape[axis + 1 :])
        if codes is not None and axis in frame.axes:
            codes = codes[start:stop]
        return Batch(self.backend, frame._replace(shape=shape), columns, codes)

    def from_rows(self, rows: Array) -> Array:
        xp, frame = self.backend.xp, self.frame
        if len(frame.shape) == 1 and frame.axes:
            return rows[0, :]
        order = frame.output_axes + frame.axes
        ordered = xp.reshape(rows, tuple(frame.shape[axis] for axis in order))
        return xp.permute_dims(ordered, tuple(map(order.index, range(len(order)))))


@functools.lru_cache(maxsize=256)
def member_column(members: Members, index: int) -> Expr:
    return variable((members, index), per_sample=True)


def fit_shapes(
    arguments: Arguments, axis: Any, n_groups: int | None, members: bool
) -> tuple[Frame, dict[str, Shape]]:
    """Return the frame, and by name the shape that fits each given argument to it."""
    y_true, y_pred, weight, mask, codes = arguments
    pred_shape = tuple(y_pred.shape)
    if members and len(pred_shape) <= y_true.ndim:
        raise ValueError(
            f"y_true has shape {tuple(y_true.shape)} and y_pred has shape {pred_shape}: "
            "y_pred needs one more axis, the last, for its members or bounds"
        )
    frame, true, pred = frame_data(tuple(y_true.shape), pred_shape[: -1 if members else None], axis)
    shapes = {"y_true": true, "y_pred": pred + pred_shape[-1:] if members else pred}
    for name, array in (("sample_weight", weight), ("where", mask)):
        if array is not None:
            shapes[name] = frame_weights(name, tuple(array.shape), frame, axis)
    if codes is not None:
        shapes["groups"] = tuple(codes.shape)
        check_groups(shapes["groups"], frame)
        frame = frame._replace(n_groups=n_groups)
    elif n_groups is not None:
        raise TypeError(f"n_groups={n_groups} needs groups, an integer code for each sample")
    return frame, shapes


def make_batch(
    backend: Backend,
    arguments: Arguments,
    axis: Any,
    n_groups: int | None = None,
    members: Sequence[Members] = (),
) -> Batch:
    frame, shapes = fit_shapes(arguments, axis, n_groups, bool(members))

    def fitted(name: str) -> Array:
        array, shape = getattr(arguments, name), shapes[name]
        return array if array.shape == shape else backend.xp.reshape(array, shape)

    columns = {Y_TRUE: fitted("y_true")}
    if members:
        wide = backend.widen(columns[Y_TRUE]), backend.widen(fitted("y_pred"))
        with backend.quietly():
            for reduce in members:
                parts = enumerate(reduce(backend.xp, *wide))
                columns |= {member_column(reduce, index): part for index, part in parts}
    else:
        columns[Y_PRED] = fitted("y_pred")
    for column in (SAMPLE_WEIGHT, MASK):
        if column.detail in shapes:
            columns[column] = fitted(column.detail)
    return Batch(backend, frame, columns, arguments.groups)
