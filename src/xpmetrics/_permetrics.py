"""permetrics' `RegressionMetric` interface, as a table over the catalogue."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy

from xpmetrics import _metrics as catalogue
from xpmetrics._catalogue import definition_of
from xpmetrics._evaluate import evaluate
from xpmetrics._inputs.arguments import Arguments, as_array, gather
from xpmetrics._inputs.backends import NUMPY, Array, backend_of, is_instance
from xpmetrics._inputs.frame import SKLEARN_AXIS, frame_data
from xpmetrics._metrics import permetrics_variants as variants
from xpmetrics._metrics.parameters import check_choice, check_integer

Method = Callable[..., Any]
Choice = tuple[Callable[..., Any], Mapping[str, Any]]  # a metric and its parameters


class _Support(NamedTuple):
    type: str
    range: str
    best: str


class _Settings(NamedTuple):
    """The arguments that every score takes after the data and its own parameter."""

    multi_output: Any = "raw_values"
    force_finite: bool = True
    finite_value: float | None = None
    sample_weight: Any = None


class _Own(NamedTuple):
    """A code's own parameter, and how its value and the truth choose a metric."""

    name: str
    default: Any
    choose: Callable[[Any, Any], Choice]


_DEFAULTS = _Settings()


class _Code:
    """A score of permetrics: a metric with fixed `parameters` or an `own` one, times `factor`."""

    def __init__(
        self, source: Callable[..., Any] | _Own, factor: float, parameters: dict[str, Any]
    ) -> None:
        self.source, self.factor, self.parameters = source, factor, parameters

    def bind(
        self, y_true: Any, args: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[Callable[..., Any], Mapping[str, Any], _Settings]:
        """The metric, parameters and settings for a call. `options` is used up."""
        source = self.source
        if isinstance(source, _Own):
            value = args[0] if args else options.pop(source.name, source.default)
            (metric, parameters), args = source.choose(value, y_true), args[1:]
        else:
            metric, parameters = source, self.parameters
        if not args and not options:
            return metric, parameters, _DEFAULTS
        if unknown := options.keys() - _Settings._fields:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        settings = _Settings(*args, **options)
        if settings.multi_output is None or isinstance(settings.multi_output, str):
            choices = "raw_values", "mean", "uniform_average", None
            check_choice("multi_output", settings.multi_output, *choices)
        overrides_rule = not settings.force_finite or settings.finite_value is not None
        if overrides_rule and "force_finite" in definition_of(metric).parameters:
            parameters = {**parameters, "force_finite": False}
        return metric, parameters, settings

    def finish(self, scores: Array, settings: _Settings) -> Any:
        """From the metric's score per output to what the caller asked for."""
        multi_output, force_finite, finite_value, _ = settings
        if type(scores) is not numpy.ndarray and is_instance(scores, "dask.array", "Array"):
            scores = scores.compute()
        if self.factor != 1:
            scores = scores * self.factor
        backend = backend_of(scores) or NUMPY
        xp = backend.xp
        if force_finite and finite_value is not None:
            scores = xp.where(xp.isfinite(scores), scores, xp.full_like(scores, finite_value))
        if scores.shape in ((1,), ()):
            return float(scores.item() if hasattr(scores, "item") else xp.reshape(scores, ()))
        if isinstance(multi_output, str) and multi_output == "raw_values":
            return scores
        scores = backend.widen(backend.detach(scores))
        with backend.quietly():
            if multi_output is None or isinstance(multi_output, str):
                return float(xp.sum(scores)) / math.prod(scores.shape)
            weights = backend.widen(as_array(multi_output, "multi_output", backend))
            if weights.shape != scores.shape:
                raise ValueError(
                    f"multi_output has shape {tuple(weights.shape)}; pass one weight for each "
                    f"output, {tuple(scores.shape)}"
                )
            return float(xp.sum(scores * weights))

    def signature(self) -> inspect.Signature:
        defaults = {"self": inspect.Parameter.empty, "y_true": None, "y_pred": None}
        if isinstance(self.source, _Own):
            defaults |= {self.source.name: self.source.default}
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        defaults |= _Settings._field_defaults
        return inspect.Signature(
            [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
        )


def _are_vectors(y_true: Any, y_pred: Any) -> bool:
    return getattr(y_true, "ndim", None) == 1 == getattr(y_pred, "ndim", None)


def _score(
    source: Callable[..., Any] | _Own, support: _Support, factor: float = 1, **parameters: Any
) -> Method:
    code = _Code(source, factor, parameters)

    def method(
        self: "RegressionMetric", y_true: Any = None, y_pred: Any = None, *args: Any, **options: Any
    ) -> Any:
        y_true, y_pred = self._data(y_true, y_pred)
        metric, parameters, settings = code.bind(y_true, args, options)
        weight = settings.sample_weight
        if settings.finite_value is None and _are_vectors(y_true, y_pred):  # most calls
            score = metric(y_true, y_pred, sample_weight=weight, **parameters)
            if isinstance(score, float):
                return float(score) * factor
            return code.finish(score, settings)
        raw = metric(y_true, y_pred, sample_weight=weight, multioutput="raw_values", **parameters)
        return code.finish(raw, settings)

    described = source.choose if isinstance(source, _Own) else source
    summary = (described.__doc__ or "").partition("\n")[0]
    method.__doc__ = summary if factor == 1 else f"{summary}\n\nHere times {factor:.4g}."
    vars(method).update(code=code, support=support, __signature__=code.signature())
    return method


def _elementwise(formula: Callable[[Any, Array, Array], Array]) -> Method:
    quiet_formula = numpy.errstate(all="ignore")(formula)

    def method(self: "RegressionMetric", y_true: Any = None, y_pred: Any = None) -> Array:
        y_true, y_pred = self._data(y_true, y_pred)
        is_plain = type(y_true) is numpy.ndarray is type(y_pred) and _are_vectors(y_true, y_pred)
        if is_plain and y_true.shape == y_pred.shape and y_true.dtype == y_pred.dtype == float:
            return quiet_formula(numpy, y_true, y_pred)  # nothing to convert
        backend, given = gather(Arguments(y_true, y_pred))
        xp, pair = backend.xp, given[:2]
        _, *shapes = frame_data(tuple(given.y_true.shape), tuple(given.y_pred.shape), SKLEARN_AXIS)
        fitted = (xp.reshape(backend.widen(a), s) for a, s in zip(pair, shapes, strict=True))
        values = quiet_formula(xp, *fitted)
        if given.where is not None:
            values = xp.where(given.where, values, math.nan)
        values = xp.astype(values, backend.result_dtype(*pair), copy=False)
        return values[:, 0] if values.shape[1:] == (1,) else values

    method.__doc__ = formula.__doc__
    vars(method).update(support=_LOSS)
    return method


def _absolute_error(xp: Any, y_true: Array, y_pred: Array) -> Array:
    """`abs(y_pred - y_true)` for each element."""
    return xp.abs(y_pred - y_true)


def _squared_error(xp: Any, y_true: Array, y_pred: Array) -> Array:
    """`(y_pred - y_true)**2` for each element."""
    return xp.square(y_pred - y_true)


def _relative_error(xp: Any, y_true: Array, y_pred: Array) -> Array:
    """`(y_pred - y_true) / y_true` for each element."""
    return (y_pred - y_true) / y_true


def _squared_log_error(xp: Any, y_true: Array, y_pred: Array) -> Array:
    """`(log(y_pred) - log(y_true))**2` for each element: log, where MSLE has log1p."""
    smaller = xp.minimum(y_true, y_pred)
    squares = xp.square(xp.log1p(xp.abs(y_pred - y_true) / smaller))
    return xp.where(smaller < 0, math.nan, squares)


def _rows_and_freedom(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"X_shape is {shape!r}; pass the training set's (rows, features)")
    features = check_integer("X_shape[1]", shape[1], 0)
    rows = check_integer("X_shape[0]", shape[0], features + 2)
    return rows, rows - features - 1


def _adjusted(shape: Any, _: Any) -> Choice:
    """R2 adjusted for a training set of `X_shape`, which is (rows, features)."""
    rows, freedom = _rows_and_freedom(shape)
    return variants.penalized_r2, {"penalty": (rows - 1) / freedom}


def _standard_error(shape: Any, _: Any) -> Choice:
    """`sqrt(sum(error**2) / (rows - features - 1))`, where `X_shape` is (rows, features)."""
    return variants.standard_error, {"freedom": _rows_and_freedom(shape)[1]}


def _scaled(period: Any, y_true: Any) -> Choice:
    """The MAE over that of repeating `y_true` `m` rows later."""
    return catalogue.mean_absolute_scaled_error, {"y_train": y_true, "period": period}


def _normalized(normalization: Any, _: Any) -> Choice:
    """The RMSE over the "mean", "range", "std", "iqr" or "l2" norm of `y_true`."""
    if normalization == "iqr":
        return variants.rmse_over_interpolated_iqr, {}
    return catalogue.normalized_root_mean_squared_error, {"normalization": normalization}


def _covariance(sample: Any, _: Any) -> Choice:
    """The covariance: over n - 1 with `sample`, otherwise over n."""
    return catalogue.covariance, {"correction": 1} if sample else {}


def _correlation(sample: Any, _: Any) -> Choice:
    """Pearson's correlation, from which the factor of `sample` cancels."""
    return catalogue.pearson_correlation, {}


_BITS = 1 / math.log(2)
_LOSS = _Support("min", "[0, +inf)", "0")
_SIGNED = _Support("unknown", "(-inf, +inf)", "0")
_SKILL = _Support("max", "(-inf, 1]", "1")
_SHARE = _Support("max", "[0, 1]", "1")
_CORRELATION = _Support("max", "[-1, 1]", "1")


def _up_to(limit: float) -> _Support:
    return _LOSS._replace(range=f"[0, {limit}]")


class RegressionMetric:
    """The catalogue under permetrics' names, for arrays of any library.

    Data comes with the constructor or with each call. One output gives a float. For several,
    `multi_output` is "raw_values", "mean" or a list of weights for a weighted sum. `finite_value`
    replaces a score that is NaN or infinite, and `sample_weight` weighs the rows.

    >>> scorer = xm.RegressionMetric([3, -0.5, 2, 7], [2.5, 0, 2, 8])
    >>> scorer.MAE()
    0.5
    >>> scorer.get_metrics_by_list_names(["MSE", "ME"])
    {'MSE': 0.375, 'ME': 1.0}
    """

    SUPPORT: ClassVar[dict[str, dict[str, str]]] = {}

    def __init__(self, y_true: Any = None, y_pred: Any = None) -> None:
        self.y_true, self.y_pred = y_true, y_pred

    EVS = explained_variance_score = _score(catalogue.explained_variance_score, _SKILL)
    VAF = variance_accounted_for = _score(
        catalogue.explained_variance_score, _Support("max", "(-inf, 100)", "100"), 100
    )
    R2 = COD = coefficient_of_determination = _score(catalogue.r2_score, _SKILL)
    NSE = nash_sutcliffe_efficiency = EC = efficiency_coefficient = R2
    AR2 = ACOD = adjusted_coefficient_of_determination = _score(
        _Own("X_shape", None, _adjusted), _SKILL
    )

    MAE = mean_absolute_error = _score(catalogue.mean_absolute_error, _LOSS)
    MSE = mean_squared_error = _score(catalogue.mean_squared_error, _LOSS)
    RMSE = root_mean_squared_error = _score(catalogue.root_mean_squared_error, _LOSS)
    MBE = mean_bias_error = _score(catalogue.mean_bias_error, _SIGNED)
    ME = max_error = _score(catalogue.max_error, _LOSS)
    MedAE = median_absolute_error = _score(catalogue.median_absolute_error, _LOSS)
    MSLE = mean_squared_log_error = _score(catalogue.mean_squared_log_error, _LOSS)
    RSE = residual_standard_error = _score(_Own("X_shape", None, _standard_error), _LOSS)

    MAPE = mean_absolute_percentage_error = _score(catalogue.mean_absolute_percentage_error, _LOSS)
    MRE = mean_relative_error = MRB = mean_relative_bias = MAPE
    MPE = mean_percentage_error = _score(catalogue.mean_percentage_error, _SIGNED)
    SMAPE = symmetric_mean_absolute_percentage_error = _score(
        catalogue.symmetric_mean_absolute_percentage_error, _up_to(200), 100
    )
    SMAPE_NP = symmetric_mean_absolute_percentage_error_np = _score(
        catalogue.symmetric_mean_absolute_percentage_error, _up_to(2)
    )
    SMAPE_S = symmetric_mean_absolute_percentage_error_simplified = _score(
        catalogue.symmetric_mean_absolute_percentage_error, _up_to(1), 0.5
    )
    SMAPE_S_P = symmetric_mean_absolute_percentage_error_simplified_p = _score(
        catalogue.symmetric_mean_absolute_percentage_error, _up_to(100), 50
    )
    MAAPE = mean_arctangent_absolute_percentage_error = _score(
        catalogue.mean_arctangent_absolute_percentage_error, _Support("min", "[0, +1.5708)", "0")
    )

    A10 = a10_index = _score(catalogue.ratio_within_tolerance, _SHARE, tolerance=0.1)
    A20 = a20_index = _score(catalogue.ratio_within_tolerance, _SHARE, tolerance=0.2)
    A30 = a30_index = _score(catalogue.ratio_within_tolerance, _SHARE, tolerance=0.3)
    PCD = prediction_of_change_in_direction = _score(catalogue.directional_accuracy, _SHARE)

    NRMSE = normalized_root_mean_square_error = _score(
        _Own("normalization", "mean", _normalized), _LOSS
    )
    RRSE = root_relative_squared_error = _score(catalogue.root_relative_squared_error, _LOSS)
    RAE = relative_absolute_error = _score(catalogue.relative_absolute_error, _LOSS)
    MASE = mean_absolute_scaled_error = _score(_Own("m", 1, _scaled), _LOSS)

    CRM = coefficient_of_residual_mass = _score(
        catalogue.coefficient_of_residual_mass, _SIGNED._replace(type="min")
    )
    DRV = deviation_of_runoff_volume = _score(
        catalogue.deviation_of_runoff_volume, _SIGNED._replace(best="1")
    )
    NNSE = normalized_nash_sutcliffe_efficiency = _score(
        catalogue.normalized_nash_sutcliffe_efficiency, _Support("max", "(0, 1]", "1")
    )
    KGE = kling_gupta_efficiency = _score(catalogue.kling_gupta_efficiency, _SKILL, version=2012)
    OI = overall_index = _score(catalogue.overall_index, _SKILL)
    WI = willmott_index = _score(catalogue.willmott_index, _SHARE)
    CI = confidence_index = _score(catalogue.confidence_index, _CORRELATION)

    R = PCC = pearson_correlation_coefficient = _score(catalogue.pearson_correlation, _CORRELATION)
    COR = correlation = _score(_Own("sample", False, _correlation), _CORRELATION)
    RSQ = R2S = pearson_correlation_coefficient_square = _score(
        catalogue.squared_pearson_correlation, _SHARE
    )
    AR = APCC = absolute_pearson_correlation_coefficient = _score(
        catalogue.absolute_deviation_correlation, _SHARE
    )
    COV = covariance = _score(
        _Own("sample", False, _covariance), _Support("max", "(-inf, +inf)", "unknown")
    )
    NGINI = normalized_gini_coefficient = _score(
        catalogue.normalized_gini_score, _Support("max", "[-1, +1]", "1")
    )
    RGINI = residual_gini_index = _score(
        catalogue.residual_gini_index, _Support("min", "[0, +1]", "0")
    )

    CE = cross_entropy = _score(variants.cross_entropy, _LOSS)
    KLD = kullback_leibler_divergence = _score(catalogue.kl_divergence, _LOSS, _BITS)
    JSD = jensen_shannon_divergence = _score(catalogue.jensen_shannon_divergence, _up_to(1), _BITS)

    AE = single_absolute_error = _elementwise(_absolute_error)
    SE = single_squared_error = _elementwise(_squared_error)
    RE = single_relative_error = RB = single_relative_bias = _elementwise(_relative_error)
    SLE = single_squared_log_error = _elementwise(_squared_log_error)

    @staticmethod
    def get_support(name: str | None = None, verbose: bool = True) -> dict[str, Any]:
        """Whether a code is minimised or maximised, its range and its best value; or "all"."""
        known = RegressionMetric.SUPPORT
        if name is None or (name != "all" and name not in known):
            raise ValueError(f"name is {name!r}; pass 'all' or one of {', '.join(known)}")
        found = {code: dict(known[code]) for code in (known if name == "all" else [name])}
        if verbose:
            for code, support in found.items():
                print(f"Metric {code}: {support}")
        return found if name == "all" else found[name]

    def get_metric_by_name(
        self, metric_name: str, paras: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """`{metric_name: score}`, where `paras` holds the method's keywords."""
        return {metric_name: getattr(self, metric_name)(**(paras or {}))}

    def get_metrics_by_list_names(
        self,
        list_metric_names: Sequence[str],
        list_paras: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> dict[str, Any]:
        """As `get_metrics_by_dict`, from a list of names and one of their keywords."""
        paras = [None] * len(list_metric_names) if list_paras is None else list_paras
        if len(paras) != len(list_metric_names):
            raise ValueError(
                f"list_paras has {len(paras)} entries for {len(list_metric_names)} names; "
                "pass one for each, None where there are no keywords"
            )
        return self.get_metrics_by_dict(dict(zip(list_metric_names, paras, strict=True)))

    def get_metrics_by_dict(
        self, metrics_dict: Mapping[str, Mapping[str, Any] | None]
    ) -> dict[str, Any]:
        """Scores by name, from names and their keywords. Those on the same data share one plan."""
        results = dict.fromkeys(metrics_dict)
        plans: dict[tuple[int, ...], tuple[tuple[Any, ...], dict[str, Any]]] = {}
        endings = {}
        for name, paras in metrics_dict.items():
            method, options = getattr(self, name), dict(paras or {})
            if not hasattr(method, "code"):  # elementwise, or a subclass's own
                results[name] = method(**options)
                continue
            y_true, y_pred = self._data(options.pop("y_true", None), options.pop("y_pred", None))
            metric, parameters, settings = method.code.bind(y_true, (), options)
            arrays = y_true, y_pred, settings.sample_weight
            _, metrics = plans.setdefault(tuple(map(id, arrays)), (arrays, {}))
            metrics[name] = functools.partial(metric, **parameters)
            endings[name] = functools.partial(method.code.finish, settings=settings)
        for (y_true, y_pred, weight), metrics in plans.values():
            raw = evaluate(y_true, y_pred, metrics, sample_weight=weight, multioutput="raw_values")
            results |= {name: endings[name](scores) for name, scores in raw.items()}
        return results

    def _data(self, y_true: Any, y_pred: Any) -> tuple[Any, Any]:
        if y_true is None and y_pred is None:
            y_true, y_pred = self.y_true, self.y_pred
        if y_true is None or y_pred is None:
            raise ValueError(
                f"{'y_true' if y_true is None else 'y_pred'} is missing; pass both y_true and "
                "y_pred, to the constructor or to the call"
            )
        return y_true, y_pred


def _complete(cls: type[RegressionMetric]) -> None:
    """List the codes in `SUPPORT`, and name each method after one of its codes."""
    for name, method in vars(cls).items():
        if name[0].isupper() and hasattr(method, "support"):
            cls.SUPPORT[name] = method.support._asdict()
            method.__name__, method.__qualname__ = name, f"{cls.__name__}.{name}"


_complete(RegressionMetric)
