"""What a caller asks for, apart from the data: metrics, their parameters and the options."""

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from xpmetrics._cache import remember
from xpmetrics._catalogue import definition_of, resolve
from xpmetrics._inputs.fitting import probe_members
from xpmetrics._inputs.frame import SKLEARN_AXIS, checked_axis
from xpmetrics._plan.graph import (
    STEPS,
    WEIGHT,
    Expr,
    FormulaError,
    as_number,
    walk,
    where,
)
from xpmetrics._plan.namespace import NaiveScore, Namespace, Series
from xpmetrics._plan.plan import (
    MASK,
    SAMPLE_WEIGHT,
    Y_PRED,
    Y_TRUE,
    Plan,
    make_plan,
    make_sampling,
    passes_before,
    passes_on_nan,
)
from xpmetrics._plan.ranges import stream_in_range
from xpmetrics._plan.scan import Sampling

MetricLike: TypeAlias = str | Callable[..., Any]
Metrics: TypeAlias = MetricLike | Iterable[MetricLike] | Mapping[str, MetricLike]
# Array parameters, in the order of their `Series` positions. They stay out of every cache.
Extras: TypeAlias = tuple[Any, ...]

# EVS is blind to a constant offset, so it is never shown without the bias.
DEFAULT_METRICS = ("evs", "r2", "mae", "mse", "rmse", "bias")
OPTIONS = {"axis": SKLEARN_AXIS, "multioutput": None, "nan_policy": "propagate", "n_groups": None}
_AVERAGES = ("uniform_average", "raw_values", "variance_weighted")


class Ask(NamedTuple):
    key: str
    function: Callable[..., Any]
    parameters: tuple[tuple[str, Any], ...]


class Spec(NamedTuple):
    asks: tuple[Ask, ...]
    axis: Any
    multioutput: str | Series  # a Series stands for weights
    nan_policy: str
    n_groups: int | None
    single: bool  # the result is one array, not a mapping
    wide: bool = False  # the result keeps the widest float, since more arithmetic follows
    compiled: bool = False  # the call is part of a compiled graph, where bad values give NaN
    rescaled: bool = False  # a stream without float64, which keeps its sums at three scales


