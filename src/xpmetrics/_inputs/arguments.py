"""Brings a call's arrays to one library and one device."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from xpmetrics._inputs.backends import NUMPY, Array, Backend, backend_of, is_instance
from xpmetrics._inputs.convert import to_numpy
from xpmetrics._inputs.frame import SKLEARN_AXIS, frame_data, frame_weights
from xpmetrics._inputs.labels import check_labels


class Arguments(NamedTuple):
    y_true: Array
    y_pred: Array
    sample_weight: Array | None = None
    where: Array | None = None
    groups: Array | None = None


def gather(
    arguments: Arguments,
    axis: Any = SKLEARN_AXIS,
    *,
    members: bool = False,
    beside: Backend = NUMPY,
    extras: Sequence[Any] = (),
) -> tuple[Backend, Arguments]:
    """Convert and check every argument, and fold `numpy.ma` masks into `where`.

    With `members`, `y_pred` has a last axis that `y_true` lacks. `beside` is where an
    accumulator's state already lies. The labels of `extras` are checked against the data's.
    """
    named = {name: value for name, value in zip(Arguments._fields, arguments, strict=True)
             if value is not None}  # fmt: skip
    for name in ("y_true", "y_pred"):
        if name not in named:
            raise TypeError(f"{name} is None; pass an array of real numbers")
    bare = {name: unwrapped(value) for name, value in named.items()}
    backend = common_backend(bare, beside)

    arrays, hidden = {}, {}
    for name, value in bare.items():
        arrays[name], mask = _converted(value, name, backend)
        if mask is not None:
            hidden[name] = mask
    ndim = max(arrays["y_true"].ndim, arrays["y_pred"].ndim - members)
    check_labels(named, ndim, axis, members, extras)
    _check_kind(arrays, "where", ("bool",), "pass booleans, such as mask != 0", backend)
    _check_kind(arrays, "groups", ("int", "uint"), "pass integer codes from 0", backend)
    if hidden:
        arrays["where"] = _with_masks(arrays, hidden, axis, members, backend)
    return backend, Arguments(**arrays)


def as_array(value: Any, name: str, backend: Backend) -> Array:
    """Convert an array parameter for use beside the data. Masked values become NaN."""
    value = unwrapped(value)
    if backend_of(value) not in (None, NUMPY, backend):
        raise ValueError(f"{name} is {backend_of(value)} but the data is {backend}; move one")
    array, hidden = _converted(value, name, backend)
    if hidden is None:
        return array
    return backend.xp.where(backend.from_numpy(hidden), backend.xp.nan, backend.widen(array))


def holds_dask(arguments: Arguments) -> bool:
    return "dask.array" in sys.modules and any(
        is_instance(unwrapped(value), "dask.array", "Array") for value in arguments
    )


def unwrapped(value: Any) -> Any:
    return value.data if is_instance(value, "xarray", "DataArray") else value


def common_backend(named: Mapping[str, Any], common: Backend) -> Backend:
    first = "the accumulator's state"
    for name, value in named.items():
        backend = backend_of(value)
        if backend is None or backend in (NUMPY, common):
            continue
        if common is not NUMPY:
            raise ValueError(f"{first} is {common} but {name} is {backend}; move one to the other")
        first, common = name, backend
    return common


def _converted(value: Any, name: str, backend: Backend) -> tuple[Array, Array | None]:
    if backend is not NUMPY and backend_of(value) is backend:
        return backend.readable(value, name), None
    array, hidden = to_numpy(value, name)
    if backend is not NUMPY and array.dtype.name == "bfloat16":
        array = array.astype("float32")
    return backend.readable(backend.from_numpy(NUMPY.readable(array, name)), name), hidden


def _check_kind(
    arrays: dict[str, Array], name: str, kinds: tuple[str, ...], advice: str, backend: Backend
) -> None:
    array = arrays.get(name)
    if array is None or backend.dtype_name(array.dtype).startswith(kinds):
        return
    if 0 not in array.shape:  # an empty list has no type of its own
        raise TypeError(f"{name} has dtype {array.dtype}; {advice}")


def _with_masks(
    arrays: dict[str, Array], hidden: dict[str, Array], axis: Any, members: bool, backend: Backend
) -> Array:
    pred = tuple(arrays["y_pred"].shape[: -1 if members else None])
    frame, *fitted = frame_data(tuple(arrays["y_true"].shape), pred, axis)
    shapes = dict(zip(("y_true", "y_pred"), fitted, strict=True))
    if members and "y_pred" in hidden:
        hidden["y_pred"] = hidden["y_pred"].any(axis=-1)
    masks = (
        mask.reshape(shapes.get(name) or frame_weights(name, mask.shape, frame, axis))
        for name, mask in hidden.items()
    )
    visible = backend.from_numpy(~functools.reduce(numpy.logical_or, masks))
    if "where" not in arrays:
        return visible
    shape = frame_weights("where", tuple(arrays["where"].shape), frame, axis)
    return visible & backend.xp.reshape(arrays["where"], shape)
