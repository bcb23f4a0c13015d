"""What an accumulator remembers: merged statistics, or copies of the samples where it must."""

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy

from xpmetrics._calls import pick_arguments, prepare_launch
from xpmetrics._engines import Engine, FusedEngine, Output, choose_engine, execute
from xpmetrics._engines.base import Known
from xpmetrics._engines.portable import absorb_state
from xpmetrics._engines.portable.scales import at_every_scale
from xpmetrics._faults import stray_codes
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._inputs.batch import GROUPS, Batch, Fitting
from xpmetrics._inputs.frame import Frame, Shape
from xpmetrics._lending import worker_for
from xpmetrics._plan.graph import STATISTICS, Expr, node, walk
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT
from xpmetrics._plan.rules import ADDITIVE
from xpmetrics._plan.scan import EVERY_SAMPLE, Sampling, Scan, make_scan
from xpmetrics._prepared import Prepared
from xpmetrics._request import Request, is_mergeable
from xpmetrics._streaming.names import name_of

# Takes in the five arguments of an update, and returns what `Tally.add` would.
Add = Callable[[Sequence[Array]], Array]


class Tally(abc.ABC):
    """The samples so far, for results of one shape, on one device."""

    def __init__(self, request: Request, owner: Backend, backend: Backend, shape: Shape) -> None:
        """Batches and results are arrays of `owner`. Within, they are lent to `backend`."""
        self.request, self.owner, self.backend, self.shape = request, owner, backend, shape
        self.frame = Frame((*shape, 1), (len(shape),), request.spec.n_groups)

    @abc.abstractmethod
    def add(self, batch: Batch, engine: Engine, output: Output | None, givens: Known) -> Array:
        """Take in a batch. With an `output`, return the batch's own scores."""

    def prepare_add(
        self, fitting: Fitting, batch: Batch, engine: Engine, output: Output | None, givens: Known
    ) -> Prepared[Add]:
        """`add` for checked arguments that lie in memory as those of this batch do."""
        detach = self.backend.detach

        def add(arguments: Sequence[Array]) -> Array:
            detached = [a if a is None else detach(a) for a in arguments]
            return self.add(fitting(detached), engine, output, givens)

        return Prepared(add)

    @abc.abstractmethod
    def prepare_scores(self, engine: Engine, output: Output, givens: Known) -> Callable[[], Array]:
        """A function that scores whatever the tally holds when it is called."""

    @abc.abstractmethod
    def is_empty(self) -> bool:
        """This may wait for the device."""

    @abc.abstractmethod
    def clear(self) -> None: ...

    @abc.abstractmethod
    def merge(self, other: Self) -> None:
        """Take in a tally of the same request, shape and backend."""

    @abc.abstractmethod
    def arrays(self) -> dict[str, Array]:
        """The content, under lasting names. The arrays may be views of it."""

    @abc.abstractmethod
    def load(self, arrays: Mapping[str, Array]) -> None:
        """Replace the content with NumPy `arrays`, or raise ValueError and change nothing."""

    def on_host(self) -> dict[str, Array]:
        return {name: self.backend.to_numpy(array) for name, array in self.arrays().items()}

    def moved_to(self, owner: Backend, *, lends: bool = True) -> "Tally":
        moved = new_tally(self.request, owner, self.shape, lends=lends)
        moved.load(self.on_host())
        return moved

    def _unmarked_strays(self, batch: Batch, engine: Engine) -> Array | None:
        if batch.codes is None or engine.marks_strays:
            return None
        return stray_codes(self.request, batch, may_raise=False)


def new_tally(request: Request, owner: Backend, shape: Shape, *, lends: bool = True) -> Tally:
    kind = Moments if all(map(is_mergeable, request.outputs)) else Samples
    worker = worker_for(owner, copies=kind is Samples) if lends else owner
    return kind(request, owner, worker, shape)


@functools.lru_cache(maxsize=256)
def streaming_scan(request: Request, sampling: Sampling, scored: bool) -> Scan:
    statistics = [e for e in walk(request.outputs) if e.op in STATISTICS]
    scores = request.outputs if scored else ()
    return make_scan(sampling, statistics, (), scores, lambda e: e.op == "variable")


@functools.lru_cache(maxsize=256)
def _finishing_scan(request: Request) -> Scan:
    def is_known(e: Expr) -> bool:
        return e.op == "variable" or e.op in STATISTICS

    return make_scan(EVERY_SAMPLE, (), (), request.outputs, is_known)


class Moments(Tally):
    """One array of constant size: a row for each statistic, then one for each carry."""

    def __init__(self, request: Request, owner: Backend, backend: Backend, shape: Shape) -> None:
        request = request.replace(rescaled=backend.float == backend.xp.float32)
        super().__init__(request, owner, backend, shape)
        scan = streaming_scan(request, EVERY_SAMPLE, False)
        self._program, self._statistics = scan.program, scan.statistics
        self._additive = [s for s in scan.statistics if s.op in ADDITIVE]
        self._no_output = Output((0,), backend.float)
        with backend.lasting(), backend.quietly():
            self._blank = self._make_blank()
            self.state = backend.dense(backend.xp.asarray(self._blank, copy=True))

    def add(self, batch: Batch, engine: Engine, output: Output | None, givens: Known) -> Array:
        xp, request = self.backend.xp, self.request
        stray = self._unmarked_strays(batch, engine)
        scan = streaming_scan(request, request.sampling(batch.columns), output is not None)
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
        scan = streaming_scan(request, request.sampling(batch.columns), output is not None)
        needs_more = scan.givens or not fitting.gives_views or (codes and not engine.marks_strays)
        if needs_more or not isinstance(engine, FusedEngine):
            return super().prepare_add(fitting, batch, engine, output, givens)
        launch = prepare_launch(scan, batch, engine, output or self._no_output, absorbs=True)
        pick, state = pick_arguments(fitting, [*scan.operands, *codes]), self.state
        return launch.wrapped(lambda run: lambda arguments: run((*pick(arguments), state)))

    def prepare_scores(self, engine: Engine, output: Output, givens: Known) -> Callable[[], Array]:
        backend, scan = self.backend, _finishing_scan(self.request)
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
            _check_stored(arrays, name, self.frame.result_shape)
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
            _check_stored(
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


def _check_stored(arrays: Mapping[str, Array], name: str, shape: Shape) -> None:
    if name not in arrays:
        raise ValueError(f"it lacks {name!r}")
    if arrays[name].shape != shape:
        raise ValueError(f"{name!r} has shape {arrays[name].shape}, not {shape}")
