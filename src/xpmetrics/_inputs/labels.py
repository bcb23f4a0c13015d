"""Refuses containers that would pair up differently by label than by position."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy

from xpmetrics._inputs.backends import is_instance
from xpmetrics._inputs.frame import SKLEARN_AXIS

_PER_SAMPLE = ("sample_weight", "where", "groups", "clusters")
_ADVICE = "align them (reindex, select or transpose), or pass arrays to pair them by position"


class _Axis(NamedTuple):
    labels: Any = None
    dimension: Any = None


def check_labels(
    named: Mapping[str, Any], ndim: int, axis: Any, members: bool, extras: Iterable[Any]
) -> None:
    """`ndim` is the frame's. `extras` are array parameters, whose labels may name outputs."""
    labelled = {name: axes for name, value in named.items() if (axes := _axes(value))}
    if not labelled:
        return
    asked = (0,) if axis is SKLEARN_AXIS else axis if isinstance(axis, tuple) else (axis,)
    samples = range(ndim) if axis is None else [index % max(ndim, 1) for index in asked]

    placed: list[tuple[str, int, _Axis]] = []
    for name, axes in labelled.items():
        is_data = name not in _PER_SAMPLE
        axes = axes[:-1] if members and is_data and name != "y_true" else axes
        if not is_data and len(axes) == len(samples) == 1:
            first = samples[0]
        else:
            first = 0 if axis is SKLEARN_AXIS else ndim - len(axes)
        placed += [(name, position, own) for position, own in enumerate(axes, first)]

    for (first_name, here, ours), (name, there, theirs) in itertools.combinations(placed, 2):
        if here == there:
            _check_order(first_name, ours, name, theirs, here)
        elif ours.dimension is not None and ours.dimension == theirs.dimension:
            raise ValueError(
                f"dimension {ours.dimension!r} would be axis {here} of {first_name} but axis "
                f"{there} of {name}: {_ADVICE}"
            )
    for theirs in itertools.chain.from_iterable(map(_axes, extras)):
        for name, position, ours in placed:
            if position not in samples:
                _check_order(name, ours, "multioutput or y_train", theirs, position)


def _axes(value: Any) -> list[_Axis]:
    if type(value) is list or type(value) is numpy.ndarray:
        return []
    if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame"):
        return [_Axis(labels) for labels in value.axes]
    if is_instance(value, "polars", "DataFrame"):
        return [_Axis(), _Axis(value.columns)]
    if is_instance(value, "pyarrow", "Table") or is_instance(value, "pyarrow", "RecordBatch"):
        return [_Axis(), _Axis(value.column_names)]
    if is_instance(value, "xarray", "DataArray"):
        # A name that xarray made up says nothing about what the axis holds.
        return [
            _Axis(value.indexes.get(name), None if name == f"dim_{index}" else name)
            for index, name in enumerate(value.dims)
        ]
    return []


def _check_order(first: str, ours: _Axis, second: str, theirs: _Axis, position: int) -> None:
    if _is_reordered(ours.labels, theirs.labels):
        raise ValueError(
            f"{first} and {second} have the same labels in another order along axis {position}: "
            f"{_ADVICE}"
        )


def _is_reordered(ours: Any, theirs: Any) -> bool:
    if ours is None or theirs is None or ours is theirs or len(ours) != len(theirs):
        return False
    if hasattr(ours, "nlevels") and hasattr(theirs, "nlevels"):
        # pandas settles the usual cases without making a Python object of each label.
        if ours.nlevels != theirs.nlevels or ours.equals(theirs) or not ours.isin(theirs).all():
            return False
        same_labels = bool(theirs.isin(ours).all())
    else:
        same_labels = set(ours) == set(theirs)
    return same_labels and list(ours) != list(theirs)  # `equals` also compares dtypes and zones
