"""Data that is ready for an engine."""

from typing import NamedTuple

from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.graph import Expr, variable

GROUPS = variable("groups", per_sample=True)


class Batch(NamedTuple):
    """Every column has as many axes as the frame, each of the frame's size or of size 1."""

    backend: Backend
    frame: Frame
    columns: dict[Expr, Array]
    codes: Array | None = None

    def in_full(self, column: Array) -> Array:
        shape = self.frame.shape
        return column if column.shape == shape else self.backend.xp.broadcast_to(column, shape)

    def as_rows(self, column: Array) -> Array:
        """A column as (outputs, samples): a view if its strides allow."""
        xp, frame = self.backend.xp, self.frame
        if len(frame.shape) == 1 and column.shape == frame.shape and frame.axes:
            return column[None, :]
        ordered = xp.permute_dims(self.in_full(column), frame.output_axes + frame.axes)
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
