"""Lends arrays in host memory to NumPy, where their own library would be slow or less exact."""

from collections.abc import Iterable
from typing import Any

from xpmetrics._engines import forced_engine
from xpmetrics._inputs.backends import NUMPY, Array, Backend, backend_of
from xpmetrics._scores import Scores


def worker_for(owner: Backend, arrays: Iterable[Array] = ()) -> Backend:
    """The backend that works on arrays of `owner`."""
    lends = owner.lends and forced_engine() is None and not owner.is_traced(*arrays)
    return NUMPY if lends else owner


def lent(owner: Backend, values: Iterable[Any]) -> tuple[Any, ...]:
    """NumPy's views of the owner's arrays among `values`, and the rest as they are."""
    view = owner.view_in_numpy
    return tuple([v if v is None or backend_of(v) is not owner else view(v) for v in values])


def dtype_for(worker: Backend, owner: Backend, dtype: Any) -> Any:
    return dtype if worker is owner else NUMPY.xp.dtype(owner.dtype_name(dtype))


def given_back(owner: Backend, result: Any) -> Any:
    """A fresh result of NumPy's, one array or `Scores`, as the owner's."""
    if type(result) is Scores:
        return result._with_values(owner.adopt_rows)
    return owner.adopt(NUMPY.xp.asarray(result))
