"""Lists, frames and the other containers of host data, as NumPy arrays."""

import decimal
import itertools
import numbers
import sys
from collections.abc import Mapping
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
    hidden = None
    if isinstance(value, list | tuple) and value and isinstance(value[0], numpy.ndarray):
        if any(isinstance(row, numpy.ma.MaskedArray) for row in value):
            value = numpy.ma.asarray(value)
    if is_instance(value, "numpy.ma", "MaskedArray"):
        hidden = numpy.ma.getmaskarray(value) if value.mask.any() else None
    elif is_instance(value, "pandas", "DataFrame"):
        if all(dtype.kind in "iuf" for dtype in value.dtypes):
            # Nullable columns would otherwise pass through Python objects.
            plain = all(isinstance(dtype, numpy.dtype) for dtype in value.dtypes)
            value = value.to_numpy() if plain else value.to_numpy("float64", na_value=numpy.nan)
    elif is_instance(value, "pandas", "Series"):
        value = value.to_numpy()
    elif is_instance(value, "polars", "DataFrame"):
        # Beside numbers, polars would turn dates into numbers too.
        value = numpy.stack([to_numpy(column, name)[0] for column in value], axis=1)
    elif type(value).__module__.startswith("scipy.sparse"):
        raise TypeError(f"{name} is a sparse {type(value).__name__}; pass {name}.toarray()")

    try:
        array = numpy.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; pad its rows to one length and use where") from error
    if array.dtype.kind == "O":
        array = _from_objects(array if hidden is None else numpy.where(hidden, 0, array), name)
    if array.dtype.kind in _KINDS and array.dtype.name != "bfloat16":
        raise _not_numbers(name, f"{_KINDS[array.dtype.kind]} (dtype {array.dtype})")
    return array, hidden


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
    return (exact.astype("float64") if exact.dtype.kind == "O" else exact).reshape(array.shape)


def _not_numbers(name: str, found: str) -> TypeError:
    advice = _CODES if name == "groups" else "; pass an array of real numbers"
    return TypeError(f"{name} holds {found}{advice}")


def check_labels(arguments: Mapping[str, Any]) -> None:
    """Refuse containers that would pair up differently by label than by position."""
    labelled = [(name, labels) for name, value in arguments.items() if (labels := _labels(value))]
    for (first, ours), (second, theirs) in itertools.combinations(labelled, 2):
        for kind in ours.keys() & theirs.keys():
            if _is_reordered(ours[kind], theirs[kind]):
                raise ValueError(
                    f"{first} and {second} have the same {kind} labels in another order: align "
                    "them (reindex, select or transpose), or pass arrays to pair them by position"
                )


def _labels(value: Any) -> dict[str, Any]:
    if is_instance(value, "pandas", "Series"):
        return {"index": value.index}
    if is_instance(value, "pandas", "DataFrame"):
        return {"index": value.index, "column": value.columns}
    if is_instance(value, "polars", "DataFrame"):
        return {"column": value.columns}
    if is_instance(value, "xarray", "DataArray"):
        return {"dimension": value.dims} | {repr(d): index for d, index in value.indexes.items()}
    return {}


def _is_reordered(ours: Any, theirs: Any) -> bool:
    if ours is theirs or len(ours) != len(theirs):
        return False
    if hasattr(ours, "equals") and hasattr(theirs, "equals"):
        return not ours.equals(theirs) and ours.isin(theirs).all() and theirs.isin(ours).all()
    return list(ours) != list(theirs) and set(ours) == set(theirs)
