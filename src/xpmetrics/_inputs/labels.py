"""Refuses containers that would pair up differently by label than by position."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xpmetrics._inputs.backends import is_subclass
from xpmetrics._inputs.frame import SKLEARN_AXIS

_PER_SAMPLE = ("sample_weight", "where", "groups", "clusters")
_ADVICE = "align them (reindex, select or transpose), or pass arrays to pair them by position"


# For each axis of a container: its labels or None, and the name of its dimension or None.
_Axes = tuple[Sequence[Any], tuple[Any, ...]]


class _Axis(NamedTuple):
    argument: str
    own: int  # its place among the argument's axes
    position: int  # and in the frame
    dimension: Any


def has_labels(kind: type) -> bool:
    return _reader(kind) is not None


def check_labels(
    named: Mapping[str, Any], ndim: int, axis: Any, members: bool, extras: Iterable[Any]
) -> None:
    """`ndim` is the frame's. `extras` are array parameters, whose labels may name outputs."""
    labels, dimensions = {}, []
    for name, value in named.items():
        kind: type = type(value)
        if read := _reader(kind):
            labels[name], own = read(value)
            dimensions.append((name, own))
    pairs, outputs = _lined_up(tuple(dimensions), ndim, axis, members)
    for (first, ours, position, _), (second, theirs, _, _) in pairs:
        if _is_reordered(labels[first][ours], labels[second][theirs]):
            raise _misaligned(first, second, position)
    for extra in extras:
        container: type = type(extra)
        if read := _reader(container):
            for others, (name, ours, position, _) in itertools.product(read(extra)[0], outputs):
                if _is_reordered(labels[name][ours], others):
                    raise _misaligned(name, "multioutput or y_train", position)


@functools.lru_cache(maxsize=256)
def _lined_up(
    dimensions: tuple[tuple[str, tuple[Any, ...]], ...], ndim: int, axis: Any, members: bool
) -> tuple[list[tuple[_Axis, _Axis]], list[_Axis]]:
    """The pairs of axes that meet in the frame, and the axes that hold outputs."""
    asked = (0,) if axis is SKLEARN_AXIS else axis if isinstance(axis, tuple) else (axis,)
    samples = range(ndim) if axis is None else [index % max(ndim, 1) for index in asked]

    placed: list[_Axis] = []
    for name, axes in dimensions:
        is_data = name not in _PER_SAMPLE
        axes = axes[:-1] if members and is_data and name != "y_true" else axes
        if not is_data and len(axes) == len(samples) == 1:
            first = samples[0]
        else:
            first = 0 if axis is SKLEARN_AXIS else ndim - len(axes)
        placed += [_Axis(name, own, first + own, dimension) for own, dimension in enumerate(axes)]

    pairs = []
    for ours, theirs in itertools.combinations(placed, 2):
        if ours.position == theirs.position:
            pairs.append((ours, theirs))
        elif ours.dimension is not None and ours.dimension == theirs.dimension:
            raise ValueError(
                f"dimension {ours.dimension!r} would be axis {ours.position} of {ours.argument} "
                f"but axis {theirs.position} of {theirs.argument}: {_ADVICE}"
            )
    return pairs, [ours for ours in placed if ours.position not in samples]


@functools.lru_cache(maxsize=256)
def _reader(kind: type) -> Callable[[Any], _Axes] | None:
    if is_subclass(kind, "pandas", "Series"):
        return lambda series: ((series.index,), (None,))
    if is_subclass(kind, "pandas", "DataFrame"):
        return lambda frame: (frame.axes, (None, None))
    if is_subclass(kind, "polars", "DataFrame"):
        return lambda frame: ((None, frame.columns), (None, None))
    if is_subclass(kind, "pyarrow", "Table") or is_subclass(kind, "pyarrow", "RecordBatch"):
        return lambda table: ((None, table.column_names), (None, None))
    return _xarray_axes if is_subclass(kind, "xarray", "DataArray") else None


def _xarray_axes(array: Any) -> _Axes:
    # A name that xarray made up says nothing about what the axis holds.
    names = (None if name == f"dim_{index}" else name for index, name in enumerate(array.dims))
    return [*map(array.indexes.get, array.dims)], tuple(names)


def _misaligned(first: str, second: str, position: int) -> ValueError:
    return ValueError(
        f"{first} and {second} have the same labels in another order along axis {position}: "
        f"{_ADVICE}"
    )


def _is_reordered(ours: Any, theirs: Any) -> bool:
    if ours is None or theirs is None or ours is theirs or len(ours) != len(theirs):
        return False
    if type(ours) is list is type(theirs) and ours == theirs:
        return False
    if hasattr(ours, "nlevels") and hasattr(theirs, "nlevels"):
        # pandas settles the usual cases without making a Python object of each label.
        if ours.nlevels != theirs.nlevels or ours.equals(theirs) or not ours.isin(theirs).all():
            return False
        same_labels = bool(theirs.isin(ours).all())
    else:
        same_labels = set(ours) == set(theirs)
    return same_labels and list(ours) != list(theirs)  # `equals` also compares dtypes and zones
