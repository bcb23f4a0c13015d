"""Gradients for torch around a fused forward pass.

The backward pass is a fused plan too, which reads summaries that the forward pass saved. Where
there is none, or the gradient must itself be differentiated or transformed, torch differentiates
the portable engine's arithmetic instead.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from xpmetrics._cache import remember
from xpmetrics._engines.base import Engine, Known, Output
from xpmetrics._engines.fused import FusedEngine, Launch
from xpmetrics._engines.portable import PORTABLE
from xpmetrics._engines.recipe import picker
from xpmetrics._engines.runner import make_runner
from xpmetrics._engines.tables import tables_for
from xpmetrics._inputs.backends import FINGERPRINTS, Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.gradient import differentiate, saved, upstream
from xpmetrics._plan.graph import Expr, walk
from xpmetrics._plan.plan import Plan, make_plan

# From the inputs to the scores, and the summaries that are saved.
Forward = Callable[[Sequence[Array]], tuple[Array, Sequence[Array]]]
# From the inputs, those summaries and the scores' gradient to a gradient, or None, for each input.
Backward = Callable[[Sequence[Array], Sequence[Array], Array], list[Array | None]]

_functions: dict[Hashable, Callable[[Sequence[Array]], Array]] = {}


def execute(plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known) -> Array:
    arrays = [*known.values()] if batch.codes is None else [*known.values(), batch.codes]
    if not isinstance(engine, FusedEngine):
        return _connected(make_runner(plan, batch, engine, output, known)(arrays)[0], arrays)
    layout = *known, *[(batch.backend.describe(array), array.requires_grad) for array in arrays]
    key = plan, batch.backend, batch.frame, engine, output, layout
    if (function := _functions.get(key)) is None:
        function = remember(_functions, key, prepare(plan, batch, engine, output, known))
    return function(arrays)


def prepare(
    plan: Plan, batch: Batch, engine: FusedEngine, output: Output, known: Known
) -> Callable[[Sequence[Array]], Array]:
    """A plan as a function of arrays that lie as those in `known` do, then the codes if any."""
    passes = _Passes(plan, batch, engine, output, known)
    return lambda arrays: _apply(passes, *arrays)


class _Passes:
    def __init__(
        self, plan: Plan, batch: Batch, engine: FusedEngine, output: Output, known: Known
    ) -> None:
        self._plan, self._engine, self._output = plan, engine, output
        self._backend, self._frame = batch.backend, batch.frame
        self._tables = tables_for(batch.backend, engine.name)
        self._shapes = {name: array.shape for name, array in known.items()}
        self._wanted = {name: i for i, name in enumerate(known) if known[name].requires_grad}
        self._gradient = differentiate(plan, tuple(self._wanted))
        self.backwards: dict[Hashable, Backward] = {}
        self.forward = self._prepare_forward(batch, known)

    def _prepare_forward(self, batch: Batch, known: Known) -> Forward:
        (stages, sampling), tables, output = self._plan, self._tables, self._output
        scores, summaries = stages[-1].scan.scores, self._gradient.saved if self._gradient else ()

        def tabulator(outputs: Sequence[Expr]) -> Launch:
            plan = make_plan(outputs, sampling)
            table = Output((len(outputs), *self._frame.result_shape), torch.float64)
            if len(plan.stages) == 1:
                batch_of_tables = batch._replace(backend=tables.backend)
                return _launcher(plan, batch_of_tables, self._engine, table, known)
            launch = _launcher(plan, batch, self._engine, table, known)
            return lambda arrays: tables.of_tensor(launch(arrays))

        reads_data = any(e.op == "variable" for e in walk((*summaries, *sampling)))
        if not summaries or (self._backend.on_host and not reads_data and batch.codes is None):
            # They follow from the number of samples, so once will do.
            rows = tables.rows(0, len(summaries))
            fixed = summaries and rows(tabulator(summaries)([*known.values()]))
            score = _launcher(self._plan, batch, self._engine, output, known)
            return lambda arrays: (score(arrays), fixed)
        count, tabulate = len(scores), tabulator((*scores, *summaries))
        finish, rest = tables.scores(count, output), tables.rows(count, count + len(summaries))

        def forward(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
            table = tabulate(arrays)
            return finish(table), rest(table)

        return forward

    def prepare_backward(self, arrays: Sequence[Array], gradient: Array) -> Backward:
        if self._gradient is None:
            return self.recompute
        summaries, plan = self._gradient
        batch, frame, backend = self._batch(arrays), self._frame, self._backend
        wanted = [batch.columns[name] for name in self._wanted]
        dtype = torch.float64 if any(a.dtype is torch.float64 for a in wanted) else torch.float32
        # Written in the order of the largest input, both run along memory and need no copy.
        largest = max(wanted, key=torch.Tensor.numel).expand(frame.shape)
        example = torch.empty_like(largest, dtype=dtype, device="meta")
        strides, allocate = example.stride(), _allocator(backend, example)

        # The passes pick from one growing list: inputs, summaries, upstream rows, gradients.
        count = len(self._plan.stages[-1].scan.scores)
        codes = [len(arrays) - 1] * bool(frame.n_groups)
        names = [*self._shapes, *[None] * len(codes)]
        names += [*map(saved, range(len(summaries))), *map(upstream, range(count))]
        passes, batch = [], batch._replace(backend=self._tables.backend)
        for scan, _ in plan.stages:
            places = {name: place for place, name in enumerate(names)}
            picks = [*(places[name] for name in scan.operands), *range(-len(scan.stores), 0)]
            picks += [*(places[name] for name in scan.givens), *codes]
            shape = (len(scan.scores), *frame.result_shape)
            output = Output(shape, dtype if scan.stores else backend.float)
            launch = self._engine.launcher(scan, batch, batch.columns, output, False, strides)
            passes.append((launch, picker(picks), self._tables.rows(0, len(scan.scores))))
            names += scan.scores
        *gathering, (write, pick_all, _) = passes

        positions = list(self._wanted.values())
        folded = [
            (position, self._shapes[name])
            for name, position in self._wanted.items()
            if arrays[position].shape != frame.shape
        ]
        widen = self._tables.widener(gradient, count)

        def backward(
            arrays: Sequence[Array], summaries: Sequence[Array], gradient: Array
        ) -> list[Array | None]:
            values = [*arrays, *summaries, *widen(gradient)]
            for launch, pick, rows in gathering:
                values += rows(launch(pick(values)))
            found: list[Any] = [None] * len(arrays)
            for position in positions:
                found[position] = allocate()
                values.append(found[position])
            write(pick_all(values))
            for position, shape in folded:
                found[position] = found[position].sum_to_size(shape).reshape(arrays[position].shape)
            return found

        return backward

    def _batch(self, arrays: Sequence[Array]) -> Batch:
        shapes = self._shapes.items()
        known = {name: a.view(shape) for (name, shape), a in zip(shapes, arrays, strict=False)}
        codes = arrays[-1] if self._frame.n_groups else None
        return Batch(self._backend, self._frame, known, codes)

    def recompute(self, arrays: Sequence[Array], _: object, gradient: Array) -> list[Array | None]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views tell apart the roles of a tensor that is passed twice.
            views = [array.view_as(array) for array in arrays]
            batch = self._batch(views)
            scores = execute(self._plan, batch, PORTABLE, self._output, batch.columns)
        wanted = [view for view in views if view.requires_grad]
        found = iter(torch.autograd.grad(scores, wanted, gradient, create_graph=again))
        return [next(found) if view.requires_grad else None for view in views]


def _launcher(
    plan: Plan, batch: Batch, engine: FusedEngine, output: Output, known: Known
) -> Launch:
    """A single pass takes only addresses, so its arrays may lack the frame's axes of size 1."""
    if len(plan.stages) > 1:
        run = make_runner(plan, batch, engine, output, known)
        return lambda arrays: run(arrays)[0]
    scan, places = plan.stages[0].scan, {name: place for place, name in enumerate(known)}
    picks = [places[name] for name in (*scan.operands, *scan.givens)]
    picks += [len(known)] * (batch.codes is not None)
    launch, pick = engine.launcher(scan, batch, known, output), picker(picks)
    return lambda arrays: launch(pick(arrays))


