"""One scan over one batch, in blocks that bound the memory and stay in cache."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from xpmetrics._engines.base import Known, Output
from xpmetrics._engines.portable.arithmetic import arithmetic
from xpmetrics._engines.portable.reducers import Grouped, Whole
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.scan import Scan

State = list[Any]  # an (outputs, groups) array per statistic, or a number that holds for all

# In float64, a pivot that is one of this many samples cancels too few digits to need a better one.
FEW_SAMPLES = 2**12


class Sweep:
    def __init__(self, scan: Scan, backend: Backend, frame: Frame, inputs: Sequence[Array]) -> None:
        """`inputs` are the operands, the givens and the codes if any."""
        program, following = scan.program, iter(inputs)
        self._program, self._backend, self._xp = program, backend, backend.xp
        columns = {name: next(following) for name in program.operands}
        self._givens = {name: next(following).T for name in program.givens}
        self._batch = Batch(backend, frame, columns, next(following, None))
        self._shape = frame.result_shape[::-1]
        self._constants = dict(zip(program.constants, scan.constants, strict=True))
        arrays = [*columns.values(), *self._givens.values()]
        self._differentiable = backend.is_traced(*arrays) or backend.needs_gradient(*arrays)
        self._evaluate = arithmetic(backend, self._differentiable)
        # A graph keeps every block alive anyway, and a compiler would unroll them.
        self._block = math.inf if self._differentiable else backend.block_size
        self._state: State = list(program.identity)
        self._stores: list[Array] = []
        if scan.reads_samples:
            self._state, self._stores = self._over(self._batch, self._givens)

    def statistics(self) -> list[Array]:
        return [self._evaluate.full(value, self._shape).T for value in self._state]

    def stores(self, dtype: Any) -> list[Array]:
        return [self._xp.astype(self._batch.as_rows(s), dtype, copy=False) for s in self._stores]

    def scores(self, output: Output) -> Array:
        xp, program = self._xp, self._program
        if not program.scores:
            return None
        known = self._constants | self._givens | dict(zip(program.a, self._state, strict=True))
        scores = [
            self._evaluate.full(s, self._shape) for s in self._evaluate(program.scores, known)
        ]
        stacked = xp.stack(scores) if len(scores) > 1 else scores[0]
        if min(self._shape) > 1:
            stacked = stacked.mT
        return xp.astype(xp.reshape(stacked, output.shape), output.dtype, copy=False)

    def _over(self, batch: Batch, givens: Known) -> tuple[State, list[Array]]:
        """Return the state of `batch`, and its stores in the frame's shape."""
        frame, program, xp = batch.frame, self._program, self._xp
        size = math.prod(frame.shape)
        if size <= self._block:
            return self._over_block(batch, givens)
        axis = max(range(len(frame.shape)), key=frame.shape.__getitem__)
        if axis not in frame.axes:  # the first output axis keeps the results in order
            axis = next(a for a in frame.output_axes if frame.shape[a] > 1)
        # Every merge works on all groups, so it needs several samples of each to be worth it.
        fewest = 4 * frame.n_groups if frame.n_groups and axis in frame.axes else 1
        step = max(fewest, int(frame.shape[axis] * self._block / size))
        if step >= frame.shape[axis]:
            return self._over_block(batch, givens)

        states: list[State] = []
        stores = []
        for part, part_givens in _parts(batch, givens, axis, step):
            state, stored = self._over(part, part_givens)
            if axis not in frame.axes:
                state = [self._evaluate.full(v, part.frame.result_shape[::-1]) for v in state]
            elif states:
                both = zip((*program.a, *program.b), (*states.pop(), *state), strict=True)
                state = self._evaluate(program.merge, dict(both))
            states.append(state)
            stores.append(stored)
        if axis not in frame.axes:
            state = [xp.concat(parts, axis=0) for parts in zip(*states, strict=True)]
        return state, [xp.concat(parts, axis=axis) for parts in zip(*stores, strict=True)]

    def _over_block(self, batch: Batch, givens: Known) -> tuple[State, list[Array]]:
        program, frame, evaluate = self._program, batch.frame, self._evaluate
        shape = frame.outputs, frame.samples
        reducer = (
            Whole(self._backend, shape[1])
            if batch.codes is None
            else Grouped(self._backend, batch.codes, frame.result_shape[0])
        )
        known = {name: reducer.arrange(self._rows(batch, name, shape)) for name in program.operands}
        known |= {name: reducer.spread(value) for name, value in givens.items()}
        keep, weight = evaluate((program.keep, program.weight), known)
        if self._differentiable and keep is not True:
            # Masking the terms is not enough: a NaN behind the mask would spoil the gradient.
            data = [name for name in known if not name.boolean]
            known |= {name: self._xp.where(keep, known[name], 1.0) for name in data}
            weight = self._xp.where(keep, weight, 0.0)  # a weight of 0 deletes, so it has no slope
        known |= self._constants | {program.keep: keep, program.weight: weight}

        slots = dict(zip(program.statistics, program.b, strict=True))
        pivots = [statistic for statistic in slots if statistic.op == "pivot"]
        if terms := (*(pivot.args[0] for pivot in pivots), *program.stores):
            known |= zip(terms, evaluate(terms, known), strict=True)
        run = dict.fromkeys(slots)
        for pivot in pivots:
            term = evaluate.full(known[pivot.args[0]], shape)
            if self._differentiable and pivot.args[0].args:
                # A compiler would fuse a product into its deviation, unrounded and so never 0.
                term = known[pivot.args[0]] = self._xp.where(term != term, math.nan, term)
            run[pivot] = self._pivot(term, keep, weight, reducer)
            known[slots[pivot]] = reducer.spread(run[pivot])
        brought = evaluate.each(tuple(program.increments.values()), known)
        for statistic, rows in zip(program.increments, brought, strict=True):
            if statistic.op == "max":
                run[statistic] = reducer.max(evaluate.full(rows, shape))
            else:
                run[statistic] = reducer.sum(
                    rows if type(rows) is float else evaluate.full(rows, shape)
                )

        state = list(run.values())
        if pivots:
            state = evaluate(program.close, dict(zip(program.b, state, strict=True)))
        stores = (evaluate.full(known[store], shape) for store in program.stores)
        return state, [batch.from_rows(reducer.restore(rows)) for rows in stores]

    def _rows(self, batch: Batch, name: Expr, shape: tuple[int, int]) -> Array:
        rows = batch.as_rows(batch.columns[name])
        if 1 < shape[0] < shape[1]:  # libraries sum pairwise, and fast, only along memory
            rows = self._xp.reshape(self._xp.reshape(rows, (-1,)), shape)
        return rows if name.boolean else self._backend.widen(rows)

    def _pivot(self, term: Array, keep: Any, weight: Any, reducer: Whole | Grouped) -> Array:
        """A first estimate of the mean, made from deviations from the heaviest sample."""
        xp, backend = self._xp, self._backend
        term = backend.detach(term) if self._differentiable else term
        if keep is True:
            anchor = reducer.pick(term)
            if backend.float != xp.float32 and term.shape[1] <= FEW_SAMPLES:
                return anchor
            total, shift = reducer.sum(1.0), reducer.sum(term - reducer.spread(anchor))
        else:
            weight = backend.detach(weight)
            total = reducer.sum(weight)
            heaviest = keep & (weight == reducer.spread(reducer.max(weight)))
            anchor = xp.where(total > 0, reducer.max(xp.where(heaviest, term, -math.inf)), 0.0)
            shift = reducer.sum(weight * xp.where(keep, term - reducer.spread(anchor), 0.0))
        return anchor + shift / (total if type(total) is float else xp.where(total > 0, total, 1.0))


def _parts(batch: Batch, givens: Known, axis: int, step: int) -> Iterator[tuple[Batch, Known]]:
    frame = batch.frame
    length = frame.shape[axis]
    for start in range(0, length, step):
        stop = min(start + step, length)
        part = batch.sliced(axis, start, stop)
        if axis in frame.axes:
            yield part, givens
        else:
            each = frame.outputs // length
            yield part, {name: a[start * each : stop * each, :] for name, a in givens.items()}
