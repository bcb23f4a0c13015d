"""Builds the Dask graph of a call."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask.array
import numpy
from dask.graph_manipulation import bind

from xpmetrics._chunked.arrays import Chunked
from xpmetrics._chunked.scores import LazyScores
from xpmetrics._chunked.tasks import Pass, average_outputs, checked_outputs, chunked_plan
from xpmetrics._ending import Ending
from xpmetrics._engines import forced_engine
from xpmetrics._inputs.arguments import as_array
from xpmetrics._inputs.backends import Array
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Series
from xpmetrics._plan.scan import Scan
from xpmetrics._request import Extras, Request

_FAN_IN = 8  # states that one task merges


def score_chunks(
    request: Request, data: Chunked, naive: Mapping[Expr, Array], extras: Extras
) -> Any:
    backend, frame, arrays = data.backend, data.frame, data.arrays
    dtype = backend.result_dtype(arrays["y_true"], arrays["y_pred"])
    ending = Ending(request, backend, frame, dtype)
    ending.check(extras)
    may_raise = backend.on_host or request.spec.nan_policy == "raise"
    is_portable = forced_engine() is not None

    # A table holds scores that a later pass is given, one in each row.
    tables = [_as_table(data, list(naive.values()))] if naive else []
    places = {name: (0, row) for row, name in enumerate(naive)}
    plan = chunked_plan(request, "sample_weight" in arrays, "where" in arrays)
    for stage, (scan, _) in enumerate(plan.stages):
        if stage:
            # Sharing chunks between passes would hold all of them in memory in between.
            arrays = bind(arrays, tables[-1], assume_layers=False)
        givens = tuple(places[name] for name in scan.givens)
        task = Pass(request, frame, tuple(arrays), stage, givens, may_raise, is_portable)
        places |= {name: (len(tables), row) for row, name in enumerate(scan.scores)}
        tables.append(_run_pass(task, scan, data._replace(arrays=arrays), tables))

    weights = data.arrays.get("sample_weight")
    needs_weight = (
        weights is not None
        and not ("where" in arrays or request.spec.nan_policy == "omit")
        and all(weights.numblocks[axis] == 1 for axis in frame.output_axes)
    )
    raw = tables[-1].map_blocks(
        functools.partial(
            checked_outputs, request=request, may_raise=may_raise, needs_weight=needs_weight
        ),
        chunks=((len(request.outputs),), *tables[-1].chunks[1:]),
        meta=tables[-1]._meta,
    )
    if ending.averages:
        # Only the weights of the outputs travel to the worker, not a training series.
        multioutput = request.spec.multioutput
        shares = tuple(
            as_array(extra, "multioutput", backend) if multioutput == Series(position) else None
            for position, extra in enumerate(extras)
        )
        average = functools.partial(average_outputs, request, frame, dtype, shares, is_portable)
        whole = dask.delayed(average, name=f"average-{dask.base.tokenize(average)}", pure=True)(raw)
        shape = ending.result.shape
        result = dask.array.from_delayed(whole, shape, meta=_meta(data, len(shape), dtype))
    else:
        result = raw.squeeze(tuple(2 + axis for axis in frame.axes))
        # Indexing gives the scalar that NumPy's callers expect, where a reshape gives a 0-d array.
        result = result.astype(dtype).reshape((1, *ending.result.shape))[0]
    return result if request.spec.single else LazyScores(request.keys, result)


def _run_pass(task: Pass, scan: Scan, data: Chunked, tables: Sequence[Array]) -> Array:
    frame = data.frame
    axes, unused = tuple(range(len(frame.shape))), itertools.count(-1, -1)
    meta = _meta(data, 2 + len(axes))

    def table_index() -> tuple[int, ...]:
        """The rows and groups of a table are always taken whole."""
        return next(unused), next(unused), *axes

    def blockwise(function: Callable[..., Array], rows: int, *inputs: Any, **more: Any) -> Array:
        for table in tables:
            inputs += table, table_index()
        index = table_index()
        new_axes = {index[0]: rows, index[1]: frame.result_shape[0]}
        return dask.array.blockwise(
            function, index, *inputs, new_axes=new_axes, meta=meta, concatenate=True,
            align_arrays=False, **more,
        )  # fmt: skip

    chunks = (part for name, array in data.arrays.items() for part in (array, data.indices[name]))
    shrunk = dict.fromkeys(frame.axes, 1) | {a: data.chunks[a] for a in frame.output_axes}
    states = blockwise(task.scan_chunk, len(scan.statistics), *chunks, adjust_chunks=shrunk)
    state = dask.array.reduction(
        states, task.merge, task.merge, axis=tuple(2 + axis for axis in frame.axes),
        keepdims=True, dtype=meta.dtype, split_every=_FAN_IN, name="merge_states", meta=meta,
    )  # fmt: skip
    return blockwise(task.finish, len(scan.scores), state, table_index())


def _as_table(data: Chunked, summaries: list[Array]) -> Array:
    frame, xp = data.frame, data.backend.xp
    chunks = [(1,) if axis in frame.axes else sizes for axis, sizes in enumerate(data.chunks)]
    shape = len(summaries), frame.result_shape[0], *map(sum, chunks)
    table = xp.reshape(xp.stack(summaries), shape)
    return dask.array.from_array(table, (-1, -1, *chunks), asarray=False)


def _meta(data: Chunked, ndim: int, dtype: Any = numpy.float64) -> Array:
    return data.backend.xp.empty((0,) * ndim, dtype=dtype)
