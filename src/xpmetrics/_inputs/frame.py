"""Shapes: which axes hold samples, which hold results, and how the arguments line up."""

import enum
import functools
import math
import operator
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class _LeftOut(enum.Enum):
    AXIS = enum.auto()

    def __repr__(self) -> str:
        return "<axis 0>"


# `axis` when it is left out: axis 0, with scikit-learn's rules for shapes and results.
SKLEARN_AXIS: Any = _LeftOut.AXIS


class Frame(NamedTuple):
    """The shape that all arguments broadcast to, and its sample axes in ascending order."""

    shape: Shape
    axes: tuple[int, ...]
    n_groups: int | None = None

    @property
    def output_axes(self) -> tuple[int, ...]:
        return _measured(self)[0]

    @property
    def output_shape(self) -> Shape:
        return _measured(self)[1]

    @property
    def outputs(self) -> int:
        return _measured(self)[2]

    @property
    def samples(self) -> int:
        return _measured(self)[3]

    @property
    def result_shape(self) -> tuple[int, int]:
        """Summaries are held as (groups, outputs), whatever shape the user sees."""
        return self.n_groups or 1, self.outputs


@functools.lru_cache(maxsize=256)
def _measured(frame: Frame) -> tuple[tuple[int, ...], Shape, int, int]:
    axes = tuple(axis for axis in range(len(frame.shape)) if axis not in frame.axes)
    shape = tuple(frame.shape[axis] for axis in axes)
    return axes, shape, math.prod(shape), math.prod(frame.shape[axis] for axis in frame.axes)


@functools.lru_cache(maxsize=256)
def frame_data(true: Shape, pred: Shape, axis: Any) -> tuple[Frame, Shape, Shape]:
    """Return the frame, and the two shapes with size-1 axes added to fit it."""
    shapes = f"y_true has shape {true} and y_pred has shape {pred}"
    if not true or not pred:
        raise ValueError(f"{shapes}: both need an axis of samples")
    if axis is SKLEARN_AXIS:
        if true != pred and {true[1:], pred[1:]} == {(), (1,)} and true[0] == pred[0]:
            true = pred = (true[0], 1)
        if true != pred:
            raise ValueError(f"{shapes}: make them equal, or pass axis to broadcast them")
        return Frame(true, (0,)), true, pred

    ndim = max(len(true), len(pred))
    axes = _sample_axes(axis, ndim, shapes)
    true, pred = ((1,) * (ndim - len(shape)) + shape for shape in (true, pred))
    for index, sizes in enumerate(zip(true, pred, strict=True)):
        if sizes[0] != sizes[1] and index in axes:
            raise ValueError(f"{shapes}: they must have the same size along sample axis {index}")
        if sizes[0] != sizes[1] and 1 not in sizes:
            raise ValueError(f"{shapes}: they do not broadcast along axis {index}")
    shape = tuple(b if a == 1 else a for a, b in zip(true, pred, strict=True))
    return Frame(shape, axes), true, pred


def frame_weights(name: str, shape: Shape, frame: Frame, axis: Any) -> Shape:
    """Return the shape of weights or a mask, with size-1 axes added to fit the frame."""
    data = frame.shape
    if len(shape) == len(data) and all(a in (1, b) for a, b in zip(shape, data, strict=True)):
        return shape
    if len(frame.axes) == 1 and shape == (frame.samples,):
        return tuple(size if index in frame.axes else 1 for index, size in enumerate(data))
    if axis is SKLEARN_AXIS and len(data) == 1 and shape == (*data, 1):
        return data
    along = f"shape ({frame.samples},), or " if len(frame.axes) == 1 else ""
    raise ValueError(
        f"{name} has shape {shape} and the data has shape {data}: give it {along}"
        f"{len(data)} dimension(s), each of the data's size or of size 1"
    )


def check_groups(shape: Shape, frame: Frame) -> None:
    if len(frame.axes) != 1:
        raise ValueError(f"groups needs a single sample axis, got axes {frame.axes}")
    if shape != (frame.samples,):
        raise ValueError(f"groups has shape {shape}: give one code per sample, ({frame.samples},)")


def _sample_axes(axis: Any, ndim: int, shapes: str) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    asked = axis if isinstance(axis, tuple) else (axis,)
    axes = {index % ndim for index in asked if -ndim <= index < ndim}
    if not axes or len(axes) != len(asked):
        raise ValueError(
            f"axis={axis} must name distinct axes from {-ndim} to {ndim - 1}; {shapes}"
        )
    return tuple(sorted(axes))


def checked_axis(axis: Any) -> Any:
    """`axis` as None, an int, a tuple of ints or the default."""
    if axis is None or axis is SKLEARN_AXIS:
        return axis
    many = isinstance(axis, tuple | list)
    parts = axis if many else [axis]
    if any(isinstance(part, bool) or not hasattr(part, "__index__") for part in parts):
        raise TypeError(f"axis must be an int, a tuple of ints or None, got {axis!r}")
    return tuple(map(operator.index, parts)) if many else operator.index(axis)
