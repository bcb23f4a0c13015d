"""The data of a bootstrap, laid out so that one plan scores a whole block of resamples."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from xpmetrics._cache import remember
from xpmetrics._ending import Ending
from xpmetrics._engines import Output, choose_engine
from xpmetrics._engines.execute import run_stages
from xpmetrics._engines.portable.arithmetic import arithmetic
from xpmetrics._engines.runner import make_runner
from xpmetrics._inputs.backends import NUMPY, Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._naive import NaiveScores
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Y_TRUE
from xpmetrics._plan.scan import EVERY_SAMPLE
from xpmetrics._request import Extras, Request
from xpmetrics._resampling import formulas as rewrite
from xpmetrics._resampling.draws import Source
from xpmetrics._resampling.formulas import Formulas, plan_of

Columns = dict[Expr, Array]


class Sample(NamedTuple):
    """Columns have a first axis for resamples, then the output axes, then one axis of rows."""

    formulas: Formulas
    columns: Columns
    givens: Columns
    extras: Extras


class Scorer:
    """Serves all data that lies in memory as the batches do, and keeps none of it.

    There is one prediction, or two of the same truth, whose scores are then subtracted.
    """

    def __init__(self, request: Request, batches: Sequence[Batch]) -> None:
        self._request, self._predictions = request, len(batches)
        backend, frame, _, _ = batches[0]
        self.backend, self.frame, self.rows = backend, frame, frame.samples
        columns = self._joined(batches)
        weighted, masked = SAMPLE_WEIGHT in columns, MASK in columns
        self._formulas = rewrite.formulas_of(request, len(batches), weighted, masked)
        self.engine = choose_engine(backend, columns.values())
        self.can_read = backend.on_host and not backend.is_traced(*columns.values())
        self.is_compiled = backend is NUMPY and self.engine.name == "cpu"
        self._naive = NaiveScores(request, backend, frame)
        self._prepared: dict[Hashable, Callable[[list[Array], Extras], Array]] = {}

    def sample(self, batches: Sequence[Batch], extras: Extras) -> Sample:
        columns = {name: self._with_rows_last(a) for name, a in self._joined(batches).items()}
        givens = self._naive(extras) if extras else {}
        sample = Sample(self._formulas, columns, givens, extras)
        if not self._request.is_ordered:
            return sample
        # A row travels with the row before it in the data, so the seams of blocks add no steps.
        lags = rewrite.lags_of(self._formulas)
        formulas, names = rewrite.with_stored(self._formulas, lags)
        stored = zip(names, self.terms(sample, lags), strict=True)
        return Sample(formulas, columns | dict(stored), givens, extras)

    def source(self, sample: Sample) -> Source:
        """Only rows that some output keeps are drawn."""
        keep, xp = None, self.backend.xp
        if (sampling := sample.formulas.sampling) is not EVERY_SAMPLE:
            (keep,) = arithmetic(self.backend, False)((sampling.keep,), sample.columns)
            keep = xp.broadcast_to(xp.any(keep, axis=tuple(range(keep.ndim - 1))), (self.rows,))
        return Source(self.backend, self.rows, keep, self.can_read, self.is_compiled)

    def scores(self, sample: Sample, count: int, rows: int, kind: object = None) -> Array:
        """The scores of `count` resamples, as (metrics, resamples, ...).

        `kind` tells apart samples of one size whose columns lie differently.
        """
        formulas, known, givens, extras = sample
        if givens:
            known = known | self._spread(givens, count)
        key = formulas, count, rows, kind
        if (score := self._prepared.get(key)) is None:
            batch = self._batch(sample.columns, count, rows)
            score = remember(self._prepared, key, self._prepare(formulas, batch, known))
        return score([*known.values()], extras)

    def terms(self, sample: Sample, terms: tuple[Expr, ...]) -> list[Array]:
        """Per-sample expressions on the data, as columns."""
        batch, _, stored = self._evaluate(sample, terms, 0)
        return [*map(batch.from_rows, stored)]

    def zeros(self, sample: Sample, totals: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """Those of some summaries that are 0 for every output. It reads them."""
        _, values, _ = self._evaluate(sample, totals, len(totals))
        found = self.backend.to_numpy(values).any(axis=1).tolist()
        return tuple([total for total, is_set in zip(totals, found, strict=True) if not is_set])

    def _evaluate(
        self, sample: Sample, outputs: tuple[Expr, ...], summaries: int
    ) -> tuple[Batch, Array, Sequence[Array]]:
        batch = self._batch(sample.columns, 1, self.rows)
        plan = plan_of(Formulas(outputs, sample.formulas.sampling))
        output = Output((summaries, self.frame.outputs), self.backend.float)
        return batch, *run_stages(plan, batch, self.engine, output, sample.columns | sample.givens)

    def _prepare(
        self, formulas: Formulas, batch: Batch, known: Columns
    ) -> Callable[[list[Array], Extras], Array]:
        backend, engine, is_paired = self.backend, self.engine, self._predictions == 2
        # To the ending, resamples are what groups are: a first axis that is never averaged.
        frame = self.frame._replace(n_groups=batch.frame.shape[0])
        ending = Ending(self._request, backend, frame, backend.float)
        output = Output((2,) * is_paired + ending.output.shape, backend.float)
        run = make_runner(plan_of(formulas), batch, engine, output, known)

        def finished(scores: Array, extras: Extras) -> Array:
            return ending.averaged(scores, engine, extras) if ending.averages else scores

        def score(arrays: list[Array], extras: Extras) -> Array:
            scores, _ = run(arrays)
            if is_paired:
                return finished(scores[0, ...], extras) - finished(scores[1, ...], extras)
            return finished(scores, extras)

        return score

    def _spread(self, givens: Columns, count: int) -> Columns:
        xp, shape = self.backend.xp, (count, self.frame.outputs)
        spread = {
            name: xp.reshape(xp.broadcast_to(a, shape), (1, -1)) for name, a in givens.items()
        }
        return {name: self.backend.dense(table) for name, table in spread.items()}

    def _batch(self, columns: Columns, count: int, rows: int) -> Batch:
        shape = (count, *self.frame.output_shape, rows)
        return Batch(self.backend, Frame(shape, (len(shape) - 1,)), columns)

    def _joined(self, batches: Sequence[Batch]) -> Columns:
        columns = batches[0].columns
        for _, _, other, _ in batches[1:]:
            predicted = (column for column in self._request.data if column is not Y_TRUE)
            columns = columns | {rewrite.second(column): other[column] for column in predicted}
            if MASK in other:  # numpy.ma may hide other rows in each prediction
                columns[MASK] = other[MASK] & columns.get(MASK, True)
        return columns

    def _with_rows_last(self, column: Array) -> Array:
        """Size-1 output axes stay so: a truth that many models share is never copied for each."""
        xp, frame = self.backend.xp, self.frame
        if len(frame.shape) == 1:
            return column[None, :]
        outputs = tuple(column.shape[axis] for axis in frame.output_axes)
        ordered = xp.permute_dims(column, frame.output_axes + frame.axes)
        if math.prod(ordered.shape[len(outputs) :]) not in (1, frame.samples):
            ordered = xp.broadcast_to(ordered, (*outputs, *(frame.shape[a] for a in frame.axes)))
        return xp.reshape(ordered, (1, *outputs, -1))
