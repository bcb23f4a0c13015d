"""The torch operators that stand for calls in a compiled graph. They run the eager code.

A graph knows its request by a label. Compiled graphs outlive the process in torch's caches, so a
label spells out all that decides the shape and type of the result.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from xpmetrics._compiling.handles import HOLDERS, enrol
from xpmetrics._ending import result_shape
from xpmetrics._inputs.backends.torch import on_device
from xpmetrics._inputs.frame import frame_data
from xpmetrics._plan.namespace import Series
from xpmetrics._request import Extras, Request
from xpmetrics._scoring import score

# An extra is a list of numbers, or a `Series` that points into an operator's array parameters.
_calls: dict[str, tuple[Request, Extras]] = {}


def label_of(request: Request, extras: Extras) -> str:
    spec = request.spec
    asks = tuple((ask.key, ask.function.__name__, ask.parameters) for ask in spec.asks)
    text = repr((asks, *spec[1:], bool(request.members), extras))
    # Two metrics may have one name, as when a notebook defines one again.
    labels = (f"{text} {number}" for number in itertools.count())
    return next(x for x in labels if _calls.setdefault(x, (request, extras))[0].spec == spec)


def score_by_label(label: str, arrays: Sequence[Any]) -> Tensor:
    """`arrays` are the five arguments of a call, then its array parameters."""
    request, extras = _calls[label]
    y_true, y_pred, weight, mask, codes, *parameters = arrays
    extras = tuple(parameters[e.position] if isinstance(e, Series) else e for e in extras)
    result = score(request, y_true, y_pred, weight, mask, codes, extras)
    return result if request.spec.single else result._stacked  # type: ignore[no-any-return]


def _empty_scores(label: str, y_true: Tensor, y_pred: Tensor, *_: object) -> Tensor:
    request, backend = _calls[label][0], on_device(y_pred.device)
    spec, predicted = request.spec, y_pred.shape[: -1 if request.members else None]
    # Symbolic sizes cannot be the keys of a cache.
    frame = frame_data.__wrapped__(tuple(y_true.shape), tuple(predicted), spec.axis)[0]
    dtype = backend.float if spec.wide else backend.result_dtype(y_true, y_pred)
    outputs = tuple(size for axis, size in enumerate(frame.shape) if axis not in frame.axes)
    return y_pred.new_empty(result_shape(request, outputs, spec.n_groups), dtype=dtype)


@torch.library.custom_op("xpmetrics::scores", mutates_args=())
def scores(
    label: str,
    y_true: Tensor,
    y_pred: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    codes: Tensor | None,
    parameters: list[Tensor],
) -> Tensor:
    with torch.no_grad():
        return score_by_label(
            label, [y_true, y_pred, weight, mask, codes, *parameters]
        ).contiguous()


@torch.library.custom_op("xpmetrics::gradients", mutates_args=())
def gradients(
    label: str, upstream: Tensor, arrays: list[Tensor | None], wanted: list[int]
) -> list[Tensor]:
    with _autograd_again():
        inputs: list[Any] = [None if array is None else array.detach() for array in arrays]
        leaves = [inputs[position].requires_grad_() for position in wanted]
        found = torch.autograd.grad(
            score_by_label(label, inputs), leaves, upstream, materialize_grads=True
        )
    # The compiler counts on dense results that share no memory.
    shared = len({gradient.data_ptr() for gradient in found}) < len(found)
    return [(gradient.clone() if shared else gradient).contiguous() for gradient in found]


@contextlib.contextmanager
def _autograd_again() -> Iterator[None]:
    """torch runs an operator with autograd taken out of the dispatcher."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def _empty_gradients(
    label: str, upstream: Tensor, arrays: list[Any], wanted: list[int]
) -> list[Tensor]:
    return [arrays[position].new_empty(arrays[position].shape) for position in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.label, *arguments, parameters = inputs
    arrays = [*arguments, *parameters]
    ctx.wanted = [i for i, array in enumerate(arrays) if array is not None and array.requires_grad]
    ctx.save_for_backward(*arrays)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    arrays = list(ctx.saved_tensors)
    found = dict(zip(ctx.wanted, gradients(ctx.label, upstream, arrays, ctx.wanted), strict=True))
    each = [found.get(position) for position in range(len(arrays))]
    return None, *each[:5], each[5:]


# Claiming to write to the handle keeps updates in the graph, and in order. A replayed CUDA graph
# would skip the accumulator's own bookkeeping.
@torch.library.custom_op(
    "xpmetrics::update", mutates_args=("handle",), tags=(torch.Tag.cudagraph_unsafe,)
)
def update(
    label: str | None,
    y_true: Tensor,
    y_pred: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    codes: Tensor | None,
    handle: Tensor,
) -> Tensor:
    """With a label, return the batch's scores."""
    accumulator = HOLDERS[int(handle)]
    if label is None:
        accumulator.update(y_true, y_pred, sample_weight=weight, where=mask, groups=codes)
        return handle.new_empty(0)
    result = accumulator(y_true, y_pred, sample_weight=weight, where=mask, groups=codes)
    return result._stacked.contiguous()  # type: ignore[no-any-return]


def _empty_update(label: str | None, *arrays: Tensor) -> Tensor:
    return arrays[-1].new_empty(0) if label is None else _empty_scores(label, *arrays)


def _enrol_earlier_accumulators() -> None:
    for holder in list(HOLDERS.values()):
        enrol(holder)


scores.register_fake(_empty_scores)
scores.register_autograd(_backward, setup_context=_save)
gradients.register_fake(_empty_gradients)
update.register_fake(_empty_update)
_enrol_earlier_accumulators()