class Request:
    """The traced formulas of a spec. `request_for` shares one object among equal specs."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.keys = tuple(ask.key for ask in spec.asks)
        self.members = _members(spec.asks)
        self.data: dict[Expr, None] = {}  # the columns in which a NaN is a missing value
        self.forbidden: list[tuple[Expr, str]] = []
        self.scores = tuple(map(self._trace, spec.asks))
        weighs = spec.multioutput == "variance_weighted"
        # A variance may be beyond the range of a float where its root is not.
        self.outputs = (*self.scores, Namespace().std(Y_TRUE)) if weighs else self.scores
        if spec.rescaled:
            self.outputs = stream_in_range(self.outputs)[0]
        parts = walk(self.outputs)
        naive = [e for e in parts if isinstance(e.detail, NaiveScore)]
        self.naive_scores = {
            e: parse(e.detail.metric, {"nan_policy": spec.nan_policy})[0] for e in naive
        }
        self.is_ordered = any(e.op == "previous" for e in parts)
        self._grouped: dict[int, Request] = {}
        self._samplings: dict[tuple[bool, bool], Sampling] = {}
        self._plans: dict[Sampling, Plan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return request_for, (self.spec,)

    def replace(self, **changes: Any) -> "Request":
        return request_for(self.spec._replace(**changes))

    def name_of_extra(self, position: int) -> str:
        return "multioutput" if self.spec.multioutput == Series(position) else "y_train"

    def with_groups(self, count: int) -> "Request":
        return self._grouped.get(count) or remember(
            self._grouped, count, self.replace(n_groups=count)
        )

    def sampling(self, columns: Mapping[Expr, Any]) -> Sampling:
        key = SAMPLE_WEIGHT in columns, MASK in columns
        if key not in self._samplings:
            omit = self.spec.nan_policy == "omit"
            self._samplings[key] = make_sampling(
                list(self.data), weighted=key[0], masked=key[1], omit=omit
            )
        return self._samplings[key]

    def plan(self, columns: Mapping[Expr, Any]) -> Plan:
        sampling = self.sampling(columns)
        if sampling not in self._plans:
            self._plans[sampling] = make_plan(self.outputs, sampling)
        return self._plans[sampling]

    def _trace(self, ask: Ask) -> Expr:
        """Run a formula, and make its score NaN wherever the contract says so."""
        xp, definition = Namespace(), definition_of(ask.function)
        members = definition.members
        predicted = tuple(probe_members(members, 2)[0]) if members else (Y_PRED,)
        score = definition.formula(
            xp, Y_TRUE, predicted if members else Y_PRED, **dict(ask.parameters)
        )
        if score is None or as_number(score).per_sample:
            raise FormulaError(f"{definition.name} must return one value: end it with a reduction")
        score = as_number(score)
        self.data |= dict.fromkeys((Y_TRUE, *predicted))
        self.forbidden += [(fault, f"{definition.name}: {why}") for fault, why in xp.forbidden]

        faults = [fault for fault, _ in xp.forbidden]
        if not all(passes_on_nan(score, column) for column in (Y_TRUE, *predicted)):
            faults.append(any_nan((Y_TRUE, *predicted)))
        valid = (WEIGHT > 0) & (WEIGHT < math.inf)  # noqa: SIM300
        for fault in faults:
            valid &= ~fault
        return where(valid, score, math.nan)


def request_for(spec: Spec) -> Request:
    # 1, 1.0 and True are equal, but a formula can tell them apart.
    return _request_for(spec, repr([(ask.key, ask.parameters) for ask in spec.asks]))


@functools.lru_cache(maxsize=512)
def _request_for(spec: Spec, spelling: str) -> Request:
    return Request(spec)


def any_nan(columns: Iterable[Expr]) -> Expr:
    xp = Namespace()
    return xp.any(functools.reduce(operator.or_, map(xp.isnan, columns)))


def is_mergeable(score: Expr) -> bool:
    """Whether one pass gives `score`, so that batches merge in constant memory."""
    depth = passes_before([score])
    return depth[score] <= 1 and not any(e.op in STEPS for e in depth)


def parse(
    metrics: Metrics, options: Mapping[str, Any], *, single: bool = False
) -> tuple[Request, Extras]:
    """Check the metrics and options of a call. Keywords beyond `OPTIONS` go to the metrics."""
    extras: list[Any] = []

    def frozen(name: str, value: Any, is_array: bool) -> Any:
        if not is_array or value is None:
            return _unchanging(name, value)
        extras.append(value)
        return Series(len(extras) - 1)

    axis, multioutput, nan_policy, n_groups = itertools.starmap(options.get, OPTIONS.items())
    shared = {name: value for name, value in options.items() if name not in OPTIONS}
    unclaimed = set(shared)
    asks = []
    for key, metric in _keyed(metrics):
        function, own = resolve(metric)
        definition = definition_of(function)
        unclaimed -= definition.parameters.keys() - own.keys()
        own = {name: shared[name] for name in shared if name in definition.parameters} | own
        _check_parameters(function, own)
        parameters = ((n, frozen(n, own[n], n in definition.series)) for n in sorted(own))
        asks.append(Ask(key, function, tuple(parameters)))
    if unclaimed:
        called = f"{asks[0].function.__name__}()" if single else "the metrics asked for"
        raise TypeError(f"{called} got an unexpected keyword argument {min(unclaimed)!r}")

    if nan_policy not in ("propagate", "omit", "raise"):
        raise ValueError(f"nan_policy must be 'propagate', 'omit' or 'raise', got {nan_policy!r}")
    if n_groups is not None:
        n_groups = _checked_group_count(n_groups)
    if multioutput is None:
        multioutput = "uniform_average" if axis is SKLEARN_AXIS else "raw_values"
    elif isinstance(multioutput, str):
        _check_average(multioutput, asks)
    else:
        multioutput = frozen("multioutput", multioutput, is_array=True)
    spec = Spec(tuple(asks), checked_axis(axis), multioutput, nan_policy, n_groups, single)
    return request_for(spec), tuple(extras)


def _unchanging(name: str, value: Any) -> Any:
    """A formula is traced once for each value of a parameter, so the value must not change."""
    if getattr(value, "shape", None) == ():
        return value.item()
    if type(value) in (list, tuple):
        return tuple(_unchanging(name, part) for part in value)
    if hasattr(value, "shape"):
        raise TypeError(f"{name} has shape {tuple(value.shape)}; pass one number")
    by_value = isinstance(value, Hashable) and type(value).__hash__ is not object.__hash__
    if not (by_value or value is None or callable(value) or isinstance(value, enum.Enum)):
        raise TypeError(
            f"{name} is a {type(value).__name__}; pass a number, a string or a tuple of them"
        )
    return value


def _keyed(metrics: Metrics) -> list[tuple[str, MetricLike]]:
    if isinstance(metrics, Mapping):
        keyed = list(metrics.items())
    else:
        is_one = isinstance(metrics, str) or not isinstance(metrics, Iterable)
        many: Any = [metrics] if is_one else metrics
        keyed = [(m if isinstance(m, str) else resolve(m)[0].__name__, m) for m in many]
    keys = [key for key, _ in keyed]
    if not keys:
        raise ValueError("metrics is empty; name at least one")
    if len(set(keys)) < len(keys):
        raise ValueError(f"metrics {keys} repeat a name; pass a dict that gives each its own key")
    return keyed


def _check_parameters(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    known = definition_of(function).parameters
    for name in given.keys() - known.keys():
        if name in OPTIONS or name in ("sample_weight", "where", "groups"):
            raise TypeError(
                f"{name} applies to all metrics of a call; pass it there, not in a partial"
            )
        raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in given:
            raise TypeError(f"{function.__name__}() needs the keyword argument {name!r}")


def _check_average(multioutput: str, asks: Sequence[Ask]) -> None:
    if multioutput not in _AVERAGES:
        raise ValueError(f"multioutput must be one of {_AVERAGES} or weights, got {multioutput!r}")
    for ask in asks:
        if multioutput == "variance_weighted" and not definition_of(ask.function).variance_weighted:
            raise ValueError(
                f"multioutput='variance_weighted' has no meaning for {ask.function.__name__}; "
                "use 'uniform_average', 'raw_values' or weights"
            )


def _checked_group_count(n_groups: Any) -> int:
    if isinstance(n_groups, bool) or not hasattr(n_groups, "__index__") or n_groups < 1:
        raise ValueError(f"n_groups must be a positive integer, got {n_groups!r}")
    return operator.index(n_groups)


def _members(asks: Sequence[Ask]) -> tuple[Any, ...]:
    kinds = {definition_of(ask.function).members: ask.key for ask in asks}
    if None in kinds and len(kinds) > 1:
        plain = kinds.pop(None)
        raise ValueError(
            f"{kinds.popitem()[1]} needs a y_pred with a last axis of members and {plain} one "
            "without; score them in separate calls"
        )
    return tuple(members for members in kinds if members)
