"""Fits the arguments of a call to one frame, which makes them a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from xpmetrics._inputs.arguments import Arguments
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame, Shape, check_groups, frame_data, frame_weights
from xpmetrics._plan.graph import Expr, variable
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Y_PRED, Y_TRUE
from xpmetrics._threads import run_together

# Reduces the last axis of `y_pred`, an ensemble or an interval, to a few values per sample.
Members = Callable[[Any, Array, Array], tuple[Array, ...]]


def fit_shapes(
    arguments: Arguments, axis: Any, n_groups: int | None, members: bool
) -> tuple[Frame, dict[str, Shape]]:
    """Return the frame, and by name the shape that fits each given argument to it."""
    y_true, y_pred, weight, mask, codes = arguments
    pred_shape = tuple(y_pred.shape)
    if members and len(pred_shape) <= y_true.ndim:
        raise ValueError(
            f"y_true has shape {tuple(y_true.shape)} and y_pred has shape {pred_shape}: "
            "y_pred needs one more axis, the last, for its members or bounds"
        )
    frame, true, pred = frame_data(tuple(y_true.shape), pred_shape[: -1 if members else None], axis)
    shapes = {"y_true": true, "y_pred": pred + pred_shape[-1:] if members else pred}
    for name, array in (("sample_weight", weight), ("where", mask)):
        if array is not None:
            shapes[name] = frame_weights(name, tuple(array.shape), frame, axis)
    if codes is not None:
        shapes["groups"] = tuple(codes.shape)
        check_groups(shapes["groups"], frame)
        frame = frame._replace(n_groups=n_groups)
    elif n_groups is not None:
        raise TypeError(f"n_groups={n_groups} needs groups, an integer code for each sample")
    return frame, shapes


class Fitting:
    """Makes batches of five arguments that have the shapes of these."""

    def __init__(
        self,
        backend: Backend,
        arguments: Arguments,
        axis: Any,
        n_groups: int | None = None,
        members: Sequence[Members] = (),
    ) -> None:
        self.frame, shapes = fit_shapes(arguments, axis, n_groups, bool(members))
        self._backend, self._members = backend, members
        # The shape for each column of the arguments, or None if it has it already.
        self._columns = [
            (name, place, None if array.shape == shapes[name.detail] else shapes[name.detail])
            for place, name in enumerate((Y_TRUE, Y_PRED, SAMPLE_WEIGHT, MASK))
            if (array := arguments[place]) is not None
        ]
        probes = [probe_members(reduce, shapes["y_pred"][-1]) for reduce in members]
        self.member_columns = [column for columns, _ in probes for column in columns]
        self._selects = all(selects for _, selects in probes)
        # Whether columns lie in the arguments' memory as they would for any others like them.
        self.gives_views = not members or (
            self._selects and all(shape is None for _, _, shape in self._columns[:2])
        )

    def __call__(self, arguments: Sequence[Array]) -> Batch:
        reshape = self._backend.xp.reshape
        columns = {
            name: arguments[place] if shape is None else reshape(arguments[place], shape)
            for name, place, shape in self._columns
        }
        if self._members:
            y_true, y_pred = columns.pop(Y_TRUE), columns.pop(Y_PRED)
            parts = zip(self.member_columns, self.members(y_true, y_pred), strict=True)
            columns = {Y_TRUE: y_true, **dict(parts), **columns}
        return Batch(self._backend, self.frame, columns, arguments[4])

    def members(self, y_true: Array, y_pred: Array) -> list[Array]:
        """The values of `member_columns`."""
        backend = self._backend
        if self._selects:
            return [part for reduce in self._members for part in reduce(backend.xp, y_true, y_pred)]
        is_plain = not (backend.is_traced(y_true, y_pred) or backend.needs_gradient(y_true, y_pred))
        if backend.engine != "cpu" or not is_plain:
            return self._reduced(backend, y_true, y_pred)
        # NumPy sorts short rows five times as fast as torch, and blocks stay in the cache.
        views = backend.view_in_numpy(y_true), backend.view_in_numpy(y_pred)
        if (count := min(*map(len, views), views[1].size // NUMPY.block_size)) < 2:
            parts = self._reduced(NUMPY, *views)
        else:
            blocks = zip(*(numpy.array_split(view, count) for view in views), strict=True)
            jobs = [functools.partial(self._reduced, NUMPY, *block) for block in blocks]
            parts = [numpy.concat(pieces) for pieces in zip(*run_together(jobs), strict=True)]
        return parts if backend is NUMPY else [backend.from_numpy(part) for part in parts]

    def _reduced(self, backend: Backend, y_true: Array, y_pred: Array) -> list[Array]:
        wide = backend.widen(y_true), backend.widen(y_pred)
        with backend.quietly():
            return [part for reduce in self._members for part in reduce(backend.xp, *wide)]


@functools.lru_cache(maxsize=256)
def probe_members(members: Members, size: int) -> tuple[list[Expr], bool]:
    """The columns that `members` gives, and whether it only selects, so needs no widening."""
    y_pred = numpy.zeros((1, size))
    with numpy.errstate(all="ignore"):
        parts = members(numpy, numpy.zeros(1), y_pred)
    columns = [variable((members, index), per_sample=True) for index in range(len(parts))]
    return columns, all(numpy.shares_memory(part, y_pred) for part in parts)
