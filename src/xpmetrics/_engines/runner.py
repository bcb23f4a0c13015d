"""Runs a plan, stage by stage, on any engine."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from xpmetrics._engines.base import Bound, Engine, Known, Output
from xpmetrics._inputs.backends import NUMPY, Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import Plan, Stage
from xpmetrics._plan.ranges import plan_in_range

Picker = Callable[[Sequence[Array]], Sequence[Array]]
# From the known arrays, then the codes if any, to the last stage's scores and stores.
Runner = Callable[[Sequence[Array]], tuple[Array, Sequence[Array]]]


def picker(places: Sequence[int]) -> Picker:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def make_runner(plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known) -> Runner:
    """A runner for the arrays in `known`, and for any others that lie in memory as they do."""
    backend = batch.backend
    if engine.name == "portable" and backend.float == backend.xp.float32:
        plan = plan_in_range(plan)
    has_steps = any(stage.steps for stage in plan.stages)
    # Between kernels NumPy's calls cost a third of torch's, and its sorts are far faster.
    can_lend = engine.name == "cpu" and backend is not NUMPY and len(plan.stages) > 1
    if not (can_lend and (has_steps or all(map(backend.is_viewable, known.values())))):
        return backend.compiled(_Stages(plan, batch, engine, output, known))

    output = Output(output.shape, NUMPY.xp.dtype(backend.dtype_name(output.dtype)))
    view, adopt = backend.view_in_numpy, backend.xp.from_numpy
    run = _Stages(plan, batch._replace(backend=NUMPY), engine, output, known)

    def run_in_numpy(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        scores, stores = run([*map(view, arrays)])
        return adopt(scores), [*map(adopt, stores)]

    return run_in_numpy


class _Stages:
    """Each stage picks its inputs from one growing list of values, and appends what it finds."""

    def __init__(
        self, plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known
    ) -> None:
        codes = [] if batch.codes is None else [len(known)]
        batch = batch._replace(columns={}, codes=None)  # a runner must not keep the data alive
        names: list[Expr | None] = [*known, *[None] * len(codes)]
        self._stages = []
        for stage in plan.stages:
            shape = (len(stage.scan.scores), *batch.frame.result_shape)
            wanted = output if stage is plan.stages[-1] else Output(shape, batch.backend.float)
            self._stages.append(
                _Stage(stage, batch, engine, wanted, names, codes, plan.sampling.weight)
            )
        self._last = self._stages.pop()

    def __call__(self, arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        values = list(arrays)
        for stage in self._stages:
            stage.advance(values)
        return self._last.scan(values)


class _Stage:
    def __init__(
        self,
        stage: Stage,
        batch: Batch,
        engine: Engine,
        output: Output,
        names: list[Expr | None],
        codes: list[int],
        weight: Expr,
    ) -> None:
        """`names` says what the values before this stage are. Its own are appended."""
        scan, self._steps = stage
        self._scan, self._batch, self._engine, self._output = scan, batch, engine, output
        self._codes, self._weight = codes, weight
        places = {name: place for place, name in enumerate(names)}
        self._pick = picker([places[name] for name in (*scan.operands, *scan.givens)] + codes)
        # A step's result is dense, but its dtype is the step's choice.
        self._varying = [places[name] for name in scan.operands if name.op != "variable"]
        self._bound: dict[tuple[Any, ...], Bound] = {}

        names += scan.scores
        places = {name: place for place, name in enumerate(names)}
        args = {arg: None for step in self._steps for arg in step.args if arg.op != "constant"}
        self._step_inputs = [(arg, places[arg]) for arg in args if arg not in set(scan.stores)]
        self._disposable = set(scan.stores) - {weight}
        names += self._steps
        if self._steps:
            from xpmetrics._engines.order import run_steps  # loaded only for metrics that sort

            self._run_steps = run_steps

    def scan(self, values: list[Array]) -> tuple[Array, Sequence[Array]]:
        arrays = self._pick(values)
        key = tuple([values[place].dtype for place in self._varying]) if self._varying else ()
        if key not in self._bound:
            known = dict(zip(self._scan.operands, arrays, strict=False))
            batch = self._batch._replace(codes=arrays[-1] if self._codes else None)
            self._bound[key] = self._engine.bind(self._scan, batch, known, self._output)
        return self._bound[key](arrays)

    def advance(self, values: list[Array]) -> None:
        batch, stores = self._batch, self._scan.stores
        backend, terms = batch.backend, {}
        if self._scan.scores or stores:
            scores, rows = self.scan(values)
            if self._scan.scores:
                values += backend.unstack(scores)
            terms = dict(zip(stores, rows, strict=True))
        if not self._steps:
            return
        groups = (values[self._codes[0]], batch.frame.result_shape[0]) if self._codes else None
        with backend.quietly():
            for name, place in self._step_inputs:
                terms[name] = batch.as_rows(values[place]) if name.per_sample else values[place]
            results = self._run_steps(
                backend,
                self._steps,
                terms,
                terms.get(self._weight),
                groups,
                self._disposable,
                self._engine.name == "cpu",
            )
            for step, result in zip(self._steps, results, strict=True):
                dense = backend.dense(result)
                values.append(batch.from_rows(dense) if step.per_sample else dense)