def _allocator(backend: Backend, example: Array) -> Callable[[], Array]:
    """Makes tensors that lie as a dense example does. On the host, large ones get huge pages."""
    if example.is_contiguous():
        return backend.allocator(tuple(example.shape), example.dtype)
    allocate = backend.allocator((example.numel(),), example.dtype)
    shape, strides = example.shape, example.stride()
    return lambda: allocate().as_strided_(shape, strides)


def _connected(scores: Array, arrays: Iterable[Array]) -> Array:
    """Give a gradient of zero, not an error, in the inputs on which the scores depend in steps."""
    nothing = (array[None][:0].sum().to(scores.dtype) for array in arrays if array.requires_grad)
    return functools.reduce(operator.sub, nothing, scores)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *arrays: Array) -> Array:
        ctx.save_for_backward(*arrays)
        scores, summaries = passes.forward(arrays)
        ctx.kept = passes, summaries
        return scores

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        (passes, summaries), arrays = ctx.kept, ctx.saved_tensors
        try:
            # Hooks on saved tensors may hand them back with other strides.
            key = FINGERPRINTS[type(gradient)](gradient), *map(torch.Tensor.stride, arrays)
        except LookupError:
            key = None
        if key is None or torch.is_grad_enabled():
            backward = passes.recompute
        elif (backward := passes.backwards.get(key)) is None:
            backward = passes.backwards[key] = passes.prepare_backward(arrays, gradient)
        return None, *backward(arrays, summaries, gradient)


# `Function.apply` spends microseconds on functorch, whose tensors never reach a fused engine.
_apply: Callable[..., Array] = super(torch.autograd.Function, _Fused).apply
