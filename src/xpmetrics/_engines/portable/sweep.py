"""One scan over one batch, in blocks that bound the memory and stay in cache."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xpmetrics._engines.base import Output
from xpmetrics._engines.portable import block
from xpmetrics._engines.portable.arithmetic import Arithmetic, arithmetic
from xpmetrics._engines.portable.block import State
from xpmetrics._engines.portable.tape import Slot, Tape
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.scan import Program, Scan

Run = Callable[[Sequence[Array]], Any]


class Sweep:
    """A bound scan. One that `absorbs` takes a state last, and returns the next for the stores."""

    def __init__(
        self, scan: Scan, backend: Backend, frame: Frame, output: Output, absorbs: bool
    ) -> None:
        self._scan, self._backend, self._frame = scan, backend, frame
        self._output, self._absorbs = output, absorbs
        self._runs: dict[bool, Run] = {}

    def __call__(self, inputs: Sequence[Array]) -> tuple[Array, Any]:
        backend = self._backend
        differentiable = backend.is_traced(*inputs) or backend.needs_gradient(*inputs)
        if differentiable not in self._runs:
            self._runs[differentiable] = self._prepare(differentiable)
        with backend.quietly():
            return self._runs[differentiable](inputs)  # type: ignore[no-any-return]

    def _prepare(self, differentiable: bool) -> Run:
        scan, backend, frame = self._scan, self._backend, self._frame
        # A graph keeps every block alive anyway, and a compiler would unroll them.
        if not differentiable and scan.reads_samples and _cut(frame, backend):
            if backend.engine == "cpu":
                # glibc keeps twice the largest allocation that it has seen freed. Short of that,
                # each block's temporaries go back to the system, and faults take 80% of the time.
                backend.xp.empty(4 * backend.block_size, dtype=backend.float, device=backend.device)
            return functools.partial(self._results, arithmetic(backend, False), _gather_in_blocks)
        tape = Tape()
        inputs = _inputs(tape, scan, frame)
        if self._absorbs:
            inputs.append(tape.input((len(scan.program.blank), *frame.result_shape)))
        evaluate = Arithmetic(backend, differentiable, tape.call)
        return tape.function(self._results(evaluate, block.gather, inputs))

    def _results(
        self, evaluate: Arithmetic, gather: Callable[..., Any], inputs: Sequence[Array]
    ) -> tuple[Array, Any]:
        scan, frame, output = self._scan, self._frame, self._output
        state, stores = gather(evaluate, scan, frame, inputs[:-1] if self._absorbs else inputs)
        scores = block.scores(evaluate, scan, frame, inputs, state, output)
        if not self._absorbs:
            return scores, [block.rounded(evaluate, rows, output) for rows in stores]
        tables = [block.as_table(evaluate, frame, summary) for summary in state]
        return scores, absorbed(evaluate, scan.program, inputs[-1], tables)


def absorbed(evaluate: Arithmetic, program: Program, state: Array, other: Sequence[Any]) -> Array:
    rows, names = evaluate.call(_unstacked, evaluate.backend, state), (*program.a, *program.carries)
    known = {name: evaluate.item(rows, row, state.shape[1:]) for row, name in enumerate(names)}
    known |= zip(program.b, other, strict=True)
    return evaluate.use("stack", *evaluate(program.absorb, known), shape=state.shape)


def _unstacked(backend: Backend, state: Array) -> list[Array]:
    return list(backend.unstack(state))


def _inputs(tape: Tape, scan: Scan, frame: Frame) -> list[Slot]:
    shapes = [frame.shape] * len(scan.operands) + [frame.result_shape] * len(scan.givens)
    return [*map(tape.input, shapes + [(frame.samples,)] * bool(frame.n_groups))]


@functools.lru_cache(maxsize=512)
def _block_gatherer(scan: Scan, backend: Backend, frame: Frame) -> Run:
    tape = Tape()
    evaluate = Arithmetic(backend, False, tape.call)
    return tape.function(block.gather(evaluate, scan, frame, _inputs(tape, scan, frame)))


def _cut(frame: Frame, backend: Backend) -> tuple[int, int] | None:
    """The axis to cut along and the length of a part, or None for a single block."""
    size = math.prod(frame.shape)
    if size <= backend.block_size:
        return None
    axis = max(range(len(frame.shape)), key=frame.shape.__getitem__)
    if axis not in frame.axes:  # the first output axis keeps the results in order
        axis = next(a for a in frame.output_axes if frame.shape[a] > 1)
    # Every merge works on all groups, so it needs several samples of each to be worth it.
    fewest = 4 * frame.n_groups if frame.n_groups and axis in frame.axes else 1
    step = max(fewest, int(frame.shape[axis] * backend.block_size / size))
    return (axis, step) if step < frame.shape[axis] else None


def _gather_in_blocks(
    evaluate: Arithmetic, scan: Scan, frame: Frame, inputs: Sequence[Array]
) -> tuple[State, list[Array]]:
    """As `block.gather`."""
    backend, program = evaluate.backend, scan.program
    if (cut := _cut(frame, backend)) is None:
        return _block_gatherer(scan, backend, frame)(inputs)  # type: ignore[no-any-return]
    axis, xp = cut[0], backend.xp
    columns = dict(zip(program.operands, inputs, strict=False))
    batch = Batch(backend, frame, columns, inputs[-1] if frame.n_groups else None)
    states: list[State] = []
    stores = []
    for part, part_inputs in _parts(batch, inputs[len(columns) :][: len(scan.givens)], *cut):
        state, stored = _gather_in_blocks(evaluate, scan, part.frame, part_inputs)
        if axis not in frame.axes:
            state = [evaluate.full(value, part.frame.result_shape[::-1]) for value in state]
        elif states:
            both = zip((*program.a, *program.b), (*states.pop(), *state), strict=True)
            state = evaluate(program.merge, dict(both))
        states.append(state)
        stores.append([*map(part.from_rows, stored)])
    if axis not in frame.axes:
        state = [xp.concat(parts, axis=0) for parts in zip(*states, strict=True)]
    joined = (xp.concat(parts, axis=axis) for parts in zip(*stores, strict=True))
    return state, [*map(batch.as_rows, joined)]


def _parts(
    batch: Batch, givens: Sequence[Array], axis: int, step: int
) -> Iterator[tuple[Batch, list[Array]]]:
    frame = batch.frame
    length = frame.shape[axis]
    for start in range(0, length, step):
        stop = min(start + step, length)
        part, own = batch.sliced(axis, start, stop), givens
        if axis not in frame.axes:
            each = frame.outputs // length
            own = [table[:, start * each : stop * each] for table in givens]
        yield part, [*part.columns.values(), *own, *([part.codes] if frame.n_groups else [])]
