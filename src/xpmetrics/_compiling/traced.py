"""What Dynamo traces in place of a call. It keeps to the Python that Dynamo understands."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from xpmetrics._compiling import operators
from xpmetrics._compiling.handles import HOLDERS
from xpmetrics._plan.namespace import Series
from xpmetrics._request import parse
from xpmetrics._scores import Scores

Arguments = tuple[Any, ...]


def score(metrics: Any, options: Mapping[str, Any], arguments: Arguments, single: bool) -> Any:
    if arguments[4] is not None and options.get("n_groups") is None:
        raise ValueError("groups cannot be counted under a compiler or transform; pass n_groups")
    parameters: list[Any] = []
    described = _described(metrics, parameters), _described(options, parameters)
    is_numpy = not any(isinstance(argument, torch.Tensor) for argument in arguments)
    label, *keys = _call_label(*described, single, is_numpy)
    tensors = _tensors((*arguments, *parameters))
    if torch._C._are_functorch_transforms_active():
        result = _transformable(label, tensors)
    else:
        result = operators.scores(label, *tensors[:5], tensors[5:])
    result = result.numpy() if is_numpy else result
    return result if single else Scores(tuple(keys), result)


def update(handle: Any, request: Any, arguments: Arguments, scored: bool) -> Scores | None:
    tensors = [None if tensor is None else tensor.detach() for tensor in _tensors(arguments)]
    if not scored:
        operators.update(None, *tensors, handle)
        return None
    label, *keys = _stream_label(id(request))  # `id` makes Dynamo guard on the request
    return Scores(tuple(keys), operators.update(label, *tensors, handle))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside(function: Any) -> Any:
    """Break the graph, and call `function` as usual."""
    return function()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _transformable(label: str, tensors: list[Any]) -> Any:
    """vmap and grad cannot see into an operator, so they get the portable engine's arithmetic."""
    # That engine's steps depend on the sizes, so these must be numbers, not symbols.
    sized = [x if x is None else x[None].view([*map(int, x.shape)]) for x in tensors]
    return operators.score_by_label(label, sized)


def _tensors(values: Arguments) -> list[Any]:
    devices = [value.device for value in values if isinstance(value, torch.Tensor)]
    return [
        value
        if value is None or isinstance(value, torch.Tensor)
        else torch.as_tensor(numpy.asarray(value), device=devices[0] if devices else None)
        for value in values
    ]


def _described(value: Any, parameters: list[Any]) -> Any:
    """`value` as nested tuples of constants, with its arrays moved to `parameters`."""
    if isinstance(value, (torch.Tensor, numpy.ndarray)):
        parameters.append(value)
        return "array", len(parameters) - 1
    if isinstance(value, functools.partial):
        return "partial", (
            _described(value.func, parameters),
            _described(value.keywords, parameters),
        )
    if isinstance(value, Mapping):
        return "dict", tuple([(key, _described(item, parameters)) for key, item in value.items()])
    if isinstance(value, (list, tuple)):
        return "list", tuple([_described(item, parameters) for item in value])
    # Dynamo would otherwise turn a number that changes between calls into a symbol.
    return "constant", guard_scalar(value) if isinstance(value, (int, float)) else value


def _restored(described: Any) -> Any:
    match described:
        case "array", position:
            return Series(position)
        case "partial", (function, keywords):
            return functools.partial(_restored(function), **_restored(keywords))
        case "dict", items:
            return {key: _restored(item) for key, item in items}
        case "list", items:
            return list(map(_restored, items))
    return described[1]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _call_label(metrics: Any, options: Any, single: bool, wide: bool) -> tuple[str, ...]:
    request, extras = parse(_restored(metrics), _restored(options), single=single)
    return operators.label_of(request.replace(compiled=True, wide=wide), extras), *request.keys


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _stream_label(address: int) -> tuple[str, ...]:
    requests = (holder._request for holder in HOLDERS.values())
    request = next(request for request in requests if id(request) == address)
    return operators.label_of(request, ()), *request.keys
