"""The engine for any array API library, and for whatever differentiates or compiles its calls."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from xpmetrics._engines.base import Bound, Engine, Known, Output
from xpmetrics._engines.portable.arithmetic import Arithmetic, arithmetic
from xpmetrics._engines.portable.reducers import Grouped, Whole
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.scan import Program, Scan

State = list[Any]  # a (groups, outputs) array per statistic, or a number that holds for all


class Portable(Engine):
    name = "portable"

    def bind(self, scan: Scan, batch: Batch, operands: Known, output: Output) -> Bound:
        backend, frame, grouped = batch.backend, batch.frame, batch.codes is not None

        def run(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
            batch = Batch(backend, frame, {}, arrays[-1] if grouped else None)
            known = dict(zip((*scan.operands, *scan.givens), arrays, strict=False))
            with backend.quietly():
                sweep = _Sweep(scan, batch, known)
                state, stores = sweep.over(sweep.batch, sweep.givens)
                rows = [
                    backend.xp.astype(batch.as_rows(s), output.dtype, copy=False) for s in stores
                ]
                return sweep.finish(state, output), rows

        return run

    def absorb(
        self, scan: Scan, batch: Batch, known: Known, output: Output, state: Array
    ) -> tuple[Array, Array]:
        with batch.backend.quietly():
            sweep = _Sweep(scan, batch, known)
            gathered, _ = sweep.over(sweep.batch, sweep.givens)
            return sweep.finish(gathered, output), absorb_state(
                scan.program, batch.backend, state, gathered
            )


PORTABLE = Portable()


def absorb_state(program: Program, backend: Backend, state: Array, other: Sequence[Any]) -> Array:
    """Merge the statistics `other` into a state with carries, and return the new state."""
    evaluate = arithmetic(backend, False)
    ours = {name: state[row, ...] for row, name in enumerate((*program.a, *program.carries))}
    theirs = {
        name: evaluate.full(v, state.shape[1:]) for name, v in zip(program.b, other, strict=True)
    }
    return backend.xp.stack(evaluate(program.absorb, ours | theirs))


class _Sweep:
    """One scan over one batch, in blocks that bound the memory and stay in cache."""

    def __init__(self, scan: Scan, batch: Batch, known: Known) -> None:
        backend, program = batch.backend, scan.program
        self._scan, self._program, self._backend, self._xp = scan, program, backend, backend.xp
        operands = {v: known[e] for v, e in zip(program.operands, scan.operands, strict=True)}
        self.batch = batch._replace(columns=operands)
        self.givens = {v: known[e] for v, e in zip(program.givens, scan.givens, strict=True)}
        self._constants = dict(zip(program.constants, scan.constants, strict=True))
        arrays = [*operands.values(), *self.givens.values()]
        traced = backend.is_traced(*arrays)
        self._differentiable = traced or backend.needs_gradient(*arrays)
        self._evaluate: Arithmetic = arithmetic(backend, self._differentiable)
        # A graph keeps every block alive anyway, and a compiler would unroll them.
        self._block = math.inf if self._differentiable else backend.block_size

    def finish(self, state: State, output: Output) -> Array:
        xp, program, shape = self._xp, self._program, self.batch.frame.result_shape
        if not program.scores:
            return None
        known = self._constants | self.givens | self._named(program.a, state, shape)
        scores = [self._evaluate.full(s, shape) for s in self._evaluate(program.scores, known)]
        stacked = xp.stack(scores) if len(scores) > 1 else scores[0]
        return xp.astype(xp.reshape(stacked, output.shape), output.dtype, copy=False)

    def over(self, batch: Batch, givens: Known) -> tuple[State, list[Array]]:
        """Return the state of `batch`, and its stores in the frame's shape."""
        frame, program, xp = batch.frame, self._program, self._xp
        if not self._scan.reads_samples:
            return [0.0] * len(program.a), []
        size = math.prod(frame.shape)
        if size <= self._block or (frame.n_groups and frame.samples <= 4 * frame.n_groups):
            return self._block_state(batch, givens)

        axis = max(range(len(frame.shape)), key=frame.shape.__getitem__)
        if axis not in frame.axes:  # the first output axis keeps the results in order
            axis = next(a for a in frame.output_axes if frame.shape[a] > 1)
        step = max(1, int(frame.shape[axis] * self._block / size), 4 * (frame.n_groups or 0))
        if step >= frame.shape[axis]:
            return self._block_state(batch, givens)
        states: list[State] = []
        stores = []
        for part, part_givens in _parts(batch, givens, axis, step):
            state, stored = self.over(part, part_givens)
            shape = part.frame.result_shape
            if axis in frame.axes and states:
                known = self._named(program.a, states.pop(), shape) | self._named(
                    program.b, state, shape
                )
                state = self._evaluate(program.merge, known)
            states.append([self._evaluate.full(value, shape) for value in state])
            stores.append(stored)
        return (
            [xp.concat(parts, axis=1) for parts in zip(*states, strict=True)],
            [xp.concat(parts, axis=axis) for parts in zip(*stores, strict=True)],
        )

    def _named(
        self, names: Sequence[Expr], state: State, shape: tuple[int, int]
    ) -> dict[Expr, Array]:
        return {n: self._evaluate.full(v, shape) for n, v in zip(names, state, strict=True)}

    def _block_state(self, batch: Batch, givens: Known) -> tuple[State, list[Array]]:
        program, frame, evaluate = self._program, batch.frame, self._evaluate
        reducer = (
            Whole(self._backend, frame.samples)
            if batch.codes is None
            else Grouped(self._backend, batch.codes, frame.result_shape[0])
        )
        known = {name: reducer.arrange(self._rows(batch, name)) for name in program.operands}
        known |= {name: reducer.spread(value) for name, value in givens.items()}
        keep, weight = evaluate((program.keep, program.weight), known)
        if self._differentiable and keep is not True:
            # Masking the terms is not enough: a NaN behind the mask would spoil the gradient.
            data = [name for name in known if not name.boolean]
            known |= {name: self._xp.where(keep, known[name], 1.0) for name in data}
            weight = self._xp.where(keep, weight, 0.0)  # a weight of 0 deletes, so it has no slope
        known |= self._constants | {program.keep: keep, program.weight: weight}

        shape = frame.outputs, frame.samples
        run = dict(zip(program.statistics, program.identity, strict=True))
        centred = {
            s: name
            for s, name in zip(program.statistics, program.b, strict=True)
            if s.op == "pivot"
        }
        terms = evaluate((*(s.args[0] for s in centred), *program.stores), known)
        for (statistic, name), term in zip(centred.items(), terms, strict=False):
            run[statistic] = self._pivot(evaluate.full(term, shape), keep, weight, reducer)
            known |= {statistic.args[0]: term, name: reducer.spread(run[statistic])}
        known |= dict(zip(program.stores, terms[len(centred) :], strict=True))

        def reduce(statistic: Expr, rows: Any) -> Any:
            return reducer.max(rows) if statistic.op == "max" else reducer.sum(rows)

        increments = program.increments
        for statistic, rows in zip(
            increments, evaluate.each(tuple(increments.values()), known), strict=True
        ):
            run[statistic] = reduce(
                statistic, rows if type(rows) is float else evaluate.full(rows, shape)
            )
        state = list(run.values())
        if centred:
            state = evaluate(program.close, self._named(program.b, state, frame.result_shape))
        stores = [
            batch.from_rows(reducer.restore(evaluate.full(known[s], shape))) for s in program.stores
        ]
        return state, stores

    def _rows(self, batch: Batch, name: Expr) -> Array:
        rows = batch.as_rows(batch.columns[name])
        if 1 < batch.frame.outputs < batch.frame.samples:
            # Libraries sum pairwise, and fast, only along memory.
            rows = self._xp.reshape(self._xp.reshape(rows, (-1,)), rows.shape)
        return rows if name.boolean else self._backend.widen(rows)

    def _pivot(self, term: Array, keep: Any, weight: Any, reducer: Whole | Grouped) -> Array:
        """A first estimate of the mean, made from deviations from the heaviest sample."""
        xp, detach = self._xp, self._backend.detach
        term = detach(term)
        if keep is True:
            anchor = reducer.pick(term)
            if (
                self._backend.float == xp.float32
                or not isinstance(reducer, Whole)
                or term.shape[1] > 2**12
            ):
                count = self._evaluate.full(reducer.sum(1.0), anchor.shape)
                return anchor + reducer.sum(term - reducer.spread(anchor)) / xp.where(
                    count == 0, 1.0, count
                )
            return anchor
        weight = detach(weight)
        total = reducer.sum(weight)
        heaviest = keep & (weight == reducer.spread(reducer.max(weight)))
        anchor = xp.where(total > 0, reducer.max(xp.where(heaviest, term, -math.inf)), 0.0)
        deviations = xp.where(keep, term - reducer.spread(anchor), 0.0)
        return anchor + reducer.sum(weight * deviations) / xp.where(total > 0, total, 1.0)


def _parts(batch: Batch, givens: Known, axis: int, step: int) -> Iterator[tuple[Batch, Known]]:
    frame = batch.frame
    length = frame.shape[axis]
    for start in range(0, length, step):
        stop = min(start + step, length)
        index = (*[slice(None)] * axis, slice(start, stop), ...)
        columns = {name: a if a.shape[axis] == 1 else a[index] for name, a in batch.columns.items()}
        shape = (*frame.shape[:axis], stop - start, *frame.shape[axis + 1 :])
        part = batch._replace(frame=frame._replace(shape=shape), columns=columns)
        if axis in frame.axes:
            yield (
                (part if batch.codes is None else part._replace(codes=batch.codes[start:stop])),
                givens,
            )
        else:
            each = frame.outputs // length
            yield part, {name: a[:, start * each : stop * each] for name, a in givens.items()}
