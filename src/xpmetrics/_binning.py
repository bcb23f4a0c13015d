"""Counts pairs of values on a grid, on the device that holds them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from xpmetrics._calls import batch_of, check_frame
from xpmetrics._engines import Output, choose_engine, execute
from xpmetrics._engines.execute import run_stages
from xpmetrics._faults import raise_if_bad_samples
from xpmetrics._inputs.arguments import Arguments, gather
from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._inputs.indexing import bin_totals
from xpmetrics._metric import request_of
from xpmetrics._plan.graph import WEIGHT, Expr, as_number, where
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.plan import SAMPLE_WEIGHT, Plan, make_plan
from xpmetrics._plan.scan import Sampling
from xpmetrics._threads import run_together, thread_limit

_HOST_BLOCK, _DEVICE_BLOCK = 2**19, 2**23  # pairs

Span = tuple[float, float]


class Survey(NamedTuple):
    across: Span
    up: Span
    finite: int
    not_finite: int


class Points:
    """Every element of the data as a point, whose coordinates are two expressions."""

    def __init__(self, given: Arguments, across: Expr, up: Expr) -> None:
        request, _ = request_of("mean_absolute_error", {}, True)  # for its rules about input
        backend, arguments = gather(given)
        batch = batch_of(request, backend, arguments)
        check_frame(request, batch.frame)
        columns = {name: backend.detach(column) for name, column in batch.columns.items()}
        self._batch = Batch(backend, _pooled(batch.frame.shape), columns)
        raise_if_bad_samples(request, self._batch, needs_weight=True)
        self._engine = choose_engine(backend, columns.values())
        self._sampling, self._coordinates = request.sampling(columns), (across, up)

    def survey(self) -> Survey:
        """The spans of the finite points."""
        xp, backend, keep = Namespace(), self._batch.backend, self._sampling.keep
        across, up = self._coordinates
        finite = xp.isfinite(across) & xp.isfinite(up)
        bounds = [xp.max(where(finite, x, -math.inf)) for x in (-across, across, -up, up)]
        plan = make_plan([*bounds, WEIGHT, xp.sum(~finite)], Sampling(keep, as_number(keep)))
        found = execute(plan, self._batch, self._engine, Output((6,), backend.float))
        left, right, bottom, top, kept, not_finite = backend.to_numpy(found).tolist()
        return Survey((-left, right), (-bottom, top), round(kept - not_finite), round(not_finite))

    def totals(self, spans: tuple[Span, Span], bins: int) -> Array:
        """The weight in each cell, as a NumPy array indexed by (across, up)."""
        xp, batch = Namespace(), self._batch
        inside, places = self._sampling.keep, []
        for x, (low, high) in zip(self._coordinates, spans, strict=True):
            inside &= (low <= x) & (x <= high)
            places.append(xp.minimum(xp.floor((x - low) * (bins / (high - low))), bins - 1))
        cell = where(inside, places[0] * bins + places[1], bins**2)
        weights = [where(inside, SAMPLE_WEIGHT, 0)] if SAMPLE_WEIGHT in batch.columns else []
        plan = make_plan([cell, *weights], self._sampling)

        shape = batch.frame.shape
        axis = max(range(len(shape)), key=shape.__getitem__)
        block = _HOST_BLOCK if batch.backend.on_host else _DEVICE_BLOCK
        step = max(1, block * shape[axis] // batch.frame.samples)
        rows = [slice(at, min(at + step, shape[axis])) for at in range(0, shape[axis], step)]
        threads = min(len(rows), thread_limit()) if self._engine.name == "cpu" else 1
        count = functools.partial(self._count, plan, bins**2 + 1, axis)
        shares = run_together([functools.partial(count, rows[i::threads]) for i in range(threads)])
        return numpy.sum(shares, axis=0)[:-1].reshape(bins, bins)

    def _count(self, plan: Plan, cells: int, axis: int, blocks: Sequence[slice]) -> Array:
        backend = self._batch.backend
        xp, totals, output = backend.xp, numpy.zeros(cells), Output((0,), backend.float)
        with backend.quietly():
            integer = xp.arange(0, device=backend.device).dtype
            for rows in blocks:
                block = self._batch.sliced(axis, rows.start, rows.stop)
                stores = run_stages(plan, block, self._engine, output, block.columns)[1]
                cell, *weights = (store[0, :] for store in stores)
                found = bin_totals(backend, xp.astype(cell, integer), cells, *weights)
                totals += backend.to_numpy(found)
        return totals


def _pooled(shape: tuple[int, ...]) -> Frame:
    return Frame(shape, tuple(range(len(shape))))
