"""Gradients for torch around a fused forward pass.

The backward pass is a fused plan too. Where there is none, or the gradient must itself be
differentiated or transformed, torch differentiates the portable engine's arithmetic instead.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from xpmetrics._engines.base import Engine, Known, Output
from xpmetrics._engines.fused import FusedEngine, Launch
from xpmetrics._engines.portable import PORTABLE
from xpmetrics._inputs.backends import FINGERPRINTS, Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.gradient import gradient_plan, upstream
from xpmetrics._plan.plan import Plan

RunStages = Callable[[Plan, Batch, Engine, Output, Known], tuple[Array, Sequence[Array]]]
# From the inputs and the gradient of the scores to a gradient, or None, for each input.
Backward = Callable[[Sequence[Array], Array], list[Array | None]]


def execute(
    plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known, run_stages: RunStages
) -> Array:
    if not isinstance(engine, FusedEngine):
        return _connected(run_stages(plan, batch, engine, output, known)[0], known.values())
    return Differentiable(plan, batch, engine, output, known, run_stages)(tuple(known.values()))


class Differentiable:
    """A plan as a function of arrays that lie in memory as those in `known` do."""

    def __init__(
        self,
        plan: Plan,
        batch: Batch,
        engine: FusedEngine,
        output: Output,
        known: Known,
        run_stages: RunStages,
        launch: Launch | None = None,
    ) -> None:
        self._plan, self._engine, self._output, self._run_stages = plan, engine, output, run_stages
        self._batch = batch._replace(columns={})  # a prepared call must not keep the data alive
        self._shapes = {name: array.shape for name, array in known.items()}
        self._wanted = tuple(name for name, array in known.items() if array.requires_grad)
        self._backwards: dict[Hashable, Backward] = {}
        self.forward = launch or self._fused_scores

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
        if key not in self._backwards:
            prepared = self._prepare_backward(arrays)
            if prepared is None:
                return self._recompute(arrays, gradient)
            self._backwards[key] = prepared
        return self._backwards[key](arrays, gradient)

    def _named(self, arrays: Sequence[Array]) -> Known:
        shapes = self._shapes.items()
        return {name: a.view(shape) for (name, shape), a in zip(shapes, arrays, strict=True)}

    def _fused_scores(self, arrays: Sequence[Array]) -> Array:
        known = dict(zip(self._shapes, arrays, strict=True))
        return self._run_stages(self._plan, self._batch, self._engine, self._output, known)[0]

    def _recompute(self, arrays: Sequence[Array], gradient: Array) -> list[Array | None]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views tell apart the roles of a tensor that is passed twice.
            views = [array.view_as(array) for array in arrays]
            known = self._named(views)
            scores = execute(
                self._plan, self._batch, PORTABLE, self._output, known, self._run_stages
            )
        wanted = [view for view in views if view.requires_grad]
        found = iter(torch.autograd.grad(scores, wanted, gradient, create_graph=again))
        return [next(found) if view.requires_grad else None for view in views]

    def _prepare_backward(self, arrays: Sequence[Array]) -> Backward | None:
        plan = gradient_plan(self._plan, self._wanted)
        if plan is None:
            return None
        batch, known = self._batch, self._named(arrays)
        frame, backend = batch.frame, batch.backend
        count = len(self._plan.stages[-1].scan.scores)
        codes = [] if batch.codes is None else [batch.codes]
        is_wide = any(known[name].dtype is torch.float64 for name in self._wanted)
        dtype = torch.float64 if is_wide else torch.float32

        # `backward` gathers values in one list: codes, inputs, upstream rows, then summaries.
        names = [*known, *map(upstream, range(count))]
        passes = []
        for scan in (stage.scan for stage in plan.stages):
            if not (scan.scores or scan.stores):
                continue
            slots = {name: slot for slot, name in enumerate(names, len(codes))}
            # The gradients are the last values in the list.
            picks = [*(slots[name] for name in scan.operands), *range(-len(scan.stores), 0)]
            picks += [*(slots[name] for name in scan.givens), *range(len(codes))]
            shape = (len(scan.scores), *frame.result_shape)
            output = Output(shape, dtype if scan.stores else backend.float)
            launch = self._engine.launcher(scan, batch, known, output)
            passes.append((launch, picks, len(scan.scores)))
            names += scan.scores
        *gathering, (write, written_from, _) = passes

        rows = torch.empty((frame.outputs, frame.samples), device="meta")
        allocate = functools.partial(
            torch.empty_strided,
            frame.shape,
            batch.from_rows(rows).stride(),
            dtype=dtype,
            device=backend.device,
        )
        positions = [i for i, name in enumerate(known) if name in set(self._wanted)]
        shapes = list(self._shapes.values())
        folded = [i for i in positions if arrays[i].shape != frame.shape]

        def backward(arrays: Sequence[Array], gradient: Array) -> list[Array | None]:
            values = [*codes, *arrays, *_rows(gradient.double().resolve_neg().contiguous(), count)]
            for launch, picks, summaries in gathering:
                values += _rows(launch([values[slot] for slot in picks]), summaries)
            found: list[Any] = [None] * len(arrays)
            for position in positions:
                found[position] = allocate()
                values.append(found[position])
            write([values[slot] for slot in written_from])
            for i in folded:
                found[i] = found[i].sum_to_size(shapes[i]).reshape(arrays[i].shape)
            return found

        return backward


def _rows(table: Array, count: int) -> Sequence[Array]:
    return (table,) if count == 1 else table.view(count, -1).unbind()  # type: ignore[no-any-return]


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


# `Function.apply` spends 3 µs on functorch, whose tensors never reach a fused engine.
_apply = super(torch.autograd.Function, _Fused).apply  # type: ignore[misc]
