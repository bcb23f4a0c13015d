"""The tally of metrics that need all samples at once."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from xpmetrics._engines import Engine, Output, choose_engine, execute
from xpmetrics._engines.base import Known
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import GROUPS, Batch
from xpmetrics._inputs.fitting import Fitting
from xpmetrics._inputs.frame import Frame, Shape
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT
from xpmetrics._prepared import Prepared
from xpmetrics._request import Request
from xpmetrics._streaming.names import name_of
from xpmetrics._streaming.tally import Add, Tally, check_stored


class Samples(Tally):
    """A copy of every batch."""

    def __init__(self, request: Request, owner: Backend, backend: Backend, shape: Shape) -> None:
        super().__init__(request, owner, backend, shape)
        self._batches: list[Batch] = []

    def add(self, batch: Batch, engine: Engine, output: Output | None, givens: Known) -> Array:
        copy, codes = self.backend.copy, batch.codes
        columns = {name: copy(column) for name, column in batch.columns.items()}
        kept = Batch(self.backend, batch.frame, columns, None if codes is None else copy(codes))
        scores = None if output is None else self._scores_of(kept, output, givens)
        self._batches.append(kept)
        return scores

    def prepare_add(
        self, fitting: Fitting, batch: Batch, engine: Engine, output: Output | None, givens: Known
    ) -> Prepared[Add]:
        return Prepared(lambda arguments: self.add(fitting(arguments), engine, output, givens))

    def prepare_scores(self, engine: Engine, output: Output, givens: Known) -> Callable[[], Array]:
        return functools.partial(self._scores, output, givens)

    def is_empty(self) -> bool:
        return not self._batches

    def _scores(self, output: Output, givens: Known) -> Array:
        backend, xp = self.backend, self.backend.xp
        with backend.quietly():
            if not self._batches:
                return xp.full(output.shape, math.nan, dtype=output.dtype, device=backend.device)
            joined = self._joined()
        return self._scores_of(joined, output, givens)

    def clear(self) -> None:
        self._batches = []

    def merge(self, other: Self) -> None:
        self._batches += other._batches  # never written to, so they can be shared

    def arrays(self) -> dict[str, Array]:
        """Each column as (outputs, samples)."""
        if not self._batches:
            return {}
        with self.backend.quietly():
            batch = self._joined()
            rows = {name_of(name): batch.as_rows(column) for name, column in batch.columns.items()}
            return rows if batch.codes is None else rows | {name_of(GROUPS): batch.codes[None, :]}

    def load(self, arrays: Mapping[str, Array]) -> None:
        names = [*self.request.data, *([GROUPS] if self.frame.n_groups else [])]
        names += [name for name in (SAMPLE_WEIGHT, MASK) if name_of(name) in arrays]
        samples = arrays["y_true"].shape[-1:] if "y_true" in arrays else ()
        for name in names:
            check_stored(
                arrays, name_of(name), (1 if name is GROUPS else self.frame.outputs, *samples)
            )
            kinds = {GROUPS: "iu", MASK: "b"}.get(name, "biuf")
            if arrays[name_of(name)].dtype.kind not in kinds:
                raise ValueError(f"{name_of(name)!r} has dtype {arrays[name_of(name)].dtype}")
        with self.backend.lasting():
            columns = {n: self.backend.from_numpy(arrays[name_of(n)].copy()) for n in names}
        codes = columns.pop(GROUPS)[0, :] if GROUPS in columns else None
        frame = Frame((self.frame.outputs, *samples), (1,), self.frame.n_groups)
        self._batches = [Batch(self.backend, frame, columns, codes)]

    def _scores_of(self, batch: Batch, output: Output, givens: Known) -> Array:
        engine = choose_engine(self.backend, batch.columns.values())
        scores = execute(self.request.plan(batch.columns), batch, engine, output, givens)
        stray = self._unmarked_strays(batch, engine)
        return scores if stray is None else self.backend.xp.where(stray, math.nan, scores)

    def _joined(self) -> Batch:
        backend, xp, batches = self.backend, self.backend.xp, self._batches
        if len(batches) == 1:
            return batches[0]
        samples = sum([batch.frame.samples for batch in batches])
        # The usual batches, whose samples lie along the first axis, are joined as they are.
        rest = batches[0].frame.shape[1:]
        are_alike = all(b.frame.axes == (0,) and b.frame.shape[1:] == rest for b in batches)
        shape, axis = ((samples, *rest), 0) if are_alike else ((self.frame.outputs, samples), 1)

        def part(batch: Batch, name: Expr) -> Array:
            column = batch.columns.get(name)
            if column is None:  # a batch that came without weights or a mask counts in full
                column = xp.ones(batch.frame.shape, dtype=xp.bool, device=backend.device)
            return batch.in_full(column) if are_alike else batch.as_rows(column)

        def joined(parts: list[Array], axis: int, common: Any) -> Array:
            if len({part.dtype for part in parts}) > 1:
                parts = [xp.astype(part, common) for part in parts]
            return xp.concat(parts, axis=axis)

        columns = {
            name: joined([part(batch, name) for batch in batches], axis, backend.float)
            for name in dict.fromkeys(name for batch in batches for name in batch.columns)
        }
        codes = None
        if self.frame.n_groups:
            integers = xp.arange(0, device=backend.device).dtype
            codes = joined([batch.codes for batch in batches], 0, integers)
        return Batch(backend, Frame(shape, (axis,), self.frame.n_groups), columns, codes)
