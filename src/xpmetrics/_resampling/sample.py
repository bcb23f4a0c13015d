"""The data of a bootstrap, laid out so that one plan scores a whole block of resamples."""

import functools
import math
from collections.abc import Mapping, Sequence

from xpmetrics._ending import Ending
from xpmetrics._engines import Output, choose_engine, execute
from xpmetrics._engines.execute import run_stages
from xpmetrics._engines.portable.arithmetic import arithmetic
from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.backends.base import ELEMENT_SIZES
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._inputs.indexing import take
from xpmetrics._naive import naive_scores
from xpmetrics._plan.graph import COUNT, WEIGHT, Expr, interpret, rebuilt, variable, walk, where
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Y_TRUE, Plan, make_plan, make_sampling
from xpmetrics._plan.scan import EVERY_SAMPLE, Sampling
from xpmetrics._request import Extras, Request
from xpmetrics._resampling.draws import Rows

COPIES = variable("copies", per_sample=True)  # of a row in a resample

# Wider rows stay where they are, and are weighted by their copies instead of being gathered.
_WIDEST_GATHER = 64  # bytes
# What an order step holds per sample: its stored term, sorting space and result, in float64.
_STEP_BYTES = 48


class Sample:
    """One prediction, or two of the same truth, whose scores are then subtracted.

    Columns have a first axis for resamples, then the output axes, then one axis of rows.
    """

    def __init__(self, request: Request, batches: Sequence[Batch], extras: Extras) -> None:
        self._request, self._extras, self._predictions = request, extras, len(batches)
        self.backend, self._frame = batches[0].backend, batches[0].frame
        self.rows = self._frame.samples
        self._givens = naive_scores(request, self.backend, self._frame, extras)
        self._outputs, data = request.outputs, list(request.data)
        columns = dict(batches[0].columns)
        for second in batches[1:]:
            names = {c: variable(("second", c), per_sample=True) for c in data if c is not Y_TRUE}
            columns |= {name: second.columns[column] for column, name in names.items()}
            if MASK in second.columns:  # numpy.ma may hide other rows in each prediction
                columns[MASK] = second.columns[MASK] & columns.get(MASK, True)
            self._outputs += _substituted(request.outputs, names)
            data += names.values()
        self._columns = {name: self._with_rows_last(column) for name, column in columns.items()}
        self._sampling = make_sampling(
            data,
            weighted=SAMPLE_WEIGHT in columns,
            masked=MASK in columns,
            omit=request.spec.nan_policy == "omit",
        )
        self.engine = choose_engine(self.backend, columns.values())
        self.is_traced = self.backend.is_traced(*columns.values())
        if request.is_ordered:
            self._attach_neighbours()
        self._row_bytes = sum(
            ELEMENT_SIZES[self.backend.dtype_name(column.dtype)] * math.prod(column.shape[:-1])
            for column in self._columns.values()
        )

    def rows_that_count(self) -> Array | None:
        """Whether any output keeps each row. None if all do."""
        if self._sampling is EVERY_SAMPLE:
            return None
        xp = self.backend.xp
        (keep,) = arithmetic(self.backend, False)((self._sampling.keep,), self._columns)
        return xp.broadcast_to(xp.any(keep, axis=tuple(range(keep.ndim - 1))), (self.rows,))

    def bytes_per_resample(self, scheme: Rows) -> int:
        """Roughly the working memory of `resampled`."""
        plan, outputs = _plan(self._outputs, self._sampling, False), self._frame.outputs
        steps = sum(len(stage.steps) for stage in plan.stages)
        per_row = self._row_bytes if self._gathers(scheme) else 32
        per_output = 16 * len(self._outputs) + self.rows * steps * _STEP_BYTES
        return self.rows * per_row + outputs * per_output

    def estimate(self) -> Array:
        """The scores of the data as it is, in the shape that `resampled` gives for one resample."""
        return self._scores(self._columns, 1, self.rows)

    def resampled(self, scheme: Rows, drawn: Array) -> Array:
        """The scores of the resamples `drawn`, as (metrics, resamples, ...)."""
        xp, count = self.backend.xp, drawn.shape[0]
        ones = (1,) * len(self._frame.output_axes)
        if not self._gathers(scheme):
            copies = xp.reshape(scheme.copies(drawn), (count, *ones, self.rows))
            return self._scores(self._columns | {COPIES: copies}, count, self.rows)
        columns = dict(self._columns)
        for name, column in self._columns.items():
            if column.shape[-1] > 1:
                columns[name] = xp.moveaxis(take(self.backend, column[0, ...], drawn), -2, 0)
        if scheme.used_places is not None:
            columns[COPIES] = xp.reshape(scheme.used_places, (1, *ones, scheme.places))
        return self._scores(columns, count, scheme.places)

    def _gathers(self, scheme: Rows) -> bool:
        return scheme.has_equal_lengths and self._row_bytes <= _WIDEST_GATHER

    def _scores(self, columns: dict[Expr, Array], count: int, rows: int) -> Array:
        backend, xp, outputs = self.backend, self.backend.xp, self._frame.outputs
        # To the ending, resamples are what groups are: a first axis that is never averaged.
        ending = Ending(self._request, backend, self._frame._replace(n_groups=count), backend.float)
        givens = {
            name: xp.reshape(xp.broadcast_to(given, (count, outputs)), (1, -1))
            for name, given in self._givens.items()
        }
        scores = execute(
            _plan(self._outputs, self._sampling, COPIES in columns),
            self._batch(columns, count, rows),
            self.engine,
            Output((self._predictions, *ending.output.shape), backend.float),
            givens,
        )
        each = [scores[index, ...] for index in range(self._predictions)]
        if ending.averages:
            each = [ending.averaged(raw, self.engine, self._extras) for raw in each]
        return each[0] if len(each) == 1 else each[0] - each[1]

    def _batch(self, columns: dict[Expr, Array], count: int, rows: int) -> Batch:
        shape = (count, *self._frame.output_shape, rows)
        return Batch(self.backend, Frame(shape, (len(shape) - 1,)), columns)

    def _with_rows_last(self, column: Array) -> Array:
        """Size-1 output axes stay so: a truth that many models share is never copied for each."""
        xp, frame = self.backend.xp, self._frame
        outputs = tuple(column.shape[axis] for axis in frame.output_axes)
        ordered = xp.permute_dims(column, frame.output_axes + frame.axes)
        if math.prod(ordered.shape[len(outputs) :]) not in (1, frame.samples):
            ordered = xp.broadcast_to(ordered, (*outputs, *(frame.shape[a] for a in frame.axes)))
        return xp.reshape(ordered, (1, *outputs, -1))

    def _attach_neighbours(self) -> None:
        """A row travels with the row before it in the data, so the seams of blocks add no steps."""
        lags = [e for e in walk(self._outputs) if e.op == "previous"]
        batch = self._batch(self._columns, 1, self.rows)
        plan, output = make_plan(lags, self._sampling), Output((0,), self.backend.float)
        _, stored = run_stages(plan, batch, self.engine, output, self._columns | self._givens)
        names = {lag: variable(("lag", index), per_sample=True) for index, lag in enumerate(lags)}
        self._columns |= dict(zip(names.values(), map(batch.from_rows, stored), strict=True))
        self._outputs = _substituted(self._outputs, names)


def _substituted(outputs: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    return tuple(interpret(outputs, replacements, rebuilt))


@functools.lru_cache(maxsize=256)
def _plan(outputs: tuple[Expr, ...], sampling: Sampling, has_copies: bool) -> Plan:
    if has_copies:
        xp, keep = Namespace(), COPIES > 0
        is_weighted = SAMPLE_WEIGHT in set(walk(sampling))
        if sampling is not EVERY_SAMPLE:
            keep &= sampling.keep
        sampling = Sampling(keep, where(keep, sampling.weight * COPIES, 0))
        # Unlike a weight, a copy adds to the number of samples.
        count = xp.round(xp.sum(1 / SAMPLE_WEIGHT)) if is_weighted else WEIGHT
        outputs = _substituted(outputs, {COUNT: count})
    return make_plan(outputs, sampling)
