"""Gradients for torch around a fused forward pass.

The backward pass is a fused plan too. Where there is none, or the gradient must itself be
differentiated or transformed, torch differentiates the portable engine's arithmetic instead.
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
from xpmetrics._engines.runner import make_runner, picker
from xpmetrics._inputs.backends import FINGERPRINTS, Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.gradient import gradient_plan, upstream
from xpmetrics._plan.plan import Plan

# From the inputs and the gradient of the scores to a gradient, or None, for each input.
Backward = Callable[[Sequence[Array], Array], list[Array | None]]

_functions: dict[Hashable, "Differentiable"] = {}


def execute(plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known) -> Array:
    arrays = [*known.values()] if batch.codes is None else [*known.values(), batch.codes]
    if not isinstance(engine, FusedEngine):
        return _connected(make_runner(plan, batch, engine, output, known)(arrays)[0], arrays)
    layout = *known, *[(batch.backend.describe(array), array.requires_grad) for array in arrays]
    key = plan, batch.backend, batch.frame, engine, output, layout
    if (function := _functions.get(key)) is None:
        run = make_runner(plan, batch, engine, output, known)
        function = Differentiable(lambda arrays: run(arrays)[0], plan, batch, engine, output, known)
        remember(_functions, key, function)
    return function(arrays)


class Differentiable:
    """A plan as a function of arrays that lie as those in `known` do, then the codes if any."""

    def __init__(
        self,
        forward: Launch,
        plan: Plan,
        batch: Batch,
        engine: FusedEngine,
        output: Output,
        known: Known,
    ) -> None:
        self.forward, self._plan, self._engine, self._output = forward, plan, engine, output
        self._backend, self._frame = batch.backend, batch.frame
        self._shapes = {name: array.shape for name, array in known.items()}
        self._wanted = {name: i for i, name in enumerate(known) if known[name].requires_grad}
        self._backwards: dict[Hashable, Backward] = {}

    def __call__(self, arrays: Sequence[Array]) -> Array:
        return _apply(self, *arrays)

    def backward(self, arrays: Sequence[Array], gradient: Array) -> list[Array | None]:
        if torch.is_grad_enabled():
            return self._recompute(arrays, gradient)
        try:
            # Hooks on saved tensors may hand them back with other strides.
            key = FINGERPRINTS[type(gradient)](gradient), *map(torch.Tensor.stride, arrays)
        except LookupError:
            return self._recompute(arrays, gradient)
        if (backward := self._backwards.get(key)) is None:
            if (plan := gradient_plan(self._plan, tuple(self._wanted))) is None:
                return self._recompute(arrays, gradient)
            backward = self._backwards[key] = self._prepare_backward(plan, arrays, gradient)
        return backward(arrays, gradient)

    def _batch(self, arrays: Sequence[Array]) -> Batch:
        shapes = self._shapes.items()
        known = {name: a.view(shape) for (name, shape), a in zip(shapes, arrays, strict=False)}
        codes = arrays[-1] if self._frame.n_groups else None
        return Batch(self._backend, self._frame, known, codes)

    def _recompute(self, arrays: Sequence[Array], gradient: Array) -> list[Array | None]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views tell apart the roles of a tensor that is passed twice.
            views = [array.view_as(array) for array in arrays]
            batch = self._batch(views)
            scores = execute(self._plan, batch, PORTABLE, self._output, batch.columns)
        wanted = [view for view in views if view.requires_grad]
        found = iter(torch.autograd.grad(scores, wanted, gradient, create_graph=again))
        return [next(found) if view.requires_grad else None for view in views]

    def _prepare_backward(self, plan: Plan, arrays: Sequence[Array], gradient: Array) -> Backward:
        batch, frame, backend = self._batch(arrays), self._frame, self._backend
        wanted = [batch.columns[name] for name in self._wanted]
        dtype = torch.float64 if any(a.dtype is torch.float64 for a in wanted) else torch.float32
        # Written in the order of the largest input, both run along memory and need no copy.
        largest = max(wanted, key=torch.Tensor.numel).expand(frame.shape)
        strides = torch.empty_like(largest, device="meta").stride()
        allocate = functools.partial(
            torch.empty_strided, frame.shape, strides, dtype=dtype, device=backend.device
        )

        # The passes pick from one growing list: inputs, upstream rows, summaries, gradients.
        count = len(self._plan.stages[-1].scan.scores)
        codes = [len(arrays) - 1] * bool(frame.n_groups)
        names = [*self._shapes, *[None] * len(codes), *map(upstream, range(count))]
        passes = []
        for scan, _ in plan.stages:
            places = {name: place for place, name in enumerate(names)}
            picks = [*(places[name] for name in scan.operands), *range(-len(scan.stores), 0)]
            picks += [*(places[name] for name in scan.givens), *codes]
            shape = (len(scan.scores), *frame.result_shape)
            output = Output(shape, dtype if scan.stores else backend.float)
            launch = self._engine.launcher(scan, batch, batch.columns, output, False, strides)
            if not picks and backend.on_host:  # it only counts the samples, so once will do
                launch = _fixed(launch(()))
            passes.append((launch, picker(picks), len(scan.scores)))
            names += scan.scores
        *gathering, (write, pick_all, _) = passes

        positions = list(self._wanted.values())
        folded = [
            (position, self._shapes[name])
            for name, position in self._wanted.items()
            if arrays[position].shape != frame.shape
        ]
        is_dense = gradient.is_contiguous() and not gradient.is_neg()

        def backward(arrays: Sequence[Array], gradient: Array) -> list[Array | None]:
            dense = gradient if is_dense else gradient.resolve_neg().contiguous()
            values = [*arrays, *_rows(dense.double(), count)]
            for launch, pick, summaries in gathering:
                values += _rows(launch(pick(values)), summaries)
            found: list[Any] = [None] * len(arrays)
            for position in positions:
                found[position] = allocate()
                values.append(found[position])
            write(pick_all(values))
            for position, shape in folded:
                found[position] = found[position].sum_to_size(shape).reshape(arrays[position].shape)
            return found

        return backward


def _fixed(result: Array) -> Launch:
    return lambda arrays: result


def _rows(table: Array, count: int) -> Sequence[Array]:
    return (table,) if count == 1 else table.view(count, -1).unbind()


def _connected(scores: Array, arrays: Iterable[Array]) -> Array:
    """Give a gradient of zero, not an error, in the inputs on which the scores depend in steps."""
    nothing = (array[None][:0].sum().to(scores.dtype) for array in arrays if array.requires_grad)
    return functools.reduce(operator.sub, nothing, scores)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Differentiable, *arrays: Array) -> Array:
        ctx.function = function
        ctx.save_for_backward(*arrays)
        return function.forward(arrays)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        return None, *ctx.function.backward(ctx.saved_tensors, gradient)


# `Function.apply` spends microseconds on functorch, whose tensors never reach a fused engine.
_apply: Callable[..., Array] = super(torch.autograd.Function, _Fused).apply
