"""Lends arrays in host memory to NumPy, where their own library would be slow or less exact."""

from collections.abc import Iterable
from typing import Any

from xpmetrics._engines import forced_engine
from xpmetrics._inputs.arguments import as_array
from xpmetrics._inputs.backends import NUMPY, Array, Backend, backend_of
from xpmetrics._request import Extras, Request
from xpmetrics._scores import Scores


def worker_for(
    owner: Backend, arrays: Iterable[Array] = (), *, many_calls: bool = False
) -> Backend:
    """The backend that works on arrays of `owner`. Over `many_calls`, NumPy also beats torch."""
    lends = owner.lends or (many_calls and owner.engine == "cpu")
    return NUMPY if lends and forced_engine() is None and not owner.is_traced(*arrays) else owner


def views_of(owner: Backend, arguments: Iterable[Array | None]) -> list[Array]:
    view = owner.view_in_numpy
    return [None if array is None else view(array) for array in arguments]


def lent(request: Request, owner: Backend, extras: Extras) -> Extras:
    """NumPy's views of the owner's arrays among `extras`, and host data as it is."""
    return tuple(
        extra
        if backend_of(extra) in (None, NUMPY)
        else owner.view_in_numpy(as_array(extra, request.name_of_extra(position), owner))
        for position, extra in enumerate(extras)
    )


def dtype_for(worker: Backend, owner: Backend, dtype: Any) -> Any:
    return dtype if worker is owner else NUMPY.xp.dtype(owner.dtype_name(dtype))


def given_back(owner: Backend, result: Any) -> Any:
    """A fresh result of NumPy's, one array or `Scores`, as the owner's."""
    if type(result) is Scores:
        return result._with_values(owner.adopt_rows)
    return owner.adopt(NUMPY.xp.asarray(result))
