"""Gradients for torch around a fused forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from xpmetrics._engines.base import Engine, Known, Output
from xpmetrics._engines.portable import PORTABLE
from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.plan import Plan

RunStages = Callable[[Plan, Batch, Engine, Output, Known], tuple[Array, Sequence[Array]]]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Array], engine: Engine, *arrays: Array) -> Array:
        ctx.run = run
        ctx.save_for_backward(*arrays)
        return run(engine, arrays)

    @staticmethod
    def backward(ctx: Any, upstream: Array) -> tuple[Array | None, ...]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            arrays = [array.view_as(array) for array in ctx.saved_tensors]
            scores = ctx.run(PORTABLE, arrays)
        wanted = [array for array in arrays if array.requires_grad]
        found = iter(
            torch.autograd.grad(scores, wanted, upstream, create_graph=again, allow_unused=True)
        )
        return None, None, *(next(found) if array.requires_grad else None for array in arrays)


def execute(
    plan: Plan, batch: Batch, engine: Engine, output: Output, known: Known, run_stages: RunStages
) -> Array:
    names = tuple(known)

    def run(engine: Engine, arrays: Sequence[Array]) -> Array:
        return run_stages(plan, batch, engine, output, dict(zip(names, arrays, strict=True)))[0]

    return _Fused.apply(run, engine, *known.values())  # type: ignore[no-untyped-call]
