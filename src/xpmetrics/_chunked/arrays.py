"""Lines up a call's arguments as Dask arrays with the same chunks."""

import math
from typing import Any, NamedTuple

import dask.array
import numpy

from xpmetrics._inputs.arguments import Arguments, gather, unwrapped
from xpmetrics._inputs.backends import NUMPY, Array, Backend, backend_of
from xpmetrics._inputs.convert import to_numpy
from xpmetrics._inputs.fitting import fit_shapes
from xpmetrics._inputs.frame import Frame
from xpmetrics._inputs.labels import check_labels
from xpmetrics._plan.graph import STEPS, walk
from xpmetrics._request import Extras, Request


class Chunked(NamedTuple):
    """`arrays` are the arguments that were given, by name, and `indices` number their axes."""

    backend: Backend  # of the chunks
    frame: Frame
    arrays: dict[str, Array]
    indices: dict[str, tuple[int, ...]]
    chunks: tuple[tuple[int, ...], ...]  # along each axis of the frame


def line_up(request: Request, given: Arguments, extras: Extras) -> Chunked:
    for key, score in zip(request.keys, request.scores, strict=True):
        if any(e.op in STEPS for e in walk([score])):
            raise ValueError(
                f"{key} needs all samples in one place, to sort them or to follow their order; "
                "call .compute() on the Dask arrays if they fit in memory"
            )
    spec, members = request.spec, bool(request.members)
    named = {name: value for name, value in given._asdict().items() if value is not None}
    arrays = {name: _as_array(unwrapped(value), name) for name, value in named.items()}
    stand_ins = dict.fromkeys(Arguments._fields) | {n: _stand_in(a) for n, a in arrays.items()}
    backend, _ = gather(Arguments(**stand_ins), spec.axis, members=members)
    if backend is not NUMPY and backend.name != "CuPy":
        raise TypeError(f"Dask holds NumPy or CuPy chunks, so it cannot take data in {backend}")

    n_groups = spec.n_groups
    if "groups" in arrays and n_groups is None:
        n_groups = max(1, int(dask.compute(arrays["groups"].max())[0]) + 1)
    frame, shapes = fit_shapes(Arguments(**arrays), spec.axis, n_groups, members)
    ndim = len(frame.shape)
    check_labels(named, ndim, spec.axis, members, extras)
    arrays = {name: array.reshape(shapes[name]) for name, array in arrays.items()}
    indices = {
        name: frame.axes if name == "groups" else tuple(range(array.ndim))
        for name, array in arrays.items()
    }

    lazy = [name for name, array in arrays.items() if isinstance(array, dask.array.Array)]
    pairs = (part for name in lazy for part in (arrays[name], indices[name]))
    common, _ = dask.array.unify_chunks(*pairs)
    # Members are reduced within a chunk, so their axis stays whole.
    chunks = tuple(
        common[axis] if sum(common.get(axis, ())) == size else (size,)
        for axis, size in enumerate(frame.shape)
    )
    for name, array in arrays.items():
        sizes = zip(indices[name], array.shape, strict=True)
        own = tuple(chunks[a] if a < ndim and n == frame.shape[a] else (n,) for a, n in sizes)
        if name in lazy:
            arrays[name] = array.rechunk(own)
        else:
            arrays[name] = dask.array.from_array(array, own, name=False, asarray=False)
    return Chunked(backend, frame, arrays, indices, chunks)


def _as_array(value: Any, name: str) -> Array:
    if isinstance(value, dask.array.Array):
        if any(map(math.isnan, value.shape)):
            raise ValueError(f"{name} has chunks of unknown size; call .compute_chunk_sizes()")
        return value
    if backend_of(value) not in (None, NUMPY):
        return value
    array, hidden = to_numpy(value, name)
    return array if hidden is None else numpy.ma.MaskedArray(array, hidden)


def _stand_in(array: Array) -> Array:
    """One element of the same library and dtype, so that bad types fail before any work."""
    chunk = array._meta if isinstance(array, dask.array.Array) else array
    backend = backend_of(chunk) or NUMPY
    return backend.xp.zeros((1,) * array.ndim, dtype=array.dtype, device=backend.device)
