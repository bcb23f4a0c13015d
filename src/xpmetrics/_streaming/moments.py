"""The tally of metrics that take one pass: merged statistics."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Self

import numpy

from xpmetrics._calls import pick_arguments, prepare_launch
from xpmetrics._engines import Engine, FusedEngine, Output
from xpmetrics._engines.base import Known
from xpmetrics._engines.portable import absorb_state
from xpmetrics._engines.portable.scales import at_every_scale
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._inputs.batch import GROUPS, Batch
from xpmetrics._inputs.fitting import Fitting
from xpmetrics._inputs.frame import Frame, Shape
from xpmetrics._plan.graph import node
from xpmetrics._plan.rules import ADDITIVE
from xpmetrics._plan.scan import EVERY_SAMPLE, finishing_scan, gathering_scan
from xpmetrics._prepared import Prepared
from xpmetrics._request import Request
from xpmetrics._streaming.names import name_of
from xpmetrics._streaming.tally import Add, Tally, check_stored


class Moments(Tally):
    """One array of constant size: a row for each statistic, then one for each carry."""

    def __init__(self, request: Request, owner: Backend, backend: Backend, shape: Shape) -> None:
        request = request.replace(rescaled=backend.float == backend.xp.float32)
        super().__init__(request, owner, backend, shape)
        scan = gathering_scan(request.outputs, EVERY_SAMPLE, False)
        self._program, self._statistics = scan.program, scan.statistics
        self._additive = [s for s in scan.statistics if s.op in ADDITIVE]
        self._no_output = Output((0,), backend.float)
        with backend.lasting(), backend.quietly():
            self._blank = self._make_blank()
            self.state = backend.dense(backend.xp.asarray(self._blank, copy=True))

    def add(self, batch: Batch, engine: Engine, output: Output | None, givens: Known) -> Array:
        xp, request = self.backend.xp, self.request
        stray = self._unmarked_strays(batch, engine)
        scan = gathering_scan(request.outputs, request.sampling(batch.columns), output is not None)
        known = {**batch.columns, **givens}
        scores, state = engine.absorb(scan, batch, known, output or self._no_output, self.state)
        with self.backend.quietly():
            if stray is not None:  # its group is unknown, so every group is in doubt
                state = xp.where(stray, math.nan, state)
                scores = scores if output is None else xp.where(stray, math.nan, scores)
            self._write(state)
        return scores

    def prepare_add(
        self, fitting: Fitting, batch: Batch, engine: Engine, output: Output | None, givens: Known
    ) -> Prepared[Add]:
        request, codes = self.request, [] if batch.codes is None else [GROUPS]
        scan = gathering_scan(request.outputs, request.sampling(batch.columns), output is not None)
        needs_more = scan.givens or not fitting.gives_views or (codes and not engine.marks_strays)
        if needs_more or not isinstance(engine, FusedEngine):
            return super().prepare_add(fitting, batch, engine, output, givens)
        launch = prepare_launch(scan, batch, engine, output or self._no_output, absorbs=True)
        pick, state = pick_arguments(fitting, [*scan.operands, *codes]), self.state
        return launch.wrapped(lambda run: lambda arguments: run((*pick(arguments), state)))

    def prepare_scores(self, engine: Engine, output: Output, givens: Known) -> Callable[[], Array]:
        backend, scan = self.backend, finishing_scan(self.request.outputs)
        results = math.prod(self.frame.result_shape)
        batch = Batch(backend, Frame((results, 1), (1,)), {})

        def known() -> Known:
            rows = {s: self.state[row, ...] for row, s in enumerate(self._statistics)} | {**givens}
            return {name: backend.xp.reshape(row, (1, results)) for name, row in rows.items()}

        if not isinstance(engine, FusedEngine):
            return lambda: engine.run(scan, batch, known(), output)[0]
        views = known()  # they follow the state, which is updated in place
        launch = engine.launcher(scan, batch, views, output)
        return functools.partial(launch, [views[given] for given in scan.givens])

    def is_empty(self) -> bool:
        return bool(self.backend.xp.all(self.state[0, ...] == 0))  # the first row is the weight

    def clear(self) -> None:
        if self.backend.on_host:  # a copy cannot warn, and entering the context costs more
            self._write(self._blank)
            return
        with self.backend.quietly():
            self._write(self._blank)

    def merge(self, other: Self) -> None:
        # Equal metrics may list their statistics in another order.
        theirs, xp = other.arrays(), self.backend.xp
        if lacking := [name for name in self._names() if name not in theirs]:
            raise ValueError(f"the other accumulator has other formulas: it lacks {lacking[0]!r}")
        rows = [theirs[name] for name in self._names()]
        count = len(self._statistics)
        with self.backend.quietly():
            carried = xp.concat(
                [self.state[:count, ...], self.state[count:, ...] + xp.stack(rows[count:])]
            )
            self._write(absorb_state(self._program, self.backend, carried, rows[:count]))

    def arrays(self) -> dict[str, Array]:
        return {name: self.state[row, ...] for row, name in enumerate(self._names())}

    def load(self, arrays: Mapping[str, Array]) -> None:
        arrays = at_every_scale(self.request.replace(rescaled=False).outputs, arrays, name_of)
        for name in self._names():
            check_stored(arrays, name, self.frame.result_shape)
            if arrays[name].dtype not in ("float32", "float64"):
                raise ValueError(f"{name!r} has dtype {arrays[name].dtype}, not float32 or float64")
        if any((arrays[name] < 0).any() for name in ("weight", "count") if name in arrays):
            raise ValueError("its weight or count is negative")
        state = numpy.stack([arrays[name] for name in self._names()]).astype("float64")
        if self.backend.float == self.backend.xp.float32:
            self._keep_low_digits(state)
        with self.backend.quietly():
            self._write(self.backend.widen(self.backend.from_numpy(state)))

    def _keep_low_digits(self, state: Array) -> None:
        """Move what float32 cannot hold of a pivot into its offset."""
        rows = {statistic: row for row, statistic in enumerate(self._statistics)}
        for statistic, row in rows.items():
            if statistic.op == "pivot":
                with NUMPY.quietly():
                    state[rows[node("offset", statistic.args)]] += state[row] - state[row].astype(
                        "float32"
                    )

    def _names(self) -> list[str]:
        return [
            *map(name_of, self._statistics),
            *(f"carry of {name_of(s)}" for s in self._additive),
        ]

    def _make_blank(self) -> Array:
        """Filled on the device, since a transfer could wait for it."""
        backend, xp = self.backend, self.backend.xp
        values = self._program.blank
        cells = {
            v: xp.full((1, 1), v, dtype=backend.float, device=backend.device) for v in set(values)
        }
        column = xp.stack([cells[value] for value in values])
        return xp.broadcast_to(column, (len(values), *self.frame.result_shape))

    def _write(self, state: Array) -> None:
        """In place where arrays allow, since a captured CUDA graph knows the address."""
        if not self.backend.mutable:
            self.state = state
        elif state is not self.state:
            self.state[...] = state
