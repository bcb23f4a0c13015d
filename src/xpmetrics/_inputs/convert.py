"""Lists, frames and the other containers of host data, as NumPy arrays."""

import decimal
import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy

from xpmetrics._inputs.backends import Array, is_instance, is_subclass

_KINDS = {
    "U": "text", "S": "text", "T": "text", "M": "dates", "m": "durations",
    "c": "complex numbers", "V": "records",
}  # fmt: skip
_CODES = "; make integer codes with numpy.unique(labels, return_inverse=True)[1]"
# What every engine reads as it is.
PLAIN_DTYPES = frozenset(map(numpy.dtype, "?bBhHiIlLqQefd"))
_POLARS_NUMBERS = {"Float32", "Float64"} | {
    f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}
_DEEPEST = 64  # as NumPy's axes. A list may contain itself.
_WIDE_FRAME = 12  # fewer columns are converted in the time that polars takes to wake its threads


def to_numpy(value: Any, name: str) -> tuple[Array, Array | None]:
    """Return the numbers in `value`, missing ones as NaN, and what a `numpy.ma` mask hides."""
    container: type = type(value)
    if container is not numpy.ndarray:
        value = _decoder(container)(value, name)
    if type(value) is numpy.ndarray and value.dtype in PLAIN_DTYPES:
        return value, None
    try:
        array = numpy.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; pad its rows to one length and use where") from error
    except (TypeError, RuntimeError) as error:
        kind = type(value).__name__
        raise TypeError(f"{name} is a {kind} that NumPy cannot read; pass one array") from error
    if array.dtype.kind in _KINDS and array.dtype.name != "bfloat16":
        raise _not_numbers(name, f"{_KINDS[array.dtype.kind]} (dtype {array.dtype})")

    hidden = _mask(value, array.shape)
    if hidden is not None and (array.dtype.kind == "O" or name == "groups"):
        array = numpy.where(hidden, 0, array)  # a fill value is not a number, nor a group
    return (_from_objects(array, name) if array.dtype.kind == "O" else array), hidden


@functools.lru_cache(maxsize=256)
def _decoder(kind: type) -> Callable[[Any, str], Any]:
    """What takes apart a container that NumPy would convert wrongly or slowly."""
    for module, name, decode in (
        ("pandas", "Series", _from_pandas_series),
        ("pandas", "DataFrame", _from_pandas_frame),
        ("polars", "Series", _from_polars_series),
        ("polars", "DataFrame", _from_polars_frame),
        ("pyarrow", "ChunkedArray", _from_arrow_chunks),
        ("pyarrow", "Table", _from_arrow_table),
        ("pyarrow", "RecordBatch", _from_arrow_table),
    ):
        if is_subclass(kind, module, name):
            return decode
    return _refuse_sparse if kind.__module__.startswith("scipy.sparse") else _unless_lazy


def _from_pandas_series(series: Any, name: str) -> Any:
    # numpy.asarray takes five times as long.
    return series.values if isinstance(series.dtype, numpy.dtype) else series


def _from_pandas_frame(frame: Any, name: str) -> Array:
    dtypes = frame.dtypes.values
    if all(isinstance(dtype, numpy.dtype) and dtype.kind in "iuf" for dtype in set(dtypes)):
        return frame.to_numpy()
    return _from_columns([column for _, column in frame.items()], len(frame), name)


def _from_polars_series(series: Any, name: str) -> Array:
    if (kind := type(series.dtype).__name__) == "Struct":
        raise _not_numbers(name, "records")
    return (series.cast(float) if kind.endswith("Int128") else series).to_numpy()


def _from_polars_frame(frame: Any, name: str) -> Array:
    if frame.width >= _WIDE_FRAME:
        kinds = set(map(type, frame.dtypes))
        if len(kinds) == 1 and kinds.pop().__name__ in _POLARS_NUMBERS:
            return frame.to_numpy()
    return _from_columns(frame.get_columns(), len(frame), name)


def _from_arrow_chunks(chunks: Any, name: str) -> Any:
    # In a dictionary, a null would read as one of the values.
    return chunks.cast(chunks.type.value_type) if hasattr(chunks.type, "index_type") else chunks


def _from_arrow_table(table: Any, name: str) -> Array:
    return _from_columns(table.columns, len(table), name)


def _from_columns(columns: list[Any], rows: int, name: str) -> Array:
    """As a whole, a frame can turn dates and missing categories into numbers."""
    converted = [to_numpy(column, name)[0] for column in columns]
    return numpy.array(converted).swapaxes(0, 1) if converted else numpy.empty((rows, 0))


def _refuse_sparse(value: Any, name: str) -> NoReturn:
    raise TypeError(f"{name} is a sparse {type(value).__name__}; pass {name}.toarray()")


def _unless_lazy(value: Any, name: str) -> Any:
    """NumPy would compute a Dask collection, alone or in a list, and bring all of it here."""
    first = value
    for _ in range(_DEEPEST):
        if not (isinstance(first, list | tuple) and first):
            break
        first = first[0]
    if hasattr(type(first), "__dask_graph__") and first.__dask_graph__() is not None:
        raise TypeError(
            f"{name} holds a Dask {type(first).__name__}, which would be gathered here. Only the "
            "data of a metric function or of evaluate may be a Dask array: call .compute() first"
        )
    return value


def _mask(value: Any, shape: tuple[int, ...]) -> Array | None:
    """What masked arrays hide, at any depth of a list."""
    if is_instance(value, "numpy.ma", "MaskedArray"):
        return numpy.ma.getmaskarray(value) if value.mask.any() else None
    if len(shape) < 2 or not isinstance(value, list | tuple):
        return None
    if len(shape) == 2 and set(map(type, value)) <= {list, tuple, numpy.ndarray}:
        return None
    masks = [_mask(row, shape[1:]) for row in value]
    if all(mask is None for mask in masks):
        return None
    return numpy.stack([numpy.zeros(shape[1:], bool) if m is None else m for m in masks])


def _from_objects(array: Array, name: str) -> Array:
    missing = {type(None), type(getattr(sys.modules.get("pandas"), "NA", None))}
    kinds = set(map(type, array.flat))
    for kind in kinds - missing:
        is_number = issubclass(kind, numbers.Real | decimal.Decimal | numpy.bool_)
        if issubclass(kind, list | tuple | numpy.ndarray):
            raise ValueError(f"{name} is ragged or nested; pass a rectangular array of numbers")
        if not is_number or issubclass(kind, numpy.timedelta64):
            raise _not_numbers(name, "text" if issubclass(kind, str | bytes) else kind.__name__)
    values = [numpy.nan if type(value) in missing else value for value in array.flat]
    exact = numpy.array(values)  # keeps masks boolean and codes whole
    try:
        return (exact.astype("float64") if exact.dtype.kind == "O" else exact).reshape(array.shape)
    except OverflowError as error:
        raise ValueError(f"{name} holds a number beyond a float's range; rescale it") from error


def _not_numbers(name: str, found: str) -> TypeError:
    advice = _CODES if name in ("groups", "clusters") else "; pass an array of real numbers"
    return TypeError(f"{name} holds {found}{advice}")
