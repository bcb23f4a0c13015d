"""The decorator that turns a formula into a public metric."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, Protocol

from xpmetrics._cache import remember
from xpmetrics._catalogue import Definition, Direction, register
from xpmetrics._compiling import DYNAMO, graph_builder
from xpmetrics._inputs.fitting import Members
from xpmetrics._request import OPTIONS, Extras, Metrics, Request, parse
from xpmetrics._scoring import score

NanPolicy = Literal["propagate", "omit", "raise"]
Axis = int | tuple[int, ...] | None


class Metric(Protocol):
    """A metric function, as a type checker sees it."""

    __name__: str

    def __call__(
        self,
        y_true: Any,
        y_pred: Any,
        *,
        sample_weight: Any = None,
        where: Any = None,
        groups: Any = None,
        axis: Axis = ...,
        multioutput: Any = None,
        nan_policy: NanPolicy = "propagate",
        n_groups: int | None = None,
        **parameters: Any,
    ) -> Any: ...


_COMMON = {"sample_weight": None, "where": None, "groups": None} | OPTIONS
_PLAIN = frozenset({str, int, float, bool, type(None), type(OPTIONS["axis"])})
# Each with the names of the options that hold its extras.
_requests: dict[Hashable, tuple[Request, list[str]]] = {}


class _Memo(dict[Hashable, Request]):
    """Pickles as empty: by value, a metric and its request would each need the other first."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memo, ()


def request_of(
    metrics: Metrics, options: Mapping[str, Any], single: bool
) -> tuple[Request, Extras]:
    """`parse`, skipped for metrics and options that were seen before. Arrays may differ."""
    key = single, _identity(metrics), *map(_option_key, options.items())
    if found := _requests.get(key):
        return found[0], tuple([options[name] for name in found[1]])
    request, extras = parse(metrics, options, single=single)
    arrays = [name for name, value in options.items() if _option_key((name, value))[2:] == ()]
    sources = [name for extra in extras for name in arrays if options[name] is extra]
    if key[1] is not None and len(sources) == len(extras) and set(sources) == set(arrays):
        remember(_requests, key, (request, sources))
    return request, extras


def _option_key(option: tuple[str, Any]) -> tuple[Any, ...]:
    """The name, the type and, if it cannot change, the value."""
    name, value = option
    if type(value) in _PLAIN or (type(value) is tuple and {int}.issuperset(map(type, value))):
        return name, type(value), value
    return name, type(value)


def _identity(metrics: Any) -> Hashable:
    """A key that equals another only for the same metrics, or None."""
    kind = type(metrics)
    if kind is str or kind is types.FunctionType:
        return metrics  # type: ignore[no-any-return]
    if kind is functools.partial and not metrics.args:
        keywords = [
            key if len(key) == 3 else None for key in map(_option_key, metrics.keywords.items())
        ]
        parts = [_identity(metrics.func), *keywords]
    elif kind is list or kind is tuple:
        parts = [metric if type(metric) is str else _identity(metric) for metric in metrics]
    elif kind is dict:
        parts = [*map(_identity, metrics), *map(_identity, metrics.values())]
    else:
        return None
    return None if None in parts else (kind, *parts)


def metric(
    *short_names: str,
    best: float | None,
    direction: Direction | None,
    variance_weighted: bool = False,
    series: tuple[str, ...] = (),
    members: Members | None = None,
    listed: bool = True,
) -> Callable[[Callable[..., Any]], Metric]:
    """Make a metric from a formula `(xp, y_true, y_pred, *, parameters)` over one column.

    It gets weights, masks, axes, groups, streaming, gradients and the fused kernels.

    Args:
        short_names: More names for `evaluate`, beside the formula's own.
        best: The score of a perfect prediction.
        direction: Whether "lower", "higher" or "nearest" to `best` is better, or None.
        variance_weighted: Whether `multioutput="variance_weighted"` has a meaning.
        series: Parameters that are arrays, for `xp.naive_score`.
        members: For a `y_pred` with a last axis of members: array code `(xp, y_true, y_pred)`
            that gives a tuple of values per sample. The formula gets that tuple as `y_pred`.
        listed: Whether its names find it and `list_metrics` shows it.

    >>> @xm.metric(best=0.0, direction="lower")
    ... def mean_cubed_error(xp, y_true, y_pred):
    ...     return xp.mean(xp.abs(y_pred - y_true) ** 3)
    >>> float(mean_cubed_error([1, 2], [1, 4]))
    4.0
    """
    if not all(isinstance(name, str) for name in short_names):
        raise TypeError(f"short names must be strings, got {short_names}; use it as a decorator")
    if direction not in ("lower", "higher", "nearest", None):
        raise ValueError(
            f"direction must be 'lower', 'higher', 'nearest' or None, got {direction!r}"
        )
    if direction == "nearest" and best is None:
        raise ValueError("direction='nearest' needs a best value")

    def decorate(formula: Callable[..., Any]) -> Metric:
        definition = Definition(
            formula, short_names, best, direction, variance_weighted, series, members
        )
        plain = _Memo()  # the requests whose options are all plain values

        def function(
            y_true: Any,
            y_pred: Any,
            *,
            sample_weight: Any = None,
            where: Any = None,
            groups: Any = None,
            **options: Any,
        ) -> Any:
            # Not `from sys import modules`: cloudpickle would send that dict along with a metric.
            if DYNAMO in sys.modules and (graph := graph_builder()):
                arguments = y_true, y_pred, sample_weight, where, groups
                return graph.score(function, options, arguments, single=True)
            key = (*options.items(), *map(type, options.values())) if options else ()
            extras: Extras = ()
            try:
                request = plain.get(key)
            except TypeError:  # an array or a list
                request = None
            if request is None:
                request, extras = request_of(function, options, True)
                if not extras and _PLAIN.issuperset(map(type, options.values())):
                    remember(plain, key, request)
            return score(request, y_true, y_pred, sample_weight, where, groups, extras)

        # Tracebacks name a function by its code, and torch.compile tells functions apart by it.
        function.__code__ = function.__code__.replace(co_name=formula.__name__)
        functools.update_wrapper(
            function, formula, assigned=("__module__", "__name__", "__qualname__", "__doc__")
        )
        vars(function).update(definition=definition, __signature__=_signature(definition))
        if listed:
            register(function)
            _requests.clear()  # a name may now mean another metric
        return function

    return decorate


def _signature(definition: Definition) -> inspect.Signature:
    parameter = inspect.Parameter
    for name, own in definition.parameters.items():
        if name in _COMMON or own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            raise TypeError(
                f"{definition.name} cannot take {own}: name only the formula's own parameters"
            )
    return inspect.Signature(
        [parameter(name, parameter.POSITIONAL_OR_KEYWORD) for name in ("y_true", "y_pred")]
        + [own.replace(kind=parameter.KEYWORD_ONLY) for own in definition.parameters.values()]
        + [
            parameter(name, parameter.KEYWORD_ONLY, default=value)
            for name, value in _COMMON.items()
        ]
    )
