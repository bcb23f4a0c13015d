"""Scores many resamples, a block at a time, in bounded memory."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from xpmetrics._cache import remember
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.indexing import take
from xpmetrics._resampling.draws import Rows
from xpmetrics._resampling.formulas import COPIES
from xpmetrics._resampling.method import WORKING_BYTES, Method, choose_method, passed_checks
from xpmetrics._resampling.sample import Columns, Sample, Scorer
from xpmetrics._threads import run_together, thread_limit

_DRAWS_PER_TURN = 32  # that a thread takes between two reports of progress


class Resampler:
    """Serves the samples of one scorer."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._ones = scorer, (None,) * len(scorer.frame.output_axes)
        self._methods: dict[tuple[Any, ...], Method] = {}

    def __call__(self, sample: Sample, scheme: Rows, total: int, key: int, progress: bool) -> Array:
        """Return (metrics, resamples, ...). Neither threads nor metrics change what is drawn."""
        scorer, backend = self._scorer, self._scorer.backend
        passed = passed_checks(scorer, sample, total)
        case = type(scheme), scheme.places, total, passed
        if (method := self._methods.get(case)) is None:
            method = choose_method(scorer, sample, scheme, total, passed)
            remember(self._methods, case, method)
        gathers, formulas, stored, names, per_draw, per_block, _ = method
        columns = sample.columns
        if stored:
            terms = scorer.terms(sample, tuple(stored.values()))
            columns = columns | dict(zip(stored, terms, strict=True))
        columns = {name: columns[name] for name in names}

        def score_draw(first: int) -> Array:
            count, parts = min(per_draw, total - first), []
            for drawn in scheme.draw(key, first, count, per_block, as_copies=not gathers):
                if gathers:
                    block = self._gathered(columns, scheme, drawn)
                else:
                    block = columns | {COPIES: drawn[:, *self._ones, :] if self._ones else drawn}
                resamples = Sample(formulas, block, sample.givens, sample.extras)
                parts.append(scorer.scores(resamples, drawn.shape[0], drawn.shape[1], case))
            return _joined(backend, parts)

        if per_draw >= total and not progress:
            return score_draw(0)
        return self._in_turns(score_draw, method, total, progress)

    def _gathered(self, columns: Columns, scheme: Rows, drawn: Array) -> Columns:
        backend, gathered = self._scorer.backend, dict(columns)
        for name, column in columns.items():
            if column.shape[-1] > 1:
                taken = take(backend, column[0, ...], drawn)
                gathered[name] = backend.xp.moveaxis(taken, -2, 0) if self._ones else taken
        if scheme.used_places is not None:
            gathered[COPIES] = scheme.used_places[None, *self._ones, :]
        return gathered

    def _in_turns(
        self, score_draw: Callable[[int], Array], method: Method, total: int, progress: bool
    ) -> Array:
        backend, threads = self._scorer.backend, 1
        if self._scorer.is_compiled:
            threads = max(1, min(thread_limit(), WORKING_BYTES // method.block_bytes))
            # glibc gives each block's pages back to the system unless it has seen a larger array
            # freed. Faulting them in again doubles the time.
            numpy.empty(min(2 * method.block_bytes, 2**24), "uint8")

        def quietly(first: int) -> Array:
            with backend.quietly():
                return score_draw(first)

        parts, per_turn = [], method.per_draw * threads * _DRAWS_PER_TURN
        with _progress_bar(total) if progress else contextlib.nullcontext(None) as advance:
            for start in range(0, total, per_turn):
                stop = min(start + per_turn, total)
                jobs = [
                    functools.partial(contextvars.copy_context().run, quietly, first)
                    for first in range(start, stop, method.per_draw)
                ]
                parts.append(_joined(backend, run_together(jobs, threads)))
                if advance:
                    advance(stop - start)
        return _joined(backend, parts)


def _joined(backend: Backend, parts: Sequence[Array]) -> Array:
    return backend.xp.concat(parts, axis=1) if len(parts) > 1 else parts[0]


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], object]]:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install tqdm") from error
    with tqdm(total=total, unit="resample") as bar:
        yield bar.update
