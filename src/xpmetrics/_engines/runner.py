"""Runs a plan, stage by stage, on any engine."""

import functools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from xpmetrics._engines.base import Bound, Engine, Known, Output
from xpmetrics._engines.recipe import Recipe
from xpmetrics._inputs.backends import NUMPY, Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.plan import Plan, make_plan, step_inputs
from xpmetrics._plan.ranges import plan_in_range
from xpmetrics._plan.scan import Scan

# From the known arrays, then the codes if any, to the last stage's scores and stores.
Runner = Callable[[Sequence[Array]], tuple[Array, Sequence[Array]]]


def make_runner(plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known) -> Runner:
    """A runner for the arrays in `known`, and for any others that lie in memory as they do."""
    backend = batch.backend
    if engine.name == "portable" and backend.float == backend.xp.float32:
        plan = plan_in_range(plan)
    has_steps = any(stage.steps for stage in plan.stages)
    # Between kernels NumPy's calls cost a third of torch's, and its sorts are far faster.
    can_lend = engine.name == "cpu" and backend is not NUMPY and len(plan.stages) > 1
    if not (can_lend and (has_steps or all(map(backend.is_viewable, known.values())))):
        kind = _HostStages if has_steps and engine.name == "cpu" else _Stages
        return backend.compiled(kind(batch, engine, known).runner(plan, output))

    output = Output(output.shape, NUMPY.xp.dtype(backend.dtype_name(output.dtype)))
    view, adopt = backend.view_in_numpy, backend.adopt
    known = {name: view(array) for name, array in known.items()}
    codes = None if batch.codes is None else view(batch.codes)
    run = make_runner(plan, Batch(NUMPY, batch.frame, known, codes), engine, output, known)

    def run_in_numpy(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        scores, stores = run([*map(view, arrays)])
        return adopt(scores), [*map(adopt, stores)]

    return run_in_numpy


class _Stages:
    """Writes the recipe of a plan. Its calls must not refer to this object, which holds data."""

    def __init__(self, batch: Batch, engine: Engine, known: Known) -> None:
        self._batch, self._engine, self._known = batch._replace(columns={}), engine, dict(known)
        self._codes = [] if batch.codes is None else [len(known)]
        self._recipe = Recipe(len(known) + len(self._codes))
        self._places = {name: place for place, name in enumerate(known)}

    def runner(self, plan: Plan, output: Output) -> Runner:
        places = self._places
        for scan, steps in plan.stages[:-1]:
            stores = self._add_scan(scan) if scan.scores or scan.stores else {}
            if steps:
                results = self._add_steps(plan, steps, places | stores, stores)
                places |= zip(steps, results, strict=True)
        last = plan.stages[-1].scan
        return self._recipe.finish(self._bind(last, output), self._arguments(last))

    def _arguments(self, scan: Scan) -> list[int]:
        return [self._places[name] for name in (*scan.operands, *scan.givens)] + self._codes

    def _add_scan(self, scan: Scan) -> dict[Expr, int]:
        """Return the places of its stores, which only the steps that follow read."""
        backend, count = self._batch.backend, len(scan.scores)
        bound = self._bind(scan, Output((count, *self._batch.frame.result_shape), backend.float))
        unstack: Callable[[Array], Iterable[Array]]
        unstack = backend.unstack if count else lambda _: ()
        if backend is NUMPY and count:  # an array's iterator ends by raising an error
            unstack = operator.itemgetter(*range(count)) if count > 1 else lambda rows: (rows[0],)

        def run(*arrays: Array) -> Sequence[Array]:
            scores, stores = bound(arrays)
            return *unstack(scores), *stores

        results = self._recipe.call(run, self._arguments(scan), count + len(scan.stores))
        self._places |= zip(scan.scores, results, strict=False)
        return dict(zip(scan.stores, results[count:], strict=True))

    def _bind(self, scan: Scan, output: Output) -> Bound:
        batch, engine = self._batch, self._engine
        if engine.name == "cpu":
            return engine.bind(scan, batch, self._known, output)
        # A step's result is dense, but its dtype is the step's choice.
        varying = [index for index, name in enumerate(scan.operands) if name.op != "variable"]
        batch, grouped = batch._replace(codes=None), bool(self._codes)
        by_dtypes: dict[tuple[Any, ...], Bound] = {}

        def run(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
            key = tuple([arrays[index].dtype for index in varying]) if varying else ()
            if key not in by_dtypes:
                known = dict(zip(scan.operands, arrays, strict=False))
                example = batch._replace(codes=arrays[-1] if grouped else None)
                by_dtypes[key] = engine.bind(scan, example, known, output)
            return by_dtypes[key](arrays)

        return run

    def _add_steps(
        self, plan: Plan, steps: Sequence[Expr], places: Mapping[Expr, int], stored: Container[Expr]
    ) -> list[int]:
        from xpmetrics._engines.order import run_steps  # loaded only for metrics that sort

        batch, weight = self._batch._replace(codes=None), plan.sampling.weight
        backend, n_groups = batch.backend, self._codes and batch.frame.result_shape[0]
        names = {e: None for s in steps for e in step_inputs(s, plan.sampling) if e in places}

        def run(*arrays: Array) -> list[Array]:
            with backend.quietly():
                terms = {
                    name: batch.as_rows(array) if name.per_sample and name not in stored else array
                    for name, array in zip(names, arrays, strict=False)
                }
                groups = (arrays[-1], n_groups) if n_groups else None
                found = map(
                    backend.dense, run_steps(backend, steps, terms, terms.get(weight), groups)
                )
                pairs = zip(steps, found, strict=True)
                return [batch.from_rows(array) if s.per_sample else array for s, array in pairs]

        return self._recipe.call(run, [places[name] for name in names] + self._codes, len(steps))


class _HostStages(_Stages):
    """Steps as compiled loops. Like the kernels, they take no more than an array's address."""

    def runner(self, plan: Plan, output: Output) -> Runner:
        from xpmetrics._engines.order.host import HostSteps
        from xpmetrics._engines.order.lags import bind_lagged

        if lagged := bind_lagged(plan, self._batch, self._engine, output, self._known):
            return lagged
        frame, codes = self._batch.frame, self._codes[0] if self._codes else None
        self._steps = HostSteps(self._recipe, frame, plan.sampling, codes)
        self._rows = self._batch.from_rows(NUMPY.xp.empty((frame.outputs, frame.samples)))
        layout = NUMPY.storage(NUMPY.describe(self._rows))
        copied = frozenset(
            name
            for name, array in self._known.items()
            if name.per_sample and NUMPY.storage(NUMPY.describe(array)) != layout
        )
        return super().runner(_host_plan(plan, copied), output)

    def _add_steps(
        self, plan: Plan, steps: Sequence[Expr], places: Mapping[Expr, int], stored: Container[Expr]
    ) -> list[int]:
        self._known |= {step: self._rows for step in steps if step.per_sample}
        return self._steps.add(steps, places, stored)


@functools.lru_cache(maxsize=256)
def _host_plan(plan: Plan, copied: frozenset[Expr]) -> Plan:
    from xpmetrics._engines.order.host import loop_inputs

    return make_plan(plan.outputs, plan.sampling, loop_inputs, copied)
