"""Lists, frames and the other containers of host data, as NumPy arrays."""

import decimal
import numbers
import sys
from typing import Any

import numpy

from xpmetrics._inputs.backends import Array, is_instance

_KINDS = {
    "U": "text", "S": "text", "T": "text", "M": "dates", "m": "durations",
    "c": "complex numbers", "V": "records",
}  # fmt: skip
_CODES = "; make integer codes with numpy.unique(labels, return_inverse=True)[1]"


def to_numpy(value: Any, name: str) -> tuple[Array, Array | None]:
    """Return the numbers in `value`, missing ones as NaN, and what a `numpy.ma` mask hides."""
    if type(value) is not numpy.ndarray:
        value = _decoded(value, name)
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


def _decoded(value: Any, name: str) -> Any:
    """Take apart what its own library would convert wrongly."""
    if is_instance(value, "pandas", "Series") and isinstance(value.dtype, numpy.dtype):
        return value.values  # eight times faster than numpy.asarray
    if "dask" in sys.modules:
        _refuse_lazy(value, name)
    if type(value) is list:
        return value
    if type(value).__module__.startswith("scipy.sparse"):
        raise TypeError(f"{name} is a sparse {type(value).__name__}; pass {name}.toarray()")
    if is_instance(value, "polars", "Series"):
        if (kind := type(value.dtype).__name__) == "Struct":
            raise _not_numbers(name, "records")
        return (value.cast(float) if kind.endswith("Int128") else value).to_numpy()
    if is_instance(value, "pyarrow", "ChunkedArray") and hasattr(value.type, "index_type"):
        return value.cast(value.type.value_type)  # or a null would read as one of the values
    if is_instance(value, "pandas", "DataFrame") and all(map(_is_plain, value.dtypes.values)):
        return value.to_numpy()
    columns = _columns(value)
    if columns is None:
        return value
    # As a whole, a frame can turn dates and missing categories into numbers.
    converted = [to_numpy(column, name)[0] for column in columns]
    return numpy.stack(converted).swapaxes(0, 1) if converted else numpy.empty((len(value), 0))


def _refuse_lazy(value: Any, name: str) -> None:
    """NumPy would compute a Dask collection, alone or in a list, and bring all of it here."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(
            f"{name} holds a Dask {type(value).__name__}, which would be gathered here. Only the "
            "data of a metric function or of evaluate may be a Dask array: call .compute() first"
        )


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, numpy.dtype) and dtype.kind in "iuf"


def _columns(value: Any) -> Any:
    """The columns of a frame, or None for anything else."""
    if is_instance(value, "pandas", "DataFrame"):
        return [column for _, column in value.items()]
    if is_instance(value, "polars", "DataFrame"):
        return value.get_columns()
    if is_instance(value, "pyarrow", "Table") or is_instance(value, "pyarrow", "RecordBatch"):
        return value.columns
    return None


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
