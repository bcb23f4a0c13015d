"""What workers run: scan a chunk, merge states, finish scores.

Between tasks, a state or a set of scores has the shape (rows, groups, *frame), with size 1 along
the sample axes. Tasks carry the request, and each worker plans and compiles it once.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

from xpmetrics._ending import Ending
from xpmetrics._engines import PORTABLE, Engine, Output, choose_engine
from xpmetrics._engines.portable.arithmetic import arithmetic
from xpmetrics._faults import NO_WEIGHT, raise_if_bad_samples, stray_codes
from xpmetrics._inputs.arguments import Arguments, gather
from xpmetrics._inputs.backends import NUMPY, Array, Backend, backend_of
from xpmetrics._inputs.fitting import Fitting
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.graph import WEIGHT, Expr, as_number
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Plan, make_plan
from xpmetrics._plan.scan import Scan
from xpmetrics._request import Extras, Request


@functools.lru_cache(maxsize=256)
def chunked_plan(request: Request, weighted: bool, masked: bool) -> Plan:
    """The outputs, then the total weight, then whether each of the request's faults occurs."""
    columns = dict.fromkeys([SAMPLE_WEIGHT] * weighted + [MASK] * masked)
    faults = (as_number(fault) for fault, _ in request.forbidden)
    return make_plan((*request.outputs, WEIGHT, *faults), request.sampling(columns))


@dataclass(frozen=True)
class Pass:
    """One stage of a plan, over all chunks."""

    request: Request
    frame: Frame
    names: tuple[str, ...]  # of the arguments that were given
    stage: int
    givens: tuple[tuple[int, int], ...]  # for each: which earlier table of scores, and which row
    may_raise: bool
    is_portable: bool

    def scan_chunk(self, *arrays: Array) -> Array:
        """`arrays` are a chunk of each argument, then the earlier tables."""
        request, axes, n_groups = self.request, self.frame.axes, self.frame.n_groups
        given = Arguments(**dict(zip(self.names, arrays, strict=False)))
        backend, arguments = gather(given, axes, members=bool(request.members))
        batch = Fitting(backend, arguments, axes, n_groups, request.members)(arguments)
        frame, xp = batch.frame, backend.xp
        # A chunk of numpy.ma may bring a mask of its own.
        scan = self._scan(masked=MASK in batch.columns)
        program = scan.program
        with backend.quietly():
            state = xp.stack([xp.full(frame.result_shape, value) for value in program.blank])
            if 0 not in frame.shape:
                known = batch.columns | self._givens(scan, backend, arrays[len(self.names) :])
                output = Output((len(scan.scores), *frame.result_shape), backend.float)
                engine = _engine(backend, self.is_portable)
                _, state = engine.absorb(scan, batch, known, output, state)
                if self.may_raise and self._may_be_faulty(backend, state):
                    raise_if_bad_samples(request, batch, needs_weight=False)
                if n_groups:
                    stray = stray_codes(request, batch, may_raise=self.may_raise)
                    state = state if stray is None else xp.where(stray, math.nan, state)
        shape = (1 if axis in axes else size for axis, size in enumerate(frame.shape))
        return xp.reshape(state[: len(program.a)], (len(program.a), n_groups or 1, *shape))

    def merge(self, states: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
        """Merge states that were concatenated along the sample axes."""
        backend, program = _backend(states), self._scan().program
        xp, evaluate = backend.xp, arithmetic(backend, False)
        shape = tuple(1 if index in axis else size for index, size in enumerate(states.shape))
        count = math.prod(states.shape[index] for index in axis)
        with backend.quietly():
            parts = xp.reshape(xp.moveaxis(states, axis, tuple(range(len(axis)))), (count, *shape))
            merged = list(parts[0])
            for part in parts[1:]:
                rows = zip((*program.a, *program.b), (*merged, *part), strict=True)
                merged = evaluate(program.merge, dict(rows))
            return xp.stack(merged)

    def finish(self, state: Array, *tables: Array) -> Array:
        backend, scan = _backend(state), self._scan()
        program, xp, evaluate = scan.program, backend.xp, arithmetic(backend, False)
        with backend.quietly():
            givens = self._givens(scan, backend, tables)
            known: dict[Expr, Any] = dict(zip(program.constants, scan.constants, strict=True))
            known |= dict(zip(program.givens, givens.values(), strict=True))
            flat = xp.reshape(state, (*state.shape[:2], math.prod(state.shape[2:])))
            known |= dict(zip(program.a, flat, strict=True))
            scores = [evaluate.full(s, flat.shape[1:]) for s in evaluate(program.scores, known)]
            return xp.reshape(xp.stack(scores), (len(scores), *state.shape[1:]))

    def _scan(self, masked: bool = False) -> Scan:
        plan = chunked_plan(
            self.request, "sample_weight" in self.names, masked or "where" in self.names
        )
        return plan.stages[self.stage].scan

    def _givens(self, scan: Scan, backend: Backend, tables: tuple[Array, ...]) -> dict[Expr, Array]:
        groups = self.frame.result_shape[0]
        return {
            name: backend.dense(backend.xp.reshape(tables[table][row], (groups, -1)))
            for name, (table, row) in zip(scan.givens, self.givens, strict=True)
        }

    def _may_be_faulty(self, backend: Backend, state: Array) -> bool:
        """A bad weight shows in the total weight, and a NaN that counts in some statistic."""
        return not bool(backend.xp.all(state < math.inf))


def checked_outputs(table: Array, request: Request, may_raise: bool, needs_weight: bool) -> Array:
    """Raise for the faults that only all chunks together can show, and drop their rows."""
    count = len(request.outputs)
    if may_raise:
        if needs_weight and not table[count].any():
            raise ValueError(NO_WEIGHT)
        for occurs, (_, reason) in zip(table[count + 1 :], request.forbidden, strict=True):
            if (occurs > 0).any():
                raise ValueError(reason)
    return table[:count]


def average_outputs(
    request: Request, frame: Frame, dtype: Any, extras: Extras, is_portable: bool, raw: Array
) -> Array:
    backend = _backend(raw)
    ending = Ending(request, backend, frame, dtype)
    with backend.quietly():
        scores = backend.dense(backend.xp.reshape(raw, ending.output.shape))
        return ending.averaged(scores, _engine(backend, is_portable), extras)[()]


def _backend(array: Array) -> Backend:
    return backend_of(array) or NUMPY


def _engine(backend: Backend, is_portable: bool) -> Engine:
    return PORTABLE if is_portable else choose_engine(backend, ())
