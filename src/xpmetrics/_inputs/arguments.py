"""Brings a call's arrays to one library and one device."""

import functools
import sys
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy

from xpmetrics._inputs.backends import NUMPY, Array, Backend, backend_of, is_instance
from xpmetrics._inputs.convert import PLAIN_DTYPES, to_numpy
from xpmetrics._inputs.frame import SKLEARN_AXIS, frame_data, frame_weights
from xpmetrics._inputs.labels import check_labels, has_labels

_HOST_MODULES = frozenset({"builtins", "numpy", "pandas", "polars", "pyarrow"})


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
    y_true, y_pred, _, mask, codes = arguments
    if y_true is None or y_pred is None:
        name = "y_true" if y_true is None else "y_pred"
        raise TypeError(f"{name} is None; pass an array of real numbers")
    places, are_on_host, have_labels = _survey(*map(type, arguments))
    arrays: list[Any] = list(arguments)
    hidden, backend = {}, beside
    if not are_on_host:
        arrays = list(map(unwrapped, arrays))
        backend = common_backend({name: arrays[place] for place, name in places}, beside)
    for place, name in places:
        arrays[place], hides = _converted(arrays[place], name, backend)
        if hides is not None:
            hidden[name] = hides
    if have_labels:
        ndim = max(arrays[0].ndim, arrays[1].ndim - members)
        check_labels(
            {name: arguments[place] for place, name in places}, ndim, axis, members, extras
        )
    if mask is not None:
        _check_kind(arrays[3], "where", ("bool",), "pass booleans, such as mask != 0", backend)
    if codes is not None:
        _check_kind(arrays[4], "groups", ("int", "uint"), "pass integer codes from 0", backend)
    found = Arguments._make(arrays)
    if hidden:
        found = found._replace(where=_with_masks(found, hidden, axis, members, backend))
    return backend, found


@functools.lru_cache(maxsize=256)
def _survey(*kinds: type) -> tuple[list[tuple[int, str]], bool, bool]:
    """The places and names given, whether all are surely host data, and whether any has labels."""
    places = [place for place in enumerate(Arguments._fields) if kinds[place[0]] is not NoneType]
    are_on_host = all(kind.__module__.partition(".")[0] in _HOST_MODULES for kind in kinds)
    return places, are_on_host, any(map(has_labels, kinds))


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
    if "dask.array" not in sys.modules or _survey(*map(type, arguments))[1]:
        return False
    return any(is_instance(unwrapped(value), "dask.array", "Array") for value in arguments)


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
    if array.dtype not in PLAIN_DTYPES:
        if backend is not NUMPY and array.dtype.name == "bfloat16":
            array = array.astype("float32")
        array = NUMPY.readable(array, name)
    return array if backend is NUMPY else backend.readable(backend.from_numpy(array), name), hidden


def _check_kind(
    array: Array, name: str, kinds: tuple[str, ...], advice: str, backend: Backend
) -> None:
    if backend.dtype_name(array.dtype).startswith(kinds):
        return
    if 0 not in array.shape:  # an empty list has no type of its own
        raise TypeError(f"{name} has dtype {array.dtype}; {advice}")


def _with_masks(
    arrays: Arguments, hidden: dict[str, Array], axis: Any, members: bool, backend: Backend
) -> Array:
    pred = tuple(arrays.y_pred.shape[: -1 if members else None])
    frame, *fitted = frame_data(tuple(arrays.y_true.shape), pred, axis)
    shapes = dict(zip(("y_true", "y_pred"), fitted, strict=True))
    if members and "y_pred" in hidden:
        hidden["y_pred"] = hidden["y_pred"].any(axis=-1)
    masks = (
        mask.reshape(shapes.get(name) or frame_weights(name, mask.shape, frame, axis))
        for name, mask in hidden.items()
    )
    visible = backend.from_numpy(~functools.reduce(numpy.logical_or, masks))
    if arrays.where is None:
        return visible
    shape = frame_weights("where", tuple(arrays.where.shape), frame, axis)
    return visible & backend.xp.reshape(arrays.where, shape)
